"""Selection of the measurements for visits that differ in their sequences or slices."""

from dataclasses import replace

import pytest

from pipelines.quality.alternatives import Alternative
from pipelines.quality.findings import FindingCode
from pipelines.response.conditions import get_remeasurement_conditions, plan_comparisons
from pipelines.response.visits import SliceProtocol
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS, Label, Role
from tests.pipelines.response.courses import (
    TREATED,
    assess_course,
    create_event,
    format_categories,
    get_open_codes,
    parse_visits,
)

SEQUENCES_BY_CODE = {
    "4": frozenset(SEQUENCES),
    "3": frozenset({Role.T1, Role.T1C, Role.FLAIR}),
    "F": frozenset({Role.T1C, Role.FLAIR}),
    "T": frozenset({Role.T1C, Role.T2}),
}


def create_visits(course, sequence_codes, remeasured_course, spacings_mm=None, events=TREATED, corrected_index=None):
    """Return the visits of `course`, with their remeasurements from `remeasured_course`, where "failed" gives None."""
    visits = []
    for visit, code in zip(parse_visits(course), sequence_codes, strict=True):
        sequences, spacing_mm = SEQUENCES_BY_CODE[code], spacings_mm[visit.exam_id] if spacings_mm else 1
        slices = [SliceProtocol(role, spacing_mm, visit.exam_id) for role in sequences]
        visit = replace(visit, sequences=sequences, slices=slices, model="large" if code == "4" else "compact")
        spacings = dict.fromkeys(TUMOUR_LABELS, spacing_mm)
        visits.append(
            replace(visit, slice_spacing_mm=spacings, is_corrected=visit.exam_id == corrected_index, remeasured={})
        )
    remeasured_visits = parse_visits(remeasured_course)
    for group in (group for plan in plan_comparisons(visits, events).values() for group in plan.groups):
        for visit in group.visits:
            is_remeasured = get_remeasurement_conditions(visit, group.conditions) is not None
            source = remeasured_visits[visit.exam_id] if is_remeasured else visit
            measured = replace(visit, volumes_ml=source.volumes_ml, lesions=source.lesions, is_remeasured=is_remeasured)
            measured = replace(measured, model=group.conditions.model, sequences=group.conditions.sequences)
            visit.remeasured[group.conditions] = measured if source.volumes_ml else None
    return visits


@pytest.mark.parametrize(
    ("course", "sequence_codes", "remeasured_course", "expected"),
    [
        ("10, 15", "43", "15, 0", "SD"),
        ("10, 10", "43", "7, 0", "PD"),
        ("15, 10", "34", "0, 15", "SD"),
        ("10, 10", "43", "failed, 0", "not comparable"),
        ("10, 10", "FT", "10, 10", "not comparable"),
        # The incomplete exam is the nadir.
        ("10, 7, 10", "434", "10, 0, 10", "SD, PD"),
        # It affects no suggestion, so the complete exams are compared by their original results.
        ("10, 10, 15", "434", "10, 0, 10", "SD, PD"),
        ("10, 10, 10", "434", "10, 0, 15", "SD, SD"),
        # It is the baseline, and the complete exams show progression only in their original results.
        ("10, 10, 15", "344", "0, 10, 10", "SD, review"),
        ("10, 10 + 5", "34", "0, 10", "review"),
        ("10, 10", "34", "0, 10 + 5", "SD"),
        # The remeasurement lacks a lesion that is not measurable, and may be new or is the only residual lesion.
        ("10, 10 + 0.6n", "34", "0, 10", "review"),
        ("10, 5n", "34", "0, 0", "review"),
        ("10 + 0.6n, 10 + 0.6n, 0 + 0.6n", "344", "0, 10 + 0.6n, 0", "SD, review"),
        ("10 + 0.6n, 10 + 0.6n, 10 + 0.6n", "344", "0, 10 + 0.6n, 10", "SD, SD"),
        # An exam that shares too few sequences could be the nadir.
        ("10, 10, 10", "4FT", "10, 0, 0", "SD, review"),
        ("10, 10, 10", "434", "10, 0, failed", "SD, review"),
    ],
)
def test_category_uses_shared_sequences(course, sequence_codes, remeasured_course, expected):
    assert format_categories(assess_course(create_visits(course, sequence_codes, remeasured_course))) == expected


