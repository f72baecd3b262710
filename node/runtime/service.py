"""Starts and stops the `serve` and `worker` processes."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from uuid import uuid4

from sqlalchemy import update
from sqlalchemy.exc import DBAPIError

from db import queries
from db.tables import SERVE_PROCESS, Exam, utc_now
from node.dicom.listener import run_listener
from node.models.store import ModelStore
from node.monitoring.alerts import run_alerter
from node.records.orphaned_tasks import reschedule_orphaned_tasks
from node.records.remeasurements import get_pending_remeasurement, restart_remeasurement
from node.records.state_machine import schedule_recheck
from node.records.tasks import TaskKind
from node.runtime.loop import MainLoop
from node.runtime.maintenance import HOURLY, MaintenanceJob, create_storage_jobs
from node.runtime.model_process import ModelProcess
from node.runtime.queues import DurableQueue, delete_finished_workflows, launch_queue
from node.runtime.workers import Heartbeat, WorkerMonitor
from node.runtime.workflows import create_commitment_handlers, dispatch_tasks
from node.site import Site
from node.web.server import run_web_server

logger = logging.getLogger(__name__)

_MAX_SWEEP_INTERVAL_S = 10


def run_node(site: Site, stop_event: threading.Event, *, with_listener: bool = True) -> None:
    """Run the node until `stop_event` is set. Unfinished tasks resume at the next start.

    The DICOM listener and the web server run only `with_listener`.
    """
    settings = site.settings
    store = ModelStore(settings.models.directory)
    store.check_kind(settings.models.brain, "brain")
    for name in settings.models.tumour_models:
        store.check_kind(name, "tumour")
    with ExitStack() as stack:
        stack.enter_context(site.storage.hold_serve_lock())
        site.storage.requeue_quarantined_files()
        site.check_database_matches_storage()
        if with_listener:
            listener = settings.listener
            stack.enter_context(run_listener(listener, site.storage, create_commitment_handlers(site)))
            logger.info("Listening as %s on %s port %d.", listener.ae_title, listener.host, listener.port)
            stack.enter_context(run_web_server(site))
        _restart_quiet_periods(site)
        model_process = stack.enter_context(ModelProcess(settings.models)) if settings.workers.in_serve else None
        heartbeat = stack.enter_context(_register_worker(site, SERVE_PROCESS, model_process))
        queue = stack.enter_context(launch_queue(site, SERVE_PROCESS, model_process))
        stack.enter_context(run_alerter(site))
        logger.info("Ready." if settings.destinations else "Ready. Results stay here: there is no destination.")
        loop = MainLoop(site, heartbeat.send_heartbeat, model_process, wake_event=queue.task_finished)
        _run_dispatcher(site, queue, loop, stop_event)
    logger.info("Stopped.")


def run_worker(site: Site, stop_event: threading.Event) -> None:
    """Run model tasks for the node until `stop_event` is set, and then release the running task."""
    name = f"{socket.gethostname()}-{uuid4().hex[:6]}"
    site.check_database_matches_storage()
    site.database.idle_timeout_s = site.settings.workers.takeover_seconds
    with (
        ModelProcess(site.settings.models) as model_process,
        _register_worker(site, name, model_process) as heartbeat,
        ExitStack() as after_queue_shutdown,
        launch_queue(site, name, model_process, heartbeat.wait_until_compatible) as queue,
    ):
        after_queue_shutdown.callback(_release_running_tasks, site, queue)
        logger.info("Ready as the worker %s.", name)
        MainLoop(site, heartbeat.send_heartbeat, model_process).run(stop_event)
    logger.info("Stopped.")


@contextmanager
def _register_worker(site: Site, name: str, model_process: ModelProcess | None) -> Iterator[Heartbeat]:
    heartbeat = Heartbeat(site, name, model_process)
    heartbeat.send_heartbeat()
    try:
        yield heartbeat
    finally:
        with suppress(DBAPIError):
            heartbeat.unregister_worker()


def _release_running_tasks(site: Site, queue: DurableQueue) -> None:
    """Make the running tasks due again without counting an interruption, which a rolling restart would repeat."""
    with suppress(DBAPIError), site.database.begin_write() as session:
        for task in list(queue.running_tasks.values()):
            if task.kind is TaskKind.REMEASURE:
                if row := get_pending_remeasurement(session, task.row_id):
                    restart_remeasurement(row, counts_as_interruption=False)
            elif exam := queries.get_unfinished_exam(session, task.row_id, task.revision):
                schedule_recheck(exam)


def _run_dispatcher(site: Site, queue: DurableQueue, loop: MainLoop, stop_event: threading.Event) -> None:
    storage_lock = threading.Lock()  # maintenance must not delete a file that is being indexed again
    monitor, next_sweep_s = WorkerMonitor(site), 0.0

    def poll() -> None:
        nonlocal next_sweep_s
        with storage_lock:
            dispatch_tasks(site, queue, loop.report_progress)
        if (started_s := time.monotonic()) >= next_sweep_s:
            monitor.remove_timed_out_workers()
            reschedule_orphaned_tasks(site, queue.cancel_dead_workflows())
            interval_s = min(_MAX_SWEEP_INTERVAL_S, site.settings.workers.takeover_seconds / 4)
            next_sweep_s = started_s + max(interval_s, 10 * (time.monotonic() - started_s))  # slow on a large backlog

    pruning = MaintenanceJob("finished_workflows", HOURLY, delete_finished_workflows)
    queue.schedule_jobs([*create_storage_jobs(site, storage_lock, stop_event), pruning])
    loop.after_outage = monitor.reset_timers
    try:
        loop.run(stop_event, poll)
    finally:
        with storage_lock:  # a running job must end before the serve lock is released
            stop_event.set()


def _restart_quiet_periods(site: Site) -> None:
    """Restart the quiet periods, because the node's downtime does not show that a sender had finished."""
    quiet_until = utc_now() + timedelta(seconds=site.settings.listener.quiet_seconds)
    with site.database.begin_write() as session:
        session.execute(update(Exam).where(Exam.due_at < quiet_until).values(due_at=quiet_until))
