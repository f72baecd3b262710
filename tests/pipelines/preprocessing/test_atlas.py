import numpy as np
import pytest

from pipelines.imaging.resampling import resample, sample_points
from pipelines.imaging.volume import Grid, Volume, parse_orientation, transform_points
from pipelines.preprocessing.atlas import MNI152_GRID, compute_atlas_grid
from tests.support.images import create_oblique_grid


def test_atlas_grid_follows_rotated_head(head):
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = create_oblique_grid(degrees=(14, -6, 9)).directions[:, ::-1], (12, -30, 45)
    moved = Volume(head.signal[1] * head.brain, Grid(head.grid.shape, pose @ head.grid.affine))
    grid = compute_atlas_grid(
        resample(moved, Grid.from_steps((220, 240, 200), parse_orientation("LPS"), moved.grid.centre - [100, 120, 110]))
    )
    actual_pose, points = (
        grid.affine @ np.linalg.inv(MNI152_GRID.affine),
        sample_points(Volume(head.brain, head.grid), 500),
    )
    assert grid.voxel_ml == pytest.approx(0.001)
    assert np.linalg.norm(transform_points(actual_pose - pose, points), axis=1).mean() < 1
