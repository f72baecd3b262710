"""Connects the stages: which steps each kind of task runs, and what is recorded when one keeps failing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from pynetdicom import evt

from db import queries
from db.tables import utc_now
from node.dicom import commitment
from node.records.remeasurements import fail_remeasurement
from node.records.state_machine import fail_exam
from node.records.tasks import Task, TaskKind, enqueue_due_tasks, mark_patient_current
from node.site import Site
from node.stages.delivery import commitment_scu, sending
from node.stages.followup import comparison
from node.stages.ingest import commitment_scp, indexing, validation
from node.stages.priors import retrieval
from node.stages.processing import remeasurement, segmentation
from node.stages.processing.jobs import ModelRunner
from node.stages.reporting import issuing


class TaskQueue(Protocol):
    """The operations that a workflow needs. `queues.DurableQueue` implements and documents them."""

    def enqueue(self, task: Task) -> bool: ...

    def run_step[**P, T](self, task: Task, step: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None: ...


def dispatch_tasks(site: Site, queue: TaskQueue, on_progress: Callable[[], None] = lambda: None) -> None:
    """Index the inbox, calling `on_progress` after each batch, and put the due tasks into `queue`.

    The cutoff is taken first, so an exam whose quiet period ends while its own images wait in the inbox is not started.
    """
    cutoff = utc_now()
    indexing.index_received_instances(site, on_progress)
    enqueue_due_tasks(site, cutoff, queue.enqueue)


def run_workflow(site: Site, queue: TaskQueue, runner: ModelRunner | None, task: Task) -> None:
    """Run the steps of `task` through `queue`. `runner` is required for the tasks that use the models."""
    match task.kind:
        case TaskKind.VALIDATE:
            if priority := queue.run_step(task, validation.validate_exam, site, task.row_id, task.revision):
                queue.enqueue(replace(task, kind=TaskKind.PROCESS, priority=priority))
        case TaskKind.FETCH:
            queue.run_step(task, retrieval.fetch_next_prior, site, task.row_id)
        case TaskKind.PROCESS:
            assert runner
            queue.run_step(task, segmentation.segment_exam, site, runner, task.row_id, task.revision)
        case TaskKind.REMEASURE:
            assert runner
            queue.run_step(task, remeasurement.run_remeasurement, site, runner, task.row_id)
        case TaskKind.FOLLOW_UP:  # a failed step changes the patient's revision, which disables the later steps
            for step in (comparison.compare_exams, issuing.issue_outputs, mark_patient_current):
                queue.run_step(task, step, site, task.row_id, task.revision)
        case TaskKind.DELIVER:
            queue.run_step(task, sending.deliver_outputs, site, task.row_id, task.destination)
        case TaskKind.COMMIT:
            queue.run_step(task, commitment_scp.send_commitment_report, site, task.row_id)


def mark_task_failed(site: Site, task: Task, reason: str) -> None:
    """Record on the row of `task` that it has failed with `reason`."""
    match task.kind:
        case TaskKind.VALIDATE | TaskKind.PROCESS:
            with site.database.begin_write() as session:
                if exam := queries.get_unfinished_exam(session, task.row_id, task.revision):
                    fail_exam(exam, reason)
        case TaskKind.FETCH:
            retrieval.record_search_failure(site, task.row_id, reason)
        case TaskKind.REMEASURE:
            fail_remeasurement(site, task.row_id, reason)
        case TaskKind.FOLLOW_UP:
            comparison.record_comparison_failure(site, task.row_id, reason)
        case TaskKind.DELIVER:
            sending.mark_delivery_failed(site, task.row_id, task.destination, reason)
        case TaskKind.COMMIT:
            commitment_scp.record_commitment_failure(site, task.row_id, reason)


def create_commitment_handlers(site: Site) -> list[evt.EventHandlerType]:
    """Return the listener's handlers for storage commitment: requests from callers, and reports from destinations."""
    return [
        (evt.EVT_N_ACTION, commitment_scp.handle_commitment_request, [site]),
        (
            evt.EVT_N_EVENT_REPORT,
            commitment.handle_commitment_report,
            [partial(commitment_scu.record_commitment_report, site)],
        ),
    ]
