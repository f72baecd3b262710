"""Conversion of DICOM series to NIfTI files."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from pipelines.dicom.pixels import read_volume
from pipelines.dicom.series import DicomSeries, Stack
from pipelines.errors import UnusableInputError
from pipelines.identification.weighting import classify_weighting, get_series_name
from pipelines.imaging.nifti import write_nifti
from pipelines.vocabulary import Role


@dataclass(frozen=True, eq=False)
class Conversion:
    """The outcome of converting one volume: the written `file`, or an `error`."""

    series: DicomSeries
    file: Path | None
    error: str = ""
    is_structural: bool = False


def convert_series(series: Sequence[DicomSeries], directory: Path) -> list[Conversion]:
    """Write each volume of `series` to a new file in `directory`, and return one outcome per volume."""
    paths: dict[Stack, Path] = {}
    for stack in (stack for member in series for stack in member.stacks):
        stem = _format_file_stem(stack)
        candidates = (directory / f"{stem}{f'-{index}' if index > 1 else ''}.nii.gz" for index in count(1))
        paths[stack] = next(path for path in candidates if path not in paths.values() and not path.exists())
    with ThreadPoolExecutor(2) as executor:  # reading overlaps with compression
        conversions = list(executor.map(_convert_stack, paths, paths.values()))
    for member in series:
        if not member.stacks and member.header.is_colour:
            conversions.append(Conversion(member, None, f"Series {member.title} is a colour image, not an MR volume."))
    return conversions


def _format_file_stem(stack: Stack) -> str:
    parts = [str(stack.series.header.series_number or ""), get_series_name(stack)[:64]]
    if len({sibling.contrast.echo_ms for sibling in stack.series.stacks}) > 1:
        parts.append(f"TE{stack.contrast.echo_ms or 0:g}")
    if stack.contrast.component != "magnitude":
        parts.append(stack.contrast.component)
    return re.sub(r"\W+", "_", " ".join(parts)).strip("_") or "series"


def _convert_stack(stack: Stack, path: Path) -> Conversion:
    try:
        volume = read_volume(stack)
    except UnusableInputError as error:
        return Conversion(stack.series, None, str(error), classify_weighting(stack).role is not Role.OTHER)
    write_nifti(volume.compact_dtype(), path)
    return Conversion(stack.series, path)
