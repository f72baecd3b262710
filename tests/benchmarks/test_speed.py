import json
import sys

import pytest

from benchmarks.speed import __main__ as speed
from benchmarks.speed import commands, convert
from benchmarks.speed.tables import Table
from benchmarks.speed.usage import time_program


def test_time_program_sums_memory_of_child_processes():
    code = "import os, time; child = os.fork(); held = b'x' * 10**8; os.wait() if child else time.sleep(1)"
    assert time_program(sys.executable, "-c", code).peak_gb == pytest.approx(0.21, abs=0.02)


def test_main_continues_after_failed_part(monkeypatch, capsys):
    table = Table("Title", [{"Input": "small", "Files": 1200}, {"Input": "large", "Seconds": 12.345}])
    monkeypatch.setattr(speed.compileall, "compile_dir", lambda *_, **__: None)
    monkeypatch.setattr(
        convert, "run_benchmark", lambda *_: [time_program(sys.executable, "-c", "raise SystemExit('no such series')")]
    )
    monkeypatch.setattr(commands, "run_benchmark", lambda *_: [table])
    assert speed.main(["convert", "commands"]) == 1
    printed = capsys.readouterr()
    assert "no such series" in printed.err
    assert "| Input | Files | Seconds |\n|---|---|---|\n| small | 1,200 |  |\n| large |  | 12.3 |" in printed.out
    assert speed.main(["commands", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == table.rows
