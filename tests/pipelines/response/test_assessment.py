"""Courses of measurements with their expected suggestions, which were labelled by a model and not by a clinician."""

from dataclasses import replace

import pytest

from pipelines.measurement.lesion_types import Lesion, LesionStatus
from pipelines.response.rules import Category
from pipelines.vocabulary import Label
from tests.pipelines.response.courses import (
    TREATED,
    assess_course,
    create_event,
    format_categories,
    parse_date,
    parse_visits,
)


@pytest.mark.parametrize(
    ("course", "expected"),
    [
        ("10, 11, 9", "SD, SD"),
        ("10, 13.999, 14", "SD, PD"),
        ("5, 7", "PD"),
        ("10, 5, 7", "SD, PD"),
        ("10, 12, 14.4", "SD, PD"),
        ("10, 3.5, 3.4", "pPR, cPR"),
        ("10, 3.501", "SD"),
        ("20, 4, 6", "pPR, PD"),
        ("10, 04-23 3, 05-20 3, 05-21 3", "pPR, pPR, cPR"),
        ("4, 0, 0", "pCR, cCR"),
        ("4, 0.2n", "pPR"),
        ("4, 0, 0.1n, 1.5", "pCR, review, PD"),
        ("0.2n, 0.4n, 0", "SD, SD"),
        ("0.15(6x6), 1.2(13x12)", "PD"),
        ("0.4(9x9), 0.7(11x11)", "SD"),
        ("10, 03-12 15, 04-09 21", "pPD, cPD"),
        ("10, 03-12 15, 04-09 12, 06-18 14.5, 08-13 16.8", "pPD, SD, SD, PD"),
        ("10, 03-12 15, 04-09 16", "pPD, SD"),
        ("10, 03-26 15", "pPD"),
        ("10, 03-27 15", "PD"),
        ("10, 03-12 15, 03-26 22", "pPD, pPD"),
        ("10, 03-12 10 + 1.5", "pPD"),
        ("10, 3 + 1.2", "PD"),
        ("10, failed, 11", "-, SD"),
        ("10, 06-18 8", "SD"),
        ("10, 04-23 5, 06-18 8", "SD, PD"),
        ("10, 3 + 1.2, 3 + 1.2", "PD, PD"),
        ("10, 03-12 15, 04-09 16, 06-18 20.9, 08-13 21", "pPD, SD, SD, PD"),
        ("5n, 15n", "review"),
        ("4, 0.2n, 0.3n", "pPR, cPR"),
        ("10 + 9 + 8 + 7, 10 + 9 + 8 + 0", "SD"),
    ],
)
def test_rano_classifies_enhancing_disease_by_volume(course, expected):
    assert format_categories(assess_course(course)) == expected


@pytest.mark.parametrize(
    ("course", "flag"),
    [
        ("0.4(9x9), 0.7(11x11)", "+75.0 %"),
        ("10, 03-12 15, 04-09 16", "has not receded"),
        ("10, 03-27 15", "Day 85"),
        ("10, 10 + 0.2n", "L2 (0.20 mL) is new but not measurable"),
    ],
)
def test_assessment_reports_info_findings(course, flag):
    assert flag in " ".join(assess_course(course)[-1].flags)


def test_reason_gives_sizes_and_truncates_percentages():
    assert (
        assess_course("10, 5, 7")[-1].rano.reason
        == "Target CE is 7.00 mL, +40.0 % on the nadir of 5.00 mL (2025-04-23)."
    )
    assert "+39.9 %" in assess_course("10, 13.999")[-1].rano.reason
    assert "pseudoprogression" in assess_course("10, 03-12 15, 04-09 12")[-1].rano.reason
    changes = assess_course("4, 0, 0.1n, 1.5")[-1].changes
    assert [(change.delta_ml, change.percent) for (label, _), change in changes.items() if label is Label.CE] == [
        (1.4, 1400), (-2.5, -62.5), (1.5, None)
    ]  # fmt: skip


def test_progression_is_backdated_and_unconfirmed_response_counts_as_stable():
    assert assess_course("10, 03-12 15, 04-09 21")[-1].rano.progression_date == parse_date("03-12")
    assert [assess_course(course)[-1].best_response for course in ("20, 4, 6", "20, 4, 4, 9", "5, 7, 1, 1")] == [
        Category.STABLE, Category.PARTIAL, Category.PROGRESSION
    ]  # fmt: skip


def test_progression_outside_radiation_field_needs_no_confirmation():
    events = [*TREATED, create_event("03-12", "outside-field")]
    assert format_categories(assess_course("10, 03-12 10 + 1.5", events)) == "PD"


