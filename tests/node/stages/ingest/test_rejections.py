from datetime import timedelta

import httpx
import pydicom
import pytest
from sqlalchemy import select, update

from db.states import UserRole
from db.tables import AuditEntry, Instance, Rejection, User
from node.admin import users
from node.admin.erasure.procedure import erase_patient
from node.dicom.sender import send_instances
from node.outputs.uids import generate_uid
from node.settings.dicom import Peer
from node.stages.priors.file_import import import_files
from node.web.server import get_base_url, run_web_server
from pipelines.vocabulary import Role
from tests.support.images import VISIT_START, create_series, create_visit, flatten_series, save_images
from tests.support.ingest import (
    age_instances,
    copy_with_tags,
    count_instance_states,
    count_rows,
    create_rejection_note,
    get_states,
)
from tests.support.peers import HOLD_INCOMPLETE
from tests.support.web_peers import MULTIPART_CONTENT_TYPE, build_multipart_body


def replace_uids(images, **tags):
    series_uids = {image.SeriesInstanceUID: generate_uid() for image in images}
    replacements = copy_with_tags(images, **tags)
    for image in replacements:
        image.SOPInstanceUID, image.SeriesInstanceUID = generate_uid(), series_uids[image.SeriesInstanceUID]
    return replacements


def test_rejected_study_leaves_history_and_is_not_reindexed(node):
    node.run_until_idle(
        (images := flatten_series(create_visit())) + flatten_series(create_visit(VISIT_START + timedelta(days=90)))
    )
    emptied, _ = exams = node.run_until_idle([create_rejection_note(images, "113037")])
    assert emptied["series"] == []
    assert "rejection note" in emptied["reason"]
    assert node.get_volume_fields("date") == ["2024-06-03"]
    with node.site.database.begin_read() as session:
        (entry,) = session.scalars(select(AuditEntry))
    assert (entry.action, entry.detail) == ("discard", "exam 1, 28 images, reason 113037")
    age_instances(node, 31)
    assert count_instance_states(node) == {"in use": 28, "rejection note": 1}
    assert node.run_until_idle(images + copy_with_tags(images, InstitutionName="Added by PACS")) == exams


@pytest.mark.parametrize("code", ["113000", "113039"])
def test_key_image_and_retention_expiry_notes_withdraw_nothing(node, code):
    exams = node.run_until_idle(images := flatten_series(create_visit()))
    assert (node.run_until_idle([create_rejection_note(images, code)]), count_rows(node, Rejection)) == (exams, 0)


def test_rejected_series_holds_exam_until_replacement_arrives(make_node):
    node = make_node(rest=HOLD_INCOMPLETE)
    node.run_until_idle(flatten_series(images := create_visit()))
    node.run_until_idle([create_rejection_note(images[Role.T2], "113001")])
    (exam,) = node.run_until_idle(images[Role.T2] + copy_with_tags(images[Role.T2], PatientID="P2"))
    assert exam["state"] == "held"
    assert exam["ce_ml"] is None
    assert "lacks T2" in exam["reason"]
    assert (get_states(node.run_until_idle(replace_uids(images[Role.T2]))), node.job_count) == (["ready"], 2)


@pytest.mark.parametrize(("index", "state", "job_count"), [(3, "held", 1), (-1, "ready", 2)])
def test_rejected_slice_holds_or_reruns_exam(node, index, state, job_count):
    node.run_until_idle(flatten_series(images := create_visit()))
    exams = node.run_until_idle([create_rejection_note([images[Role.FLAIR][index]], "113001")])
    assert (get_states(exams), node.job_count) == ([state], job_count)


def test_rejected_unused_series_does_not_withdraw_result(node):
    (expected,) = node.run_until_idle(images := flatten_series(create_visit()))
    node.run_until_idle(
        localizer := create_series(SeriesDescription="localizer", StudyInstanceUID=images[0].StudyInstanceUID)
    )
    node.receive_images([create_rejection_note(localizer, "113001")])
    tasks = node.take_due_tasks()
    assert node.list_exams()[0]["ce_ml"] == expected["ce_ml"]
    for task in tasks:
        node.run_task(task)
    assert (node.run_until_idle(), node.job_count) == ([expected], 1)


@pytest.mark.parametrize("is_one_batch", [False, True])
def test_note_applies_to_images_that_arrive_later(node, is_one_batch):
    note = create_rejection_note(images := flatten_series(create_visit()))
    (node.receive_images if is_one_batch else node.run_until_idle)([note])
    assert (node.run_until_idle(images), count_instance_states(node)) == ([], {"rejected": 28, "rejection note": 1})


