"""MNI152 space, from the template that nilearn ships."""

from typing import Any

import numpy as np

from pipelines.errors import UnusableInputError
from pipelines.imaging.resampling import resample
from pipelines.imaging.volume import RAS_TO_LPS, Grid, Volume, parse_orientation
from pipelines.preprocessing.registration import FixedImage, register_image

# FSL's grid, which BraTS 2024 uses.
MNI152_GRID = Grid.from_steps((182, 218, 182), parse_orientation("LAS"), np.array([-90.0, 126, -72]))
_MIN_OVERLAP = 0.7


def load_template(kind: str = "template") -> Volume:
    """Load the MNI152 image `kind`: "template" (T1-weighted), "brain_mask", "gm_template" or "wm_template"."""
    from nilearn import datasets  # the import takes over a second

    image: Any = getattr(datasets, f"load_mni152_{kind}")(resolution=1)
    array = np.asarray(image.dataobj, np.float32)
    return Volume(array, Grid(array.shape, RAS_TO_LPS @ image.affine))


def compute_atlas_grid(stripped: Volume) -> Grid:
    """Return the MNI152 grid, rigidly aligned with the skull-stripped image `stripped`.

    Resampling onto this grid brings an image into atlas space. Raises UnusableInputError if the alignment fails.
    """
    if sorted(stripped.grid.shape) == sorted(MNI152_GRID.shape) and np.allclose(stripped.grid.spacing_mm, 1):
        return stripped.grid
    atlas, atlas_brain = load_template(), load_template("brain_mask")
    matrix = register_image(FixedImage.from_image(atlas, atlas_brain), stripped).matrix
    brain = resample(stripped.with_array(stripped.array != 0), atlas_brain.grid, matrix).array > 0.5
    # The atlas has no sharp edges to score and is larger than most brains, so overlap is relative to the patient's.
    if (overlap := float(atlas_brain.array[brain].sum() / (brain.sum() + 1))) < _MIN_OVERLAP:
        raise UnusableInputError(
            f"Only {overlap:.0%} of the brain could be aligned with the MNI152 atlas. Check that it is a whole brain."
        )
    return Grid(MNI152_GRID.shape, matrix @ MNI152_GRID.affine)
