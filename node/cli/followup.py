"""Commands that import priors, manage clinical events and export the cohort."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from node.cli.console import (
    DEFAULT_CONFIG,
    EXAM_HEADINGS,
    AsJson,
    Config,
    Issuer,
    PatientId,
    check_directory_empty,
    check_option_dependency,
    open_site,
    print_json,
    print_message,
    print_table,
    show_progress,
)
from pipelines.dates import DateOrder

Wait = Annotated[bool, typer.Option(help="Wait until the exams are processed. If no node runs, process them.")]
DateOrderOption = Annotated[
    DateOrder | None, typer.Option(case_sensitive=False, help="How to read dates such as 03/04/2025.")
]


def import_studies(
    path: Annotated[Path, typer.Argument(exists=True, help="A directory, searched recursively, or a zip file.")],
    send: Annotated[bool, typer.Option("--send", help="Send the results to the destinations.")] = False,
    brain: Annotated[bool, typer.Option("--brain", help="Process them even if they name another body part.")] = False,
    wait: Wait = True,
    as_json: AsJson = False,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Add studies from files, as priors: their results are not sent.

    Example: glionode import /media/cdrom
    """
    from node.stages.priors.file_import import import_files

    site = open_site(config)
    with show_progress() as on_progress:
        summary = import_files(site, path, on_progress, send=send, is_brain=brain)
        for message in summary.read_errors:
            print_message(f"Warning: {message}")
        print_message(f"Copied {summary.image_count:,} images of {len(summary.study_uids):,} studies.")
        if not wait:
            return
        from node.runtime.foreground import ensure_node_running, wait_for_exams

        with ensure_node_running(site, with_listener=False) as pause:
            exams = wait_for_exams(site, summary.study_uids, pause, on_progress)
    if not exams:
        print_message("No exam was made: the images are rejected, or show another body part. For a brain, add --brain.")
    _report_exams(exams, as_json)


