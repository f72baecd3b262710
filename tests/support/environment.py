"""Programs and data that some tests need. Elsewhere those tests skip; in CI they fail."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from node.cli.main import app

ROOT = Path(__file__).parents[2]
VENV_BIN = Path(sys.executable).parent


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def get_public_data(name):
    path = Path(os.environ.get("GLIONODE_TEST_DATA") or ROOT.parent / "shared" / "data") / name
    if not path.exists():
        skip_or_fail(f"{name} is not in GLIONODE_TEST_DATA")
    return path


def find_debian_program(name):
    # Not from PATH: pynetdicom installs programs with the names of DCMTK's.
    return shutil.which(name, path="/usr/bin:/usr/sbin:/bin") or skip_or_fail(f"{name} is not installed")


def run_program(*command, **options):
    return subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=900, **options)


def run_glionode(*arguments, **options):
    return run_program(VENV_BIN / "glionode", *arguments, **options)


def invoke_cli(*arguments):
    """Run the CLI in this process. GlionodeError propagates, and a usage error has `exit_code` 2."""
    return CliRunner().invoke(app, [str(part) for part in arguments], catch_exceptions=False)


def wait_until(condition, timeout_s=600):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "condition was not met within timeout_s"
        time.sleep(0.1)
    return value