@pytest.mark.parametrize("surgery_events", [[], [create_event("2024-10-22", "surgery")]])
def test_exams_before_radiotherapy_are_neither_baseline_nor_nadir(surgery_events):
    assessments = assess_course("2024-10-20 40, 2024-10-24 1, 01-29 3, 04-23 3.3", TREATED + surgery_events)
    assert format_categories(assessments, 0) == "not assessed, not assessed, baseline, SD"


@pytest.mark.parametrize("baseline_events", [[], [create_event("05-07", "baseline")]])
def test_surgery_starts_new_episode(baseline_events):
    events = [*TREATED, create_event("05-05", "surgery"), *baseline_events]
    assert format_categories(assess_course("10, 15, 05-07 2, 06-18 2.4", events)) == "PD, baseline, SD"


def test_episodes_keep_long_surveillance_and_user_selected_baseline():
    events = [create_event("2022-01-01", "surgery"), create_event("01-01", "radiotherapy-end")]
    assessments = assess_course("2022-01-03 2, 2023-01-01 2, 01-29 3", events)
    assert format_categories(assessments, 0) == "baseline, SD, baseline"
    events = [create_event("2024-12-01", "baseline"), *TREATED]
    assert format_categories(assess_course("2024-12-01 10, 04-23 3", events), 0) == "baseline, pPR"


@pytest.mark.parametrize(
    ("disease", "ce", "ne", "expected"),
    [
        ("non-enhancing", "0, 0, 0, 0", (30, 18, 17, 10.5), "pMR, cMR, pPR"),
        ("non-enhancing", "0, 0, 0", (30, 36, 42), "SD, PD"),
        ("non-enhancing", "0, 1.1", (30, 30), "PD"),
        ("enhancing", "10, 10", (20, 45), "SD"),
        ("mixed", "10, 3", (30, 43), "PD"),
        ("mixed", "10, 3", (30, 30), "pPR"),
        ("mixed", "10, 0", (30, 17), "pPR"),
        ("mixed", "10, 3", (30, 16.5), "pPR"),
        ("mixed", "10, 10", (30, 16.5), "pMR"),
        ("mixed", "10, 3, 3", (30, 30, 9), "pPR, cPR"),
        ("mixed", "10, 0", (30, 30), "pPR"),
        ("mixed", "10, 3, 0", (30, 30, 30), "pPR, cPR"),
        ("mixed", "10, 10", (30, 0), "pPR"),
        ("mixed", "10, 0", (30, 0), "pCR"),
    ],
)
def test_rano_classifies_non_enhancing_and_mixed_disease(disease, ce, ne, expected):
    assert format_categories(assess_course(ce, [*TREATED, create_event("01-01", "disease", disease)], ne)) == expected


def test_diagnosis_selects_evaluated_labels():
    (_, glioblastoma) = assess_course(
        "10, 10", [*TREATED, create_event("01-01", "diagnosis", "glioblastoma")], (20, 45)
    )
    assert (glioblastoma.rano.category, glioblastoma.volumetric.category) == (Category.STABLE, Category.PROGRESSION)
    assert "All NE is 45.00 mL" in glioblastoma.flags[0]
    lower_grade_events = [*TREATED, create_event("06-01", "diagnosis", "lower-grade")]
    assert [assess_course(ce, lower_grade_events)[1].disease for ce in ("0, 0", "10, 10")] == ["non-enhancing", "mixed"]


def test_assessment_reports_missing_events_as_unknown():
    baseline_events = [create_event("01-29", "baseline")]
    assert format_categories(assess_course("10, 15, 15, 21", baseline_events)) == "PD?, PD?, cPD"
    assert (
        format_categories(assess_course("10, 15", [*baseline_events, create_event("01-29", "no-radiotherapy")])) == "PD"
    )
    assert "steroid dose at baseline is unknown" in assess_course("10, 3", baseline_events)[1].flags[0]
    first, second = assess_course("40, 1", [])
    assert (first.rano.category, second.rano.category, second.volumetric.category) == (Category.NO_BASELINE,) * 3
    assert (second.changes[Label.CE, "previous"].delta_ml, second.baseline_is_assumed) == (-39, True)


def test_response_flags_bevacizumab():
    (_, assessment) = assess_course("10, 3", [*TREATED, create_event("03-01", "drug", "Bevacizumab 10mg/kg")])
    assert assessment.rano.label == "preliminary partial response"
    assert "Bevacizumab" in assessment.flags[0]


