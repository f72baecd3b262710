from datetime import timedelta

import pytest

from db.states import ReviewState
from db.tables import Search
from node.records.views.listings import load_volume_history
from node.review import exam_actions, merges
from node.review.decisions import review_result
from node.stages.priors.retrieval import _build_study_criteria
from pipelines.errors import UnusableInputError
from pipelines.vocabulary import Role
from tests.support.images import VISIT_START, create_visit, flatten_series
from tests.support.ingest import copy_with_tags

FOLLOW_UP_START = VISIT_START + timedelta(days=90)


def test_validation_holds_empty_patient_id(node):
    (exam,) = node.run_until_idle(flatten_series(create_visit(PatientID=" ")))
    assert exam["state"] == "held"
    assert "patient ID is empty" in exam["reason"]


@pytest.mark.parametrize(
    ("tags", "cause"), [({"PatientBirthDate": "19610101"}, "birth date"), ({"PatientSex": "M"}, "sex")]
)
def test_validation_holds_known_id_with_other_demographics(node, tags, cause):
    demographics = {"PatientBirthDate": "19600101", "PatientSex": "F"}
    node.run_until_idle(flatten_series(create_visit(**demographics)))
    first, second = node.run_until_idle(flatten_series(create_visit(FOLLOW_UP_START, **demographics | tags)))
    assert first["state"] == "ready"
    assert second["state"] == "held"
    assert f"The {cause} differs" in second["reason"]
    history = load_volume_history(node.site, "P1", None)
    assert len(history.rows) == 1
    assert "is held" in history.gaps[0]


def test_missing_demographics_and_padded_id_match_same_patient(node):
    node.run_until_idle(flatten_series(create_visit(FOLLOW_UP_START, PatientBirthDate="19600101", PatientSex="F")))
    node.run_until_idle(flatten_series(create_visit(PatientID=" P1", PatientSex="O")))
    assert [row["date"] for row in load_volume_history(node.site, "P1 ", None).rows] == ["2024-03-05", "2024-06-03"]


def test_different_issuers_are_different_patients(node):
    node.run_until_idle(
        flatten_series(create_visit(IssuerOfPatientID="North"))
        + flatten_series(create_visit(IssuerOfPatientID="South"))
    )
    with pytest.raises(UnusableInputError, match=r'"North", "South". Choose one with --issuer'):
        load_volume_history(node.site, "P1", None)
    assert len(load_volume_history(node.site, "P1", "South").rows) == 1


def test_default_issuer_of_sender_matches_existing_patient(make_node):
    node = make_node(listener='quiet_seconds = 0\ndefault_issuers = { MR1 = "North" }')
    scanner_images = flatten_series(create_visit(FOLLOW_UP_START))
    for image in scanner_images:
        image.file_meta.SendingApplicationEntityTitle = "MR1"
    node.run_until_idle(flatten_series(create_visit(IssuerOfPatientID="North")) + scanner_images)
    assert len(load_volume_history(node.site, "P1", None).rows) == 2


def test_validation_holds_known_study_under_other_id(node):
    images = flatten_series(create_visit())
    node.run_until_idle(images)
    _, second = node.run_until_idle(
        flatten_series(create_visit(PatientID="P2", StudyInstanceUID=images[0].StudyInstanceUID))
    )
    assert second["state"] == "held"
    assert "also in exam 1" in second["reason"]


@pytest.mark.parametrize("use", ["first", "latest"])
def test_conflicting_pixels_hold_exam_until_copy_is_selected(node, use):
    series_by_role = create_visit()
    node.run_until_idle(flatten_series(series_by_role))
    (exam,) = node.run_until_idle(
        copy_with_tags(series_by_role[Role.T2][:1], PixelData=series_by_role[Role.T2][1].PixelData)
    )
    assert exam["state"] == "held"
    assert exam["ce_ml"] is None
    assert "Both copies are kept" in exam["reason"]
    with pytest.raises(UnusableInputError, match="--use first"):
        exam_actions.reprocess_exam(node.site, 1, None)
    exam_actions.reprocess_exam(node.site, 1, use)
    assert [exam["state"] for exam in node.run_until_idle()] == ["ready"]
    assert len(list(node.site.storage.root.glob("images/*/*"))) == len(flatten_series(series_by_role)) + 1


def test_exam_resent_under_corrected_id_can_be_reassigned(node):
    images = flatten_series(create_visit())
    node.run_until_idle(images)
    assert [exam["state"] for exam in node.run_until_idle(copy_with_tags(images, PatientID="P2"))] == ["held"]
    exam_actions.reprocess_exam(node.site, 1, "latest")
    node.run_until_idle()
    assert [len(load_volume_history(node.site, patient_id, None).rows) for patient_id in ("P1", "P2")] == [0, 1]
    exam_actions.discard_exam(node.site, 2, [])  # the corrected ID was wrong
    node.run_until_idle(images)
    assert [len(load_volume_history(node.site, patient_id, None).rows) for patient_id in ("P1", "P2")] == [1, 0]


def test_complete_copy_replaces_truncated_copy(node):
    images = flatten_series(create_visit())
    node.run_until_idle(copy_with_tags(images[:1], PixelData=b"\0\0") + images[1:])
    assert ([exam["state"] for exam in node.run_until_idle(images[:1])], node.job_count) == (["ready"], 2)


