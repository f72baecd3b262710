"""The stages from images to labels. `process`, `segment` and the node all run them through `segment_images`."""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from fill_voids import fill

from pipelines.chain.prediction import AlignedExam, Outline, get_working_grid, outline_tumour
from pipelines.errors import UnusableInputError
from pipelines.imaging import resampling
from pipelines.imaging.volume import Array, Grid, Volume
from pipelines.inference.engine import Model
from pipelines.preprocessing.brain_extraction import Deepbet, compute_brain_mask
from pipelines.preprocessing.registration import FixedImage, assess_alignment, register_image
from pipelines.quality import gates
from pipelines.quality.alternatives import Alternative
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.quality.policy import enforce_findings
from pipelines.quality.second_reader import SecondReading, check_brain_masks
from pipelines.quality.uncertainty import apply_margins, check_margins
from pipelines.segmentation_result import Segmentation
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import Role, get_reference_role

_CROP_MARGIN_MM = 14


@dataclass(frozen=True)
class Models:
    """The models of the first and the second reading."""

    brain: Deepbet | Model | None
    """None for prepared images, which are aligned and stripped already."""
    tumour: Model
    second_brain: Deepbet | Model | None = None
    second_tumour: Model | None = None

    @property
    def second_readers(self) -> list[Deepbet | Model]:
        return [model for model in (self.second_brain, self.second_tumour) if model]

    def select_second_reader(self, available_roles: Collection[Role]) -> Model | None:
        """Return the tumour model of the second reading, which runs inside the mask of `second_brain` if there is one.

        The model must accept `available_roles`. One that takes unstripped images outlines other tumours than gliomas,
        and has no second reader.
        """
        first, second = self.tumour, self.second_tumour
        if not first.manifest.stripped:
            return None
        if second and second is not first and second.manifest.select_channels(available_roles):
            return second
        return first if self.second_brain else None


def segment_images(
    images: Mapping[Role, Volume], models: Models, stopwatch: Stopwatch, *, t1_order_is_guess: bool = False
) -> Segmentation:
    """Segment `images` with `models`, and raise QualityError for a finding of severity `error`.

    With `t1_order_is_guess`, T1 and T1Gd are swapped if the pixels show that the T1 has the contrast.
    """
    try:
        return _run_stages(images, models, stopwatch, t1_order_is_guess, may_swap=t1_order_is_guess)
    except _ReversedContrastError:
        swapped = {**images, Role.T1: images[Role.T1C], Role.T1C: images[Role.T1]}
    result = _run_stages(swapped, models, stopwatch, t1_order_is_guess, may_swap=False)
    return replace(result, t1_pair_was_swapped=True)


def segment_aligned_images(model: Model, aligned_images: Mapping[Role, Volume], brain: Volume) -> Outline:
    """Return the outline that `model` gives for `aligned_images`, which are on the grid of the mask `brain`."""
    exam = AlignedExam(aligned_images, dict.fromkeys(aligned_images, resampling.IDENTITY), aligned_images, brain)
    return outline_tumour(model, exam, brain)


class _ReversedContrastError(Exception):
    """The T1 has the contrast, so the stages must run again with T1 and T1Gd swapped."""


