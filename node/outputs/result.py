"""Writes a result directory."""

import json
from pathlib import Path
from uuid import UUID, uuid4

from db.documents import ResultOrigin, ResultSummary, SourceSeries
from node.outputs.files import DICOM_FILES, LABELS_FILE, OVERVIEW_FILE, SUMMARY_FILE
from node.outputs.seg import build_seg, verify_seg
from node.outputs.segments import create_segments
from node.outputs.source import SourceImages
from node.outputs.sr import ReportContext, build_sr
from node.outputs.summary import create_summary
from node.settings.output_kinds import OutputKind
from pipelines.dicom.datasets import create_reference
from pipelines.dicom.series import Stack
from pipelines.imaging.nifti import write_nifti
from pipelines.measurement.lesion_types import create_first_seen_lesions
from pipelines.plotting.overview import draw_overview
from pipelines.segmentation_result import ProcessedExam, Segmentation
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import Label, get_reference_role


def write_result(processed: ProcessedExam, directory: Path, tracking_key: UUID, stopwatch: Stopwatch) -> ResultSummary:
    """Write the result of `processed` to `directory`, and return the content of `result.json`."""
    stacks = processed.stacks
    reference = stacks[get_reference_role(stacks)]
    origin = ResultOrigin(
        date=processed.exam.date,
        study_instance_uid=reference.series.header.study_instance_uid,
        series={role.value: _describe_series(stack, processed.reasons[role]) for role, stack in stacks.items()},
    )
    return write_result_files(processed.segmentation, reference, origin, directory, tracking_key, stopwatch)


def write_result_files(
    segmentation: Segmentation,
    stack: Stack,
    origin: ResultOrigin,
    directory: Path,
    tracking_key: UUID,
    stopwatch: Stopwatch,
) -> ResultSummary:
    """Write the files of `segmentation` to `directory` and return the summary. The SEG references `stack`.

    `result.json` is written last, so a directory that contains it is complete.
    """
    with stopwatch.time_stage("measure lesions"):
        lesions = create_first_seen_lesions(segmentation.lesions[Label.CE])
    with stopwatch.time_stage("write"):
        segments = create_segments(segmentation, tracking_key)
        seg = build_seg(SourceImages(stack), segmentation, segments)
        if predecessor := origin.corrects:
            seg.SourceInstanceSequence = [create_reference(seg.SOPClassUID, predecessor)]
        # These lesions are not matched to an earlier exam, so their tracking UIDs derive from a random key.
        context = ReportContext(origin.date, lesions, uuid4(), segmentation.needs_review)
        objects = {OutputKind.SEG: seg, OutputKind.SR: build_sr(seg, segmentation, context)}
        for kind, dataset in objects.items():
            dataset.save_as(directory / DICOM_FILES[kind])
        verify_seg(directory / DICOM_FILES[OutputKind.SEG], segmentation, segments)
        write_nifti(segmentation.labels, directory / LABELS_FILE, segmentation.models["tumour"].note)
        draw_overview(segmentation, str(origin.date or "Undated")).save(directory / OVERVIEW_FILE, compress_level=2)
    uids = {kind.value: str(dataset.SOPInstanceUID) for kind, dataset in objects.items()}
    summary = ResultSummary(**create_summary(segmentation, stopwatch).to_json(), **origin.to_json(), objects=uids)
    (directory / SUMMARY_FILE).write_text(json.dumps(summary.to_json(), indent=2) + "\n")
    return summary


def _describe_series(stack: Stack, reason: str) -> SourceSeries:
    header, grid = stack.series.header, stack.get_regular_grid()
    return SourceSeries(
        study_instance_uid=header.study_instance_uid,
        series_instance_uid=header.series_instance_uid,
        description=header.description,
        reason=reason,
        slices_rows_columns=list(grid.shape),
        spacing_mm=grid.spacing_mm.round(4).tolist(),
    )
