"""A simulated scanner, which encodes volumes as single-frame MR images."""

from datetime import datetime, timedelta
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from scipy.spatial.transform import Rotation

from node.outputs.source import format_decimals
from node.outputs.uids import generate_uid
from pipelines.dicom.datasets import create_dataset
from pipelines.imaging.volume import Volume
from pipelines.phantom import HeadPhantom
from pipelines.vocabulary import Role

_MPRAGE = {"ScanningSequence": ["GR", "IR"], "RepetitionTime": 1900, "EchoTime": 3, "InversionTime": 900}
# In the order of acquisition.
PROTOCOL: dict[Role, dict[str, Any]] = {
    Role.T1: {"SeriesDescription": "T1 MPRAGE", **_MPRAGE},
    Role.T2: {"SeriesDescription": "T2 TSE", "ScanningSequence": "SE", "RepetitionTime": 5000, "EchoTime": 100},
    Role.FLAIR: {
        "SeriesDescription": "FLAIR",
        "ScanningSequence": ["SE", "IR"],
        "RepetitionTime": 9000,
        "EchoTime": 110,
        "InversionTime": 2500,
    },
    Role.T1C: {"SeriesDescription": "T1 MPRAGE post", "ContrastBolusAgent": "Gadobutrol", **_MPRAGE},
}
_SPACING_MM = {Role.T1: (1.5, 1.2, 1.2), Role.T1C: (1.2, 1, 1), Role.T2: (4, 1, 1), Role.FLAIR: (3, 1, 1)}
_TYPE_2_KEYWORDS = "PatientName PatientBirthDate PatientSex AccessionNumber StudyID ReferringPhysicianName Manufacturer"
_MR_TYPE_2_KEYWORDS = "PatientPosition PositionReferenceIndicator ScanOptions MRAcquisitionType EchoTrainLength"


def scan_visit(head: HeadPhantom, patient: dict[str, Any], start: datetime, seed: int) -> dict[Role, list[Dataset]]:
    """Return a series per role for a study of `head` at `start`, with the tags in `patient`.

    The head is rotated, and moves by a few degrees and millimetres between sequences. `seed` fixes motion and noise.
    """
    rng = np.random.default_rng(seed)
    study, base_rotation = create_study_tags(start) | patient, Rotation.from_rotvec(rng.uniform(-5, 5, 3), degrees=True)
    series = {}
    for series_number, (role, protocol) in enumerate(PROTOCOL.items(), 1):
        pose = np.eye(4)
        pose[:3, :3] = (Rotation.from_rotvec(rng.uniform(-2, 2, 3), degrees=True) * base_rotation).as_matrix()
        pose[:3, 3] = rng.uniform(-2, 2, 3)
        grid = head.grid.with_spacing(np.array(_SPACING_MM[role]))
        timestamp = start + timedelta(minutes=5 * series_number)
        tags = study | protocol | {"SeriesNumber": series_number}
        tags |= {"SeriesDate": timestamp.date(), "SeriesTime": timestamp.time()}
        series[role] = create_mr_images(head.simulate_scan(role, grid, pose, rng), tags)
    return series


def create_study_tags(start: datetime) -> dict[str, Any]:
    """Return the attributes of a new study that begins at `start`."""
    uids = {"StudyInstanceUID": generate_uid(), "FrameOfReferenceUID": generate_uid()}
    return uids | {"StudyDate": start.date(), "StudyTime": start.time(), "StudyID": "1"}


def create_mr_images(volume: Volume, tags: dict[str, Any]) -> list[Dataset]:
    """Return `volume` as a new series with one 16-bit image per slice. `tags` override the defaults."""
    grid = volume.grid
    series_tags = dict.fromkeys(f"{_TYPE_2_KEYWORDS} {_MR_TYPE_2_KEYWORDS}".split(), None) | {
        "SOPClassUID": uid.MRImageStorage,
        "SeriesInstanceUID": generate_uid(),
        "Modality": "MR",
        "BodyPartExamined": "BRAIN",
        "ImageType": ["ORIGINAL", "PRIMARY", "OTHER"],
        "SequenceVariant": "NONE",
        "PixelSpacing": format_decimals(grid.spacing_mm[1:]),
        "SliceThickness": format_decimals(grid.spacing_mm)[0],
        "ImageOrientationPatient": format_decimals(grid.cosines),
    }
    images = []
    for index, pixels in enumerate(volume.array):
        slice_tags = {"InstanceNumber": index + 1, "ImagePositionPatient": format_decimals(grid.slice_positions[index])}
        image = create_dataset(series_tags | slice_tags | {"SOPInstanceUID": generate_uid()} | tags)
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        image.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 16, generate_instance_uid=False)
        images.append(image)
    return images
