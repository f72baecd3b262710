"""Measured and tracked lesions. This module imports no image library."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from pipelines.vocabulary import Label

type Point = Sequence[float]


class LesionStatus(StrEnum):
    """The change of a lesion since the previous exam."""

    FIRST_SEEN = "first seen"
    """There is no earlier exam to compare with."""
    NOT_COMPARED = "not compared"
    """An earlier exam exists, or may exist, and has no result."""
    NEW = "new"
    GROWN = "grown"
    STABLE = "stable"
    SHRUNK = "shrunk"
    GONE = "gone"
    MERGED = "merged"
    SPLIT = "split"


@dataclass(frozen=True)
class LesionMeasurement:
    """The size and position of one lesion in one exam. `Lesion` has the same fields."""

    volume_ml: float
    side: str
    long_mm: float
    short_mm: float
    is_measurable: bool
    centre_lps: Point
    long_axis_lps: Sequence[Point]
    short_axis_lps: Sequence[Point]


@dataclass(frozen=True)
class Lesion:
    """One tracked lesion in one exam."""

    number: int
    status: LesionStatus
    volume_ml: float | None
    """None if the lesion has merged into another."""
    previous_ml: float | None = None
    parents: Sequence[int] = ()
    """The numbers of its predecessors in the previous exam, including its own."""
    merged_into: int | None = None
    side: str = ""
    long_mm: float | None = None
    short_mm: float | None = None
    is_measurable: bool = False
    centre_lps: Point | None = None
    long_axis_lps: Sequence[Point] | None = None
    short_axis_lps: Sequence[Point] | None = None
    label: Label = Label.CE
    """CE and NE lesions are numbered separately."""

    @property
    def name(self) -> str:
        return self.format_name(self.number)

    def format_name(self, number: int) -> str:
        """Return the name of the lesion with `number` and this lesion's label: "L2" for CE, "N2" for NE."""
        return f"{'L' if self.label == Label.CE else 'N'}{number}"

    @property
    def diameters_text(self) -> str:
        return f"{self.long_mm:.0f} x {self.short_mm:.0f}" if self.long_mm else ""

    @property
    def status_text(self) -> str:
        other_parents = " and ".join(self.format_name(parent) for parent in self.parents if parent != self.number)
        if self.merged_into:
            return f"merged into {self.format_name(self.merged_into)}"
        preposition = "with" if self.status is LesionStatus.MERGED else "from"
        return f"{self.status} {preposition} {other_parents}" if other_parents else self.status


def create_first_seen_lesions(measurements: Iterable[LesionMeasurement], label: Label = Label.CE) -> list[Lesion]:
    """Return `measurements` as lesions with `label`, numbered from 1, for an exam that is compared with no other."""
    return [
        Lesion(number, LesionStatus.FIRST_SEEN, label=label, **vars(measurement))
        for number, measurement in enumerate(measurements, 1)
    ]
