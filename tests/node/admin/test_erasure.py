import gzip
import shutil
import sqlite3
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

import pydicom
import pytest
from pydicom import uid
from sqlalchemy import func, select, text

from db.states import FetchState
from db.tables import AuditEntry, Base, Instance, Output, Patient, Prior, Result, Search
from node.admin.backup import create_backup
from node.admin.erasure.procedure import Erasure, erase_patient
from node.review import exam_actions, merges
from node.site import Site
from pipelines.errors import NotFoundError, SetupError, TryAgainError, UnusableInputError
from tests.db.test_upgrade import create_stored_site
from tests.node.conftest import add_radiotherapy_end
from tests.support.environment import run_glionode
from tests.support.images import create_series, create_visit, flatten_series
from tests.support.ingest import copy_with_tags, count_instance_states, count_rows, create_rejection_note
from tests.support.peers import write_config
from tests.support.processes import StubNodeProcess, reorder_middle_slice_last
from tests.support.web_peers import encode_dataset

ERASED = {"PatientID": "GONE-1", "PatientName": "Erase^Me"}
IDENTIFIERS = (b"GONE-", b"Erase^Me", b"Erase Me")


def inflate_streams(content):
    """Yield `content`, and the data that decompresses from each zlib header in it."""
    yield content
    for header in (b"\x78\x9c", b"\x78\xda"):
        offset = -1
        while (offset := content.find(header, offset + 1)) >= 0:
            with suppress(zlib.error):
                yield zlib.decompressobj().decompress(content[offset : offset + 2**16])


def find_identifiers(directory, identifiers=IDENTIFIERS):
    """Return the files under `directory` that contain any of `identifiers`.

    It reads a copy, since closing a file here would release this process's SQLite locks on it.
    """
    snapshot = directory.with_name("snapshot")
    subprocess.run(["cp", "-r", directory, snapshot], check=False)
    matches = []
    for path in filter(Path.is_file, snapshot.rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if any(identifier in stream for stream in inflate_streams(content) for identifier in identifiers):
            matches.append(str(path.relative_to(snapshot)))
    shutil.rmtree(snapshot)
    return matches


def list_patients(node):
    with node.site.database.begin_read() as session:
        return [tuple(row) for row in session.execute(select(Patient.dicom_id, Patient.name).order_by(Patient.id))]


def create_ct(**tags):
    return create_series(SOPClassUID=uid.CTImageStorage, **ERASED | tags)


def add_notice(node, exam_id, dataset):
    with node.site.database.begin_write() as session:
        content = zlib.compress(encode_dataset(dataset))
        session.add(Output(exam_id=exam_id, kind="sr", directory="", content=content, sop_instance_uid="1.2"))


def copy_database(node):
    node.site.storage.upgrade_backups.mkdir(exist_ok=True)
    node.site.database.copy_to_sqlite(path := node.site.storage.upgrade_backups / "format-0004-0.sqlite")
    return path


def query_copy(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchall()


def test_erase_removes_patient_from_all_files_and_keeps_others(make_node, pacs, tmp_path, database_url):
    node, name_tag = make_node(top=f'database_url = "{database_url}"'), {"PatientName": "Erase^Me"}
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2), PatientID="GONE-1", **name_tag))
    add_radiotherapy_end(node)
    node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2), PatientID="GONE-2", **name_tag))
    node.run_until_idle(create_series(SOPClassUID=uid.CTImageStorage, PatientID="GONE-1", **name_tag))
    node.run_until_idle(node.scan_visit("2025-04-24", (4, 2, 2)))
    merges.merge_patients(node.site, ("GONE-1", None), ("P1", None), force=False)
    node.run_until_idle()
    merges.unmerge_patient(node.site, "GONE-1", None)
    merges.merge_patients(node.site, ("GONE-2", None), ("GONE-1", None), force=False)
    node.run_until_idle()
    create_backup(node.site, tmp_path / "backup", print)
    assert run_glionode("erase", "GONE-2", "--config", node.config, input="").returncode == 2
    assert "with 2 exams" in run_glionode("erase", "GONE-2", "--yes", "--config", node.config).stderr
    create_backup(node.site, tmp_path / "backup", print)
    files = [path for directory in ("data", "backup") for path in (tmp_path / directory).rglob("*") if path.is_file()]
    assert [path for path in files if b"GONE-" in path.read_bytes() or b"Erase^Me" in path.read_bytes()] == []
    with node.site.database.begin_read() as session:
        counts = {
            name: session.scalar(select(func.count()).select_from(table))
            for name, table in Base.metadata.tables.items()
        }
    assert [counts[name] for name in ("patients", "exams", "results", "instances", "events")] == [1, 1, 1, 32, 0]
    pacs.start()
    node.attempt_deliveries()
    assert (node.get_volume_fields("ce_ml"), {dataset.PatientID for dataset in pacs.stored}) == ([1.728], {"P1"})


