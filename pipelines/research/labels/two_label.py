"""The two-label protocol (Tomography 10:105, 2024): CE and NE, without necrosis, cysts or cavities."""

from collections.abc import Mapping

import cc3d
import numpy as np
from fill_voids import fill
from scipy import ndimage

from pipelines.imaging.volume import Array, Volume
from pipelines.vocabulary import Label, Role

_CLUSTER_THRESHOLD_MM3 = 50


def convert_to_two_labels(labels: Volume, whole_tumour: Array) -> Volume:
    """Apply the protocol's seven steps to `labels`, which has oedema as NE.

    `whole_tumour` (step 1) is a tumour mask that excludes necrosis.
    """
    oedema, enhancing = labels.array == Label.NE, labels.array == Label.CE
    candidates = (labels.array == Label.CORE) & (whole_tumour > 0) | oedema
    candidates &= fill(enhancing) == 0
    clusters = cc3d.connected_components(candidates, connectivity=6)
    # As in the authors' script, a cluster of exactly 50 mm3 is removed too.
    is_kept = (np.bincount(clusters.ravel()) * labels.grid.voxel_ml * 1000).round(3) > _CLUSTER_THRESHOLD_MM3
    result = np.zeros(labels.grid.shape, np.uint8)
    result[candidates & is_kept[clusters] | oedema] = Label.NE
    result[enhancing] = Label.CE
    return labels.with_array(result)


def compute_fluid_mask(z_scores: Mapping[Role, Array]) -> Array:
    """Return the voxels whose `z_scores` pass the paper's thresholds for fluid."""
    return np.asarray((z_scores[Role.T1C] < -1) & (z_scores[Role.FLAIR] < 0) & (z_scores[Role.T2] > 0))


def estimate_whole_tumour(labels: Array, z_scores: Mapping[Role, Array]) -> Array:
    """Estimate the mask of step 1 from `labels` and `z_scores`, without a model.

    Tumour is excluded as necrosis if CE lies on most sides of it, and as a cyst if it has the signal of fluid. A tumour
    with little enhancement is treated as low-grade, without necrosis.
    """
    enhancing, side_counts = labels == Label.CE, np.zeros(labels.shape, np.float32)
    if 8 * np.count_nonzero(enhancing) <= np.count_nonzero(labels == Label.CORE):
        return np.asarray(labels > 0)
    for axis in range(3):
        side_counts += np.maximum.accumulate(enhancing, axis)
        side_counts += np.flip(np.maximum.accumulate(np.flip(enhancing, axis), axis), axis)
    is_cyst = ndimage.binary_opening(compute_fluid_mask(z_scores), iterations=2) if len(z_scores) == 4 else np.False_
    return np.asarray((labels > 0) & (ndimage.uniform_filter(side_counts, 3) < 3.5) & ~is_cyst)
