"""New non-enhancing lesions."""

import pytest

from pipelines.response.rules import Category
from tests.pipelines.response.courses import (
    TREATED,
    accept_visit,
    assess_course,
    create_event,
    format_categories,
    parse_visits,
)

LOWER_GRADE = [*TREATED, create_event("01-01", "diagnosis", "lower-grade")]


@pytest.mark.parametrize("method", ["volume", "2d"])
@pytest.mark.parametrize("ce", ["0, 0", "10, 10"])
@pytest.mark.parametrize("new_lesion", ["6(20x20)", "30(40x40)"])
def test_new_ne_lesion_is_progression_only_after_acceptance(method, ce, new_lesion):
    visits = parse_visits(ce, ("40", f"40 + {new_lesion}"), accepted=False)
    unreviewed = assess_course(visits, LOWER_GRADE, method=method)[1]
    assert unreviewed.rano.category is unreviewed.volumetric.category is Category.NEW_FOCUS
    assert [finding.lesion for finding in unreviewed.open_findings] == ["N2"]
    accepted = assess_course(accept_visit(visits, 1, LOWER_GRADE), LOWER_GRADE, method=method)[1]
    assert accepted.rano.category is accepted.volumetric.category is Category.PROGRESSION
    assert accepted.rano.reason.startswith("N2 (")


@pytest.mark.parametrize(
    ("diagnosis", "new_lesion", "expected"),
    [
        ("lower-grade", "0.2n", (Category.STABLE, Category.NO_PROGRESSION)),
        ("glioblastoma", "6", (Category.STABLE, Category.NO_PROGRESSION)),
        ("", "0.2n", (Category.STABLE, Category.NO_PROGRESSION)),
        ("", "6", (Category.GRADE_UNKNOWN, Category.GRADE_UNKNOWN)),
    ],
)
@pytest.mark.parametrize("accepted", [False, True])
def test_small_foci_and_oedema_need_no_review(diagnosis, new_lesion, expected, accepted):
    events = TREATED + [create_event("01-01", "diagnosis", diagnosis)] * bool(diagnosis)
    assessment = assess_course("0, 0", events, ("40", f"40 + {new_lesion}"), accepted)[1]
    assert (assessment.rano.category, assessment.volumetric.category) == expected
    assert not assessment.findings


def test_small_focus_needs_review_once_measurable():
    visits = parse_visits("0, 0, 0", ("40", "40 + 0.2n", "40 + 3"), accepted=False)
    assert format_categories(assess_course(accept_visit(visits, 1, LOWER_GRADE), LOWER_GRADE)) == "SD, new?"


@pytest.mark.parametrize(("last_ne", "expected"), [("40 + 3", "SD"), ("40 + 3 + 2", "cPD"), ("40 + 6", "review")])
def test_new_ne_lesion_after_radiotherapy_needs_confirmation(last_ne, expected):
    course, ne = "0, 03-12 0, 04-23 0", ("40", "40 + 3", last_ne)
    assert format_categories(assess_course(course, LOWER_GRADE, ne)) == f"pPD, {expected}"
    accepted_late = accept_visit(parse_visits(course, ne, accepted=False), 2, LOWER_GRADE)
    assert format_categories(assess_course(accepted_late, LOWER_GRADE)) == f"new?, {expected}"
