from collections import Counter

import pytest

from benchmarks.identification import evaluate_studies
from pipelines.dicom.directory import read_directory
from pipelines.identification.exams import get_single_exam
from pipelines.identification.phases import Evidence
from pipelines.vocabulary import Role
from tests.support.images import (
    create_noise,
    create_oblique_grid,
    create_series,
    create_visit,
    flatten_series,
    save_images,
)


def save_as_exam(images, directory):
    return get_single_exam(read_directory(save_images(images, directory)).series)


def add_series(visit, role, volume=None, **tags):
    default_tags = {"StudyInstanceUID": visit[Role.T1][0].StudyInstanceUID, "SeriesNumber": 9, "SeriesTime": "093000"}
    return flatten_series(visit) + create_series(role, volume, **default_tags | tags)


def get_selected_uids(exam):
    return {role: stack.series.header.series_instance_uid for role, stack in exam.get_checked_stacks().items()}


def get_uids(visit):
    return {role: images[0].SeriesInstanceUID for role, images in visit.items()}


@pytest.mark.slow
def test_select_series_is_accurate_on_names_of_public_studies():
    counts = Counter(outcome for _, outcome, *_ in evaluate_studies())
    assert counts["right"] >= 0.99 * counts.total()
    assert counts["wrong"] == 0


def test_selection_guesses_phase_from_order_without_names(tmp_path):
    visit = create_visit(SeriesDescription="Head", ContrastBolusAgent="")
    exam = save_as_exam(flatten_series(visit), tmp_path)
    assert get_selected_uids(exam) == get_uids(visit)
    assert exam.selection.selected[Role.T1C].evidence is Evidence.GUESS


def test_selection_ignores_agent_tag_on_every_series(tmp_path):
    visit = create_visit(ContrastBolusAgent="Gadobutrol")
    assert get_selected_uids(save_as_exam(flatten_series(visit), tmp_path)) == get_uids(visit)


@pytest.mark.parametrize(
    ("role", "tags"),
    [
        (Role.T1C, {"SeriesDescription": "T1 post SUB"}),
        (Role.T1, {"SeriesDescription": "T1 POST-PRE"}),
        (Role.T1C, {"ImageType": ["DERIVED", "SECONDARY", "MIP"]}),
        (Role.T1C, {"ImageType": ["DERIVED", "SECONDARY", "MPR"]}),
        (Role.T1C, {"SeriesDescription": "tumour mask", "ProtocolName": "T1 post"}),
        (Role.T1, {"SeriesDescription": "T2"}),
        (Role.T2, {"ScanningSequence": "EP", "SeriesDescription": "ax"}),
        (Role.T2, {"ScanningSequence": "GR", "EchoTime": 20, "RepetitionTime": 700}),
    ],
)
def test_selection_skips_later_derived_or_non_structural_series(tmp_path, role, tags):
    visit = create_visit()
    assert get_selected_uids(save_as_exam(add_series(visit, role, **tags), tmp_path)) == get_uids(visit)


def test_selection_treats_t1_flair_as_t1(tmp_path):
    visit = create_visit()
    for image in visit[Role.T1C]:
        image.update({"SeriesDescription": "AX T1 POST GD FLAIR", "ScanningSequence": ["SE", "IR"], "EchoTime": 20})
    assert get_selected_uids(save_as_exam(flatten_series(visit), tmp_path)) == get_uids(visit)


def test_selection_prefers_whole_brain_then_thin_slices(tmp_path):
    images = flatten_series(create_visit())
    for name, slice_count, spacing_mm in (("thin", 44, 3), ("thick", 22, 6), ("slab", 30, 1)):
        volume = create_noise(create_oblique_grid((slice_count, 130, 130), (spacing_mm, 1, 1)))
        images += create_series(Role.FLAIR, volume, SeriesDescription=name, StudyInstanceUID=images[0].StudyInstanceUID)
    choices = {choice.series.header.description: choice for choice in save_as_exam(images, tmp_path).selection.choices}
    assert choices["thin"].selected
    assert choices["thick"].reason.endswith('"thin" has thinner slices')
    assert choices["slab"].reason.endswith('"thin" covers the whole brain')


def test_selection_uses_t2_echo_of_dual_echo_series(tmp_path):
    visit = create_visit()
    first_echo_tags = {"SeriesInstanceUID": visit[Role.T2][0].SeriesInstanceUID, "EchoTime": 12, "SeriesNumber": 2}
    stack = save_as_exam(add_series(visit, Role.T2, **first_echo_tags), tmp_path).get_checked_stacks()[Role.T2]
    assert ({frame.contrast.echo_ms for frame in stack.frames}, len(stack.frames)) == ({100}, 7)


@pytest.mark.parametrize("tags", [{"SeriesDescription": "fl3d_xyz"}, {"ImageType": ["ORIGINAL", "PRIMARY", "FAT"]}])
def test_selection_prefers_named_t1_to_thinner_slices(tmp_path, tags):
    visit = create_visit()
    images = add_series(visit, Role.T1C, create_noise(create_oblique_grid(spacing=(1, 1, 1))), **tags)
    assert get_selected_uids(save_as_exam(images, tmp_path)) == get_uids(visit)


@pytest.mark.parametrize(("slice_count", "expected"), [(24, "complete"), (29, "repeat")])
def test_selection_prefers_repeat_unless_truncated(tmp_path, slice_count, expected):
    images = []
    for series_number, (name, count) in enumerate({"complete": 30, "repeat": slice_count}.items()):
        volume = create_noise(create_oblique_grid((count, 12, 12), (5, 10, 10)))
        images += create_series(
            Role.FLAIR, volume, SeriesDescription=name, SeriesNumber=series_number, StudyInstanceUID="2.25.1"
        )
    assert save_as_exam(images, tmp_path).selection.selected[Role.FLAIR].series.header.description == expected


@pytest.mark.parametrize("role", list(Role)[:4])
def test_selection_flags_timings_that_contradict_name(tmp_path, role):
    visit = create_visit()
    for image in visit[role]:
        image.SeriesDescription = "T2" if role in (Role.T1, Role.T1C) else "T1"
    selected = save_as_exam(flatten_series(visit), tmp_path).selection.selected
    assert [selected_role for selected_role, choice in selected.items() if choice.contradicts_name] == [role]