def test_erase_keeps_other_issuer_and_similar_id(node):
    with node.site.database.begin_write() as session:
        patients = [
            Patient(dicom_id=dicom_id, issuer=issuer, name="")
            for dicom_id, issuer in (("12", ""), ("12", "B"), ("123", ""))
        ]
        session.add_all([*patients, Search(dicom_id="12", issuer=""), Search(dicom_id="12", issuer="B")])
        session.flush()
        for detail in ("exam 12 from 123 to 12 (B)", "exam 7 from 12 to 123", "123 and 12"):
            node.site.add_audit_entry(session, "move", patients[2], detail)
    erase_patient(node.site, "12", "")
    with node.site.database.begin_read() as session:
        assert session.scalars(select(Search.issuer)).all() == ["B"]
        details = session.scalars(select(AuditEntry.detail).order_by(AuditEntry.id)).all()
    assert details[:3] == ["exam 12 from 123 to 12 (B)", "", ""]


@pytest.mark.parametrize(("erased_id", "kept_id", "exam_count"), [("P1", "P2", 2), ("P2", "P1", 1)])
def test_erase_assigns_resent_images_to_patient_that_they_name(node, erased_id, kept_id, exam_count):
    node.run_until_idle(images := node.scan_visit("2025-01-29", (5, 2, 2)))
    node.run_until_idle(node.scan_visit("2024-01-29", (5, 2, 2), PatientID="P2"))
    for image in images:
        image.PatientID = "P2"
    node.run_until_idle(images)
    assert erase_patient(node.site, erased_id, None) == []
    files = node.site.storage.root.glob("images/*/*.dcm")
    assert [pydicom.dcmread(path).PatientID for path in files] == [kept_id] * len(images) * exam_count
    assert [(exam["patient_id"], exam["state"]) for exam in node.run_until_idle()] == [(kept_id, "ready")] * exam_count


def test_erase_does_not_reuse_row_ids(node):
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    erase_patient(node.site, "P1", None)
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2), PatientID="P2"))
    with node.site.database.begin_read() as session:
        assert [session.scalars(select(table.id)).all() for table in (Patient, Result)] == [[2], [2]]


def test_erase_fails_during_read_transaction_and_resumes(make_node, database_url, monkeypatch):
    monkeypatch.setattr("db.compaction.TIMEOUT_S", 0.1)
    node = make_node(top=f'database_url = "{database_url}"')
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2), **ERASED))
    with node.site.database.begin_read() as reader:
        assert reader.scalar(select(Patient.name)) == "Erase^Me"
        with pytest.raises(TryAgainError, match=r"not complete.*has held a transaction.*repeat this command"):
            erase_patient(node.site, "GONE-1", None)
    assert list_patients(node) == []
    with pytest.raises(NotFoundError):
        erase_patient(node.site, "GONE-2", None)
    monkeypatch.setattr("db.compaction.TIMEOUT_S", 20)
    erase_patient(node.site, "GONE-1", None)
    assert (find_identifiers(node.site.storage.root), list(node.site.storage.root.glob("erasure-*"))) == ([], [])
    with pytest.raises(NotFoundError):
        erase_patient(node.site, "GONE-1", None)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("other_count", [0, 3])
def test_erase_cleans_postgresql_tables_and_statistics(make_node, database_url, other_count, monkeypatch):
    node = make_node(top=f'database_url = "{database_url}"')
    with node.site.database.begin_write() as session:
        session.add_all([Patient(dicom_id=f"GONE-{index}", issuer="", name="Erase^Me") for index in (1, 2)])
        session.add_all(Patient(dicom_id=f"P{index}", issuer="", name="") for index in range(other_count))
    merges.merge_patients(node.site, ("GONE-2", None), ("GONE-1", None), force=False)

    def find_relations():
        with node.site.database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text("CHECKPOINT"))
            query = """SELECT relname FROM pg_class WHERE pg_relation_filepath(oid) IS NOT NULL
                AND position('GONE-' IN pg_read_binary_file(pg_relation_filepath(oid))) > 0"""
            return set(connection.scalars(text(query)))

    with node.site.database.begin_write() as session:
        session.execute(text("ANALYZE"))
    assert {"patients", "audit", "pg_statistic"} <= find_relations()
    with node.site.database.begin_read() as reader, monkeypatch.context() as patch:
        patch.setattr("db.compaction.TIMEOUT_S", 0.1)
        process_id = reader.scalar(text("SELECT pg_backend_pid()"))  # a snapshot, and no lock on any table
        with pytest.raises(TryAgainError, match=f"PostgreSQL process {process_id} has held"):
            erase_patient(node.site, "GONE-1", None)
    assert ("write-ahead log" in erase_patient(node.site, "GONE-1", None)[0], find_relations()) == (True, set())


