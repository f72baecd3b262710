"""The commands that need no image, beside the import of torch."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.inputs import Inputs
from benchmarks.speed.tables import Table
from benchmarks.speed.usage import get_median_run, time_glionode, time_program

_RUNS = 3


def run_benchmark(inputs: Inputs, work_directory: Path) -> Iterator[Table]:
    commands = {"`--help`": ("--help",)} | {
        f"`{command[0]}`, {exams:,} exams": (*command, "--config", inputs.get_cohort_config(exams))
        for command in (("volumes", "50"), ("status",))
        for exams in (1_000, 100_000)
    }
    torch = get_median_run(time_program(sys.executable, "-c", "import torch") for _ in range(_RUNS))
    usages = {'`python -c "import torch"`': torch} | {
        name: get_median_run(time_glionode(*command) for _ in range(_RUNS)) for name, command in commands.items()
    }
    rows = [
        {"Command": name, "Seconds": usage.seconds, "Peak GB": usage.peak_gb}
        | {"Times as fast": torch.seconds / usage.seconds}
        for name, usage in usages.items()
    ]
    yield Table("Starting a command", rows, f"The median of {_RUNS} runs.")
    rows = []
    for suffix in ("csv", "parquet"):
        for exams in (1_000, 10_000):
            usage = time_glionode(
                "export", "--out", work_directory / f"{exams}.{suffix}", "--config", inputs.get_cohort_config(exams)
            )
            rows.append({"Format": suffix, "Exams": exams, "Seconds": usage.seconds, "Peak GB": usage.peak_gb})
    yield Table("`export`, by number of exams", rows)
