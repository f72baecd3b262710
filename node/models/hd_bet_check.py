"""Comparison of the inference engine with the hd-bet package on the same weights."""

import os
import site
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from node.models import hd_bet_reference
from node.models.catalogue import CATALOGUE
from node.settings.model_names import HD_BET
from pipelines.errors import SetupError
from pipelines.imaging.nifti import read_nifti, write_nifti
from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume, parse_orientation
from pipelines.inference.engine import Model
from pipelines.inference.plans import Plans
from pipelines.self_test import get_phantom, get_two_tile_box
from pipelines.vocabulary import SEQUENCES, Role

_MAX_MISMATCH_FRACTION = 0.001
_MNI152_ORIENTATION = "LAS"
_TRUSTED_MODULES = ("torch.nn.", "dynamic_network_architectures.")


def check_against_package(model: Model, model_directory: Path) -> None:
    """Raise SetupError unless `model` and the package, given `model_directory`, agree on the phantom's brain mask.

    The package unpickles the checkpoint without restriction. That is safe because `model` was loaded from the same
    file with an allowlist of classes.
    """
    (checkpoint,) = model.checkpoints
    _check_class_paths(checkpoint.plans)
    image = _create_test_image(checkpoint.plans)
    expected = _predict_with_package(image, model_directory, str(checkpoint.runner.device)).array
    actual = model.predict([image], mirroring=False).array
    mismatch_count = np.count_nonzero((actual != expected) & (expected != hd_bet_reference.UNDECIDED_LABEL))
    brain_count = np.count_nonzero((actual == 1) | (expected == 1))
    if mismatch_count > _MAX_MISMATCH_FRACTION * brain_count:
        raise SetupError(
            f"With these weights, glionode and the hd-bet package disagree on {mismatch_count / brain_count:.2%} of "
            f"the brain voxels of a test image, and the limit is {_MAX_MISMATCH_FRACTION:.1%}. {HD_BET} is refused. "
            'Install the library versions in constraints.txt, or set brain = "deepbet" under [models].'
        )


def _check_class_paths(plans: Plans) -> None:
    """Reject untrusted class paths in `plans`, because the package imports the module of each."""
    architecture = plans.architecture
    argument_paths = (architecture["arch_kwargs"][key] for key in architecture["_kw_requires_import"])
    for path in (architecture["network_class_name"], *argument_paths):
        if path and not path.startswith(_TRUSTED_MODULES):
            raise SetupError(f"The plans of {HD_BET} name the class {path}, which is not imported.")


def _create_test_image(plans: Plans) -> Volume:
    """Return a phantom region with anisotropic voxels slightly finer than `plans`, to compare resampling too."""
    array = get_phantom().signal[SEQUENCES.index(Role.T1C)][get_two_tile_box(plans)]
    spacing_mm = np.array(plans.spacing_mm)[np.argsort(plans.transpose)] * [0.97, 0.9, 0.95]
    return Volume(array, Grid.from_steps(array.shape, AXIAL_LPS * spacing_mm, np.zeros(3)))


def _predict_with_package(image: Volume, model_directory: Path, device: str) -> Volume:
    """Run the package in a subprocess with a temporary home directory: it changes global state and writes caches."""
    with TemporaryDirectory() as home:
        weights_link = Path(home, CATALOGUE[HD_BET].upstream_directory.removeprefix("~/"))
        weights_link.parent.mkdir()
        weights_link.symlink_to(model_directory.absolute())
        input_path, output_path = Path(home, "image.nii.gz"), Path(home, "labels.nii.gz")
        write_nifti(image.reorient(parse_orientation(_MNI152_ORIENTATION)), input_path)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
        environment |= {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}
        command = [sys.executable, "-P", hd_bet_reference.__file__, device, str(input_path), str(output_path)]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise SetupError(
                f"The hd-bet package failed on these weights with exit code {process.returncode}, so {HD_BET} cannot "
                f"be verified and is refused: {last_line}"
            )
        return read_nifti(output_path).reorient_like(image)
