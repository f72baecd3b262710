"""Checks whether a difference in acquisition or measurement between two exams could explain a suggestion.

A change of slice spacing is checked by running the rules on the exams with the coarser slices simulated. Every other
difference, and that one where no simulation is possible, has bounds: the lowest and highest factor by which it can
change a volume. The rules are run again with the earlier visits scaled to either bound, and a category is kept only if
both runs reproduce it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod, sqrt

from pipelines.measurement.lesion_types import Lesion
from pipelines.quality.findings import FindingCode, QualityFinding
from pipelines.response.conditions import ConditionGroup
from pipelines.response.decimals import has_risen, to_decimal
from pipelines.response.remeasured import get_remeasured_visits
from pipelines.response.rules import Category, Rules, create_info, create_review
from pipelines.response.timeline import Comparison, Timeline, format_volume_pairs
from pipelines.response.visits import SPACING_TOLERANCE_MM, Visit
from pipelines.vocabulary import THICK_SLICE_MM, TUMOUR_LABELS, Label

type Bounds = dict[Label, tuple[float, float]]
"""The factors that convert a reference's volumes to the method of a later visit. An unaffected label is absent."""

# The ratio of a volume in 6.5 mm slices to that in 1 mm slices. docs/response.md gives the measured range.
_THICK_TO_THIN_RATIOS = {Label.CE: (0.5, 1.8), Label.NE: (0.85, 1.6)}
_THICK_TO_THIN_MM = 5.5
# These are conventions, not measurements.
_CORRECTION_RATIO, _BRAIN_MODEL_RATIO, _OTHER_MODEL_RATIO = 1.1, 1.15, 1.25


def _get_spacing_differences(reference: Visit, visit: Visit) -> dict[Label, float]:
    """Return by how many mm the slices of `visit` are thicker, for the labels where that exceeds the tolerance."""
    return {
        label: difference_mm
        for label, spacing_mm in visit.slice_spacing_mm.items()
        if abs(difference_mm := spacing_mm - reference.slice_spacing_mm.get(label, spacing_mm)) > SPACING_TOLERANCE_MM
    }


def _get_protocol_bounds(reference: Visit, visit: Visit) -> Bounds:
    bounds = {}
    for label, difference_mm in _get_spacing_differences(reference, visit).items():
        low, high = sorted(ratio ** (difference_mm / _THICK_TO_THIN_MM) for ratio in _THICK_TO_THIN_RATIOS[label])
        bounds[label] = low, high
    return bounds


def _create_bounds(ratio: float) -> Bounds:
    return dict.fromkeys(TUMOUR_LABELS, (1 / ratio, ratio))


def _get_correction_bounds(reference: Visit, visit: Visit) -> Bounds:
    """Return the bounds for a correction. The model may repeat in `visit` the error corrected in `reference`."""
    if reference.is_corrected == visit.is_corrected:
        return {}
    if visit.is_corrected:  # a reader has drawn the evaluated outline
        return _create_bounds(1)
    bounds = _create_bounds(_CORRECTION_RATIO)
    for label in bounds.keys() & reference.uncorrected_volumes_ml.keys():
        if corrected_ml := reference.volumes_ml.get(label):
            ratio = reference.uncorrected_volumes_ml[label] / corrected_ml
            bounds[label] = min(ratio, 1), max(ratio, 1)
    return bounds


def _get_other_model_bounds(reference: Visit, visit: Visit) -> Bounds:
    if not (reference.is_from_other_model or visit.is_from_other_model):
        return {}
    return _create_bounds(1 if reference.is_corrected and visit.is_corrected else _OTHER_MODEL_RATIO)


def _get_brain_model_bounds(reference: Visit, visit: Visit) -> Bounds:
    return {} if reference.brain_model == visit.brain_model else _create_bounds(_BRAIN_MODEL_RATIO)


