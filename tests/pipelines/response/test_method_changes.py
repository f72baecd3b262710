"""Changes of slice spacing, brain model and outline source between the visits that are compared."""

from dataclasses import replace

import pytest

from pipelines.quality.findings import FindingCode, Severity
from pipelines.response.rules import Category
from pipelines.vocabulary import TUMOUR_LABELS, Label
from tests.pipelines.response.courses import (
    TREATED,
    accept_visit,
    assess_course,
    create_event,
    format_categories,
    get_open_codes,
    parse_visits,
)

GLIOBLASTOMA = [*TREATED, create_event("01-01", "diagnosis", "glioblastoma")]


def create_visits(course, spacings_mm, ne=(), labels=TUMOUR_LABELS):
    return [
        replace(visit, slice_spacing_mm=dict.fromkeys(TUMOUR_LABELS, 1) | dict.fromkeys(labels, spacing_mm))
        for visit, spacing_mm in zip(parse_visits(course, ne), spacings_mm, strict=True)
    ]


@pytest.mark.parametrize(
    ("course", "spacings_mm", "expected"),
    [
        ("10, 17.5", (1, 6.5), "review"),
        ("10, 14.5", (3, 6.5), "review"),
        ("10, 14.5", (1, 3), "review"),
        ("10, 14.5", (1, 1.2), "PD"),
        ("10, 14.5", (6.5, 6.5), "PD"),
        ("10, 18", (1, 3), "PD"),
        ("10, 26", (1, 6.5), "PD"),
        ("10, 10", (1, 3), "SD"),
        ("10, 10", (1, 6.5), "review"),
        ("5.1, 10", (6.5, 1), "review"),
        ("10, 10", (6.5, 1), "review"),
        ("10, 3", (6.5, 1), "review"),
        ("10, 1.5", (6.5, 1), "pPR"),
        ("10, 0", (1, 6.5), "review"),
        ("10, 0", (6.5, 1), "pCR"),
        ("10, 7.5, 11", (6.5, 1, 6.5), "SD, review"),
        ("10, 7, 10", (1, 1, 6.5), "SD, review"),
        ("10, 1.5, 1.5", (6.5, 1, 1), "pPR, cPR"),
        ("10, 3.4, 3.4", (1, 1, 6.5), "pPR, review"),
        ("10, 03-12 15, 04-09 22", (1, 1, 6.5), "pPD, review"),
        ("10, 10 + 2", (6.5, 1), "review"),
        ("5n, 6", (1, 6.5), "review"),
    ],
)
def test_category_that_the_protocol_could_explain_needs_review(course, spacings_mm, expected):
    assessments = assess_course(create_visits(course, spacings_mm), GLIOBLASTOMA)
    assert format_categories(assessments) == expected
    assert (assessments[-1].volumetric.category is Category.REVIEW) == expected.endswith("review")


@pytest.mark.parametrize(("spacings_mm", "expected"), [((1, 6.5), "between 2D and 3D"), ((3, 6.5), "in slice spacing")])
def test_category_that_holds_across_bounds_has_info_finding(spacings_mm, expected):
    (finding,) = assess_course(create_visits("10, 30", spacings_mm), GLIOBLASTOMA)[1].findings
    assert (finding.code, finding.severity) == (FindingCode.PROTOCOL_CHANGE, Severity.INFO)
    assert finding.message == f"The protocol changed {expected} since 2025-01-29, which shifts volumes."


@pytest.mark.parametrize(("label", "expected"), [(Label.NE, "review"), (Label.CE, "PD")])
def test_spacing_affects_only_its_own_label(label, expected):
    events = [*TREATED, create_event("01-01", "diagnosis", "lower-grade")]
    assert format_categories(assess_course(create_visits("0, 0", (1, 6.5), (30, 43), [label]), events)) == expected


def test_thickened_rim_is_not_progression_in_2d():
    visits = create_visits("5(30x10), 6(40x20)", (1, 6.5))
    assert format_categories(assess_course(visits, GLIOBLASTOMA, method="2d")) == "review"


def test_one_acceptance_resolves_a_new_lesion_and_the_protocol_change():
    first, second = create_visits("10, 10 + 2", (1, 6.5))
    visits = [first, replace(second, is_accepted=False)]
    unreviewed = assess_course(visits, GLIOBLASTOMA)[1]
    assert get_open_codes(unreviewed) == [FindingCode.NEW_LESION, FindingCode.PROTOCOL_CHANGE]
    accepted = assess_course(accept_visit(visits, 1, GLIOBLASTOMA), GLIOBLASTOMA)[1]
    assert (accepted.rano.category, accepted.findings[0].key) == (Category.PROGRESSION, unreviewed.open_findings[1].key)


@pytest.mark.parametrize(
    ("baseline_fields", "code"),
    [
        ({"brain_model": "deepbet"}, FindingCode.BRAIN_MODEL_CHANGE),
        ({"is_corrected": True}, FindingCode.MANUAL_CORRECTION),
        ({"is_from_other_model": True}, FindingCode.METHOD_CHANGE),
    ],
)
@pytest.mark.parametrize(("course", "expected"), [("10, 10", "SD"), ("10, 14.5", "review"), ("10, 20", "PD")])
def test_other_method_changes_matter_only_near_a_threshold(baseline_fields, code, course, expected):
    first, second = parse_visits(course)
    assessments = assess_course([replace(first, **baseline_fields), second], GLIOBLASTOMA)
    assert format_categories(assessments) == expected
    assert [finding.code for finding in assessments[1].findings] == [code]


@pytest.mark.parametrize(("uncorrected_ml", "expected"), [(10.2, "PD"), (15, "review")])
def test_correction_size_bounds_its_effect(uncorrected_ml, expected):
    first, second = parse_visits("10, 15")
    first = replace(first, is_corrected=True, uncorrected_volumes_ml={Label.CE: uncorrected_ml})
    assert format_categories(assess_course([first, second], GLIOBLASTOMA)) == expected


def test_corrected_visit_needs_no_review_against_an_automatic_baseline():
    first, second = parse_visits("10, 14")
    assessments = assess_course([first, replace(second, is_corrected=True)], GLIOBLASTOMA)
    assert (format_categories(assessments), len(assessments[1].flags)) == ("PD", 1)
