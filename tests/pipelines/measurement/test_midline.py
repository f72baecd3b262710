import numpy as np
from scipy.spatial.transform import Rotation

from pipelines.imaging.volume import Grid, Volume
from pipelines.measurement.midline import Midline


def test_midline_follows_rotated_head(head):
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_euler("zy", [16, -9], degrees=True).as_matrix(), [30, 0, 0]
    midline = Midline.from_brain_mask(Volume(head.brain, Grid(head.grid.shape, pose @ head.grid.affine)))
    assert midline.normal @ pose[:3, 0] > np.cos(np.radians(0.5))
    assert midline.classify_side((pose @ [-6, -60, 10, 1])[None, :3]) == "right"
