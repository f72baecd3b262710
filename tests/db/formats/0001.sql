INSERT INTO patients VALUES (1, '007', 'North', 'Test^Phantom', '0123456789abcdef0123456789abcdef');
INSERT INTO exams VALUES (1, 1, 'ready', '', '2024-03-05', NULL, '2024-03-05 10:00:00.000000', '0123456789abcdef0123456789abcdef', NULL, false, false, false);
INSERT INTO exams VALUES (2, 1, 'delivered', '', '2024-06-05', NULL, '2024-03-05 10:00:00.000000', '0123456789abcdef0123456789abcdef', NULL, false, false, false);
INSERT INTO exams VALUES (3, 1, 'processing', '', '2024-09-05', NULL, '2024-03-05 10:00:00.000000', '0123456789abcdef0123456789abcdef', NULL, false, false, false);
INSERT INTO results VALUES (1, 1, 'a', '', '{"date": "2024-03-05", "study_instance_uid": "1.2", "brain_ml": 1400, "warnings": ["Mind this."], "series": {}, "models": {"tumour": {"name": "compact", "fingerprint": "compact:0"}}, "objects": {"seg": "1.2.1", "sr": "1.2.2"}}', '2024-03-05 10:00:00.000000', NULL), (2, 2, 'b', '', '{"date": "2024-03-05", "study_instance_uid": "1.2", "brain_ml": 1400, "warnings": ["Mind this."], "series": {}, "models": {"tumour": {"name": "compact", "fingerprint": "compact:0"}}, "objects": {"seg": "1.2.1", "sr": "1.2.2"}}', '2024-03-05 10:00:00.000000', NULL);
INSERT INTO volumes VALUES (1, 'CE', 10), (1, 'NE', 20), (2, 'CE', 15), (2, 'NE', 20);
INSERT INTO deliveries VALUES (1, 1, 'pacs', 'seg', '1.2.1', 'delivered', 1, 0, 'Success', '2024-03-05 10:00:00.000000', '2024-03-05 10:00:00.000000');
INSERT INTO deliveries VALUES (2, 1, 'pacs', 'sr', '1.2.2', 'pending', 3, 42752, 'Failure', '2024-03-05 10:00:00.000000', '2024-03-05 10:00:00.000000');
INSERT INTO instances VALUES (1, 'ab', NULL, '1.3', 'set aside', '2024-03-05 10:00:00.000000');
