"""The commands that convert labels, synthesize cases and train models."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

from node.cli.console import (
    AsJson,
    archive_previous_outputs,
    check_directory_empty,
    print_json,
    print_message,
    print_table,
    show_progress,
)
from node.cli.model_options import Device, parse_device
from node.cli.models import OptionalConfig, load_optional_settings, split_list
from pipelines.research.labels.schemes import LabelScheme
from pipelines.research.options import Architecture, NetworkSize, TrainingOptions, TrainingTarget

DataPath = Annotated[
    Path, typer.Argument(exists=True, file_okay=False, help="Case directories or nnU-Net's raw layout.")
]
LabelsOption = Annotated[
    LabelScheme | None, typer.Option(case_sensitive=False, help="The label scheme. [default: inferred]")
]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The same seed gives the same result.")]
labels_app = typer.Typer(
    no_args_is_help=True,
    help="Label maps.\n\nExample: glionode labels convert seg.nii.gz --whole-tumour wt.nii.gz --out two.nii.gz",
)


@labels_app.command("convert")
def convert_labels(
    brats: Annotated[Path, typer.Argument(exists=True, help="A BraTS label map, or a directory of cases.")],
    out: Annotated[Path, typer.Option(help="The file to write, or a new directory for `train`.")],
    whole_tumour: Annotated[
        Path | None, typer.Option(exists=True, help="A mask without necrosis, or a directory of them.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Predict that mask from the images with this model.")] = None,
    labels: LabelsOption = None,
    as_json: AsJson = False,
    config: OptionalConfig = None,
) -> None:
    """Convert BraTS labels to 1 for NE and 2 for CE, by the two-label protocol.

    Example: glionode labels convert seg.nii.gz --whole-tumour hd-glio.nii.gz --out two-label.nii.gz
    """
    from pipelines.imaging.nifti import NIFTI_SUFFIXES
    from pipelines.research.labels import conversion
    from pipelines.research.labels.datasets import find_case

    if bool(whole_tumour) == bool(model) or (whole_tumour and brats.is_dir() and not whole_tumour.is_dir()):
        raise typer.BadParameter("Give either --model or --whole-tumour, which for a data set is a directory.")
    if brats.is_dir():
        check_directory_empty(out, "--out")
    else:
        images = case.images.values() if model and (case := find_case(brats)) else ()
        masks = whole_tumour.rglob("*.nii*") if whole_tumour and whole_tumour.is_dir() else [whole_tumour or brats]
        if not out.name.endswith(NIFTI_SUFFIXES) or (out.exists() and any(map(out.samefile, (brats, *images, *masks)))):
            raise typer.BadParameter("It must end in .nii.gz or .nii, and not be an input.", param_hint="--out")
        archive_previous_outputs([out])
    if whole_tumour:
        mask_provider = conversion.create_file_provider(whole_tumour)
    else:
        from node.models.loading import load_tumour_model

        tumour_model = load_tumour_model(load_optional_settings(config).models, str(model))
        mask_provider = conversion.create_model_provider(tumour_model.manifest.channels, tumour_model.predict)
    with show_progress() as on_progress:
        rows = [] if brats.is_dir() else [conversion.convert_file(brats, mask_provider, labels, out, print_message)]
        for row in conversion.convert_dataset(brats, mask_provider, labels, out) if brats.is_dir() else ():
            on_progress(f"Converted {row['case']}")
            rows.append(row)
    if as_json:
        print_json(rows if brats.is_dir() else rows[0])
    else:
        print_table(rows, {"case": "Case", "ce_ml": "CE mL", "ne_ml": "NE mL", "left_out_ml": "Left out, mL"})


def train(
    data: DataPath,
    out: Annotated[Path, typer.Option(file_okay=False, help="The model directory. It names the model.")],
    architecture: Annotated[
        str, typer.Option(help="compact, nnunet, mednext or swin-unetr; with commas, an ensemble.")
    ] = "compact",
    target: Annotated[
        TrainingTarget | None, typer.Option(help="[default: two-label, or gtv where that is the only label]")
    ] = None,
    folds: Annotated[str, typer.Option(help="all for one network on all cases, or some of 0,1,2,3,4.")] = "all",
    synthetic: Annotated[
        list[Path] | None, typer.Option(exists=True, file_okay=False, help="From `synthesize`. Repeatable.")
    ] = None,
    size: Annotated[NetworkSize, typer.Option(help="tiny is for test runs on a CPU.")] = "full",
    steps: Annotated[int | None, typer.Option(min=1, help="Optimiser steps. [default: the architecture's]")] = None,
    minutes: Annotated[
        float | None, typer.Option(min=0.001, help="Training time per network; the schedule fits it. Not for nnunet.")
    ] = None,
    learning_rate: Annotated[float | None, typer.Option(min=1e-9, max=1, help="Peak value. Not for nnunet.")] = None,
    surgery: Annotated[bool, typer.Option(help="Add cavities and dura to the patches. Not for nnunet.")] = True,
    seed: Seed = 0,
    start_from: Annotated[str | None, typer.Option(help="Refine this model: compact, or one trained here.")] = None,
    labels: LabelsOption = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Train a model for `models add`. The same command resumes an interrupted run.

    Example: glionode train cases/ --out models/ours --architecture nnunet --folds 0,1,2,3,4
    """
    from node.models.store import ModelStore

    requested = set(split_list(architecture.lower()))
    architectures = tuple(name for name in get_args(Architecture) if name in requested)
    fold_names = tuple(sorted(set(split_list(folds.lower()))))
    if not architectures or len(architectures) < len(requested):
        raise typer.BadParameter(f"Choose from {', '.join(get_args(Architecture))}.", param_hint="--architecture")
    if fold_names != ("all",) and not (fold_names and set(fold_names) <= set("01234")):
        raise typer.BadParameter("Write all, or some of 0,1,2,3,4.", param_hint="--folds")
    start = Path(start_from) if start_from else None
    if start_from and not Path(start_from).is_dir():
        start = ModelStore(load_optional_settings(None).models.directory).get_directory(start_from)
    options = TrainingOptions(
        architectures,
        size,
        target,
        fold_names,
        steps,
        seed,
        surgery,
        start,
        tuple(synthetic or ()),
        labels,
        parse_device(device),
        learning_rate,
        minutes,
    )
    with show_progress() as on_progress:
        on_progress("Reading the cases")

        from pipelines.research.training.run import TrainingRun

        record = TrainingRun(data, out, options, on_progress).train_model()
    if as_json:
        print_json(record)
        return
    results = {f"Fold {fold}": scores for fold, scores in record["cross_validation"].items()}
    for name, scores in (results | {"Validation": record["validation"]}).items():
        if scores:
            ne_dice, ce_dice = scores["median_ne_dice"], scores["median_ce_dice_over_1_ml"]
            print(f"{name}: median Dice NE {ne_dice}, CE over 1 mL {ce_dice}")
    print_message(f"Use it with: glionode models add {out}")


