"""The commands that read a directory, on small and large inputs."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.inputs import Inputs
from benchmarks.speed.tables import Table
from benchmarks.speed.usage import time_glionode


def run_benchmark(inputs: Inputs, work_directory: Path) -> Iterator[Table]:
    offline = ("--model", "compact", "--brain-model", "deepbet", "--device", "cpu")
    commands = {
        "identify": ([*inputs.exams, inputs.tenfold], ()),
        "convert": (inputs.exams, ("--out", work_directory / "nifti")),
        "process": (inputs.exams, ("--out", work_directory / "result", *offline)),
    }
    rows = []
    for command, (samples, options) in commands.items():
        for sample in samples:
            usage = time_glionode(command, sample.directory, *options)
            rows.append({"Command": f"`{command}`", **sample.row, "Seconds": usage.seconds, "Peak GB": usage.peak_gb})
    yield Table("Commands on a directory, by size of input", rows, "`process` uses the offline models.")
