"""One network from file to mask, beside its makers' own command, with equal weights and passes."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.inputs import Inputs
from benchmarks.speed.tables import Row, Table
from benchmarks.speed.usage import Usage, time_glionode, time_program
from benchmarks.speed.weights import write_hd_bet_sized, write_hd_glio_sized
from pipelines.dicom.pixels import read_volume
from pipelines.imaging.nifti import read_nifti, write_nifti
from pipelines.imaging.volume import parse_orientation
from pipelines.research.labels.datasets import find_cases
from pipelines.vocabulary import SEQUENCES, Role
from tests.support.environment import VENV_BIN, get_public_data

# No command stops after brain extraction, so this script runs that part of `segment`.
BRAIN_MASK_SCRIPT = """
import sys, torch
from pathlib import Path
from pipelines.inference.engine import Model
from pipelines.imaging.nifti import read_nifti, write_nifti
model = Model(Path(sys.argv[1]), torch.device(sys.argv[4]), cache_directory=Path(sys.argv[3]).with_name("converted"))
write_nifti(model.predict([read_nifti(Path(sys.argv[2]))]), Path(sys.argv[3]))
"""


def run_benchmark(inputs: Inputs, work_directory: Path) -> Iterator[Table]:
    rows = [
        _compare_with_nnunet(
            "HD-GLIO's size", write_hd_glio_sized(work_directory), "0", inputs.device, work_directory / "sized"
        ),
        _compare_with_hd_bet(inputs, work_directory),
    ]
    yield Table("One network, from file to mask", rows)


def _compare_with_nnunet(name: str, model: Path, fold: str, device: str, work_directory: Path) -> Row:
    case = next(case for case in find_cases(get_public_data("glioma")) if case.is_held_out).labels.parent
    (work_directory / "in").mkdir(parents=True)
    for index, role in enumerate(SEQUENCES):
        shutil.copy(case / f"{role}.nii.gz", work_directory / "in" / f"case_{index:04}.nii.gz")
    stock = (
        VENV_BIN / "nnUNetv2_predict_from_modelfolder",
        "-i",
        work_directory / "in",
        "-o",
        work_directory,
        "-m",
        model,
        "-f",
        fold,
    )
    stock_usage = time_program(*stock, "--disable_tta", "-device", device)
    files = [part for role in SEQUENCES for part in (f"--{role}", case / f"{role}.nii.gz")]
    options = ("--prepared", "--model", model, "--device", device, "--out", work_directory / "ours.nii.gz")
    time_glionode("segment", *files, *options)  # fills the conversion cache
    glionode_usage = time_glionode("segment", *files, *options)
    return _create_row(
        f"{name}, a BraTS case",
        "nnU-Net",
        stock_usage,
        glionode_usage,
        work_directory / "case.nii.gz",
        work_directory / "ours.nii.gz",
    )


def _compare_with_hd_bet(inputs: Inputs, work_directory: Path) -> Row:
    model, glionode_path = write_hd_bet_sized(work_directory), work_directory / "ours.nii.gz"
    write_nifti(
        read_volume(inputs.stacks[Role.T1C]).reorient(parse_orientation("LAS")), head := work_directory / "head.nii.gz"
    )
    options = ("--disable_tta", "--save_bet_mask", "--no_bet_image", "-device", inputs.device)
    stock_usage = time_program(
        VENV_BIN / "hd-bet", "-i", head, "-o", work_directory / "theirs.nii.gz", *options, HOME=str(work_directory)
    )
    command = (sys.executable, "-c", BRAIN_MASK_SCRIPT, model, head, glionode_path, inputs.device)
    time_program(*command)  # fills the conversion cache
    glionode_usage = time_program(*command, THP_MEM_ALLOC_ENABLE="1")
    return _create_row(
        "HD-BET's size, the UPENN T1Gd",
        "`hd-bet`",
        stock_usage,
        glionode_usage,
        work_directory / "theirs_bet.nii.gz",
        glionode_path,
    )


def _create_row(
    name: str, program: str, stock_usage: Usage, glionode_usage: Usage, stock_path: Path, glionode_path: Path
) -> Row:
    expected, actual = read_nifti(stock_path).array, read_nifti(glionode_path).array
    return {
        "Network, input": name,
        "Stock command": program,
        "Stock, s": stock_usage.seconds,
        "Stock, GB": stock_usage.peak_gb,
        "glionode, s": glionode_usage.seconds,
        "glionode, GB": glionode_usage.peak_gb,
        "Ratio": stock_usage.seconds / glionode_usage.seconds,
        "Labelled voxels that agree": f"{(actual == expected)[(actual > 0) | (expected > 0)].mean():.3%}",
    }
