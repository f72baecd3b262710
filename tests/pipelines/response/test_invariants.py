"""Properties of the rules over seeded random courses."""

import random
from dataclasses import dataclass, replace
from datetime import date, timedelta

import pytest

from pipelines.response.rules import PROGRESSIONS, RESPONSES, Category, Certainty
from pipelines.response.visits import Event, EventKind
from pipelines.vocabulary import TUMOUR_LABELS
from tests.pipelines.response.courses import (
    RESPONSE_CATEGORIES,
    accept_visit,
    add_review_finding,
    assess_course,
    list_missing_exams,
    parse_visits,
)

SEEDS = range(200)
START_DATE = date(2025, 1, 1)
RANKS = {
    **dict.fromkeys((*PROGRESSIONS, Category.GRADE_UNKNOWN), 0),
    **dict.fromkeys((Category.STABLE, Category.NO_PROGRESSION), 1),
    **{response: rank for rank, response in enumerate(RESPONSES, 2)},
}
UNDECIDED = (Category.REVIEW, Category.NEW_FOCUS)


@dataclass(frozen=True)
class Course:
    dates: list
    ce_ml: list
    """Per visit, the volume of each lesion. None for a failed exam."""
    ne_ml: list
    accepted: list
    events: list

    def create_visits(self):
        def format_lesions(volumes_ml):
            return " + ".join(f"{ml:.3f}{'n' * (ml < 0.6)}" for ml in volumes_ml)

        parts = (
            f"{visit_date} {format_lesions(ml) if ml else 'failed'}"
            for visit_date, ml in zip(self.dates, self.ce_ml, strict=True)
        )
        text, ne = ", ".join(parts), [format_lesions(volumes_ml) for volumes_ml in self.ne_ml]
        variants = {is_accepted: parse_visits(text, ne, is_accepted) for is_accepted in (False, True)}
        return [variants[is_accepted][index] for index, is_accepted in enumerate(self.accepted)]

    def assess_visits(self, visits=None):
        visits = visits or self.create_visits()
        return assess_course(visits, self.events, missing_exams=list_missing_exams(visits))


def generate_volumes(generator, visit_count, initial_ml, factors):
    rows = [[initial_ml, 0]]
    while len(rows) < visit_count:
        appeared_ml = generator.choice([0] * 12 + [0.3, 2])
        rows.append([rows[-1][0] * generator.choice(factors), rows[-1][1] * generator.choice(factors) or appeared_ml])
    return rows


def generate_course(generator):
    """Return a course of at most one episode, whose first visit is 28 days after START_DATE."""
    dates = [START_DATE + timedelta(days=28)]
    for _ in range(generator.randint(1, 5)):
        dates.append(dates[-1] + timedelta(days=generator.choice([14, 28, 56, 84])))
    start_kinds = generator.choice([["radiotherapy-end"]] * 4 + [["surgery", "no-radiotherapy"], ["baseline"], []])
    events = [Event(START_DATE, EventKind(kind)) for kind in start_kinds]
    if diagnosis := generator.choice(["", "glioblastoma", "lower-grade", "lower-grade"]):
        events.append(Event(START_DATE, EventKind.DIAGNOSIS, diagnosis))
    for dose_date in generator.sample([START_DATE, dates[-1]], generator.randint(0, 2)):
        events.append(Event(dose_date, EventKind.STEROIDS, generator.choice("008")))
    return Course(
        dates,
        generate_volumes(
            generator, len(dates), generator.choice([0, 0.4, 3, 10, 10]), [0, 0.3, 0.3, 0.6, 1, 1, 1.2, 1.6]
        ),
        generate_volumes(generator, len(dates), 30, [0.3, 0.55, 0.8, 1, 1, 1, 1.1, 1.5]),
        [generator.random() < 0.6 for _ in dates],
        events,
    )


def generate_courses():
    for seed in SEEDS:
        generator = random.Random(seed)
        yield generator, generate_course(generator)


def replace_item(items, index, item):
    return [*items[:index], item, *items[index + 1 :]]


def add_irregularities(generator, course):
    """Return the course with failed exams, and its visits with findings and method changes."""
    course = replace(course, ce_ml=[None if generator.random() < 0.08 else row for row in course.ce_ml])
    visits = []
    for visit in course.create_visits():
        spacing_mm = generator.choice([1] * 8 + [1.2, 3, 6.5])
        is_corrected = visit.is_accepted and generator.random() < 0.1
        visit = replace(visit, slice_spacing_mm=dict.fromkeys(TUMOUR_LABELS, spacing_mm), is_corrected=is_corrected)
        visits.append(add_review_finding(visit) if visit.volumes_ml and generator.random() < 0.12 else visit)
    return course, visits


@pytest.fixture(scope="module")
def irregular_courses():
    courses = [add_irregularities(generator, course) for generator, course in generate_courses()]
    return [(course, visits, course.assess_visits(visits)) for course, visits in courses]


def get_rank_pairs(first, second):
    """Return the ranks by each rule set that gives both assessments a ranked category."""
    pairs = ((first.rano, second.rano), (first.volumetric, second.volumetric))
    return [
        (RANKS[left.category], RANKS[right.category])
        for left, right in pairs
        if left.category in RANKS and right.category in RANKS
    ]


