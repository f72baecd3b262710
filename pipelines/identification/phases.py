"""Assignment of T1-weighted stacks to the phases before and after the contrast agent."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from pipelines.dicom.series import Stack
from pipelines.identification.names import Phase, is_for_navigation, parse_phase
from pipelines.identification.weighting import get_series_name

_NO_AGENT = re.compile(r"(no|n|none|non|nein|kein\w*|nativ\w*|ohne.*|without.*|no .*|n/?a|off|[\W0]*)", re.IGNORECASE)


class Evidence(IntEnum):
    """How directly the headers support an assignment, in ascending order."""

    GUESS = 0
    INDIRECT = 1
    STATED = 2


@dataclass(frozen=True)
class PhaseAssignment:
    """The contrast phase of a stack, with its evidence and the reason that is shown to readers."""

    phase: Phase
    evidence: Evidence
    reason: str


def has_contrast_agent(stack: Stack) -> bool:
    """Return whether the header of `stack` names a contrast agent."""
    return not _NO_AGENT.fullmatch(stack.series.header.contrast_agent)


def assign_phases(t1_weighted: Sequence[Stack]) -> dict[Stack, PhaseAssignment]:
    """Return the phase of each of the stacks `t1_weighted`, which must be in acquisition order."""
    assignments = {
        stack: PhaseAssignment(phase, Evidence.STATED, f"named as {phase.value}")
        for stack in t1_weighted
        if (phase := parse_phase(get_series_name(stack)))
    }
    # Some scanners tag every series of an exam, those before the injection too.
    can_use_tags = not all(map(has_contrast_agent, t1_weighted)) or len(t1_weighted) == 1
    named_before = (stack for stack, assignment in assignments.items() if assignment.phase is Phase.BEFORE)
    if can_use_tags and not any(map(has_contrast_agent, named_before)):
        for stack in filter(has_contrast_agent, t1_weighted):
            assignments.setdefault(stack, PhaseAssignment(Phase.AFTER, Evidence.STATED, "tagged with a contrast agent"))
    stated = [assignments[stack].phase if stack in assignments else None for stack in t1_weighted]
    for index, stack in enumerate(t1_weighted):
        assignments.setdefault(stack, _infer_phase(stack, stated[:index], stated[index + 1 :]))
    return assignments


def _infer_phase(stack: Stack, earlier: list[Phase | None], later: list[Phase | None]) -> PhaseAssignment:
    """Infer the phase of `stack` from the stated phases of the `earlier` and `later` T1-weighted stacks."""
    if Phase.BEFORE in later:
        return PhaseAssignment(Phase.BEFORE, Evidence.INDIRECT, "acquired ahead of a T1 without contrast")
    if Phase.AFTER in earlier:
        if Phase.BEFORE in earlier or earlier[0] is None:
            return PhaseAssignment(Phase.AFTER, Evidence.INDIRECT, "acquired after a T1 with contrast")
        # No T1 precedes the contrast, so the order may be that of an export rather than of the scanner.
        return PhaseAssignment(Phase.BEFORE, Evidence.GUESS, "has no sign of contrast, though listed after a T1Gd")
    if earlier and is_for_navigation(get_series_name(stack)):
        return PhaseAssignment(Phase.AFTER, Evidence.GUESS, "a navigation series, usually acquired with contrast")
    if Phase.AFTER in later:
        evidence = Evidence.GUESS if Phase.BEFORE in earlier else Evidence.INDIRECT
        return PhaseAssignment(Phase.BEFORE, evidence, "acquired ahead of the first T1 with contrast")
    if Phase.BEFORE in earlier or len(earlier) > len(later):
        return PhaseAssignment(Phase.AFTER, Evidence.GUESS, "taken as after contrast because it is a late T1")
    return PhaseAssignment(Phase.BEFORE, Evidence.GUESS, "taken as before contrast because it is an early T1")
