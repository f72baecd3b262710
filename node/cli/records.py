"""Commands that read and change a node's records. They work whether or not the node is running."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from db.states import ExamState
from node.cli.console import (
    DEFAULT_CONFIG,
    EXAM_HEADINGS,
    AsJson,
    Config,
    Issuer,
    PatientId,
    check_option_dependency,
    open_site,
    print_json,
    print_message,
    print_table,
)
from node.outputs.tables import format_cell, write_csv
from pipelines.vocabulary import REPORTED_LABELS, TUMOUR_LABELS

ExamId = Annotated[int, typer.Argument(min=1, max=2**31 - 1, help="The exam's number, as `status` shows it.")]


def list_volumes(
    patient_id: PatientId,
    issuer: Issuer = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw the curves to a .png, .svg or .pdf.")] = None,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """List a patient's volumes by date, in mL, with their changes and the suggested response.

    Example: glionode volumes 12345 --plot curves.png
    """
    from node.records.views.listings import load_volume_history
    from node.records.views.rows import VOLUME_COLUMNS

    if as_json and as_csv:
        raise typer.BadParameter("Give --json or --csv, not both.")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("It must end in .png, .svg or .pdf.", param_hint="--plot")
    listing = load_volume_history(open_site(config), patient_id, issuer)
    if as_json:
        print_json(listing.rows)
    elif as_csv:
        write_csv(listing.rows, VOLUME_COLUMNS, sys.stdout)
    else:
        _print_volumes(listing.rows)
    for gap in listing.gaps:
        print_message(gap)
    if plot:
        from pipelines.plotting.curves import create_curve_figure

        figure = create_curve_figure(list(listing.history.assessments.values()), listing.history.events, (10, 6))
        figure.savefig(plot, dpi=150)


def _print_volumes(rows: list[dict[str, Any]]) -> None:
    """Print `rows` as a table with percentage changes, followed by the reasons and warnings."""
    headings, cells = {"date": "Date", "exam": "Exam"}, [dict(row) for row in rows]
    for label in (label for label in REPORTED_LABELS if any(row[label.volume_key] is not None for row in rows)):
        headings[label.volume_key] = f"{label.name} mL"
        for reference in ("previous", "baseline", "nadir") if label in TUMOUR_LABELS else ():
            headings[key := f"{label.name.lower()}_from_{reference}_percent"] = f"% on\n{reference}"
            for row in cells:
                row[key] = None if row[key] is None else f"{row[key]:+.1f}"
    print_table(cells, headings | {"suggestion": "Suggestion", "review": "Review", "model": "Model"})
    for row in (row for row in rows if row["suggestion_reason"] and (row is rows[-1] or row["needs_review"])):
        print("", format_cell(f"{row['date']}: {row['suggestion_reason']}"), sep="\n")
    for warning in dict.fromkeys(warning for row in rows for warning in row["warnings"]):
        print(format_cell(f"{', '.join(str(row['date']) for row in rows if warning in row['warnings'])}: {warning}"))


def show_status(
    state: Annotated[ExamState | None, typer.Option(case_sensitive=False, help="Only exams in this state.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**6, help="The number of exams, newest first.")] = 50,
    as_json: AsJson = False,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """List exams with their state, its reason, and their deliveries, and show the node's health.

    Example: glionode status --state held
    """
    from node.monitoring.health import format_health_summary
    from node.records.views.listings import list_exam_rows, list_site_notes

    site = open_site(config)
    rows = list_exam_rows(site, limit, state)
    if as_json:
        print_json(rows)
    else:
        print_table(rows, EXAM_HEADINGS)
    for note in (*list_site_notes(site), *format_health_summary(site)):
        print_message(note)


def reprocess_exams(
    exam: Annotated[
        int | None, typer.Argument(min=1, max=2**31 - 1, help="The exam's number, as `status` shows it.")
    ] = None,
    use: Annotated[
        Literal["first", "latest"] | None,
        typer.Option(help="The copy to use if different images share a UID."),
    ] = None,
    patient: Annotated[str | None, typer.Option(help="Every result of the patient with this ID.")] = None,
    issuer: Issuer = None,
    all_patients: Annotated[bool, typer.Option("--all", help="Every result of every patient.")] = False,
    outdated: Annotated[bool, typer.Option("--outdated", help="Every result that another tumour model made.")] = False,
    send: Annotated[bool, typer.Option("--send", help="Send a cohort's new results too.")] = False,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Schedule a new result for an exam and send it, or for a cohort without sending. Corrections are kept.

    Example: glionode reprocess 17
    """
    from node.review import exam_actions

    if bool(exam) == bool(patient or all_patients or outdated):
        raise typer.BadParameter("Give an exam's number, or else --patient, --all or --outdated.")
    check_option_dependency("--issuer", issuer is not None, "--patient", patient)
    check_option_dependency("--use", use is not None, "an exam's number", exam)
    if exam:
        exam_actions.reprocess_exam(open_site(config), exam, use)
        print_message(f"Exam {exam} is due. `glionode status` shows the progress.")
        return
    patient_key = (patient, issuer) if patient else None
    due_count, corrected_count = exam_actions.reprocess_cohort(
        open_site(config), patient_key, only_outdated=outdated, send=send
    )
    print_message(
        f"{due_count} exams are due, and {corrected_count} corrected ones stay. `glionode status` shows the progress."
    )