@pytest.mark.parametrize(
    ("dose_mg", "expected"), [("0", "pCR, cCR"), ("1.5", "pCR, cCR"), ("2", "pPR, cPR"), ("8", "pPR, cPR")]
)
def test_complete_response_needs_at_most_replacement_dose(dose_mg, expected):
    assessments = assess_course("4, 0, 0", [*TREATED, create_event("01-01", "steroids", dose_mg)])
    assert format_categories(assessments) == expected
    assert any("replacement dose" in flag for flag in assessments[-1].flags) == ("PR" in expected)


def test_replacement_dose_is_configurable():
    events = [*TREATED, create_event("01-01", "steroids", "2")]
    assert format_categories(assess_course("4, 0", events, replacement_steroid_mg=2)) == "pCR"


@pytest.mark.parametrize(
    ("ce", "ne", "disease"), [("10, 3, 0", (), "enhancing"), ("0, 0, 0", (30, 17, 5), "non-enhancing")]
)
def test_higher_steroid_dose_excludes_every_response(ce, ne, disease):
    events = [*TREATED, create_event("04-01", "steroids", "8"), create_event("01-01", "disease", disease)]
    for assessment in assess_course(ce, events, ne)[1:]:
        assert (assessment.headline, assessment.tone) == ("stable disease", "neutral")
        assert assessment.rano.category is assessment.best_response is Category.STABLE
        assert assessment.flags == ("Steroids rose from 0 to 8 mg a day, so overall this is no response.",)


def test_response_under_steroids_starts_no_confirmation():
    events = [*TREATED, create_event("04-01", "steroids", "8"), create_event("05-01", "steroids", "0")]
    assert format_categories(assess_course("10, 3, 3, 3", events)) == "SD, pPR, cPR"


@pytest.mark.parametrize(
    ("ce", "ne", "disease", "expected"),
    [
        ("10, 3, 0, 2", (), "enhancing", Category.PARTIAL),
        ("0, 0, 0, 0", (30, 17, 9, 30), "non-enhancing", Category.MINOR),
        ("10, 10, 3, 10", (30, 17, 17, 17), "mixed", Category.MINOR),
    ],
)
def test_deeper_response_confirms_lesser_response(ce, ne, disease, expected):
    assessments = assess_course(ce, [*TREATED, create_event("01-01", "disease", disease)], ne)
    assert (assessments[-1].rano.category, assessments[-1].best_response) == (Category.PROGRESSION, expected)


@pytest.mark.parametrize(
    ("ce", "ne", "change", "tone"),
    [
        ("5, 10", (), "CE +100.0 % since 2025-01-29", "bad"),
        ("10, 6, 9", (), "CE +50.0 % since 2025-04-23", "bad"),
        ("0, 2", (), "CE +2.00 mL since 2025-01-29", "bad"),
        ("5, 5", (20, 30), "NE +50.0 % since 2025-01-29", "doubtful"),
        ("0, 0", (20, 21), "NE +5.0 % since 2025-01-29", "neutral"),
        ("5n, 10n", (), "CE +100.0 % since 2025-01-29", "bad"),
        ("40, 1", (), "CE -97.5 % since 2025-01-29", "neutral"),
    ],
)
def test_headline_starts_with_change_without_events(ce, ne, change, tone):
    first, *_, last = assess_course(ce, [], ne)
    assert (first.headline, first.tone) == ("no baseline", "neutral")
    assert (last.headline, last.tone, last.rano.label) == (f"{change}; no baseline", tone, "no baseline")


def test_comparison_requires_same_model_same_frame_and_tracked_lesions():
    first, second = parse_visits("10, 15")
    (_, assessment) = assess_course([first, replace(second, model="other")])
    assert (assessment.rano.category, assessment.changes) == (Category.NOT_COMPARABLE, {})
    assert "cannot be aligned" in assess_course([first, replace(second, frame=7)])[1].rano.reason
    assert assess_course([first, replace(second, lesions=None)])[1].rano.category is Category.PENDING


@pytest.mark.parametrize(("course", "expected"), [("9(30x20), 9(30x25)", "PD"), ("9(30x20), 9(20x15)", "pPR")])
def test_rano_2d_uses_diameter_products(course, expected):
    assert format_categories(assess_course(course, method="2d")) == expected


