from datetime import datetime, timedelta

import pytest
from pydicom import uid

from db.tables import utc_now
from node.dicom.sender import send_instances
from node.review import exam_actions
from node.review.corrections import relabel_lesion
from pipelines.vocabulary import Role
from tests.support.images import CE_VOXELS, VISIT_START, create_visit, flatten_series
from tests.support.stepped import SteppedNode


def get_delivery_fields(node, *fields):
    return [tuple(delivery[field] for field in fields) for delivery in node.list_exams()[0]["deliveries"]]


def test_delivery_sends_seg_and_sr_over_one_association(node, pacs):
    pacs.start()
    node.run_until_idle(flatten_series(create_visit()))
    assert node.attempt_deliveries() == []
    assert ([dataset.Modality for dataset in pacs.stored], pacs.associations) == (["SEG", "SR"], 1)
    (exam,) = node.list_exams()
    assert (exam["state"], exam["ce_ml"]) == ("delivered", pytest.approx(CE_VOXELS * 0.00135, abs=5e-4))


def test_delivery_records_status_per_output_and_retries_only_failures(node, pacs):
    pacs.statuses = [0xA700, 0xB000, 0xC000]
    pacs.start()
    node.run_until_idle(flatten_series(create_visit()))
    assert node.attempt_deliveries() == [5]
    assert get_delivery_fields(node, "kind", "state", "status") == [
        ("seg", "pending", 0xA700),
        ("sr", "delivered", 0xB000),
    ]
    assert node.list_exams()[0]["reason"] == "Not delivered to pacs: Failure 0xA700 Refused: Out of Resources"
    assert (node.attempt_deliveries(), node.attempt_deliveries()) == ([10], [])
    seg_uid, sr_uid = (sop_instance_uid for (sop_instance_uid,) in get_delivery_fields(node, "sop_instance_uid"))
    assert pacs.offered_uids == [seg_uid, sr_uid, seg_uid, seg_uid]
    assert (node.list_exams()[0]["state"], node.list_exams()[0]["reason"]) == ("delivered", "")


def test_delivery_sends_sr_when_destination_refuses_seg(node, pacs):
    pacs.start(refused_class=uid.SegmentationStorage)
    node.run_until_idle(flatten_series(create_visit()))
    node.attempt_deliveries()
    assert [dataset.Modality for dataset in pacs.stored] == ["SR"]
    assert node.list_exams()[0]["state"] == "ready"
    assert "does not accept Segmentation" in node.list_exams()[0]["reason"]


@pytest.mark.parametrize(
    ("fault", "expected_reason"), [("down", "No answer"), ("abort", "No answer"), ("title", "rejects us")]
)
def test_delivery_reports_connection_fault_and_retries(node, pacs, fault, expected_reason):
    pacs.statuses = ["abort"]
    pacs.entity.ae_title = "OTHER" if fault == "title" else "PACS"
    if fault != "down":
        pacs.start()
    node.run_until_idle(flatten_series(create_visit()))
    assert node.attempt_deliveries() == [5]
    assert get_delivery_fields(node, "state") == [("pending",)] * 2
    assert expected_reason in node.list_exams()[0]["reason"]


def test_delivery_resends_same_instances_after_timeout(make_node, pacs):
    node, pacs.statuses = make_node(destination="timeout_seconds = 1"), ["slow"]
    pacs.start()
    node.run_until_idle(flatten_series(create_visit()))
    assert node.attempt_deliveries() == [5]
    assert "was silent for 1 s" in node.list_exams()[0]["reason"]
    assert (node.attempt_deliveries(), node.list_exams()[0]["state"]) == ([], "delivered")
    seg_uid, sr_uid = (sop_instance_uid for (sop_instance_uid,) in get_delivery_fields(node, "sop_instance_uid"))
    assert pacs.offered_uids == [seg_uid, seg_uid, sr_uid]