@pytest.mark.slow
def test_smaller_volumes_never_rank_lower():
    pair_count = 0
    for generator, course in generate_courses():
        original = course.assess_visits()[-1]
        for field in ("ce_ml", "ne_ml"):
            rows, factor = getattr(course, field), generator.choice([0, 0.3, 0.55, 0.9])
            improved = replace(course, **{field: [*rows[:-1], [ml * factor for ml in rows[-1]]]}).assess_visits()[-1]
            for original_rank, improved_rank in get_rank_pairs(original, improved):
                assert improved_rank >= original_rank, course
                pair_count += 1
            if original.rano.category is improved.rano.category and original.rano.category in RESPONSES:
                assert original.rano.certainty in (improved.rano.certainty, Certainty.PRELIMINARY), course
    assert pair_count > 3 * len(SEEDS)


@pytest.mark.slow
@pytest.mark.parametrize("defect", ["missing", "doubtful"])
def test_missing_or_doubtful_exam_never_improves_an_unreviewed_category(defect):
    pair_count = 0
    for generator, course in generate_courses():
        index = generator.randrange(len(course.dates) - 1)
        course = replace(course, accepted=replace_item(course.accepted, index, True))
        visits = course.create_visits()
        if defect == "missing":
            degraded = replace(course, ce_ml=replace_item(course.ce_ml, index, None)).assess_visits()
        else:
            degraded = course.assess_visits(replace_item(visits, index, add_review_finding(visits[index])))
        for original, assessment in list(zip(course.assess_visits(visits), degraded, strict=True))[index + 1 :]:
            if original.rano.category in PROGRESSIONS:
                assert assessment.needs_review or assessment.rano.category in (*PROGRESSIONS, Category.REVIEW), course
            for original_rank, rank in get_rank_pairs(original, assessment):
                assert rank == original_rank, course
                pair_count += 1
    assert pair_count > len(SEEDS) / 2


@pytest.mark.slow
def test_same_anatomy_at_any_two_spacings_is_never_progression_or_response():
    for generator, course in generate_courses():
        spacings_mm = [generator.choice([1, 3, 5, 6.5]) for _ in course.dates]
        ce_gain, ne_gain = generator.uniform(-0.15, 0.75), generator.uniform(0, 0.44)
        course = replace(
            course,
            ce_ml=[[course.ce_ml[0][0] * (1 + ce_gain * (mm - 1) / 5.5)] for mm in spacings_mm],
            ne_ml=[[30 * (1 + ne_gain * (mm - 1) / 5.5)] for mm in spacings_mm],
        )
        visits = [
            replace(visit, slice_spacing_mm=dict.fromkeys(TUMOUR_LABELS, mm))
            for visit, mm in zip(course.create_visits(), spacings_mm, strict=True)
        ]
        for assessment in course.assess_visits(visits):
            assert {RANKS.get(assessment.rano.category, 1), RANKS.get(assessment.volumetric.category, 1)} == {1}, course


def test_open_findings_always_withhold_category(irregular_courses):
    for course, _, assessments in irregular_courses:
        for assessment in assessments:
            assert len(assessment.headline) <= 55
            for suggestion in (assessment.rano, assessment.volumetric):
                if assessment.needs_review:
                    assert (suggestion.category in UNDECIDED, suggestion.progression_date) == (True, None), course
                    assert not any(category in suggestion.reason for category in RESPONSE_CATEGORIES), course
                    assert (assessment.tone, assessment.is_baseline) == ("doubtful", False), course
                else:
                    assert suggestion.category not in UNDECIDED or assessment.visit.is_accepted, course


def test_unreviewed_outline_is_never_baseline_or_nadir(irregular_courses):
    for course, _, assessments in irregular_courses:
        for assessment in assessments:
            references = [change.reference for (_, name), change in assessment.changes.items() if name != "previous"]
            assert not any(reference.findings for reference in references), course


def test_later_exams_never_alter_an_earlier_assessment(irregular_courses):
    for course, visits, assessments in irregular_courses:
        assert course.assess_visits(visits[:-1]) == assessments[:-1], course


def test_best_response_never_worsens(irregular_courses):
    for course, _, assessments in irregular_courses:
        ranks = [RANKS[assessment.best_response] for assessment in assessments if assessment.best_response]
        assert ranks == sorted(ranks), course


@pytest.mark.slow
def test_accepting_in_date_order_resolves_every_finding(irregular_courses):
    for course, visits, _ in irregular_courses[::3]:
        for index in range(len(visits)):
            visits = accept_visit(visits, index, course.events, list_missing_exams(visits))
        assert not any(assessment.needs_review for assessment in course.assess_visits(visits)), course


def test_finding_keys_are_invariant_under_date_shift(irregular_courses):
    shift = timedelta(days=-1000)
    for course, visits, assessments in irregular_courses[::3]:
        shifted = replace(course, events=[replace(event, date=event.date + shift) for event in course.events])
        shifted_assessments = shifted.assess_visits([replace(visit, date=visit.date + shift) for visit in visits])
        for original, assessment in zip(assessments, shifted_assessments, strict=True):
            assert [finding.key for finding in original.findings] == [finding.key for finding in assessment.findings]