@pytest.mark.parametrize(
    ("ce", "ne", "diagnosis", "expected"),
    [
        ("1, 1.6", (), "", Category.NO_PROGRESSION),
        ("2.5, 3.5", (), "", Category.PROGRESSION),
        ("1, 1", (20, 39), "glioblastoma", Category.NO_PROGRESSION),
        ("1, 1", (20, 39), "lower-grade", Category.PROGRESSION),
        ("1, 1", (20, 39), "", Category.GRADE_UNKNOWN),
        ("10, 10 + 0.2n", (), "", Category.PROGRESSION),
    ],
)
def test_volumetric_rule_applies_thresholds_by_diagnosis(ce, ne, diagnosis, expected):
    events = TREATED + [create_event("01-01", "diagnosis", diagnosis)] * bool(diagnosis)
    assert assess_course(ce, events, ne)[1].volumetric.category is expected


def test_thresholds_are_configurable():
    assert format_categories(assess_course("10, 12.5", progression_volume_percent=25)) == "PD"


def test_new_lesion_is_not_progression_until_accepted():
    assessments = assess_course("2, 2 + 3, 2 + 4", accepted=False)
    assert (format_categories(assessments), {assessment.volumetric.category for assessment in assessments[1:]}) == (
        "new?, new?",
        {Category.NEW_FOCUS},
    )
    *unreviewed, last = parse_visits("2, 2 + 3, 2 + 4", accepted=False)
    assert format_categories(assess_course([*unreviewed, last.assume_accepted()])) == "new?, PD"
    assert format_categories(assess_course("2, 4 + 3", accepted=False)) == "PD"


def test_nadir_excludes_unreviewed_sudden_drop():
    assessments = assess_course("10, 0.5, 9", accepted=False)
    assert (format_categories(assessments), assessments[2].changes[Label.CE, "nadir"].reference.date) == (
        "pPR, review",
        parse_date("01-29"),
    )
    assert all("is not the nadir until" in " ".join(assessment.flags) for assessment in assessments[1:])
    confirmed = assess_course("10, 2, 1.9, 3", accepted=False)  # the third exam confirms the drop
    assert format_categories(confirmed) == "pPR, cPR, PD"


def test_small_lesion_change_is_flagged():
    first, second = parse_visits("0.4n, 0.8n", accepted=False)
    grown = replace(second.lesions[0], status=LesionStatus.GROWN, previous_ml=0.4)
    assert "The change in L1 is uncertain" in " ".join(
        assess_course([first, replace(second, lesions=[grown])])[1].flags
    )


@pytest.mark.parametrize(
    ("course", "expected"),
    [
        ("10, 3 + 0.3(8x8), 0.5 + 2.5(18x16)", "pPR, PD"),
        ("10 + 2n, 3 + 8n, 2 + 10n", "review, review"),
    ],
)
def test_shrinking_target_does_not_mask_other_growth(course, expected):
    assert format_categories(assess_course(course)) == expected


def test_target_merge_with_rim_is_not_growth():
    first, second, third = parse_visits("1.42 + 2.21n, 3.633, 5.1")
    merged = replace(second.lesions[0], status=LesionStatus.MERGED, parents=(1, 2))
    assessments = assess_course([first, replace(second, lesions=[merged]), third])
    assert (format_categories(assessments), "baseline (2.21 mL)" in assessments[1].flags[0]) == ("SD, PD", True)


def test_lesion_missed_by_unreviewed_result_needs_review():
    first, second, third = parse_visits("10, 0, 10")
    assessment = assess_course(
        [first, replace(second, is_accepted=False, lesions=[Lesion(1, LesionStatus.GONE, 0.0, 10)]), third]
    )[2]
    assert (assessment.rano.category, assessment.volumetric.category) == (Category.REVIEW,) * 2


@pytest.mark.parametrize("baseline_date", ["04-25", "04-09"])
def test_new_baseline_preserves_earlier_progression(baseline_date):
    assessments = assess_course(
        "10, 03-12 15, 04-09 21, 05-01 22, 06-18 22", [*TREATED, create_event(baseline_date, "baseline")]
    )
    assert format_categories(assessments) == f"pPD, cPD, {'PD' if baseline_date == '04-25' else 'SD'}, SD"
    assert [assessment.visit.exam_id for assessment in assessments if assessment.is_baseline] == [
        0,
        3 if baseline_date == "04-25" else 2,
    ]


def test_ne_growth_with_unknown_diagnosis_is_not_stable():
    assert assess_course("0, 0", ne=(30, 55))[1].rano.category is Category.GRADE_UNKNOWN
    assert [assess_course(course, [])[1].is_alarming for course in ("3, 10", "3, 3")] == [True, False]


def create_merging_visits(course, accepted=True):
    *earlier, last = parse_visits(course, accepted=accepted)
    return [*earlier, replace(last, lesions=[replace(last.lesions[0], status=LesionStatus.MERGED, parents=(1, 2))])]


