"""Commands that create, check and run a node."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from node.cli.console import (
    DEFAULT_CONFIG,
    AsJson,
    Config,
    check_directory_empty,
    open_site,
    print_json,
    print_message,
    print_table,
    print_value,
    run_command,
    show_progress,
)
from node.cli.model_options import parse_device
from node.cli.models import install_published_model


def init_site(
    directory: Annotated[Path, typer.Argument(file_okay=False, help="The node's directory, created if needed.")],
    offline: Annotated[bool, typer.Option("--offline", help="Use the models that ship with glionode.")] = False,
    as_json: AsJson = False,
) -> None:
    """Install HD-BET and HD-GLIO, write a configuration file and create the database and the first user.

    Example: glionode init my-node --offline
    """
    from node.admin.setup import INITIAL_USER_NAME, create_site
    from node.settings import load_settings

    config, password = create_site(
        directory, None if offline else lambda name: install_published_model(name, load_settings(None).models)
    )
    print_value("config", config, as_json)
    if password:
        print_message(
            f"Log in to the web app as {INITIAL_USER_NAME}. The password, which is not shown again: {password}"
        )
    print_message(f"Add your PACS under [[destinations]] in that file, then run: glionode serve --config {config}")


def start_node(config: Config = DEFAULT_CONFIG) -> None:
    """Run the node: receive exams, segment them, and send the results. Ctrl-C or SIGTERM stops it cleanly.

    Example: glionode serve --config my-node/glionode.toml
    """

    stop_event, site = _create_stop_event(), open_site(config)

    from node.runtime import service

    _run_and_exit(partial(service.run_node, site, stop_event))


def start_worker(
    device: Annotated[str | None, typer.Option(help="Overrides the configured device: cpu, cuda, cuda:1.")] = None,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Process exams for a node, on its machine or on another that shares its data_dir and its PostgreSQL database.

    Example: glionode worker --device cuda:1
    """

    if device:
        os.environ["GLIONODE_MODELS__DEVICE"] = parse_device(device)
    stop_event, site = _create_stop_event(), open_site(config)

    from node.runtime import service

    _run_and_exit(partial(service.run_worker, site, stop_event))


def _run_and_exit(service: Callable[[], None]) -> None:
    """Run `service`, then exit without joining threads. A blocked step resumes at the next start."""
    exit_code = run_command(service)
    logging.shutdown()
    os._exit(exit_code)


def diagnose_site(as_json: AsJson = False, config: Config = DEFAULT_CONFIG) -> None:
    """Check the configuration, disk, database, GPU, models, destinations and archive. Exits with 1 if any fails.

    Example: glionode doctor --config my-node/glionode.toml
    """

    site = open_site(config)
    with show_progress() as on_progress:
        from node.monitoring.doctor import run_diagnostics

        rows = list(run_diagnostics(site, on_progress))
    if as_json:
        print_json(rows)
    else:
        table_rows = [row | {"ok": "ok" if row["ok"] else "FAILED"} for row in rows]
        print_table(table_rows, {"check": "Check", "ok": "", "detail": ""})
    if not all(row["ok"] for row in rows):
        raise typer.Exit(1)


def start_demo(
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="A new directory. [default: ./glionode-demo]")
    ] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Keep the web app running afterwards.")] = False,
    as_json: AsJson = False,
) -> None:
    """Send three visits of a synthetic patient through a node to a stand-in PACS, all on this machine.

    Example: glionode demo --serve
    """
    check_directory_empty(out, "--out")
    for name in [name for name in os.environ if name.upper().startswith("GLIONODE_")]:
        del os.environ[name]  # a real node's settings would put the synthetic patient in its database and its PACS
    names = (Path("glionode-demo" if number == 1 else f"glionode-demo-{number}") for number in count(1))
    directory = out or next(name for name in names if not name.exists())
    with ExitStack() as stack:
        with show_progress() as on_progress:
            on_progress("Starting")

            from node.demo.run import run_demo

            logging.getLogger("node").setLevel(logging.WARNING)
            demo = stack.enter_context(run_demo(directory, on_progress))
        if as_json:
            print_json(demo.visits)
        else:
            headings = {"date": "Visit", "ce_ml": "CE mL", "true_ce_ml": "true", "ne_ml": "NE mL", "true_ne_ml": "true"}
            print_table(demo.visits, headings | {"suggestion": "Suggestion", "picture": "Picture"})
        for warning in dict.fromkeys(warning for visit in demo.visits for warning in visit["warnings"]):
            print_message(f"Warning: {warning}")
        print_message(f"The objects that the PACS received are in {directory / 'pacs'}.")
        print_message(f"Try: glionode volumes DEMO-1 --config {directory / 'node' / 'glionode.toml'}")
        if serve:
            sys.stdout.flush()
            stop_event = _create_stop_event()
            print_message(f"Open {demo.create_login()}. Ctrl-C stops the demo.")
            stop_event.wait()


def _create_stop_event() -> threading.Event:
    """Return an event that SIGINT and SIGTERM set."""
    stop_event = threading.Event()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: stop_event.set())
    return stop_event
