"""Interoperability with one Orthanc, which requires a TLS client certificate for DICOM and a login for DICOMweb.

Debian's Orthanc 1.10 crashes on its first HTTPS request, so HTTPS is tested in test_dicomweb.py.
"""

from datetime import timedelta
from pathlib import Path

import httpx
import pytest
from sqlalchemy import select

from db.states import UserRole
from db.tables import Instance
from node.admin import users
from node.dicom.sender import probe_destination
from node.settings.dicom import Destination
from node.stages.ingest.indexing import index_received_instances
from node.stages.priors import retrieval
from node.web.server import get_base_url, run_web_server
from pipelines.errors import TryAgainError
from tests.support.environment import skip_or_fail, wait_until
from tests.support.images import create_series
from tests.support.peers import run_orthanc
from tests.support.stepped import SteppedNode
from tests.support.web_peers import encode_dataset

DICOMWEB_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
USER, PASSWORD = "glionode", "open sesame"


@pytest.fixture(scope="module")
def shared_orthanc(tmp_path_factory, certificates):
    if not DICOMWEB_PLUGIN.exists():
        skip_or_fail("orthanc-dicomweb is not installed")
    files = certificates.get_tls_table("pacs")
    settings = {"Plugins": [str(DICOMWEB_PLUGIN)], "AuthenticationEnabled": True, "RegisteredUsers": {USER: PASSWORD}}
    settings |= {"DicomTlsEnabled": True, "DicomTlsTrustedCertificates": files["ca"]}
    settings |= {"DicomTlsCertificate": files["certificate"], "DicomTlsPrivateKey": files["key"]}
    with run_orthanc(tmp_path_factory.mktemp("orthanc") / "data", **settings) as peer:
        root, hooks = f"http://127.0.0.1:{peer.http_port}", {"response": [httpx.Response.raise_for_status]}
        peer.url = f"{root}/dicom-web"
        peer.dimse_toml = (
            f'ae_title = "PACS"\nhost = "127.0.0.1"\nport = {peer.port}\n{certificates.format_toml("node")}\n'
        )
        peer.web_toml = f'url = "{peer.url}"\nuser = "{USER}"\npassword = "{PASSWORD}"\n'
        with httpx.Client(base_url=root, auth=(USER, PASSWORD), trust_env=False, timeout=60, event_hooks=hooks) as rest:
            peer.rest = rest
            yield peer


@pytest.fixture
def orthanc(shared_orthanc):
    yield shared_orthanc
    for patient in shared_orthanc.rest.get("/patients").json():
        shared_orthanc.rest.delete(f"/patients/{patient}")


@pytest.fixture
def create_node(tmp_path, orthanc, certificates, make_node):
    def create(extra_toml):
        listener = f'quiet_seconds = 0\nallowed_callers = ["PACS"]\n{certificates.format_toml("node")}'
        node = SteppedNode(tmp_path, None, listener, extra_toml)
        address = {"AET": "GLIONODE", "Host": "127.0.0.1", "Port": node.site.settings.listener.port}
        orthanc.rest.put("/modalities/node", json=address | {"UseDicomTls": True})
        return node

    return create


def upload_images(orthanc, images):
    return [orthanc.rest.post("/instances", content=encode_dataset(image)).json()["ID"] for image in images]


def list_instance_uids(orthanc):
    return {item["MainDicomTags"]["SOPInstanceUID"] for item in orthanc.rest.get("/instances?expand").json()}


@pytest.mark.parametrize(
    ("protocol", "expected_text"),
    [("dicom", "It accepts seg, sr. It offers storage commitment."), ("web", "It answers STOW-RS")],
)
def test_delivery_stores_result_in_orthanc(create_node, orthanc, protocol, expected_text):
    address = f"{orthanc.dimse_toml}commitment = true" if protocol == "dicom" else orthanc.web_toml
    node = create_node(f'[[destinations]]\nname = "pacs"\nobjects = ["seg", "sr"]\n{address}')
    assert expected_text in probe_destination(node.site.settings.destinations[0], "GLIONODE")
    assert list_instance_uids(orthanc) == set()
    node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2)))
    with node.start_listener():
        node.attempt_deliveries()
    (exam,) = node.list_exams()
    assert (exam["state"], exam["reason"]) == ("delivered", "")
    assert list_instance_uids(orthanc) == {delivery["sop_instance_uid"] for delivery in exam["deliveries"]}
    assert ("committed" in exam["deliveries"][0]["detail"]) == (protocol == "dicom")