def test_erase_covers_every_file_kind_of_patient_without_record(node):
    storage, kept_images = node.site.storage, create_ct(PatientID="P2", PatientName="Other")
    images = create_ct()
    images[0].file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    del images[1].SeriesInstanceUID
    storage.receive_bytes("0" * 64, [b"damaged" + encode_dataset(images[2])[140:]])
    node.run_until_idle([*images, *kept_images])
    node.receive_images([*create_ct()[:2], create_series(**ERASED)[0], create_ct(PatientID="")[0]])
    storage.link_inbox_files(storage.list_inbox_files()[:1])  # as if the node was killed before it had written the row
    storage.quarantine_file(storage.list_inbox_files()[1])
    (storage.temp_directory / "partial").write_bytes(encode_dataset(images[3])[:-100])
    (storage.temp_directory / "orphaned").mkdir()
    (storage.temp_directory / "orphaned" / "aligned-t1.nii.gz").write_bytes(gzip.compress(b"Erase^Me"))
    (storage.results / "unreferenced").mkdir()
    images[4].save_as(storage.results / "unreferenced" / "seg.dcm", enforce_file_format=True)
    with node.site.database.begin_write() as session:
        session.add_all([Search(dicom_id="GONE-1"), Prior(study_instance_uid=images[0].StudyInstanceUID)])
    with storage.create_workspace() as active_workspace:
        erasure = Erasure(node.site, "GONE-1", None)
        assert (erasure.run(), erasure.describe_scope()) == ([], "GONE-1, with 0 exams and 12 other objects")
        assert active_workspace.exists()
    assert (find_identifiers(storage.root), list(storage.inbox.iterdir())) == ([], [])
    assert [count_rows(node, table) for table in (Instance, Search, Prior)] == [len(kept_images), 0, 0]
    assert len(list(storage.root.glob("images/*/*"))) == len(kept_images)


def test_erase_covers_other_body_parts_and_rejection_notes(node):
    node.run_until_idle(
        [*create_series(BodyPartExamined="KNEE", **ERASED), *(images := create_ct(StudyInstanceUID="1.2"))]
    )
    node.run_until_idle(
        [
            create_rejection_note(images[:1]),
            create_rejection_note(copy_with_tags(images[1:2], PatientID="P2", PatientName=""), "113038"),
        ]
    )
    assert {"other body part", "rejection note"} <= count_instance_states(node).keys()
    erase_patient(node.site, "GONE-1", None)
    assert (find_identifiers(node.site.storage.root), count_instance_states(node)) == ([], {"rejection note": 1})


def test_erase_keeps_and_reports_objects_of_another_issuer(node):
    node.run_until_idle([*create_ct(IssuerOfPatientID="A"), *create_ct(IssuerOfPatientID="B", PatientName="Other")])
    with pytest.raises(UnusableInputError, match='issuers "A", "B"'):
        erase_patient(node.site, "GONE-1", None)
    assert erase_patient(node.site, "GONE-1", "A") == ["7 objects under the ID GONE-1 (B)"]
    assert (find_identifiers(node.site.storage.root, [b"Erase^Me"]), count_rows(node, Instance)) == ([], 7)


def test_erase_resumes_after_interruption(node, monkeypatch):
    node.run_until_idle(create_ct())
    with monkeypatch.context() as patch:
        patch.setattr("node.admin.erasure.procedure.reindex_instances", lambda *_: sys.exit("killed before the commit"))
        with pytest.raises(SystemExit):
            erase_patient(node.site, "GONE-1", None)
    erase_patient(node.site, "GONE-1", None)
    assert (count_rows(node, Instance), find_identifiers(node.site.storage.root)) == (0, [])


