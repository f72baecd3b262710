"""Retrieval of priors from Orthanc and from faulty archives, and the report's wait for them."""

import json
import shutil
import threading
from datetime import timedelta

import pytest
from pydicom import Dataset
from pynetdicom import AE, QueryRetrievePresentationContexts, evt
from sqlalchemy import update

from db.tables import Patient, Result, Search, utc_now
from node.demo.run import find_free_ports
from node.dicom.listener import run_listener
from node.dicom.sender import send_instances
from node.records.tasks import TaskKind
from node.records.views.listings import list_site_notes
from node.settings.dicom import Peer
from node.stages.ingest.validation import validate_exam
from node.stages.priors.file_import import import_files
from node.stages.priors.retrieval import request_prior_search
from tests.support.environment import run_glionode
from tests.support.images import create_series, save_images
from tests.support.peers import run_orthanc, write_config


def format_archive_config(port, extra_settings=""):
    return f'[archive]\nae_title = "PACS"\nhost = "127.0.0.1"\nport = {port}\npause_seconds = 0\n{extra_settings}\n'


def list_report_versions(pacs):
    return [
        (dataset.StudyDate, dataset.SeriesDescription.split()[-3])
        for dataset in pacs.stored
        if dataset.Modality == "SR"
    ]


@pytest.mark.parametrize("method", ["move", "get"])
def test_retrieval_fetches_earlier_brain_mri_newest_first_without_delivering_it(make_node, pacs, tmp_path, method):
    (port,) = find_free_ports(1)
    node = make_node(rest=format_archive_config(port, f'retrieve = "{method}"\nmax_visits = 2'))
    birth_tags = {"PatientBirthDate": "19600101"}
    archived = [
        *node.scan_visit("2024-01-10", (6, 2, 2), **birth_tags),
        *node.scan_visit("2024-06-10", (4, 2, 2), StudyDescription="MRT Schaedel", **birth_tags),
        *node.scan_visit("2024-09-10", (5, 2, 2), **birth_tags),
        *node.scan_visit("2024-10-01", StudyDescription="MRI lumbar spine", BodyPartExamined="LSPINE", **birth_tags)[
            :1
        ],
        *node.scan_visit("2024-10-02", Modality="CT", **birth_tags)[:1],
        *node.scan_visit("2024-10-03", PatientID="P10")[:1],
        *node.scan_visit("2024-10-04", PatientBirthDate="19990909")[:1],
        *node.scan_visit("2025-06-01", **birth_tags)[:1],
    ]
    pacs.start()
    with (
        run_orthanc(tmp_path / "orthanc", port, node.site.settings.listener.port),
        run_listener(node.site.settings.listener, node.site.storage),
    ):
        assert all(
            outcome.is_stored
            for outcome in list(send_instances(archived, Peer(ae_title="PACS", host="127.0.0.1", port=port), "MR"))
        )
        node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2), **birth_tags))
    node.attempt_deliveries()
    assert node.get_volume_fields("exam", "date") == [(3, "2024-06-10"), (2, "2024-09-10"), (1, "2025-01-29")]
    assert (list_report_versions(pacs), len(pacs.stored)) == ([("20250129", "v1")], 2)
    for text in ("2024-06-10: CE 1.73 mL", "Only the latest 2 visits"):
        assert text in pacs.stored[1].to_json()


class FaultyArchive:
    """An archive that has one earlier study, and fails to send it because of `fault`."""

    def __init__(self, fault):
        self.fault, self.released, self.queries, (self.port,) = fault, threading.Event(), [], find_free_ports(1)
        self.entity = AE("PACS")
        self.entity.supported_contexts = QueryRetrievePresentationContexts
        if fault != "down":
            handlers = [(evt.EVT_C_FIND, self._handle_find), (evt.EVT_C_MOVE, self._handle_move)]
            self.entity.start_server(("127.0.0.1", self.port), block=False, evt_handlers=handlers)

    def _handle_find(self, event):
        self.queries.append(event.identifier)
        study = Dataset()
        study.PatientID, study.StudyInstanceUID, study.StudyDate = "P1", "1.2.3", "20200101"
        study.ModalitiesInStudy, study.StudyDescription = "MR", "Brain"
        yield (0xA700, None) if self.fault == "refuses" else (0xFF00, study)

    def _handle_move(self, _):
        if self.fault == "stalls":
            self.released.wait(30)
        yield None, None


