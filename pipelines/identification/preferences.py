"""Inputs to series selection from the site's rules, the patient's history and reviewers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from pipelines.dicom.series import Stack
from pipelines.identification.weighting import get_series_name
from pipelines.vocabulary import Role


@dataclass(frozen=True)
class NameRule:
    """A site rule that assigns `role` to the series whose name matches `pattern`."""

    pattern: str
    """A case-insensitive pattern for the whole name, in which * matches any text."""
    role: Role


@dataclass(frozen=True)
class PreviousSeries:
    """A series that the patient's previous result was computed from."""

    name: str
    slice_spacing_mm: float


@dataclass(frozen=True)
class Preferences:
    """The criteria for series selection that do not come from the exam's headers."""

    rules: tuple[NameRule, ...] = ()
    previous_series: Mapping[Role, PreviousSeries] = field(default_factory=dict)
    """The inputs of the patient's previous result. A change of protocol shifts volumes."""
    assigned_roles: Mapping[str, Role] = field(default_factory=dict)
    """The roles that a reviewer assigned, by series UID. They override every other criterion."""

    def find_rule(self, stack: Stack) -> NameRule | None:
        """Return the first rule that matches the name of `stack`, or None."""
        name = get_series_name(stack).casefold()
        matches = (rule for rule in self.rules if fnmatchcase(name, rule.pattern.casefold().replace("[", "[[]")))
        return next(matches, None)

    def score_similarity(self, stack: Stack, role: Role) -> int:
        """Score `stack` against the previous series of `role`: 2 for similar slice spacing, plus 1 for equal names."""
        if role not in self.previous_series or stack.grid is None:
            return 0
        previous = self.previous_series[role]
        ratio = float(stack.grid.spacing_mm.max()) / previous.slice_spacing_mm
        return 2 * (0.75 < ratio < 1.33) + (get_series_name(stack).casefold() == previous.name.casefold())


NO_PREFERENCES = Preferences()
