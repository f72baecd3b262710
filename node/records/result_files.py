"""Loads the images, labels and alignments of stored results. It imports the image libraries."""

import numpy as np
import pydicom
from pydicom import Dataset

from db.tables import Result
from node.outputs.aligned_images import read_segmentation
from node.outputs.files import DICOM_FILES
from node.records.history.patient_history import History
from node.settings.output_kinds import OutputKind
from node.site import Site
from pipelines.imaging.volume import Array
from pipelines.segmentation_result import Segmentation


def load_segmentation(site: Site, result: Result) -> Segmentation:
    """Load the aligned images and the labels of `result`."""
    return read_segmentation(site.storage.results / result.directory, result.summary)


def read_seg_header(site: Site, result: Result) -> Dataset:
    """Read the DICOM SEG of `result` without its pixel data."""
    path = site.storage.results / result.directory / DICOM_FILES[OutputKind.SEG]
    return pydicom.dcmread(path, stop_before_pixels=True)


def get_exam_transform(history: History, source_exam_id: int, target_exam_id: int) -> Array | None:
    """Return the matrix from the points of `source_exam_id` to those of `target_exam_id`, or None if not aligned."""
    source, target = history.get_comparison(source_exam_id), history.get_comparison(target_exam_id)
    if not (source and target and source.frame == target.frame):
        return None
    return np.asarray(np.array(target.content.from_frame) @ np.linalg.inv(source.content.from_frame))