@pytest.mark.parametrize(
    ("protocol", "expected_text"), [("move", "offers C-MOVE"), ("get", "offers C-GET"), ("web", "QIDO-RS")]
)
def test_retrieval_fetches_priors_from_orthanc(create_node, orthanc, protocol, expected_text):
    address = orthanc.web_toml if protocol == "web" else f'{orthanc.dimse_toml}retrieve = "{protocol}"'
    node = create_node(f"[archive]\npause_seconds = 0\n{address}")
    patient, spine = {"PatientID": "P/1"}, {"StudyDescription": "MRI", "BodyPartExamined": "LSPINE"}
    upload_images(orthanc, node.scan_visit("2024-06-10", (4, 2, 2), **patient))
    upload_images(orthanc, node.scan_visit("2024-10-01", **patient, **spine)[:1])
    upload_images(orthanc, node.scan_visit("2024-10-03", PatientID="P/10")[:1])
    assert expected_text in retrieval.probe_archive(node.site)
    retrieval.request_prior_search(node.site, "P/1", None)
    with node.start_listener():
        assert len(node.run_until_idle()) == 1
    assert node.get_volume_fields("date", "ce_ml", patient="P/1") == [("2024-06-10", pytest.approx(4**3 * 0.027))]


def test_commitment_scp_commits_only_to_stored_instances(create_node, orthanc, certificates):
    node = create_node(f"[archive]\nautomatic = false\n{orthanc.dimse_toml}")
    sent, misnamed, unsent = create_series()[:3]
    references = [[image.SOPClassUID, image.SOPInstanceUID] for image in (sent, misnamed, unsent)]
    references[1][0] = "1.2.840.10008.5.1.4.1.1.2"
    with node.start_listener():
        orthanc.rest.post("/modalities/node/store", json=upload_images(orthanc, [sent, misnamed]))
        response = orthanc.rest.post("/modalities/node/storage-commitment", json={"DicomInstances": references})
        path = response.json()["Path"]
    index_received_instances(node.site)
    assert node.send_commitment_reports() == 0
    report = wait_until(lambda: (body := orthanc.rest.get(path).json())["Status"] != "Pending" and body, 10)
    assert [item["SOPInstanceUID"] for item in report["Success"]] == [sent.SOPInstanceUID]
    assert [item["FailureReason"] for item in report["Failures"]] == [0x0119, 0x0112]
    with node.site.database.begin_read() as session:
        committed = session.scalars(select(Instance.sop_instance_uid).where(Instance.is_committed)).all()
    assert committed == [sent.SOPInstanceUID]


def test_stow_rs_and_c_store_write_identical_files(create_node, orthanc):
    node = create_node("")
    users.add_user(node.site, "orthanc", UserRole.SENDER, users.generate_password())
    token = users.issue_token(node.site, "orthanc", timedelta(1), is_session=False)
    url, instances = f"{get_base_url(node.site.settings.web)}/dicom-web/", upload_images(orthanc, create_series())
    orthanc.rest.put("/dicom-web/servers/node", json={"Url": url, "HttpHeaders": {"Authorization": f"Bearer {token}"}})
    with run_web_server(node.site), node.start_listener():
        orthanc.rest.post("/dicom-web/servers/node/stow", json={"Resources": instances})
        stow_files = set(node.site.storage.list_inbox_files())
        orthanc.rest.post("/modalities/node/store", json=instances)
    assert (len(stow_files), set(node.site.storage.list_inbox_files())) == (7, stow_files)


@pytest.mark.slow
def test_probe_reports_wrong_password_or_url(orthanc):
    for url, password, cause in [
        (orthanc.url, "wrong", "HTTP 401 Unauthorized. Check token, or user and password"),
        (f"{orthanc.url}/elsewhere", PASSWORD, "HTTP 404 Not Found. Check url"),
    ]:
        with pytest.raises(TryAgainError, match=cause):
            probe_destination(Destination(name="pacs", url=url, user=USER, password=password), "")
