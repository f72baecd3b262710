"""Generation of a directory of synthetic cases for `train --synthetic`."""

import csv
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fill_voids import fill
from PIL import Image

from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import write_nifti
from pipelines.imaging.volume import Array
from pipelines.plotting.slices import Slicer, compute_window, find_key_slices
from pipelines.preprocessing.brain_extraction import Deepbet, compute_brain_mask
from pipelines.research.cases import Case, Dataset
from pipelines.research.labels.datasets import write_dataset_json
from pipelines.research.synthesis.arrays import ExamArrays, TissueIntensities
from pipelines.research.synthesis.paste import simulate_surgery
from pipelines.research.synthesis.realism import IntensitySamples, compare_intensities
from pipelines.vocabulary import Label

type LesionInserter = Callable[[ExamArrays, Case, np.random.Generator], Array | None]
"""Inserts a lesion based on a donor case into an exam. Returns its labels, or None if it does not fit."""

_MAX_DONOR_ATTEMPTS, _CASE_CACHE_SIZE = 10, 8


def synthesize_cases(
    dataset: Dataset,
    output_directory: Path,
    case_count: int,
    seed: int,
    insert_lesion: LesionInserter,
    on_progress: Callable[[str], None],
    *,
    surgery: bool,
) -> dict[str, Any]:
    """Write `case_count` synthetic cases to `output_directory`, and return a report of their realism.

    Hosts and donors come only from the training cases of `dataset`. `surgery` adds a cavity and dura.
    """
    if not dataset.training_cases:
        raise UnusableInputError("The data set has no training case to synthesize from.")
    real, synthetic, rows, sampled_names = IntensitySamples(), IntensitySamples(), [], set[str]()
    extractor = Deepbet(torch.device("cpu")) if dataset.is_gtv else None  # meningioma scans are not skull-stripped
    host_indices = np.random.default_rng(seed).permutation(len(dataset.training_cases))
    read_case = lru_cache(_CASE_CACHE_SIZE)(lambda index: dataset.read_case(dataset.training_cases[index]))
    for case_index in range(case_count):
        on_progress(f"Making case {case_index + 1} of {case_count}")
        rng, host_index = np.random.default_rng([seed, case_index]), host_indices[case_index % len(host_indices)]
        host = read_case(host_index)
        images = host.images.values()
        brain_mask = compute_brain_mask(extractor, *images).array if extractor else fill(host.nonzero_mask) > 0
        exam = create_exam_arrays(host, brain_mask)
        if surgery:
            simulate_surgery(exam, rng)
        for donor_index in rng.integers(len(dataset.training_cases), size=_MAX_DONOR_ATTEMPTS):
            donor = read_case(donor_index)
            if donor.labels.array.any() and (lesion := insert_lesion(exam, donor, rng)) is not None:
                break
        else:
            raise UnusableInputError(f"No lesion fits into {host.name}. Check that it shows a whole brain.")
        for case in (case for case in (host, donor) if case.name not in sampled_names):
            real.add_case(case.z_score_images, case.labels.array)
            sampled_names.add(case.name)
        synthetic.add_case(exam.images, lesion)
        name = f"{output_directory.resolve().name}-{case_index + 1:05}"
        _write_case(create_synthetic_case(exam, host), lesion, brain_mask, output_directory / name)
        patients = [dataset.training_cases[index].patient for index in (host_index, donor_index)]
        rows.append((name, patients[0], "|".join(dict.fromkeys(patients))))
    with (output_directory / "cases.csv").open("w", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([("case", "patient", "made_from"), *rows])
    write_dataset_json(output_directory, dataset.roles, (Label.CE,) if dataset.is_gtv else tuple(Label), case_count)
    return {"cases": case_count, "realism": compare_intensities(real, synthetic)}


def create_exam_arrays(case: Case, brain_mask: Array) -> ExamArrays:
    """Return a modifiable copy of `case` in z-scores, with `brain_mask`."""
    z_scores = {role: image.copy() for role, image in case.z_score_images.items()}
    tissues = TissueIntensities.from_images(z_scores, case.labels.array, brain_mask)
    return ExamArrays(z_scores, case.labels.array.copy(), brain_mask, tissues)


def create_synthetic_case(exam: ExamArrays, host: Case) -> Case:
    """Convert `exam` back to the intensity units of `host`.

    Voxels outside the brain mask are unchanged, and none inside it becomes 0.
    """
    images, nonzero_mask = {}, host.nonzero_mask
    for role, image in host.images.items():
        values = image.array[nonzero_mask].astype(np.float32)
        rescaled = exam.images[role] * values.std() + values.mean()
        min_value = min(values[values != 0].min(), values.std() / 50)
        is_changed = exam.brain_mask & nonzero_mask & (np.abs(rescaled - image.array) > values.std() / 1000)
        images[role] = image.with_array(np.where(is_changed, rescaled.clip(min_value), image.array).astype(np.float32))
    return Case(host.name, images, host.labels.with_array(exam.labels))


def _write_case(case: Case, lesion: Array, brain_mask: Array, directory: Path) -> None:
    is_gtv = len(case.images) == 1
    stored_labels = case.labels.with_array(case.labels.array.clip(0, 1)) if is_gtv else case.labels
    write_nifti(stored_labels, directory / "seg.nii.gz")
    for role, image in case.images.items():
        write_nifti(image, directory / f"{role}.nii.gz")
    rows = []
    for mask in (lesion, *([case.labels.array == Label.CAVITY] if Label.CAVITY in case.labels.array else [])):
        index, empty_labels = find_key_slices(mask)[0], case.labels.with_array(np.zeros_like(lesion))
        tiles = []
        for role, labels in [*((role, empty_labels) for role in case.images), (next(iter(case.images)), case.labels)]:
            slicer = Slicer(case.images[role], labels, compute_window(case.images[role].array, brain_mask))
            tiles.append(np.asarray(slicer.draw_panel(0, index, role.clinical_name)))
        rows.append(np.hstack(tiles))
    Image.fromarray(np.vstack(rows)).save(directory / "picture.png", compress_level=2)
