"""The inputs of the response rules: a patient's visits, lesions and clinical events."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from enum import StrEnum

from pipelines.measurement.lesion_types import Lesion
from pipelines.quality.alternatives import AlternativeRatios, Interval
from pipelines.quality.findings import FindingCode, QualityFinding
from pipelines.quality.policy import UNVERIFIED, Verification
from pipelines.vocabulary import TUMOUR_LABELS, Label, Role

# Slice spacings that differ by no more than this count as one protocol.
SPACING_TOLERANCE_MM = 0.5


@dataclass(frozen=True)
class SliceProtocol:
    """The slice spacing of the sequence with `role`."""

    role: Role
    spacing_mm: float
    source: int
    """The ID of the result whose series has this spacing. A simulation takes the orientation from that series."""


@dataclass(frozen=True)
class Conditions:
    """The model, sequences and slices of a measurement. Volumes are comparable only for equal model and sequences."""

    model: str
    sequences: frozenset[Role]
    slices: tuple[SliceProtocol, ...] = ()
    """The coarser slices that are simulated."""

    @property
    def key(self) -> str:
        slices = (f"{protocol.role}:{protocol.spacing_mm}@{protocol.source}" for protocol in self.slices)
        return " ".join([self.model, "+".join(sorted(self.sequences)), *slices])


@dataclass(frozen=True)
class Visit:
    """The measurements of one exam, and its review state."""

    exam_id: int
    date: date
    volumes_ml: dict[Label, float]
    """Empty if the exam has no usable result. A failure is never represented as 0."""
    lesions: Sequence[Lesion] | None = None
    """The CE lesions. None until they have been tracked from the previous exam."""
    ne_products_mm2: Sequence[float] = ()
    """The diameter products of the measurable NE lesions, largest first."""
    model: str = ""
    frame: int = 0
    """The ID of the coordinate frame, which is equal for visits whose images could be aligned."""
    is_accepted: bool = False
    is_corrected: bool = False
    ne_lesions: Sequence[Lesion] | None = None
    """Tracked like `lesions`. None if the stored comparison predates NE tracking and is not yet recomputed."""
    slice_spacing_mm: Mapping[Label, float] = field(default_factory=dict)
    """The largest voxel spacing of the sequence that defines each label."""
    brain_model: str = ""
    is_from_other_model: bool = False
    """A reader corrected another model's result, and the correction is compared with the results of `model`."""
    uncorrected_volumes_ml: Mapping[Label, float] = field(default_factory=dict)
    """If `is_corrected`, the volumes of the automatic result. They bound the effect of the correction."""
    findings: Sequence[QualityFinding] = ()
    """The findings of the exam itself, without those of its comparison."""
    verification: Verification = UNVERIFIED
    sequences: frozenset[Role] = frozenset()
    slices: Sequence[SliceProtocol] = ()
    """The acquired slice spacing of each of `sequences`."""
    remeasured: Mapping[Conditions, Visit | None] = field(default_factory=dict)
    """This visit under the conditions that `plan_comparisons` requires: None if that failed, absent while pending."""
    is_remeasured: bool = False
    """The volumes and lesions are from a remeasurement, not from the exam's original result."""
    intervals_ml: Mapping[Label, Interval] = field(default_factory=dict)
    alternative_ratios: AlternativeRatios = field(default_factory=dict)
    """Empty for a corrected result. A remeasurement has the second reader's only if the exam's own model made it."""

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.model, self.sequences)

    def is_accepted_as_new(self, lesion: Lesion) -> bool:
        """Return whether a reader has accepted this visit while `lesion` was reported as new.

        A prior that arrives or changes after the acceptance can make a lesion new, which requires another acceptance.
        """
        return self.is_accepted and get_new_lesion_key(lesion) in self.verification.accepted_keys

    def assume_accepted(self) -> Visit:
        """Return a copy that is marked as accepted, including all its new lesions."""
        keys = {get_new_lesion_key(lesion) for label in TUMOUR_LABELS for lesion in self.get_lesions(label)}
        keys.update(self.verification.accepted_keys)
        return replace(self, is_accepted=True, verification=Verification(True, keys))

    def get_lesions(self, label: Label) -> Sequence[Lesion]:
        """Return the lesions with `label`, which are empty until they have been tracked."""
        return (self.lesions if label is Label.CE else self.ne_lesions) or ()


@dataclass(frozen=True)
class MissingExam:
    """An exam that exists, or may exist, and has no volumes: it is held, rejected, unfinished or not retrieved."""

    subject: str
    """The `subject` of the findings about it."""
    description: str
    """A clause that names the exam and gives the cause, such as "Exam 12 of 2025-04-23 is held"."""
    date: datetime.date | None
    """None if unknown."""
    before: datetime.date | None = None
    """An optional exclusive upper bound for an unknown `date`."""
    is_withdrawn: bool = False
    """The exam was removed from the record, so the next exam may replace it as the baseline without review."""


class EventKind(StrEnum):
    SURGERY = "surgery"
    RADIOTHERAPY_END = "radiotherapy-end"
    NO_RADIOTHERAPY = "no-radiotherapy"
    DRUG = "drug"
    DRUG_END = "drug-end"
    STEROIDS = "steroids"
    BASELINE = "baseline"
    DIAGNOSIS = "diagnosis"
    DISEASE = "disease"
    OUTSIDE_FIELD = "outside-field"


class Diagnosis(StrEnum):
    GLIOBLASTOMA = "glioblastoma"
    LOWER_GRADE = "lower-grade"


class Disease(StrEnum):
    """The labels that RANO evaluates: CE, NE or both."""

    ENHANCING = "enhancing"
    NON_ENHANCING = "non-enhancing"
    MIXED = "mixed"

    @property
    def labels(self) -> tuple[Label, ...]:
        return {Disease.ENHANCING: (Label.CE,), Disease.NON_ENHANCING: (Label.NE,)}.get(self, TUMOUR_LABELS)


@dataclass(frozen=True)
class Event:
    """A clinical event. The meaning of `value` depends on `kind`."""

    date: date
    kind: EventKind
    value: str = ""

    @property
    def caption(self) -> str:
        captions = {
            EventKind.RADIOTHERAPY_END: "End of radiotherapy",
            EventKind.DRUG: self.value,
            EventKind.DRUG_END: f"End of {self.value}",
            EventKind.STEROIDS: f"Steroids {self.value} mg",
        }
        return captions.get(self.kind) or f"{self.kind.capitalize().replace('-', ' ')} {self.value}".strip()


def get_latest_event(events: Sequence[Event], kind: EventKind, until: date = date.max) -> Event | None:
    """Return the last of `events` with `kind` on or before `until`. For equal dates, the later entry wins."""
    matches = (event for event in reversed(events) if event.kind is kind and event.date <= until)
    return max(matches, key=lambda event: event.date, default=None)


def get_event_value(events: Sequence[Event], kind: EventKind, on_date: date) -> str:
    """Return the value of the event with `kind` that applies on `on_date`, or "" if `events` has none.

    The earliest event also applies to the dates before it.
    """
    first = min((event for event in events if event.kind is kind), key=lambda event: event.date, default=None)
    event = get_latest_event(events, kind, on_date) or (first and get_latest_event(events, kind, first.date))
    return event.value if event else ""


def get_new_lesion_key(lesion: Lesion) -> str:
    """Return the key of the finding that reports `lesion` as new."""
    return f"{FindingCode.NEW_LESION}:{lesion.name}"
