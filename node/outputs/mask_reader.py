"""Reads an external mask and validates it against the result that it corrects. It is never resampled to fit."""

from collections.abc import Collection
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.misc import is_dicom
from scipy import ndimage

from node.outputs.codes import SEGMENT_TYPES
from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import read_nifti
from pipelines.imaging.resampling import coarsen_volume, regrid_labels
from pipelines.imaging.volume import Grid, Volume
from pipelines.limits import MAX_VOXELS
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import Label

_GRID_REMEDY = "Edit it on this exam's T1Gd, or on the aligned images from this page, and export it without resampling."
_BRAIN_MARGIN_MM, _MAX_OUTSIDE_FRACTION = 10, 0.2


def read_mask(path: Path, seg: Dataset, result: Segmentation, patient_ids: Collection[str]) -> Volume:
    """Return the SEG or NIfTI mask at `path` on the label grid of `result`, whose own SEG has the header `seg`.

    A SEG must name one of `patient_ids`. Raises UnusableInputError if the mask does not belong to the result.
    """
    labels = _read_seg_mask(path, seg, result, patient_ids) if is_dicom(path) else _read_nifti_mask(path, result)
    brain = coarsen_volume(result.brain.with_array(result.brain.array.astype(np.float32)), 3)
    distance_mm = ndimage.distance_transform_edt(brain.array == 0, brain.grid.spacing_mm)
    added = brain.grid.to_index(labels.grid.to_patient(np.argwhere((labels.array > 0) & (result.labels.array == 0))))
    is_outside = ndimage.map_coordinates(distance_mm, added.T, order=0, mode="nearest") > _BRAIN_MARGIN_MM
    if np.count_nonzero(is_outside) > _MAX_OUTSIDE_FRACTION * np.count_nonzero(labels.array):
        raise UnusableInputError("Much of the mask lies outside this exam's brain. Check that it is of this exam.")
    return labels


def _read_nifti_mask(path: Path, result: Segmentation) -> Volume:
    mask = read_nifti(path)
    if unknown := set(np.unique(mask.array).tolist()) - {0, *result.measured_labels}:
        legend = ", ".join(f"{label.value} for {label.name}" for label in sorted(result.measured_labels))
        raise UnusableInputError(f"The mask holds the value {max(unknown):g}, but the labels are {legend}.")
    if embedded := _embed_in_grid(mask, result.labels.grid):
        return embedded
    if embedded := _embed_in_grid(mask, result.aligned_labels.grid):
        return regrid_labels(embedded, result.labels.grid)
    raise UnusableInputError(f"The mask does not lie on this exam's voxels. {_GRID_REMEDY}")


def _embed_in_grid(mask: Volume, grid: Grid) -> Volume | None:
    """Return `mask` on `grid`, or None if their voxels do not coincide. It may be cropped and have any axis order."""
    reoriented = mask.reorient(grid.directions)
    corners = np.array(list(np.ndindex(2, 2, 2))) * np.maximum(np.array(reoriented.grid.shape) - 1, 1)
    grid_corners = grid.to_index(reoriented.grid.to_patient(corners))
    offset, voxels = grid_corners[0].round().astype(int), np.argwhere(reoriented.array)
    indices = voxels + offset
    if np.abs(grid_corners - corners - offset).max() > 0.1 or (indices < 0).any() or (indices >= grid.shape).any():
        return None
    array = np.zeros(grid.shape, np.uint8)
    array[*indices.T] = reoriented.array[*voxels.T]
    return Volume(array, grid)


def _read_seg_mask(path: Path, result_seg: Dataset, result: Segmentation, patient_ids: Collection[str]) -> Volume:
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True)
        _check_header(header, result_seg, patient_ids)
        labels = {
            segment.SegmentNumber: _identify_label(segment, result.measured_labels)
            for segment in header.SegmentSequence
            if segment.SegmentNumber
        }
        _check_no_segment_missing(labels.values(), result)
        seg, grid = hd.seg.segread(path), result.labels.grid
        if (geometry := seg.get_volume_geometry()) is None or np.prod(geometry.shape) * len(labels) > MAX_VOXELS:
            raise UnusableInputError(f"The frames of the SEG form no volume. {_GRID_REMEDY}")
        stored = seg.get_volume(segment_numbers=list(labels))
    except UnusableInputError:
        raise
    except Exception as error:  # pydicom and highdicom raise many exception types for unreadable input
        raise UnusableInputError("The SEG is damaged or incomplete. Export it again.") from error
    array = np.zeros(stored.array.shape[:3], np.uint8)
    # CE overwrites the other labels.
    for index, label in sorted(enumerate(labels.values()), key=lambda item: item[1] is Label.CE):
        array[stored.array[..., index] > 0.5] = label
    if embedded := _embed_in_grid(Volume(array, Grid(array.shape, stored.affine)), grid):
        return embedded
    raise UnusableInputError(f"The SEG does not lie on this exam's voxels. {_GRID_REMEDY}")


def _check_no_segment_missing(labels: Collection[Label], result: Segmentation) -> None:
    """Reject `labels` that lack a non-empty label of `result`: it may have been erased, or merely not exported."""
    for label, volume_ml in result.volumes_ml.items():
        if volume_ml and label not in labels:
            raise UnusableInputError(
                f"The SEG has no segment {label.name}, of which the result has {volume_ml:.2f} mL. "
                "Export all segments. To remove one wholly, do that on the exam's page or upload the mask as NIfTI."
            )


def _check_header(header: Dataset, result_seg: Dataset, patient_ids: Collection[str]) -> None:
    if header.get("Modality") != "SEG":
        raise UnusableInputError("The file is DICOM, but not a segmentation.")
    issuers = {str(dataset.get("IssuerOfPatientID") or "").strip() for dataset in (header, result_seg)} - {""}
    if str(header.get("PatientID") or "").strip() not in patient_ids or len(issuers) > 1:
        raise UnusableInputError("The SEG names another patient.")
    source_uids = {series.SeriesInstanceUID for series in header.get("ReferencedSeriesSequence", [])}
    has_same_source = result_seg.ReferencedSeriesSequence[0].SeriesInstanceUID in source_uids
    if header.StudyInstanceUID != result_seg.StudyInstanceUID or not (
        has_same_source or (not source_uids and header.get("FrameOfReferenceUID") == result_seg.FrameOfReferenceUID)
    ):
        raise UnusableInputError(f"The SEG was drawn on another study or series. {_GRID_REMEDY}")
    if header.Rows * header.Columns * int(header.NumberOfFrames) > MAX_VOXELS:
        raise UnusableInputError(f"The SEG has more voxels than the limit of {MAX_VOXELS:,}.")


def _identify_label(segment: Dataset, labels: Collection[Label]) -> Label:
    """Return the one of `labels` that matches the code or name of `segment`. Its number is never used."""
    name, code = str(segment.get("SegmentLabel", "")), segment.SegmentedPropertyTypeCodeSequence[0].get("CodeValue")
    matches = {label for label in labels if name.strip().upper() == label.name or code == SEGMENT_TYPES[label][0].value}
    if len(matches) != 1:
        problem = "has a code that contradicts its name" if matches else "matches no supported label"
        valid_names = " or ".join(label.name for label in labels)
        raise UnusableInputError(f'The segment "{name}" {problem}. Name it {valid_names}.')
    return matches.pop()
