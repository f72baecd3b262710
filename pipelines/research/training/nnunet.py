"""Training with nnU-Net's own planning, preprocessing and trainer.

nnU-Net reads its directories from the environment at import time, so this module runs itself as a subprocess.
"""

import json
import math
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from pipelines.errors import GlionodeError
from pipelines.imaging.nifti import write_nifti
from pipelines.research.cases import Case
from pipelines.research.labels.datasets import write_dataset_json
from pipelines.research.options import TrainingOptions
from pipelines.research.training.folds import Fold
from pipelines.vocabulary import Label

_DEFAULT_STEPS = 250_000
_DATASET_NAME, _CONFIGURATION, _STEPS_PER_EPOCH = "Dataset001_glionode", "3d_fullres", 250
_DIRECTORY_NAMES = ("raw", "preprocessed", "results")
_TINY_LEARNING_RATE, _TINY_MOMENTUM = 0.1, 0.8


def write_raw_dataset(cases: Iterable[Case], labels: tuple[Label, ...], work_directory: Path) -> None:
    """Write `cases` to `work_directory` in nnU-Net's raw layout, with `labels` numbered from 1, unless it exists."""
    raw_directory, lookup, case_count = work_directory / "raw" / _DATASET_NAME, np.zeros(max(Label) + 1, np.uint8), 0
    if (raw_directory / "dataset.json").exists():
        return
    lookup[list(labels)] = np.arange(len(labels)) + 1
    for case in cases:
        remapped = case.labels.with_array(lookup[case.labels.array])
        write_nifti(remapped, raw_directory / "labelsTr" / f"{case.name}.nii.gz")
        for index, image in enumerate(case.images.values()):
            write_nifti(image, raw_directory / "imagesTr" / f"{case.name}_{index:04}.nii.gz")
        case_count += 1
    write_dataset_json(raw_directory, case.images, labels, case_count)


def train_fold(
    fold: Fold,
    options: TrainingOptions,
    device: torch.device,
    work_directory: Path,
    model_directory: Path,
    on_progress: Callable[[str], None],
) -> None:
    """Train `fold`, resuming from the state in `work_directory`, and move the result to `model_directory`."""
    steps = options.steps or _DEFAULT_STEPS
    split = {
        "train": [case.name for case in fold.training_cases],
        "val": [case.name for case in fold.validation_cases or fold.training_cases[:1]],
    }
    job = {"fold": fold.name, "split": split, "steps": steps, "seed": options.seed, "is_tiny": options.size == "tiny"}
    (work_directory / "job.json").write_text(json.dumps(job))
    environment = os.environ | {f"nnUNet_{name}": str(work_directory.absolute() / name) for name in _DIRECTORY_NAMES}
    if device.type == "cuda":
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
        environment["CUDA_VISIBLE_DEVICES"] = visible_devices[device.index or 0]
    command = [sys.executable, "-u", "-m", __name__, str(work_directory / "job.json"), device.type]
    with (
        (work_directory / "log.txt").open("a") as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        for line in process.stdout or ():
            log.write(line)
            if " Epoch " in line and "time" not in line:
                on_progress(f"nnU-Net fold {fold.name}: step {int(line.split()[-1]) * _STEPS_PER_EPOCH} of {steps}")
    if process.returncode:
        raise GlionodeError(f"nnU-Net failed with exit code {process.returncode}. See {work_directory / 'log.txt'}.")
    results_directory = work_directory / "results" / _DATASET_NAME / f"nnUNetTrainer__nnUNetPlans__{_CONFIGURATION}"
    (fold_directory := model_directory / f"fold_{fold.name}").mkdir(parents=True, exist_ok=True)
    for name in ("plans.json", "dataset.json"):
        shutil.copyfile(results_directory / name, model_directory / name)
    shutil.move(results_directory / f"fold_{_get_fold_index(fold.name)}" / "checkpoint_final.pth", fold_directory)


def _get_fold_index(fold: str) -> int:
    """Map `fold` to an index. nnU-Net's own fold "all" would ignore splits_final.json."""
    return 5 if fold == "all" else int(fold)


def _seed_generators(*keys: int) -> None:
    """Seed the global generators, which nnU-Net uses. On a GPU, its augmentation processes run in no fixed order."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _run_job(job_path: Path, device: str) -> None:
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

    job, preprocessed = json.loads(job_path.read_text()), job_path.parent / "preprocessed" / _DATASET_NAME
    worker_count = 1 if job["is_tiny"] else os.cpu_count() or 1
    if not (preprocessed / "done").exists():
        planning.extract_fingerprints([1], num_processes=worker_count, verbose=False)
        planning.plan_experiments([1])
        if job["is_tiny"]:
            plans = json.loads((preprocessed / "nnUNetPlans.json").read_text())
            network = plans["configurations"][_CONFIGURATION]["architecture"]["arch_kwargs"]
            network["features_per_stage"] = [features // 4 for features in network["features_per_stage"]]
            (preprocessed / "nnUNetPlans.json").write_text(json.dumps(plans))
        planning.preprocess([1], configurations=[_CONFIGURATION], num_processes=[min(worker_count, 8)])
        (preprocessed / "done").touch()
    (preprocessed / "splits_final.json").write_text(json.dumps([job["split"]] * 6))
    if device == "cpu":  # the cores are needed for the network
        os.environ |= {"nnUNet_n_proc_DA": "0", "nnUNet_compile": "false"}
    trainer = get_trainer_from_args("1", _CONFIGURATION, _get_fold_index(job["fold"]), device=torch.device(device))
    trainer.num_epochs = math.ceil(job["steps"] / _STEPS_PER_EPOCH)
    trainer.num_iterations_per_epoch = math.ceil(job["steps"] / trainer.num_epochs)
    trainer.num_val_iterations_per_epoch, trainer.save_every = max(trainer.num_iterations_per_epoch // 25, 1), 1
    _seed_generators(job["seed"])
    if job["is_tiny"]:  # a momentum of 0.99 averages 100 steps, so a short run overshoots and can lose a label
        trainer.initial_lr = _TINY_LEARNING_RATE
        trainer.initialize()
        trainer.optimizer.param_groups[0]["momentum"] = _TINY_MOMENTUM
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    _seed_generators(job["seed"], trainer.current_epoch)  # a resumed run must not repeat its first patches
    trainer.run_training()


if __name__ == "__main__":
    # nnU-Net starts pools of eight processes. Under the default, forkserver, each of them would import torch again.
    multiprocessing.set_start_method("fork")
    _run_job(Path(sys.argv[1]), sys.argv[2])
