"""Conversion of volumes and matrices to SimpleITK, which also uses LPS but has the reverse axis order."""

import numpy as np
import SimpleITK as sitk

from pipelines.imaging.volume import Array, Grid, Volume


def to_itk_geometry(grid: Grid) -> tuple[list[float], list[float], list[float]]:
    """Return the origin, spacing and direction of `grid` in SimpleITK's axis order."""
    return grid.affine[:3, 3].tolist(), grid.spacing_mm[::-1].tolist(), grid.directions[:, ::-1].ravel().tolist()


def to_itk(volume: Volume) -> sitk.Image:
    """Return a copy of `volume` as a SimpleITK image. A boolean array becomes uint8."""
    image = sitk.GetImageFromArray(volume.array.view(np.uint8) if volume.array.dtype == bool else volume.array)
    origin, spacing, direction = to_itk_geometry(volume.grid)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    return image


def to_itk_transform(matrix: Array) -> sitk.AffineTransform:
    """Return the 4x4 `matrix` as a SimpleITK transform."""
    return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())
