"""`glionode serve` as a real process."""

import os
import signal
import socket
from pathlib import Path

import pytest

from pipelines.vocabulary import Role
from tests.support.environment import run_glionode, wait_until
from tests.support.images import create_visit, flatten_series
from tests.support.peers import HOLD_INCOMPLETE, OFFLINE_MODELS, NodeProcess, write_config
from tests.support.processes import StubNodeProcess, reorder_middle_slice_last


def get_model_process_pid(node):
    child_pids = [
        pid
        for task in Path(f"/proc/{node.process.pid}/task").iterdir()
        for pid in (task / "children").read_text().split()
    ]
    (pid,) = (pid for pid in child_pids if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return int(pid)


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.mark.slow
def test_serve_delivers_exam_after_late_sequence_sigkill_sigterm_and_pacs_outage(tmp_path, pacs):
    config = write_config(
        tmp_path,
        pacs.port,
        "quiet_seconds = 1\nincomplete_seconds = 2",
        f"{HOLD_INCOMPLETE}\n[delivery]\nfirst_retry_seconds = 1",
    )
    series = create_visit(PatientID="WAIT-7731", PatientName="Secret^Phantom")
    with StubNodeProcess(config) as node:
        node.send(flatten_series({role: images for role, images in series.items() if role is not Role.FLAIR}))
        node.wait_for(lambda: node.get_states() == {"WAIT-7731": "held"})
        node.wait_for(lambda: "lacks FLAIR" in node.list_exams()[0]["reason"])

        node.send(reorder_middle_slice_last(series[Role.FLAIR]))
        node.wait_for(lambda: "is being processed" in node.log.read_text())
        child_pid = get_model_process_pid(node)
        node.stop(signal.SIGKILL)
        wait_until(lambda: not is_running(child_pid), 30)

        node.start()
        node.wait_for(lambda: node.log.read_text().count("is being processed") == 2)
        assert node.stop() == 0
        assert node.list_exams()[0]["state"] == "processing"

        (tmp_path / "go").touch()
        node.start()
        node.wait_for(lambda: "Not delivered to pacs: No answer" in node.list_exams()[0]["reason"])
        node.stop(signal.SIGKILL)

        pacs.statuses = [0xA700]
        pacs.start()
        node.start()
        exam = node.wait_for_state("delivered")
    assert sorted(dataset.Modality for dataset in pacs.stored) == ["SEG", "SR"]
    assert set(pacs.offered_uids) == {delivery["sop_instance_uid"] for delivery in exam["deliveries"]}
    assert len(list(node.site.storage.results.glob("*/seg.dcm"))) == 1
    log = node.log.read_text()
    assert not {word for word in ("WAIT-7731", "Secret", "Traceback", "ERROR") if word in log}


def test_serve_reloads_models_only_after_model_process_dies(tmp_path, head_series):
    with NodeProcess(write_config(tmp_path, listener="quiet_seconds = 1\nincomplete_seconds = 2")) as node:
        for patient_id in ("A", "B"):
            node.send(flatten_series(create_visit(PatientID=patient_id)))
        node.wait_for(lambda: [exam["state"] for exam in node.list_exams()] == ["held", "held"])
        assert all("which is no head" in exam["reason"] and exam["ce_ml"] is None for exam in node.list_exams())
        assert node.log.read_text().count("Loaded the model compact") == 1

        node.send([*head_series[Role.T1C], *head_series[Role.FLAIR]])
        node.wait_for(lambda: node.list_exams()[0]["state"] == "processing")
        os.kill(get_model_process_pid(node), signal.SIGKILL)
        node.send(flatten_series(create_visit(PatientID="C")))  # the listener does not wait for the models
        node.wait_for(lambda: [exam["state"] for exam in node.list_exams()] == ["held", "ready", "held", "held"])
        assert node.log.read_text().count("Loaded the model compact") == 2

        second_node = run_glionode("serve", "--config", node.config)
        assert (second_node.returncode, "already serving" in second_node.stderr) == (1, True)


@pytest.mark.slow
def test_serve_reports_port_in_use_in_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        (tmp_path / "glionode.toml").write_text(f"[listener]\nport = {port}\n[models]\n{OFFLINE_MODELS}")
        process = run_glionode("serve", cwd=tmp_path)
    (message,) = process.stderr.splitlines()
    assert process.returncode == 1
    assert f"port {port}: Address already in use. Stop the program" in message
