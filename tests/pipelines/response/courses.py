"""A compact notation for a patient's visits and for the expected categories."""

from dataclasses import replace
from datetime import date

from pipelines.measurement.lesion_types import Lesion, LesionStatus
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.quality.policy import Verification
from pipelines.response.assessment import assess_visits
from pipelines.response.rules import RESPONSES, Category, Rules
from pipelines.response.visits import Event, EventKind, MissingExam, Visit
from pipelines.vocabulary import Label

DEFAULT_DATES = ["01-29", "04-23", "06-18", "08-13", "10-08"]
ABBREVIATIONS = {
    "complete response": "CR", "partial response": "PR", "minor response": "MR", "stable disease": "SD",
    "progressive disease": "PD", "needs review": "review", "possible new lesion, needs review": "new?",
    Category.WINDOW_UNKNOWN: "PD?", Category.NOT_EVALUABLE: "-",
}  # fmt: skip
RESPONSE_CATEGORIES = (*RESPONSES, Category.STABLE, Category.NO_PROGRESSION, Category.PROGRESSION)
POOR_ALIGNMENT = QualityFinding(FindingCode.POOR_ALIGNMENT, Severity.REVIEW, "The FLAIR is poorly aligned.")


def parse_date(text):
    return date.fromisoformat(text if len(text) > 5 else f"2025-{text}")


def create_event(date_text, kind, value=""):
    return Event(parse_date(date_text), EventKind(kind), value)


TREATED = [create_event("01-01", "radiotherapy-end"), create_event("01-01", "steroids", "0")]


def parse_lesions(text, previous_lesions, label=Label.CE):
    """Parse volumes in mL, as in "15 + 0.2n + 1.2(13x12)". Lesions are numbered in order; n is not measurable."""
    lesions = []
    for number, size in enumerate(text.split(" + "), 1):
        ml, _, diameters = size.rstrip(")").partition("(")
        long_mm, short_mm = map(float, diameters.split("x")) if diameters else (6, 6) if "n" in ml else (25, 20)
        parents = tuple(lesion.number for lesion in previous_lesions or () if lesion.number == number)
        status = (
            LesionStatus.STABLE
            if parents
            else LesionStatus.FIRST_SEEN
            if previous_lesions is None
            else LesionStatus.NEW
        )
        sizes = {"long_mm": long_mm, "short_mm": short_mm, "is_measurable": short_mm >= 10}
        if volume_ml := float(ml.rstrip("n")):
            lesions.append(Lesion(number, status, volume_ml, parents=parents, label=label, **sizes))
    return lesions


def parse_visits(text, ne=(), accepted=True):
    """Parse visits as in "10, 03-12 15 + 0.2n, failed, 3?": each an optional date, then its CE lesions.

    "?" marks an unaccepted result with a finding of severity review. Each item of `ne` is a volume, or NE lesions.
    """
    visits, lesions, ne_lesions = [], None, None
    for index, part in enumerate(text.split(", ")):
        date_text, sizes = part.split(" ", 1) if "-" in part else (DEFAULT_DATES[index], part)
        if sizes == "failed":
            visits.append(Visit(index, parse_date(date_text), {}))
            continue
        lesions = parse_lesions(sizes.rstrip("?"), lesions)
        ne_size, products_mm2 = ne[index] if ne else 20, [900]
        if isinstance(ne_size, str):
            ne_lesions = parse_lesions(ne_size, ne_lesions, Label.NE)
            ne_size = round(sum(lesion.volume_ml for lesion in ne_lesions), 3)
            products_mm2 = [lesion.long_mm * lesion.short_mm for lesion in ne_lesions if lesion.is_measurable]
        volumes_ml = {Label.CE: round(sum(lesion.volume_ml for lesion in lesions), 3), Label.NE: ne_size}
        visit = Visit(index, parse_date(date_text), volumes_ml, lesions, sorted(products_mm2, reverse=True))
        visit = replace(visit, ne_lesions=ne_lesions)
        visit = visit.assume_accepted() if accepted else visit
        visits.append(add_review_finding(visit) if sizes.endswith("?") else visit)
    return visits


def add_review_finding(visit):
    return replace(visit, findings=[POOR_ALIGNMENT], is_accepted=False, verification=Verification())


def list_missing_exams(visits):
    failed = (visit for visit in visits if not visit.volumes_ml)
    return [
        MissingExam(str(visit.exam_id), f"Exam {visit.exam_id} of {visit.date} is held", visit.date) for visit in failed
    ]


def assess_course(course, events=TREATED, ne=(), accepted=True, missing_exams=(), **rules):
    visits = parse_visits(course, ne, accepted) if isinstance(course, str) else course
    return assess_visits(visits, events, Rules(**rules), missing_exams)


def accept_visit(visits, index, events=TREATED, missing_exams=()):
    """Return `visits` after a reader has accepted the one at `index`, with the findings that it then has."""
    visits = list(visits)
    visits[index] = replace(visits[index], verification=Verification()).assume_accepted()
    findings = assess_course(visits, events, missing_exams=missing_exams)[index].findings
    keys = {finding.key for finding in findings if finding.severity is Severity.REVIEW}
    visits[index] = replace(
        visits[index], verification=Verification(True, keys | visits[index].verification.accepted_keys)
    )
    return visits


def format_categories(assessments, start=1):
    suggestions = (assessment.rano for assessment in assessments[start:])
    return ", ".join(rano.certainty[:1] + ABBREVIATIONS.get(rano.category, rano.category) for rano in suggestions)


def get_open_codes(assessment):
    return [finding.code for finding in assessment.open_findings]
