"""The rows as an outbox for the queue.

Any process schedules a task by setting a row's `due_at` in the transaction that makes the task necessary. The node
enqueues the task once it is due and clears `due_at`. `orphaned_tasks` rebuilds the queue from the same rows.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto
from uuid import NIL, UUID

from sqlalchemy import select
from sqlalchemy.orm import Session

from db import queries
from db.states import AWAITS_COMPARISON
from db.tables import Commitment, Delivery, Exam, Output, Patient, Remeasurement, Search
from node.site import Site

HIGH_PRIORITY, LOW_PRIORITY = 1, 2
_BATCH_SIZE = 25

type _ScheduledRow = Exam | Patient | Remeasurement | Search | Commitment | Delivery


class TaskKind(StrEnum):
    VALIDATE = auto()
    PROCESS = auto()
    REMEASURE = auto()
    FOLLOW_UP = auto()
    FETCH = auto()
    DELIVER = auto()
    COMMIT = auto()


@dataclass(frozen=True)
class Task:
    """One workflow's input. It holds no patient data, because the queue is not covered by erasure."""

    kind: TaskKind
    row_id: int
    """The ID of the exam, patient, remeasurement, search or commitment request, depending on `kind`."""
    revision: UUID = NIL
    """The revision of the exam or patient. The task has no effect once the row has another."""
    destination: str = ""
    priority: int = field(default=HIGH_PRIORITY, compare=False)

    @property
    def key(self) -> str:
        """The deduplication ID. The queue holds at most one unfinished task with this key."""
        return f"{self.kind}:{self.row_id}:{self.revision}:{self.destination}"


def enqueue_due_tasks(site: Site, cutoff: datetime, enqueue: Callable[[Task], bool]) -> None:
    """Pass each task that was due at `cutoff` to `enqueue`. It stays due if `enqueue` returns False.

    A task that starts at once cannot write before this transaction has cleared its `due_at`.
    """
    with site.database.begin_read() as session:
        if not _find_due_tasks(session, cutoff, limit=1):
            return
    with site.database.begin_write() as session:
        for task, rows in _find_due_tasks(session, cutoff, _BATCH_SIZE).items():
            for row in rows if enqueue(task) else ():
                row.due_at = None


def mark_patient_current(site: Site, patient_id: int, revision: UUID) -> None:
    """Record that the follow-up task for `revision` of patient `patient_id` has finished."""
    with site.database.begin_write() as session:
        if patient := queries.get_patient_at_revision(session, patient_id, revision):
            patient.revision = patient.due_at = None


def _find_due_tasks(session: Session, cutoff: datetime, limit: int) -> dict[Task, list[_ScheduledRow]]:
    tasks = defaultdict[Task, list[_ScheduledRow]](list)
    exams = select(Exam).where(Exam.due_at <= cutoff).order_by(Exam.is_background, Exam.due_at)
    for exam in session.scalars(exams.limit(limit)):
        is_background = exam.is_background if exam.is_rerun_requested else queries.is_prior(session, exam)
        priority = LOW_PRIORITY if is_background else HIGH_PRIORITY
        tasks[Task(TaskKind.VALIDATE, exam.id, exam.revision, priority=priority)].append(exam)
    patients = select(Patient).where(Patient.due_at <= cutoff).order_by(Patient.due_at)
    for patient in session.scalars(patients.limit(limit)):
        task = Task(TaskKind.FOLLOW_UP, patient.id, patient.revision or NIL, priority=_get_priority(patient))
        tasks[task].append(patient)
    for row in session.scalars(select(Remeasurement).where(Remeasurement.due_at <= cutoff).limit(limit)):
        tasks[Task(TaskKind.REMEASURE, row.id, priority=_get_priority(row.result.exam.patient))].append(row)
    for search in session.scalars(select(Search).where(Search.due_at <= cutoff)):
        tasks[Task(TaskKind.FETCH, search.id)].append(search)
    for request in session.scalars(select(Commitment).where(Commitment.due_at <= cutoff)):
        tasks[Task(TaskKind.COMMIT, request.id)].append(request)
    # All deliveries of one exam to one destination share a task, and so an association.
    deliveries = select(Output.exam_id, Delivery).join(Delivery.output).where(Delivery.due_at <= cutoff)
    for exam_id, delivery in session.execute(deliveries):
        tasks[Task(TaskKind.DELIVER, exam_id, destination=delivery.destination)].append(delivery)
    return tasks


def _get_priority(patient: Patient) -> int:
    """A task that a report waits for has the high priority."""
    return HIGH_PRIORITY if any(exam.reason == AWAITS_COMPARISON for exam in patient.all_exams) else LOW_PRIORITY
