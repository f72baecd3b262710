"""Converts a stored summary of any format to the types of `pipelines`. This module imports no image library."""

import re
from functools import lru_cache

from db.documents import LabelVolumes, Measurements, ResultSummary
from pipelines.measurement.lesion_types import LesionMeasurement
from pipelines.quality.alternatives import Alternative, AlternativeVolumes
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.vocabulary import REPORTED_LABELS, Label

# Releases up to 0.3.0 stored only messages. Each is identified by a pattern; one that matches none is a model's caveat.
_FINDING_BY_PATTERN = {
    "was left out, because": (FindingCode.SERIES_EXCLUDED, Severity.INFO),
    "^Thick slices": (FindingCode.THICK_SLICES, Severity.INFO),
    "with a cut of (4[5-9]|[56][0-9]) cm2": (FindingCode.BRAIN_TRUNCATED, Severity.REVIEW),
    "with a cut of": (FindingCode.BRAIN_TRUNCATED, Severity.INFO),
    "match only weakly": (FindingCode.POOR_ALIGNMENT, Severity.REVIEW),
    "Tumour outside it is not measured": (FindingCode.INCOMPLETE_COVERAGE, Severity.REVIEW),
    "touches the edge of the field of view": (FindingCode.TUMOUR_TRUNCATED, Severity.REVIEW),
    "CE reaches the surface": (FindingCode.CE_AT_BRAIN_SURFACE, Severity.INFO),
    "CE is under 1 mL": (FindingCode.SMALL_CE_VOLUME, Severity.INFO),
    "do not clearly confirm": (FindingCode.CONTRAST_UNCONFIRMED, Severity.REVIEW),
    "No T1 was used": (FindingCode.CONTRAST_UNCHECKED, Severity.INFO),
    "lossy compression": (FindingCode.LOSSY_COMPRESSION, Severity.REVIEW),
    "against its name": (FindingCode.SERIES_NAME_CONFLICT, Severity.REVIEW),
    "is a child": (FindingCode.PAEDIATRIC_PATIENT, Severity.REVIEW),
}


def read_volumes(volumes: LabelVolumes) -> dict[Label, float]:
    """Return the volume in mL of each label that is measured in `volumes`, even if it is 0."""
    volumes_ml = {label: getattr(volumes, label.volume_key) for label in REPORTED_LABELS}
    return {label: volume_ml for label, volume_ml in volumes_ml.items() if volume_ml is not None}


def read_alternatives(measurements: Measurements) -> AlternativeVolumes:
    """Return the alternative volumes in `measurements`. Results up to format 0004 have none."""
    return {Alternative(name): read_volumes(volumes) for name, volumes in measurements.alternative_volumes.items()}


def read_lesion_measurements(measurements: Measurements, label: Label) -> list[LesionMeasurement]:
    """Return the lesions of `label`, CE or NE, in `measurements`."""
    lesions = measurements.lesions if label is Label.CE else measurements.ne_lesions
    return [LesionMeasurement(**vars(lesion)) for lesion in lesions]


def read_findings(summary: ResultSummary) -> tuple[QualityFinding, ...]:
    """Return the findings in `summary`."""
    if summary.findings is None:
        return tuple(map(_classify_warning, summary.warnings))
    return tuple(
        QualityFinding(FindingCode(finding.code), Severity(finding.severity), finding.message)
        for finding in summary.findings
    )


@lru_cache(maxsize=1024)
def _classify_warning(message: str) -> QualityFinding:
    matches = (classification for pattern, classification in _FINDING_BY_PATTERN.items() if re.search(pattern, message))
    return QualityFinding(*next(matches, (FindingCode.MODEL_LIMITATION, Severity.INFO)), message)
