"""Registration on real images under known moves, with thick slices and partial coverage.

The truth of a trial is the known move, on top of the alignment of the undisturbed pair.
"""

import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from pipelines.dicom.directory import read_directory
from pipelines.dicom.pixels import read_volume
from pipelines.errors import UnusableInputError
from pipelines.identification.exams import get_single_exam
from pipelines.imaging.nifti import read_nifti
from pipelines.imaging.resampling import resample_averaged
from pipelines.imaging.volume import AXIAL_LPS, Grid, transform_points
from pipelines.preprocessing.brain_extraction import Deepbet, compute_brain_mask
from pipelines.preprocessing.registration import FixedImage, register_image
from pipelines.quality.gates import check_alignment
from pipelines.quality.policy import enforce_findings
from pipelines.vocabulary import Role
from tests.support.environment import get_public_data


def load_upenn_images():
    with tempfile.TemporaryDirectory() as directory, tarfile.open(get_public_data("upenn-gbm-00001.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
        stacks = get_single_exam(read_directory(Path(directory)).series).get_checked_stacks()
        return {role: read_volume(stack) for role, stack in stacks.items()}


def generate_pairs():
    """Yields a name, the fixed image, the moving one, and the pair's share of the trials."""
    extractor, upenn = Deepbet(torch.device("cpu")), load_upenn_images()
    fixed = FixedImage.from_image(upenn[Role.T1C], compute_brain_mask(extractor, upenn[Role.T1C]))
    yield from ((f"UPENN {role}", fixed, upenn[role], 1 / 9) for role in (Role.T1, Role.T2, Role.FLAIR))
    for visit in sorted(get_public_data("heads").glob("visit*")):
        t1 = read_nifti(visit / "t1.nii.gz")
        yield (
            visit.name,
            FixedImage.from_image(t1, compute_brain_mask(extractor, t1)),
            read_nifti(visit / "flair.nii.gz"),
            1 / 9,
        )
    cases = sorted(get_public_data("glioma").glob("*/t1c.nii.gz"))
    for index, path in enumerate(cases):
        t1c, name = read_nifti(path), ("t1", "t2", "flair")[index % 3]
        fixed = FixedImage.from_image(t1c, t1c.with_array(t1c.array != 0))
        yield f"{path.parent.name} {name}", fixed, read_nifti(path.with_name(f"{name}.nii.gz")), 4 / 9 / len(cases)


def simulate_scan(fixed, moving, aligned, rng):
    """A new scan of `moving`, and the true matrix from the fixed image to it."""
    centre = transform_points(aligned, fixed.brain_points.mean(axis=0))
    axis, direction = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
    move = np.eye(4)
    move[:3, :3] = Rotation.from_rotvec(axis * rng.uniform(0, 15), degrees=True).as_matrix()
    move[:3, 3] = centre - move[:3, :3] @ centre + direction * rng.uniform(0, 20)
    spacing_mm = np.array([rng.uniform(5, 6.5), 0.9, 0.9])
    shape = np.round([rng.uniform(110, 160), 230, 230] / spacing_mm).astype(int)
    middle = transform_points(move, centre) + np.array([0, 0, rng.uniform(-8, 8)])
    grid = Grid.from_steps(shape, AXIAL_LPS * spacing_mm, middle - AXIAL_LPS @ (spacing_mm * (shape - 1) / 2))
    return resample_averaged(moving, grid, np.linalg.inv(move), step_mm=1.2), move @ aligned


def run_trial(fixed, moving, aligned, seed):
    """The mean error within the brain in mm, whether the gate lets it pass, and the alignment."""
    scan, truth = simulate_scan(fixed, moving, aligned, np.random.default_rng(seed))
    alignment = register_image(fixed, scan)
    error_mm = np.linalg.norm(transform_points(alignment.matrix - truth, fixed.brain_points), axis=1).mean()
    try:
        enforce_findings(check_alignment(Role.T2, Role.T1C, alignment, prepared=False))
    except UnusableInputError:
        return error_mm, False, alignment
    return error_mm, True, alignment


if __name__ == "__main__":
    trial_count, results = int(sys.argv[1]) if sys.argv[1:] else 207, []
    for name, fixed, moving, share in generate_pairs():
        plain = register_image(fixed, moving)
        seeds = range(len(results), len(results) + max(round(trial_count * share), 1))
        with ThreadPoolExecutor(2) as executor:
            futures = [executor.submit(run_trial, fixed, moving, plain.matrix, seed) for seed in seeds]
        results += (new_results := [future.result() for future in futures])
        details = " ".join(f"{error:.2f}/{alignment.score:.2f}" for error, _, alignment in new_results)
        print(f"{name} (agreement {plain.score:.2f}), mm/agreement: {details}", file=sys.stderr)
    errors, passed = np.array([result[:2] for result in results]).T
    print(f"{len(errors)} trials: median {np.median(errors):.2f} mm, {np.mean(errors < 1):.1%} under 1 mm")
    print(f"Largest error {errors.max():.2f} mm; largest that passed the gates {errors[passed > 0].max():.2f} mm")
    print(f"Held although under 1 mm: {np.sum((passed == 0) & (errors < 1))}")
