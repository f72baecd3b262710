"""Notices to the destinations that an exam has no result, or that a delivered result is retracted."""

import copy

import pydicom
import pytest

from db.states import ReviewState
from node.review import exam_actions
from node.review.corrections import relabel_lesion
from node.review.decisions import review_result
from node.stages.priors.file_import import import_files
from pipelines.vocabulary import Role
from tests.node.conftest import add_radiotherapy_end
from tests.support import readers
from tests.support.environment import find_debian_program, run_program
from tests.support.images import create_visit, flatten_series, save_images
from tests.support.peers import HOLD_INCOMPLETE

HOLD_IMMEDIATELY = "quiet_seconds = 0\nincomplete_seconds = 0"


def get_titles(datasets):
    return [(dataset.Modality, dataset.SeriesDescription.rsplit(" ", 2)[0]) for dataset in datasets]


def deliver_exam(node, pacs):
    """Deliver the result of one exam, clear `pacs.stored`, and return the exam's images."""
    pacs.start()
    node.run_until_idle(images := node.scan_visit("2025-01-29", (5, 2, 2)))
    node.attempt_deliveries()
    pacs.stored.clear()
    return images


def test_held_exam_sends_one_valid_notice_with_its_cause(make_node, pacs, tmp_path):
    objects = '["seg", "sr", "summary", "contours", "pdf"]'
    node, series = make_node(listener=HOLD_IMMEDIATELY, rest=HOLD_INCOMPLETE, objects=objects), create_visit()
    flair = series.pop(Role.FLAIR)
    pacs.start()
    (exam,) = node.run_until_idle(flatten_series(series))
    node.attempt_deliveries()
    add_radiotherapy_end(node)
    node.attempt_deliveries()
    assert get_titles(pacs.stored) == [(modality, "glionode NO RESULT v1") for modality in ("SR", "OT", "DOC")]
    for dataset in pacs.stored:
        dataset.save_as(path := tmp_path / f"{dataset.Modality}.dcm", enforce_file_format=True)
        assert (dataset.PatientID, dataset.StudyInstanceUID) == ("P1", flair[0].StudyInstanceUID)
        assert readers.list_dciodvfy_errors(path) == []
    assert readers.list_dsrdump_errors(tmp_path / "SR.dcm", "no valid result") == []
    assert exam["reason"] in run_program(find_debian_program("dsrdump"), "+Pl", tmp_path / "SR.dcm").stdout
    assert [(row["state"], len(row["deliveries"])) for row in node.list_exams()] == [("held", 3)]

    node.run_until_idle(flair)
    node.attempt_deliveries()
    (report,) = (dataset for dataset in pacs.stored[3:] if dataset.Modality == "SR")
    assert " v2 " in report.SeriesDescription
    assert pacs.stored[0].SOPInstanceUID in report.PredecessorDocumentsSequence[0].to_json()


def test_pending_hold_notice_is_cancelled_when_exam_resumes(make_node, pacs):
    node, series = make_node(listener=HOLD_IMMEDIATELY, rest=HOLD_INCOMPLETE), create_visit()
    flair = series.pop(Role.FLAIR)
    node.run_until_idle(flatten_series(series))
    node.attempt_deliveries()
    node.run_until_idle(flair)
    pacs.start()
    node.attempt_deliveries()
    assert [dataset.Modality for dataset in pacs.stored] == ["SEG", "SR"]
    assert "NO RESULT" not in pacs.stored[-1].SeriesDescription


@pytest.mark.parametrize("is_prior", [False, True])
def test_hold_notice_is_omitted_for_prior_or_before_release(make_node, pacs, tmp_path, is_prior):
    node = make_node(listener=HOLD_IMMEDIATELY, top="" if is_prior else 'release = "after-review"')
    pacs.start()
    import_files(node.site, save_images(create_visit()[Role.T1C], tmp_path / "disc"), lambda _: None, send=not is_prior)
    node.attempt_deliveries()
    assert ([exam["state"] for exam in node.list_exams()], pacs.offered_uids) == (["held"], [])


def resend_under_other_patient(node, images):
    image = copy.deepcopy(images[0])
    image.PatientID = "P2"
    node.run_until_idle([image])


@pytest.mark.parametrize(
    ("withdraw", "title"),
    [
        (lambda node, _: exam_actions.discard_exam(node.site, 1, []), "WITHDRAWN"),
        (lambda node, images: exam_actions.discard_exam(node.site, 1, [images[0].SeriesInstanceUID]), "WITHDRAWN"),
        (lambda node, _: exam_actions.move_exam(node.site, 1, "P2", None), "WITHDRAWN"),
        (resend_under_other_patient, "WITHDRAWN"),
        (lambda node, _: review_result(node.site, 1, ReviewState.REJECTED), "REJECTED"),
    ],
    ids=["discard", "discard series", "move", "hold", "reject"],
)
def test_withdrawn_result_is_retracted_once_in_original_study(make_node, pacs, withdraw, title):
    node = make_node(listener=HOLD_IMMEDIATELY, rest=HOLD_INCOMPLETE)
    withdraw(node, images := deliver_exam(node, pacs))
    node.attempt_deliveries()
    add_radiotherapy_end(node)
    node.attempt_deliveries()
    (notice,) = pacs.stored
    assert get_titles([notice]) == [("SR", f"glionode RESULT {title} v2")]
    assert (notice.PatientID, notice.StudyInstanceUID) == ("P1", images[0].StudyInstanceUID)
    assert "Do not use" in notice.to_json()
    assert len(notice.PredecessorDocumentsSequence) == 1


