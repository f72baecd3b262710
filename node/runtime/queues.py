"""The DBOS adapter: queues, deduplication, step checkpoints and retries, and schedules."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import batched, count
from typing import Any

from dbos import DBOS, ScheduleInput, SetEnqueueOptions, StepOptions, WorkflowStatus
from dbos import error as dbos_error
from sqlalchemy import select

from db.database import POSTGRESQL_TIMEOUTS, create_database_engine, is_outage
from db.tables import SERVE_PROCESS, Worker
from node.logs import RateLimitFilter, log_failure
from node.records.tasks import Task, TaskKind
from node.runtime.maintenance import MaintenanceJob
from node.runtime.workflows import mark_task_failed, run_workflow
from node.site import Site, get_sqlite_url
from node.stages.processing.jobs import ModelRunner
from node.storage import is_disk_full
from pipelines.errors import GlionodeError
from pipelines.memory import return_freed_memory

# DBOS resumes only workflows of its own version. The tasks of another version are rescheduled from their rows.
_VERSION = "4"
_MAINTENANCE = "maintenance"
# REMEASURE shares the PROCESS queue, because a worker runs one model job at a time.
_CONCURRENCY_BY_QUEUE = {
    TaskKind.VALIDATE: 1,
    TaskKind.PROCESS: 1,
    TaskKind.FOLLOW_UP: 1,
    TaskKind.FETCH: 1,
    TaskKind.DELIVER: 4,
    TaskKind.COMMIT: 4,
    _MAINTENANCE: None,
}
_POLL_INTERVAL_S, _START_TIMEOUT_MS = 0.25, 30_000
_MAX_STEP_FAILURES, _MAX_RECOVERY_ATTEMPTS, _WORKFLOW_RETENTION = 3, 10, timedelta(hours=12)
# A database outage or a full disk is retried without limit, so `run_step` counts the other failures itself.
_RETRY_OPTIONS = StepOptions(retries_allowed=True, max_attempts=2**31, interval_seconds=2, max_interval_seconds=30)
_log_filter = RateLimitFilter()


class _StepError(Exception):
    """Makes DBOS retry a step. It replaces the original error, whose message can contain patient data."""


class DurableQueue:
    """The DBOS queues as seen by the process `executor_id`. `before_model_task` may block a task that uses `runner`."""

    def __init__(
        self, site: Site, executor_id: str, runner: ModelRunner | None, before_model_task: Callable[[], None]
    ) -> None:
        self._site, self._executor_id = site, executor_id
        self.running_tasks: dict[str, Task] = {}
        """The tasks that run in this process, by workflow ID."""
        self.listened_queues = [
            str(name)
            for name in _CONCURRENCY_BY_QUEUE
            if (runner if name == TaskKind.PROCESS else executor_id == SERVE_PROCESS)
        ]
        self.task_finished = threading.Event()
        self._jobs: dict[str, MaintenanceJob] = {}

        @DBOS.workflow(name="task", max_recovery_attempts=_MAX_RECOVERY_ATTEMPTS)
        def run_task(task: Task) -> None:
            self.running_tasks[workflow_id := DBOS.workflow_id or ""] = task
            try:
                if _get_queue_name(task) == TaskKind.PROCESS:
                    before_model_task()
                run_workflow(site, self, runner, task)
            finally:
                self.running_tasks.pop(workflow_id, None)
                self.task_finished.set()
                return_freed_memory()

        @DBOS.workflow(name=_MAINTENANCE)
        def run_maintenance(_scheduled_at: datetime, job_name: str) -> None:
            if job := self._jobs.get(job_name):
                DBOS.run_step({"name": job_name}, job.run_if_idle)

        self._run_task, self._run_maintenance = run_task, run_maintenance

    def enqueue(self, task: Task) -> bool:
        """Enqueue `task`. Return False if an unfinished workflow has the same `task.key`."""
        with SetEnqueueOptions(
            deduplication_id=task.key, priority=task.priority, queue_partition_key=task.destination or None
        ):
            try:
                DBOS.enqueue_workflow(_get_queue_name(task), self._run_task, task)
            except dbos_error.DBOSQueueDeduplicatedError:
                return False
        if _get_queue_name(task) in self.listened_queues:  # DBOS raises for any other
            DBOS.wake_queue(_get_queue_name(task))
        return True

    def run_step[**P, T](self, task: Task, step: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Run `step` as a checkpointed step. At `_MAX_STEP_FAILURES`, mark `task` as failed and return None."""
        failure_numbers = count(1)

        def run_attempt() -> T | None:
            try:
                try:
                    return step(*args, **kwargs)
                except Exception as error:
                    if is_outage(error) or is_disk_full(error) or next(failure_numbers) < _MAX_STEP_FAILURES:
                        raise
                    mark_task_failed(self._site, task, _describe_failure(task, error))
                    return None
            except Exception as error:  # noqa: BLE001 - the workflow boundary
                _describe_failure(task, error)
            raise _StepError  # outside the handler, so that DBOS retains no frame of the failed attempt

        return DBOS.run_step(_RETRY_OPTIONS | {"name": step.__name__}, run_attempt)

    def schedule_jobs(self, jobs: Iterable[MaintenanceJob]) -> None:
        """Run each of `jobs` once now, and then on its cron schedule."""
        DBOS.set_latest_application_version(_VERSION)  # schedules use it, and after a rollback it is another
        for job in jobs:
            self._jobs[job.name] = job
            schedule = ScheduleInput(schedule_name=job.name, workflow_fn=self._run_maintenance, schedule=job.cron)
            DBOS.apply_schedules([schedule | {"context": job.name, "queue_name": _MAINTENANCE}])
            DBOS.trigger_schedule(job.name)

    def cancel_dead_workflows(self) -> set[str]:
        """Cancel the workflows that no live process will finish, and return the task keys of the others."""
        for workflow in DBOS.list_workflows(status="MAX_RECOVERY_ATTEMPTS_EXCEEDED", name="task", app_version=_VERSION):
            assert workflow.input
            reason = f"The node exited during this task more than max_recovery_attempts={_MAX_RECOVERY_ATTEMPTS} times."
            mark_task_failed(self._site, workflow.input["args"][0], reason)
            DBOS.delete_workflow(workflow.workflow_id)
        running_ids, workflows = set(self.running_tasks), _list_workflows(["ENQUEUED", "PENDING"])
        with self._site.database.begin_read() as session:
            live_executor_ids = set(session.scalars(select(Worker.name)))

        def is_alive(workflow: WorkflowStatus) -> bool:
            if workflow.app_version != _VERSION or workflow.status == "ENQUEUED":
                return workflow.app_version == _VERSION
            if workflow.executor_id != self._executor_id:
                return workflow.executor_id in live_executor_ids
            age_ms = time.time() * 1000 - (workflow.updated_at or 0)
            return workflow.name == _MAINTENANCE or workflow.workflow_id in running_ids or age_ms < _START_TIMEOUT_MS

        dead_ids = {workflow.workflow_id for workflow in workflows if not is_alive(workflow)}
        for workflow_ids in batched(dead_ids, 500, strict=False):
            DBOS.cancel_workflows(list(workflow_ids))
        return {workflow.deduplication_id or "" for workflow in workflows if workflow.workflow_id not in dead_ids}


