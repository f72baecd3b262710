"""The jobs that need the models. The `run_*` functions execute in the model process, and import torch on first use."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from uuid import UUID

from db.documents import Measurements, ResultSummary
from pipelines.errors import UnusableInputError
from pipelines.identification.exams import DicomExam
from pipelines.imaging.volume import Array
from pipelines.quality.findings import QualityFinding
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import Role

if TYPE_CHECKING:
    from pipelines.chain.segmentation import Models
    from pipelines.inference.engine import Model
    from pipelines.segmentation_result import Segmentation


@dataclass(frozen=True)
class SegmentationJob:
    """The input of `run_segmentation_job`. `model` is the name of the model to run."""

    exam: DicomExam
    model: str
    output_directory: Path
    tracking_key: UUID
    input_findings: tuple[QualityFinding, ...] = ()


@dataclass(frozen=True)
class RemeasurementJob:
    """The input of `run_remeasurement_job`: a stored result, and the conditions to measure it under."""

    directory: Path
    """The directory of the stored result."""
    summary: ResultSummary
    fingerprint: str
    roles: tuple[Role, ...]
    slice_steps: dict[Role, Array]


@dataclass(frozen=True)
class RemeasurementOutput:
    """The measurements and the encoded label map of a remeasurement."""

    summary: Measurements
    labels: bytes


class ModelUnavailableError(UnusableInputError):
    """No loaded model has the fingerprint of a RemeasurementJob."""


class ModelRunner(Protocol):
    """Executes jobs with loaded models. `node.runtime.model_process` does so in a child process."""

    def segment(self, job: SegmentationJob) -> ResultSummary:
        """Run the segmentation `job`, and return the summary of the result that it wrote."""

    def remeasure(self, job: RemeasurementJob) -> RemeasurementOutput:
        """Run the remeasurement `job`. Raises ModelUnavailableError if its model is not loaded."""


def run_segmentation_job(job: SegmentationJob, models: Models) -> ResultSummary:
    """Segment `job.exam` with `models`, write the result into `job.output_directory`, and return its summary."""
    from node.outputs.aligned_images import write_aligned_images
    from node.outputs.result import write_result
    from pipelines.chain.dicom_exam import process_exam

    processed = process_exam(job.exam, models, stopwatch := Stopwatch(), job.input_findings)
    with ThreadPoolExecutor(1) as executor:
        images_future = executor.submit(write_aligned_images, processed.segmentation, job.output_directory)
        summary = write_result(processed, job.output_directory, job.tracking_key, stopwatch)
        images_future.result()
    return summary


def run_remeasurement_job(job: RemeasurementJob, models: Iterable[Model]) -> RemeasurementOutput:
    """Remeasure a stored result with the model among `models` that has `job.fingerprint`."""
    from node.outputs.aligned_images import read_segmentation
    from pipelines.chain.remeasurement import remeasure_segmentation

    if (model := next((model for model in models if model.identity.fingerprint == job.fingerprint), None)) is None:
        raise ModelUnavailableError(f"The model {job.fingerprint} is not loaded.")
    stored = read_segmentation(job.directory, job.summary)
    return create_remeasurement_output(remeasure_segmentation(stored, model, job.roles, job.slice_steps))


def create_remeasurement_output(segmentation: Segmentation) -> RemeasurementOutput:
    """Return the measurements and the encoded label map of `segmentation`."""
    from node.outputs.summary import create_measurements
    from node.records.label_encoding import encode_labels

    return RemeasurementOutput(create_measurements(segmentation), encode_labels(segmentation.labels))
