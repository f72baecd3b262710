import json
from datetime import date, timedelta

import pytest
from sqlalchemy import event, select

from db.tables import AuditEntry, Patient
from node.records.views.listings import load_volume_history
from node.review.events import import_events, parse_event
from node.review.merges import merge_patients
from pipelines.errors import UnusableInputError
from tests.support.environment import invoke_cli

VALID_CSV = "patient_id,date,event,value\n007,2025-03-31,Surgery,\n007,2025-04-02,steroids,1.5\n"
EXPECTED_EVENTS = [("2025-03-31", "surgery", ""), ("2025-04-02", "steroids", "1.5")]


def import_csv(node, text, order=None):
    (path := node.config.with_name("events.csv")).write_text(text, newline="")
    import_events(node.site, path, order)
    return [
        (str(item.date), item.kind, item.value) for item in load_volume_history(node.site, "007", None).history.events
    ]


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        VALID_CSV + VALID_CSV,
        "\ufeffEvents;;;\r\n;;;\r\nPatient ID;DATE;Event;Value\r\n"
        "007;31.03.2025;SURGERY;\r\n\r\n007;2.4.2025;Steroids;1,5 mg\r\n",
        'event\tnotes\tdose\tDate\tPatientID\nresection\tx\t\t"March 31, 2025"\t 007\n'
        "steroids\t\t1.50\t02-Apr-25\t007\n",
        "sep=,\nid,date,kind,value\n007,3/31/2025 12:00:00 AM,surgery\n007,4/2/2025,steroids,1.5\n,,,\n",
        "ID,patient_id,date,event,value\n1,007,3/31/25,surgery\n2,007,4/2/25,steroids,1.5\n",
    ],
)
def test_import_events_accepts_spreadsheet_formats(node, text):
    assert import_csv(node, text) == EXPECTED_EVENTS


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("007,03/04/2025,surgery,", 'line 4: "03/04/2025" can mean 2025-03-04 or 2025-04-03'),
        ("007,45747,surgery,", "is no date"),
        ("007,2025-02-30,surgery,", "is no date"),
        ("007,2092-02-03,surgery,", "2092-02-03 is more than 120 days ahead"),
        ("007,3 Feb 62,surgery,", "2062-02-03 is more than 120 days ahead"),
        ("007,2025-02-03,haircut,", '"haircut" is no event'),
        ("007,2025-02-03,steroids,some", "no steroid dose"),
        ("007,2025-02-03,steroids,1,5", "more cells than the header"),
        ("007,2025-02-03,diagnosis,flu", "Write one of: glioblastoma, lower-grade"),
        ("7,2025-02-03,surgery,", 'one has "007"'),
        ("1.2E+11,2025-02-03,surgery,", "has rounded the ID"),
        (",2025-02-03,surgery,", "ID is empty"),
    ],
)
def test_import_events_reports_invalid_row_and_imports_nothing(node, row, cause):
    with pytest.raises(UnusableInputError) as raised:
        import_csv(node, VALID_CSV + row)
    assert cause in str(raised.value)
    with pytest.raises(UnusableInputError, match="No patient"):
        load_volume_history(node.site, "007", None)


def test_events_entered_before_images_apply_and_can_be_removed(node):
    import_csv(node, "patient_id,date,event\n007,2025-01-01,end of radiotherapy")
    node.run_until_idle(node.scan_visit("2025-01-29", (4, 2, 2), PatientID="007", IssuerOfPatientID="North"))
    assert node.get_volume_fields("suggestion", patient="007") == ["baseline"]
    assert invoke_cli("events", "add", "007", "1 Feb 2025", "drug", "=cmd()", "--config", node.config).exit_code == 0
    assert invoke_cli("events", "remove", "1", "--config", node.config).exit_code == 0
    (listed,) = json.loads(invoke_cli("events", "list", "007", "--json", "--config", node.config).stdout)
    assert (listed["value"], node.get_volume_fields("suggestion", patient="007")) == ("=cmd()", ["no baseline"])


def test_import_events_rejects_ambiguous_id_columns(node):
    with pytest.raises(UnusableInputError, match='"ID" and "MRN" could both be patient_id'):
        import_csv(node, "ID,MRN,date,event\n1,007,2025-03-31,surgery")


def test_import_events_matches_issuer_to_patient_without_issuer(node):
    import_csv(node, "PatientID,date,event\n007,2025-03-31,surgery")
    assert len(import_csv(node, "PatientID,IssuerOfPatientID,date,event\n007,North,2025-04-01,surgery")) == 2


def test_import_events_accepts_dicom_keyword_for_issuer(node):
    import_csv(node, "PatientID,issuer,date,event\n007,North,2025-03-31,surgery")
    with pytest.raises(UnusableInputError, match='known from the issuers "North"'):
        import_csv(node, "PatientID,IssuerOfPatientID,date,event\n007,South,2025-04-01,surgery")


def test_parse_event_accepts_planned_date():
    planned_date = date.today() + timedelta(days=42)
    assert parse_event(planned_date, "radiotherapy-end", "").date == planned_date


def test_import_events_deduplicates_across_merged_ids_and_audits_new_events(node):
    import_csv(node, "patient_id,date,event\n007,2025-01-01,surgery\nE1,2025-01-02,surgery")
    merge_patients(node.site, ("E1", None), ("007", None), force=False)
    rows = "E1,2025-01-01,surgery\n007,2025-01-02,surgery\nE1,2025-01-03,surgery"
    assert len(import_csv(node, f"patient_id,date,event\n{rows}")) == 3
    with node.site.database.begin_read() as session:
        entries = session.scalars(select(AuditEntry).where(AuditEntry.action == "add event")).all()
        assert [(entry.patient_id, entry.detail) for entry in entries][2:] == [(1, "2025-01-03 surgery")]


def test_import_events_executes_no_statement_per_row(node):
    statements = []
    event.listen(node.site.database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    rows = "".join(f"P{index},2025-01-{day:02},surgery\n" for index in range(5) for day in range(1, 21))
    assert import_csv(node, VALID_CSV + rows) == EXPECTED_EVENTS
    assert statements.index("BEGIN") - statements.index("BEGIN IMMEDIATE") < 20
    with node.site.database.begin_read() as session:
        assert all(patient.due_at and patient.events for patient in session.scalars(select(Patient)))
