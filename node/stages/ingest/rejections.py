"""Applies rejection notes: the rejected instances are removed from their exam and are never used again."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from db import queries
from db.states import InstanceState, ReviewState
from db.tables import Exam, Instance, Output, Rejection, Series
from node.records.headers import read_headers
from node.records.results import record_review_decision
from node.records.state_machine import update_exam_state
from node.site import Site
from node.stages.ingest.removal import remove_instances
from pipelines.dicom import header
from pipelines.dicom.rejection_notes import RejectionNote, RejectionReason

logger = logging.getLogger(__name__)

_EMPTY_REASON = "Its images were withdrawn by a rejection note."


def find_rejected_objects(session: Session, objects: Sequence[header.InstanceHeader]) -> list[header.InstanceHeader]:
    """Return those of `objects` that a recorded rejection matches."""
    rejections, sop_uids = defaultdict(list), {instance.sop_instance_uid for instance in objects}
    for rejection in queries.find_by_uids(session, select(Rejection), Rejection.sop_instance_uid, sop_uids):
        rejections[rejection.sop_instance_uid].append(rejection)
    return [
        instance
        for instance in objects
        if any(
            rejection.series_instance_uid in ("", instance.series_instance_uid)
            and rejection.dicom_id in (None, instance.patient.id)
            for rejection in rejections[instance.sop_instance_uid]
        )
    ]


def apply_rejection_note(
    site: Site, session: Session, row: Instance, note_header: header.InstanceHeader, note: RejectionNote
) -> list[Instance]:
    """Record and apply `note`, which has the instance `row` and `note_header`. Return the copies to reindex.

    Those copies awaited a reader's decision in a conflict with an image that is now rejected.
    """
    row.state = InstanceState.REJECTION_NOTE
    session.flush()
    references = note.references | _expand_references(session, note)
    sop_uids = {sop_uid for _, sop_uid in references}
    stored = read_headers(site, queries.find_by_uids(session, select(Instance), Instance.sop_instance_uid, sop_uids))
    dicom_id = _get_rejected_patient_id(note, note_header, stored.values())
    session.add_all(
        Rejection(note_id=row.id, series_instance_uid=series_uid, sop_instance_uid=sop_uid, dicom_id=dicom_id)
        for series_uid, sop_uid in references
    )
    rejected_paths = {instance.path for instance in find_rejected_objects(session, list(stored.values()))}
    rejected = [instance for instance, stored_object in stored.items() if stored_object.path in rejected_paths]
    used_keys = {(image.series, image.sop_instance_uid) for image in rejected if image.state is InstanceState.IN_USE}
    conflicts = [copy for copy in stored if copy.state is InstanceState.CONFLICTING and copy not in rejected]
    released_copies = [copy for copy in conflicts if (copy.series, copy.sop_instance_uid) in used_keys]
    by_exam = defaultdict[Exam, list[Instance]](list)
    for instance in rejected:
        if instance.series:
            by_exam[instance.series.exam].append(instance)
        elif instance.state is not InstanceState.REJECTION_NOTE:
            instance.mark_unused(InstanceState.REJECTED)
    sender_site = replace(site, actor=f"{note_header.sender or 'import'} (rejection note)")
    for exam, instances in by_exam.items():
        logger.warning("Exam %d: a rejection note (%s) withdraws %d images.", exam.id, note.reason, len(instances))
        detail = f"exam {exam.id}, {len(instances)} images, reason {note.reason}"
        sender_site.add_audit_entry(session, "discard", exam.patient, detail)
        remove_instances(session, exam, instances, InstanceState.REJECTED, _EMPTY_REASON)
    _reject_results(sender_site, session, sop_uids, by_exam)
    return released_copies


def _expand_references(session: Session, note: RejectionNote) -> set[tuple[str, str]]:
    """Return references to the indexed images of the series and studies that `note` lists without instances."""
    in_series = Series.series_instance_uid.in_(note.whole_series_uids)
    in_study = Series.study_instance_uid.in_(note.whole_study_uids)
    query = select(Series.series_instance_uid, Instance.sop_instance_uid).join(Instance.series)
    return {(series_uid, sop_uid) for series_uid, sop_uid in session.execute(query.where(in_series | in_study))}


def _get_rejected_patient_id(
    note: RejectionNote, note_header: header.InstanceHeader, stored: Collection[header.InstanceHeader]
) -> str | None:
    """Return the ID under which the objects are rejected, or None if the rejection applies to any ID.

    An archive that corrects the patient may keep the UIDs. It may also have corrected the ID in the note itself.
    """
    stored_ids = {instance.patient.id for instance in stored}
    has_rejected_id = note_header.patient.id in stored_ids if stored_ids else note_header.patient.id != ""
    return note_header.patient.id if has_rejected_id and note.reason is not RejectionReason.QUALITY else None


def _reject_results(site: Site, session: Session, sop_uids: Collection[str], changed_exams: Collection[Exam]) -> None:
    """Reject each result whose current objects are among `sop_uids`, unless the note has withdrawn it already."""
    for output in queries.find_by_uids(session, select(Output), Output.sop_instance_uid, sop_uids):
        result, exam = output.result, output.exam
        if not result or output.superseded_at or result.review is ReviewState.REJECTED:
            continue
        if exam in changed_exams and exam.result_is_withdrawn:
            continue
        for current_output in result.current_outputs:
            current_output.supersede()
        record_review_decision(site, result, ReviewState.REJECTED)
        update_exam_state(site, exam)
        exam.patient.schedule_comparison()
        site.add_audit_entry(session, "reject", exam.patient, result.title)
