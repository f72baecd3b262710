"""Tracks a patient's lesions from each result to the next one that was measured under the same conditions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, pairwise

import numpy as np
from sqlalchemy import select

from db.documents import ComparisonContent, TrackedGroup, TrackedLesion
from db.tables import Comparison, Remeasurement, Result
from node.outputs.files import LABELS_FILE
from node.outputs.summary_reader import read_lesion_measurements
from node.records.history.measurements import read_lesions
from node.records.history.patient_history import GroupMember, History
from node.records.label_encoding import decode_labels
from node.records.result_files import load_segmentation
from node.site import Site
from node.stages.followup.alignment import AlignedResult, align_results
from pipelines.dicom.series import group_by
from pipelines.imaging.nifti import read_nifti
from pipelines.imaging.volume import Volume, transform_points
from pipelines.measurement.lesion_types import Lesion
from pipelines.measurement.lesions import find_components
from pipelines.measurement.tracking import TrackingInput, track_lesions
from pipelines.response.visits import Conditions
from pipelines.vocabulary import Label

# A lesion that appears only in a simulation is never reported, so it must not consume a patient's lesion number.
_FIRST_SIMULATED_NUMBER = 1_000_000
type _Contents = dict[Result, ComparisonContent]
_TRACKED_LABELS = (Label.CE, Label.NE)


def compute_comparisons(
    site: Site, history: History, unused_numbers: Mapping[Label, Iterator[int]]
) -> list[Comparison]:
    """Return new comparison rows for `history`, or an empty list if the stored rows are complete and still valid.

    New lesions take their numbers from `unused_numbers`. No remeasurement may be pending. The caller stores the rows.
    """
    entries = {entry.result: entry for entry in history.chain.values() if entry.result.has_anatomy}
    if _is_up_to_date(history, list(entries)):
        return []
    alignments = {aligned.result: aligned for aligned in align_results(site, list(entries))}
    contents = {result: ComparisonContent(from_frame=alignments[result].from_frame.tolist()) for result in alignments}
    used_numbers = defaultdict[object, set[int]](set)
    for conditions, members in _list_tracking_series(history, alignments):
        inputs = [_create_tracking_inputs(site, history, member, alignments, contents) for member in members]
        tracked = {}
        for label in _TRACKED_LABELS:
            used = used_numbers[label, conditions.sequences, conditions.slices and conditions]
            unused = count(_FIRST_SIMULATED_NUMBER) if conditions.slices else unused_numbers[label]
            lesions_by_member = track_lesions([by_label[label] for by_label in inputs], used, unused, label)
            tracked[label] = [[TrackedLesion(**vars(lesion)) for lesion in lesions] for lesions in lesions_by_member]
        for member, ce_lesions, ne_lesions in zip(members, tracked[Label.CE], tracked[Label.NE], strict=True):
            content, changes = contents[member.entry.result], dict[str, object]()
            if conditions == member.entry.conditions:
                changes |= {"lesions": ce_lesions, "ne_lesions": ne_lesions}
            if conditions in history.groups:
                group = TrackedGroup(lesions=ce_lesions, ne_lesions=ne_lesions, basis=member.basis)
                changes["groups"] = content.groups | {conditions.key: group}
            contents[member.entry.result] = content.model_copy(update=changes)
    return [
        Comparison(
            result_id=result.id,
            root_patient_id=history.patient.id,
            frame=alignments[result].frame,
            basis=entries[result].basis,
            content=content,
        )
        for result, content in contents.items()
    ]


def _is_up_to_date(history: History, results: Sequence[Result]) -> bool:
    comparisons = (history.get_comparison(result.exam_id) for result in results)
    return all(comparison and comparison.content.ne_lesions is not None for comparison in comparisons) and all(
        history.get_tracked_lesions(member, conditions)
        for conditions, members in history.groups.items()
        for member in members
        if member.is_measured
    )


def _list_tracking_series(
    history: History, alignments: Mapping[Result, AlignedResult]
) -> list[tuple[Conditions, list[GroupMember]]]:
    """Return the measurements to track together, in the order in which their lesions are numbered.

    The complete exams come first, and the simulations last.
    """
    entries = group_by(history.chain.values(), lambda entry: entry.conditions)
    by_conditions = {group[0].conditions: [GroupMember(entry) for entry in group] for group in entries} | history.groups
    series = []
    for conditions, members in by_conditions.items():
        measured = (member for member in members if member.is_measured)
        frames = group_by(measured, lambda member: alignments[member.entry.result].frame)
        series += [(conditions, frame_members) for frame_members in frames]
    return sorted(
        series,
        key=lambda item: (bool(item[0].slices), -len(item[0].sequences), -max(row.entry.result.id for row in item[1])),
    )


def _create_tracking_inputs(
    site: Site, history: History, member: GroupMember, alignments: Mapping[Result, AlignedResult], contents: _Contents
) -> dict[Label, TrackingInput]:
    result, labels, inputs = member.entry.result, _read_labels(site, member), {}
    aligned, previous = alignments[result], dict(pairwise(reversed(list(alignments)))).get(result)
    for label in _TRACKED_LABELS:
        components = find_components(labels, label)
        measurements = read_lesion_measurements((member.remeasurement or result).summary, label)
        # Release 0.3.0 stored at most three NE lesions.
        if len(measurements) < sum(not component.is_subthreshold for component in components):
            measurements = load_segmentation(site, result).lesions[label]
        numbered = _list_numbered_lesions(history, result, contents, label)
        # Original results with different sequences are tracked separately, so numbers are inherited by position.
        has_other_sequences = previous and set(previous.sequences) != set(result.sequences)
        if previous and has_other_sequences and alignments[previous].frame == aligned.frame:
            matrix = aligned.from_frame @ np.linalg.inv(alignments[previous].from_frame)
            numbered += [
                replace(lesion, centre_lps=transform_points(matrix, np.array(lesion.centre_lps)).tolist())
                for lesion in _list_numbered_lesions(history, previous, contents, label)
            ]
        inputs[label] = TrackingInput(components, measurements, np.linalg.inv(aligned.from_frame), numbered)
    return inputs


def _list_numbered_lesions(history: History, result: Result, contents: _Contents, label: Label) -> list[Lesion]:
    """Return the lesions of all measurements of the exam of `result`, as last stored and as in the new `contents`."""
    comparisons = (row.comparison for row in reversed(result.exam.results))
    stored = next((row.content for row in comparisons if row and row.root_patient_id == history.patient.id), None)
    available = filter(None, (stored, contents[result]))
    groups = (group for content in available for group in (content, *content.groups.values()))
    lesions = (lesion for group in groups for lesion in read_lesions(group, label) or ())
    return [lesion for lesion in lesions if lesion.centre_lps and lesion.number < _FIRST_SIMULATED_NUMBER]


def _read_labels(site: Site, member: GroupMember) -> Volume:
    if member.remeasurement is None:
        return read_nifti(site.storage.results / member.entry.result.directory / LABELS_FILE)
    with site.database.begin_read() as session:
        query = select(Remeasurement.labels).where(Remeasurement.id == member.remeasurement.id)
        return decode_labels(session.scalars(query).one() or b"")
