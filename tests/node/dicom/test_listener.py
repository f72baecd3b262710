import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE

from node.demo.run import find_free_ports
from node.dicom.listener import run_listener
from node.dicom.sender import send_instances
from node.settings.dicom import Destination, ListenerSettings
from pipelines.dicom.pixels import read_volume
from tests.support.environment import find_debian_program, run_program
from tests.support.images import create_noise, create_oblique_grid, create_series, read_stacks_in, save_images


@pytest.fixture
def destination(storage):
    (port,) = find_free_ports(1)
    with run_listener(ListenerSettings(port=port, allowed_callers=["SCANNER"]), storage):
        yield Destination(name="node", ae_title="GLIONODE", host="127.0.0.1", port=port)


def send_images(images, destination, caller="SCANNER"):
    return [outcome.status for outcome in send_instances(images, destination, caller)]


@pytest.mark.parametrize(
    "sop_class", [uid.CTImageStorage, uid.EncapsulatedPDFStorage, uid.ColorPaletteStorage, "1.3.12.2.1107.5.9.1"]
)
def test_listener_accepts_every_storage_class(destination, storage, sop_class):
    assert send_images(create_series(SOPClassUID=sop_class)[:1], destination) == [0]
    (path,) = storage.list_inbox_files()
    assert pydicom.dcmread(path).SOPClassUID == sop_class


@pytest.mark.parametrize(
    ("encoder", "proposal"),
    [
        ("dcmconv +ti", "-xi"),
        ("dcmconv +tb", "-xb"),
        ("dcmconv +td", "-xd"),
        ("dcmcjpeg", "-xs"),
        ("dcmcjpls", "-xt"),
        ("dcmcrle", "-xr"),
    ],
)
def test_listener_accepts_lossless_syntaxes_from_dcmtk(destination, storage, tmp_path, encoder, proposal):
    volume, (program, *options) = create_noise(create_oblique_grid((3, 32, 24))), encoder.split()
    files = list(save_images(create_series(volume=volume), tmp_path / "sent").iterdir())
    for path in files:
        assert run_program(find_debian_program(program), *options, path, path).returncode == 0
    titles = ("-aet", "SCANNER", "-aec", "GLIONODE")
    storescu = find_debian_program("storescu")
    assert run_program(storescu, *titles, proposal, destination.host, destination.port, *files).returncode == 0
    (stack,) = read_stacks_in(storage.inbox)
    np.testing.assert_array_equal(read_volume(stack).array, volume.array)
    assert stack.series.header.sender == "SCANNER"


@pytest.mark.parametrize(
    ("offered", "accepted"),
    [
        ([uid.JPEGBaseline8Bit, uid.JPEG2000, uid.ImplicitVRLittleEndian], uid.ImplicitVRLittleEndian),
        ([uid.MPEG2MPML, uid.JPEGLSLossless], uid.JPEGLSLossless),
        (["1.2.840.113619.5.2", uid.ExplicitVRLittleEndian], uid.ExplicitVRLittleEndian),
        ([uid.MPEG2MPML], uid.MPEG2MPML),
    ],
)
def test_listener_selects_best_offered_syntax(destination, offered, accepted):
    sender = AE("SCANNER")
    sender.add_requested_context(uid.MRImageStorage, offered)
    association = sender.associate(destination.host, destination.port, ae_title="GLIONODE")
    (context,) = association.accepted_contexts
    association.release()
    assert context.transfer_syntax == [accepted]


def test_listener_syncs_file_and_directory_before_response(destination, storage, monkeypatch):
    synced_inodes, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced_inodes.append(os.fstat(fd).st_ino), fsync(fd)))
    assert send_images(create_series()[:1], destination) == [0]
    assert synced_inodes == [storage.list_inbox_files()[0].stat().st_ino, storage.inbox.stat().st_ino]


def test_listener_returns_out_of_resources_on_write_error(destination, storage, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert send_images(create_series()[:1], destination) == [0xA700]
    assert not [path for path in storage.root.rglob("*") if path.is_file()]
    assert send_images(create_series()[:1], destination) == [0]


def test_listener_never_uses_uid_as_path(destination, storage, tmp_path):
    tags = dict.fromkeys(["SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"], "../../outside")
    assert send_images(create_series(**tags)[:1], destination) == [0]
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == storage.list_inbox_files()
    assert len(storage.list_inbox_files()[0].stem) == 64


def test_listener_rejects_unknown_calling_and_called_titles(destination, storage, caplog):
    assert send_images(create_series()[:1], destination, "STRANGER") == [None]
    assert send_images(create_series()[:1], destination.model_copy(update={"ae_title": "OTHER"})) == [None]
    assert storage.list_inbox_files() == []
    assert "Rejected 'STRANGER' at 127.0.0.1: Calling AE title not recognised" in caplog.text


@pytest.mark.slow
def test_listener_stores_everything_from_30_concurrent_senders(destination, storage):
    with ThreadPoolExecutor(30) as executor:
        statuses = list(
            executor.map(lambda images: send_images(images, destination), [create_series() for _ in range(30)])
        )
    assert (statuses, len(storage.list_inbox_files())) == ([[0] * 7] * 30, 210)
