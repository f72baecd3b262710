"""Persistence of a reader's decision between conflicting copies of an image."""

import pytest
from pydicom import uid
from sqlalchemy import update

from db.tables import Exam, Instance
from node.review import exam_actions
from pipelines.vocabulary import Role
from tests.support.images import create_series, create_visit, flatten_series
from tests.support.ingest import age_instances, copy_with_tags, count_instance_states, get_states


def transcode_images(images):
    copies = copy_with_tags(images)
    for image in copies:
        image.compress(uid.RLELossless, generate_instance_uid=False)
        image.private_block(0x0009, "PACS", create=True).add_new(1, "LO", "coerced")
        image.file_meta.SendingApplicationEntityTitle = "ROUTER"
    return copies


@pytest.mark.parametrize(
    ("use", "tags"),
    [
        ("first", {"PatientID": "P2"}),
        ("latest", {"PatientID": "P2"}),
        ("first", {"IssuerOfPatientID": "South"}),
        ("latest", {"PatientBirthDate": "19610101"}),
        ("first", {"PixelSpacing": [1, 1]}),
        ("latest", {"PixelData": bytes(range(143)) * 2}),
    ],
)
def test_overruled_copy_does_not_hold_exam_again_even_after_expiry(node, use, tags):
    node.run_until_idle(first := flatten_series(create_visit(IssuerOfPatientID="North", PatientBirthDate="19600101")))
    latest = copy_with_tags(first, **tags)
    assert get_states(node.run_until_idle(latest)) == ["held"]
    exam_actions.reprocess_exam(node.site, 1, use)
    exams, overruled = node.run_until_idle(), latest if use == "first" else first
    assert exams[-1]["state"] == "ready"
    assert node.run_until_idle(overruled) == exams
    age_instances(node, 31)
    assert count_instance_states(node) == {"in use": 28}
    assert (node.run_until_idle(transcode_images(overruled)), node.job_count) == (exams, 2)


def test_decision_covers_later_series_of_overruled_patient_but_not_third_patient(node):
    node.run_until_idle(images := flatten_series(create_visit()))
    node.run_until_idle(copy_with_tags(images, PatientID="P2"))
    exam_actions.reprocess_exam(node.site, 1, "latest")
    exams = node.run_until_idle()
    assert (
        node.run_until_idle(create_series(SeriesDescription="DWI", StudyInstanceUID=images[0].StudyInstanceUID))
        == exams
    )
    assert node.run_until_idle(copy_with_tags(images[:1], PatientID="P3"))[-1]["state"] == "held"


def test_backfill_preserves_decision_from_format_0003(node):
    node.run_until_idle(images := flatten_series(create_visit()))
    node.run_until_idle(overruled := copy_with_tags(images, PatientID="P2"))
    exam_actions.reprocess_exam(node.site, 1, "first")
    with node.site.database.begin_write() as session:
        session.execute(update(Instance).values(study_instance_uid=None))
        session.execute(update(Exam).values(overruled_copies=None))
    exams = node.run_until_idle()
    assert (get_states(exams), node.run_until_idle(transcode_images(overruled))) == (["ready"], exams)


def test_moved_exam_keeps_copies_and_late_series_under_former_id(node):
    node.run_until_idle(images := flatten_series(create_visit()))
    exam_actions.move_exam(node.site, 1, "P2", None)
    late_series = create_series(SeriesDescription="DWI", StudyInstanceUID=images[0].StudyInstanceUID)
    (exam,) = node.run_until_idle(images + transcode_images(images) + late_series)
    assert (exam["patient_id"], exam["state"], len(exam["series"])) == ("P2", "ready", 5)


@pytest.mark.parametrize("is_moved_first", [False, True])
def test_moved_exam_is_delivered_once_all_images_have_new_id(node, pacs, is_moved_first):
    node.run_until_idle(images := flatten_series(create_visit()))
    corrected = copy_with_tags(images, PatientID="P2")
    if not is_moved_first:
        node.run_until_idle(corrected[:7])
    exam_actions.move_exam(node.site, 1, "P2", None)
    assert get_states(node.run_until_idle(corrected[:7])) == ["ready"]
    node.run_until_idle(corrected[7:])
    node.run_until_idle(transcode_images(images))
    pacs.start()
    node.attempt_deliveries()
    assert get_states(node.list_exams()) == ["delivered"]
    assert [dataset.PatientID for dataset in pacs.stored] == ["P2", "P2"]


def test_move_to_same_patient_overrules_copies_of_other_patient(node):
    node.run_until_idle(images := flatten_series(create_visit()))
    node.run_until_idle(overruled := copy_with_tags(images, PatientID="P2"))
    exam_actions.move_exam(node.site, 1, "P1", None)
    assert get_states(node.run_until_idle(overruled + transcode_images(overruled))) == ["ready"]


def test_discarded_images_expire_from_discard_time_unless_committed(node):
    node.run_until_idle(flatten_series(images := create_visit()))
    with node.site.database.begin_write() as session:
        condition = Instance.sop_instance_uid == images[Role.T2][0].SOPInstanceUID
        session.execute(update(Instance).where(condition).values(is_committed=True))
    age_instances(node, 100)
    exam_actions.discard_exam(node.site, 1, [])
    age_instances(node, 29)
    assert count_instance_states(node) == {"overruled": 28}
    age_instances(node, 2)
    assert count_instance_states(node) == {"overruled": 1}
