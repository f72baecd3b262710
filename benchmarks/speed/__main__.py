"""python -m benchmarks.speed [PART ...]. docs/benchmarks.md gives the method of each part."""

import argparse
import compileall
import json
import sys
import time
import traceback
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from benchmarks.speed.inputs import Inputs
from tests.support.environment import ROOT

DEFAULT_PARTS = ("receive", "convert", "delivery", "commands", "pages", "chain", "uploads", "directories")
OPTIONAL_PARTS = ("registration", "networks")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"by default {', '.join(DEFAULT_PARTS)}; also {', '.join(OPTIONAL_PARTS)}"
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON per table, in place of Markdown")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for the part networks")
    options, failed = parser.parse_args(arguments), []
    if unknown := set(options.parts) - {*DEFAULT_PARTS, *OPTIONAL_PARTS}:
        parser.error(f"there is no part {min(unknown)}")
    for package in ("pipelines", "db", "node"):  # as pip does, and has done for the other programs
        compileall.compile_dir(ROOT / package, quiet=1)
    tables = sys.stdout  # nnU-Net prints when it is imported
    with TemporaryDirectory(prefix="glionode-speed-") as directory, redirect_stdout(sys.stderr):
        inputs = Inputs(Path(directory), options.device)
        for part in options.parts or DEFAULT_PARTS:
            start = time.perf_counter()
            try:
                with TemporaryDirectory(dir=directory) as work_directory:
                    for table in import_module(f"benchmarks.speed.{part}").run_benchmark(inputs, Path(work_directory)):
                        text = json.dumps({"part": part} | asdict(table)) if options.json else str(table)
                        print(text, file=tables, flush=True)
            except Exception, pytest.skip.Exception, pytest.fail.Exception:  # noqa: BLE001 - the others still count
                traceback.print_exc()
                failed.append(part)
            status = "failed" if part in failed else "ended"
            print(f"{part} {status} after {time.perf_counter() - start:.0f} s\n", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
