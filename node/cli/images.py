"""Commands that work on image files, without a node."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated
from uuid import uuid4

import typer

from node.cli.console import AsJson, archive_previous_outputs, print_json, print_message, print_table, show_progress
from node.cli.model_options import (
    BrainModel,
    Device,
    Folds,
    Mirroring,
    TumourModel,
    apply_model_options,
    replace_tumour_model,
)
from node.cli.models import OptionalConfig, load_optional_settings
from node.outputs.files import RESULT_FILES
from pipelines.errors import UnusableInputError
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import SEQUENCES

if TYPE_CHECKING:
    from db.documents import ResultSummary

DicomSource = Annotated[Path, typer.Argument(exists=True, help="A directory, searched recursively, or a zip file.")]
OutputDirectory = Annotated[Path, typer.Option(file_okay=False, help="The output directory.")]
Nifti = Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A NIfTI file.")]


def process_dicom(
    dicom_dir: DicomSource,
    out: OutputDirectory,
    model: TumourModel = None,
    brain_model: BrainModel = None,
    mirroring: Mirroring = None,
    folds: Folds = None,
    device: Device = None,
    as_json: AsJson = False,
    config: OptionalConfig = None,
) -> None:
    """Segment one exam from DICOM files.

    Writes result.json, seg.dcm, sr.dcm, labels.nii.gz and overview.png. Earlier outputs move to a subdirectory.

    Example: glionode process exam/ --out result/
    """
    from node.models.selection import has_sufficient_roles, select_inputs
    from node.settings.preferences import build_preferences
    from pipelines.dicom.directory import open_as_directory, read_directory
    from pipelines.identification.exams import get_single_exam
    from pipelines.quality.sequences import check_missing_sequences

    site_settings = load_optional_settings(config)
    settings = apply_model_options(site_settings.models, model, brain_model, mirroring, folds, device)
    archive_previous_outputs([out / name for name in RESULT_FILES])
    with show_progress() as on_progress, open_as_directory(dicom_dir) as directory:
        stopwatch = Stopwatch(on_progress)
        with stopwatch.time_stage("identify"):
            content = read_directory(directory)
            for message in content.read_errors:
                print_message(f"Warning: {message}")
            preferences = build_preferences(site_settings)
            exam = get_single_exam(content.series, partial(has_sufficient_roles, settings), preferences)
            selection, _ = select_inputs(settings, exam)
        with stopwatch.time_stage("load models"):
            from node.models.loading import load_models
            from node.outputs.result import write_result
            from pipelines.chain.dicom_exam import process_exam

            models = load_models(replace_tumour_model(settings, selection.name))

        out.mkdir(parents=True, exist_ok=True)
        message = f"{len(content.read_errors)} damaged DICOM files were left out."
        findings = [QualityFinding(FindingCode.DAMAGED_FILES, Severity.INFO, message)] if content.read_errors else []
        findings += check_missing_sequences(selection.missing_roles, exam.selection, has_damaged_files=bool(findings))
        processed = process_exam(exam, models, stopwatch, findings)
        with TemporaryDirectory(dir=out) as workspace:
            summary = write_result(processed, Path(workspace), uuid4(), stopwatch)
            for name in RESULT_FILES:
                Path(workspace, name).replace(out / name)
    _report_result(summary, as_json)


def segment_nifti(
    out: Annotated[Path, typer.Option(dir_okay=False, help="The label map to write: 1 NE, 2 CE, 3 core, 4 cavity.")],
    t1: Nifti = None,
    t1c: Nifti = None,
    t2: Nifti = None,
    flair: Nifti = None,
    prepared: Annotated[bool, typer.Option("--prepared", help="The images are aligned and skull-stripped.")] = False,
    model: TumourModel = None,
    brain_model: BrainModel = None,
    mirroring: Mirroring = None,
    folds: Folds = None,
    device: Device = None,
    as_json: AsJson = False,
    config: OptionalConfig = None,
) -> None:
    """Segment NIfTI files, onto the T1c's grid. --t1c with --flair or --t2 is enough.

    Example: glionode segment --t1 t1.nii.gz --t1c t1c.nii.gz --t2 t2.nii.gz --flair flair.nii.gz --out labels.nii.gz
    """
    from node.models.selection import select_model
    from pipelines.imaging.nifti import NIFTI_SUFFIXES, read_nifti, write_nifti
    from pipelines.quality.sequences import check_missing_sequences

    settings = apply_model_options(load_optional_settings(config).models, model, brain_model, mirroring, folds, device)
    paths = {role: path for role, path in zip(SEQUENCES, (t1, t1c, t2, flair), strict=True) if path}
    selection = select_model(settings, paths)
    if missing := [f"--{role}" for role in selection.roles if role not in paths]:
        raise typer.BadParameter(f"The model {selection.name} needs {' and '.join(missing)}.")
    if not out.name.endswith(NIFTI_SUFFIXES):
        raise typer.BadParameter("It must end in .nii.gz or .nii.", param_hint="--out")
    if out.exists() and any(out.samefile(path) for path in paths.values()):
        raise typer.BadParameter("It would overwrite an input.", param_hint="--out")
    archive_previous_outputs([out])
    with show_progress() as on_progress:
        stopwatch = Stopwatch(on_progress)
        with stopwatch.time_stage("read"):
            images = {role: read_nifti(path) for role, path in paths.items()}
        with stopwatch.time_stage("load models"):
            from node.models.loading import load_models
            from node.outputs.summary import create_summary
            from pipelines.chain import segmentation

            models = load_models(replace_tumour_model(settings, selection.name), prepared=prepared)
        result = segmentation.segment_images(images, models, stopwatch)
    result = replace(result, findings=(*result.findings, *check_missing_sequences(selection.missing_roles)))
    write_nifti(result.labels, out, result.models["tumour"].note)
    _report_result(create_summary(result, stopwatch), as_json)


def identify_series(dicom_dir: DicomSource, as_json: AsJson = False, config: OptionalConfig = None) -> None:
    """Show which series is T1, T1Gd, T2 and FLAIR, and why. Reads headers only.

    Example: glionode identify exam/ --json
    """
    from node.settings.preferences import build_preferences
    from pipelines.dicom.directory import open_as_directory, read_directory
    from pipelines.identification.exams import group_exams

    with open_as_directory(dicom_dir) as directory:
        content = read_directory(directory)
    for message in content.read_errors:
        print_message(f"Warning: {message}")
    exams = group_exams(content.series, build_preferences(load_optional_settings(config)))
    rows = [
        {
            "exam": exam_number,
            "study_instance_uid": choice.series.header.study_instance_uid,
            "series_instance_uid": choice.series.header.series_instance_uid,
            "series_number": choice.series.header.series_number,
            "description": choice.series.header.description,
            "role": choice.role,
            "selected": choice.selected,
            "reason": choice.reason,
        }
        for exam_number, exam in enumerate(exams, 1)
        for choice in exam.selection.choices
    ]
    if as_json:
        print_json(rows)
        return
    headings = {"exam": "Exam", "series_number": "Series", "description": "Description", "role": "Role"}
    table_rows = [row | {"selected": "yes" if row["selected"] else ""} for row in rows]
    print_table(table_rows, headings | {"selected": "Selected", "reason": "Reason"})


def convert_to_nifti(dicom_dir: DicomSource, out: OutputDirectory, as_json: AsJson = False) -> None:
    """Write one .nii.gz per volume. Series that are not regular volumes are reported and skipped.

    Exits with 3 if nothing could be converted, or a T1, T2 or FLAIR could not.

    Example: glionode convert exam/ --out nifti/
    """
    from pipelines.dicom.directory import open_as_directory, read_directory
    from pipelines.preprocessing.conversion import convert_series

    with show_progress() as on_progress, open_as_directory(dicom_dir) as directory:
        on_progress("convert")
        content = read_directory(directory)
        conversions = convert_series(content.series, out)
    written = [
        {"file": item.file, "series_instance_uid": item.series.header.series_instance_uid}
        for item in conversions
        if item.file
    ]
    if as_json:
        print_json(written)
    elif written:
        print(*(row["file"] for row in written), sep="\n")
    failed = [item for item in conversions if item.error and (item.is_structural or not written)]
    for message in (*content.read_errors, *(item.error for item in conversions if item.error and item not in failed)):
        print_message(f"Warning: {message}")
    if failed or not written:
        raise UnusableInputError(" ".join(item.error for item in failed) or "There is no MR image. Give an MRI.")


def _report_result(summary: ResultSummary, as_json: bool) -> None:
    from node.outputs.summary_reader import read_volumes

    for kind, model in summary.models.items():
        print_message(f"The {kind} model was {model.name}, on {model.device}.")
    for finding in summary.findings or ():
        print_message(f"{'Needs review' if finding.severity == Severity.REVIEW else 'Warning'}: {finding.message}")
    volumes_ml = read_volumes(summary)
    for label in volumes_ml:
        low_ml, high_ml = (getattr(summary, key) for key in label.interval_keys)
        print_message(f"Plausible outlines of {label.name} measure {low_ml:.2f} to {high_ml:.2f} mL.")
    if as_json:
        print_json(summary.to_json())
    else:
        volumes = ", ".join(f"{label.name} {volume_ml:.2f} mL" for label, volume_ml in volumes_ml.items())
        print(f"{volumes} (unverified)" if summary.needs_review else volumes)
