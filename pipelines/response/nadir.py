"""Tracks the nadir, the smallest measurement since the baseline."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Self

from pipelines.measurement.lesion_types import LesionStatus
from pipelines.quality.findings import FindingCode
from pipelines.response.decimals import has_fallen
from pipelines.response.rules import Rules, Suggestion, request_review
from pipelines.response.visits import Visit
from pipelines.vocabulary import Label

type SizesByExam = dict[int, Decimal]
"""The size of a lesion, or of a group of lesions, by exam ID."""


@dataclass(frozen=True)
class SizeMeasurement:
    """The size of a label or target sum at `visit`, in mL or mm2."""

    visit: Visit
    size: Decimal

    def __add__(self, sizes: SizesByExam) -> SizeMeasurement:
        return SizeMeasurement(self.visit, self.size + sizes.get(self.visit.exam_id, 0))


@dataclass
class Nadir:
    """The running minimum of one size.

    A false low would make all later visits look like progression, so a sudden drop is withheld until a reader accepts
    it or a later measurement confirms it.
    """

    rules: Rules
    _counted: list[SizeMeasurement]
    _sudden_drops: list[SizeMeasurement]
    _last: SizeMeasurement
    _skipped: list[Visit] = field(default_factory=list)

    @classmethod
    def from_baseline(cls, baseline: SizeMeasurement, rules: Rules) -> Self:
        """Return a nadir whose only measurement is `baseline`."""
        return cls(rules, [baseline], [], baseline)

    @property
    def lowest(self) -> SizeMeasurement:
        return min(self._counted, key=lambda measurement: measurement.size)

    @property
    def withheld(self) -> SizeMeasurement | None:
        """The smallest sudden drop below `lowest` that is neither accepted nor confirmed, if any."""
        drops = (drop for drop in self._sudden_drops if drop.size < self.lowest.size)
        return min(drops, key=lambda drop: drop.size, default=None)

    def check_missed_lesion(self, label: Label, signs: str) -> Suggestion | None:
        """Request a review of `signs` if an unreviewed result lost a lesion with `label`, which reappears as new."""
        for visit in (*self._skipped, *([self.withheld.visit] if self.withheld else ())):
            if any(lesion.status is LesionStatus.GONE for lesion in visit.get_lesions(label)):
                reason = f"{signs}, unless an unreviewed result has only missed it."
                return request_review(FindingCode.POSSIBLY_MISSED_LESION, reason, visit.exam_id)
        return None

    def skip_visit(self, visit: Visit) -> None:
        """Record `visit`, which cannot be the nadir."""
        self._skipped.append(visit)

    def add_merged_sizes(self, sizes: SizesByExam) -> None:
        """Add `sizes` to the recorded measurements, by exam."""
        self._counted = [measurement + sizes for measurement in self._counted]
        self._sudden_drops = [drop + sizes for drop in self._sudden_drops]
        self._last += sizes

    def add_measurement(self, measurement: SizeMeasurement) -> None:
        """Record `measurement`, which confirms every withheld drop that it does not exceed."""
        self._counted += [drop for drop in self._sudden_drops if measurement.size <= drop.size]
        self._sudden_drops = [drop for drop in self._sudden_drops if measurement.size > drop.size]
        is_sudden = has_fallen(measurement.size, self._last.size, self.rules.sudden_drop_percent)
        (self._sudden_drops if is_sudden and not measurement.visit.is_accepted else self._counted).append(measurement)
        self._last = measurement


type Nadirs = dict[Label, Nadir]


def request_sudden_drop_review(change: str, low: SizeMeasurement) -> Suggestion:
    """Return a review request for `change`, the text of a rise on the withheld measurement `low`."""
    reason = f"{change}, which is progression if a reader accepts that result."
    return request_review(FindingCode.SUDDEN_DROP, reason, low.visit.exam_id)
