"""Categories that the second reader or the model's own uncertainty would change."""

from dataclasses import replace

import pytest

from pipelines.quality.alternatives import Alternative, get_ratios
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.vocabulary import Label
from tests.pipelines.response.courses import (
    accept_visit,
    assess_course,
    format_categories,
    get_open_codes,
    parse_visits,
)

SECOND, LOWER, UPPER = Alternative.SECOND_READER, Alternative.LOWER, Alternative.UPPER


def create_visits(course, alternative, alternative_ce_ml):
    """Return the visits of `course` with `alternative`, except where `alternative_ce_ml` is None."""
    return [
        replace(visit, alternative_ratios=get_ratios(visit.volumes_ml, {alternative: {Label.CE: ce_ml}}))
        if ce_ml is not None
        else visit
        for visit, ce_ml in zip(parse_visits(course), alternative_ce_ml, strict=True)
    ]


@pytest.mark.parametrize(
    ("course", "alternative", "alternative_ce_ml", "expected"),
    [
        ("10, 13", SECOND, [7.5, 10], "SD"),
        ("10, 13", SECOND, [9, 13], "review"),
        ("10, 15", SECOND, [11, 14], "review"),
        ("10, 20", SECOND, [11, 18], "PD"),
        ("10, 3", SECOND, [10, 3.9], "review"),
        ("10, 7, 9", SECOND, [10, 6, 9], "SD, review"),
        ("10, 13", SECOND, [None, 14.5], "review"),
        ("10, 13", SECOND, [8, None], "SD"),
        ("10, 0", SECOND, [10, 0.05], "pCR"),
        ("10, 0", SECOND, [10, 0.3], "review"),
        ("10, 0", UPPER, [12, 0.3], "pCR"),
        ("10, 13", UPPER, [12, 16], "SD"),
        ("10, 13", UPPER, [12, 18], "review"),
        ("10, 13", UPPER, [None, 18], "SD"),
        ("10, 15", LOWER, [9, 11], "review"),
    ],
)
def test_category_needs_review_unless_alternative_reproduces_it(course, alternative, alternative_ce_ml, expected):
    assessments = assess_course(create_visits(course, alternative, alternative_ce_ml))
    assert format_categories(assessments) == expected
    assert get_open_codes(assessments[-1]) == ["uncertain_category"] * expected.endswith("review")


@pytest.mark.parametrize(("course", "expected"), [("10, 0", "review"), ("10, 0.6", "pPR")])
def test_excluded_lesion_needs_review_only_for_a_complete_response(course, expected):
    baseline, visit = parse_visits(course, accepted=False)
    finding = QualityFinding(FindingCode.LESION_NOT_ENHANCING, Severity.INFO, "A region is not counted.")
    assert format_categories(assess_course([baseline, replace(visit, findings=[finding])])) == expected


def test_acceptance_restores_the_category():
    visits = accept_visit(create_visits("10, 13", SECOND, [9, 13]), 1)
    assert format_categories(assess_course(visits)) == "SD"


def test_uncertainty_check_is_skipped_without_baseline():
    assert not assess_course(create_visits("10, 13", SECOND, [9, 13]), events=[])[1].needs_review
