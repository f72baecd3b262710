"""The effect of visits under review and of missing exams on the categories of later visits."""

from dataclasses import replace

import pytest

from pipelines.measurement.lesion_types import Lesion, LesionStatus
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.response.rules import Category
from pipelines.response.visits import MissingExam
from pipelines.vocabulary import Label
from tests.pipelines.response.courses import (
    POOR_ALIGNMENT,
    TREATED,
    accept_visit,
    assess_course,
    create_event,
    format_categories,
    get_open_codes,
    list_missing_exams,
    parse_date,
    parse_visits,
)


def assess_with_missing_exams(course, events=TREATED):
    visits = parse_visits(course, accepted=False)
    return assess_course(visits, events, missing_exams=list_missing_exams(visits))


def test_open_finding_withholds_both_categories_until_accepted():
    visits = parse_visits("10, 15?")
    assessment = assess_course(visits)[1]
    assert (assessment.rano.label, assessment.volumetric.label, assessment.headline) == ("needs review",) * 3
    assert assessment.rano.reason == (
        "CE is 15.00 mL, +50.0 % since 2025-01-29. NE is 20.00 mL, +0.0 % since 2025-01-29. "
        "The progression threshold is met. The FLAIR is poorly aligned."
    )
    assert (assessment.open_findings, assessment.findings, assessment.tone) == ([POOR_ALIGNMENT], (), "doubtful")
    assert (assessment.rano.progression_date, assessment.best_response) == (None, None)
    assert assessment.changes[Label.CE, "baseline"].percent == 50
    assert format_categories(assess_course(accept_visit(visits, 1))) == "PD"


@pytest.mark.parametrize(
    ("course", "expected"),
    [
        ("10?", "review"),
        ("10, 9?, 10", "baseline, review, SD"),
        ("10, 6?, 9", "baseline, review, review"),
        ("10, 6?, 15", "baseline, review, PD"),
        ("10, 3?, 3", "baseline, review, pPR"),
        ("10, 3, 4?, 3", "baseline, pPR, review, review"),
        ("10, 03-12 15?, 04-23 15", "baseline, review, review"),
        ("10, 03-12 15, 04-09 21?, 04-23 22", "baseline, pPD, review, cPD"),
        ("10?, 5, 5", "review, review, review"),
        ("01-10 9, 01-29 10?, 04-23 10", "not assessed, review, review"),
        ("01-10 9?, 01-29 10, 04-23 10", "review, baseline, SD"),
        ("10 + 1n, 10 + 0.1n?, 10 + 1.05n", "baseline, review, SD"),
        ("10, 10 + 2?, 10 + 2", "baseline, new?, new?"),
    ],
)
def test_visit_under_review_affects_only_dependent_visits(course, expected):
    assert format_categories(assess_course(course, accepted=False), 0) == expected


def test_visit_under_review_is_excluded_from_nadir_and_reported():
    assessment = assess_course("10, 6?, 10?, 9")[-1]
    assert assessment.changes[Label.CE, "nadir"].reference.exam_id == 0
    assert [finding.key for finding in assessment.open_findings] == ["reference_under_review:1"]
    assert "The exam of 2025-04-23 needs review" in assessment.rano.reason


def test_accepted_successor_replaces_a_baseline_under_review():
    assessments = assess_course(accept_visit(parse_visits("10?, 9, 9"), 1))
    assert format_categories(assessments, 0) == "review, baseline, SD"
    assert [assessment.is_baseline for assessment in assessments] == [False, True, False]
    assert assessments[2].changes[Label.CE, "baseline"].reference.exam_id == 1


def test_lesion_lost_by_a_visit_under_review_is_not_progression():
    first, second, third = parse_visits("10 + 2, 10?, 10 + 2")
    second = replace(second, lesions=[*second.lesions, Lesion(2, LesionStatus.GONE, 0.0, 2)])
    assert FindingCode.POSSIBLY_MISSED_LESION in get_open_codes(assess_course([first, second, third])[2])


def test_unreviewed_new_lesion_starts_no_confirmation_but_can_be_the_nadir():
    assert format_categories(assess_course("10, 3 + 0.3n, 3", accepted=False)) == "new?, pPR"
    assert format_categories(assess_course("10, 6 + 0.3n, 9", accepted=False)) == "new?, PD"


