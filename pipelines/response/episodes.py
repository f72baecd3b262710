"""Splits visits into treatment episodes, each with a baseline. No response is evaluated across an episode boundary."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta

from pipelines.quality.findings import FindingCode, QualityFinding
from pipelines.response.rules import create_info
from pipelines.response.visits import Event, EventKind, Visit

AFTER_RADIOTHERAPY_DAYS = range(21, 36)
# Surgery, radiotherapy and a user-selected baseline within this interval belong to one treatment.
_MAX_TREATMENT_SPAN = timedelta(days=120)
_BOUNDARY_KINDS = (EventKind.SURGERY, EventKind.RADIOTHERAPY_END, EventKind.BASELINE)


@dataclass
class Episode:
    """The visits between two boundary events, and their baseline."""

    visits: list[Visit] = field(default_factory=list)
    baseline: Visit | None = None
    baseline_reason: str = ""
    """Why that visit is the baseline. Empty if no event defines one, so that the first visit is assumed to be."""
    findings: tuple[QualityFinding, ...] = ()
    is_user_selected: bool = False
    first_reference_date: date = date.min
    """The earliest date on which an additional exam would be the baseline or follow it."""


def split_episodes(visits: Sequence[Visit], events: Sequence[Event], excluded_exams: Collection[int]) -> list[Episode]:
    """Split `visits`, which must be in date order, into episodes at the boundaries among `events`.

    A baseline that is in `excluded_exams` is replaced by a later visit.
    """
    boundaries = _get_boundaries(events)
    dates = [date.min, *(boundary.date for boundary in boundaries), date.max]
    episodes = []
    for index, boundary in enumerate([None, *boundaries]):
        episode = Episode([visit for visit in visits if dates[index] <= visit.date < dates[index + 1]])
        usable = [visit for visit in episode.visits if visit.volumes_ml]
        following = boundaries[index] if index < len(boundaries) else None
        if usable and not _is_pretreatment(boundary, usable[0], following):
            _select_baseline(episode, usable, boundary)
            if episode.baseline and episode.baseline.exam_id in excluded_exams:
                later = usable[usable.index(episode.baseline) :]
                episode.baseline = None
                if candidates := [visit for visit in later if visit.exam_id not in excluded_exams]:
                    _select_baseline(episode, candidates, boundary)
        episodes.append(episode)
    return [episode for episode in episodes if episode.visits]


def _get_boundaries(events: Sequence[Event]) -> list[Event]:
    """Return the events that start an episode, in date order.

    Radiotherapy soon after a user-selected baseline starts none, so that the treatment of a recurrence is evaluated
    against the exam before it.
    """
    boundaries: list[Event] = []
    candidates = (event for event in events if event.kind in _BOUNDARY_KINDS)
    for event in sorted(candidates, key=lambda event: (event.date, _BOUNDARY_KINDS.index(event.kind))):
        follows_baseline = boundaries and boundaries[-1].kind is EventKind.BASELINE
        is_radiotherapy = event.kind is EventKind.RADIOTHERAPY_END
        if not (follows_baseline and is_radiotherapy and _is_same_treatment(boundaries[-1].date, event)):
            boundaries.append(event)
    return boundaries


def _is_same_treatment(start_date: date, event: Event) -> bool:
    return event.date - start_date <= _MAX_TREATMENT_SPAN


def _is_pretreatment(boundary: Event | None, first: Visit, following: Event | None) -> bool:
    """Return whether the visits from `first` on only precede the treatment `following`.

    Examples are an exam before surgery, and one between surgery and radiotherapy.
    """
    if following is None or (boundary and (boundary.kind is not EventKind.SURGERY or following.kind is boundary.kind)):
        return False
    return _is_same_treatment(first.date, following)


def _select_baseline(episode: Episode, usable: list[Visit], boundary: Event | None) -> None:
    if boundary is None:
        episode.baseline = usable[0]
        return
    message, offset_days = "", 0
    if boundary.kind is EventKind.BASELINE:
        episode.baseline, episode.baseline_reason, episode.is_user_selected = usable[0], "it was chosen", True
        if usable[0].date != boundary.date:
            message = f"There is no result on the chosen baseline date, {boundary.date}, so the next is used."
    elif boundary.kind is EventKind.SURGERY:
        offset_days = 1  # an exam on the day of surgery may precede it
        episode.baseline = next((visit for visit in usable if visit.date > boundary.date), None)
        episode.baseline_reason = f"it is the first after the surgery of {boundary.date}"
    else:
        in_window = [visit for visit in usable if (visit.date - boundary.date).days in AFTER_RADIOTHERAPY_DAYS]
        episode.baseline = (in_window or usable)[0]
        days = (episode.baseline.date - boundary.date).days
        episode.baseline_reason = f"it is {days} days after the end of radiotherapy"
        if in_window:
            offset_days = AFTER_RADIOTHERAPY_DAYS.start
        else:
            message = f"The baseline is {days} days after radiotherapy, and RANO 2.0 asks for 21 to 35."
    episode.first_reference_date = boundary.date + timedelta(days=offset_days)
    episode.findings = (create_info(FindingCode.BASELINE_TIMING, message),) if message else ()
