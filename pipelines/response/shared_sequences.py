"""Compares a visit with references that have other sequences, through measurements from the shared sequences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from pipelines.measurement.lesion_types import Lesion
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.response.conditions import ComparisonPlan, ConditionGroup
from pipelines.response.new_lesions import format_lesions
from pipelines.response.remeasured import copy_lesion_statuses, get_lost_lesions, get_remeasured_visits
from pipelines.response.rules import Category, Suggestion
from pipelines.response.timeline import Changes, Comparison, Timeline, compute_changes, format_volume_pairs
from pipelines.response.visits import MissingExam, Visit
from pipelines.vocabulary import TUMOUR_LABELS, Label, format_roles

_PENDING = Suggestion(Category.PENDING, "Exams that differ in their sequences or slices are being remeasured.")


@dataclass(frozen=True)
class MatchedComparison:
    """A comparison in which the visit and all its references have the same model and sequences."""

    visit: Visit
    """The visit with its original volumes, whereas `comparison.visit` may be a remeasurement."""
    timeline: Timeline
    """The measurements from which `comparison` was computed."""
    comparison: Comparison
    complete: tuple[Timeline, Comparison]
    """The timeline and comparison with all references, including those omitted because they change no category."""
    findings: Sequence[QualityFinding] = ()
    missing_exams: Sequence[MissingExam] = ()
    """The references that cannot be measured from the same sequences."""


def compare_matched(
    timeline: Timeline, direct: Comparison, plan: ComparisonPlan, previous: Visit | None
) -> MatchedComparison:
    """Compare `direct.visit` with its references and `previous` from their shared sequences, according to `plan`.

    `direct` is the comparison of the original results in `timeline`, which skips every reference with other sequences.
    """
    visit, group = direct.visit, plan.shared_sequences
    if any(required.conditions not in member.remeasured for required in plan.groups for member in required.visits):
        if plan.references:
            direct = Comparison(visit, direct.episode, _PENDING, _PENDING)
        return MatchedComparison(visit, timeline, direct, (timeline, direct))
    direct = _add_previous_changes(direct, previous)
    shared = {member.exam_id: member for member in get_remeasured_visits(group)} if group else {}
    if not group or any(member.exam_id not in shared for member in (visit, *plan.references[:1])):
        missing_exams = list(_get_missing_exams(visit, plan.references, direct))
        return MatchedComparison(visit, timeline, direct, (timeline, direct), missing_exams=missing_exams)

    shared_timeline, has_more_sequences = timeline.replace_visits(shared.values()), visit.conditions != group.conditions
    complete = _add_previous_changes(shared_timeline.compare_visit(visit), previous and shared.get(previous.exam_id))
    selected_timeline, selected, review_reasons = (
        _select_comparison(timeline, direct, shared_timeline, complete, plan)
        if has_more_sequences
        else (shared_timeline, complete, [])
    )
    if selected is complete:
        review_reasons += _check_lost_lesions(group, complete)
        if complete.references and any(member.is_remeasured for member in (*complete.references, complete.visit)):
            roles = format_roles(group.conditions.sequences)
            selected = _append_reason(selected, f"These sizes are from {roles} alone.")
    changes = _merge_changes(visit, timeline, selected, complete)
    finding = _create_finding(visit, group, complete.visit, changes, review_reasons)
    if not has_more_sequences:
        visit = replace(visit, lesions=complete.visit.lesions, ne_lesions=complete.visit.ne_lesions)
    elif previous and previous.exam_id in shared and previous.sequences != visit.sequences:
        visit = copy_lesion_statuses(visit, complete.visit)
    references = [shared.get(member.exam_id, member) for member in plan.references]
    missing_exams = list(_get_missing_exams(complete.visit, references, complete))
    selected = replace(selected, changes=changes)
    return MatchedComparison(visit, selected_timeline, selected, (shared_timeline, complete), [finding], missing_exams)


def _create_finding(
    visit: Visit, group: ConditionGroup, remeasured: Visit, changes: Changes, review_reasons: Sequence[str]
) -> QualityFinding:
    sentences = [
        f"The exams differ in their sequences, and are compared from {format_roles(group.conditions.sequences)} alone.",
        format_volume_pairs(remeasured, {key: change for key, change in changes.items() if change.is_remeasured}),
        *(
            f"The corrected result of {member.date} cannot be remeasured."
            for member in group.visits
            if member.is_corrected and member.conditions != group.conditions
        ),
        *review_reasons,
    ]
    severity, message = Severity.REVIEW if review_reasons else Severity.INFO, " ".join(filter(None, sentences))
    subject = " ".join(str(member.exam_id) for member in group.visits if member.conditions != visit.conditions)
    return QualityFinding(FindingCode.SEQUENCE_CHANGE, severity, message, subject=subject)


def _select_comparison(
    timeline: Timeline, direct: Comparison, shared_timeline: Timeline, complete: Comparison, plan: ComparisonPlan
) -> tuple[Timeline, Comparison, list[str]]:
    """Select between a visit's original result and its remeasurement, and return the reasons for a review.

    The original result is more accurate, so it is used unless an exam with fewer sequences affects a suggestion.
    """
    visit = direct.visit
    unmatched = {reference.exam_id for reference in plan.references if reference.conditions != visit.conditions}
    if not (unmatched and complete.references):
        return timeline, direct, []
    original_timeline = timeline.exclude_exams(unmatched)
    original = original_timeline.compare_visit(visit)
    remeasured = shared_timeline.exclude_exams(unmatched).compare_visit(visit)
    if direct.references and _get_outcome(remeasured) == _get_outcome(complete):
        return timeline, direct, []
    are_both_alarming = complete.rano.is_progression and original.is_alarming
    if not original.references or original.agrees_with(remeasured) or are_both_alarming:
        return shared_timeline, complete, []
    reasons = ["Among the exams that have all the sequences of this one, leaving some out changes the suggestion."]
    return (original_timeline, original, reasons) if original.is_alarming else (shared_timeline, complete, reasons)


def _get_outcome(comparison: Comparison) -> list[object]:
    return list(map(attrgetter("label", "progression_date", "confirmed_response"), comparison.suggestions))


def _add_previous_changes(comparison: Comparison, previous: Visit | None) -> Comparison:
    changes = compute_changes(comparison.visit, {(label, "previous"): previous for label in TUMOUR_LABELS})
    return replace(comparison, changes=changes | comparison.changes)


def _merge_changes(visit: Visit, timeline: Timeline, selected: Comparison, complete: Comparison) -> Changes:
    """Return each change from the original volumes if both exams have equal conditions, and otherwise as remeasured."""
    originals = {original.exam_id: original for original in timeline.visits}
    changes = dict(selected.changes)
    for key, change in complete.changes.items():
        if originals[change.reference.exam_id].conditions != visit.conditions:
            changes[key] = replace(change, is_remeasured=change.reference.is_remeasured or complete.visit.is_remeasured)
        else:
            reference = originals[changes.get(key, change).reference.exam_id]
            changes |= compute_changes(visit, {key: reference})
    return changes


def _append_reason(comparison: Comparison, sentence: str) -> Comparison:
    rano, volumetric = (replace(part, reason=f"{part.reason} {sentence}") for part in comparison.suggestions)
    return replace(comparison, rano=rano, volumetric=volumetric)


def _check_lost_lesions(group: ConditionGroup, comparison: Comparison) -> Iterator[str]:
    visits = (*comparison.references, comparison.visit) if comparison.references else ()
    used = {visit.exam_id: visit for visit in visits}
    for original in group.visits:
        if not (remeasured := used.get(original.exam_id)):
            continue
        lost = (lesion for label in (Label.CE, Label.NE) for lesion in get_lost_lesions(original, remeasured, label))
        if lesions := [lesion for lesion in lost if _could_change_category(lesion, original, comparison)]:
            yield f"The remeasurement of {original.date} lacks {format_lesions(lesions)}."


def _could_change_category(lesion: Lesion, original: Visit, comparison: Comparison) -> bool:
    """Return whether `lesion` could change a category. It is in `original`, but not in the remeasurement of it."""
    if lesion.label is Label.CE and lesion.is_measurable:
        return True
    if original.exam_id != comparison.visit.exam_id:
        return False
    is_evaluated = comparison.disease is not None and lesion.label in comparison.disease.labels
    may_be_new = not lesion.parents and (lesion.label is Label.CE or (is_evaluated and lesion.is_measurable))
    return may_be_new or (is_evaluated and comparison.rano.category is Category.COMPLETE)


def _get_missing_exams(visit: Visit, references: Sequence[Visit], comparison: Comparison) -> Iterator[MissingExam]:
    for reference in references if comparison.references else ():
        if reference.sequences != visit.sequences:
            description = f"The exam of {reference.date} cannot be measured from the same sequences"
            yield MissingExam(f"exam-{reference.exam_id}", description, reference.date)
