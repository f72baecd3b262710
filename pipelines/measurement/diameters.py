"""Bidimensional diameters: the longest chord inside a lesion in one slice, and the longest perpendicular to it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pipelines.imaging.volume import Array, Volume

_COARSE_DEGREES, _FINE_DEGREES = np.arange(0, 180, 10), np.arange(0, 180, 1)
_COARSE_SAMPLES, _FINE_SAMPLES = 100, 260
_REFINED_SLICE_COUNT = 4
_TIE_RATIO = 0.99


@dataclass(frozen=True, eq=False)
class Diameters:
    """The long and the short axis of a lesion, each as two end points in patient coordinates."""

    long_axis: Array
    short_axis: Array

    @property
    def long_mm(self) -> float:
        return round(float(np.linalg.norm(np.diff(self.long_axis, axis=0))), 1)

    @property
    def short_mm(self) -> float:
        return round(float(np.linalg.norm(np.diff(self.short_axis, axis=0))), 1)


def measure_diameters(lesion: Volume, min_mm: float = 0, *, is_coarse: bool = False) -> Diameters:
    """Return the diameters of `lesion` in the slice where their product is largest.

    A slice in which both reach `min_mm` has priority. With `is_coarse`, the angular step is 10 degrees instead of 1.
    """

    def rank_diameters(diameters: Diameters) -> tuple[bool, float]:
        return diameters.short_mm >= min_mm, diameters.long_mm * diameters.short_mm

    indices = np.flatnonzero(lesion.array.any(axis=(1, 2))).tolist()
    coarse = {index: measure_slice_diameters(lesion, index, _COARSE_DEGREES, _COARSE_SAMPLES) for index in indices}
    best = sorted(indices, key=lambda index: rank_diameters(coarse[index]))[-_REFINED_SLICE_COUNT:]
    if is_coarse:
        return coarse[best[-1]]
    return max((measure_slice_diameters(lesion, index) for index in best), key=rank_diameters)


def measure_slice_diameters(
    lesion: Volume, index: int, degrees: Iterable[float] = _FINE_DEGREES, sample_count: int = _FINE_SAMPLES
) -> Diameters:
    """Return the diameters of `lesion` in slice `index`, on a grid that is at most about `sample_count` samples wide.

    The slice is rotated to each of `degrees`, so that chords become runs of samples along rows and columns.
    """
    pixels = np.argwhere(lesion.array[index])
    spacing_mm, centre = lesion.grid.spacing_mm[1:], (pixels.min(axis=0) + pixels.max(axis=0)) / 2
    radius_mm = np.linalg.norm((np.abs(pixels - centre) + 0.5) * spacing_mm, axis=1).max()
    step_mm = max(2 * radius_mm / sample_count, spacing_mm.min() / 8)
    size, image = int(2 * radius_mm / step_mm) + 4, Image.fromarray(lesion.array[index].astype(np.uint8))

    def rotate_slice(angle: float) -> tuple[Array, Array]:
        """Return the samples, and the 2x3 matrix from their row and column to those of the slice."""
        cosine, sine = np.cos(np.radians(angle)), np.sin(np.radians(angle))
        steps = np.array([[cosine, sine], [-sine, cosine]]) * step_mm / spacing_mm[:, None]
        offset = centre - steps @ np.full(2, (size - 1) / 2)
        # Pillow uses (x, y) order, with the origin at a pixel corner.
        coefficients = np.column_stack([steps[::-1, ::-1], (offset + 0.5 - steps.sum(axis=1) / 2)[::-1]])
        sampled = image.transform((size, size), Image.Transform.AFFINE, coefficients.ravel().tolist())
        return np.asarray(sampled), np.column_stack([steps, offset])

    def measure_axes(angle: float) -> Diameters:
        sampled, matrix = rotate_slice(angle)
        row, first, stop = _find_longest_run(sampled)
        column, top, bottom = _find_longest_run(np.ascontiguousarray(sampled[:, first:stop].T), required_column=row)
        ends = [(row, first - 0.5), (row, stop - 0.5), (top - 0.5, first + column), (bottom - 0.5, first + column)]
        in_plane = np.array(ends) @ matrix[:, :2].T + matrix[:, 2]
        points = lesion.grid.to_patient(np.column_stack([np.full(4, index), in_plane]))
        return Diameters(points[:2], points[2:])

    lengths = {angle: np.ptp(_find_longest_run(rotate_slice(angle)[0])[1:]) for angle in degrees}
    min_length = _TIE_RATIO * max(lengths.values())
    candidates = (measure_axes(angle) for angle, length in lengths.items() if length >= min_length)
    return max(candidates, key=lambda diameters: diameters.long_mm * diameters.short_mm)


def _find_longest_run(rows: Array, required_column: int | None = None) -> tuple[int, int, int]:
    """Return the row, start and stop of the longest non-zero run. Each of `rows` must begin and end with 0."""
    flat = rows.ravel()
    edges = np.flatnonzero(flat[1:] != flat[:-1]) + 1
    row, starts = np.divmod(edges[::2], rows.shape[1])
    stops = edges[1::2] - row * rows.shape[1]
    lengths = stops - starts
    if required_column is not None:
        lengths *= (starts <= required_column) & (required_column < stops)
    best = lengths.argmax()
    return int(row[best]), int(starts[best]), int(stops[best])