@pytest.mark.parametrize(
    ("course", "expected"),
    [
        ("5.8, failed, 5.8", "baseline, -, review"),
        ("10, failed, 3, 3", "baseline, -, review, review"),
        ("5.8, failed, 12", "baseline, -, PD"),
        ("10, failed, 6, 9", "baseline, -, review, PD"),
        ("failed, 5, 5", "-, review, review"),
        ("failed, 5, 8", "-, review, PD"),
        ("10, 03-12 failed, 04-23 15", "baseline, -, review"),
        ("10, 03-12 failed, 04-23 10, 06-18 15", "baseline, -, review, PD"),
        ("01-10 5, 01-29 failed, 04-23 8", "baseline, -, review"),
        ("2024-12-01 failed, 01-29 5, 04-23 5", "-, baseline, SD"),
        ("01-10 failed, 01-29 5, 04-23 5", "-, baseline, SD"),
        ("5, 5, failed", "baseline, SD, -"),
    ],
)
def test_missing_exam_withholds_the_categories_that_it_could_change(course, expected):
    assert format_categories(assess_with_missing_exams(course), 0) == expected


@pytest.mark.parametrize(("course", "severity"), [("5.8, failed, 5.8", "review"), ("5.8, failed, 12", "info")])
def test_missing_exam_finding_identifies_exam(course, severity):
    (finding,) = assess_with_missing_exams(course)[-1].findings
    assert (finding.key, finding.severity) == ("missing_exam:1", severity)
    assert finding.message.startswith("Exam 1 of 2025-04-23 is held.")


@pytest.mark.parametrize(
    ("before", "expected"),
    [(None, "review, review"), ("04-23", "review, review"), ("01-23", "review, review"), ("01-22", "baseline, SD")],
)
def test_undated_missing_exam_affects_all_dates_before_its_bound(before, expected):
    missing_exam = MissingExam("search", "The archive failed", None, before and parse_date(before))
    assert format_categories(assess_course("5, 5", missing_exams=[missing_exam]), 0) == expected


def test_missing_exam_withholds_provisional_category_without_events():
    assessment = assess_with_missing_exams("5.8, failed, 5.8", [])[-1]
    assert assessment.headline == "CE +0.0 % since 2025-01-29; needs review"
    assert "stable" not in assessment.rano.reason
    assert "no progression" not in assessment.volumetric.reason


def test_visit_after_a_missing_prior_is_never_the_first_exam():
    visits = parse_visits("failed, 5, 5", ne=("0", "20", "20"))
    missing_exams = list_missing_exams(visits)
    accepted = accept_visit(accept_visit(visits, 1, [], missing_exams), 2, [], missing_exams)
    for course, expected in ((visits, "needs review"), (accepted, "no baseline")):
        _, first, second = assess_course(course, [], missing_exams=missing_exams)
        assert (first.rano.label, second.rano.label) == (expected, expected)
        assert "first exam" not in first.rano.reason + second.rano.reason + second.get_reference_name("baseline")
        assert {lesion.status_text for lesion in (*first.visit.lesions, *first.visit.ne_lesions)} == {"not compared"}


def test_acceptance_does_not_resolve_later_finding():
    visits = parse_visits("5.8, failed, failed, 5.8")
    missing_exams = list_missing_exams(visits)
    visits = accept_visit(visits, 3, missing_exams=missing_exams[:1])
    resolved = assess_course(visits, missing_exams=missing_exams[:1])[-1]
    assert (resolved.rano.category, resolved.needs_review) == (Category.STABLE, False)
    assert [finding.key for finding in resolved.findings] == ["missing_exam:1"]
    reopened = assess_course(visits, missing_exams=missing_exams)[-1]
    assert [finding.key for finding in reopened.open_findings] == ["missing_exam:2"]


@pytest.mark.parametrize(
    ("ce", "ne", "disease", "expected"),
    [
        ("10, 0", (), "enhancing", "review"),
        ("10, 3", (), "mixed", "review"),
        ("10, 9", (), "enhancing", "SD"),
        ("0, 0", (30, 9), "non-enhancing", "pPR"),
    ],
)
def test_ce_response_with_unchecked_contrast_needs_review(ce, ne, disease, expected):
    first, second = parse_visits(ce, ne)
    second = replace(second, findings=[QualityFinding(FindingCode.CONTRAST_UNCHECKED, Severity.INFO, "No T1.")])
    events = [*TREATED, create_event("01-01", "disease", disease)]
    assert format_categories(assess_course([first, second], events)) == expected
    assert not assess_course(accept_visit([first, second], 1, events), events)[1].needs_review
