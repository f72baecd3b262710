import numpy as np
import pytest
import SimpleITK as sitk

from pipelines.imaging.itk import to_itk, to_itk_geometry
from pipelines.imaging.resampling import (
    coarsen_volume,
    compute_coverage_mask,
    regrid_labels,
    resample,
    resample_averaged,
    subdivide_slices,
)
from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume
from pipelines.vocabulary import Label
from tests.support.images import create_noise, create_oblique_grid

FINE_GRID = Grid.from_steps((60, 60, 60), AXIAL_LPS, np.zeros(3))


def create_sphere(centre, radius):
    return np.linalg.norm(np.moveaxis(np.indices(FINE_GRID.shape), 0, -1) - centre, axis=-1) < radius


def centre_grid(grid, centre):
    return Grid.from_steps(grid.shape, grid.affine[:3, :3], grid.affine[:3, 3] + centre - grid.centre)


@pytest.mark.parametrize("shift_mm", np.linspace(0, 6.5, 7))
def test_regrid_labels_preserves_volume_at_any_slice_offset(shift_mm):
    labels = np.where(
        create_sphere((30, 30, 30), 6),
        Label.CE,
        Label.NE * (create_sphere((30, 30, 30), 12) | create_sphere((8, 9, 50), 4)),
    )
    thick = centre_grid(
        create_oblique_grid((16, 110, 110), (6.5, 0.9, 0.9), (8, 0, 3)), FINE_GRID.centre + np.array([0, 0, shift_mm])
    )
    regridded = regrid_labels(Volume(labels.astype(np.uint8), FINE_GRID), thick)
    for label in (Label.CE, Label.NE):
        assert (regridded.array == label).sum() * thick.voxel_ml == pytest.approx(
            (labels == label).sum() / 1000, rel=0.005
        )
    centre = thick.to_patient(np.argwhere(regridded.array == Label.CE).mean(axis=0))
    assert np.linalg.norm(centre - 30) < 1.3


def test_regrid_labels_is_exact_on_reoriented_or_cropped_grid():
    labels = Volume((create_sphere((20, 30, 41), 9) * 2 + create_sphere((40, 20, 20), 5)).astype(np.uint8), FINE_GRID)
    sagittal = labels.reorient(np.diag([1.0, -1, 1])[:, [0, 2, 1]])
    cropped = labels.crop((slice(5, 50),) * 2 + (slice(9, 55),))
    np.testing.assert_array_equal(regrid_labels(cropped, sagittal.grid).array, sagittal.array)


def test_coverage_mask_extends_to_outer_voxel_faces():
    slab = centre_grid(create_oblique_grid((4, 20, 30), (5, 1, 1), (20, 30, 40)), FINE_GRID.centre)
    assert compute_coverage_mask(slab, FINE_GRID).sum() == pytest.approx(20 * 20 * 30, rel=0.003)


def test_coarsen_volume_matches_itk_bin_shrink():
    image = create_noise(create_oblique_grid((7, 13, 23), (3, 0.9, 0.5)))
    image = image.with_array(image.array.astype(np.float32))
    actual, expected = coarsen_volume(image, 2.7), sitk.BinShrink(to_itk(image), [5, 3, 1])
    np.testing.assert_allclose(actual.array, sitk.GetArrayFromImage(expected), rtol=1e-6)
    assert np.concatenate(to_itk_geometry(actual.grid)) == pytest.approx(
        [*expected.GetOrigin(), *expected.GetSpacing(), *expected.GetDirection()]
    )


@pytest.mark.parametrize("axis", range(3))
def test_subdivide_slices_keeps_geometry_and_is_more_accurate_than_linear(axis):
    grid = create_oblique_grid((60, 60, 60), (1, 1, 1))
    wave = Volume((100 + 50 * np.sin(np.indices(grid.shape)[axis] / 4)).astype(np.float32), grid)
    slices = resample_averaged(wave, grid.with_spacing(np.where(np.arange(3) == axis, 6.0, 1.0)), step_mm=1)
    subdivided = subdivide_slices(slices)
    assert subdivided.grid.matches(grid)
    errors = [
        np.abs(resample(volume, grid).array - wave.array)[12:48, 12:48, 12:48].max() for volume in (subdivided, slices)
    ]
    assert errors[0] < 5 < 12 < errors[1]
    assert subdivide_slices(wave) is wave
