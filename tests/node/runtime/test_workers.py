"""Real processes on both engines: workers that crash, stall or are incompatible, and exams that crash them."""

import os
import signal
import socket
import sqlite3
import stat

import httpx
import pytest
from sqlalchemy import select

from db.tables import Result
from tests.support.environment import wait_until
from tests.support.images import create_visit, flatten_series
from tests.support.peers import write_config
from tests.support.postgresql import Postgresql
from tests.support.processes import StubNodeProcess, reorder_middle_slice_last

LISTENER_SETTINGS = "quiet_seconds = 0.5\nincomplete_seconds = 600"


def create_exam_images(patient_id):
    return reorder_middle_slice_last(flatten_series(create_visit(PatientID=patient_id, PatientName="Secret^Name")))


def list_results(node):
    with node.site.database.begin_read() as session:
        return session.execute(select(Result.exam_id, Result.directory).order_by(Result.exam_id)).all()


def wait_for_assigned_worker(workers, exam_id):
    """Return the one of `workers` that starts to process exam `exam_id`."""
    message = f"Exam {exam_id} is being processed"
    return wait_until(lambda: next((worker for worker in workers if message in worker.log.read_text()), None))


def test_worker_takes_over_exams_of_killed_and_stalled_workers(tmp_path, pacs, database_url):
    pacs.start()
    worker_settings = "[workers]\nin_serve = false\ntakeover_seconds = 8"
    config = write_config(
        tmp_path, pacs.port, LISTENER_SETTINGS, worker_settings, top=f'database_url = "{database_url}"'
    )
    with (
        StubNodeProcess(config) as node,
        node.start_worker("a") as first,
        node.start_worker("b") as second,
        node.start_worker("c") as third,
    ):
        workers = {first, second, third}
        for worker in workers:
            worker.wait_for_log("Ready")
        node.send(create_exam_images("WAIT-1"))
        killed = wait_for_assigned_worker(workers, 1)
        node.send(create_exam_images("WAIT-2"))
        stalled = wait_for_assigned_worker(workers, 2)
        (survivor,) = workers - {killed, stalled}
        killed.process.kill()
        stop_between_transactions(stalled.process, node)
        (tmp_path / "go").touch()  # the stalled worker's child process continues, and writes its own result
        node.wait_for(lambda: set(node.get_states().values()) == {"delivered"})
        published = list_results(node)
        assert survivor.log.read_text().count("has a result") == 2

        assert (survivor.process.terminate(), survivor.process.wait(30)) == (None, 0)
        stalled.process.send_signal(signal.SIGCONT)
        node.send(create_exam_images("LATER"))
        node.wait_for(lambda: node.get_states().get("LATER") == "delivered")
    assert list_results(node)[:2] == published
    assert [exam_id for exam_id, _ in list_results(node)] == [1, 2, 3]
    assert len(list(node.site.storage.results.glob("*/seg.dcm"))) == 3
    assert len(pacs.offered_uids) == len(set(pacs.offered_uids)) == 6


def stop_between_transactions(process, node):
    """Stop `process` while it holds no lock, because SQLite cannot revoke the lock of a stopped process."""
    with (
        node.site.database.begin_write(),
        sqlite3.connect(node.site.storage.root / "workflows.sqlite", timeout=30) as connection,
    ):
        connection.execute("BEGIN IMMEDIATE")
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)


@pytest.mark.slow
def test_incompatible_worker_exits_and_terminated_worker_releases_exam(tmp_path):
    with StubNodeProcess(write_config(tmp_path, listener=LISTENER_SETTINGS)) as node:
        node.send(create_exam_images("WAIT-1"))
        node.wait_for(lambda: "is being processed" in node.log.read_text())
        with node.start_worker("other", DRAWN_WEIGHTS="1") as incompatible, node.start_worker("same") as compatible:
            assert incompatible.process.wait(120) == 1
            assert "has the models drawn:111111111111, and serve has drawn:000000000000" in incompatible.log.read_text()
            node.send(create_exam_images("WAIT-2"))
            wait_for_assigned_worker([compatible], 2)
            assert (compatible.process.terminate(), compatible.process.wait(30)) == (None, 0)
        (tmp_path / "go").touch()
        node.wait_for(lambda: set(node.get_states().values()) == {"ready"})
    assert "interrupted" not in node.log.read_text()
    assert "Traceback" not in compatible.log.read_text()


