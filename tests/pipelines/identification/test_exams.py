from datetime import timedelta

import pytest

from node.outputs.source import generate_uid
from pipelines.errors import UnusableInputError
from pipelines.vocabulary import Role
from tests.pipelines.identification.test_selection import add_series, get_selected_uids, get_uids, save_as_exam
from tests.support.images import (
    VISIT_START,
    create_visit,
    flatten_series,
)


def test_exam_merges_studies_within_three_hours_by_series_time(tmp_path):
    visit = create_visit(split=True)
    for image in visit[Role.T2]:
        image.StudyTime = "230000"
    assert get_selected_uids(save_as_exam(flatten_series(visit), tmp_path)) == get_uids(visit)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"SeriesTime": "130000", "StudyInstanceUID": generate_uid()}, "more than three hours apart"),
        ({"SeriesDate": "20240307"}, "more than three hours apart"),
        ({"PatientID": "P2"}, "differ in the patient's id"),
        ({"PatientID": "P2", "StudyInstanceUID": generate_uid()}, "2 patients"),
        ({"PatientBirthDate": "19700101"}, "birth date"),
    ],
)
def test_exam_rejects_series_of_other_visit_or_patient(tmp_path, tags, message):
    visit = create_visit(PatientBirthDate="19600101")
    for image in visit[Role.T2]:
        image.update(tags)
    with pytest.raises(UnusableInputError, match=message):
        get_selected_uids(save_as_exam(flatten_series(visit), tmp_path))


def test_get_single_exam_rejects_two_exams(tmp_path):
    with pytest.raises(UnusableInputError, match="holds 2 exams"):
        save_as_exam(
            flatten_series(create_visit()) + flatten_series(create_visit(VISIT_START + timedelta(hours=1))), tmp_path
        )


def test_exam_merges_t1gd_study_despite_second_unenhanced_t1(tmp_path):
    visit = create_visit()
    images = add_series(visit, Role.T1, SeriesDescription="T1 SAG", SeriesTime="090330")
    for image in visit[Role.T1C]:
        image.StudyInstanceUID = "2.25.1"
    assert get_selected_uids(save_as_exam(images, tmp_path)) == get_uids(visit)


def test_exam_date_ignores_derived_map(tmp_path):
    exam = save_as_exam(add_series(create_visit(), Role.T2, SeriesDescription="ADC", SeriesDate="19000101"), tmp_path)
    assert (exam.date, exam.started_at) == (VISIT_START.date(), VISIT_START + timedelta(minutes=1))
