"""The result of segmenting an exam. This module imports no network code, so stored results load without torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pipelines.dicom.series import Stack
from pipelines.identification.exams import DicomExam
from pipelines.imaging.volume import Array, Volume
from pipelines.measurement.lesion_types import LesionMeasurement
from pipelines.measurement.lesions import measure_lesions
from pipelines.measurement.midline import Midline
from pipelines.provenance import ModelIdentity
from pipelines.quality.alternatives import AlternativeVolumes, Interval, get_intervals
from pipelines.quality.findings import QualityFinding
from pipelines.quality.policy import Verification, needs_review
from pipelines.vocabulary import TUMOUR_LABELS, Label, Role


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The label map of an exam, with its aligned images, models and quality findings."""

    labels: Volume
    """On the native grid of the T1Gd, or of the reference that replaces it. `volumes_ml` is counted on this grid."""
    measured_labels: tuple[Label, ...]
    """The labels that the model predicts. The volume of any other label is unknown, not 0."""
    brain_ml: float
    transforms: dict[Role, Array]
    """The matrices from the reference's coordinates to each sequence's coordinates."""
    models: dict[str, ModelIdentity]
    findings: tuple[QualityFinding, ...]
    aligned_images: Mapping[Role, Volume]
    """The image of each sequence, with the skull, on a common axial 1 mm grid."""
    aligned_labels: Volume
    brain: Volume
    """The brain mask, on the grid of `aligned_images`."""
    t1_pair_was_swapped: bool = False
    is_corrected: bool = False
    """Whether a reader has changed the model's labels."""
    alternative_volumes_ml: AlternativeVolumes = field(default_factory=dict)
    """The alternatives to the automatic result, even if `is_corrected`."""
    second_reader_models: tuple[str, ...] = ()
    """The fingerprints of the models that produced `Alternative.SECOND_READER`."""

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(finding.message for finding in self.findings)

    @property
    def needs_review(self) -> bool:
        """Whether the findings of this exam alone require review, ignoring any reader's acceptance."""
        return needs_review(self.findings, Verification(is_outline_verified=self.is_corrected))

    @property
    def caveats(self) -> list[str]:
        return [f"The model {model.name} is {model.caveat}." for model in self.models.values() if model.caveat]

    @cached_property
    def volumes_ml(self) -> dict[Label, float]:
        return compute_label_volumes(self.labels, self.measured_labels)

    @property
    def intervals_ml(self) -> dict[Label, Interval]:
        """The volume interval of each label. Empty if `is_corrected`, or if no alternatives were stored."""
        return {} if self.is_corrected else get_intervals(self.volumes_ml, self.alternative_volumes_ml)

    @cached_property
    def lesions(self) -> dict[Label, list[LesionMeasurement]]:
        midline = Midline.from_brain_mask(self.brain)
        return {label: measure_lesions(self.labels, label, midline) for label in TUMOUR_LABELS}


def compute_label_volumes(labels: Volume, measured_labels: tuple[Label, ...]) -> dict[Label, float]:
    """Return the volume in mL of each of `measured_labels` in the label map `labels`."""
    counts = {label: int(np.count_nonzero(labels.array == label)) for label in measured_labels}
    return {label: round(count * labels.grid.voxel_ml, 3) for label, count in counts.items()}


@dataclass(frozen=True, eq=False)
class ProcessedExam:
    """An exam with its segmentation, the input stack of each role, and the reason for selecting each stack."""

    exam: DicomExam
    stacks: dict[Role, Stack]
    reasons: dict[Role, str]
    segmentation: Segmentation
