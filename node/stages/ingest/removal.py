"""Removes instances from an exam."""

from collections.abc import Collection

from sqlalchemy import update
from sqlalchemy.orm import Session

from db import queries
from db.states import ExamState, InstanceState
from db.tables import Exam, Instance
from node.records.state_machine import close_exam, schedule_recheck, withdraw_result
from pipelines.quality.findings import FindingCode


def remove_instances(
    session: Session, exam: Exam, instances: Collection[Instance], state: InstanceState, empty_reason: str
) -> None:
    """Detach `instances` from `exam` with `state`, and recheck `exam`, or close it with `empty_reason` if empty."""
    used_series = [row.series for row in instances if row.series and row.state is InstanceState.IN_USE]
    if not exam.result or exam.result_series_uids & {series.series_instance_uid for series in used_series}:
        withdraw_result(exam, FindingCode.EXAM_WITHDRAWN)
    for instance in instances:
        instance.mark_unused(state)
        instance.series = None
    exam.patient.schedule_comparison()
    for related in {*exam.patient.exams, *queries.find_exams_by_study(session, exam.study_uids)}:
        is_held = related.series and related.state is ExamState.HELD
        if is_held and related.hold_code in ("", FindingCode.PATIENT_IDENTITY):
            schedule_recheck(related)  # the removed instances may have caused its hold
    schedule_recheck(exam)
    delete_unused_series(session, exam)
    close_exam_if_empty(session, exam, empty_reason)


def delete_unused_series(session: Session, exam: Exam) -> None:
    """Delete the series of `exam` that have no instance in use."""
    in_use = {instance.series for instance in queries.list_instances(session, [exam], InstanceState.IN_USE)}
    for series in set(exam.series) - in_use:
        session.execute(update(Instance).where(Instance.series == series).values(series_id=None))
        session.delete(series)
    session.flush()
    session.expire(exam, ["series"])


def close_exam_if_empty(session: Session, exam: Exam, reason: str) -> None:
    """Delete `exam` if it has no series, or close it with `reason` if it has results, which record what was sent."""
    if exam.series:
        return
    patient = exam.patient
    patient.schedule_comparison()
    if not exam.results:
        session.delete(exam)
        session.flush()
        session.expire(patient, ["exams"])
        return
    if exam.result:
        exam.result.supersede()
    close_exam(exam, reason)