def resend_exam(exam: ExamId, config: Config = DEFAULT_CONFIG) -> None:
    """Send an exam's result again, with the same UIDs, to every destination.

    Example: glionode resend 17
    """
    from node.review import exam_actions

    exam_actions.resend_exam(open_site(config), exam)
    print_message(f"Exam {exam} is due. `glionode status` shows the progress.")


def discard_exam(
    exam: ExamId,
    series: Annotated[list[str] | None, typer.Option(help="Only the series with this UID. Repeatable.")] = None,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Remove an exam or some series from a patient's record. The files are kept; sending them again undoes this.

    Example: glionode discard 17
    """
    from node.review import exam_actions

    exam_actions.discard_exam(open_site(config), exam, series or [])
    subject = f"those series of exam {exam}" if series else f"exam {exam}"
    print_message(f"Discarded {subject}. The node replaces or retracts what it sent.")


patients_app = typer.Typer(
    no_args_is_help=True, help="Correct patient identities.\n\nExample: glionode patients move 17 --to 12345"
)


@patients_app.command("move")
def move_exam(
    exam: ExamId,
    to: Annotated[str, typer.Option(help="The correct patient's ID.")],
    issuer: Annotated[str | None, typer.Option(help="The issuer of that ID.")] = None,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Assign an exam to the correct patient, and reprocess it. It is sent only if its images have that ID too.

    Example: glionode patients move 17 --to 12345
    """
    from node.review import exam_actions

    if not to.strip():
        raise typer.BadParameter("It must not be empty.", param_hint="--to")
    exam_actions.move_exam(open_site(config), exam, to.strip(), issuer and issuer.strip())
    print_message(f"Exam {exam} is due. `glionode status` shows the progress.")


@patients_app.command("merge")
def merge_patients(
    patient_id: PatientId,
    into: Annotated[str, typer.Option(help="The ID that the merged patient keeps.")],
    issuer: Issuer = None,
    into_issuer: Issuer = None,
    force: Annotated[bool, typer.Option("--force", help="Merge even if birth date or sex differ.")] = False,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Merge two IDs into one patient with one history. Later exams under either ID join it.

    Example: glionode patients merge EMERGENCY-7 --into 12345
    """
    from node.review import merges

    merges.merge_patients(open_site(config), (patient_id, issuer), (into, into_issuer), force=force)
    print_message("Merged. The node compares the exams again, and reissues the reports that change.")


@patients_app.command("unmerge")
def unmerge_patient(patient_id: PatientId, issuer: Issuer = None, config: Config = DEFAULT_CONFIG) -> None:
    """Undo a merge. Each exam and event returns to its original ID.

    Example: glionode patients unmerge EMERGENCY-7
    """
    from node.review import merges

    merges.unmerge_patient(open_site(config), patient_id, issuer)
    print_message("Unmerged. The node compares the exams again, and reissues the reports that change.")


def list_audit_trail(
    patient: Annotated[str | None, typer.Option(help="Only entries for the patient with this ID.")] = None,
    issuer: Issuer = None,
    limit: Annotated[int, typer.Option(min=1, max=10**6, help="The number of entries, newest first.")] = 50,
    as_json: AsJson = False,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """List the audit trail of accesses and changes.

    Example: glionode audit --patient 12345
    """
    from node.records.lookup import find_patient
    from node.records.views.listings import list_audit_rows

    check_option_dependency("--issuer", issuer is not None, "--patient", patient)
    with open_site(config).database.begin_read() as session:
        rows = list_audit_rows(session, find_patient(session, patient, issuer) if patient else None, limit, None)
    if as_json:
        print_json(rows)
    else:
        print_table(rows, {"at": "UTC", "actor": "Who", "action": "Did", "patient_id": "Patient ID", "detail": ""})
