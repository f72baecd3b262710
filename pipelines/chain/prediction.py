"""Prediction of the tumour outline of an aligned exam."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipelines.imaging.resampling import coarsen_volume, has_thick_slices, resample, subdivide_slices
from pipelines.imaging.volume import Array, Grid, Volume
from pipelines.inference.engine import Model, Prediction
from pipelines.preprocessing.atlas import compute_atlas_grid
from pipelines.quality.alternatives import Interval
from pipelines.quality.enhancement import Enhancement, T1Pair, match_slices, measure_enhancement
from pipelines.quality.findings import QualityFinding
from pipelines.quality.lesions import LesionChecker
from pipelines.quality.uncertainty import measure_margins
from pipelines.vocabulary import Label, Role, get_reference_role

WORKING_SPACING_MM = 1.0


@dataclass(frozen=True, eq=False)
class AlignedExam:
    """The images of one exam, with their registration to the reference sequence."""

    images: Mapping[Role, Volume]
    """The images on their acquisition grids."""
    transforms: Mapping[Role, Array]
    """The matrices that map the reference's points to each sequence's points."""
    aligned: Mapping[Role, Volume]
    """The images on the working grid, by linear interpolation."""
    brain_mask: Volume
    """The part of the brain that every sequence covers, on the working grid."""
    is_prepared: bool = False
    """`images` were aligned and skull-stripped by the caller."""

    def resample_image(self, role: Role, grid: Grid, interpolation: str) -> Volume:
        """Return the image of `role` on `grid`. `interpolation` takes the values of `Manifest.interpolation`."""
        if interpolation != "cubic" and grid.matches(self.brain_mask.grid):
            return self.lanczos_images[role] if interpolation == "lanczos" else self.aligned[role]
        return self._interpolate_image(role, grid, interpolation)

    @cached_property
    def lanczos_images(self) -> dict[Role, Volume]:
        """Like `aligned`, with Lanczos interpolation across thick slices."""
        images = dict(self.aligned)
        for role, image in self.aligned.items():
            if has_thick_slices(self.images[role].grid):
                images[role] = self._interpolate_image(role, image.grid, "lanczos")
        return images

    def _interpolate_image(self, role: Role, grid: Grid, interpolation: str) -> Volume:
        image = coarsen_volume(self.images[role], grid.spacing_mm.min())
        image = subdivide_slices(image) if interpolation == "lanczos" else image
        return resample(image, grid, self.transforms[role], cubic=interpolation == "cubic")

    def get_acquisition_grid(self, role: Role) -> Grid:
        """Return the acquisition grid of `role` in the reference's coordinates."""
        grid = self.images[role].grid
        return Grid(grid.shape, np.linalg.inv(self.transforms[role]) @ grid.affine)

    @cached_property
    def t1_pair(self) -> T1Pair | None:
        if Role.T1 not in self.images or Role.T1C not in self.images:
            return None
        acquisition_grids = [self.get_acquisition_grid(role) for role in (Role.T1, Role.T1C)]
        return match_slices(self.aligned[Role.T1], self.aligned[Role.T1C], acquisition_grids)

    @cached_property
    def enhancement(self) -> Enhancement | None:
        return measure_enhancement(self.t1_pair, self.brain_mask) if self.t1_pair else None


@dataclass(frozen=True, eq=False)
class Outline:
    """A tumour model's labels after the lesion checks."""

    labels: Volume
    """The label map, on the grid that the model ran on."""
    margins_ml: dict[Label, Interval]
    """The volume of each label's uncertain voxels inside the outline, and outside it."""
    findings: list[QualityFinding]


def get_working_grid(reference: Grid, spacing_mm: float = WORKING_SPACING_MM) -> Grid:
    """Return a grid along the axes of `reference`, so that the sequence that defines CE is blurred least."""
    return reference.reorder_axes(*reference.find_axis_order()).with_spacing(spacing_mm)


def outline_tumour(model: Model, exam: AlignedExam, brain_mask: Volume) -> Outline:
    """Run `model` on `exam` inside `brain_mask`, and exclude the CE lesions that fail their checks."""
    prediction, findings = _predict_in_mask(model, exam, brain_mask), []
    if model.manifest.stripped and Role.T1C in exam.aligned:  # any other model's tumours may invade the skull
        is_t1_reliable = exam.enhancement and exam.enhancement.is_confirmed
        checker = LesionChecker(exam.aligned, brain_mask, exam.t1_pair if is_t1_reliable else None)
        for fault in list(checker.find_faults(prediction.labels)):
            findings.append(fault.finding)
            if fault.is_excluded:
                indices = fault.lesion.get_indices(prediction.labels.grid)
                prediction.labels.array[indices] = prediction.confidence[Label.CE][indices] = 0
    return Outline(prediction.labels, measure_margins(prediction.labels, prediction.confidence), findings)


def _predict_in_mask(model: Model, exam: AlignedExam, brain_mask: Volume) -> Prediction:
    """Run `model` on the grid that it requires. Each image is interpolated at most once. A missing channel is 0."""
    manifest, grid = model.manifest, _select_grid(model, exam, brain_mask)
    roles = [role for role in manifest.channels if role in exam.images]
    images = {role: exam.images[role].reorient(grid.directions) for role in roles} if exam.is_prepared else {}
    mask: Array | np.bool_ = np.True_
    if not (images and all(image.grid.matches(grid) for image in images.values())):
        mask = resample(brain_mask, grid).array > 0.5 if manifest.stripped else mask
        resampled = {role: exam.resample_image(role, grid, manifest.interpolation) for role in roles}
        images = {role: image.with_array(image.array * mask) for role, image in resampled.items()}
    blank = Volume(np.zeros(grid.shape, np.float32), grid)
    return model.predict_with_confidence([images.get(role, blank) for role in manifest.channels]).restrict_to(mask)


def _select_grid(model: Model, exam: AlignedExam, brain_mask: Volume) -> Grid:
    reference, spacing_mm = get_reference_role(exam.images), min(model.finest_spacing_mm, WORKING_SPACING_MM)
    if model.manifest.space == "MNI152":
        stripped = brain_mask.with_array(exam.aligned[reference].array * brain_mask.array)
        return compute_atlas_grid(exam.images[reference] if exam.is_prepared else stripped)
    reference_grid = exam.images[reference].grid
    if exam.is_prepared and not (model.manifest.interpolation == "lanczos" and has_thick_slices(reference_grid)):
        return reference_grid
    if not model.manifest.stripped:
        return get_working_grid(reference_grid, spacing_mm)
    return brain_mask.grid if spacing_mm == WORKING_SPACING_MM else brain_mask.grid.with_spacing(spacing_mm)
