import os
import socket
import tracemalloc
from datetime import timedelta

import httpx
import pydicom
import pytest
from dicomweb_client import DICOMwebClient
from pydicom import Dataset, uid

from db.states import UserRole
from db.tables import User
from node.admin import users
from node.web.server import get_base_url, run_web_server
from tests.support.images import create_series
from tests.support.stepped import SteppedNode
from tests.support.web_peers import (
    CLOSING_BOUNDARY,
    MULTIPART_CONTENT_TYPE,
    PART_HEADER,
    build_multipart_body,
    encode_dataset,
)


@pytest.fixture(scope="module")
def web_node(tmp_path_factory):
    node = SteppedNode(tmp_path_factory.mktemp("node"), None, "quiet_seconds = 0\nidle_seconds = 2")
    with node.site.database.begin_write() as session:
        session.add_all(User(name=role, role=role, password_hash="") for role in UserRole)
    tokens = {role: users.issue_token(node.site, role, timedelta(1), is_session=False) for role in UserRole}
    node.logins = {role: {"Authorization": f"Bearer {token}"} for role, token in tokens.items()}
    url = get_base_url(node.site.settings.web)
    with run_web_server(node.site), httpx.Client(base_url=url, trust_env=False, timeout=60) as node.client:
        yield node


@pytest.fixture
def node(web_node):
    yield web_node
    for path in web_node.site.storage.list_inbox_files():
        path.unlink()


def post_body(node, body, path="", role="sender", **headers):
    headers = {"Content-Type": MULTIPART_CONTENT_TYPE} | node.logins.get(role, {}) | headers
    return node.client.post(f"/dicom-web/studies{path}", content=body, headers=headers)


def list_received_files(node):
    storage = node.site.storage
    return [*storage.inbox.iterdir(), *(path for path in storage.temp_directory.iterdir() if not path.suffix)]


def parse_response(response):
    """Return the HTTP status, the stored instance UIDs and the failure reasons of `response`."""
    dataset = Dataset.from_json(response.text)
    failures = (*dataset.get("FailedSOPSequence", ()), *dataset.get("OtherFailuresSequence", ()))
    stored = [item.ReferencedSOPInstanceUID for item in dataset.get("ReferencedSOPSequence", ())]
    return response.status_code, stored, [item.FailureReason for item in failures]


@pytest.mark.slow
def test_stow_measures_repeated_exam_once(node):
    client = DICOMwebClient(f"{node.client.base_url}/dicom-web", headers=node.logins["sender"], chunk_size=50_000)
    images = node.scan_visit("2025-01-29", (5, 2, 2))
    for study in (None, images[0].StudyInstanceUID):
        assert len(client.store_instances(images, study).ReferencedSOPSequence) == len(images)
        assert (
            pydicom.dcmread(node.site.storage.list_inbox_files()[0]).file_meta.SendingApplicationEntityTitle == "sender"
        )
        node.run_until_idle()
    assert (node.get_volume_fields("ce_ml"), node.job_count) == ([pytest.approx(5**3 * 0.027)], 1)


def test_stow_requires_sender_or_admin_and_sender_has_no_other_access(node):
    body = build_multipart_body(create_series()[0])
    assert [post_body(node, body, role=role).status_code for role in (None, "viewer", "reviewer")] == [401, 403, 403]
    assert node.site.storage.list_inbox_files() == []
    assert [post_body(node, body, role=role).status_code for role in ("sender", "admin")] == [200, 200]
    for path in ("/", "/api/patients", "/api/openapi.json"):
        assert node.client.get(path, headers=node.logins["sender"]).status_code == 403


def test_stow_stores_valid_objects_beside_invalid_ones(node):
    valid, other_study = create_series()[0], create_series(StudyInstanceUID="1.2")[0]
    study = f"/{valid.StudyInstanceUID}"
    assert parse_response(post_body(node, build_multipart_body(b"no DICOM", other_study), study)) == (
        409,
        [],
        [0x0110, 0xC000],
    )
    assert parse_response(post_body(node, build_multipart_body(other_study, valid, b""), study)) == (
        202,
        [valid.SOPInstanceUID],
        [0x0110, 0xC000],
    )
    assert parse_response(post_body(node, build_multipart_body(valid, other_study)[:-100])) == (
        202,
        [valid.SOPInstanceUID],
        [0xC000],
    )
    (path,) = node.site.storage.list_inbox_files()
    assert pydicom.dcmread(path).PixelData == valid.PixelData


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless])
def test_stow_keeps_transfer_syntax(node, syntax):
    image = create_series()[0]
    pixels = image.pixel_array
    image.compress(syntax) if syntax.is_compressed else setattr(image.file_meta, "TransferSyntaxUID", syntax)
    response = post_body(
        node, build_multipart_body(image), f"/{image.StudyInstanceUID}", Accept="application/dicom+xml"
    )
    assert f'keyword="ReferencedSOPInstanceUID"><Value number="1">{image.SOPInstanceUID}<' in response.text
    stored = pydicom.dcmread(node.site.storage.list_inbox_files()[0])
    assert (response.status_code, stored.file_meta.TransferSyntaxUID, (stored.pixel_array == pixels).all()) == (
        200,
        syntax,
        True,
    )


def test_stow_rejects_body_that_is_not_dicom_multipart(node):
    for content_type in (
        "application/dicom",
        MULTIPART_CONTENT_TYPE.partition("; boundary")[0],
        MULTIPART_CONTENT_TYPE.replace("dicom", "dicom+xml"),
    ):
        assert (
            post_body(node, build_multipart_body(create_series()[0]), **{"Content-Type": content_type}).status_code
            == 415
        )
    for body in (b"", CLOSING_BOUNDARY, b"--WRONG\r\n", PART_HEADER + b"cut"):
        assert post_body(node, body).status_code == 400
    assert node.site.storage.list_inbox_files() == []


def test_stow_leaves_no_file_on_full_disk_or_oversized_object(node, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    image = create_series()[0]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert parse_response(post_body(node, build_multipart_body(image))) == (503, [], [0xA700])
    monkeypatch.setattr("node.dicom.inbox.MAX_OBJECT_BYTES", 2**20)
    assert parse_response(post_body(node, build_multipart_body(encode_dataset(image) + bytes(2**20)))) == (
        409,
        [],
        [0xA701],
    )
    assert list_received_files(node) == []
    assert parse_response(post_body(node, build_multipart_body(image))) == (200, [image.SOPInstanceUID], [])


def test_stow_leaves_no_file_for_truncated_large_part(node):
    assert post_body(node, PART_HEADER + encode_dataset(create_series()[0]) + bytes(2**23)).status_code == 400
    assert list_received_files(node) == []


@pytest.mark.slow
def test_stow_streams_body_with_bounded_memory(node):
    chunks = [PART_HEADER, encode_dataset(create_series()[0]), *[bytes(2**20)] * 64, b"\r\n", CLOSING_BOUNDARY]
    tracemalloc.start()
    try:
        status, peak = post_body(node, iter(chunks)).status_code, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (status, node.site.storage.list_inbox_files()[0].stat().st_size > 2**26, peak < 2**25) == (200, True, True)


@pytest.mark.slow
def test_stow_times_out_on_stalled_body(node):
    headers = {"Host": "node", "Content-Type": MULTIPART_CONTENT_TYPE, "Content-Length": 10_000} | node.logins["sender"]
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with socket.create_connection(("127.0.0.1", node.site.settings.web.port), 20) as connection:
        connection.sendall(f"POST /dicom-web/studies HTTP/1.1\r\n{lines}\r\n".encode() + PART_HEADER)
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")
