"""Reconciles a visit's remeasurement with its original result, which is the one that readers see and accept."""

from collections.abc import Sequence
from dataclasses import replace
from math import dist

from pipelines.measurement.lesion_types import Lesion, LesionStatus
from pipelines.response.conditions import ConditionGroup
from pipelines.response.new_lesions import get_present_lesions
from pipelines.response.visits import Visit
from pipelines.vocabulary import Label

_MATCH_MARGIN_MM = 3


def get_remeasured_visits(group: ConditionGroup) -> list[Visit]:
    """Return the visits of `group` under its conditions, without those whose remeasurement failed."""
    visits: list[Visit] = []
    previous: tuple[Visit, Visit] | None = None
    for original in group.visits:
        if remeasured := original.remeasured[group.conditions]:
            visits.append(_reconcile_new_lesions(remeasured, original, previous))
            previous = original, visits[-1]
    return visits


def get_lost_lesions(original: Visit, remeasured: Visit, label: Label) -> list[Lesion]:
    """Return the lesions of `original` with `label` that `remeasured` lacks."""
    candidates = get_present_lesions(remeasured, label)
    return [lesion for lesion in get_present_lesions(original, label) if not _has_counterpart(lesion, candidates)]


def copy_lesion_statuses(original: Visit, remeasured: Visit) -> Visit:
    """Return `original` with the lesion statuses of `remeasured`, for a visit whose previous exam has fewer sequences.

    The lesions of `original` were tracked from an exam before the previous one, so `previous_ml` is cleared.
    """

    def copy_statuses(label: Label) -> list[Lesion]:
        statuses = {lesion.number: lesion.status for lesion in get_present_lesions(remeasured, label)}
        lesions = []
        for lesion in original.get_lesions(label):
            default = LesionStatus.NEW if lesion.status is LesionStatus.NEW else LesionStatus.NOT_COMPARED
            status = statuses.get(lesion.number, default) if lesion.volume_ml else lesion.status
            lesions.append(replace(lesion, previous_ml=None, status=status))
        return lesions

    return replace(original, lesions=copy_statuses(Label.CE), ne_lesions=copy_statuses(Label.NE))


def _reconcile_new_lesions(remeasured: Visit, original: Visit, previous: tuple[Visit, Visit] | None) -> Visit:
    """Remove from `remeasured` each new lesion that `original` lacks.

    `previous` holds the original and the reconciled measurement of the previous visit. A descendant of a removed lesion
    is new again, unless the previous original result has it.
    """
    if previous is None:
        return remeasured
    volumes_ml, lesions = dict(remeasured.volumes_ml), dict[Label, list[Lesion]]()
    for label in (Label.CE, Label.NE):
        original_numbers, kept_numbers = (
            {lesion.number for lesion in get_present_lesions(visit, label)} for visit in previous
        )
        lesions[label] = []
        for lesion in remeasured.get_lesions(label):
            is_new = lesion.status is LesionStatus.NEW or (lesion.parents and kept_numbers.isdisjoint(lesion.parents))
            if not is_new:
                lesions[label].append(lesion)
            elif _has_counterpart(lesion, get_present_lesions(original, label)):
                status = LesionStatus.NOT_COMPARED if lesion.number in original_numbers else LesionStatus.NEW
                lesions[label].append(replace(lesion, status=status, parents=()))
            else:
                volumes_ml[label] = max(round(volumes_ml[label] - (lesion.volume_ml or 0), 3), 0)
    return replace(remeasured, volumes_ml=volumes_ml, lesions=lesions[Label.CE], ne_lesions=lesions[Label.NE])


def _has_counterpart(lesion: Lesion, candidates: Sequence[Lesion]) -> bool:
    """Return whether `lesion` matches any of `candidates`, which are from another measurement of the same exam."""
    return any(
        candidate.number == lesion.number
        or (
            lesion.centre_lps
            and candidate.centre_lps
            and dist(lesion.centre_lps, candidate.centre_lps)
            <= max(lesion.long_mm or 0, candidate.long_mm or 0) / 2 + _MATCH_MARGIN_MM
        )
        for candidate in candidates
    )
