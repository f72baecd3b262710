import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from pipelines.imaging.nifti import read_nifti
from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume
from pipelines.measurement.diameters import measure_diameters, measure_slice_diameters
from pipelines.measurement.lesions import find_components
from pipelines.vocabulary import Label
from tests.support.environment import get_public_data


def sample_mask(mask, indices):
    """Return the nearest voxels of `mask` at `indices`, whose last axis has length 3."""
    return ndimage.map_coordinates(mask.array, np.moveaxis(indices, -1, 0), order=0, mode="grid-constant")


def are_chords_inside(mask, starts, ends, tolerance_mm=0.0, stride=1):
    """Return whether each chord from `starts` to `ends` is in `mask`, testing every `stride`-th sample."""
    fractions = np.linspace(0.004, 0.996, 160)[::stride, None, None]
    indices = mask.grid.to_index(starts + fractions * (ends - starts))
    shifts_mm = {-tolerance_mm, 0, tolerance_mm}
    offsets = np.array([(0, row, column) for row in shifts_mm for column in shifts_mm]) / mask.grid.spacing_mm
    return np.any([sample_mask(mask, indices + offset) for offset in offsets], axis=0).all(axis=0)


def find_longest_chord_mm(mask, index):
    """Return the length of the longest chord between two border pixel centres of slice `index`, by brute force."""
    plane = mask.array[index]
    border = np.argwhere(plane & ~ndimage.binary_erosion(plane))
    points = mask.grid.to_patient(np.column_stack([np.full(len(border), index), border]))
    first, second = np.triu_indices(len(points))
    lengths = np.linalg.norm(points[first] - points[second], axis=1)
    for batch in np.array_split(np.argsort(-lengths), len(lengths) // 2000 + 1):
        candidates = batch[are_chords_inside(mask, points[first[batch]], points[second[batch]], stride=16)]
        if (is_inside := are_chords_inside(mask, points[first[candidates]], points[second[candidates]])).any():
            return lengths[candidates][is_inside].max()
    raise AssertionError(f"No chord is inside the component in slice {index}.")


@pytest.mark.slow
def test_diameters_match_brute_force_on_postoperative_lesions():
    checked_count = 0
    for path in sorted(get_public_data("postop_masks").iterdir()):
        components = find_components(read_nifti(path), Label.CE)[:2]
        for mask in (component.mask for component in components if not component.is_subthreshold):
            diameters, grid = measure_diameters(mask), mask.grid
            axes = np.array([diameters.long_axis, diameters.short_axis])
            assert are_chords_inside(mask, axes[:, 0], axes[:, 1], tolerance_mm=0.3).all()
            long_line, short_line = np.diff(axes, axis=1)[:, 0]
            assert abs(long_line @ short_line) < 0.01 * diameters.long_mm
            index = round(grid.to_index(diameters.long_axis[0])[0])
            # The measured chords end at pixel edges, so they exceed the brute-force ones by about one pixel diagonal.
            expected, pixel_mm = find_longest_chord_mm(mask, index), np.hypot(*grid.spacing_mm[1:])
            assert 0.98 * expected <= diameters.long_mm <= expected + 1.5 * pixel_mm
            starts = diameters.long_axis[0] + np.linspace(0.02, 0.98, 40)[:, None] * long_line
            steps = np.arange(0, 80, 0.1)[:, None, None] * short_line / np.linalg.norm(short_line)

            step_counts = sum(sample_mask(mask, grid.to_index(starts + sign * steps)).argmin(0) for sign in (1, -1))
            assert -0.5 <= diameters.short_mm - step_counts.max() / 10 <= 1.5
            indices = np.flatnonzero(mask.array.any(axis=(1, 2)))
            per_slice = (measure_slice_diameters(mask, index, range(0, 180, 3)) for index in indices)
            max_product_mm2 = max(candidate.long_mm * candidate.short_mm for candidate in per_slice)
            assert diameters.long_mm * diameters.short_mm >= 0.95 * max_product_mm2
            checked_count += 1
    assert checked_count == 11


def test_diameters_match_oblique_ellipse_on_anisotropic_pixels():
    grid = Grid.from_steps((3, 90, 60), AXIAL_LPS * [5, 0.5, 0.8], np.array([-24.0, -22, -5]))
    points = grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1)) @ Rotation.from_euler("z", 0.5).as_matrix()
    diameters = measure_diameters(Volume(np.linalg.norm(points[..., :2] / [15, 10], axis=-1) <= 1, grid))
    assert (diameters.long_mm, diameters.short_mm) == pytest.approx((30, 20), abs=0.6)