def test_discard_of_wrong_exam_releases_corrected_exam(node):
    node.run_until_idle(wrong_images := flatten_series(create_visit(PatientID="P2")))
    node.run_until_idle(flatten_series(create_visit(StudyInstanceUID=wrong_images[0].StudyInstanceUID)))
    exam_actions.discard_exam(node.site, 1, [])
    assert [(exam["state"], exam["ce_ml"] is None) for exam in node.run_until_idle()] == [
        ("held", True),
        ("ready", False),
    ]


def test_discarded_series_is_excluded_until_resent(node):
    node.run_until_idle(flatten_series(series_by_role := create_visit()))
    exam_actions.discard_exam(node.site, 1, [series_by_role[Role.T2][0].SeriesInstanceUID])
    node.run_until_idle()
    assert "lacks T2" in node.get_volume_fields("warnings")[0][-1]
    node.run_until_idle(series_by_role[Role.T2])
    assert node.get_volume_fields("warnings") == [["Mind this."]]


def test_withdrawn_result_stays_withdrawn_while_images_arrive(node):
    node.run_until_idle(flatten_series(series_by_role := create_visit(IssuerOfPatientID="North")))
    assert (
        node.run_until_idle(copy_with_tags(series_by_role[Role.T1][:1], IssuerOfPatientID="South"))[0]["state"]
        == "held"
    )
    node.receive_images(copy_with_tags(series_by_role[Role.T1][1:2], IssuerOfPatientID="South"))
    node.take_due_tasks()
    assert [(exam["state"], exam["ce_ml"]) for exam in node.list_exams()] == [("receiving", None)]


@pytest.mark.parametrize(("tags", "sent_count"), [({"PatientID": ""}, 2), ({"PatientBirthDate": "19610101"}, 4)])
def test_moved_exam_joins_patient_and_is_delivered_only_if_id_matches(node, pacs, tags, sent_count):
    pacs.start()
    node.run_until_idle(flatten_series(create_visit(PatientBirthDate="19600101")))
    assert node.run_until_idle(flatten_series(create_visit(FOLLOW_UP_START, **tags)))[1]["state"] == "held"
    exam_actions.move_exam(node.site, 2, "P1", None)
    node.run_until_idle()
    assert node.attempt_deliveries() == []
    assert len(pacs.stored) == sent_count
    assert len(load_volume_history(node.site, "P1", None).rows) == 2
    assert ("name another patient" in node.list_exams()[1]["reason"]) == (sent_count == 2)


def test_move_to_other_issuer_delivers_no_data_of_target_patient(node, pacs):
    pacs.start()
    node.run_until_idle(flatten_series(create_visit(IssuerOfPatientID="North")))
    node.run_until_idle(flatten_series(create_visit(FOLLOW_UP_START, IssuerOfPatientID="South")))
    node.attempt_deliveries()
    sent_count = len(pacs.stored)
    exam_actions.move_exam(node.site, 2, "P1", "North")
    node.attempt_deliveries()
    (notice,) = pacs.stored[sent_count:]
    assert "RESULT WITHDRAWN" in notice.SeriesDescription
    assert notice.IssuerOfPatientID == "South"
    assert "name another patient" in node.list_exams()[1]["reason"]


def test_validation_holds_emergency_id_reused_after_merge(node):
    node.run_until_idle(flatten_series(create_visit(PatientBirthDate="19500101")))
    node.run_until_idle(flatten_series(create_visit(FOLLOW_UP_START, PatientID="ER7", PatientBirthDate="")))
    merges.merge_patients(node.site, ("ER7", None), ("P1", None), force=False)
    for days in (90, 180):
        exams = node.run_until_idle(
            flatten_series(
                create_visit(FOLLOW_UP_START + timedelta(days), PatientID="ER7", PatientBirthDate="19900202")
            )
        )
    assert [exam["state"] for exam in exams] == ["ready", "ready", "held", "held"]


def test_forced_merge_does_not_hold_later_exams(node):
    birth_dates = {"P1": "19500101", "P2": "19500110"}
    for patient_id, birth_date in birth_dates.items():
        node.run_until_idle(flatten_series(create_visit(PatientID=patient_id, PatientBirthDate=birth_date)))
    merges.merge_patients(node.site, ("P2", None), ("P1", None), force=True)
    for patient_id, birth_date in birth_dates.items():
        exams = node.run_until_idle(
            flatten_series(create_visit(FOLLOW_UP_START, PatientID=patient_id, PatientBirthDate=birth_date))
        )
    assert [exam["state"] for exam in exams] == ["ready"] * 4


def test_move_does_not_restore_rejected_result(node):
    node.run_until_idle(flatten_series(create_visit()))
    review_result(node.site, 1, ReviewState.REJECTED)
    exam_actions.move_exam(node.site, 1, "P1", None)
    (exam,) = node.run_until_idle()
    assert (node.job_count, exam["review"], exam["ce_ml"]) == (2, "rejected", None)


def test_discarded_exam_is_not_fetched_but_is_restored_when_resent(node):
    forwarded = copy_with_tags(images := flatten_series(create_visit()), AccessionNumber="BY-PACS")
    node.run_until_idle(images)
    node.run_until_idle(forwarded)
    exam_actions.discard_exam(node.site, 1, [])
    with node.site.database.begin_read() as session:
        assert _build_study_criteria(session, Search(dicom_id="P1")).known_studies == {images[0].StudyInstanceUID}
    assert [exam["state"] for exam in node.run_until_idle(forwarded)] == ["ready"]
