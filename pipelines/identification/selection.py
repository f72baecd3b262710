"""Assigns a role to every series of an exam, and selects the best series for each sequence."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from pipelines.dicom.series import DicomSeries, Stack
from pipelines.errors import UnusableInputError
from pipelines.identification.body_part_names import BodyPart, has_only_other_parts
from pipelines.identification.body_parts import MIN_BRAIN_EXTENT_MM, classify_image
from pipelines.identification.names import Phase, is_named_as_t1, is_small_field, parse_phase
from pipelines.identification.phases import Evidence, assign_phases, has_contrast_agent
from pipelines.identification.preferences import NO_PREFERENCES, Preferences
from pipelines.identification.weighting import classify_weighting, get_possible_weightings, get_series_name
from pipelines.imaging.volume import Grid
from pipelines.vocabulary import SEQUENCES, Role

_MIN_REPEAT_SLICE_RATIO = 0.9


@dataclass(frozen=True)
class RoleAssignment:
    """The role of one series, the reason for it, and whether the series was selected for that role."""

    series: DicomSeries
    role: Role
    reason: str
    stack: Stack | None = None
    evidence: Evidence = Evidence.STATED
    selected: bool = False
    contradicts_name: bool = False
    """Whether the timings determined the role although the name indicates another."""
    possible_weightings: frozenset[Role] = frozenset()
    """Empty if a rule or a reviewer assigned the role."""

    @property
    def is_original(self) -> bool:
        return bool(self.stack and "DERIVED" not in self.stack.contrast.image_type)


@dataclass(frozen=True)
class SeriesSelection:
    """The role assignments of all series of an exam."""

    choices: tuple[RoleAssignment, ...]
    """One assignment per series, in acquisition order."""

    @property
    def selected(self) -> dict[Role, RoleAssignment]:
        by_role = {choice.role: choice for choice in self.choices if choice.selected}
        return {role: by_role[role] for role in SEQUENCES if role in by_role}

    @property
    def has_all_sequences(self) -> bool:
        return len(self.selected) == len(SEQUENCES)

    @property
    def is_t1_order_guessed(self) -> bool:
        pair = [self.selected.get(role) for role in (Role.T1, Role.T1C)]
        return all(pair) and any(choice and choice.evidence is Evidence.GUESS for choice in pair)

    def has_unused_candidate(self, role: Role) -> bool:
        """Return whether a series that was not selected could be the missing sequence `role`."""
        return any(
            role in choice.possible_weightings and not (choice.role is Role.T1C and choice.evidence > Evidence.GUESS)
            for choice in self.choices
            if not choice.selected
        )

    def check_contrast_is_known(self) -> None:
        """Raise UnusableInputError unless the headers establish the T1Gd. Without a T1, the pixels cannot."""
        t1c = self.selected.get(Role.T1C)
        if not (t1c and t1c.stack and t1c.possible_weightings):
            return
        # Some scanners tag every series of an exam, those before the injection too.
        stacks = [choice.stack for choice in self.choices if choice.stack and choice.possible_weightings]
        is_named = parse_phase(get_series_name(t1c.stack)) is Phase.AFTER
        if t1c.evidence is Evidence.GUESS or (not is_named and all(map(has_contrast_agent, stacks))):
            raise UnusableInputError(
                f"The exam lacks T1, and the headers do not establish that series {t1c.series.title} has contrast. "
                "Send the other T1. If this is the T1Gd, choose it on the exam's page or add a series rule."
            )

    def get_stacks(self, needed: Collection[Role] = SEQUENCES) -> dict[Role, Stack]:
        """Return the selected stack of each `needed` role. Raises UnusableInputError if one is missing or irregular."""
        if not any(choice.stack for choice in self.choices):
            raise UnusableInputError("There is no MR image. Send a brain MRI.")
        if self.is_t1_order_guessed and {Role.T1, Role.T1C} & set(needed):  # the pixel check of their order needs both
            needed = {*needed, Role.T1, Role.T1C}
        stacks = {role: choice.stack for role, choice in self.selected.items() if choice.stack}
        if missing := [role.clinical_name for role in SEQUENCES if role in needed and role not in stacks]:
            present = ", ".join(f"{role.clinical_name} in {stack.series.title}" for role, stack in stacks.items())
            detail = f" (found {present})" if present else ""
            raise UnusableInputError(f"The exam lacks {' and '.join(missing)}{detail}. Send what is missing.")
        stacks = {role: stack for role, stack in stacks.items() if role in needed}
        for role, stack in stacks.items():
            if stack.grid is None:
                raise UnusableInputError(
                    f"The {role.clinical_name}, series {stack.series.title}, is not one volume: "
                    f"{stack.geometry_error}. Send the whole original series."
                )
        return stacks


def select_series(series: Sequence[DicomSeries], preferences: Preferences = NO_PREFERENCES) -> SeriesSelection:
    """Assign a role to each of `series`, applying `preferences`, and select the best candidate for each sequence."""
    choices = [_assign_weighting(member) for member in _sort_by_acquisition(series)]
    phases = assign_phases([choice.stack for choice in choices if choice.stack and choice.role is Role.T1])
    for index, choice in enumerate(choices):
        if choice.stack and (assignment := phases.get(choice.stack)):
            role = Role.T1C if assignment.phase is Phase.AFTER else Role.T1
            evidence = min(assignment.evidence, choice.evidence)
            reason = f"{choice.reason}; {assignment.reason}"
            choices[index] = replace(choice, role=role, evidence=evidence, reason=reason)
    for index, choice in enumerate(choices):
        if choice.stack and (rule := preferences.find_rule(choice.stack)):
            reason = f'by the site\'s rule "{rule.pattern}"'
            choices[index] = RoleAssignment(choice.series, rule.role, reason, choice.stack)
        if choice.stack and (assigned_role := preferences.assigned_roles.get(choice.series.header.series_instance_uid)):
            choices[index] = RoleAssignment(choice.series, assigned_role, "chosen by a reviewer", choice.stack)
    for role in SEQUENCES:
        peers = {index: choice for index, choice in enumerate(choices) if choice.role is role}
        scores = {index: _score_candidate(peer, index, peers.values(), preferences) for index, peer in peers.items()}
        if not scores:
            continue
        best = max(scores, key=lambda index: tuple(scores[index].values()))
        choices[best] = replace(choices[best], selected=True)
        for index in scores.keys() - {best}:
            advantage = next(name for name, value in scores[best].items() if value != scores[index][name])
            reason = f"{choices[index].reason}; series {choices[best].series.title} {advantage}"
            choices[index] = replace(choices[index], reason=reason)
    return SeriesSelection(tuple(choices))


def _sort_by_acquisition(series: Sequence[DicomSeries]) -> list[DicomSeries]:
    has_times = all(item.acquired_at for item in series if item.stacks)
    return sorted(
        series, key=lambda item: ((has_times and item.acquired_at) or datetime.min, item.header.series_number or 0)
    )


def _assign_weighting(series: DicomSeries) -> RoleAssignment:
    if not series.stacks:
        reason = "made by this software" if series.header.is_own_output else "not an MR image"
        return RoleAssignment(series, Role.OTHER, reason)
    weightings = {stack: classify_weighting(stack) for stack in series.stacks}
    possible = frozenset[Role]().union(*map(get_possible_weightings, series.stacks))
    usable = [stack for stack, weighting in weightings.items() if weighting.role is not Role.OTHER]
    magnitudes = [stack for stack in usable if stack.contrast.component == "magnitude"] or usable
    if len({stack.contrast.echo_ms for stack in magnitudes}) < len(magnitudes):
        reason = f"it holds {len(magnitudes)} volumes of one weighting"
        return RoleAssignment(series, Role.OTHER, reason, series.stacks[0], possible_weightings=possible)
    # Of several echoes, the first is the most T1-weighted and the last the most T2-weighted.
    by_echo = sorted(magnitudes or series.stacks, key=lambda stack: stack.contrast.echo_ms or 0)
    stack = by_echo[0 if weightings[by_echo[0]].role is Role.T1 else -1]
    weighting = weightings[stack]
    reason = f"{weighting.reason}; {stack.geometry_error}" if stack.geometry_error and usable else weighting.reason
    evidence = Evidence.GUESS if weighting.contradicts_name else Evidence.STATED
    choice = RoleAssignment(series, weighting.role, reason, stack, evidence)
    return replace(choice, contradicts_name=weighting.contradicts_name, possible_weightings=possible)


def _is_truncated(grid: Grid, peers: Collection[RoleAssignment]) -> bool:
    """Return whether one of `peers` has the same in-plane geometry as `grid` and clearly more slices."""
    return any(
        other_grid.shape[1:] == grid.shape[1:]
        and np.allclose(other_grid.spacing_mm, grid.spacing_mm, rtol=0.02)
        and abs(other_grid.directions[:, 0] @ grid.directions[:, 0]) > 0.9
        and grid.shape[0] < _MIN_REPEAT_SLICE_RATIO * other_grid.shape[0]
        for other_grid in (peer.stack.grid for peer in peers if peer.stack and peer.stack.grid)
    )


def _score_candidate(
    choice: RoleAssignment, index: int, peers: Collection[RoleAssignment], preferences: Preferences
) -> dict[str, float]:
    """Return the ranking criteria of `choice`, most important first. The deciding key is shown as the reason."""
    assert choice.stack
    grid, name = choice.stack.grid, get_series_name(choice.stack)
    may_have_contrast = choice.role is Role.T1 and choice.evidence < Evidence.STATED
    return {
        "was chosen by a reviewer": choice.series.header.series_instance_uid in preferences.assigned_roles,
        "shows the head": classify_image(choice.series.header) is BodyPart.HEAD
        or not has_only_other_parts(choice.series.header.anatomy.body_part),
        "is one regular volume": grid is not None,
        "is named by a rule of the site": preferences.find_rule(choice.stack) is not None,
        "covers the whole brain": not is_small_field(name)
        and (grid is None or grid.extent_mm.min() >= MIN_BRAIN_EXTENT_MM),
        "is identified with more certainty": choice.evidence > Evidence.GUESS,
        "is an original": choice.is_original,
        "has more slices of the same scan": not (grid and _is_truncated(grid, peers)),
        "is more like the previous visit's": preferences.score_similarity(choice.stack, choice.role),
        # Localisers, angiograms and calibration scans also have T1 timings and thin slices.
        "is named as a T1": choice.role in (Role.T1, Role.T1C) and is_named_as_t1(name),
        # Quantised to factors of 1.5, so that a negligible difference does not decide.
        "has thinner slices": -round(math.log(max(grid.spacing_mm.max(), 1), 1.5)) if grid else 0,
        "is axial": abs(grid.directions[2, 0]) > 0.7 if grid else 0,
        "is identified more directly": choice.evidence,
        # A repeat supersedes a degraded scan. For a T1 that may already have contrast, the earliest is preferred.
        "was acquired at a better time": -index if may_have_contrast else index,
    }