def test_changes_use_original_volumes_only_for_equal_conditions():
    assessment = assess_course(create_visits("10, 14, 11", "434", "20, 0, 21"))[2]
    changes = {
        name: (change.percent, change.is_remeasured)
        for (label, name), change in assessment.changes.items()
        if label is Label.CE
    }
    assert changes == {"previous": (50, True), "baseline": (10, False), "nadir": (50, True)}
    assert assessment.visit.volumes_ml[Label.CE] == 11


def test_postoperative_baseline_that_gains_ce_without_t1_needs_review():
    events = [create_event("01-27", "surgery"), create_event("01-27", "no-radiotherapy")]
    for remeasured_ml, expected in ((10, []), (14, [FindingCode.POSSIBLE_BLOOD])):
        visits = create_visits("10, 06-18 12", "4F", f"{remeasured_ml}, 0", events=events)
        assert get_open_codes(assess_course(visits, events)[1]) == expected


@pytest.mark.parametrize(
    ("course", "spacings_mm", "simulated_course", "corrected_index", "expected"),
    [
        ("10, 10", (1, 6.5), "10.5, 0", None, "SD"),
        ("10, 15", (1, 6.5), "10.5, 0", None, "PD"),
        ("10, 15", (1, 6.5), "14, 0", None, "review"),
        ("10, 10", (6.5, 1), "0, 15", None, "review"),
        ("10, 10", (1, 6.5), "failed, 0", None, "review"),
        ("10, 26", (1, 6.5), "failed, 0", None, "PD"),
        ("10, 10", (1, 6.5), "10, 0", 0, "review"),
        ("10, 10", (1, 6.5), "10, 0", 1, "SD"),
    ],
)
def test_category_uses_simulated_slices(course, spacings_mm, simulated_course, corrected_index, expected):
    visits = create_visits(course, "44", simulated_course, spacings_mm, corrected_index=corrected_index)
    assert format_categories(assess_course(visits)) == expected


def test_thick_incomplete_exam_is_simulated_for_later_complete_exam():
    visits = create_visits("10, 10, 10", "434", "10, 0, 10", (1, 6.5, 1))
    assert format_categories(assess_course(visits)) == "SD, SD"
    (conditions,) = (conditions for conditions in visits[2].remeasured if conditions.slices)
    thick = parse_visits("10, 10, 15")[2]
    simulated = visits[2].remeasured[conditions]
    visits[2].remeasured[conditions] = replace(simulated, volumes_ml=thick.volumes_ml, lesions=thick.lesions)
    assert get_open_codes(assess_course(visits)[2]) == [FindingCode.PROTOCOL_CHANGE]


def test_sequences_and_slices_are_matched_in_one_remeasurement():
    baseline, later = visits = create_visits("10, 10", "4F", "10, 0", (1, 5))
    required = [
        get_remeasurement_conditions(baseline, group.conditions)
        for group in plan_comparisons(visits, TREATED)[1].groups
    ]
    assert [conditions.key for conditions in required] == ["compact flair+t1c", "compact flair+t1c flair:5@1 t1c:5@1"]
    assert format_categories(assess_course([replace(baseline, remeasured={}), later])) == "comparison pending"


@pytest.mark.parametrize(("second_reader_ratio", "expected"), [(1.3, "SD, SD"), (1.6, "SD, review")])
def test_second_reader_check_uses_only_decisive_exams(second_reader_ratio, expected):
    visits = create_visits("10, 9.9, 12", "434", "10, 0, 12")
    for index, ratio in ((0, 1.3), (2, second_reader_ratio)):
        visits[index] = replace(visits[index], alternative_ratios={Alternative.SECOND_READER: {Label.CE: ratio}})
    assert format_categories(assess_course(visits)) == expected
