"""The entry point of `glionode`, which registers all commands."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from node.cli import evaluate, followup, images, lifecycle, maintenance, models, records, research, users
from node.cli.console import run_command
from node.logs import configure_logging

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("demo")(lifecycle.start_demo)
app.command("init")(lifecycle.init_site)
app.command("serve")(lifecycle.start_node)
app.command("worker")(lifecycle.start_worker)
app.command("doctor")(lifecycle.diagnose_site)
app.command("volumes")(records.list_volumes)
app.command("status")(records.show_status)
app.command("reprocess")(records.reprocess_exams)
app.command("resend")(records.resend_exam)
app.command("discard")(records.discard_exam)
app.command("import")(followup.import_studies)
app.command("fetch")(followup.fetch_priors)
app.command("export")(followup.export_cohort)
app.command("audit")(records.list_audit_trail)
app.command("backup")(maintenance.back_up_site)
app.command("restore")(maintenance.restore_site)
app.command("move-database")(maintenance.move_database)
app.command("erase")(maintenance.erase_patient)
app.command("process")(images.process_dicom)
app.command("segment")(images.segment_nifti)
app.command("identify")(images.identify_series)
app.command("convert")(images.convert_to_nifti)
app.command("evaluate")(evaluate.evaluate)
app.command("synthesize")(research.synthesize)
app.command("train")(research.train)
app.add_typer(models.app, name="models")
app.add_typer(followup.events_app, name="events")
app.add_typer(research.labels_app, name="labels")
app.add_typer(users.app, name="users")
app.add_typer(records.patients_app, name="patients")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from pipelines.provenance import SOFTWARE, SOFTWARE_VERSION

        print(SOFTWARE, SOFTWARE_VERSION)
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A DICOM node for glioma follow-up. For research use; not a medical device.

    Exit codes: 0 done, 1 failed, 2 wrong usage, 3 input held or refused.

    Example: glionode demo
    """


def _skip_final_collection() -> None:
    """Skip the garbage collection at exit, which takes 0.1 s, unless triton would then report leaked objects."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the command line, and exit with its code."""
    # torch reads this at import. Without huge pages, page faults take as long as the inference itself.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    gc.set_threshold(30_000)  # at the default, garbage collection takes as long as loading a page's rows
    atexit.register(_skip_final_collection)
    configure_logging()
    sys.exit(run_command(lambda: app(prog_name="glionode")))
