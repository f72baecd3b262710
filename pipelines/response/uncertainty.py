"""Checks whether the second reader, or the model's own uncertainty, changes a suggestion.

A reader's bias is nearly constant across a patient's exams, and cancels in a change. The visit is therefore scaled by
the factor that gives an alternative's change from the baseline or the nadir, and the rules are run again.
"""

import math
from collections.abc import Iterator

from pipelines.quality.alternatives import Alternative
from pipelines.quality.findings import FindingCode, QualityFinding
from pipelines.response.method_changes import scale_visit
from pipelines.response.rules import Category, create_review
from pipelines.response.timeline import Comparison, Timeline
from pipelines.response.visits import Disease
from pipelines.vocabulary import TUMOUR_LABELS, Label

_EXCLUSION_CODES = (FindingCode.LESION_NOT_ENHANCING, FindingCode.LESION_IN_SKULL)
_CAUSES = {
    (Alternative.SECOND_READER,): "The second reader's volumes",
    (Alternative.LOWER, Alternative.UPPER): "Other outlines within the model's own uncertainty",
}


def check_uncertainty(timeline: Timeline, comparison: Comparison) -> Iterator[QualityFinding]:
    """Yield at most one finding for `comparison`, which was computed from the measurements in `timeline`."""
    if comparison.baseline_is_assumed:
        return
    if _is_dependent_on_exclusion(comparison):
        message = "The suggestion depends on a region that the model labelled as CE, and that is not counted."
        yield create_review(FindingCode.UNCERTAIN_CATEGORY, message)
        return
    if not (comparison.references and comparison.visit.alternative_ratios):
        return
    if any(change.reference.conditions != comparison.visit.conditions for change in comparison.changes.values()):
        comparison = timeline.compare_visit(comparison.visit)  # without the remeasured changes, which decide nothing
    for alternatives, cause in _CAUSES.items():
        if _is_suggestion_sensitive(timeline, comparison, alternatives):
            exam_ids = {change.reference.exam_id for key, change in comparison.changes.items() if key[1] != "previous"}
            yield create_review(FindingCode.UNCERTAIN_CATEGORY, f"{cause} give another suggestion.", *sorted(exam_ids))
            return


def _is_dependent_on_exclusion(comparison: Comparison) -> bool:
    """Return whether a complete response depends on a lesion that was excluded, however small that lesion is."""
    return (
        comparison.rano.category is Category.COMPLETE
        and comparison.disease is not Disease.NON_ENHANCING
        and any(finding.code in _EXCLUSION_CODES for finding in comparison.visit.findings)
    )


def _is_suggestion_sensitive(timeline: Timeline, comparison: Comparison, alternatives: tuple[Alternative, ...]) -> bool:
    visit = comparison.visit
    if comparison.rano.category is Category.COMPLETE and Alternative.SECOND_READER in alternatives:
        ratios = visit.alternative_ratios.get(Alternative.SECOND_READER, {})
        if comparison.disease and any(ratios.get(label) == math.inf for label in comparison.disease.labels):
            return True
    factors = {label: [1.0, *_get_factors(comparison, label, alternatives)] for label in TUMOUR_LABELS}
    for select_extreme in (min, max):
        extremes = {label: select_extreme(values) for label, values in factors.items()}
        if set(extremes.values()) != {1}:
            scaled = scale_visit(visit, extremes, visit, timeline.rules)
            if not comparison.agrees_with(timeline.replace_visits([scaled]).compare_visit(scaled)):
                return True
    return False


def _get_factors(comparison: Comparison, label: Label, alternatives: tuple[Alternative, ...]) -> Iterator[float]:
    """Yield the visit's ratio in each of `alternatives`, divided by those of the baseline and the nadir.

    A reference without a second reading, such as a corrected one, has a second-reader ratio of 1.
    """
    changes = [comparison.changes.get((label, name)) for name in ("baseline", "nadir")]
    references = [change.reference for change in changes if change]
    for alternative in alternatives:
        ratio = comparison.visit.alternative_ratios.get(alternative, {}).get(label)
        default = 1.0 if alternative is Alternative.SECOND_READER else None
        for reference in references:
            reference_ratio = reference.alternative_ratios.get(alternative, {}).get(label, default)
            if ratio is not None and reference_ratio and math.isfinite(ratio + reference_ratio):
                yield ratio / reference_ratio
