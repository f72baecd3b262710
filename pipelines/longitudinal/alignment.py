"""Rigid registration between two exams of one patient."""

from pipelines.imaging.volume import Array
from pipelines.preprocessing.registration import FixedImage, register_image
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import get_reference_role


def align_visits(earlier: Segmentation, later: Segmentation) -> Array | None:
    """Return the rigid matrix from the patient coordinates of `earlier` to those of `later`, or None on failure."""
    fixed = FixedImage.from_image(earlier.aligned_images[get_reference_role(earlier.aligned_images)], earlier.brain)
    alignment = register_image(fixed, later.aligned_images[get_reference_role(later.aligned_images)])
    return None if alignment.is_misaligned or alignment.is_ambiguous else alignment.matrix
