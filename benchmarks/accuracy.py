"""Models on the validation cases: unchanged, in thick slices, with sequences missing, and with synthetic cavities."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from fill_voids import fill
from scipy import ndimage

from pipelines.imaging.resampling import resample, resample_averaged, subdivide_slices
from pipelines.imaging.volume import Array, Volume
from pipelines.inference.engine import Model
from pipelines.inference.runners import select_device
from pipelines.measurement.lesions import find_components
from pipelines.measurement.overlap import compute_dice
from pipelines.research.cases import Case, Dataset
from pipelines.research.evaluation.protocols import score_prediction
from pipelines.research.evaluation.statistics import compute_median_interval
from pipelines.research.synthesis.run import create_exam_arrays, create_synthetic_case
from pipelines.research.synthesis.surgery import CavityContent, insert_cavity
from pipelines.vocabulary import Label, Role
from tests.support.environment import get_public_data

# Each has a weighting at or beyond the limit of the ranges that training draws from.
CONTENTS = {
    "dark fluid": CavityContent(t1=(1.35, 1.35), t2=(1.0, 1.0), flair=(1.35, 1.35)),
    "grey fluid": CavityContent(t1=(1.1, 1.1), t2=(1.25, 1.25), flair=(0.3, 0.3)),
    "protein": CavityContent(t1=(0.25, 0.25), t2=(1.35, 1.35), flair=(-0.9, -0.9)),
}
_MISSING_ROLES = {"T1Gd and FLAIR": (Role.T1, Role.T2), "T1Gd and T2": (Role.T1, Role.FLAIR)}


def simulate_thick_slices(case: Case) -> Case:
    thick_grid, brain_mask = case.labels.grid.with_spacing(np.array([6.5, 1, 1])), case.nonzero_mask

    def acquire_slices(image: Volume) -> Array:
        return resample(subdivide_slices(resample_averaged(image, thick_grid, step_mm=1)), image.grid).array

    # A scanner averages brain with the surrounding tissue, not with zeros.
    coverage = acquire_slices(case.labels.with_array(brain_mask))
    images = {
        role: image.with_array(acquire_slices(image) / coverage.clip(0.05) * brain_mask)
        for role, image in case.images.items()
    }
    return replace(case, images=images)


def replace_core_with_cavity(case: Case, content: CavityContent) -> tuple[Case, Array]:
    """Return the modified case, and the mask of the cavity without its outermost voxels."""
    core = np.isin(case.labels.array, (Label.CE, Label.CORE))
    mask = fill(ndimage.gaussian_filter(ndimage.binary_dilation(core, iterations=3).astype(np.float32), 2) > 0.5)
    field = create_exam_arrays(case, fill(case.nonzero_mask) > 0)
    patch = field.to_patch(np.random.default_rng(0))
    insert_cavity(patch, patch.labels.new_tensor(mask) > 0, content)
    return create_synthetic_case(field, case), ndimage.binary_erosion(field.labels == Label.CAVITY)


def measure_contralateral_ce_ml(case: Case, prediction: Volume) -> float | None:
    """Return the largest CE lesion in the hemisphere without tumour labels, or None if both have some."""
    midline = np.argwhere(case.nonzero_mask)[:, 2].mean()
    offsets = np.argwhere(case.labels.array)[:, 2] - midline
    if offsets.min() < -2 and offsets.max() > 2:
        return None
    is_contralateral = (np.arange(prediction.grid.shape[2]) - midline) * np.sign(offsets.mean()) < -2
    pieces = find_components(prediction.with_array(prediction.array * is_contralateral), Label.CE)
    return max((piece.volume_ml for piece in pieces), default=0)


def measure_case(model: Model, case: Case) -> dict[str, float]:
    """CE is scored only where the reference has over 1 mL."""

    def predict_labels(images: Mapping[Role, Volume], missing_roles: tuple[Role, ...] = ()) -> Volume:
        return model.predict(
            [image.with_array(image.array * (role not in missing_roles)) for role, image in images.items()]
        )

    prediction, thick_prediction = predict_labels(case.images), predict_labels(simulate_thick_slices(case).images)
    partial_predictions = {name: predict_labels(case.images, roles) for name, roles in _MISSING_ROLES.items()}
    scores, thick_scores = (
        score_prediction(case.labels, labels, "two-label") for labels in (prediction, thick_prediction)
    )
    reference_ce_ml, row = scores["CE"]["reference_ml"], {}
    for label in (Label.CE, Label.NE) if reference_ce_ml > 1 else (Label.NE,):
        mask, name = prediction.array == label, label.name
        row |= {f"{name} Dice": scores[name]["dice"], f"{name} Dice at 6.5 mm": thick_scores[name]["dice"]}
        row[f"{name} volume change at 6.5 mm"] = np.sum(thick_prediction.array == label) / max(mask.sum(), 1) - 1
        for sequences, labels in partial_predictions.items():
            row[f"{name} Dice of {sequences} against all four"] = compute_dice(mask, labels.array == label)
    if reference_ce_ml < 2:
        row["Whole-tumour Dice with little CE"] = scores["WT"]["dice"]
    if (contralateral_ml := measure_contralateral_ce_ml(case, prediction)) is not None:
        row["Largest contralateral CE lesion, mL"] = contralateral_ml
    for name, content in CONTENTS.items() if reference_ce_ml > 2 else ():
        operated, cavity_mask = replace_core_with_cavity(case, content)
        labels = predict_labels(operated.images).array[cavity_mask]
        row[f"mL labelled in a cavity with {name}"] = np.isin(labels, (Label.NE, Label.CE, Label.CORE)).sum() / 1000
    return {name: round(float(value), 3) for name, value in row.items()}


def print_summary(rows: list[dict[str, float]]) -> None:
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if name in row]
        print(
            f"{name}: median {np.median(values):.3f} of {len(values)}, 95 % CI {compute_median_interval(values)}, "
            f"range {min(values)} to {max(values)}, mean {np.mean(values):.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directories", nargs="*", type=Path, default=[Path("pipelines/models/compact")])
    parser.add_argument("--data", type=Path, help="a data set with a validation split")
    arguments = parser.parse_args()
    dataset = Dataset.from_directory(arguments.data or get_public_data("glioma"))
    for directory in arguments.model_directories:
        model, rows = Model(directory, select_device()), []
        for files in dataset.validation_cases:
            rows.append(measure_case(model, dataset.read_case(files)))
            print(json.dumps({"model": str(directory), "case": files.name} | rows[-1]), flush=True)
        print_summary(rows)


if __name__ == "__main__":
    main()