@pytest.mark.parametrize(("kind", "modality"), [("seg", "SEG"), ("contours", "OT"), ("rtstruct", "RTSTRUCT")])
def test_retraction_uses_output_kind_that_destination_accepts(make_node, pacs, tmp_path, kind, modality):
    node = make_node(objects=f'["{kind}"]')
    deliver_exam(node, pacs)
    review_result(node.site, 1, ReviewState.REJECTED)
    node.attempt_deliveries()
    (notice,) = pacs.stored
    assert notice.Modality == modality
    assert "RESULT REJECTED" in notice.SeriesDescription
    assert pacs.offered_uids.count(notice.SOPInstanceUID) == 1
    notice.save_as(tmp_path / "notice.dcm", enforce_file_format=True)
    assert readers.list_dciodvfy_errors(tmp_path / "notice.dcm") == []
    assert kind != "seg" or pydicom.dcmread(tmp_path / "notice.dcm").pixel_array.any()


def test_result_is_resent_when_hold_ends(node, pacs):
    resend_under_other_patient(node, deliver_exam(node, pacs))
    node.attempt_deliveries()
    exam_actions.reprocess_exam(node.site, 1, "first", withhold_priors=True)
    node.attempt_deliveries()
    assert [dataset.Modality for dataset in pacs.stored] == ["SR", "SEG", "SR"]
    assert " volumes v3 " in pacs.stored[-1].SeriesDescription


def test_reinstated_seg_gets_new_uid(node, pacs):
    deliver_exam(node, pacs)
    for decision in (ReviewState.REJECTED, ReviewState.ACCEPTED):
        review_result(node.site, 1, decision)
        node.attempt_deliveries()
    seg, report = pacs.stored[1:]
    assert " segmentation v3 " in seg.SeriesDescription
    assert " volumes v3 " in report.SeriesDescription
    assert pacs.offered_uids.count(seg.SOPInstanceUID) == 1
    assert seg.SOPInstanceUID in report.to_json()
    assert seg.pixel_array.any()


def test_undelivered_retraction_is_reissued_after_cause_changes(node, pacs):
    resend_under_other_patient(node, deliver_exam(node, pacs))
    pacs.statuses = [0xA700]
    node.attempt_deliveries()
    exam_actions.discard_exam(node.site, 1, [])
    node.attempt_deliveries()
    assert ["discarded" in dataset.to_json() for dataset in pacs.stored] == [True]


def test_failed_retraction_can_be_resent(make_node, pacs):
    node = make_node(rest="[delivery]\ngive_up_days = 0")
    deliver_exam(node, pacs)
    exam_actions.discard_exam(node.site, 1, [])
    pacs.statuses = [0xA700]
    node.attempt_deliveries()
    assert [delivery["state"] for delivery in node.list_exams()[0]["deliveries"]] == ["failed"]
    exam_actions.resend_exam(node.site, 1)
    node.attempt_deliveries()
    assert get_titles(pacs.stored) == [("SR", "glionode RESULT WITHDRAWN v2")]


def test_unsent_result_is_not_retracted(node, pacs):
    pacs.start()
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    for patient_id in ("P2", "P3"):
        exam_actions.move_exam(node.site, 1, patient_id, None)
        node.attempt_deliveries()
    assert pacs.offered_uids == []


def test_resent_discarded_study_continues_version_numbers(node, pacs):
    images = deliver_exam(node, pacs)
    exam_actions.discard_exam(node.site, 1, [])
    node.attempt_deliveries()
    assert [exam["exam"] for exam in node.run_until_idle(images)] == [1]
    node.attempt_deliveries()
    assert " volumes v3 " in pacs.stored[-1].SeriesDescription


@pytest.mark.parametrize("is_moved", [False, True])
def test_released_result_is_retracted_when_corrected_or_moved(make_node, pacs, is_moved):
    node = make_node(top='release = "after-review"')
    deliver_exam(node, pacs)
    if is_moved:
        relabel_lesion(node.site, 1, "L1", None)
    review_result(node.site, 1 + is_moved, ReviewState.ACCEPTED)
    node.attempt_deliveries()
    pacs.stored.clear()
    if is_moved:
        exam_actions.move_exam(node.site, 1, "P2", None)
    else:
        relabel_lesion(node.site, 1, "L1", None)
    node.attempt_deliveries()
    assert get_titles(pacs.stored) == [("SR", "glionode RESULT WITHDRAWN v2")]
