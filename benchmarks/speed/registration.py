"""The three registrations of the UPENN study, beside SimpleITK's tutorial settings and elastix (Debian's package)."""

import timeit
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.speed.inputs import Inputs
from benchmarks.speed.scripts.stock_chain import register_images
from benchmarks.speed.tables import Table
from benchmarks.speed.usage import time_program
from pipelines.chain.segmentation import _align_images
from pipelines.dicom.pixels import read_volume
from pipelines.imaging.itk import to_itk
from pipelines.imaging.nifti import write_nifti
from pipelines.preprocessing.brain_extraction import Deepbet, compute_brain_mask
from pipelines.vocabulary import Role
from tests.support.environment import find_debian_program

# The defaults of elastix's own rigid parameter map, without the resampled image.
ELASTIX = {
    "Registration": "MultiResolutionRegistration",
    "Transform": "EulerTransform",
    "Metric": "AdvancedMattesMutualInformation",
    "Optimizer": "AdaptiveStochasticGradientDescent",
    "Interpolator": "LinearInterpolator",
    "ImageSampler": "RandomCoordinate",
    "FixedImagePyramid": "FixedSmoothingImagePyramid",
    "MovingImagePyramid": "MovingSmoothingImagePyramid",
    "NumberOfResolutions": 4,
    "MaximumNumberOfIterations": 256,
    "NumberOfSpatialSamples": 2048,
    "NewSamplesEveryIteration": "true",
    "AutomaticScalesEstimation": "true",
    "AutomaticParameterEstimation": "true",
    "WriteResultImage": "false",
}


def run_benchmark(inputs: Inputs, work_directory: Path) -> Iterator[Table]:
    images = {role: read_volume(stack) for role, stack in inputs.stacks.items()}
    fixed, moving_roles = images[Role.T1C], (Role.T1, Role.T2, Role.FLAIR)
    brain = compute_brain_mask(Deepbet(torch.device("cpu")), fixed)
    for role, image in images.items():
        write_nifti(image, work_directory / f"{role}.nii")
    (work_directory / "p.txt").write_text(
        "".join(f"({key} {value!r})\n".replace("'", '"') for key, value in ELASTIX.items())
    )
    elastix = (
        find_debian_program("elastix"),
        "-f",
        work_directory / "t1c.nii",
        "-p",
        work_directory / "p.txt",
        "-out",
        work_directory,
    )
    programs = {
        "glionode, with its gate, given the brain mask": lambda: _align_images(images, Role.T1C, brain, False),
        "elastix with its default rigid settings, from files": lambda: [
            time_program(*elastix, "-m", work_directory / f"{role}.nii") for role in moving_roles
        ],
        "SimpleITK with its tutorial's settings": lambda: [
            register_images(to_itk(fixed), to_itk(images[role])) for role in moving_roles
        ],
    }
    rows = [
        {"Program": name, "Seconds a pair": timeit.timeit(program, number=1) / len(moving_roles)}
        for name, program in programs.items()
    ]
    yield Table("Registration", rows)
