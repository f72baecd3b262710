"""TLS, access control and timeouts of DICOM connections."""

import socket
import ssl
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from pynetdicom import AE, evt
from pynetdicom.pdu import A_ASSOCIATE_AC, A_ASSOCIATE_RJ

from node.demo.run import find_free_ports
from node.dicom.listener import run_listener
from node.dicom.network import VERIFICATION
from node.dicom.sender import probe_destination, send_instances
from node.dicom.tls import create_client_context
from node.settings.dicom import Destination, ListenerSettings, PeerTls
from pipelines.errors import SetupError, TryAgainError
from tests.support.environment import find_debian_program, run_program, wait_until
from tests.support.images import create_noise, create_oblique_grid, create_series, save_images
from tests.support.peers import is_port_open

PARTIAL_REQUEST, PARTIAL_MESSAGE = (struct.pack(">BBL", kind, 0, 1000) + bytes(10) for kind in (1, 4))


@pytest.fixture
def start_listener(storage):
    with ExitStack() as stack:

        def start(**settings):
            (port,) = find_free_ports(1)
            stack.enter_context(run_listener(ListenerSettings(port=port, **settings), storage))
            return port

        yield start


def create_destination(port, **settings):
    return Destination(**{"name": "it", "ae_title": "GLIONODE", "host": "127.0.0.1", "port": port} | settings)


def store_image(port, caller="SCANNER", **settings):
    (outcome,) = send_instances(create_series()[:1], create_destination(port, **settings), caller)
    return outcome


def request_association(port, **options):
    caller = AE("SCANNER")
    caller.add_requested_context(VERIFICATION)
    return caller.associate("127.0.0.1", port, ae_title="GLIONODE", **options)


@pytest.mark.slow
def test_listener_requires_trusted_client_certificate(start_listener, storage, certificates, tmp_path, caplog):
    port = start_listener(tls=certificates.get_tls_table("node"))
    (file,) = save_images(create_series()[:1], tmp_path / "sent").iterdir()

    def run_storescu(*options):
        program = find_debian_program("storescu")
        return run_program(program, "-aec", "GLIONODE", *options, "127.0.0.1", port, file).returncode

    cause_by_options = {
        (): "It does not use TLS",
        ("+tla", "+cf", certificates.get_tls_table("")["ca"]): "it showed no certificate",
        certificates.get_dcmtk_options("stranger"): "its certificate is not trusted (self-signed certificate)",
    }
    for options, cause in cause_by_options.items():
        assert run_storescu(*options) != 0
        wait_until(lambda cause=cause: cause in caplog.text, 5)
    assert storage.list_inbox_files() == []
    assert (run_storescu(*certificates.get_dcmtk_options("pacs")), len(storage.list_inbox_files())) == (0, 1)


def test_sender_verifies_tls_peer_and_names_failure(certificates, tmp_path):
    (port,) = find_free_ports(1)
    command = [find_debian_program("storescp"), "-od", tmp_path, *certificates.get_dcmtk_options("pacs"), str(port)]
    node_tls = certificates.get_tls_table("node")
    failures = [
        (certificates.get_tls_table("node", ca="stranger"), "its certificate is not trusted"),
        (node_tls | {"server_name": "other.test"}, "set server_name"),
        (True, "its certificate is not trusted"),  # the system's authorities
        (certificates.get_tls_table(""), "our certificate"),
        (certificates.get_tls_table("stranger"), "our certificate"),
        (None, "whether it expects TLS"),
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as pacs:
        try:
            wait_until(lambda: is_port_open(port), 30)
            for tls, cause in failures:
                assert cause in store_image(port, tls=tls).detail
            assert list(tmp_path.iterdir()) == []
            unverified = certificates.get_tls_table("node", ca="stranger") | {"verify": False}
            pinned = certificates.get_tls_table("node", ca="pacs")
            for tls in (node_tls | {"server_name": "pacs.test"}, pinned, unverified):
                assert store_image(port, tls=tls).is_stored
            description = probe_destination(create_destination(port, tls=node_tls), "US")
            assert description == "It answers C-ECHO over TLS. It accepts seg, sr, summary, contours."
        finally:
            pacs.kill()
    assert len(list(tmp_path.iterdir())) == 3


def test_listener_serves_tls_on_separate_port(start_listener, certificates, caplog):
    (tls_port,), tls = find_free_ports(1), certificates.get_tls_table("pacs")
    plain_port = start_listener(tls=certificates.get_tls_table("node") | {"port": tls_port})
    assert (store_image(plain_port).is_stored, store_image(tls_port, tls=tls).is_stored) == (True, True)
    assert "Check that it speaks TLS on this port" in store_image(plain_port, tls=tls).detail
    assert "It uses TLS, which this port does not" in caplog.text


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion")
def test_listener_rejects_tls_before_1_2(start_listener, certificates, caplog):
    port = start_listener(tls=certificates.get_tls_table("node"))
    context = create_client_context(PeerTls(**certificates.get_tls_table("pacs")))
    assert context.minimum_version is ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ALL:@SECLEVEL=0")
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_1
    assert not request_association(port, tls_args=(context, "127.0.0.1")).is_established
    wait_until(lambda: "does not offer TLS 1.2" in caplog.text, 5)


def test_listener_names_invalid_tls_file_at_startup(start_listener, certificates):
    certificates.run_openssl("x509", "-in", "node.crt", "-outform", "der", "-out", "node.der")
    certificates.run_openssl("pkey", "-in", "node.key", "-aes128", "-passout", "pass:secret", "-out", "locked.key")
    for key, file, cause in [
        ("certificate", "absent.crt", "absent.crt cannot be read: No such file"),
        ("certificate", "node.der", "node.der is not in PEM format"),
        ("key", "pacs.key", "key values mismatch"),
        ("key", "node.crt", "no certificate or no key"),
        ("key", "locked.key", "locked.key is encrypted"),
        ("ca", "ca.key", "ca.key holds no certificate"),
    ]:
        with pytest.raises(SetupError, match=cause):
            start_listener(tls=certificates.get_tls_table("node") | {key: certificates.directory / file})
    assert "absent.crt cannot be read" in store_image(start_listener(), tls=certificates.get_tls_table("absent")).detail


def test_stalled_handshakes_do_not_block_or_count_as_associations(start_listener, certificates):
    port = start_listener(tls=certificates.get_tls_table("node"), max_associations=1)
    with socket.create_connection(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)) as stalled:
        stalled.sendall(b"\x16\x03\x01")
        assert store_image(port, tls=certificates.get_tls_table("pacs"), timeout_seconds=10).is_stored


