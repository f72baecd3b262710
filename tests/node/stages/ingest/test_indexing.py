import copy
import random
import sys
from dataclasses import replace
from datetime import timedelta

import pydicom
import pytest
from pydicom import uid

from db.tables import Exam
from node.outputs.aligned_images import write_aligned_images
from node.outputs.result import write_result
from node.records.views.listings import list_site_notes, load_volume_history
from node.stages.ingest import indexing
from node.stages.ingest.validation import validate_exam
from pipelines.errors import UnusableInputError
from pipelines.inference.manifest import Manifest
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import REPORTED_LABELS, Label, Role
from tests.support.images import (
    VISIT_START,
    create_noise,
    create_oblique_grid,
    create_processed_exam,
    create_series,
    create_visit,
    flatten_series,
)
from tests.support.ingest import get_states
from tests.support.peers import HOLD_INCOMPLETE


def get_series_uid_sets(exams):
    return {frozenset(series["series_instance_uid"] for series in exam["series"]) for exam in exams}


def test_each_image_restarts_quiet_period(make_node):
    node, deadlines = make_node(listener="quiet_seconds = 30"), []
    for image in flatten_series(create_visit())[:3]:
        node.receive_images([image])
        assert node.take_due_tasks() == []
        with node.site.database.begin_read() as session:
            exam = session.get_one(Exam, 1)
            assert exam.due_at - exam.last_received_at == timedelta(seconds=30)
            deadlines.append(exam.due_at)
    assert deadlines[0] < deadlines[1] < deadlines[2]


def test_validation_task_with_outdated_revision_does_nothing(node):
    images = flatten_series(create_visit())
    node.receive_images(images[:-1])
    (outdated_task,) = node.take_due_tasks()
    node.receive_images(images[-1:])
    indexing.index_received_instances(node.site)
    assert not validate_exam(node.site, outdated_task.row_id, outdated_task.revision)
    assert (get_states(node.run_until_idle()), node.job_count) == (["ready"], 1)


def test_incomplete_exam_waits_before_hold(make_node):
    node = make_node(listener="quiet_seconds = 0\nincomplete_seconds = 600")
    (exam,) = node.run_until_idle(create_visit()[Role.T1])
    assert exam["state"] == "receiving"
    assert "lacks T1Gd and FLAIR" in exam["reason"]


def test_held_exam_names_missing_images_and_resumes_on_arrival(make_node):
    node, series_by_role = make_node(rest=HOLD_INCOMPLETE), create_visit()
    flair, missing_image = series_by_role.pop(Role.FLAIR), series_by_role[Role.T2].pop(3)
    (exam,) = node.run_until_idle(flatten_series(series_by_role))
    assert exam["state"] == "held"
    assert exam["ce_ml"] is None
    assert "lacks FLAIR" in exam["reason"]
    (exam,) = node.run_until_idle(flair)
    assert exam["state"] == "held"
    assert "gap between slices 3 and 4" in exam["reason"]
    assert get_states(node.run_until_idle([missing_image])) == ["ready"]


def test_duplicates_do_not_change_exam(node):
    images = flatten_series(create_visit())
    expected = node.run_until_idle(images)
    recoded = copy.deepcopy(images)
    for image in recoded:
        image.compress(uid.RLELossless, generate_instance_uid=False)
        image.InstitutionName = "Added by PACS"
    node.receive_images(images + recoded)
    assert (node.take_due_tasks(), node.list_exams()) == ([], expected)


def test_non_image_and_own_objects_are_stored_without_tasks(node):
    expected = node.run_until_idle(flatten_series(create_visit()))
    own_objects = [pydicom.dcmread(path) for path in node.site.storage.results.glob("*/s??.dcm")]
    node.receive_images([*own_objects, *create_series(SOPClassUID=uid.CTImageStorage, Modality="CT", PatientID="P2")])
    node.site.storage.receive_bytes("0" * 64, [b"no DICOM at all"])
    assert (node.take_due_tasks(), node.list_exams()) == ([], expected)
    assert [note.split()[-1] for note in list_site_notes(node.site)] == ["1.", "8."]
    assert node.site.storage.get_image_path("0" * 64).read_bytes() == b"no DICOM at all"