def delete_finished_workflows() -> None:
    """Delete the finished workflows that are older than `_WORKFLOW_RETENTION`."""
    cutoff = (datetime.now(UTC) - _WORKFLOW_RETENTION).isoformat()
    workflows = _list_workflows(["SUCCESS", "ERROR", "CANCELLED"], end_time=cutoff, limit=50_000)
    for batch in batched(workflows, 500, strict=False):
        DBOS.delete_workflows([workflow.workflow_id for workflow in batch])


@contextmanager
def launch_queue(
    site: Site, executor_id: str, runner: ModelRunner | None, before_model_task: Callable[[], None] = lambda: None
) -> Iterator[DurableQueue]:
    """Launch DBOS, which resumes the unfinished workflows of `executor_id`.

    The process takes model tasks if it has a `runner`, and all other tasks if `executor_id` is `SERVE_PROCESS`.
    """
    # SQLite needs a second file, because `enqueue_due_tasks` enqueues while it holds the database's write lock.
    is_sqlite = site.database.engine.name == "sqlite"
    engine = create_database_engine(
        get_sqlite_url(site.storage.root / "workflows.sqlite") if is_sqlite else site.settings.database_url
    )
    engine.connect().close()  # enables WAL mode, which is persistent
    engine.dispose()
    logging.getLogger("dbos").addHandler(logging.NullHandler())  # otherwise DBOS adds a handler with its own format
    logging.getLogger("dbos").addFilter(_log_filter)
    DBOS(
        config={
            "name": "glionode",
            "system_database_url": engine.url.render_as_string(hide_password=False),
            "application_version": _VERSION,
            "executor_id": executor_id,
            "log_level": "WARNING",
            "sys_db_pool_size": 20 if executor_id == SERVE_PROCESS else 4,
            "db_engine_kwargs": {} if is_sqlite else {"connect_args": dict(POSTGRESQL_TIMEOUTS)},
        }
    )
    queue = DurableQueue(site, executor_id, runner, before_model_task)
    DBOS.listen_queues(queue.listened_queues)
    try:
        DBOS.launch()
        for name, concurrency in _CONCURRENCY_BY_QUEUE.items():
            is_partitioned = name == TaskKind.DELIVER  # by destination, so that an unresponsive one blocks no other
            DBOS.register_queue(
                str(name),
                worker_concurrency=None if is_partitioned else concurrency,
                partition_worker_concurrency=concurrency if is_partitioned else None,
                polling_interval_sec=2 if name == _MAINTENANCE else _POLL_INTERVAL_S,
                on_conflict="always_update",
            )
        yield queue
    finally:
        DBOS.destroy(destroy_registry=True)


def _get_queue_name(task: Task) -> str:
    return str(TaskKind.PROCESS if task.kind is TaskKind.REMEASURE else task.kind)


def _list_workflows(statuses: list[str], **filters: Any) -> list[WorkflowStatus]:
    return DBOS.list_workflows(status=statuses, load_input=False, load_output=False, **filters)


def _describe_failure(task: Task, error: Exception) -> str:
    """Log an unexpected `error`, and return the reason to store for `task`."""
    if isinstance(error, GlionodeError):
        return str(error)
    reason = log_failure(error)
    is_reason_logged = task.kind in (TaskKind.DELIVER, TaskKind.COMMIT, TaskKind.REMEASURE)
    return f"{type(error).__name__}. The log has the traceback." if is_reason_logged else reason
