"""Commands that back up, restore, move and erase stored data."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from node.cli.console import DEFAULT_CONFIG, Config, Issuer, PatientId, open_site, print_message, show_progress


def back_up_site(
    folder: Annotated[Path, typer.Argument(file_okay=False, help="A new directory, or a backup to update.")],
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Copy the database, the images and the results, whether or not the node is running.

    Example: glionode backup /mnt/backup/glionode
    """
    from node.admin.backup import create_backup

    with show_progress() as on_progress:
        create_backup(open_site(config), folder, on_progress)
    print_message(f"Backed up to {folder}. The configuration and the models are not in it.")


def restore_site(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="The backup directory.")],
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Restore a backup into an empty node.

    Example: glionode restore /mnt/backup/glionode
    """
    from node.admin.backup import restore_backup

    with show_progress() as on_progress:
        restore_backup(open_site(config), folder, on_progress)
    print_message("Restored. Unfinished exams and deliveries resume when the node starts.")


def move_database(config: Config = DEFAULT_CONFIG) -> None:
    """Move a stopped node's SQLite database into the empty PostgreSQL database that database_url names.

    Example: glionode move-database --config /etc/glionode/glionode.toml
    """
    from node.admin.transfer import move_database

    with show_progress() as on_progress:
        on_progress("Copying the database")
        directory = move_database(open_site(config))
    print_message(
        f"Moved. Unfinished exams and deliveries resume when the node starts. The SQLite files are in {directory}."
    )


def erase_patient(
    patient_id: PatientId,
    issuer: Issuer = None,
    yes: Annotated[bool, typer.Option("--yes", help="Skip the confirmation.")] = False,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Permanently delete a patient's images, results, events and audit entries.

    Example: glionode erase 12345
    """
    from node.admin.erasure.procedure import Erasure

    erasure = Erasure(open_site(config), patient_id, issuer)
    if not yes:
        if not sys.stdin.isatty():
            raise typer.BadParameter(f"It is required to erase {erasure.describe_scope()}.", param_hint="--yes")
        typer.confirm(f"Erase {erasure.describe_scope()}?", abort=True, err=True)
    uncovered = ["what was sent or exported", "backups, until the next", *erasure.run()]
    print_message(f"Erased {erasure.describe_scope()}. Not covered: {'; '.join(uncovered)}.")