@pytest.mark.slow
def test_exam_that_crashes_or_hangs_model_process_fails_without_blocking_others(tmp_path):
    config = write_config(tmp_path, listener=LISTENER_SETTINGS)
    with StubNodeProcess(config, BROKEN_IF=str(tmp_path / "broken")) as node:
        node.send([*create_exam_images("CRASH"), *create_exam_images("FINE")])
        node.wait_for(lambda: node.get_states() == {"CRASH": "failed", "FINE": "ready"})
        (tmp_path / "broken").touch()
        node.send(create_exam_images("HANG"))
        assert node.process.wait(120) == 1  # the models no longer load, which must not fail that exam
        assert ("can no longer be loaded" in node.log.read_text(), node.get_states()["HANG"]) == (True, "processing")
        node.environment = {"GLIONODE_MODELS__TIMEOUT_SECONDS": "0.2"}
        node.start()
        node.wait_for(lambda: node.get_states()["HANG"] == "failed")
    exams, log = {exam["patient_id"]: exam for exam in node.list_exams()}, node.log.read_text()
    assert ("models died" in exams["CRASH"]["reason"], "timeout_seconds" in exams["HANG"]["reason"]) == (True, True)
    assert (exams["CRASH"]["ce_ml"], exams["HANG"]["ce_ml"]) == (None, None)
    crash_exam_id = exams["CRASH"]["exam"]
    assert log.count(f"Exam {crash_exam_id} is being processed") == 3
    assert log.index("has a result") < log.index(f"Exam {crash_exam_id} is failed")


@pytest.mark.slow
def test_exam_fails_at_max_recovery_attempts_and_finished_workflows_are_deleted(tmp_path):
    with StubNodeProcess(write_config(tmp_path, listener=LISTENER_SETTINGS), LOW_LIMITS="1") as node:
        node.send(create_exam_images("FINE"))
        node.wait_for(lambda: node.get_states() == {"FINE": "ready"})
        connection = sqlite3.connect(node.site.storage.root / "workflows.sqlite", timeout=30)
        finished_ids = set(connection.execute("SELECT workflow_uuid FROM workflow_status WHERE status = 'SUCCESS'"))
        node.send(create_exam_images("FATAL"))
        for _ in range(2):
            assert node.process.wait(120) == -signal.SIGKILL
            node.start()
        node.send(create_exam_images("LATER"))
        node.wait_for(lambda: node.get_states() == {"FINE": "ready", "FATAL": "failed", "LATER": "ready"})
    assert "max_recovery_attempts=1" in next(exam["reason"] for exam in node.list_exams() if exam["state"] == "failed")
    assert (
        bool(finished_ids),
        finished_ids & set(connection.execute("SELECT workflow_uuid FROM workflow_status")),
    ) == (True, set())


@pytest.mark.slow
def test_node_delivers_exams_after_database_restart(tmp_path, pacs):
    pacs.start()
    with Postgresql() as server:
        config = write_config(tmp_path, pacs.port, LISTENER_SETTINGS, top=f'database_url = "{server.url}/postgres"')
        with StubNodeProcess(config) as node:
            health_url = f"http://127.0.0.1:{node.site.settings.web.port}/health"
            node.send(create_exam_images("WAIT-1"))
            node.wait_for(lambda: "is being processed" in node.log.read_text())
            assert httpx.get(health_url, trust_env=False).json() == {"status": "ok"}
            server.stop()
            (tmp_path / "go").touch()
            node.send(create_exam_images("DURING"))
            node.wait_for(lambda: node.log.read_text().count("does not answer") > 3)
            assert httpx.get(health_url, trust_env=False).status_code == 503
            server.start()
            node.wait_for(lambda: node.get_states() == {"WAIT-1": "delivered", "DURING": "delivered"})
            assert len(list_results(node)) == 2
    assert len(pacs.offered_uids) == 4
    assert not {word for word in ("WAIT-1", "DURING", "Secret") if word in node.log.read_text()}


@pytest.mark.slow
def test_node_notifies_systemd_and_rebuilds_deleted_queue(tmp_path):
    """An upgrade that changes the workflows rebuilds the queue in the same way."""
    (tmp_path / "data").mkdir(0o755)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"\0{tmp_path}")
        notify_socket.settimeout(120)
        with StubNodeProcess(write_config(tmp_path, listener=LISTENER_SETTINGS), NOTIFY_SOCKET=f"@{tmp_path}") as node:
            assert (notify_socket.recv(99), notify_socket.recv(99)) == (b"READY=1", b"WATCHDOG=1")
            node.send([*create_exam_images("WAIT-1"), *create_exam_images("WAIT-2")])
            node.wait_for(lambda: sorted(node.get_states().values()) == ["processing", "queued"])
            node.stop(signal.SIGKILL)
            for path in node.site.storage.root.glob("workflows.sqlite*"):
                assert b"WAIT-" not in path.read_bytes()
                path.unlink()
            (tmp_path / "go").touch()
            node.start()
            node.wait_for(lambda: set(node.get_states().values()) == {"ready"})
    assert len(list_results(node)) == 2
    assert [path for path in node.site.storage.root.rglob("*") if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