def test_delivery_retries_for_one_week_with_backoff_and_same_uids(node, pacs, monkeypatch):
    pacs.statuses = [0xA700] * 100
    pacs.start()
    node.run_until_idle(flatten_series(create_visit()))
    delays_s = []
    for days in [*[0] * 8, 3, 6.9, 7.1]:
        monkeypatch.setattr("node.stages.delivery.sending.utc_now", lambda days=days: utc_now() + timedelta(days))
        delays_s += node.attempt_deliveries()
    assert delays_s == [5, 10, 20, 40, 80, 160, 320, 640, 900, 900]
    assert get_delivery_fields(node, "state", "attempts") == [("failed", 11)] * 2
    assert pacs.offered_uids == pacs.offered_uids[:2] * 11


def test_resend_retries_failed_delivery_with_same_uids(make_node, pacs):
    node = make_node(rest="[delivery]\ngive_up_days = 0")
    node.run_until_idle(flatten_series(create_visit()))
    assert (node.attempt_deliveries(), get_delivery_fields(node, "state")) == ([], [("failed",)] * 2)
    uids = get_delivery_fields(node, "sop_instance_uid")
    pacs.start()
    exam_actions.resend_exam(node.site, 1)
    node.run_until_idle()
    node.attempt_deliveries()
    assert [(offered_uid,) for offered_uid in pacs.offered_uids] == uids
    assert node.job_count == 1
    assert node.list_exams()[0]["state"] == "delivered"


def test_reprocess_creates_and_delivers_new_result(node, pacs):
    pacs.start()
    node.run_until_idle(flatten_series(create_visit()))
    node.attempt_deliveries()
    exam_actions.reprocess_exam(node.site, 1, None)
    node.run_until_idle()
    node.attempt_deliveries()
    assert (node.job_count, len(set(pacs.offered_uids))) == (2, 4)


def test_delivery_waits_for_scanner_quiet_period(node, pacs):
    pacs.start()
    node.run_until_idle(flatten_series(create_visit(datetime.now() - timedelta(minutes=6))))
    assert (node.attempt_deliveries(), pacs.offered_uids) == ([pytest.approx(600, abs=30)], [])


def test_new_destination_receives_earlier_exams_only_on_resend(make_node, pacs, tmp_path):
    node_without_destination = SteppedNode(tmp_path, None)
    node_without_destination.run_until_idle(node_without_destination.scan_visit("2025-01-29"))
    node = make_node()
    pacs.start()
    node.run_until_idle(node.scan_visit("2025-04-23"))
    node.attempt_deliveries()
    exam_actions.resend_exam(node.site, 1)
    node.attempt_deliveries()
    assert [dataset.StudyDate for dataset in pacs.stored] == ["20250423"] * 2 + ["20250129"] * 2


def test_delivery_sends_result_of_new_images_despite_pending_background_rerun(node, pacs):
    pacs.start()
    node.run_until_idle(images := flatten_series(create_visit()))
    node.attempt_deliveries()
    exam_actions.reprocess_cohort(node.site, None, only_outdated=False, send=False)
    node.run_until_idle(
        create_visit(VISIT_START + timedelta(minutes=20), StudyInstanceUID=images[0].StudyInstanceUID)[Role.T1C]
    )
    node.attempt_deliveries()
    assert [dataset.Modality for dataset in pacs.stored] == ["SEG", "SR"] * 2


def test_correction_during_delivery_becomes_next_version(node, pacs, monkeypatch):
    def correct_and_send(*arguments):
        monkeypatch.setattr("node.stages.delivery.sending.send_instances", send_instances)
        relabel_lesion(node.site, 1, "L1", None)
        node.run_until_idle()
        return send_instances(*arguments)

    pacs.start()
    node.run_until_idle(node.scan_visit("2024-03-05", (6, 2, 2), (3, 12, 12)))
    monkeypatch.setattr("node.stages.delivery.sending.send_instances", correct_and_send)
    node.attempt_deliveries()
    node.attempt_deliveries()
    first, second = (dataset for dataset in pacs.stored if dataset.Modality == "SR")
    assert "v1" in first.SeriesDescription
    assert "v2" in second.SeriesDescription
    assert first.SOPInstanceUID in second.PredecessorDocumentsSequence[0].to_json()
