"""Builds the part of result.json that does not depend on DICOM."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime

from db.documents import LabelVolumes, MeasuredLesion, Measurements, ResultSummary, StoredFinding, StoredModel
from pipelines.provenance import INTENDED_USE, SOFTWARE, SOFTWARE_VERSION
from pipelines.quality.alternatives import to_interval_fields
from pipelines.segmentation_result import Segmentation
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import TUMOUR_LABELS, Label


def create_measurements(segmentation: Segmentation) -> Measurements:
    """Return the volumes and lesions of `segmentation`. CE and NE are always present, if only as None."""
    return Measurements(
        **_to_volume_fields(dict.fromkeys(TUMOUR_LABELS) | segmentation.volumes_ml),
        alternative_volumes={
            alternative.value: LabelVolumes(**_to_volume_fields(volumes_ml))
            for alternative, volumes_ml in segmentation.alternative_volumes_ml.items()
        },
        lesions=[MeasuredLesion(**vars(lesion)) for lesion in segmentation.lesions[Label.CE]],
        ne_lesions=[MeasuredLesion(**vars(lesion)) for lesion in segmentation.lesions[Label.NE]],
    )


def create_summary(segmentation: Segmentation, stopwatch: Stopwatch) -> ResultSummary:
    """Return the summary of `segmentation` with the timings in `stopwatch`, and without an origin."""
    return ResultSummary(
        **create_measurements(segmentation).to_json(),
        **to_interval_fields(segmentation.intervals_ml, (*TUMOUR_LABELS, *segmentation.measured_labels)),
        second_reader_models=segmentation.second_reader_models,
        brain_ml=segmentation.brain_ml,
        warnings=list(segmentation.warnings),
        findings=[StoredFinding(**finding.to_record()) for finding in segmentation.findings],
        needs_review=segmentation.needs_review,
        models={
            kind: StoredModel(**asdict(model), fingerprint=model.fingerprint)
            for kind, model in segmentation.models.items()
        },
        software=f"{SOFTWARE} {SOFTWARE_VERSION}",
        intended_use=INTENDED_USE,
        created_at=datetime.now(UTC).isoformat(timespec="seconds"),
        transforms={role.value: matrix.round(8).tolist() for role, matrix in segmentation.transforms.items()},
        timings_s=stopwatch.timings_s,
    )


def _to_volume_fields(volumes_ml: Mapping[Label, float | None]) -> dict[str, float | None]:
    return {label.volume_key: volume_ml for label, volume_ml in volumes_ml.items()}