@pytest.mark.parametrize("has_own_exam", [False, True])
def test_erase_former_id_keeps_moved_exam_without_identity(make_node, pacs, tmp_path, has_own_exam):
    node = make_node(objects='["seg", "sr"]' if has_own_exam else '["seg", "sr", "pdf"]')
    images = node.scan_visit("2025-01-29", (5, 2, 2), StudyID="GONE-1", ImageComments="for ERASE ME, GONE-1", **ERASED)
    images[0].private_block(0x0009, "VENDOR", create=True).add_new(1, "OB", b"Erase^Me")
    images[1].compress(uid.RLELossless, generate_instance_uid=False)
    node.run_until_idle(images)
    if has_own_exam:
        node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2), **ERASED))
    exam_actions.move_exam(node.site, 1, "P1", None)
    node.run_until_idle(node.scan_visit("2025-06-18", (6, 2, 2), PatientName="Kept^Patient"))
    add_notice(node, 1, images[2])
    copy_database(node)
    create_backup(node.site, tmp_path / "backup", print)
    node.receive_images(images[:1])

    erasure = Erasure(node.site, "GONE-1", None)
    assert (erasure.run(), "exam 1, whose images and results stay with P1" in erasure.describe_scope()) == ([], True)
    node.run_until_idle()
    create_backup(node.site, tmp_path / "backup", print)
    for directory in ("data", "backup"):
        assert find_identifiers(tmp_path / directory, [*IDENTIFIERS, b"ERASE ME"]) == []
    assert (list_patients(node), node.get_volume_fields("ce_ml")) == ([("P1", "Kept^Patient")], [3.375, 5.832])
    stored = {dataset.SOPInstanceUID: dataset for dataset in map(pydicom.dcmread, tmp_path.glob("data/images/*/*"))}
    assert all(stored[image.SOPInstanceUID].PixelData == image.PixelData for image in images)

    exam_actions.reprocess_exam(node.site, 1, None)
    pacs.start()
    node.attempt_deliveries()
    assert (node.get_volume_fields("ce_ml"), {dataset.PatientID for dataset in pacs.stored}) == ([3.375, 5.832], {"P1"})
    assert find_identifiers(tmp_path / "data") == []


def test_erase_former_id_reports_destination_awaiting_retraction(node, pacs):
    pacs.start()
    node.receive_images(node.scan_visit("2025-01-29", (5, 2, 2), **ERASED))
    node.attempt_deliveries()
    exam_actions.move_exam(node.site, 1, "P1", None)
    assert "its result in pacs is not retracted" in Erasure(node.site, "GONE-1", None).describe_scope()
    node.attempt_deliveries()
    erasure, sent_count = Erasure(node.site, "GONE-1", None), len(pacs.stored)
    assert ("not retracted" in erasure.describe_scope(), erasure.run()) == (False, [])
    node.attempt_deliveries()
    assert (find_identifiers(node.site.storage.root), len(pacs.stored)) == ([], sent_count)


def test_erase_former_id_covers_results_of_discarded_moved_exam(node):
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2), **ERASED))
    exam_actions.move_exam(node.site, 1, "P1", None)
    exam_actions.discard_exam(node.site, 1, [])
    node.run_until_idle()
    erase_patient(node.site, "GONE-1", None)
    assert (find_identifiers(node.site.storage.root), list_patients(node)) == ([], [("P1", "")])


@pytest.mark.parametrize("former_id", ["GONE-1", ""])
def test_erase_new_id_covers_data_left_under_former_id(node, former_id):
    tags = ERASED | {"PatientID": former_id}
    images = node.scan_visit("2025-01-29", (5, 2, 2), **tags)
    node.run_until_idle([*images, *create_ct(StudyInstanceUID=images[0].StudyInstanceUID, **tags)])
    copy_path = copy_database(node)
    exam_actions.move_exam(node.site, 1, "GONE-2", None)
    node.run_until_idle()
    assert erase_patient(node.site, "GONE-2", None) == []
    assert (find_identifiers(node.site.storage.root), list_patients(node)) == ([], [])
    assert query_copy(copy_path, "SELECT count(*) FROM exams") == [(0,)]


def test_erase_new_id_keeps_other_data_of_former_id(node):
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2), PatientName="Erase^Me"))
    node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2), PatientName="Kept^Patient"))
    node.run_until_idle(create_ct(PatientID="P1", PatientName="Kept^Patient"))
    exam_actions.move_exam(node.site, 1, "GONE-2", None)
    node.run_until_idle()
    assert erase_patient(node.site, "GONE-2", None) == ["7 objects under the ID P1"]
    node.run_until_idle()
    assert (find_identifiers(node.site.storage.root), list_patients(node)) == ([], [("P1", "Kept^Patient")])
    assert (node.get_volume_fields("ce_ml"), count_rows(node, Instance)) == ([1.728], 32 + 7)


