"""The typed content of the JSON columns.

Field names, or their aliases, are the stored keys. Those of `ResultSummary` are also the public keys of result.json.
A field has a default if some release did not write it.
"""

import datetime as dt
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

type Point = list[float]
type Matrix = list[list[float]]


class Document(BaseModel):
    """An immutable JSON document that preserves unknown keys."""

    model_config = ConfigDict(frozen=True, extra="allow", validate_by_name=True, serialize_by_alias=True)

    def to_json(self, fields: set[str] | None = None) -> dict[str, Any]:
        """Return the JSON value, limited to `fields` if given. A key that was absent stays absent."""
        return self.model_dump(mode="json", include=fields, exclude_unset=True)


class LabelVolumes(Document):
    """The volume of each label. None means that the model does not measure the label, which differs from 0."""

    ce_ml: float | None = None
    ne_ml: float | None = None
    core_ml: float | None = None
    cavity_ml: float | None = None


class MeasuredLesion(Document):
    """The volume and diameters of one lesion in one label map."""

    volume_ml: float
    side: str
    long_mm: float
    short_mm: float
    is_measurable: bool
    centre_lps: Point
    long_axis_lps: list[Point]
    short_axis_lps: list[Point]


class Measurements(LabelVolumes):
    """The volumes and lesions of one label map."""

    alternative_volumes: dict[str, LabelVolumes] = {}
    lesions: list[MeasuredLesion] = []
    ne_lesions: list[MeasuredLesion] = []


class SourceSeries(Document):
    """A series that a result was computed from."""

    study_instance_uid: str
    series_instance_uid: str
    description: str
    reason: str
    slices_rows_columns: list[int]
    spacing_mm: list[float]


class ResultOrigin(Document):
    """The exam that a result belongs to. A result of the `segment` command has none."""

    date: dt.date | None = None
    study_instance_uid: str = ""
    series: dict[str, SourceSeries] = {}
    """The source series, by role."""
    corrects: str | None = None
    """For a correction or its undoing, the SOP instance UID of the previous result's SEG."""
    correction: str | None = None
    author: str = ""


class StoredModel(Document):
    """The identity of a model that contributed to a result."""

    name: str
    weights_sha256: str = ""
    caveat: str = ""
    mirroring: bool = False
    folds: tuple[str, ...] = ()
    device: str = ""
    settings_sha256: str = ""
    fingerprint: str


class StoredFinding(Document):
    """A quality finding of one result."""

    code: str
    severity: str
    message: str
    lesion: str | None = None


class ResultSummary(ResultOrigin, Measurements):
    """The content of result.json."""

    ce_low_ml: float | None = None
    ce_high_ml: float | None = None
    ne_low_ml: float | None = None
    ne_high_ml: float | None = None
    core_low_ml: float | None = None
    core_high_ml: float | None = None
    cavity_low_ml: float | None = None
    cavity_high_ml: float | None = None
    second_reader_models: tuple[str, ...] = ()
    brain_ml: float
    warnings: list[str]
    findings: list[StoredFinding] | None = None
    """None up to format 0003, which has only `warnings`."""
    needs_review: bool = False
    models: dict[str, StoredModel]
    """Under "tumour" and, unless the input was skull-stripped, "brain"."""
    software: str = ""
    intended_use: str = ""
    created_at: str = ""
    transforms: dict[str, Matrix] = {}
    timings_s: dict[str, float] = {}
    objects: dict[str, str] = {}
    """The SOP instance UIDs of "seg" and "sr"."""


class TrackedLesion(Document):
    """A lesion with its number and its change since the previous exam."""

    number: int
    status: str = Field(alias="fate")
    volume_ml: float | None
    previous_ml: float | None = None
    parents: list[int] = []
    merged_into: int | None = Field(default=None, alias="into")
    side: str = ""
    long_mm: float | None = None
    short_mm: float | None = None
    is_measurable: bool = False
    centre_lps: Point | None = None
    long_axis_lps: list[Point] | None = None
    short_axis_lps: list[Point] | None = None


class TrackedLesions(Document):
    """The tracked CE and NE lesions of one exam. None means that the label was not tracked."""

    lesions: list[TrackedLesion] | None = None
    ne_lesions: list[TrackedLesion] | None = None


class TrackedGroup(TrackedLesions):
    """The lesions of one exam as tracked under one set of shared conditions."""

    basis: str
    """A hash of the group's measurements up to this one. The lesions are valid only while it is unchanged."""


class ComparisonContent(TrackedLesions):
    """The content of a `Comparison` row."""

    from_frame: Matrix
    """The transform from the patient coordinates of the frame's first result to those of this result."""
    groups: dict[str, TrackedGroup] = {}
    """The lesions as tracked under each set of shared conditions, by its key."""


class AlignmentContent(Document):
    """The content of an `Alignment` row."""

    matrix: Matrix | None
    """None if the registration failed."""


class SimulatedSlices(Document):
    """The slice spacing that a remeasurement simulates for one sequence."""

    role: str
    spacing_mm: float
    source: int
    """The ID of the result whose series has this spacing."""


class RemeasurementConditions(Document):
    """The model fingerprint, sequences and slice spacings of a remeasurement."""

    model: str
    sequences: list[str]
    slices: list[SimulatedSlices]