def synthesize(
    data: DataPath,
    out: Annotated[Path, typer.Option(help="A new directory for the cases.")],
    count: Annotated[int, typer.Option(min=1, max=99_999, help="The number of cases.")] = 10,
    method: Annotated[Literal["paste", "gligan"], typer.Option(help="paste needs no training.")] = "paste",
    surgery: Annotated[
        bool | None, typer.Option(help="Add a cavity and dura. [default: for glioma with paste]")
    ] = None,
    generator: Annotated[
        Path, typer.Option(file_okay=False, help="GliGAN's directory. It is trained there unless it is complete.")
    ] = Path("gligan"),
    size: Annotated[
        Literal["small", "full"], typer.Option(help="GliGAN's size. full is the paper's, for a GPU.")
    ] = "small",
    steps: Annotated[int | None, typer.Option(min=1, help="GliGAN's training steps. [default: by size]")] = None,
    seed: Seed = 0,
    labels: LabelsOption = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Insert synthetic lesions into healthy tissue of training cases, and compare their intensities with real ones.

    Example: glionode synthesize cases/ --out synthetic/ --count 100
    """
    check_directory_empty(out, "--out")
    with show_progress() as on_progress:
        on_progress("Reading the cases")

        from pipelines.research.cases import Dataset
        from pipelines.research.synthesis import paste, run

        dataset, inserter, report = Dataset.from_directory(data, labels), paste.paste_lesion, dict[str, Any]()
        if surgery and dataset.is_gtv:
            raise typer.BadParameter("It is for glioma only.", param_hint="--surgery")
        if method == "gligan":
            from pipelines.inference.runners import select_device
            from pipelines.research.synthesis.gligan.training import load_or_train_gan

            torch_device = select_device(parse_device(device))
            gan, report = load_or_train_gan(dataset, generator, size, steps, torch_device, on_progress)
            inserter = gan.insert_lesion
        with_surgery = method == "paste" and not dataset.is_gtv if surgery is None else surgery
        report = report | run.synthesize_cases(dataset, out, count, seed, inserter, on_progress, surgery=with_surgery)
    if as_json:
        print_json(report)
        return
    rows = report["realism"]
    print_table(rows, {key: key.replace("_", " ").capitalize() for row in rows for key in row})
    for key in (key for key in report if key.startswith("error_")):
        print(f"Held-out {key.replace('_', ', ', 1).replace('_', ' ')}: {report[key]}")