def test_crash_during_indexing_loses_no_instance(node, monkeypatch):
    node.receive_images(flatten_series(create_visit()))
    with monkeypatch.context() as patch:
        patch.setattr(indexing, "_create_row", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            node.take_due_tasks()
    assert get_states(node.run_until_idle()) == ["ready"]
    assert node.site.storage.list_inbox_files() == []


@pytest.mark.parametrize("seed", range(6))
def test_grouping_is_independent_of_arrival_order(node, seed):
    visits = [
        create_visit(split=True),
        create_visit(VISIT_START + timedelta(hours=1)),  # complete by itself, so it is a separate exam
        create_visit(VISIT_START + timedelta(hours=7), split=True),
        create_visit(PatientID="P2", split=True),
    ]
    rng = random.Random(seed)
    images = [image for visit in visits for image in flatten_series(visit)]
    rng.shuffle(images)
    while images:
        batch_size = rng.choice([1, 3, 40])
        exams, images = node.run_until_idle(images[:batch_size]), images[batch_size:]
    assert get_series_uid_sets(exams) == {
        frozenset(series[0].SeriesInstanceUID for series in visit.values()) for visit in visits
    }
    assert get_states(exams) == ["ready"] * 4


def test_grouping_separates_visits_hours_apart(node):
    first, second = create_visit(split=True), create_visit(VISIT_START + timedelta(hours=5), split=True)
    exams = node.run_until_idle(first[Role.T1] + first[Role.T2] + second[Role.T1C] + second[Role.FLAIR])
    assert [(exam["state"], set(get_selected_series(exam))) for exam in exams] == [
        ("held", {"t1", "t2"}),
        ("ready", {"t1c", "flair"}),
    ]


def test_late_end_slices_supersede_result_and_deliveries(node, pacs):
    images = flatten_series(create_visit())
    (first,) = node.run_until_idle(images[:-1])
    (second,) = node.run_until_idle(images[-1:])
    pacs.start()
    node.attempt_deliveries()
    assert pacs.offered_uids == [delivery["sop_instance_uid"] for delivery in second["deliveries"]]
    assert first["deliveries"][0]["sop_instance_uid"] not in pacs.offered_uids
    assert len(list(node.site.storage.results.glob("*/seg.dcm"))) == 2


def test_late_series_causes_rerun_only_if_preferred(node):
    series_by_role = create_visit()
    study_tags = {"StudyInstanceUID": series_by_role[Role.T1][0].StudyInstanceUID}
    node.run_until_idle(flatten_series(series_by_role))
    assert get_states(node.run_until_idle(create_series(Role.T2, SeriesDescription="DWI", **study_tags))) == ["ready"]
    assert node.job_count == 1
    thin_volume = create_noise(create_oblique_grid((21, 13, 11), (1, 0.9, 0.5)))
    assert get_states(node.run_until_idle(create_series(Role.FLAIR, thin_volume, **study_tags))) == ["ready"]
    assert node.job_count == 2


def test_result_is_discarded_if_images_arrive_during_job(node):
    images = flatten_series(create_visit())
    node.during_job = lambda: (node.receive_images(images[-1:]), indexing.index_received_instances(node.site))
    node.run_until_idle(images[:-1])
    assert (node.job_count, len(list(node.site.storage.results.glob("*/seg.dcm")))) == (2, 1)


def test_unusable_input_holds_exam_and_withdraws_earlier_result(node, pacs):
    def raise_unusable_input():
        raise UnusableInputError("The brain measures 5 mL.")

    images = flatten_series(create_visit())
    node.run_until_idle(images[:-1])
    node.during_job = raise_unusable_input
    (exam,) = node.run_until_idle(images[-1:])
    assert (exam["state"], exam["reason"], exam["ce_ml"]) == ("held", "The brain measures 5 mL.", None)
    pacs.start()
    assert node.attempt_deliveries() == []
    assert [
        ("NO RESULT" in notice.SeriesDescription, exam["reason"] in notice.to_json()) for notice in pacs.stored
    ] == [(True, True)]


def test_later_visit_with_same_study_uid_is_separate_exam(node):
    (expected,) = node.run_until_idle(first := flatten_series(create_visit()))
    second = create_visit(VISIT_START + timedelta(days=2), StudyInstanceUID=first[0].StudyInstanceUID)
    assert get_states(node.run_until_idle(second.pop(Role.T1C))) == ["ready", "held"]
    for images in second.values():
        node.run_until_idle(images[:3])
        exams = node.run_until_idle(images[3:])
    assert (exams[0], exams[1]["state"], str(exams[1]["date"]), len(exams)) == (expected, "ready", "2024-03-07", 2)


def test_fallback_model_is_used_until_missing_sequence_arrives(make_node, tmp_path):
    manifest = Manifest(name="no-t2", channels=(Role.T1, Role.T1C, Role.FLAIR), labels={1: 1, 2: 2})
    (tmp_path / "models" / "no-t2").mkdir(parents=True)
    manifest.write_json(tmp_path / "models" / "no-t2")
    node, series_by_role = make_node(rest='for_missing_sequences = ["no-t2"]\ndirectory = "models"'), create_visit()
    assert get_states(node.run_until_idle(series_by_role[Role.T1] + series_by_role[Role.T1C])) == ["held"]
    assert get_states(node.run_until_idle(series_by_role[Role.FLAIR])) == ["ready"]
    assert (get_states(node.run_until_idle(series_by_role[Role.T2])), node.models) == (["ready"], ["no-t2", "compact"])


def test_copy_replaces_image_whose_file_was_deleted(node):
    node.run_until_idle(images := flatten_series(create_visit()))
    for path in node.site.storage.root.glob("images/*/*"):
        path.unlink()
    for image in images:
        image.InstitutionName = "Added by PACS"
    assert (get_states(node.run_until_idle(images)), node.job_count) == (["ready"], 2)


def get_selected_series(exam):
    return {series["role"]: series["description"] for series in exam["series"] if series["selected"]}


def test_series_selection_prefers_protocol_of_previous_visit(node):
    thin_volume = create_noise(create_oblique_grid((21, 13, 11), (1, 0.9, 0.5)))
    node.run_until_idle(flatten_series(create_visit()))
    for patient_id in ("P1", "P2"):
        images = flatten_series(create_visit(VISIT_START + timedelta(days=90), PatientID=patient_id))
        study_tags = {key: images[0].get(key) for key in ("StudyInstanceUID", "StudyDate", "PatientID")}
        exams = node.run_until_idle(
            images + create_series(Role.FLAIR, thin_volume, SeriesDescription="FLAIR 3D", **study_tags)
        )
    assert [get_selected_series(exam)["flair"] for exam in exams] == ["FLAIR", "FLAIR", "FLAIR 3D"]


def test_series_rules_assign_prefer_and_exclude_series(make_node):
    rules = {"vol [7]*": "T1Gd", "* tse": "other"}
    node = make_node(
        rest="".join(f'[[series_rules]]\nname = "{name}"\nrole = "{role}"\n' for name, role in rules.items())
    )
    images = flatten_series(create_visit())
    (exam,) = node.run_until_idle(
        images + create_series(Role.T1, SeriesDescription="VOL [7] b", StudyInstanceUID=images[0].StudyInstanceUID)
    )
    assert get_selected_series(exam)["t1c"] == "VOL [7] b"
    assert "t2" not in get_selected_series(exam)


def test_validation_holds_visit_with_too_many_images(node, monkeypatch):
    monkeypatch.setattr("node.stages.ingest.validation.MAX_FILES", 20)
    assert "28 images, and the limit is 20" in node.run_until_idle(flatten_series(create_visit()))[0]["reason"]


def test_core_and_cavity_volumes_are_stored(node):
    def segment_with_four_labels(job):
        result = create_processed_exam(job.exam)
        result.segmentation.labels.array[6, 8:12, :5] = Label.CORE
        result.segmentation.labels.array[2, 8:12, :10] = Label.CAVITY
        result = replace(result, segmentation=replace(result.segmentation, measured_labels=REPORTED_LABELS))
        write_aligned_images(result.segmentation, job.output_directory)
        return write_result(result, job.output_directory, job.tracking_key, Stopwatch())

    node.segment = segment_with_four_labels
    node.run_until_idle(flatten_series(create_visit()))
    (row,) = load_volume_history(node.site, "P1", None).rows
    assert (row["core_ml"], row["cavity_ml"]) == (0.027, 0.054)


def test_second_visit_with_same_study_uid_never_replaces_first_even_if_preferred(node):
    def create_visit_images(started_at, **tags):
        series_by_role = create_visit(started_at, **tags)
        for image in series_by_role[Role.T1]:
            image.SeriesDescription = "T1 MPRAGE pre"
        return flatten_series(series_by_role)

    (first,) = node.run_until_idle(images := create_visit_images(VISIT_START))
    exams = node.run_until_idle(
        create_visit_images(VISIT_START + timedelta(days=2), StudyInstanceUID=images[0].StudyInstanceUID)
    )
    assert [(str(exam["date"]), exam["state"]) for exam in exams] == [("2024-03-05", "ready"), ("2024-03-07", "ready")]
    assert (get_series_uid_sets(exams[:1]), node.job_count) == (get_series_uid_sets([first]), 2)


def test_reformat_created_days_later_stays_in_its_exam(node):
    node.run_until_idle(images := flatten_series(create_visit()))
    reformat = create_visit(VISIT_START + timedelta(days=2), StudyInstanceUID=images[0].StudyInstanceUID)[Role.T1C]
    for image in reformat:
        image.ImageType = ["DERIVED", "SECONDARY", "MPR"]
    assert (get_states(node.run_until_idle(reformat)), node.job_count) == (["ready"], 1)
