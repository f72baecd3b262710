"""Checks whether a suggestion depends on an exam that has no result, or whose result is under review."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, timedelta

from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.response.episodes import AFTER_RADIOTHERAPY_DAYS
from pipelines.response.rules import create_review
from pipelines.response.timeline import Comparison, Timeline
from pipelines.response.visits import EventKind, MissingExam, Visit


def get_date_range(missing_exam: MissingExam, last_date: date) -> tuple[date, date]:
    """Return the first and last possible date of `missing_exam` up to `last_date`. If none is, first > last."""
    if missing_exam.date:
        return missing_exam.date, min(missing_exam.date, last_date)
    return date.min, min(missing_exam.before - timedelta(days=1), last_date) if missing_exam.before else last_date


def check_missing_exams(
    timeline: Timeline, comparison: Comparison, missing_exams: Sequence[MissingExam]
) -> Iterator[QualityFinding]:
    """Yield a finding for each of `missing_exams` that could be the baseline or the nadir."""
    for missing_exam in missing_exams:
        first_date, last_date = get_date_range(missing_exam, comparison.visit.date)
        if max(first_date, comparison.episode.first_reference_date) > last_date:
            continue
        if missing_exam.is_withdrawn and comparison.starts_episode:
            continue
        if _is_progression_certain(timeline, comparison, first_date, last_date):
            severity, effect = Severity.INFO, "The progression threshold is met whatever it measured."
        else:
            role = "baseline" if comparison.starts_episode else "baseline or the nadir"
            severity, effect = Severity.REVIEW, f"It could be the {role}."
        message = f"{missing_exam.description.rstrip('.')}. {effect}"
        yield QualityFinding(FindingCode.MISSING_EXAM, severity, message, subject=missing_exam.subject)


def _shows_progression(comparison: Comparison) -> bool:
    return all(suggestion.is_progression for suggestion in comparison.suggestions)


def _is_progression_certain(timeline: Timeline, comparison: Comparison, first_date: date, last_date: date) -> bool:
    """Return whether there is progression whatever an exam between `first_date` and `last_date` measured.

    An additional exam can only lower the nadir, except soon after radiotherapy. There it could be the baseline or a
    pseudoprogression, and either restarts the nadir. The progression must then hold among the visits after it.
    """
    if not _shows_progression(comparison):
        return False
    window = timedelta(days=max(timeline.rules.radiotherapy_window_days, AFTER_RADIOTHERAPY_DAYS[-1]))
    restart_dates = [
        min(last_date, event.date + window)
        for event in timeline.events
        if event.kind is EventKind.RADIOTHERAPY_END and event.date <= last_date and first_date <= event.date + window
    ]
    restart_date = max(restart_dates, default=date.min)
    removed = [replace(visit, volumes_ml={}) for visit in comparison.episode.visits if visit.date <= restart_date]
    return not removed or _shows_progression(timeline.compare_alternative(comparison.visit, removed))


def check_visits_under_review(
    timeline: Timeline, comparison: Comparison, doubtful_exams: set[int]
) -> Iterator[QualityFinding]:
    """Yield a finding for each of `doubtful_exams` whose acceptance would change a category of `comparison`.

    `doubtful_exams` are excluded for findings about their own volumes. The other excluded exams of `timeline` only
    depend on them, so every alternative includes those.
    """
    candidates = [visit for visit in comparison.episode.visits if visit.exam_id in doubtful_exams]
    dependent_exams = timeline.excluded_exams - doubtful_exams

    def is_decisive(visits: Sequence[Visit]) -> bool:
        accepted = [visit.assume_accepted() for visit in visits]
        included_exams = dependent_exams | {visit.exam_id for visit in visits}
        return not comparison.agrees_with(timeline.compare_alternative(comparison.visit, accepted, included_exams))

    causes = [visit for visit in candidates if is_decisive([visit])]
    if not causes and len(candidates) > 1 and is_decisive(candidates):
        causes = candidates
    for visit in causes:
        message = f"The exam of {visit.date} needs review, and the suggestion depends on it."
        yield create_review(FindingCode.REFERENCE_UNDER_REVIEW, message, visit.exam_id)
