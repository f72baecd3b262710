"""The source images of the DICOM outputs: the T1Gd, or the sequence that substitutes for it.

highdicom rejects much that scanners write: absent type 2 attributes, malformed dates, cosines that differ in the last
digit, several volumes in one file. It is therefore given a valid placeholder per slice, and the real identifiers are
copied in afterwards.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import highdicom as hd
import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.uid import UID, ExplicitVRLittleEndian, MRImageStorage
from pydicom.valuerep import format_number_as_ds

from node.outputs.uids import derive_uid, generate_uid
from pipelines.dicom.datasets import create_dataset
from pipelines.dicom.series import Stack
from pipelines.imaging.volume import Array
from pipelines.provenance import SOFTWARE, SOFTWARE_VERSION

_TYPE_2_KEYWORDS = "PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime"


def format_description(title: str, edition: str) -> str:
    """Return a SeriesDescription that ends with `edition`, with `title` truncated to fit 64 characters."""
    suffix = f" {edition} (research)" if edition else " (research)"
    return title[: 64 - len(suffix)] + suffix


def format_patient(header: Dataset) -> str:
    """Return the patient's name and ID in `header`, for display on an image."""
    name = str(header.get("PatientName") or "").split("=")[0].replace("^", " ")
    return f"{name}   ID {header.get('PatientID') or ''}".strip()


def create_object_kwargs(series_number: int, title: str, edition: str) -> dict[str, Any]:
    """Return the arguments for a highdicom constructor, for a new series with `series_number`.

    The model name identifies the node's own objects when they are sent back to it.
    """
    return {
        "series_instance_uid": generate_uid(),
        "series_number": series_number,
        "series_description": format_description(title, edition),
        "sop_instance_uid": generate_uid(),
        "instance_number": 1,
        "manufacturer": SOFTWARE,
        "manufacturer_model_name": SOFTWARE,
        "software_versions": SOFTWARE_VERSION,
        "device_serial_number": "1",
    }


@dataclass(frozen=True)
class SourceImages:
    """The header of `stack`, and the placeholder slices that highdicom builds a SEG from."""

    stack: Stack

    @cached_property
    def header(self) -> Dataset:
        return pydicom.dcmread(self.stack.instances[0].path, stop_before_pixels=True)

    @cached_property
    def slices(self) -> list[Dataset]:
        """A placeholder for each slice of the grid, whose SOPInstanceUID is its index."""
        grid, frames, series = self.stack.get_regular_grid(), self.stack.frames, self.stack.series.header
        positions = _prefer_stored(grid.slice_positions, [frame.position for frame in frames], grid.spacing_mm[0] / 500)
        cosines = _prefer_stored(grid.cosines, frames[0].orientation, 2e-6)
        common = dict.fromkeys(_TYPE_2_KEYWORDS.split(), "") | {
            "StudyInstanceUID": series.study_instance_uid,
            "SeriesInstanceUID": series.series_instance_uid,
            "SOPClassUID": MRImageStorage,
            "Modality": "MR",
            "FrameOfReferenceUID": self.header.get("FrameOfReferenceUID") or derive_uid(series.series_instance_uid),
            "Rows": grid.shape[1],
            "Columns": grid.shape[2],
            "PixelSpacing": format_decimals(grid.spacing_mm[1:]),
            # Some readers multiply by the thickness, so it has to include the gap between slices.
            "SliceThickness": format_decimals(grid.spacing_mm)[0],
            "SpacingBetweenSlices": format_decimals(grid.spacing_mm)[0],
            "ImageOrientationPatient": format_decimals(cosines),
            "LossyImageCompression": "01" if any(instance.is_lossy for instance in self.stack.instances) else "00",
        }
        return [
            create_dataset(common | {"SOPInstanceUID": str(index), "ImagePositionPatient": format_decimals(position)})
            for index, position in enumerate(positions)
        ]


def copy_patient_and_study(output: hd.SOPClass, source: Dataset) -> None:
    """Copy the patient, study and character set of `source` to `output`. Some old PACS compare the raw bytes."""
    if source.get("SpecificCharacterSet"):
        output.SpecificCharacterSet = source.SpecificCharacterSet
    output.copy_patient_and_study_information(source)
    output.SeriesDate, output.SeriesTime = output.InstanceCreationDate, output.InstanceCreationTime


def create_object(seg: Dataset, sop_class: str, modality: str, series_number: int, title: str, edition: str) -> Dataset:
    """Return an object of `sop_class` with only the patient and study of `seg`, a new series and the equipment."""
    kwargs = create_object_kwargs(series_number, title, edition)
    kwargs["transfer_syntax_uid"] = ExplicitVRLittleEndian
    output = hd.SOPClass(seg.StudyInstanceUID, sop_class_uid=sop_class, modality=modality, **kwargs)
    copy_patient_and_study(output, seg)
    return output


def renew_uids(dataset: Dataset) -> None:
    """Make `dataset` a new object in a new series."""
    dataset.SeriesInstanceUID = generate_uid()
    dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = UID(generate_uid())


def create_source_evidence(seg: Dataset) -> list[Dataset]:
    """Return a minimal dataset for each source image of `seg`, sufficient to reference it."""
    (series,) = seg.ReferencedSeriesSequence
    return [
        create_evidence(seg, series.SeriesInstanceUID, image.ReferencedSOPClassUID, image.ReferencedSOPInstanceUID)
        for image in series.ReferencedInstanceSequence
    ]


def create_evidence(study: Dataset, series_uid: str, sop_class_uid: str, sop_instance_uid: str) -> Dataset:
    """Return the minimal dataset that highdicom needs to reference an object in the same study as `study`."""
    uids = {"StudyInstanceUID": study.StudyInstanceUID, "SeriesInstanceUID": series_uid}
    uids |= {"SOPClassUID": sop_class_uid, "SOPInstanceUID": sop_instance_uid}
    return create_dataset(dict.fromkeys(_TYPE_2_KEYWORDS.split(), "") | uids)


def _prefer_stored(regular: Array, stored: object, tolerance: float) -> Array:
    """Return `stored` if it is within `tolerance` of `regular`. Coarser rounding would read as an irregular volume."""
    values = np.array(stored)
    return values if np.abs(values - regular).max() <= tolerance else regular


def format_decimals(values: Array) -> list[str]:
    """Return `values` as DICOM decimal strings."""
    return [format_number_as_ds(round(float(value), 10)) for value in values]