@pytest.mark.parametrize("is_note_first", [False, True])
@pytest.mark.parametrize("correct", [replace_uids, copy_with_tags])
def test_study_is_processed_under_corrected_patient_id(node, correct, is_note_first):
    node.run_until_idle(images := flatten_series(create_visit()))
    batches = [correct(images, PatientID="P2"), [create_rejection_note(images, "113038")]]
    for objects in reversed(batches) if is_note_first else batches:
        node.run_until_idle(objects)
    exams = node.run_until_idle(images)
    assert [(exam["patient_id"], exam["state"], len(exam["series"])) for exam in exams] == [
        ("P1", "held", 0),
        ("P2", "ready", 4),
    ]


def test_note_with_corrected_patient_id_still_applies(node):
    node.run_until_idle(images := flatten_series(create_visit()))
    assert node.run_until_idle(copy_with_tags([create_rejection_note(images)], PatientID="P2"))[0]["series"] == []


def test_note_without_instance_references_rejects_whole_series(make_node):
    node = make_node(rest=HOLD_INCOMPLETE)
    node.run_until_idle(flatten_series(images := create_visit()))
    note = create_rejection_note(images[Role.T2])
    del note.ContentSequence
    del note.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert "lacks T2" in node.run_until_idle([note])[0]["reason"]


@pytest.mark.parametrize("kind", ["seg", "sr"])
def test_note_on_own_output_rejects_result(node, kind):
    (exam,) = node.run_until_idle(flatten_series(create_visit()))
    (sop_uid,) = {delivery["sop_instance_uid"] for delivery in exam["deliveries"] if delivery["kind"] == kind}
    stored_objects = map(pydicom.dcmread, node.site.storage.results.glob(f"*/{kind}*.dcm"))
    own_object = next(dataset for dataset in stored_objects if dataset.SOPInstanceUID == sop_uid)
    (exam,) = node.run_until_idle([create_rejection_note([own_object], "113001")])
    assert (exam["review"], exam["ce_ml"], len(exam["series"])) == ("rejected", None, 4)


def test_note_on_superseded_output_changes_nothing(node):
    node.run_until_idle((images := flatten_series(create_visit()))[:-1])
    old_segmentation = pydicom.dcmread(next(node.site.storage.results.glob("*/seg.dcm")))
    exams = node.run_until_idle(images[-1:])
    assert node.run_until_idle([create_rejection_note([old_segmentation], "113001")]) == exams


def test_notes_are_accepted_by_c_store_stow_and_import_and_are_erased(make_node, tmp_path, database_url):
    node = make_node(rest=HOLD_INCOMPLETE, top=f'database_url = "{database_url}"')
    node.run_until_idle(flatten_series(images := create_visit()))
    listener = node.site.settings.listener
    with node.start_listener():
        peer = Peer(ae_title=listener.ae_title, host="127.0.0.1", port=listener.port)
        assert all(
            outcome.is_stored
            for outcome in list(send_instances([create_rejection_note(images[Role.T1])], peer, "PACS"))
        )
    with node.site.database.begin_write() as session:
        session.add(User(name="pacs", role=UserRole.SENDER, password_hash=""))
    token = users.issue_token(node.site, "pacs", timedelta(1), is_session=False)
    headers = {"Authorization": f"Bearer {token}", "Content-Type": MULTIPART_CONTENT_TYPE}
    with (
        run_web_server(node.site),
        httpx.Client(base_url=get_base_url(node.site.settings.web), trust_env=False) as client,
    ):
        body = build_multipart_body(create_rejection_note(images[Role.T2]))
        assert client.post("/dicom-web/studies", content=body, headers=headers, timeout=60).status_code == 200
    import_files(
        node.site, save_images([create_rejection_note(images[Role.FLAIR])], tmp_path / "disc"), print, send=False
    )
    assert "lacks T1 and T2 and FLAIR" in node.run_until_idle()[0]["reason"]
    erase_patient(node.site, "P1", None)
    assert (count_rows(node, Rejection), count_instance_states(node)) == (0, {})


def test_backfill_applies_note_ignored_under_format_0003(node, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("node.stages.ingest.indexing.read_rejection_note", lambda _: None)
        images = flatten_series(create_visit())
        assert get_states(node.run_until_idle([*images, create_rejection_note(images)])) == ["ready"]
    with node.site.database.begin_write() as session:
        session.execute(update(Instance).values(study_instance_uid=None))
    assert node.run_until_idle()[0]["series"] == []