@pytest.mark.parametrize(
    ("callers", "address", "cause"),
    [
        (["SCANNER"], "127.0.0.2", ""),
        ([{"ae_title": "SCANNER", "addresses": ["127.0.0.0/30"]}], "127.0.0.2", ""),
        ([{"addresses": ["::1", "127.0.0.2"]}], "127.0.0.2", ""),
        (["PACS", {"ae_title": "SCANNER", "addresses": ["127.0.0.0/30"]}], "127.0.0.4", "Address not allowed"),
        ([{"ae_title": "PACS", "addresses": ["127.0.0.2"]}], "127.0.0.2", "Calling AE title not recognised"),
    ],
)
def test_listener_allows_callers_by_title_and_address(start_listener, caplog, callers, address, cause):
    # pynetdicom leaves `is_rejected` unset if the connection closes before it has read the rejection.
    received_pdus = []
    handlers = [(evt.EVT_PDU_RECV, lambda event: received_pdus.append(type(event.pdu)))]
    association = request_association(
        start_listener(allowed_callers=callers), bind_address=(address, 0), evt_handlers=handlers
    )
    assert (association.is_established, received_pdus) == (not cause, [A_ASSOCIATE_RJ if cause else A_ASSOCIATE_AC])
    association.release()
    wait_until(lambda: (f"Rejected 'SCANNER' at {address}: {cause}" in caplog.text) == bool(cause), 5)


@pytest.mark.parametrize(
    "scenario", ["silent", "partial request", "slow request", "idle association", "partial message"]
)
def test_listener_closes_idle_connection_and_frees_its_slot(start_listener, caplog, scenario):
    port = start_listener(max_associations=1, handshake_seconds=1.5, idle_seconds=1.5)
    if scenario in ("idle association", "partial message"):
        association = request_association(port)
        assert association.is_established
        association.dul.socket.send(PARTIAL_MESSAGE if scenario == "partial message" else b"")
        wait_until(lambda: not association.is_established, 10)
    else:
        with socket.create_connection(("127.0.0.1", port), 10) as connection, suppress(ConnectionError):
            connection.sendall(b"" if scenario == "silent" else PARTIAL_REQUEST)
            if scenario == "slow request":
                wait_until(lambda: not connection.send(b"\0"), 10)
            assert connection.recv(1) in (b"", b"\x07")  # EOF or A-ABORT
    wait_until(lambda: "1.5 s" in caplog.text and store_image(port).is_stored, 10)


@pytest.mark.slow
def test_sender_times_out_when_peer_stops_reading(pacs):
    pacs.start()
    with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor() as executor:
        image = create_series(volume=create_noise(create_oblique_grid((2, 3000, 3000))))[:1]
        outcomes = send_instances(
            image, create_destination(proxy.getsockname()[1], ae_title="PACS", timeout_seconds=2), "US"
        )
        future = executor.submit(list, outcomes)
        with proxy.accept()[0] as client, socket.create_connection(("127.0.0.1", pacs.port)) as upstream:
            upstream.sendall(client.recv(2**16))  # only the negotiation is forwarded
            client.sendall(upstream.recv(2**16))
            assert "was silent for 2 s" in future.result(20)[0].detail


def test_duplicate_sop_instance_status_counts_as_stored(pacs):
    pacs.start()
    pacs.statuses = [0x0111, 0x0110, 0x0210]
    outcomes = send_instances(create_series()[:3], create_destination(pacs.port, ae_title="PACS"), "US")
    assert [outcome.is_stored for outcome in outcomes] == [True, False, False]


def test_probe_lists_accepted_and_rejected_classes(pacs):
    pacs.start(refused_class="1.2.840.10008.5.1.4.1.1.66.4")
    description = probe_destination(create_destination(pacs.port, ae_title="PACS", objects=["sr"]), "US")
    assert description == "It answers C-ECHO. It accepts sr."
    with pytest.raises(TryAgainError, match=r"accepts sr, summary, contours\. It does not accept seg \(Segmentation"):
        probe_destination(create_destination(pacs.port, ae_title="PACS"), "US")
    with pytest.raises(TryAgainError, match=r"It accepts sr\. It does not offer storage commitment"):
        probe_destination(create_destination(pacs.port, ae_title="PACS", objects=["sr"], commitment=True), "US")
    assert pacs.offered_uids == []
