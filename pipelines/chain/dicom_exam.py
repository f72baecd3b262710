"""Processing of one exam, from its DICOM series to its result."""

from collections.abc import Iterable
from dataclasses import replace

from pipelines.chain.segmentation import Models, segment_images
from pipelines.dicom.pixels import read_volume
from pipelines.identification.exams import DicomExam
from pipelines.quality.findings import QualityFinding
from pipelines.quality.headers import check_headers
from pipelines.segmentation_result import ProcessedExam
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import Role


def process_exam(
    exam: DicomExam, models: Models, stopwatch: Stopwatch, input_findings: Iterable[QualityFinding] = ()
) -> ProcessedExam:
    """Segment `exam` with `models`. The result includes the caller's `input_findings`, such as unreadable files."""
    manifest, choices = models.tumour.manifest, exam.selection.selected
    stacks = exam.get_checked_stacks(manifest.select_channels(choices) or manifest.channels)
    reasons = {role: choice.reason for role, choice in choices.items()}
    with stopwatch.time_stage("convert"):
        images = {role: read_volume(stack).compact_dtype() for role, stack in stacks.items()}
    segmentation = segment_images(images, models, stopwatch, t1_order_is_guess=exam.selection.is_t1_order_guessed)
    if segmentation.t1_pair_was_swapped:
        stacks |= {Role.T1: stacks[Role.T1C], Role.T1C: stacks[Role.T1]}
        reasons |= {Role.T1: "T1 whose vessels do not enhance", Role.T1C: "T1 whose vessels enhance"}
    findings = (*segmentation.findings, *check_headers(exam, stacks), *input_findings)
    return ProcessedExam(exam, stacks, reasons, replace(segmentation, findings=findings))