def fetch_priors(
    patient_id: PatientId,
    issuer: Issuer = None,
    wait: Wait = True,
    as_json: AsJson = False,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Retrieve a patient's brain MRI from the archive, as priors: their results are not sent.

    Example: glionode fetch 12345
    """
    from node.stages.priors.retrieval import request_prior_search

    if not patient_id.strip():
        raise typer.BadParameter("It must not be empty.", param_hint="PATIENT_ID")
    site = open_site(config)
    search_id = request_prior_search(site, patient_id.strip(), issuer)
    if not wait:
        print_message("The search is scheduled. `glionode status` shows the progress.")
        return
    with show_progress() as on_progress:
        from node.runtime.foreground import ensure_node_running, wait_for_exams, wait_for_studies

        with ensure_node_running(site, with_listener=True) as pause:
            study_uids, note = wait_for_studies(site, search_id, pause, on_progress)
            exams = wait_for_exams(site, study_uids, pause, on_progress)
    print_message(note if exams else f"The archive has no brain MRI under this ID that is not here already. {note}")
    _report_exams(exams, as_json)


def _report_exams(exams: list[dict[str, object]], as_json: bool) -> None:
    """Print `exams`. Exit with 1 if any has failed, or else with 3 if any is held."""
    if as_json:
        print_json(exams)
    elif exams:
        print_table(exams, EXAM_HEADINGS)
    for state, exit_code in (("failed", 1), ("held", 3)):
        if any(exam["state"] == state for exam in exams):
            raise typer.Exit(exit_code)


def export_cohort(
    out: Annotated[
        Path | None, typer.Option(dir_okay=False, help="A .csv or .parquet file. [default: CSV on stdout]")
    ] = None,
    rows: Annotated[Literal["exams", "lesions"], typer.Option(help="Write a row per exam or per lesion.")] = "exams",
    patient: Annotated[list[str] | None, typer.Option(help="Only the patient with this ID. Repeatable.")] = None,
    issuer: Issuer = None,
    pseudonymise: Annotated[
        bool, typer.Option("--pseudonymise", help="Replace IDs and UIDs, and shift dates.")
    ] = False,
    project: Annotated[str, typer.Option(help="The project name, which determines the pseudonyms.")] = "",
    images: Annotated[
        Path | None, typer.Option(file_okay=False, help="A new directory for stripped images and masks.")
    ] = None,
    accepted: Annotated[bool, typer.Option("--accepted", help="Only images whose result a reader accepted.")] = False,
    as_json: AsJson = False,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Write the cohort as a table, and its images for `train`.

    Example: glionode export --out cohort.parquet --pseudonymise
    """
    from node.outputs.tables import write_csv, write_json, write_parquet
    from node.records.views.cohort import EXAM_TABLE, LESION_TABLE, iterate_subjects
    from node.storage import replace_atomically

    if out and (as_json or out.suffix.lower() not in (".csv", ".parquet")):
        raise typer.BadParameter("It must end in .csv or .parquet, and cannot be used with --json.", param_hint="--out")
    if out and out.exists() and out.stat().st_size and not _is_export(out):
        raise typer.BadParameter("It holds something other than an export. Choose another file.", param_hint="--out")
    check_option_dependency("--project", bool(project), "--pseudonymise", pseudonymise)
    check_option_dependency("--issuer", issuer is not None, "--patient", patient)
    check_option_dependency("--accepted", accepted, "--images", images)
    check_directory_empty(images, "--images")
    site, columns = open_site(config), EXAM_TABLE if rows == "exams" else LESION_TABLE
    cohort = site, patient or [], issuer, project if pseudonymise else None
    table = (
        row
        for subject in iterate_subjects(*cohort)
        for exam in subject.history.exams
        for row in ([subject.to_exam_row(exam)] if rows == "exams" else subject.to_lesion_rows(exam))
    )
    with site.database.begin_write() as session:
        detail = f"{rows}{', pseudonymised' * pseudonymise}{', with images' * bool(images)}"
        site.add_audit_entry(session, "export", None, detail)
    if as_json:
        write_json(table, columns, sys.stdout)
    elif out is None:
        write_csv(table, columns, sys.stdout)
    elif out.suffix.lower() == ".parquet":
        with replace_atomically(out) as path:
            write_parquet(table, columns, path)
    else:
        with replace_atomically(out) as path, path.open("w", encoding="utf-8") as file:
            write_csv(table, columns, file)
    if images:
        from node.admin.dataset_export import write_dataset

        with show_progress() as on_progress:
            subjects = iterate_subjects(*cohort)
            written_count, skipped_count = write_dataset(site, subjects, images, on_progress, accepted_only=accepted)
        print_message(f"Wrote {written_count} cases to {images}, and left out {skipped_count} exams.")


def _is_export(path: Path) -> bool:
    """Return whether the table at `path` is an export to which no column has been added."""
    from node.outputs.tables import read_column_names
    from node.records.views.cohort import EXAM_TABLE, LESION_TABLE

    return {"patient_id", "model_fingerprint"} <= set(read_column_names(path)) <= set(EXAM_TABLE | LESION_TABLE)


events_app = typer.Typer(
    no_args_is_help=True, help="Clinical events.\n\nExample: glionode events add 12345 2025-01-01 radiotherapy-end"
)


@events_app.command("add")
def add_event(
    patient_id: PatientId,
    date: Annotated[str, typer.Argument(help="The date, such as 2025-03-31.")],
    event: Annotated[
        str,
        typer.Argument(
            help="surgery, radiotherapy-end, no-radiotherapy, drug, drug-end, steroids, baseline, diagnosis, disease "
            "or outside-field."
        ),
    ],
    value: Annotated[str, typer.Argument(help="A drug's name, a dose in mg a day, a diagnosis or a disease.")] = "",
    issuer: Issuer = None,
    date_order: DateOrderOption = None,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Record an event, and update the suggestions.

    Example: glionode events add 12345 2025-02-10 steroids 4
    """
    from node.records.lookup import find_patient
    from node.review.events import add_event, parse_event
    from pipelines.dates import parse_date

    parsed, site = parse_event(parse_date(date, date_order), event, value), open_site(config)
    with site.database.begin_read() as session:
        patient = find_patient(session, patient_id, issuer).id
    print_message(f"Recorded as event {add_event(site, patient, parsed)}: {parsed.date}, {parsed.caption}.")


@events_app.command("list")
def list_events(
    patient_id: PatientId, issuer: Issuer = None, as_json: AsJson = False, config: Config = DEFAULT_CONFIG
) -> None:
    """List a patient's events by date.

    Example: glionode events list 12345
    """
    from node.records.views.listings import load_volume_history
    from node.records.views.rows import build_event_rows

    rows = build_event_rows(load_volume_history(open_site(config), patient_id, issuer).history)
    if as_json:
        print_json(rows)
    else:
        print_table(rows, {"number": "Number", "date": "Date", "event": "Event", "value": "Value"})


@events_app.command("remove")
def remove_event(number: Annotated[int, typer.Argument(min=1, max=2**31 - 1)], config: Config = DEFAULT_CONFIG) -> None:
    """Remove an event, by its number in `events list`.

    Example: glionode events remove 3
    """
    from node.review.events import remove_event

    remove_event(open_site(config), number)


@events_app.command("import")
def import_events(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Columns: patient_id, date, event, value.")],
    date_order: DateOrderOption = None,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Record the events in a CSV file. If a row is invalid, none is recorded.

    Example: glionode events import events.csv
    """
    from node.review.events import import_events

    summary = import_events(open_site(config), file, date_order)
    print_message(f"Added {summary.added_count} events; {summary.duplicate_count} were there already.")
    if summary.new_patient_ids:
        print_message(f"Warning: these IDs have no exam yet: {', '.join(summary.new_patient_ids)}.")
