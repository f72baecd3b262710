"""The node and its peers as they run in tests, all on loopback."""

import json
import signal
import socket
import subprocess
import urllib.request
from contextlib import contextmanager

from pydicom import uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import Verification

from node.demo.run import find_free_ports
from node.dicom.sender import send_instances
from node.records.views.listings import list_exam_rows
from node.settings.dicom import Destination
from node.site import Site
from tests.support.environment import VENV_BIN, find_debian_program, wait_until

OFFLINE_MODELS = 'brain = "deepbet"\ntumour = "compact"'
HOLD_INCOMPLETE = 'incomplete_exams = "hold"'
"""For `rest`, whose first lines belong to [models]."""
# Not all storage classes, because pynetdicom deep-copies the contexts for each association.
_PACS_CLASSES = (
    Verification,
    uid.MRImageStorage,
    uid.SegmentationStorage,
    uid.Comprehensive3DSRStorage,
    uid.SecondaryCaptureImageStorage,
    uid.EncapsulatedPDFStorage,
    uid.RTStructureSetStorage,
)


def write_config(
    directory,
    pacs_port=None,
    listener="",
    rest="",
    models=OFFLINE_MODELS,
    objects='["seg", "sr"]',
    top="",
    destination="",
):
    pacs = f'[[destinations]]\nname = "pacs"\nae_title = "PACS"\nhost = "127.0.0.1"\nport = {pacs_port}\n'
    text = f"{top}\n[listener]\nport = {find_free_ports(1)[0]}\n{listener}\n[models]\n{models}\n{rest}\n"
    text += "" if "[web]" in rest else f"[web]\nport = {find_free_ports(1)[0]}\n"
    text += f"{pacs}objects = {objects}\n{destination}\n" if pacs_port else ""
    (directory / "glionode.toml").write_text(text)
    return directory / "glionode.toml"


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class ScriptedPacs:
    """Answers with the statuses in `statuses`, and with success once they run out."""

    def __init__(self):
        (self.port,) = find_free_ports(1)
        self.statuses, self.offered_uids, self.stored, self.associations = [], [], [], 0
        self.entity = AE("PACS")
        self.entity.require_called_aet = True
        self.handlers = [(evt.EVT_C_STORE, self._store), (evt.EVT_ACCEPTED, self._count)]

    def start(self, refused_class=None):
        for sop_class in _PACS_CLASSES:
            if sop_class != refused_class:
                self.entity.add_supported_context(sop_class)
        self.entity.start_server(("127.0.0.1", self.port), block=False, evt_handlers=self.handlers)

    def _count(self, _):
        self.associations += 1

    def _store(self, event):
        self.offered_uids.append(event.dataset.SOPInstanceUID)
        status = self.statuses.pop(0) if self.statuses else 0
        if status == "abort":
            event.assoc.abort()
            return 0xA700
        if status == "slow":  # it stores, but answers only once the sender has given up
            wait_until(event.assoc.acse.is_aborted, 30)
            status = 0
        if status in (0, 0xB000):
            self.stored.append(event.dataset)
            self.stored[-1].file_meta = event.file_meta
        return status


class NodeProcess:
    """`glionode serve`, as an administrator runs it."""

    def __init__(self, config):
        self.config, self.site, self.log = config, Site.open(config), config.with_name("log.txt")
        self.port = self.site.settings.listener.port

    def start(self):
        with self.log.open("a") as log:
            command = [VENV_BIN / "glionode", "serve", "--config", self.config]
            self.process = subprocess.Popen(command, stderr=log, stdout=log)
        self.wait_for(lambda: is_port_open(self.port))

    def stop(self, stop_signal=signal.SIGTERM):
        self.process.send_signal(stop_signal)
        return self.process.wait(30)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        print(self.log.read_text())

    def send(self, images):
        address = Destination(name="node", ae_title="GLIONODE", host="127.0.0.1", port=self.port)
        assert all(outcome.is_stored for outcome in list(send_instances(images, address, "SCANNER")))

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def list_exams(self):
        return list_exam_rows(self.site, 100, None)

    def wait_for_state(self, state):
        final_states = {state, "failed"} | ({"held"} if state != "held" else set())
        self.wait_for(lambda: any(exam["state"] in final_states for exam in self.list_exams()))
        (exam,) = self.list_exams()
        assert exam["state"] == state, exam["reason"]
        return exam


class Orthanc:
    def __init__(self, dicom_port, http_port):
        self.port, self.http_port = dicom_port, http_port

    def get(self, path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.http_port}{path}") as response:
            return response.read()

    def list_instances(self):
        return json.loads(self.get("/instances"))


@contextmanager
def run_orthanc(directory, port=None, node_port=1, **extra_settings):
    dicom_port, http_port = find_free_ports(2)
    dicom_port = port or dicom_port
    settings = {"DicomAet": "PACS", "DicomPort": dicom_port, "HttpPort": http_port, "StorageDirectory": str(directory)}
    settings |= {"DicomModalities": {"node": ["GLIONODE", "127.0.0.1", node_port]}, "SyncStorageArea": False}
    directory.mkdir()
    (directory / "orthanc.json").write_text(json.dumps(settings | extra_settings))
    with subprocess.Popen(
        [find_debian_program("Orthanc"), directory / "orthanc.json"], stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(lambda: is_port_open(dicom_port) and is_port_open(http_port), 60)
            yield Orthanc(dicom_port, http_port)
        finally:
            process.kill()
