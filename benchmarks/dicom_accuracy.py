"""The validation cases through DICOM and the whole chain, in thin and in thick slices.

The cases are skull-stripped, so each gets a synthetic skull and scalp for the brain extractor to remove.
"""

import argparse
import json
import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np
from fill_voids import fill
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.accuracy import print_summary
from node.demo.scanner import PROTOCOL, create_mr_images, create_study_tags
from node.models.loading import load_models
from node.settings import ModelSettings
from pipelines.chain.dicom_exam import process_exam
from pipelines.chain.segmentation import Models
from pipelines.dicom.directory import read_directory
from pipelines.identification.exams import get_single_exam
from pipelines.imaging.resampling import regrid_labels, resample_averaged
from pipelines.imaging.volume import Grid, Volume
from pipelines.quality.policy import QualityError, get_open_findings
from pipelines.research.cases import Case, Dataset
from pipelines.research.evaluation.protocols import score_prediction
from pipelines.segmentation_result import Segmentation, compute_label_volumes
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import SEQUENCES, TUMOUR_LABELS, Label, Role
from tests.support.environment import get_public_data
from tests.support.images import save_images

THICK_SLICE_MM, PADDING_VOXELS = 6.5, 22
# The outer edge of each layer in mm from the brain, and its T1, T1Gd, T2 and FLAIR relative to the brain's median.
LAYERS = {
    1.5: (0.35, 0.4, 2.0, 0.4),
    4.0: (0.15, 0.15, 0.1, 0.1),
    6.0: (1.2, 1.3, 0.7, 0.7),
    8.5: (0.15, 0.15, 0.1, 0.1),
    14.0: (1.8, 1.8, 1.4, 1.3),
}


def add_skull(case: Case) -> dict[Role, Volume]:
    """Return the images of `case` with `LAYERS` around the brain, whose median is scaled to 500."""
    grid = case.labels.grid.crop(
        tuple(slice(-PADDING_VOXELS, size + PADDING_VOXELS) for size in case.labels.grid.shape)
    )
    brain_mask = np.pad(fill(case.nonzero_mask) > 0, PADDING_VOXELS)
    layer_indices = np.searchsorted(list(LAYERS), ndimage.distance_transform_edt(~brain_mask))
    images = {}
    for role, levels in zip(SEQUENCES, np.transpose(list(LAYERS.values())), strict=True):
        brain = np.pad(case.images[role].array, PADDING_VOXELS)
        outside = ndimage.gaussian_filter(np.append(levels, 0.02)[layer_indices], 0.6)
        images[role] = Volume(500 * np.where(brain_mask, brain / np.median(brain[brain_mask]), outside), grid)
    return images


def create_thick_grid(grid: Grid, rng: np.random.Generator) -> Grid:
    """Return axial slices that are tilted by up to 8 degrees, at a random offset."""
    thick = grid.with_spacing(np.array([THICK_SLICE_MM, 0.9, 0.9]))
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_rotvec(rng.uniform(-8, 8, 3) / 3**0.5, degrees=True).as_matrix()
    pose[:3, 3] = grid.centre - pose[:3, :3] @ grid.centre + rng.uniform(-3, 3, 3)
    return Grid(thick.shape, pose @ thick.affine)


def process_as_dicom(images: dict[Role, Volume], models: Models) -> Segmentation:
    study = create_study_tags(datetime(2024, 1, 1, 9)) | {"PatientID": "validation"}
    with tempfile.TemporaryDirectory() as directory:
        for number, (role, tags) in enumerate(PROTOCOL.items(), 1):
            image = images[role].with_array(images[role].array.clip(1).round())
            save_images(create_mr_images(image, study | tags | {"SeriesNumber": number}), Path(directory))
        return process_exam(get_single_exam(read_directory(Path(directory)).series), models, Stopwatch()).segmentation


def measure_case(case: Case, models: Models) -> dict[str, float]:
    """CE is scored only where the reference has over 1 mL."""
    thin_images = add_skull(case)
    grid = create_thick_grid(thin_images[Role.T1C].grid, np.random.default_rng(list(case.name.encode())))
    thick_images = {role: resample_averaged(image, grid, step_mm=1) for role, image in thin_images.items()}
    results = {"1 mm": process_as_dicom(thin_images, models), "6.5 mm": process_as_dicom(thick_images, models)}
    reference_ml = compute_label_volumes(case.select_target_labels("two-label").labels, TUMOUR_LABELS)
    labels, row = TUMOUR_LABELS if reference_ml[Label.CE] > 1 else (Label.NE,), {}
    for protocol, result in results.items():
        scores = score_prediction(case.labels, regrid_labels(result.aligned_labels, case.labels.grid), "two-label")
        row |= {f"{label.name} Dice at {protocol}": scores[label.name]["dice"] for label in labels}
        for label, (low_ml, high_ml) in result.intervals_ml.items():
            row[f"{label.name} reference is in the interval at {protocol}"] = low_ml <= reference_ml[label] <= high_ml
            row[f"{label.name} interval width at {protocol}"] = (high_ml - low_ml) / max(result.volumes_ml[label], 0.1)
        codes = [finding.code.value for finding in get_open_findings(result.findings)]
        print(case.name, protocol, "reference", reference_ml, result.volumes_ml, result.intervals_ml, codes, flush=True)
        row[f"Needs review at {protocol}"] = bool(codes)
    for label in labels:
        thin_ml, thick_ml = (result.volumes_ml[label] for result in results.values())
        row[f"{label.name} volume change at 6.5 mm"] = thick_ml / max(thin_ml, 0.001) - 1
    return {name: round(float(value), 3) for name, value in row.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="compact", help="the name or directory of a tumour model")
    models = load_models(ModelSettings(brain="deepbet", tumour=parser.parse_args().model))
    dataset, rows = Dataset.from_directory(get_public_data("glioma")), []
    for files in dataset.validation_cases:
        try:
            rows.append(measure_case(dataset.read_case(files), Models(models.brain, models.tumour)))
            print(json.dumps({"case": files.name} | rows[-1]), flush=True)
        except QualityError as error:
            print(files.name, "is held:", error)
    print_summary(rows)


if __name__ == "__main__":
    main()
