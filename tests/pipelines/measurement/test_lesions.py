import numpy as np
import pytest

from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume
from pipelines.measurement.lesions import find_components, measure_lesions
from pipelines.vocabulary import Label
from tests.pipelines.measurement.spheres import GRID, MIDLINE, create_spheres


@pytest.mark.slow
def test_measure_lesions_distinguishes_thin_rim_from_measurable_nodule():
    tube = create_spheres((20, 20, 18))
    tube.array[:] = tube.array[22]
    (rim,) = measure_lesions(tube, Label.CE, MIDLINE)
    assert not rim.is_measurable
    assert (rim.volume_ml, rim.long_mm, rim.short_mm) == pytest.approx((11.1, 18.9, 3), abs=0.3)
    lesions = measure_lesions(create_spheres((-20, 6), (20, 4), (0, 3.5), (35, 1)), Label.CE, MIDLINE)
    assert [(lesion.side, lesion.is_measurable) for lesion in lesions] == [
        ("right", True),
        ("left", False),
        ("midline", False),
    ]


def test_measure_lesions_adapts_to_thick_slices_and_sagittal_3d_scans():
    thick = create_spheres((0, 5.9), grid=GRID.with_spacing(np.array([6.5, 1, 1])))
    assert not measure_lesions(thick, Label.CE, MIDLINE)[0].is_measurable
    (lesion,) = measure_lesions(create_spheres((0, 9)).reorient(AXIAL_LPS[:, [2, 0, 1]]), Label.CE, MIDLINE)
    assert np.ptp(np.array(lesion.long_axis_lps + lesion.short_axis_lps)[:, 2]) == 0


@pytest.mark.parametrize(
    ("spacing_mm", "axis", "gap_voxels", "expected_count"),
    [
        ((1, 1, 1), 2, 2, 1),
        ((1, 1, 1), 2, 3, 2),
        ((3, 0.5, 0.5), 2, 6, 1),
        ((3, 0.5, 0.5), 2, 7, 2),
        ((3, 1, 1), 0, 1, 2),
    ],
)
def test_find_components_splits_at_gap_threshold(spacing_mm, axis, gap_voxels, expected_count):
    array = np.full((12, 12, 12), Label.CE, np.uint8)
    np.moveaxis(array, axis, 0)[2 : 2 + gap_voxels] = 0
    grid = Grid.from_steps(array.shape, AXIAL_LPS * spacing_mm, np.zeros(3))
    assert len(find_components(Volume(array, grid), Label.CE)) == expected_count
