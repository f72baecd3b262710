"""Plans the conditions under which each visit and its references must be measured to be comparable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pipelines.response.episodes import split_episodes
from pipelines.response.visits import SPACING_TOLERANCE_MM, Conditions, Event, SliceProtocol, Visit
from pipelines.vocabulary import Role


@dataclass(frozen=True)
class ConditionGroup:
    """Visits that are compared under the same conditions."""

    conditions: Conditions
    visits: Sequence[Visit]


@dataclass(frozen=True)
class ComparisonPlan:
    """The references of one visit, and the groups of measurements that its comparison requires."""

    references: Sequence[Visit] = ()
    """The baseline and the measured visits between it and this visit. Empty if this visit is not evaluated."""
    shared_sequences: ConditionGroup | None = None
    """None unless the visit, `references` and the previous visit differ in their sequences."""
    coarsest_slices: Mapping[Conditions, ConditionGroup] = field(default_factory=dict)
    """The slice simulations, keyed by the conditions of the direct comparison that each one checks."""

    @property
    def groups(self) -> list[ConditionGroup]:
        return [*filter(None, [self.shared_sequences]), *self.coarsest_slices.values()]


def plan_comparisons(visits: Sequence[Visit], events: Sequence[Event]) -> dict[int, ComparisonPlan]:
    """Return the plans by exam ID, or none if all `visits` have equal sequences and slices.

    `visits` must be in date order. `events` determine their episodes.
    """
    measured = [visit for visit in visits if visit.volumes_ml]
    if len({visit.sequences for visit in measured}) < 2 and not _get_coarsest_slices(measured, frozenset(Role)):
        return {}
    indices = {visit.exam_id: index for index, visit in enumerate(measured)}
    plans: dict[int, ComparisonPlan] = {}
    baseline_index: int | None = None
    for episode in split_episodes(measured, events, ()):
        if not episode.is_user_selected:  # a user-selected baseline is also evaluated in the previous episode
            baseline_index = None
        for visit in episode.visits:
            index = indices[visit.exam_id]
            references = [] if baseline_index is None else measured[baseline_index:index]
            plans[visit.exam_id] = _plan_comparison(visit, references, measured[max(index - 1, 0) : index])
            if visit is episode.baseline:
                baseline_index = index
    return plans


def get_remeasurement_conditions(visit: Visit, conditions: Conditions) -> Conditions | None:
    """Return how `visit` must be remeasured to meet `conditions`, or None if its original result is used."""
    required = replace(conditions, slices=_select_coarser_slices(visit, conditions.slices))
    return None if visit.is_corrected or required == visit.conditions else required


def _plan_comparison(visit: Visit, references: Sequence[Visit], previous: Sequence[Visit]) -> ComparisonPlan:
    shared = _group_by_sequences(visit, references or previous)
    matching = [member for member in (*references, visit) if member.conditions == visit.conditions]
    groups = [ConditionGroup(visit.conditions, matching)] if references and matching[0] is references[0] else []
    groups += [shared] if shared and references else []
    simulations = {group.conditions: _group_by_slices(group) for group in groups}
    return ComparisonPlan(references, shared, {key: group for key, group in simulations.items() if group})


def _group_by_sequences(visit: Visit, earlier: Sequence[Visit]) -> ConditionGroup | None:
    """Group `visit` with the `earlier` visits under their shared sequences, or return None if those do not differ.

    A visit with too few shared sequences is omitted. The baseline has priority, followed by the most recent visit.
    """
    sequences = visit.sequences
    for reference in (*earlier[:1], *reversed(earlier)):
        shared = sequences & reference.sequences
        if shared in (sequences, reference.sequences) or (Role.T1C in shared and shared & {Role.FLAIR, Role.T2}):
            sequences = shared
    members = [member for member in (*earlier, visit) if member.sequences >= sequences]
    if all(member.sequences == sequences for member in members):
        return None
    least_complete = min(reversed(members), key=lambda member: (len(member.sequences), member.is_corrected))
    return ConditionGroup(Conditions(least_complete.model, sequences), members)


def _group_by_slices(group: ConditionGroup) -> ConditionGroup | None:
    """Return `group` at its coarsest slices, or None if all are equal or a corrected result would need simulation."""
    slices = _get_coarsest_slices(group.visits, group.conditions.sequences)
    if not slices or any(visit.is_corrected and _select_coarser_slices(visit, slices) for visit in group.visits):
        return None
    return ConditionGroup(replace(group.conditions, slices=slices), group.visits)


def _get_coarsest_slices(visits: Sequence[Visit], roles: frozenset[Role]) -> tuple[SliceProtocol, ...]:
    """Return the coarsest protocol of each of `roles` in which `visits` differ. The earliest wins a tie."""
    coarsest = []
    for role in sorted(roles):
        protocols = [protocol for visit in visits for protocol in visit.slices if protocol.role is role]
        spacings_mm = [protocol.spacing_mm for protocol in protocols]
        if protocols and max(spacings_mm) - min(spacings_mm) > SPACING_TOLERANCE_MM:
            coarsest.append(max(protocols, key=lambda protocol: protocol.spacing_mm))
    return tuple(coarsest)


def _select_coarser_slices(visit: Visit, slices: Sequence[SliceProtocol]) -> tuple[SliceProtocol, ...]:
    acquired_mm = {protocol.role: protocol.spacing_mm for protocol in visit.slices}
    return tuple(target for target in slices if target.spacing_mm - acquired_mm[target.role] > SPACING_TOLERANCE_MM)