def _run_stages(
    images: Mapping[Role, Volume], models: Models, stopwatch: Stopwatch, order_is_guess: bool, *, may_swap: bool
) -> Segmentation:
    reference, prepared, tumour_model = get_reference_role(images), models.brain is None, models.tumour
    if tumour_model.manifest.select_channels(images) is None:
        missing = " and ".join(role.clinical_name for role in tumour_model.manifest.channels if role not in images)
        raise UnusableInputError(f"The model {tumour_model.identity.name} needs {missing}.")
    findings = enforce_findings(gates.check_images(images))
    with stopwatch.time_stage("strip skull"):
        grid = get_working_grid(images[reference].grid)
        head = resampling.resample_antialiased(images[reference], grid)
        brain = compute_brain_mask(models.brain, head) if models.brain else _compute_nonzero_mask(images, grid)
        brain_ml = brain.get_nonzero_ml()
        findings += enforce_findings(gates.check_brain_volume(brain_ml, prepared=prepared))
        findings += enforce_findings(gates.check_brain_truncation(brain, reference))
        second_brain = models.second_brain and compute_brain_mask(models.second_brain, head)
        findings += check_brain_masks(brain, second_brain) if second_brain else ()
        box = resampling.get_mask_box(brain, _CROP_MARGIN_MM)
        brain, second_brain = brain.crop(box), second_brain and second_brain.crop(box)

    with stopwatch.time_stage("register"):
        transforms, alignment_findings = _align_images(images, reference, brain, prepared)
        findings += enforce_findings(alignment_findings)
        aligned = {role: resampling.resample_antialiased(images[role], brain.grid, transforms[role]) for role in images}
        covered = np.ones(brain.grid.shape, bool)
        for role, image in images.items():
            coverage = resampling.compute_coverage_mask(image.grid, brain.grid, transforms[role])
            coverage = coverage & resampling.compute_unpadded_mask(aligned[role], brain.array)
            findings += enforce_findings(gates.check_coverage(role, float(coverage[brain.array].mean())))
            covered &= coverage
        exam = AlignedExam(images, transforms, aligned, brain.with_array(brain.array & covered), prepared)

    with stopwatch.time_stage("check contrast"):
        if exam.enhancement:
            if may_swap and exam.enhancement.is_reversed:
                raise _ReversedContrastError
            findings += enforce_findings(exam.enhancement.check_contrast(order_is_guess=order_is_guess))
        elif Role.T1C in images:
            message = "No T1 was used, so it was not checked that the T1Gd has contrast."
            findings.append(QualityFinding(FindingCode.CONTRAST_UNCHECKED, Severity.INFO, message))

    with stopwatch.time_stage("segment"):
        outline = outline_tumour(tumour_model, exam, exam.brain_mask)

    with stopwatch.time_stage("measure"):
        aligned_labels = resampling.regrid_labels(outline.labels, brain.grid)
        findings += enforce_findings(gates.check_tumour_truncation(aligned_labels, covered, is_cropped=prepared))
        if tumour_model.manifest.stripped and not prepared:
            findings += enforce_findings(gates.check_surface_contact(aligned_labels, brain.array))
        result = Segmentation(
            labels=resampling.regrid_labels(outline.labels, images[reference].grid),
            measured_labels=tumour_model.manifest.reported_labels,
            brain_ml=round(brain_ml, 1),
            transforms=transforms,
            models={"tumour": tumour_model.identity} | ({"brain": models.brain.identity} if models.brain else {}),
            findings=(),
            aligned_images=exam.lanczos_images,
            aligned_labels=aligned_labels,
            brain=brain,
        )
        limitations = (QualityFinding(FindingCode.MODEL_LIMITATION, Severity.INFO, text) for text in result.caveats)
        findings += [*outline.findings, *gates.check_volumes(result.volumes_ml)]
        findings += check_margins(result.volumes_ml, outline.margins_ml)
        alternatives = apply_margins(result.volumes_ml, outline.margins_ml)
        result = replace(result, findings=(*limitations, *findings), alternative_volumes_ml=alternatives)

    second_model = models.select_second_reader(images)
    if second_model:
        with stopwatch.time_stage("second reader"):
            second_mask = second_brain.with_array(second_brain.array & covered) if second_brain else exam.brain_mask
            if not second_mask.array.any():  # `check_brain_masks` has reported it
                second_mask = exam.brain_mask
            labels = outline_tumour(second_model, exam, second_mask).labels
            return _add_second_reading(result, labels, second_model, models.second_brain)
    return result


def _add_second_reading(
    result: Segmentation, labels: Volume, tumour_model: Model, brain_model: Deepbet | Model | None
) -> Segmentation:
    readers = [model.identity for model in (tumour_model, brain_model) if model]
    shared_labels = [label for label in tumour_model.manifest.reported_labels if label in result.measured_labels]
    reader_name = " with ".join(reader.name for reader in readers)
    aligned_labels = resampling.regrid_labels(labels, result.brain.grid)
    reading = SecondReading(result.aligned_labels, aligned_labels, shared_labels, reader_name)
    return replace(
        result,
        findings=(*result.findings, *reading.check_agreement()),
        alternative_volumes_ml={**result.alternative_volumes_ml, Alternative.SECOND_READER: reading.measure_volumes()},
        second_reader_models=tuple(reader.fingerprint for reader in readers),
    )


def _compute_nonzero_mask(images: Mapping[Role, Volume], grid: Grid) -> Volume:
    masks = [resampling.resample(image.with_array(image.array != 0), grid).array > 0.5 for image in images.values()]
    return Volume(fill(np.logical_or.reduce(masks)).astype(bool), grid)


def _align_images(
    images: Mapping[Role, Volume], reference: Role, brain: Volume, prepared: bool
) -> tuple[dict[Role, Array], list[QualityFinding]]:
    fixed, roles = FixedImage.from_image(images[reference], brain), [role for role in images if role is not reference]
    align_image = partial(assess_alignment if prepared else register_image, fixed)
    transforms, findings = dict.fromkeys(images, resampling.IDENTITY), list[QualityFinding]()
    with ThreadPoolExecutor() as executor:
        for role, alignment in zip(roles, executor.map(align_image, [images[role] for role in roles]), strict=True):
            transforms[role] = alignment.matrix
            findings += gates.check_alignment(role, reference, alignment, prepared=prepared)
    return transforms, findings
