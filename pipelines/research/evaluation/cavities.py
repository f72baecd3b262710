"""Detection of fluid-filled resection cavities, as in the two-label paper, and of tumour labels inside them."""

from collections.abc import Mapping

import cc3d
import numpy as np
from scipy import ndimage

from pipelines.imaging.volume import Array, Volume
from pipelines.inference.normalisation import normalise_by_z_score
from pipelines.research.labels.two_label import compute_fluid_mask
from pipelines.vocabulary import Label, Role

REQUIRED_ROLES = (Role.T1C, Role.T2, Role.FLAIR)
_MIN_VOLUME_ML, _TUMOUR_MARGIN_VOXELS = 2, 3


def find_cavities(images: Mapping[Role, Volume], reference: Volume) -> Array:
    """Return the fluid-filled cavities in `images` as components numbered from 1.

    The paper's authors excluded other fluid visually. Here a cavity must be thicker than a sulcus, and must lie in the
    cavity of `reference` or, if that has none, next to its tumour. A ventricle next to a tumour still passes.
    """
    nonzero = np.logical_or.reduce([image.array != 0 for image in images.values()])
    z_scores = {role: normalise_by_z_score(images[role].array.astype(np.float32), nonzero) for role in REQUIRED_ROLES}
    fluid = nonzero & compute_fluid_mask(z_scores)
    if (reference_cavity := reference.array == Label.CAVITY).any():
        fluid, search_mask = fluid & reference_cavity, reference_cavity
    else:
        fluid &= ndimage.maximum_filter(ndimage.minimum_filter(fluid, 5), 7)
        search_mask = ndimage.maximum_filter(reference.array > 0, 2 * _TUMOUR_MARGIN_VOXELS + 1)
    fluid &= ~np.isin(reference.array, (Label.CE, Label.CORE))
    components = cc3d.connected_components(np.ascontiguousarray(fluid))
    is_large = np.bincount(components.ravel()) * reference.grid.voxel_ml >= _MIN_VOLUME_ML
    cavity_ids = [index for index in np.unique(components[search_mask]) if index and is_large[index]]
    lookup = np.zeros(len(is_large), np.uint8)
    lookup[cavity_ids] = np.arange(len(cavity_ids)) + 1
    return np.asarray(lookup[components])


def measure_labelled_volumes(cavities: Array, prediction: Volume) -> list[dict[str, float]]:
    """Return the volume of each of `cavities`, and how much of it `prediction` labels as tumour (not as CAVITY)."""
    is_tumour, voxel_ml = (prediction.array > 0) & (prediction.array != Label.CAVITY), prediction.grid.voxel_ml
    masks = (cavities == cavity_id for cavity_id in range(1, int(cavities.max()) + 1))
    counts = ({"volume_ml": mask.sum(), "labelled_ml": is_tumour[mask].sum()} for mask in masks)
    return [{key: round(int(count) * voxel_ml, 3) for key, count in row.items()} for row in counts]
