"""Checks of one exam between the stages. Each yields findings, and the caller applies the policy to them."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy import ndimage

from pipelines.imaging.volume import Array, Volume, get_bounding_box
from pipelines.preprocessing.registration import Alignment
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.vocabulary import Label, Role

BRAIN_RANGE_ML = (700, 2300)
_FIELD_OF_VIEW_MM = (60, 600)
_THICK_SLICE_MM, _MAX_SLICE_MM = 4, 10
_MIN_COVERAGE, _FULL_COVERAGE = 0.9, 0.98
# A cut of 60 cm2 through the top of a brain removes about 3 % of it, and one of 45 cm2 about the 2 % that
# _FULL_COVERAGE allows. `check_tumour_truncation` and the comparison with earlier lesions cover smaller cuts.
_BRAIN_CUT_CM2, _LARGE_BRAIN_CUT_CM2, _MAX_BRAIN_CUT_CM2 = 20, 45, 60
_MAX_TUMOUR_CUT_CM2 = 0.5
_SURFACE_CONTACT_CM2 = 3
# Where a brain mask that is 2 mm too tight would hide 40 % more CE, it could hide a progression.
_MASK_ERROR_CM, _PROGRESSION_FRACTION = 0.2, 0.4
_COVERAGE_REMEDY = "Send a series that covers the whole brain, with all its images."


def check_images(images: Mapping[Role, Volume]) -> Iterator[QualityFinding]:
    """Check the field of view, slice spacing and intensity range of each of `images`."""
    thick_series = []
    for role, image in images.items():
        extent_mm, spacing_mm = image.grid.extent_mm, image.grid.spacing_mm.max()
        if extent_mm.min() < _FIELD_OF_VIEW_MM[0] or extent_mm.max() > _FIELD_OF_VIEW_MM[1]:
            size = " x ".join(f"{length:.0f}" for length in extent_mm)
            message = f"The {role.clinical_name} spans {size} mm, which is no head. {_COVERAGE_REMEDY}"
            yield QualityFinding(FindingCode.FIELD_OF_VIEW, Severity.ERROR, message)
        if spacing_mm > _MAX_SLICE_MM:
            message = (
                f"The {role.clinical_name} has slices {spacing_mm:.1f} mm apart, and the limit is "
                f"{_MAX_SLICE_MM} mm. Send a series with thinner slices and all its images."
            )
            yield QualityFinding(FindingCode.THICK_SLICES, Severity.ERROR, message)
        if image.array.min() == image.array.max():
            message = f"The {role.clinical_name} is blank. Send it again."
            yield QualityFinding(FindingCode.UNUSABLE_INPUT, Severity.ERROR, message)
        if spacing_mm > _THICK_SLICE_MM + 0.01:
            thick_series.append(f"{role.clinical_name} {spacing_mm:.1f} mm")
    if thick_series:  # the response rules check for a change of spacing between exams
        message = f"Thick slices ({', '.join(thick_series)}) make volumes uncertain."
        yield QualityFinding(FindingCode.THICK_SLICES, Severity.INFO, message)


def check_brain_volume(brain_ml: float, *, prepared: bool) -> Iterator[QualityFinding]:
    """Check that `brain_ml` lies in `BRAIN_RANGE_ML`. `prepared` selects the remedy in the message."""
    min_ml, max_ml = BRAIN_RANGE_ML
    if not min_ml <= brain_ml <= max_ml:
        remedy = "Check that the images show a whole head."
        if prepared:
            remedy = "Prepared images must show a whole brain and be 0 outside it."
        message = f"The brain measures {brain_ml:.0f} mL, but {min_ml} to {max_ml} mL is plausible. {remedy}"
        yield QualityFinding(FindingCode.BRAIN_VOLUME, Severity.ERROR, message)


def check_brain_truncation(brain: Volume, reference: Role) -> Iterator[QualityFinding]:
    """Check the mask `brain` for a flat face, which is the only sign that `reference` lacks its end slices."""
    mask, face_cm2 = brain.array[get_bounding_box(brain.array)], 10 * brain.grid.voxel_ml / brain.grid.spacing_mm
    cut_cm2 = max(mask.take(end, axis).sum() * face_cm2[axis] for axis in range(3) for end in (0, 1, -2, -1))
    message = f"The {reference.clinical_name} ends inside the brain, with a cut of {cut_cm2:.0f} cm2."
    if cut_cm2 > _MAX_BRAIN_CUT_CM2:
        yield QualityFinding(FindingCode.BRAIN_TRUNCATED, Severity.ERROR, f"{message} {_COVERAGE_REMEDY}")
    elif cut_cm2 > _BRAIN_CUT_CM2:
        severity = Severity.REVIEW if round(cut_cm2) >= _LARGE_BRAIN_CUT_CM2 else Severity.INFO
        yield QualityFinding(FindingCode.BRAIN_TRUNCATED, severity, f"{message} Tumour beyond it is not measured.")


def check_alignment(role: Role, reference: Role, alignment: Alignment, *, prepared: bool) -> Iterator[QualityFinding]:
    """Check the `alignment` of `role` to `reference`.

    The caller is responsible for the alignment of `prepared` images, so only a clear misalignment is an error there.
    """
    pair = f"The {role.clinical_name} and the {reference.clinical_name}"
    if alignment.is_misaligned or (alignment.is_ambiguous and not prepared):
        message = (
            f"{pair} {'are not' if prepared else 'cannot be'} aligned (agreement {alignment.score:z.2f}). "
            "Check that they show the same patient's whole brain without heavy motion."
        )
        yield QualityFinding(FindingCode.POOR_ALIGNMENT, Severity.ERROR, message)
    elif not alignment.is_certain:
        message = f"{pair} match only weakly. Check their alignment and quality."
        # With a clear peak, the low score reflects only low image contrast.
        has_clear_peak = alignment.score >= alignment.best_shifted_score and not alignment.is_ambiguous
        yield QualityFinding(FindingCode.POOR_ALIGNMENT, Severity.INFO if has_clear_peak else Severity.REVIEW, message)


def check_coverage(role: Role, brain_fraction: float) -> Iterator[QualityFinding]:
    """Check the `brain_fraction` that the sequence `role` covers."""
    message = f"The {role.clinical_name} covers {brain_fraction:.0%} of the brain."
    if brain_fraction < _MIN_COVERAGE:
        yield QualityFinding(FindingCode.INCOMPLETE_COVERAGE, Severity.ERROR, f"{message} {_COVERAGE_REMEDY}")
    elif brain_fraction < _FULL_COVERAGE:
        message += " Tumour outside it is not measured."
        yield QualityFinding(FindingCode.INCOMPLETE_COVERAGE, Severity.REVIEW, message)


def check_tumour_truncation(labels: Volume, coverage_mask: Array, *, is_cropped: bool) -> Iterator[QualityFinding]:
    """Check whether `labels` reach the edge of `coverage_mask`, the region in which every sequence has pixels.

    With `is_cropped`, the array was cropped to the brain, so its border does not count as an edge.
    """
    cut_cm2 = _measure_contact_cm2(labels.with_array(labels.array > 0), coverage_mask, is_cropped)
    if cut_cm2 > _MAX_TUMOUR_CUT_CM2:
        message = f"The tumour runs out of the field of view over {cut_cm2:.1f} cm2, so its volume would be too small."
        yield QualityFinding(FindingCode.TUMOUR_TRUNCATED, Severity.ERROR, f"{message} {_COVERAGE_REMEDY}")
    elif cut_cm2:
        message = "The tumour touches the edge of the field of view."
        yield QualityFinding(FindingCode.TUMOUR_TRUNCATED, Severity.REVIEW, message)


def check_surface_contact(labels: Volume, brain: Array) -> Iterator[QualityFinding]:
    """Check whether the CE in `labels` reaches the surface of the mask `brain`.

    Many tumours reach the cortex, so a review is requested only if most of the CE is a layer along the surface.
    """
    ce_mask = labels.with_array(labels.array == Label.CE)
    contact_cm2 = _measure_contact_cm2(ce_mask, brain, False)
    if contact_cm2 > _SURFACE_CONTACT_CM2:
        could_hide_progression = contact_cm2 * _MASK_ERROR_CM >= _PROGRESSION_FRACTION * ce_mask.get_nonzero_ml()
        severity = Severity.REVIEW if could_hide_progression else Severity.INFO
        message = "CE reaches the surface of the brain. Tumour outside the brain mask is not measured."
        yield QualityFinding(FindingCode.CE_AT_BRAIN_SURFACE, severity, message)


def _measure_contact_cm2(mask: Volume, region: Array, continues_outside: bool) -> float:
    """Return the area of the layer of `mask` that borders on the outside of `region`."""
    eroded = ndimage.binary_erosion(region, mask=mask.array, border_value=continues_outside)
    return float(np.count_nonzero(mask.array & ~eroded) * (mask.grid.voxel_ml ** (2 / 3)))


def check_volumes(volumes_ml: Mapping[Label, float]) -> Iterator[QualityFinding]:
    """Report a CE volume under 1 mL in `volumes_ml`.

    This is only information: progression needs 1 mL, a measurable lesion or a reader's acceptance.
    """
    if 0 < volumes_ml.get(Label.CE, 0) < 1:
        message = "CE is under 1 mL, where vessels, dura and cavity walls are easily taken for tumour."
        yield QualityFinding(FindingCode.SMALL_CE_VOLUME, Severity.INFO, message)
