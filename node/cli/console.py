"""Console output: data goes to stdout and messages to stderr.

Text from DICOM headers is sanitised, so that it is never interpreted as markup, an escape sequence or a formula.
"""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from node.outputs.tables import format_cell
from pipelines.errors import GlionodeError, UnusableInputError

if TYPE_CHECKING:
    from node.site import Site

type Row = Mapping[str, Any]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Config = Annotated[Path, typer.Option("--config", dir_okay=False, help="The node's configuration file.")]
PatientId = Annotated[str, typer.Argument(help="As in the DICOM header.")]
Issuer = Annotated[str | None, typer.Option(help='The issuer of the ID, where several use it; "" for none.')]
DEFAULT_CONFIG = Path("glionode.toml")
EXAM_HEADINGS = {"exam": "Exam", "patient_id": "Patient ID", "date": "Date", "state": "State"}
EXAM_HEADINGS |= {"ce_ml": "CE mL", "ne_ml": "NE mL", "reason": "Reason"}


def print_message(message: str) -> None:
    """Print the sanitised `message` to stderr."""
    print(format_cell(message), file=sys.stderr)


def run_command(command: Callable[[], object]) -> int:
    """Call `command` and return the exit code. An error that the user can fix is printed without a traceback."""
    try:
        command()
    except GlionodeError as error:
        print_message(f"Error: {error}")
        return 3 if isinstance(error, UnusableInputError) else 1
    except OSError as error:
        print_message(f"Error: {error}. Check the path, its permissions and the free space.")
        return 1
    except UnicodeEncodeError as error:
        if error.reason != "surrogates not allowed":  # Python represents undecodable bytes as surrogates
            raise
        print_message("Error: An argument or file name is not UTF-8. Set the terminal to UTF-8, or rename the file.")
        return 3
    except Exception as error:
        from db.database import is_outage

        if not is_outage(error):
            raise
        cause = getattr(error, "orig", error)
        print_message(f"Error: The database failed: {cause}. Check its server and disk, and try again.")
        return 1
    return 0


def check_option_dependency(option: str, is_given: bool, required_option: str, value: object) -> None:
    """Raise a usage error if `option` is given but `required_option`, whose value is `value`, is not."""
    if is_given and not value:
        raise typer.BadParameter(f"It requires {required_option}.", param_hint=option)


def check_directory_empty(directory: Path | None, option: str) -> None:
    """Raise a usage error for `option` if `directory` exists and is not an empty directory."""
    if directory and directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise typer.BadParameter("It must be a new or empty directory.", param_hint=option)


def archive_previous_outputs(outputs: list[Path]) -> None:
    """Move existing `outputs` to a timestamped directory, so that a failed run leaves no stale result."""
    if existing := [path for path in outputs if path.exists()]:
        directory = existing[0].with_name(f"before-{datetime.now():%Y-%m-%d-%H%M%S-%f}")
        directory.mkdir()
        for path in existing:
            path.rename(directory / path.name)
        print_message(f"Moved the earlier result to {directory}.")


def print_value(name: str, value: object, as_json: bool) -> None:
    """Print `value`, or with `as_json` an object that has it under `name`."""
    print(json.dumps({name: value}, default=str) if as_json else value)


def print_json(data: object) -> None:
    """Print `data` as indented JSON."""
    print(json.dumps(data, indent=2, default=str))


def print_table(rows: Sequence[Row], headings: Mapping[str, str]) -> None:
    """Print `rows` as a table. `headings` maps the keys to show to their column titles."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = (
        Column(title, justify="right" if key.endswith(("_ml", "_percent")) else "left", overflow="fold")
        for key, title in headings.items()
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        values = (row[key] for key in headings)
        table.add_row(*(f"{value:.2f}" if isinstance(value, float) else format_cell(value) for value in values))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000).print(table)


@contextmanager
def show_progress() -> Iterator[Callable[[str], None]]:
    """Yield a callback that shows a progress message: beside a spinner in a terminal, otherwise on a new line."""
    if not sys.stderr.isatty():
        yield print_message
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as spinner:
        yield lambda message: spinner.update(Text(format_cell(message)))


def open_site(config: Path) -> Site:
    """Open the site that the file `config` describes. The database libraries are imported on this first use."""
    from node.site import Site

    return Site.open(config)