@pytest.fixture
def faulty_archive(request):
    peer = FaultyArchive(request.param)
    yield peer
    peer.released.set()
    peer.entity.shutdown()


@pytest.mark.parametrize(
    ("faulty_archive", "remedy"),
    [
        ("down", "Check that it is running"),
        ("refuses", "allow GLIONODE to query"),
        ("unknown move destination", "as a move destination"),
        ("stalls", "raise timeout_seconds"),
    ],
    indirect=["faulty_archive"],
)
def test_archive_fault_does_not_block_report_and_names_remedy(make_node, pacs, faulty_archive, remedy):
    node = make_node(rest=format_archive_config(faulty_archive.port, "timeout_seconds = 1"))
    pacs.start()
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    node.attempt_deliveries()
    assert node.list_exams()[0]["state"] == "delivered"
    assert remedy in pacs.stored[1].to_json()
    assert remedy in list_site_notes(node.site)[0]


@pytest.mark.parametrize("faulty_archive", ["refuses"], indirect=True)
def test_search_rejects_patient_id_with_wildcard(make_node, faulty_archive):
    node = make_node(rest=format_archive_config(faulty_archive.port))
    request_prior_search(node.site, "P*", None)
    node.run_until_idle()
    assert faulty_archive.queries == []
    assert "reads as a pattern" in list_site_notes(node.site)[0]


def test_report_waits_15_minutes_for_priors_and_is_reissued_once(make_node, pacs, tmp_path, monkeypatch):
    monkeypatch.setattr("node.stages.priors.retrieval.fetch_next_prior", lambda *_: None)  # the search stays pending
    node = make_node(rest=format_archive_config(find_free_ports(1)[0]))
    pacs.start()
    (exam,) = node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    node.attempt_deliveries()
    assert pacs.stored == []
    assert "waits for the comparison" in exam["reason"]
    with node.site.database.begin_write() as session:
        assert (session.get_one(Patient, 1).due_at - utc_now()).total_seconds() == pytest.approx(900, abs=30)
        session.execute(update(Result).values(created_at=utc_now() - timedelta(minutes=15)))
        session.execute(update(Patient).values(due_at=utc_now()))
    node.attempt_deliveries()
    assert "still being retrieved" in pacs.stored[1].to_json()
    for exam_date in ("2024-09-10", "2024-06-10"):
        directory = save_images(node.scan_visit(exam_date, (4, 2, 2)), tmp_path / exam_date)
        shutil.make_archive(directory, "zip", directory)
        import_files(node.site, directory.with_suffix(".zip"), print, send=False)
        node.attempt_deliveries()
    with node.site.database.begin_write() as session:
        session.execute(update(Search).values(state="done"))
        session.get_one(Patient, 1).schedule_comparison()
    node.attempt_deliveries()
    assert list_report_versions(pacs) == [("20250129", "v1"), ("20250129", "v2")]
    assert len(node.get_volume_fields("date")) == 3


def test_imported_prior_has_lower_priority_than_received_exam(node, tmp_path):
    import_files(node.site, save_images(node.scan_visit("2024-06-10"), tmp_path / "disc"), print, send=False)
    node.receive_images(node.scan_visit("2025-01-29"))
    tasks = [task for task in node.take_due_tasks() if task.kind is TaskKind.VALIDATE]
    priorities = {task.row_id: validate_exam(node.site, task.row_id, task.revision) for task in tasks}
    assert {str(exam["date"]): priorities[exam["exam"]] for exam in node.list_exams()} == {
        "2025-01-29": 1,
        "2024-06-10": 2,
    }


@pytest.mark.slow
def test_fetch_command_runs_node_and_reports_held_exam(tmp_path):
    (port,) = find_free_ports(1)
    config = write_config(
        tmp_path, listener="quiet_seconds = 0.5", rest=format_archive_config(port, 'retrieve = "get"')
    )
    with run_orthanc(tmp_path / "orthanc", port):
        assert all(
            outcome.is_stored
            for outcome in list(
                send_instances(create_series(), Peer(ae_title="PACS", host="127.0.0.1", port=port), "MR")
            )
        )
        process = run_glionode("fetch", "P1", "--json", "--config", config)
    assert process.returncode == 3
    assert "lacks FLAIR" in json.loads(process.stdout)[0]["reason"]
