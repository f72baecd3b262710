"""Synthesis without training: a real lesion from a donor case, a resection cavity, and enhancing dura."""

import numpy as np
from scipy import ndimage

from pipelines.imaging.volume import Array, Box, get_bounding_box
from pipelines.research.cases import Case
from pipelines.research.synthesis.arrays import ExamArrays
from pipelines.research.synthesis.space import compute_signed_distance
from pipelines.research.synthesis.surgery import insert_cavity, insert_dura
from pipelines.vocabulary import Label

_MAX_ATTEMPTS, _CLEARANCE_MM, _MIN_BRAIN_FRACTION = 1000, 5, 0.98


def find_insertion_box(lesion: Array, brain_mask: Array, labels: Array, rng: np.random.Generator) -> Box | None:
    """Return a random box that puts `lesion` within `brain_mask` and clear of `labels`, or None if none is found."""
    voxels, max_corner = np.argwhere(lesion)[::23], np.array(brain_mask.shape) - lesion.shape
    if (max_corner < 0).any() or not len(voxels):
        return None
    occupied = ndimage.maximum_filter(labels > 0, 2 * _CLEARANCE_MM + 1)
    for corner in rng.integers(max_corner + 1, size=(_MAX_ATTEMPTS, 3)):
        indices = tuple((voxels + corner).T)
        if brain_mask[indices].mean() >= _MIN_BRAIN_FRACTION and not occupied[indices].any():
            box = tuple(map(slice, corner, corner + lesion.shape, strict=True))
            if not labels[box][lesion].any():
                return box
    return None


def extract_lesion(donor: Case, scale: float, rng: np.random.Generator) -> tuple[Array, list[Array]]:
    """Return the labels and z-score images of the lesion of `donor`, resized by `scale` and randomly mirrored."""
    box = get_bounding_box(donor.labels.array > 0, 6)
    flip_axes = tuple(np.flatnonzero(rng.random(3) < 0.5).tolist())
    labels = np.flip(ndimage.zoom(donor.labels.array[box], scale, order=0), flip_axes)
    images = [ndimage.zoom(image[box], scale, order=1) for image in donor.z_score_images.values()]
    return labels, [np.flip(image, flip_axes) for image in images]


def paste_lesion(exam: ExamArrays, donor: Case, rng: np.random.Generator) -> Array | None:
    """Paste the lesion of `donor` into `exam`, and return only the pasted labels.

    A lesion that does not fit is retried at two smaller scales. The result is None if none fits.
    """
    for scale in rng.uniform(0.6, 1) * np.array([1, 0.75, 0.5]):
        labels, images = extract_lesion(donor, scale, rng)
        if box := find_insertion_box(labels > 0, exam.brain_mask, exam.labels, rng):
            return exam.blend_lesion(labels, images, box)
    return None


def simulate_surgery(exam: ExamArrays, rng: np.random.Generator) -> None:
    """Insert a resection cavity into the tumour of `exam`, and enhancing dura over it."""
    core = np.argwhere(np.isin(exam.labels, (Label.CE, Label.CORE)))
    candidates = core if len(core) else np.argwhere(exam.labels if exam.labels.any() else exam.brain_mask)
    centre = candidates[rng.integers(len(candidates))]
    patch = exam.to_patch(rng)
    insert_cavity(patch, patch.space.generate_blob(centre, rng.uniform(9, 22)))
    surface = np.argwhere(exam.brain_mask & ~ndimage.binary_erosion(exam.brain_mask))
    craniotomy_site = surface[np.linalg.norm(surface - centre, axis=1).argmin()]
    # A stripped case keeps nothing outside its brain mask, so the dura is moved 1 mm inwards.
    insert_dura(patch, compute_signed_distance(patch.brain_mask) - 1, craniotomy_site)
