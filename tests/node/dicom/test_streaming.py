"""Large objects are streamed to disk by every service, and leave no file unless they are acknowledged."""

import hashlib
import socket
import struct
import tracemalloc
from contextlib import contextmanager
from io import BytesIO
from types import SimpleNamespace

import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE
from pynetdicom.dimse_messages import C_STORE_RQ
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import encode
from pynetdicom.pdu import P_DATA_TF

from node.demo.run import find_free_ports
from node.dicom.archive import DicomArchive
from node.dicom.listener import run_listener
from node.dicom.sender import send_instances
from node.dicom.web_archive import WebArchive
from node.settings.dicom import ArchiveSettings, Destination, ListenerSettings
from tests.support.environment import find_debian_program, run_program, wait_until
from tests.support.images import create_series
from tests.support.peers import run_orthanc
from tests.support.web_peers import MULTIPART_CONTENT_TYPE, build_multipart_body, run_mock_service

MEBIBYTE = 2**20


def create_image(mebibytes):
    image = create_series()[0]
    image.Rows, image.Columns, image.PixelData = 512 * mebibytes, 1024, bytes(range(256)) * 4096 * mebibytes
    return image


def hash_data_set(image):
    return hashlib.sha256(encode(image, False, True)).hexdigest()


def list_files(storage):
    return [path for path in storage.root.rglob("*") if path.is_file()]


def send_images(images, port):
    destination = Destination(name="node", ae_title="GLIONODE", host="127.0.0.1", port=port)
    return [outcome.status for outcome in send_instances(images, destination, "SCANNER")]


@contextmanager
def limit_allocations(mebibytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes * MEBIBYTE
    finally:
        tracemalloc.stop()


@pytest.fixture
def port(storage):
    (port,) = find_free_ports(1)
    with run_listener(ListenerSettings(port=port, idle_seconds=3), storage):
        yield port


@pytest.mark.slow
def test_every_service_streams_a_large_object_to_the_same_file(port, storage, tmp_path):
    image, source = create_image(48), tmp_path / "large.dcm"
    image.save_as(source, enforce_file_format=True)
    expected_path, body = storage.inbox / f"{hash_data_set(image)}.dcm", build_multipart_body(image)
    with (
        run_orthanc(tmp_path / "orthanc", node_port=port) as orthanc,
        run_mock_service(lambda _: (200, {"Content-Type": MULTIPART_CONTENT_TYPE}, body)) as (url, _),
    ):

        def run_storescu(ae_title, peer_port):
            program = find_debian_program("storescu")
            return run_program(program, "-aec", ae_title, "127.0.0.1", peer_port, source).returncode

        def retrieve_study(service):
            settings = ArchiveSettings(ae_title="PACS", host="127.0.0.1", port=orthanc.port, retrieve=service)
            return DicomArchive(settings, "GLIONODE", port, storage).retrieve_study(image.StudyInstanceUID)

        assert run_storescu("PACS", orthanc.port) == 0
        for transfer in (
            lambda: run_storescu("GLIONODE", port),
            lambda: retrieve_study("get"),
            lambda: retrieve_study("move"),
            lambda: WebArchive(ArchiveSettings(url=url), storage).retrieve_study(image.StudyInstanceUID),
        ):
            with limit_allocations(14):
                assert transfer() == 0
            assert list_files(storage) == [expected_path]
            assert pydicom.dcmread(expected_path).PixelData == image.PixelData
            expected_path.unlink()


def test_receive_file_copies_in_chunks_under_the_hash_of_the_whole_file(storage, tmp_path):
    content = bytes(range(256)) * 4096 * 16
    (source := tmp_path / "large.dcm").write_bytes(content)
    with limit_allocations(4):
        storage.receive_file(source)
    (path,) = list_files(storage)
    assert (path, path.read_bytes() == content) == (storage.inbox / f"{hashlib.sha256(content).hexdigest()}.dcm", True)


def test_each_oversize_object_is_refused_with_one_log_line(port, storage, monkeypatch, caplog):
    monkeypatch.setattr("node.dicom.inbox.MAX_OBJECT_BYTES", MEBIBYTE)
    small_image = create_series()[0]
    assert send_images([*[create_image(6)] * 4, small_image], port) == [0xA701] * 4 + [0]
    assert [path.stem for path in list_files(storage)] == [hash_data_set(small_image)]
    expected = "Refused an object from 'SCANNER' with status 0xA701: it exceeds the size limit of 1,048,576 bytes."
    assert caplog.messages == [expected] * 4


def test_streaming_stops_at_the_disk_reserve(port, storage, monkeypatch, caplog):
    used_bytes = []

    def get_disk_usage(_):
        used_bytes.append(sum(path.stat().st_size for path in list_files(storage)))
        return SimpleNamespace(free=storage.reserve_bytes + 3 * MEBIBYTE - used_bytes[-1])

    monkeypatch.setattr("shutil.disk_usage", get_disk_usage)
    assert (send_images([create_image(12)], port), list_files(storage)) == ([0xA700], [])
    assert (max(used_bytes) <= 5 * MEBIBYTE, len(caplog.messages)) == (True, 1)
    assert send_images([create_image(2)], port) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("interruption", ["abort", "disconnect", "idle timeout", "empty fragment"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_interrupted_transfer_leaves_no_file(port, storage, interruption):
    association, fragments = begin_store_request(port)
    for fragment in fragments[:-1]:
        association.dul.socket.send(P_DATA_TF(fragment).encode())
    wait_until(lambda: list_files(storage), 10)
    if interruption == "abort":
        association.abort()
    elif interruption == "disconnect":
        association.dul.socket.socket.shutdown(socket.SHUT_RDWR)
    elif interruption == "empty fragment":
        association.dul.socket.send(struct.pack(">BBLLB", 4, 0, 5, 1, 1))
    wait_until(lambda: not list_files(storage), 20)
    association.abort()
    assert send_images(create_series()[:1], port) == [0]


def test_oversize_non_store_message_aborts_with_one_log_line(port, monkeypatch, caplog):
    monkeypatch.setattr("node.dicom.store_scp.MAX_BUFFERED_BYTES", 1000)
    association, fragments = begin_store_request(port)
    association.dul.socket.send(P_DATA_TF(fragments[1]).encode() * 5)  # a data set without a command
    wait_until(lambda: association.is_aborted, 10)
    expected = "Aborted 'SCANNER': a message other than C-STORE exceeds 1000 bytes."
    assert [record.message for record in caplog.records if record.name.startswith("node")] == [expected]


def begin_store_request(port):
    """Return an open association, and the unsent P-DATA fragments of a C-STORE request."""
    entity = AE("SCANNER")
    entity.add_requested_context(uid.MRImageStorage, uid.ExplicitVRLittleEndian)
    request, message = C_STORE(), C_STORE_RQ()
    request.MessageID, request.AffectedSOPClassUID, request.AffectedSOPInstanceUID = 1, uid.MRImageStorage, "1.2"
    request.DataSet = BytesIO(bytes(50_000))
    message.primitive_to_message(request)
    return entity.associate("127.0.0.1", port, ae_title="GLIONODE"), list(message.encode_msg(1, 16_000))
