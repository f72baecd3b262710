"""Kills the node at seeded random times. For the long run, add --kills 100 --real-models."""

import random
import signal
import threading
import time
from collections import Counter, defaultdict
from datetime import datetime

import pydicom
import pytest
from sqlalchemy import select

from db.states import InstanceState
from db.tables import Instance, Result
from node.demo.scanner import scan_visit
from node.dicom.sender import send_instances
from node.settings.dicom import Destination
from pipelines.phantom import HeadPhantom, Tumour
from tests.support.images import create_visit, flatten_series
from tests.support.peers import write_config
from tests.support.processes import REAL_COMMAND, STUB_COMMAND, StubNodeProcess, reorder_middle_slice_last

PHASES = ("receiving", "starting", "processing", "reporting", "sending")


class SlowAppendList(list):
    """Delays the PACS's response to each C-STORE, so that a kill can fall between storage and response."""

    def append(self, dataset):
        super().append(dataset)
        time.sleep(0.3)


class KillTrial:
    def __init__(self, node, pacs, seed, is_real):
        self.node, self.pacs, self.random, self.is_real = node, pacs, random.Random(seed), is_real
        self.acknowledged, self.state_counts = {}, Counter()
        tumour = Tumour(enhancing_radius_mm=16, oedema_radius_mm=26)
        self.head = is_real and HeadPhantom.create_healthy().with_tumour(tumour)

    def run_exam(self, patient_id):
        """Send an exam of `patient_id`, and kill the node once in each phase. Only unacknowledged images are resent."""
        tags, node = {"PatientID": patient_id, "PatientName": "Secret^Phantom"}, self.node
        series = scan_visit(self.head, tags, datetime(2024, 3, 5, 9), 1) if self.is_real else create_visit(**tags)
        images = reorder_middle_slice_last(flatten_series(series))
        self.send_unacknowledged(images, kill_after=self.random.randrange(1, len(images) - 3))
        self.restart_node(patient_id)
        self.send_unacknowledged(images)
        self.kill_and_restart(patient_id, 4 if self.is_real else 1.5)
        node.wait_for(lambda: node.get_states().get(patient_id) not in (None, "receiving", "queued"))
        self.kill_and_restart(patient_id, 14 if self.is_real else 1.5)
        offered_count = len(self.pacs.offered_uids)
        node.wait_for(lambda: node.get_states()[patient_id] not in ("receiving", "queued", "processing"))
        self.kill_and_restart(patient_id, 1)
        expected_count = offered_count + self.random.randint(1, 2)
        node.wait_for(lambda: len(self.pacs.offered_uids) >= expected_count or node.get_states()[patient_id] != "ready")
        self.kill_and_restart(patient_id, 0)
        node.wait_for(lambda: node.get_states()[patient_id] != "ready")

    def send_unacknowledged(self, images, kill_after=None):
        pending = [image for image in images if image.SOPInstanceUID not in self.acknowledged]
        destination = Destination(name="node", ae_title="GLIONODE", host="127.0.0.1", port=self.node.port)
        kill_timer = threading.Timer(self.random.uniform(0, 0.005), self.node.stop, [signal.SIGKILL])
        for sent_count, (outcome, image) in enumerate(
            zip(send_instances(pending, destination, "SCANNER"), pending, strict=True), 1
        ):
            if outcome.is_stored:
                self.acknowledged[image.SOPInstanceUID] = image.PixelData
            if sent_count == kill_after:
                kill_timer.start()
        if kill_after:
            kill_timer.join()

    def kill_and_restart(self, patient_id, max_delay_s):
        time.sleep(self.random.uniform(0, max_delay_s))
        self.node.stop(signal.SIGKILL)
        self.restart_node(patient_id)

    def restart_node(self, patient_id):
        exam = next((row for row in self.node.list_exams() if row["patient_id"] == patient_id), None)
        state = exam and exam["state"]
        self.state_counts["sending" if state == "ready" and exam["deliveries"] else state] += 1
        self.node.start()


@pytest.mark.slow
def test_killed_node_loses_no_acknowledged_image_and_duplicates_no_result(tmp_path, pacs, pytestconfig):
    kill_count, seed, is_real = map(pytestconfig.getoption, ("kills", "kill_seed", "real_models"))
    pacs.start()
    pacs.stored = SlowAppendList()
    config = write_config(tmp_path, pacs.port, "quiet_seconds = 1\nincomplete_seconds = 600")
    patient_ids = [f"ID-77{index:02}" for index in range(kill_count // len(PHASES))]
    with StubNodeProcess(config, REAL_COMMAND if is_real else STUB_COMMAND) as node:
        trial = KillTrial(node, pacs, seed, is_real)
        for patient_id in patient_ids:
            trial.run_exam(patient_id)
    print("Exam states at the kills:", dict(trial.state_counts))

    assert kill_count < 50 or all(
        trial.state_counts[state] for state in ("receiving", "processing", "ready", "sending")
    )
    assert node.get_states() == dict.fromkeys(patient_ids, "delivered")
    with node.site.database.begin_read() as session:
        hashes = session.scalars(select(Instance.sha256).where(Instance.state == InstanceState.IN_USE)).all()
        assert len(session.scalars(select(Result.id)).all()) == len(patient_ids)
    stored = map(pydicom.dcmread, map(node.site.storage.get_image_path, hashes))
    assert {image.SOPInstanceUID: image.PixelData for image in stored} == trial.acknowledged
    copies = defaultdict(list)
    for dataset in pacs.stored:
        copies[dataset.PatientID, dataset.Modality].append(dataset)
    assert set(copies) == {(patient_id, modality) for patient_id in patient_ids for modality in ("SEG", "SR")}
    assert all(dataset == datasets[0] for datasets in copies.values() for dataset in datasets)
    assert not {word for word in ("ID-77", "Secret", "Traceback", "ERROR") if word in node.log.read_text()}
