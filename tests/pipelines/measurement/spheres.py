"""Label maps of spherical lesions."""

import numpy as np

from pipelines.imaging.volume import AXIAL_LPS, Grid, Volume
from pipelines.measurement.midline import Midline
from pipelines.vocabulary import Label

GRID = Grid.from_steps((44, 70, 90), AXIAL_LPS, np.array([-45.0, -35, -22]))
MIDLINE = Midline(np.zeros(3), np.array([1.0, 0, 0]))


def create_spheres(*shapes, grid=GRID):
    """Return a CE label map on `grid`. Each of `shapes` is (x, radius) or (x, radius, inner radius), in mm."""
    points = grid.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1))
    array = np.zeros(grid.shape, np.uint8)
    for x, radius, *hole in shapes:
        distance = np.linalg.norm(points - [x, 0, 0], axis=-1)
        array[(distance <= radius) & (distance >= sum(hole))] = Label.CE
    return Volume(array, grid)
