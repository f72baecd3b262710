"""Regroups series into exam rows according to the visits that their headers indicate."""

from sqlalchemy.orm import Session

from db import queries
from db.tables import Exam, Series, utc_now
from node.records.state_machine import schedule_recheck
from pipelines.identification.exams import EXAM_SPAN, DicomExam


def list_visit_candidates(exam: Exam) -> list[Exam]:
    """Return `exam`, followed by the patient's other exams that could belong to the same visit."""
    return list(dict.fromkeys([exam, *queries.find_nearby_exams(exam.patient, exam.started_at, EXAM_SPAN)]))


def regroup_exams(session: Session, exams: list[Exam], groups: list[DicomExam]) -> dict[Exam, DicomExam]:
    """Assign each of `groups` to one of `exams` or to a new row, and return the group of each row.

    An exam whose series change is rechecked, and one that is left without series is deleted.
    """
    series_rows = {(row.study_instance_uid, row.series_instance_uid): row for exam in exams for row in exam.series}
    old_series = {exam: set(exam.series) for exam in exams}
    members = {
        group: [series_rows[item.header.study_instance_uid, item.header.series_instance_uid] for item in group.series]
        for group in groups
    }
    assigned: dict[Exam, DicomExam] = {}
    for group in sorted(groups, key=lambda group: -sum(series.selected for series in members[group])):
        exam = _select_exam_row(members[group], assigned)
        session.add(exam)
        assigned[exam] = group
        exam.date, exam.started_at = group.date, group.started_at
    for exam, group in assigned.items():
        if set(members[group]) != old_series.get(exam):
            exam.last_received_at = max(old.last_received_at for old in exams if old_series[old] & set(members[group]))
            schedule_recheck(exam, max(old.due_at or utc_now() for old in exams))
        for series in members[group]:
            series.exam = exam
    for exam in exams:
        if not exam.series:
            _merge_empty_exam(session, exam, next(iter(old_series[exam])).exam)
    return assigned


def _select_exam_row(members: list[Series], assigned: dict[Exam, DicomExam]) -> Exam:
    """Return an unassigned exam of `members`, or a new one. Selected series come first, to keep their result."""
    candidates = [row.exam for row in sorted(members, key=lambda row: not row.selected) if row.exam not in assigned]
    origin = members[0].exam
    return candidates[0] if candidates else Exam(patient=origin.patient, overruled_copies=origin.overruled_copies)


def _merge_empty_exam(session: Session, exam: Exam, successor: Exam) -> None:
    if exam.result:
        exam.result.supersede()
    for result in list(exam.results):
        result.exam = successor
    for output in list(exam.outputs):
        output.exam = successor
    for proposal in list(exam.proposals):
        proposal.exam = successor
    successor.add_overruled_copies(exam.overruled_copies or ())
    exam.patient.schedule_comparison()
    session.delete(exam)
