"""Wall time and peak memory of other processes, from Linux's /proc."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from tests.support.environment import ROOT, VENV_BIN

_SAMPLE_INTERVAL_S = 0.05


@dataclass
class Usage:
    seconds: float = 0.0
    peak_gb: float = 0.0
    output: str = ""


@contextmanager
def monitor_usage(pid: int, *, with_children: bool = True) -> Iterator[Usage]:
    """Measure the duration of the block, and the peak memory of process `pid` and its descendants during it."""
    usage, stop_event = Usage(), threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(_SAMPLE_INTERVAL_S):
            usage.peak_gb = max(usage.peak_gb, _get_resident_gb(_list_process_tree(pid) if with_children else [pid]))

    usage.peak_gb = _get_resident_gb([pid])
    (sampler := threading.Thread(target=sample_memory)).start()
    start = time.perf_counter()
    try:
        yield usage
    finally:
        usage.seconds = time.perf_counter() - start
        stop_event.set()
        sampler.join()


def time_program(*command: object, **environment: str) -> Usage:
    """Run `command` with `environment` and return its usage. Raise RuntimeError if it fails."""
    with TemporaryFile("w+") as output, TemporaryFile("w+") as log:
        options = {"cwd": ROOT, "env": os.environ | environment, "stdout": output, "stderr": log}
        with subprocess.Popen(list(map(str, command)), **options) as process, monitor_usage(process.pid) as usage:
            process.wait()
        output.seek(0), log.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(map(str, command[:4]))} failed: {log.read()[-3000:]}")
        usage.output = output.read()
    return usage


def time_glionode(*arguments: object) -> Usage:
    return time_program(VENV_BIN / "glionode", *arguments)


def get_median_run(runs: Iterable[Usage]) -> Usage:
    """The run that took the median time."""
    ordered = sorted(runs, key=lambda usage: usage.seconds)
    return ordered[len(ordered) // 2]


def _list_process_tree(pid: int) -> list[int]:
    children: list[str] = []
    with suppress(OSError):  # the process has exited
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += (task / "children").read_text().split()
    return [pid, *(member for child in children for member in _list_process_tree(int(child)))]


def _get_resident_gb(pids: Iterable[int]) -> float:
    """Libraries are shared between processes, so mapped files count once."""
    private_kb = files_kb = 0
    for pid in pids:
        with suppress(OSError, KeyError):  # the process has exited
            sizes = dict(re.findall(r"Rss(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
            private_kb, files_kb = (
                private_kb + int(sizes["Anon"]) + int(sizes["Shmem"]),
                max(files_kb, int(sizes["File"])),
            )
    return (private_kb + files_kb) * 1024 / 1e9
