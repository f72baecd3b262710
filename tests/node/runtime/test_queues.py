"""The DBOS adapter, launched in the test process on a stepped node's site."""

import sqlite3
import threading
from dataclasses import replace

import pytest
from dbos import DBOS
from sqlalchemy.exc import OperationalError

from db.tables import SERVE_PROCESS
from node.records.tasks import Task, TaskKind
from node.runtime import queues
from node.runtime.maintenance import MaintenanceJob
from tests.support.environment import wait_until

PATIENT_ID = "ID-7731"


@pytest.fixture
def queue(node, monkeypatch):
    monkeypatch.setitem(queues._RETRY_OPTIONS, "interval_seconds", 0.001)
    monkeypatch.setitem(queues._RETRY_OPTIONS, "max_interval_seconds", 0.001)
    with queues.launch_queue(node.site, SERVE_PROCESS, node) as queue:
        yield queue


def raise_during_jobs(node, errors):
    def raise_next_error():
        if errors:
            raise errors.pop()

    node.during_job = raise_next_error


def run_exam(node, queue):
    node.receive_images(node.scan_visit("2025-01-29", (5, 2, 2)))
    assert queue.enqueue(*node.take_due_tasks())
    wait_until(lambda: node.list_exams()[0]["state"] in ("ready", "failed") and not queue.cancel_dead_workflows())
    return node.list_exams()[0]


def read_queue_files(node):
    return b"".join(path.read_bytes() for path in node.site.storage.root.glob("workflows.sqlite*"))


def test_run_step_retries_without_limit_during_database_outage(node, queue, caplog):
    raise_during_jobs(node, [OperationalError("SELECT", {}, Exception(PATIENT_ID))] * 10)
    assert (run_exam(node, queue)["state"], node.job_count) == ("ready", 11)
    assert ("database does not answer" in caplog.text, PATIENT_ID in caplog.text) == (True, False)


@pytest.mark.parametrize(("error_count", "expected_state"), [(2, "ready"), (3, "failed")])
def test_run_step_fails_task_at_third_error_and_keeps_message_out_of_log_and_queue(
    node, queue, caplog, error_count, expected_state
):
    raise_during_jobs(node, [ValueError(PATIENT_ID)] * error_count)
    exam = run_exam(node, queue)
    assert (exam["state"], node.job_count) == (expected_state, 3)
    assert (PATIENT_ID in exam["reason"]) == (expected_state == "failed")
    assert (PATIENT_ID in caplog.text, PATIENT_ID.encode() in read_queue_files(node)) == (False, False)


def test_enqueue_rejects_duplicate_until_first_task_finishes(node, queue, monkeypatch):
    release_event, search_ids = threading.Event(), []

    def block_fetch(_site, search_id):
        search_ids.append(search_id)
        release_event.wait(60)

    monkeypatch.setattr("node.stages.priors.retrieval.fetch_next_prior", block_fetch)
    task = Task(TaskKind.FETCH, 1)
    assert [queue.enqueue(task), queue.enqueue(task), queue.enqueue(replace(task, row_id=2))] == [True, False, True]
    release_event.set()
    wait_until(lambda: queue.enqueue(task))
    wait_until(lambda: not queue.cancel_dead_workflows())
    assert sorted(search_ids) == [1, 1, 2]


@pytest.mark.parametrize("change", ["application_version = 'old'", "status = 'PENDING', executor_id = 'dead-worker'"])
def test_cancel_dead_workflows_frees_key_of_task_that_no_process_will_finish(node, change):
    task = Task(TaskKind.REMEASURE, 1)
    with queues.launch_queue(node.site, SERVE_PROCESS, None) as queue:
        queue.enqueue(task)
        assert queue.cancel_dead_workflows() == {task.key}
        with sqlite3.connect(node.site.storage.root / "workflows.sqlite", timeout=30) as connection:
            connection.execute(f"UPDATE workflow_status SET {change}")
        assert (queue.cancel_dead_workflows(), queue.enqueue(task)) == (set(), True)


def test_schedule_jobs_repeats_job_after_error_and_does_not_store_message(node, queue, caplog):
    calls = []

    def raise_error():
        calls.append(None)
        raise ValueError(PATIENT_ID)

    queue.schedule_jobs([MaintenanceJob("failing", "* * * * * *", raise_error)])
    wait_until(lambda: len(calls) >= 3, 60)
    assert (PATIENT_ID in caplog.text, PATIENT_ID.encode() in read_queue_files(node)) == (False, False)


def test_schedule_jobs_runs_job_after_rollback_from_later_version(node, monkeypatch):
    for version in (queues._VERSION, "later"):
        with monkeypatch.context() as patch:
            patch.setattr(queues, "_VERSION", version)
            with queues.launch_queue(node.site, SERVE_PROCESS, None):
                assert DBOS.get_latest_application_version()["version_name"] == version
    has_run = threading.Event()
    with queues.launch_queue(node.site, SERVE_PROCESS, None) as queue:
        queue.schedule_jobs([MaintenanceJob("job", "0 0 0 1 1 *", has_run.set)])
        assert has_run.wait(30)