@pytest.mark.parametrize(
    ("course", "accepted", "expected"),
    [
        ("10, 10 + 5, 15", False, "new?, PD"),
        ("10, 9 + 5n, 14", True, "review, PD"),
        ("10 + 1n, 10 + 6n, 16", True, "review, PD"),
        ("10 + 6n, 10 + 1n, 11", True, "SD, SD"),
        ("10, 03-12 15 + 6n, 04-09 21", True, "pPD, SD"),
    ],
)
def test_target_merge_adds_only_earlier_size_to_references(course, accepted, expected):
    assert format_categories(assess_course(create_merging_visits(course, accepted))) == expected


@pytest.mark.parametrize(
    ("course", "expected"),
    [
        ("10, 03-12 15 + 7, 04-09 15 + 7", "SD"),
        ("10, 03-12 15 + 7, 04-09 15 + 7, 06-18 15 + 7", "SD"),
        ("10, 03-12 10 + 7, 04-09 10 + 7", "SD"),
        ("10, 10 + 2, 10 + 2", "PD"),
        ("10, 03-12 15 + 7, 04-09 15 + 16", "cPD"),
        ("10, 03-12 15 + 0.3n, 04-09 15 + 2", "cPD"),
        ("10, 03-12 15, 03-26 15 + 2, 04-09 15 + 2", "cPD"),
    ],
)
def test_confirmation_is_independent_of_acceptance_time(course, expected):
    *unreviewed, last = parse_visits(course, accepted=False)
    assert (
        format_categories(assess_course([*unreviewed, last.assume_accepted()]), -1)
        == format_categories(assess_course(course), -1)
        == expected
    )


def test_pseudoprogression_clears_only_existing_lesions():
    assessments = assess_course("10, 03-12 10 + 2, 04-09 10 + 2, 06-18 10 + 2 + 1.5, 08-13 10 + 2 + 1.5")
    assert (format_categories(assessments), assessments[-1].rano.reason) == (
        "pPD, SD, PD, PD",
        "L3 (1.50 mL) is new and measurable.",
    )


@pytest.mark.parametrize("accepted", [False, True])
def test_pseudoprogression_does_not_clear_growing_new_lesion(accepted):
    *earlier, last = parse_visits("10, 03-12 10 + 0.6, 04-23 10 + 4.5", accepted=accepted)
    visits = [*earlier, last.assume_accepted()]
    categories = [
        format_categories(assess_course(visits, TREATED + events), -1)
        for events in ([], [create_event("04-23", "outside-field")])
    ]
    assert categories == ["review", "PD"]


@pytest.mark.parametrize(
    "baseline_events", [[], [create_event("01-29", "baseline")], [create_event("06-18", "baseline")]]
)
def test_later_radiotherapy_preserves_earlier_progression(baseline_events):
    (_, assessment) = assess_course(
        "10, 06-18 15", [*TREATED, *baseline_events, create_event("07-20", "radiotherapy-end")]
    )
    assert (assessment.rano.label, "ended 32 days later" in assessment.flags[0]) == ("progressive disease", True)


def test_nadir_includes_sudden_drop_confirmed_by_second_drop():
    assessments = assess_course("10, 4, 1.5, 6", accepted=False)
    assert (format_categories(assessments), assessments[3].changes[Label.CE, "nadir"].reference.date) == (
        "SD, pPR, PD",
        parse_date("04-23"),
    )


@pytest.mark.parametrize(
    ("ne", "products", "has_grown"),
    [
        ((0.1, 0.2), ([], []), False),
        ((0.4, 0.7), ([], [110]), False),
        ((0.4, 1.4), ([], [200]), True),
        ((1.5, 2.2), ([200], [260]), True),
    ],
)
def test_non_measurable_ne_progression_requires_absolute_rise(ne, products, has_grown):
    visits = [
        replace(visit, ne_products_mm2=products_mm2)
        for visit, products_mm2 in zip(parse_visits("0, 0", ne), products, strict=True)
    ]
    categories = [
        format_categories(assess_course(visits, TREATED + events))
        for events in ([], [create_event("01-01", "diagnosis", "lower-grade")])
    ]
    assert categories == ([Category.GRADE_UNKNOWN, "PD"] if has_grown else ["SD", "SD"])


def test_reason_reports_omitted_size_of_promoted_target():
    for assessment in assess_course("5n, 5.2, 5.2")[1:]:
        assert "nadir of 0.00 mL (2025-01-29), which leaves out 5.00 mL that" in assessment.rano.reason
