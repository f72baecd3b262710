"""Both papers' experiments, through the commands. Existing models in the output directory are scored, not retrained."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accuracy import CONTENTS, replace_core_with_cavity
from pipelines.imaging.nifti import write_nifti
from pipelines.inference.engine import Model
from pipelines.inference.runners import select_device
from pipelines.research.cases import Dataset
from pipelines.vocabulary import Label
from tests.support.environment import VENV_BIN, get_public_data

BASELINE_ARM, SYNTHETIC_DIRECTORY = "two-label", "gligan-cases"
ARM_OPTIONS = {
    BASELINE_ARM: ("--target", "two-label"),
    "three-label": ("--target", "three-label"),
    "synthetic": ("--synthetic", SYNTHETIC_DIRECTORY),
}
MIN_CE_VOXEL_COUNT = 2000


def run_glionode(output_directory: Path, *arguments: object) -> dict[str, Any]:
    command = [str(part) for part in (VENV_BIN / "glionode", *arguments, "--json")]
    return json.loads(subprocess.run(command, cwd=output_directory, stdout=subprocess.PIPE, check=True).stdout)


def write_predictions(model: Model, dataset: Dataset, label_directory: Path) -> None:
    for case in map(dataset.read_case, dataset.validation_cases):
        write_nifti(model.predict(list(case.images.values())), label_directory / f"{case.name}.nii.gz")


def print_cavity_volumes(arm: str, model: Model, dataset: Dataset) -> None:
    """Print the mL of each label inside every synthetic cavity, and how many cavities have over 1 mL in total."""
    totals_ml: dict[str, list[float]] = {name: [] for name in CONTENTS}
    for case in map(dataset.read_case, dataset.validation_cases):
        if np.count_nonzero(case.labels.array == Label.CE) <= MIN_CE_VOXEL_COUNT:
            continue
        for name, content in CONTENTS.items():
            operated, cavity_mask = replace_core_with_cavity(case, content)
            labels = model.predict(list(operated.images.values())).array[cavity_mask]
            volumes_ml = {label.name: int(np.sum(labels == label)) / 1000 for label in model.manifest.reported_labels}
            totals_ml[name].append(round(sum(volumes_ml.values()), 3))
            row = {"arm": arm, "case": case.name, "content": name, "cavity_ml": labels.size / 1000}
            print(json.dumps(row | volumes_ml), flush=True)
    for name, values in totals_ml.items():
        count = sum(value > 1 for value in values)
        print(f"{arm}, {name}: {count} of {len(values)} cavities have over 1 mL of tumour labels: {values}", flush=True)


def print_comparison(arm: str, reference_directory: Path, output_directory: Path) -> None:
    """Print the median Dice of `arm` and the baseline with 95 % intervals, and the paired tests."""
    options = "--against", f"{BASELINE_ARM}-labels", "--reference-labels", "brats2021"
    report = run_glionode(output_directory, "evaluate", reference_directory, f"{arm}-labels", *options)
    for key, title in (("summary", arm), ("against", BASELINE_ARM)):
        print(
            title, {row["region"]: [row[f"median_dice{end}"] for end in ("", "_low", "_high")] for row in report[key]}
        )
    print(report["comparison"], flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument(
        "--only", choices=("three-label", "synthetic"), help=f"compare only this arm with {BASELINE_ARM}"
    )
    parser.add_argument("--size", choices=("tiny", "full"), default="tiny")
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--training-data", type=Path, help="default: the training split of the public glioma cases")
    parser.add_argument("--labels", help="the label scheme of --training-data, as for `glionode train`")
    return parser.parse_args()


def main() -> None:
    arguments, reference_directory = parse_arguments(), get_public_data("glioma")
    output_directory, dataset = arguments.output_directory, Dataset.from_directory(reference_directory)
    data_options = [(arguments.training_data or reference_directory).resolve()]
    data_options += ["--labels", arguments.labels] if arguments.labels else []
    training_options = "--size", arguments.size, "--steps", arguments.steps, "--no-surgery"
    arms = [BASELINE_ARM, arguments.only] if arguments.only else list(ARM_OPTIONS)
    output_directory.mkdir(parents=True, exist_ok=True)
    for arm in arms:
        if not (output_directory / arm / "training.json").exists():
            if arm == "synthetic" and not (output_directory / SYNTHETIC_DIRECTORY / "cases.csv").exists():
                options = "--out", SYNTHETIC_DIRECTORY, "--count", 20, "--method", "gligan"
                print(json.dumps(run_glionode(output_directory, "synthesize", *data_options, *options)), flush=True)
            run_glionode(output_directory, "train", *data_options, "--out", arm, *training_options, *ARM_OPTIONS[arm])
        model = Model(output_directory / arm, select_device())
        write_predictions(model, dataset, output_directory / f"{arm}-labels")
        if arm != "synthetic":
            print_cavity_volumes(arm, model, dataset)
    for arm in arms[1:]:
        print_comparison(arm, reference_directory, output_directory)


if __name__ == "__main__":
    main()