def test_erase_covers_overruled_copies_in_another_patients_exam(node):
    node.run_until_idle(images := node.scan_visit("2025-01-29", (5, 2, 2)))
    for image in images:
        image.update(ERASED)
    node.run_until_idle(images)
    exam_actions.reprocess_exam(node.site, 1, "first")
    node.run_until_idle()
    erase_patient(node.site, "GONE-1", None)
    assert (find_identifiers(node.site.storage.root), node.get_volume_fields("ce_ml")) == ([], [3.375])


def test_erase_cleans_database_copies_and_keeps_others(node):
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2), **ERASED))
    node.run_until_idle(node.scan_visit("2025-04-23", (4, 2, 2)))
    add_notice(node, 1, create_ct()[0])
    copy_path = copy_database(node)
    shutil.copy(copy_path, copy_path.with_name(".interrupted.sqlite"))
    (damaged_path := copy_path.with_name("damaged.sqlite")).write_bytes(b"Erase^Me" * 100)
    with pytest.raises(SetupError, match=r"damaged\.sqlite may hold the patient"):
        erase_patient(node.site, "GONE-1", None)
    damaged_path.unlink()
    assert (erase_patient(node.site, "GONE-1", None), find_identifiers(node.site.storage.root)) == ([], [])
    assert query_copy(copy_path, "SELECT dicom_id FROM patients JOIN exams ON patient_id = patients.id") == [("P1",)]
    assert query_copy(copy_path, "PRAGMA foreign_key_check") == []


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["0001", "0003"])
def test_erase_cleans_old_format_copy_of_already_erased_patient(tmp_path, format_name):
    site = Site.open(create_stored_site(tmp_path, format_name, ""))
    (copy_path,) = site.storage.upgrade_backups.iterdir()
    (patient_id, issuer), *other_keys = query_copy(copy_path, "SELECT dicom_id, issuer FROM patients ORDER BY id DESC")
    shutil.copy(copy_path, tmp_path / "unerased.sqlite")
    erase_patient(site, patient_id, issuer)
    shutil.copy(tmp_path / "unerased.sqlite", copy_path)  # as release 0.3.0 left it
    erase_patient(site, patient_id, None)
    remaining_keys = query_copy(copy_path, "SELECT dicom_id, issuer FROM patients")
    assert ((patient_id, issuer) in remaining_keys, set(remaining_keys) <= set(other_keys)) == (False, True)
    assert query_copy(copy_path, "SELECT version_num FROM alembic_version") == [(format_name,)]
    assert query_copy(copy_path, "PRAGMA foreign_key_check") == []


@pytest.mark.slow
def test_erase_waits_for_running_job_of_patient(tmp_path):
    def create_exam(**tags):
        return reorder_middle_slice_last(flatten_series(create_visit(datetime(2025, 1, 29, 9), **tags)))

    with (
        StubNodeProcess(write_config(tmp_path, listener="quiet_seconds = 1")) as node,
        ThreadPoolExecutor(1) as threads,
    ):
        node.send([*create_exam(**ERASED), *create_ct(), *create_exam(PatientID="P1")])
        node.wait_for(lambda: node.get_states() == {"GONE-1": "ready", "P1": "ready"})
        node.send(create_exam(PatientID="WAIT-GONE-2", PatientName="Erase^Me"))
        storage = node.site.storage
        node.wait_for(
            lambda: node.get_states().get("WAIT-GONE-2") == "processing" and storage.remove_orphaned_workspaces()
        )
        assert erase_patient(node.site, "GONE-1", None) == []  # another patient's job is not waited for
        erasure = threads.submit(erase_patient, node.site, "WAIT-GONE-2", None)
        node.wait_for(lambda: "WAIT-GONE-2" not in node.get_states())
        assert not erasure.done()
        (tmp_path / "go").touch()
        assert (erasure.result(), find_identifiers(storage.root), node.get_states()) == ([], [], {"P1": "ready"})
        assert [path for path in storage.temp_directory.iterdir() if path.is_dir()] == []


def test_erase_is_refused_during_retrieval(node, monkeypatch):
    monkeypatch.setattr("node.admin.erasure.procedure._JOB_TIMEOUT_S", 0)
    with node.site.database.begin_write() as session:
        session.add(search := Search(dicom_id="GONE-1", state=FetchState.PENDING, was_answered=True))
        session.flush()
        search.due_at = None
    with (
        node.site.storage.hold_serve_lock(),
        pytest.raises(TryAgainError, match="Nothing is erased: the node was still"),
    ):
        erase_patient(node.site, "GONE-1", None)
    erase_patient(node.site, "GONE-1", None)
    assert find_identifiers(node.site.storage.root) == []