_BOUNDS_GETTERS: dict[FindingCode, Callable[[Visit, Visit], Bounds]] = {
    FindingCode.PROTOCOL_CHANGE: _get_protocol_bounds,
    FindingCode.MANUAL_CORRECTION: _get_correction_bounds,
    FindingCode.METHOD_CHANGE: _get_other_model_bounds,
    FindingCode.BRAIN_MODEL_CHANGE: _get_brain_model_bounds,
}
_MESSAGES = {
    FindingCode.PROTOCOL_CHANGE: "The protocol changed {protocol_change} since {dates}, which shifts volumes.",
    FindingCode.MANUAL_CORRECTION: "A result that a reader corrected is compared with an automatic one.",
    FindingCode.METHOD_CHANGE: (
        "A reader's correction of a result from another model or other sequences was kept, and is compared as it is."
    ),
    FindingCode.BRAIN_MODEL_CHANGE: "The exams were skull-stripped by different models, which can change volumes.",
}


def has_method_change(visits: Sequence[Visit]) -> bool:
    """Return False if `check_method_changes` would yield nothing for any of `visits`. The cost is linear."""
    measured = [visit for visit in visits if visit.volumes_ml]
    spacings_mm = ([visit.slice_spacing_mm.get(label, 0) for visit in measured] for label in TUMOUR_LABELS)
    return (
        any(max(values, default=0) - min(values, default=0) > SPACING_TOLERANCE_MM for values in spacings_mm)
        or len({(visit.brain_model, visit.is_corrected) for visit in measured}) > 1
        or any(visit.is_from_other_model for visit in measured)
    )


def check_method_changes(
    timeline: Timeline, comparison: Comparison, simulation: ConditionGroup | None = None
) -> Iterator[QualityFinding]:
    """Yield a finding for each kind of method change between `comparison.visit` and its references in `timeline`.

    `simulation` holds the same visits at the coarsest slices among them.
    """
    visit, timelines, codes = comparison.visit, [timeline], list(_BOUNDS_GETTERS)
    simulated_visits = get_remeasured_visits(simulation) if simulation and comparison.references else []
    if simulation and len(simulated_visits) == len(simulation.visits):
        timelines.append(timeline.replace_visits(simulated_visits))
        codes.remove(FindingCode.PROTOCOL_CHANGE)
        yield from _check_simulation(comparison, timelines[-1].compare_visit(visit))
    reported = {change.reference.exam_id: change.reference for change in comparison.changes.values()}.values()
    is_explained = any(_could_explain_suggestions(variant, comparison, codes) for variant in timelines)
    for code in codes:
        get_bounds = _BOUNDS_GETTERS[code]
        references = [member for member in comparison.references if get_bounds(member, visit)]
        affected = [member for member in (*reported, visit) if get_bounds(member, visit)]
        all_bounds = (bounds for member in references for bounds in get_bounds(member, visit).values())
        is_cause = is_explained and any(low != high for low, high in all_bounds)
        if not (affected or is_cause):
            continue
        affected = affected or references
        dates = " and ".join(sorted({str(member.date) for member in affected if member is not visit}))
        message = _MESSAGES[code].format(dates=dates, protocol_change=_describe_protocol_change(affected, visit))
        if is_cause:
            message += f" That could decide the comparison with {dates}."
            yield create_review(code, message, *(member.exam_id for member in references))
        else:
            yield create_info(code, message)


def _check_simulation(direct: Comparison, simulated: Comparison) -> Iterator[QualityFinding]:
    visit = direct.visit
    references = [reference for reference in direct.references if _has_other_slices(reference, visit)]
    if not references:
        return
    dates = " and ".join(str(reference.date) for reference in references[:1] + references[1:][-1:])
    message = (
        f"The protocol changed {_describe_protocol_change(references, visit)} since {dates}, so the coarser slices "
        f"were simulated. {format_volume_pairs(simulated.visit, simulated.changes)}"
    )
    if direct.agrees_with(simulated):
        yield create_info(FindingCode.PROTOCOL_CHANGE, f"{message} That changes no suggestion.")
    else:
        message += " That gives another suggestion than the direct comparison."
        yield create_review(FindingCode.PROTOCOL_CHANGE, message, *(reference.exam_id for reference in references))


def _has_other_slices(reference: Visit, visit: Visit) -> bool:
    spacings_mm = {protocol.role: protocol.spacing_mm for protocol in reference.slices}
    return any(
        abs(protocol.spacing_mm - spacings_mm.get(protocol.role, protocol.spacing_mm)) > SPACING_TOLERANCE_MM
        for protocol in visit.slices
    )


