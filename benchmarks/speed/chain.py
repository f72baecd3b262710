"""From UPENN's directory to SEG and SR with networks of HD-BET's and HD-GLIO's sizes, beside the stock packages."""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window

from benchmarks.speed.inputs import Inputs
from benchmarks.speed.tables import Row, Table
from benchmarks.speed.usage import Usage, time_program
from benchmarks.speed.weights import HD_BET_PATCH, write_hd_bet_sized, write_hd_glio_sized
from node.models.loading import load_brain_model, load_tumour_model
from node.settings import ModelSettings
from pipelines.chain.segmentation import Models, segment_images
from pipelines.dicom.pixels import read_volume
from pipelines.imaging.nifti import write_nifti
from pipelines.imaging.volume import Volume, get_bounding_box
from pipelines.stopwatch import Stopwatch

_MIRROR_COUNT = 8


def run_benchmark(inputs: Inputs, work_directory: Path) -> Iterator[Table]:
    images = {role: read_volume(stack) for role, stack in inputs.stacks.items()}
    offline = ModelSettings(brain="deepbet", device="cpu")
    reference = segment_images(
        images, Models(load_brain_model(offline), load_tumour_model(offline, "compact")), Stopwatch()
    )
    for kind, mask in {"brain": reference.brain, "tumour": reference.aligned_labels}.items():
        write_nifti(mask.with_array(mask.array.astype(np.uint8)), work_directory / f"{kind}.nii.gz")
    options = (
        "--brain-model",
        write_hd_bet_sized(work_directory),
        "--model",
        write_hd_glio_sized(work_directory),
        "--device",
        "cpu",
    )
    script = sys.executable, "-m", "benchmarks.speed.scripts.glionode_chain", work_directory
    glionode_usage = time_program(
        *script, "process", inputs.upenn.directory, "--out", work_directory / "ours", *options
    )
    glionode_passes, result = (
        _parse_last_line(glionode_usage),
        json.loads((work_directory / "ours" / "result.json").read_text()),
    )
    script = sys.executable, "-m", "benchmarks.speed.scripts.stock_chain", work_directory
    stock = time_program(*script, *inputs.series_directories, "--models", work_directory, HOME=str(work_directory))
    stages, passes_s = _parse_last_line(stock)["timings_s"], _parse_last_line(stock)["passes_s"]
    stock_passes = {kind: len(passes) for kind, passes in passes_s.items()}

    brain_passes = _MIRROR_COUNT * sum(map(_count_hd_bet_tiles, images.values()))
    default_passes = {"brain": brain_passes, "tumour": _MIRROR_COUNT * stock_passes["tumour"]}
    extra_s = sum((default_passes[kind] - stock_passes[kind]) * mean(passes_s[kind]) for kind in passes_s)
    extra_s += (len(images) - 1) * (stages["strip skull"] - sum(passes_s["brain"]))
    rows = [
        _create_row(
            "glionode, at its defaults", glionode_passes, glionode_usage.seconds, glionode_usage.peak_gb, glionode_usage
        ),
        _create_row("Stock, set alike", stock_passes, stock.seconds, stock.peak_gb, glionode_usage),
        _create_row(
            "Stock, at its defaults (calculated)", default_passes, stock.seconds + extra_s, None, glionode_usage
        ),
    ]
    note = (
        f"The last row is scaled from the second, where a pass took {mean(passes_s['brain']):.1f} s for the brain "
        f"and {mean(passes_s['tumour']):.1f} s for the tumour."
    )
    yield Table("From a DICOM directory to SEG and SR", rows, note)
    rows = [
        {"Stage": stage, "glionode, s": seconds, "Stock, s": stages.get(stage)}
        for stage, seconds in result["timings_s"].items()
    ]
    yield Table("The same, by stage", rows)


def _parse_last_line(usage: Usage) -> dict[str, Any]:
    return json.loads(usage.output.splitlines()[-1])


def _create_row(name: str, passes: dict[str, int], seconds: float, peak_gb: float | None, glionode_usage: Usage) -> Row:
    counts = {"Brain passes": passes["brain"], "Tumour passes": passes["tumour"]}
    return {
        "Chain": name,
        **counts,
        "Seconds": seconds,
        "Peak GB": peak_gb,
        "Times glionode's": seconds / glionode_usage.seconds,
    }


def _count_hd_bet_tiles(image: Volume) -> int:
    size = image.crop(get_bounding_box(image.array != 0)).reorient().grid.extent_mm.round()
    return math.prod(map(len, compute_steps_for_sliding_window(np.maximum(size, HD_BET_PATCH), HD_BET_PATCH, 0.5)))
