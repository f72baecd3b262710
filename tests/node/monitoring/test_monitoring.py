import json
import os
import shutil
import threading
from dataclasses import replace
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from db.states import UserRole
from db.tables import SERVE_PROCESS
from node.admin.users import add_user, issue_token
from node.dicom.listener import run_listener
from node.dicom.sender import send_instances
from node.monitoring import health
from node.monitoring.alerts import Alerter
from node.records.tasks import TaskKind
from node.review import exam_actions
from node.runtime import queues
from node.runtime.workers import Heartbeat
from node.settings.dicom import Destination
from node.stages.ingest.validation import validate_exam
from node.web.app import create_app
from tests.support.environment import wait_until

PATIENT_TAGS = {"PatientID": "ID-7731", "PatientName": "Secret^Name", "SeriesDescription": "Secret T1"}
STUB_RUNNER = SimpleNamespace(fingerprints="a", device="cpu")


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.messages, server.status = [], 204
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def set_free_bytes(monkeypatch):
    """A function that sets the free space of a simulated 100 GB disk."""
    usage = shutil.disk_usage("/")._replace(total=100e9)
    return lambda free: monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))


def test_alerter_posts_each_alert_once_without_patient_data(make_node, webhook, pacs, set_free_bytes, caplog):
    url = f"http://127.0.0.1:{webhook.server_port}/key-1234"
    node = make_node(rest=f'[alerts]\nwebhook_url = "{url}"\nstuck_minutes = 0\n[workers]\ntakeover_seconds = 900')
    node.run_until_idle(node.scan_visit("2025-01-29", **PATIENT_TAGS)[:8])
    node.run_until_idle(node.scan_visit("2025-04-23", (5, 2, 2)))
    node.attempt_deliveries()
    Heartbeat(node.site, SERVE_PROCESS, STUB_RUNNER).send_heartbeat()
    webhook.status = 500
    assert not Alerter(node.site).send_new_alerts()
    webhook.status = 204
    assert (Alerter(node.site).send_new_alerts(), Alerter(node.site).send_new_alerts()) == (True, True)
    text = "GLIONODE: Held exams: 1. Exams whose delivery is stuck: 1, 2."
    message = {"text": text, "node": "GLIONODE", "held": [1], "failed": [], "stuck": [1, 2], "late": [], "problems": []}
    assert webhook.messages == [message, message]

    pacs.start()
    node.attempt_deliveries()
    exam_actions.reprocess_exam(node.site, 1, None)
    Alerter(node.site).send_new_alerts()
    node.run_until_idle()
    node.receive_images(node.scan_visit("2025-06-18", (5, 2, 2)))
    node.run_task(*node.take_due_tasks())
    set_free_bytes(1e9)
    node.site.storage.backup_stamp.touch()
    os.utime(node.site.storage.backup_stamp, (0, 0))
    Alerter(node.site).send_new_alerts()
    assert webhook.messages[2:] == [
        message | {"stuck": [], "late": [3], "problems": [health.LOW_DISK_SPACE, health.STALE_BACKUP], "text": ANY}
    ]
    assert "key-1234" not in caplog.text


def test_health_and_metrics_reflect_site_state(make_node, database_url, set_free_bytes):
    node = make_node(top=f'database_url = "{database_url}"')
    node.run_until_idle(node.scan_visit("2025-01-29", **PATIENT_TAGS)[:8])
    node.run_until_idle(node.scan_visit("2025-04-23", (5, 2, 2)))
    node.attempt_deliveries()
    add_user(node.site, "prometheus", UserRole.VIEWER, "a long enough password")
    client = TestClient(create_app(node.site))
    token = issue_token(node.site, "prometheus", timedelta(days=1), is_session=False)
    assert (client.get("/health").status_code, health.list_problems(node.site)) == (503, [health.NO_NODE])
    Heartbeat(node.site, SERVE_PROCESS, None).send_heartbeat()
    assert client.get("/health").json() == {"status": health.NO_WORKER}
    Heartbeat(node.site, "worker", STUB_RUNNER).send_heartbeat()
    assert client.get("/health").json() == {"status": "ok"}

    set_free_bytes(1e9)
    assert client.get("/metrics").status_code == 401
    text = client.get("/metrics", headers={"Authorization": f"Bearer {token}"}).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {
        " ".join([name.removeprefix("glionode_"), *labels.values()]): value for name, labels, value, *_ in samples
    }
    expected = {"exams held": 1, "exams ready": 1, "exams failed": 0, "deliveries_pending pacs": 3}
    expected |= {"deliveries_failed pacs": 0, "workers": 1, "healthy": 0, "disk_free_bytes": 1e9}
    assert {key: values[key] for key in expected} == expected
    assert 0 < values["oldest_pending_delivery_seconds pacs"] < 60
    assert health.format_health_summary(node.site) == [
        "Exams: 1 held, 1 ready.",
        "Workers: worker (cpu).",
        f"Warnings: {health.LOW_DISK_SPACE}.",
    ]


def test_low_disk_space_refuses_images_and_pauses_tasks_until_freed(node, set_free_bytes, monkeypatch, caplog):
    listener, images = node.site.settings.listener, node.scan_visit("2025-01-29", (5, 2, 2))
    destination = Destination(name="node", ae_title="GLIONODE", host="127.0.0.1", port=listener.port)
    monkeypatch.setitem(queues._RETRY_OPTIONS, "max_interval_seconds", 0.01)
    monkeypatch.setitem(queues._RETRY_OPTIONS, "interval_seconds", 0.01)
    with run_listener(listener, node.site.storage), queues.launch_queue(node.site, SERVE_PROCESS, node) as queue:
        set_free_bytes(1.9e9)
        assert {outcome.status for outcome in send_instances(images[:2], destination, "SCANNER")} == {0xA700}
        assert node.site.storage.list_inbox_files() == []
        set_free_bytes(2.1e9)
        assert {outcome.status for outcome in send_instances(images, destination, "SCANNER")} == {0}

        (task,) = node.take_due_tasks()
        validate_exam(node.site, task.row_id, task.revision)
        set_free_bytes(0.9e9)
        queue.enqueue(replace(task, kind=TaskKind.PROCESS))
        try:
            wait_until(lambda: caplog.text.count("Work goes on once there is room") > 4, 20)
        finally:
            set_free_bytes(1.1e9)
        assert queue.task_finished.wait(60)
    assert (node.job_count, node.list_exams()[0]["state"]) == (1, "ready")


def test_unindexable_file_is_reported_and_blocks_no_other(node):
    (node.site.storage.inbox / "00.dcm").mkdir()
    assert [exam["state"] for exam in node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))] == ["ready"]
    assert health.UNINDEXED_OBJECTS in health.list_problems(node.site)
    node.site.storage.requeue_quarantined_files()
    assert [path.name for path in node.site.storage.list_inbox_files()] == ["00.dcm"]
