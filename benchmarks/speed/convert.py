"""UPENN's four series from their directories to volumes, beside dicom2nifti."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.inputs import Inputs
from benchmarks.speed.tables import Table
from benchmarks.speed.usage import time_program

_METHODS = {"dicom2nifti": "dicom2nifti, to .nii.gz", "memory": "glionode, in memory", "files": "glionode, to .nii.gz"}


def run_benchmark(inputs: Inputs, work_directory: Path) -> Iterator[Table]:
    script = sys.executable, "-m", "benchmarks.speed.scripts.convert"
    runs = {method: time_program(*script, method, work_directory, *inputs.series_directories) for method in _METHODS}
    rows = [
        {"Converter": _METHODS[method], "Seconds": float(usage.output), "Peak GB": usage.peak_gb}
        | {"Times as fast": float(runs["dicom2nifti"].output) / float(usage.output)}
        for method, usage in runs.items()
    ]
    yield Table("Converting four series", rows, "Headers and geometry checks are included, imports are not.")
