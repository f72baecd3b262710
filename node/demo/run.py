"""Runs the demo against an unmodified node."""

import shutil
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any

import pydicom
from PIL import Image

from db.states import ExamState, UserRole
from node.admin.users import add_user, generate_password
from node.demo.scanner import scan_visit
from node.dicom.listener import run_listener
from node.dicom.sender import send_instances
from node.outputs.captures import CONTOUR_SERIES_NUMBER, SUMMARY_SERIES_NUMBER
from node.records.views.listings import list_exam_rows, load_volume_history
from node.review.events import import_events
from node.runtime.service import run_node
from node.settings import CONFIG_FILENAME
from node.settings.dicom import Destination, ListenerSettings
from node.site import Site
from node.storage import Storage
from node.web.server import get_base_url
from pipelines.errors import GlionodeError
from pipelines.phantom import HeadPhantom, Tumour
from pipelines.vocabulary import TUMOUR_LABELS

_PATIENT = {"PatientID": "DEMO-1", "PatientName": "Synthetic^Phantom"}
_VISITS = {
    datetime(2025, 1, 13, 9): Tumour(enhancing_radius_mm=16, oedema_radius_mm=26),
    datetime(2025, 4, 14, 9): Tumour(enhancing_radius_mm=10, oedema_radius_mm=19),
    datetime(2025, 7, 14, 9): Tumour(enhancing_radius_mm=19, oedema_radius_mm=29),
}
_EVENTS_CSV = """\
patient_id,date,event,value
DEMO-1,2024-10-14,surgery,
DEMO-1,2024-10-21,diagnosis,glioblastoma
DEMO-1,2024-12-16,radiotherapy-end,
DEMO-1,2024-12-16,steroids,0
DEMO-1,2025-01-27,drug,temozolomide
"""
_CONFIG_TEMPLATE = """\
[listener]
port = {node_port}
quiet_seconds = 2

[models]
brain = "deepbet"
tumour = "compact"
directory = "models"

[[destinations]]
name = "stand-in"
ae_title = "PACS"
host = "127.0.0.1"
port = {pacs_port}

[web]
port = {web_port}
"""


@dataclass(frozen=True)
class Demo:
    """A running demo and its results."""

    site: Site
    visits: list[dict[str, Any]]
    """A row per visit, with the measured and the true volumes."""

    def create_login(self) -> str:
        """Create the administrator `demo`, and return the URL and credentials as a sentence fragment."""
        add_user(self.site, "demo", UserRole.ADMIN, password := generate_password())
        return f"{get_base_url(self.site.settings.web)}/patients/1 and log in as demo with the password {password}"


@contextmanager
def run_demo(directory: Path, on_progress: Callable[[str], None]) -> Iterator[Demo]:
    """Run the demo in `directory`, reporting steps to `on_progress`, and yield once the PACS has all results.

    The node and the PACS run until the block ends.
    """
    node_port, pacs_port, web_port = find_free_ports(3)
    config = directory / "node" / CONFIG_FILENAME
    config.parent.mkdir(parents=True)
    config.write_text(_CONFIG_TEMPLATE.format(node_port=node_port, pacs_port=pacs_port, web_port=web_port))
    site, pacs, stop = Site.open(config), Storage(directory / "pacs-spool"), threading.Event()
    with run_listener(ListenerSettings(ae_title="PACS", port=pacs_port), pacs), ThreadPoolExecutor() as executor:
        _import_demo_events(site, directory / "events.csv")
        node = executor.submit(run_node, site, stop)
        try:
            true_volumes = _send_visits(site, node, on_progress)
            _wait_for_results(site, node, on_progress)
            _move_received_objects(pacs, directory / "pacs")
            rows = load_volume_history(site, _PATIENT["PatientID"], None).rows
            visits = [
                row | volumes | {"picture": _export_summary_image(directory, row["date"])}
                for row, volumes in zip(rows, true_volumes, strict=True)
            ]
            yield Demo(site, visits)
        finally:
            stop.set()
    _move_received_objects(pacs, directory / "pacs")
    shutil.rmtree(pacs.root)


def _export_summary_image(directory: Path, study_date: str) -> Path:
    path = directory / f"{study_date}.png"
    Image.fromarray(pydicom.dcmread(directory / "pacs" / f"{study_date}-summary.dcm").pixel_array).save(path)
    return path


def find_free_ports(count: int) -> list[int]:
    """Return `count` distinct loopback ports that are currently unused."""
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


def _import_demo_events(site: Site, path: Path) -> None:
    path.write_text(_EVENTS_CSV)
    import_events(site, path, None)


def _send_visits(site: Site, node: Future[None], on_progress: Callable[[str], None]) -> list[dict[str, float]]:
    listener = site.settings.listener
    destination = Destination(name="node", ae_title=listener.ae_title, host=listener.host, port=listener.port)
    on_progress("Building a synthetic head")
    healthy, true_volumes = HeadPhantom.create_healthy(), []
    for visit_number, (start, tumour) in enumerate(_VISITS.items(), 1):
        on_progress(f"Scanning and sending visit {visit_number} of {len(_VISITS)}")
        head = healthy.with_tumour(tumour)
        images = [image for series in scan_visit(head, _PATIENT, start, visit_number).values() for image in series]
        _raise_if_ended(node, 0)
        for outcome in send_instances(images, destination, "SCANNER"):
            if not outcome.is_stored:
                raise GlionodeError(f"The demo's node refused an image. {outcome.detail}")
        true_volumes.append(
            {f"true_{label.volume_key}": round(head.get_volume_ml(label), 3) for label in TUMOUR_LABELS}
        )
    return true_volumes


def _wait_for_results(site: Site, node: Future[None], on_progress: Callable[[str], None]) -> None:
    states: list[ExamState] = []
    while states != [ExamState.DELIVERED] * len(_VISITS):
        _raise_if_ended(node, 0.3)
        exams = list_exam_rows(site, len(_VISITS), None)[::-1]
        for exam in exams:
            if exam["state"] in (ExamState.HELD, ExamState.FAILED):
                raise GlionodeError(f"The visit of {exam['date']} is {exam['state']}. {exam['reason']}")
        if states != (states := [exam["state"] for exam in exams]):
            on_progress("Visits: " + ", ".join(states))


def _raise_if_ended(node: Future[None], timeout_s: float) -> None:
    if wait([node], timeout_s).done:
        node.result()


def _move_received_objects(pacs: Storage, directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    for path in pacs.list_inbox_files():
        header = pydicom.dcmread(path, stop_before_pixels=True)
        names = {SUMMARY_SERIES_NUMBER: "summary", CONTOUR_SERIES_NUMBER: f"contours-{header.InstanceNumber:03}"}
        name = names.get(header.SeriesNumber, header.Modality.lower())
        stem = f"{date.fromisoformat(header.StudyDate)}-{name}"
        existing_count = len(list(directory.glob(f"{stem}*.dcm")))
        path.rename(directory / f"{stem}{f'-{existing_count + 1}' if existing_count else ''}.dcm")
