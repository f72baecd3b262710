"""Arrays that carry their geometry.

Patient space is DICOM's LPS in millimetres. Arrays are indexed (slice, row, column), and every per-axis value of a
grid is in that order.
"""

from dataclasses import dataclass
from itertools import permutations
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Box = tuple[slice, ...]


def parse_orientation(code: str) -> Array:
    """Return one direction column per array axis for `code`, such as "LPS", which lists columns, rows and slices."""
    return np.vstack([np.eye(3), -np.eye(3)])[["LPSRAI".index(letter) for letter in reversed(code)]].T


# The orientation of axial DICOM series, and of BraTS until 2023.
AXIAL_LPS = parse_orientation("LPS")
# NIfTI files and nibabel give positions in RAS.
RAS_TO_LPS = np.diag([-1, -1, 1, 1])


def compose_matrix(linear: Array, offset: Array) -> Array:
    """Return the 4x4 matrix that applies the 3x3 matrix `linear` and then adds `offset`."""
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = linear, offset
    return matrix


def transform_points(matrix: Array, points: Array) -> Array:
    """Apply the 4x4 `matrix` to `points` of shape (..., 3)."""
    return np.asarray(points @ matrix[:3, :3].T + matrix[:3, 3])


def get_bounding_box(mask: Array, margin: int = 0) -> Box:
    """Return the bounding box of the non-empty `mask`, enlarged by `margin` voxels and clipped to the array."""
    box = []
    for axis, size in enumerate(mask.shape):
        indices = np.flatnonzero(mask.any(axis=tuple(other_axis for other_axis in range(3) if other_axis != axis)))
        box.append(slice(max(int(indices[0]) - margin, 0), min(int(indices[-1]) + 1 + margin, size)))
    return tuple(box)


@dataclass(frozen=True, eq=False)
class Grid:
    """The shape of a 3D array and its position in patient space."""

    shape: tuple[int, ...]
    affine: Array
    """The 4x4 matrix from an array index to the patient position of that voxel's centre."""

    @classmethod
    def from_steps(cls, shape: tuple[int, ...], steps: Array, origin: Array) -> Self:
        """Return a grid of `shape` at `origin`. Each column of `steps` is the step vector of one array axis."""
        return cls(tuple(int(size) for size in shape), compose_matrix(steps, origin))

    @property
    def spacing_mm(self) -> Array:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def extent_mm(self) -> Array:
        return np.asarray(self.spacing_mm * self.shape)

    @property
    def directions(self) -> Array:
        """A matrix with one unit column vector per array axis."""
        return np.asarray(self.affine[:3, :3] / self.spacing_mm)

    @property
    def voxel_ml(self) -> float:
        return float(abs(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def centre(self) -> Array:
        return self.to_patient((np.array(self.shape) - 1) / 2)

    @property
    def cosines(self) -> Array:
        """The direction cosines as in ImageOrientationPatient: along a row, then down a column."""
        return np.concatenate([self.directions[:, 2], self.directions[:, 1]])

    @property
    def slice_positions(self) -> Array:
        return self.to_patient(np.arange(self.shape[0])[:, None] * [1, 0, 0])

    def to_patient(self, indices: Array) -> Array:
        """Convert array `indices` to patient positions."""
        return transform_points(self.affine, indices)

    def to_index(self, points: Array) -> Array:
        """Convert the patient positions `points` to fractional array indices."""
        return transform_points(np.linalg.inv(self.affine), points)

    def matches(self, other: Grid) -> bool:
        """Return whether `other` has the same shape and, within 0.001, the same affine."""
        return self.shape == other.shape and bool(np.allclose(self.affine, other.affine, atol=1e-3))

    def crop(self, box: Box) -> Grid:
        """Return the grid of the voxels in `box`, which may extend beyond this grid."""
        shape = tuple(bounds.stop - bounds.start for bounds in box)
        return Grid.from_steps(shape, self.affine[:3, :3], self.to_patient(np.array([bounds.start for bounds in box])))

    def with_spacing(self, spacing_mm: float | Array) -> Grid:
        """Return a grid with the same field of view and axes, and the voxel size `spacing_mm`."""
        shape = np.maximum(np.round(self.extent_mm / spacing_mm), 1).astype(int)
        steps = self.directions * spacing_mm
        return Grid.from_steps(tuple(shape), steps, self.centre - steps @ ((shape - 1) / 2))

    def find_axis_order(self, directions: Array = AXIAL_LPS) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the transposition, and the flips after it, that bring the array axes nearest to `directions`."""
        cosines = directions.T @ self.directions
        order = max(permutations(range(3)), key=lambda axes: float(np.abs(cosines[range(3), axes]).sum()))
        return order, tuple(axis for axis in range(3) if cosines[axis, order[axis]] < 0)

    def reorder_axes(self, order: tuple[int, ...], flips: tuple[int, ...]) -> Grid:
        """Return the grid after transposing its axes to `order` and then reversing the axes in `flips`."""
        shape = tuple(self.shape[axis] for axis in order)
        steps, origin = self.affine[:3, list(order)].copy(), self.affine[:3, 3].copy()
        for axis in flips:
            origin += steps[:, axis] * (shape[axis] - 1)
            steps[:, axis] *= -1
        return Grid.from_steps(shape, steps, origin)


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D array on a grid of the same shape."""

    array: Array
    grid: Grid

    def __post_init__(self) -> None:
        if self.array.shape != self.grid.shape:
            raise ValueError(f"array.shape={self.array.shape} does not match grid.shape={self.grid.shape}.")

    def with_array(self, array: Array) -> Volume:
        """Return a volume with `array` on the same grid."""
        return Volume(array, self.grid)

    def compact_dtype(self) -> Volume:
        """Return the volume as int16 if that is lossless, which halves the size of most MR images."""
        integers = self.array.astype(np.int16)
        return self.with_array(integers) if np.array_equal(integers, self.array) else self

    def crop(self, box: Box) -> Volume:
        """Return a view of the voxels in `box`."""
        return Volume(self.array[box], self.grid.crop(box))

    def reorient(self, directions: Array = AXIAL_LPS) -> Volume:
        """Transpose and flip the axes to be nearest to `directions`. Each voxel keeps its value and position."""
        order, flips = self.grid.find_axis_order(directions)
        return Volume(np.flip(self.array.transpose(order), flips), self.grid.reorder_axes(order, flips))

    def reorient_like(self, reference: Volume) -> Volume:
        """Invert `reorient`: return the volume on the exact grid of `reference`, which must cover the same voxels."""
        return reference.with_array(self.reorient(reference.grid.directions).array)

    def get_nonzero_ml(self) -> float:
        """Return the total volume of the nonzero voxels."""
        return int(np.count_nonzero(self.array)) * self.grid.voxel_ml
