"""The exams of a patient that have no volumes, with the reasons."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from db.states import ExamState, ReviewState
from db.tables import Exam, Result
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.response.visits import MissingExam


def get_error_finding(exam: Exam) -> QualityFinding | None:
    """Return why `exam` has no volumes, or None if it has them or is unfinished."""
    if exam.trusted_result or exam.is_unfinished:
        return None
    if exam.state in (ExamState.HELD, ExamState.FAILED):
        return QualityFinding(FindingCode(exam.hold_code or FindingCode.UNUSABLE_INPUT), Severity.ERROR, exam.reason)
    return QualityFinding(FindingCode.RESULT_REJECTED, Severity.ERROR, "A reader has rejected this result.")


def get_missing_exams(exams: Sequence[Exam], date_shift: timedelta) -> Iterator[MissingExam]:
    """Yield those of `exams` that the response rules cannot use, unless another exam of that date has volumes.

    A non-zero `date_shift` means a pseudonymised export, so the description then has no exam ID.
    """
    measured_dates = {exam.date for exam in exams if exam.date and exam.trusted_result}
    for exam in exams:
        if exam.date not in measured_dates:
            exam_date = exam.date and exam.date + date_shift
            name = ("An exam" if date_shift else f"Exam {exam.id}") + (f" of {exam_date}" if exam_date else "")
            description = f"{name} {_describe_state(exam)}"
            yield MissingExam(get_finding_subject(exam), description, exam_date, is_withdrawn=is_discarded(exam))


def get_finding_subject(exam: Exam) -> str:
    """Return the `QualityFinding.subject` of a finding about `exam`."""
    return f"exam-{exam.id}"


def is_discarded(exam: Exam) -> bool:
    """Return whether a user or PACS has removed all images of `exam` from the patient's record."""
    return exam.state is ExamState.HELD and bool(exam.results) and exam.result is None


def was_discarded_before(exam: Exam, result: Result) -> bool:
    """Return whether `exam` was discarded before the exam of `result` had a result.

    It then never contributed to a response category of that exam, so its removal cannot have improved one.
    """
    discarded_at = exam.results[-1].superseded_at if is_discarded(exam) else None
    return discarded_at is not None and discarded_at < result.exam.results[0].created_at


def _describe_state(exam: Exam) -> str:
    if exam.trusted_result:
        return "has no date"
    if is_discarded(exam):
        return "was withdrawn"
    if exam.is_unfinished:
        return "is incomplete or still being processed"
    if exam.result and exam.result.review is ReviewState.REJECTED:
        return "was rejected by a reader"
    return "has failed" if exam.state is ExamState.FAILED else "is held"
