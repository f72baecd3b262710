"""Rebuilds the queue from the rows.

A task is orphaned if its row is unfinished, its `due_at` was cleared, and no live workflow has it. That happens after
the death of a worker, a restore, and an upgrade that changes the workflows.
"""

from collections.abc import Container
from uuid import NIL

from sqlalchemy import select

from db.states import UNFINISHED_STATES, DeliveryState, FetchState, RemeasurementState
from db.tables import Commitment, Delivery, Exam, Patient, Remeasurement, Search, utc_now
from node.records.deliveries import requires_acceptance
from node.records.remeasurements import restart_remeasurement
from node.records.state_machine import record_interruption, schedule_recheck
from node.records.tasks import Task, TaskKind
from node.site import Site


def reschedule_orphaned_tasks(site: Site, active_keys: Container[str], *, counts_as_interruption: bool = True) -> None:
    """Make each dispatched task due again whose `Task.key` is not in `active_keys`.

    The caller must not enqueue tasks between reading `active_keys` and this call. With `counts_as_interruption`, an
    exam or remeasurement fails after repeated reschedules.
    """
    with site.database.begin_write() as session:
        exams = select(Exam.id, Exam.revision).where(Exam.state.in_(UNFINISHED_STATES), Exam.due_at.is_(None))
        for exam_id, revision in session.execute(exams).all():
            tasks = (Task(kind, exam_id, revision) for kind in (TaskKind.VALIDATE, TaskKind.PROCESS))
            if all(task.key not in active_keys for task in tasks):
                exam = session.get_one(Exam, exam_id)
                if counts_as_interruption:
                    record_interruption(exam, "Its worker exited or stopped sending heartbeats.")
                else:
                    schedule_recheck(exam)
        is_dispatched = Remeasurement.state == RemeasurementState.PENDING, Remeasurement.due_at.is_(None)
        for remeasurement in session.scalars(select(Remeasurement).where(*is_dispatched)).all():
            if Task(TaskKind.REMEASURE, remeasurement.id).key not in active_keys:
                restart_remeasurement(remeasurement, counts_as_interruption=counts_as_interruption)
        for patient in session.scalars(select(Patient).where(Patient.revision.is_not(None))).all():
            task = Task(TaskKind.FOLLOW_UP, patient.id, patient.revision or NIL)
            if not patient.due_at and task.key not in active_keys:
                patient.revision = None  # stays None if the patient was merged meanwhile
                patient.schedule_comparison()
        for search in session.scalars(select(Search).where(Search.state == FetchState.PENDING)).all():
            if not search.due_at and Task(TaskKind.FETCH, search.id).key not in active_keys:
                search.due_at = utc_now()
        for request in session.scalars(select(Commitment).where(Commitment.due_at.is_(None))).all():
            if Task(TaskKind.COMMIT, request.id).key not in active_keys:
                request.due_at = utc_now()
        deliveries = select(Delivery).where(Delivery.state == DeliveryState.PENDING, Delivery.due_at.is_(None))
        for delivery in session.scalars(deliveries).all():
            output = delivery.output
            task = Task(TaskKind.DELIVER, output.exam_id, destination=delivery.destination)
            is_sendable = delivery in output.exam.pending_deliveries and not requires_acceptance(site, output.result)
            if is_sendable and task.key not in active_keys:
                delivery.due_at = utc_now()
