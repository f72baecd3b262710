"""Validates the completeness and patient identity of an exam after its quiet period."""

import logging
from datetime import timedelta
from uuid import UUID

from sqlalchemy import select
from sqlalchemy.orm import Session

from db import queries
from db.states import ExamState, InstanceState
from db.tables import Exam, Patient, Series, utc_now
from node.models.selection import select_inputs
from node.records import state_machine
from node.records.headers import get_exam_preferences, list_image_hashes, read_exams
from node.records.searches import confirm_brain_exam
from node.records.tasks import HIGH_PRIORITY, LOW_PRIORITY
from node.site import Site
from node.stages.ingest.body_parts import exclude_non_brain_studies
from node.stages.ingest.grouping import list_visit_candidates, regroup_exams
from pipelines.errors import UnusableInputError
from pipelines.identification.exams import DicomExam
from pipelines.limits import MAX_FILES
from pipelines.quality.findings import FindingCode

logger = logging.getLogger(__name__)


def validate_exam(site: Site, exam_id: int, revision: UUID) -> int | None:
    """Regroup and validate exam `exam_id`, and return its priority (lowest runs first) if it is now queued.

    Return None if the exam must wait, is held, or no longer has `revision`.
    """
    with site.database.begin_write() as session:
        if (exam := queries.get_unfinished_exam(session, exam_id, revision)) is None:
            return None
        hashes, preferences = list_image_hashes(session, list_visit_candidates(exam)), get_exam_preferences(site, exam)
        if len(hashes) > MAX_FILES:
            reason = f"The visit has {len(hashes):,} images, and the limit is {MAX_FILES:,}."
            state_machine.hold_exam(exam, f"{reason} Take series out with `glionode discard {exam_id} --series UID`.")
            return None
    groups = read_exams(site, hashes, preferences)
    with site.database.begin_write() as session:
        if (exam := queries.get_unfinished_exam(session, exam_id, revision)) is None:
            return None
        candidates = list_visit_candidates(exam)
        if list_image_hashes(session, candidates) != hashes:  # images of the visit are still arriving
            state_machine.schedule_recheck(exam, utc_now() + timedelta(seconds=site.settings.listener.quiet_seconds))
            return None
        group = regroup_exams(session, candidates, groups).get(exam)
        if group is None or exam.revision != revision:
            return None
        if exclude_non_brain_studies(session, exam, group.series):
            return None
        _record_series_roles(exam, group)
        _queue_or_hold(site, session, exam, group)
        if not exam.is_rerun_requested:
            exam.is_background = queries.is_prior(session, exam)
        if exam.state is not ExamState.QUEUED:
            return None
        return LOW_PRIORITY if exam.is_background else HIGH_PRIORITY


def _queue_or_hold(site: Site, session: Session, exam: Exam, group: DicomExam) -> None:
    if reason := _check_patient_identity(session, exam):
        state_machine.hold_exam(exam, reason, FindingCode.PATIENT_IDENTITY)
        return
    may_wait, models = utc_now() < state_machine.get_arrival_deadline(site, exam), site.settings.models
    try:
        select_inputs(models, group, main_only=may_wait and models.incomplete_exams == "hold")
    except UnusableInputError as error:
        state_machine.hold_after_deadline(site, exam, str(error))
    else:
        state_machine.mark_queued(exam)
        confirm_brain_exam(site, session, exam)


def _record_series_roles(exam: Exam, group: DicomExam) -> None:
    rows = {(series.study_instance_uid, series.series_instance_uid): series for series in exam.series}
    for choice in group.selection.choices:
        row = rows[choice.series.header.study_instance_uid, choice.series.header.series_instance_uid]
        row.role, row.selected, row.reason = choice.role, choice.selected, choice.reason


def _check_patient_identity(session: Session, exam: Exam) -> str:
    """Return the reason to hold `exam` for conflicting copies or a doubtful patient identity, or an empty string."""
    if conflicts := queries.list_instances(session, [exam], InstanceState.CONFLICTING):
        return (
            f"{len(conflicts)} of its images came again under the same UID with another patient, position or pixels. "
            f"Both copies are kept. Choose with `glionode reprocess {exam.id} --use first` or `--use latest`."
        )
    if exam.was_moved:
        return ""
    remedy = (
        f"Assign its patient with `glionode patients move {exam.id} --to ID`, or correct it at its source, "
        "remove the wrong exam with `glionode discard` and send the right one."
    )
    if not exam.patient.dicom_id:
        return f"The patient ID is empty. {remedy}"
    unmoved = [other for other in exam.patient.all_exams if not other.was_moved]
    # The record's own processed exams take precedence, because a forced merge can join different demographics.
    processed = [other for other in unmoved if other.patient is exam.patient and other.results]
    for field in ("birth_date", "sex"):
        expected = queries.get_first_series_value(processed, field) or queries.get_first_series_value(unmoved, field)
        if {getattr(series, field) for series in exam.series} - {expected, ""}:
            return f"The {field.replace('_', ' ')} differs from earlier images with this patient ID. {remedy}"
    same_study = Series.study_instance_uid.in_(exam.study_uids)
    query = select(Exam.id).join(Series).join(Patient).where(Patient.id != exam.patient_id, Patient.dicom_id != "")
    if other_id := session.scalar(query.where(same_study)):
        return f"Its study UID is also in exam {other_id}, under another patient ID or issuer. {remedy}"
    return ""
