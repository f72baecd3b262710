"""Builders of small DICOM series and results."""

import copy
from datetime import datetime, timedelta
from uuid import uuid4

import numpy as np
from pydicom import uid
from scipy.spatial.transform import Rotation

from node.demo.scanner import PROTOCOL, create_mr_images, create_study_tags
from node.outputs.uids import generate_uid
from pipelines.dicom.datasets import create_dataset
from pipelines.dicom.directory import read_directory
from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume
from pipelines.provenance import ModelIdentity
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.segmentation_result import ProcessedExam, Segmentation
from pipelines.vocabulary import SEQUENCES, Label, Role

VISIT_START = datetime(2024, 3, 5, 9)
CE_VOXELS, NE_VOXELS = 2 * 3 * 4, 3 * 5 * 2


def create_oblique_grid(shape=(7, 13, 11), spacing=(3, 0.9, 0.5), degrees=(17, -24, 9)):
    directions = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ AXIAL_LPS
    return Grid.from_steps(shape, directions * spacing, np.array([-31.0, 12.5, 40.25]))


def create_noise(grid=None, seed=0):
    grid = grid or create_oblique_grid()
    return Volume(np.random.default_rng(seed).integers(1, 1000, grid.shape).astype(np.uint16), grid)


def create_series(role=Role.T1C, volume=None, **tags):
    return create_mr_images(
        volume or create_noise(), create_study_tags(VISIT_START) | {"PatientID": "P1"} | PROTOCOL[role] | tags
    )


def create_visit(start=VISIT_START, split=False, **tags):
    """Return the images of a visit by role. With `split`, each series has a study of its own."""
    study, series_by_role = {} if split else create_study_tags(start), {}
    for number, role in enumerate(PROTOCOL, 1):
        timestamp = start + timedelta(minutes=number)
        timing = {"SeriesNumber": number, "SeriesDate": timestamp.date(), "SeriesTime": timestamp.time()}
        series_by_role[role] = create_series(role, **study | timing | tags)
    return series_by_role


def flatten_series(series_by_role):
    return [image for images in series_by_role.values() for image in images]


def save_images(images, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for image in images:
        image.save_as(directory / uuid4().hex, enforce_file_format=True)
    return directory


def read_stacks_in(directory):
    return [stack for series in read_directory(directory).series for stack in series.stacks]


def to_enhanced_mr(images):
    """Return `images` as one enhanced MR object with per-frame functional groups."""
    macros = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    file = copy.deepcopy(images[0])
    file.SOPClassUID, file.SOPInstanceUID = uid.EnhancedMRImageStorage, generate_uid()
    file.PerFrameFunctionalGroupsSequence = [
        create_dataset(
            {name: [create_dataset({key: image.get(key) for key in keys})] for name, keys in macros.items()}
            | {"MREchoSequence": [create_dataset({"EffectiveEchoTime": float(image.EchoTime)})]}
        )
        for image in images
    ]
    for key in ("EchoTime", *(key for keys in macros.values() for key in keys)):
        file.pop(key, None)
    pixels = np.stack([image.pixel_array for image in images])
    file.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
    return file


def create_corner_labels(grid, labels=(Label.CE, Label.NE)):
    """Two lesions in one corner, with an empty slice between them."""
    array = np.zeros(grid.shape, np.uint8)
    array[0:2, 1:4, 6:10] = Label.CE * (Label.CE in labels)
    array[3:6, 2:7, 8:10] = Label.NE * (Label.NE in labels)
    return Volume(array, grid)


def create_processed_exam(exam, labels=(Label.CE, Label.NE), needed=SEQUENCES, input_findings=()):
    """Return `exam` as if the models had predicted `create_corner_labels`."""
    stacks = exam.get_checked_stacks(needed)
    mask = create_corner_labels(stacks[Role.T1C].grid, labels)
    models = {"tumour": ModelIdentity("drawn", "0" * 64, "made for tests")}
    aligned = dict.fromkeys(stacks, mask.with_array(create_noise(mask.grid).array.astype(np.float32)))
    segmentation = Segmentation(
        mask,
        (Label.CE, Label.NE),
        1400,
        dict.fromkeys(stacks, np.eye(4)),
        models,
        (QualityFinding(FindingCode.MODEL_LIMITATION, Severity.INFO, "Mind this."), *input_findings),
        aligned,
        mask,
        mask.with_array(np.ones(mask.grid.shape, bool)),
    )
    return ProcessedExam(exam, stacks, dict.fromkeys(SEQUENCES, "by name"), segmentation)