def _describe_protocol_change(references: Sequence[Visit], visit: Visit) -> str:
    changes_dimension = all(
        any(
            (reference.slice_spacing_mm[label] > THICK_SLICE_MM) != (visit.slice_spacing_mm[label] > THICK_SLICE_MM)
            for label in _get_spacing_differences(reference, visit)
        )
        for reference in references
    )
    return "between 2D and 3D" if changes_dimension else "in slice spacing"


def _could_explain_suggestions(timeline: Timeline, comparison: Comparison, codes: Sequence[FindingCode]) -> bool:
    """Return whether `comparison` disagrees with `timeline` at the bounds of the method changes with `codes`."""
    by_exam = {member.exam_id: member for member in timeline.visits}
    visit = by_exam[comparison.visit.exam_id]
    changed = [
        (reference, all_bounds)
        for reference in (by_exam[member.exam_id] for member in comparison.references)
        if any(all_bounds := [_BOUNDS_GETTERS[code](reference, visit) for code in codes])
    ]
    if not changed:
        return False
    differences = [_get_spacing_differences(reference, visit) for reference, _ in changed]
    if any(differences) and FindingCode.PROTOCOL_CHANGE in codes:
        # No factor models a small lesion that appears or disappears with the slice spacing.
        labels = comparison.disease.labels if comparison.disease else ()
        is_thicker = any(difference_mm.get(label, 0) > 0 for difference_mm in differences for label in labels)
        category = comparison.rano.category
        if category is Category.NEW_FOCUS or (category is Category.COMPLETE and is_thicker):
            return True
        visit = replace(visit, is_accepted=False)
    for bound_index in (0, 1):
        replacements = [visit]
        for reference, all_bounds in changed:
            factors = {
                label: prod(bounds[label][bound_index] for bounds in all_bounds if label in bounds)
                for label in TUMOUR_LABELS
            }
            replacements.append(scale_visit(reference, factors, visit, timeline.rules))
        if not comparison.agrees_with(timeline.compare_alternative(visit, replacements)):
            return True
    return False


def scale_visit(reference: Visit, factors: Mapping[Label, float], visit: Visit, rules: Rules) -> Visit:
    """Return `reference` scaled by `factors`, as the method of `visit` might have measured it."""
    has_other_spacing = Label.CE in _get_spacing_differences(reference, visit)
    counterparts = {lesion.number: lesion for lesion in visit.get_lesions(Label.CE) if has_other_spacing}
    return replace(
        reference,
        volumes_ml={label: round(ml * factors.get(label, 1), 3) for label, ml in reference.volumes_ml.items()},
        lesions=[
            _scale_lesion(lesion, factors[Label.CE], counterparts.get(lesion.number), rules)
            for lesion in reference.get_lesions(Label.CE)
        ],
        ne_lesions=[
            _scale_lesion(lesion, factors[Label.NE], None, rules) for lesion in reference.get_lesions(Label.NE)
        ],
        ne_products_mm2=[product * factors[Label.NE] for product in reference.ne_products_mm2],
    )


def _scale_lesion(lesion: Lesion, factor: float, counterpart: Lesion | None, rules: Rules) -> Lesion:
    """Scale `lesion` by the volume `factor`. `counterpart` is the same lesion at another slice spacing.

    Thick slices can turn a thin rim into a measurable nodule, so the lesion takes the diameters of `counterpart` if
    their volumes differ by less than the progression threshold.
    """
    if not lesion.volume_ml:
        return lesion
    lesion = replace(lesion, volume_ml=max(round(lesion.volume_ml * factor, 3), 0.001))
    if counterpart:
        smaller_ml, larger_ml = sorted((to_decimal(lesion.volume_ml), to_decimal(counterpart.volume_ml)))
        if not has_risen(larger_ml, smaller_ml, rules.progression_volume_percent):
            lesion = replace(lesion, long_mm=counterpart.long_mm, short_mm=counterpart.short_mm)
            return replace(lesion, is_measurable=counterpart.is_measurable)
    long_mm, short_mm = (mm and mm * sqrt(factor) for mm in (lesion.long_mm, lesion.short_mm))
    return replace(lesion, long_mm=long_mm, short_mm=short_mm)
