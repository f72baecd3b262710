"""The DICOMweb clients against faulty services. test_orthanc.py covers a conforming one."""

import json
import logging
import time
from urllib.parse import parse_qs, urlsplit

import pytest
from pydicom import Dataset

from node.dicom.archive import StudyRetrievalError
from node.dicom.sender import send_instances
from node.dicom.tls import create_server_context
from node.dicom.web_archive import WebArchive
from node.settings.dicom import ArchiveSettings, Peer, TlsSettings
from pipelines.dicom.datasets import create_dataset
from pipelines.errors import TryAgainError
from tests.support.images import create_series
from tests.support.web_peers import CLOSING_BOUNDARY, MULTIPART_CONTENT_TYPE, build_multipart_body, run_mock_service

INSTANCE_UID = "1.2.3.4"


def build_stow_response(sequence, **reasons):
    item = {"00081155": {"vr": "UI", "Value": [INSTANCE_UID]}}
    tags = {"failure": "00081197", "warning": "00081196"}
    item |= {tags[key]: {"vr": "US", "Value": [reason]} for key, reason in reasons.items()}
    return json.dumps({sequence: {"vr": "SQ", "Value": [item]}}).encode()


def store_image(url, **settings):
    (outcome,) = send_instances(create_series(SOPInstanceUID=INSTANCE_UID)[:1], Peer(url=url, **settings), "")
    return outcome


@pytest.mark.parametrize(
    ("status", "body", "is_stored", "detail"),
    [
        (200, b"", True, "Success"),
        (202, build_stow_response("00081199", warning=0xB000), True, "Warning 0xB000"),
        (409, build_stow_response("00081198", failure=0xA700), False, "0xA700 Refused: Out of Resources"),
        (200, build_stow_response("00081198", failure=0x0122), False, "0x0122"),
        (202, b"", False, "not as STOW-RS does"),
        (200, b"<html>Log in</html>", False, "not as STOW-RS does"),
        (503, b"secret", False, "HTTP 503 Service Unavailable"),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_stow_counts_only_explicit_success_as_stored(status, body, is_stored, detail):
    with run_mock_service(lambda _: (status, {}, body)) as (url, _):
        outcome = store_image(url)
    assert (outcome.is_stored, detail in outcome.detail, "secret" in outcome.detail) == (is_stored, True, False)


@pytest.mark.parametrize(
    ("status", "failures", "expected"),
    [
        (409, [(INSTANCE_UID, 0x0111)], (True, "Already stored (0x0111)")),
        (202, [(INSTANCE_UID, 0x0111)], (True, "Already stored (0x0111)")),
        (409, [(INSTANCE_UID, 45070)], (True, "Already stored (0xB00E)")),
        (409, [(None, 45070)], (True, "Already stored (0xB00E)")),
        (409, [(INSTANCE_UID, 45071)], (False, "Failure 0xB00F (45071), HTTP 409")),
        (409, [("1.9", 0x0111)], (False, "Failure 0x0111 (273), HTTP 409")),
        (500, [(INSTANCE_UID, 0x0111)], (False, "Failure 0x0111 (273), HTTP 500")),
        (409, [(INSTANCE_UID, 0x0111), (None, 0xA700)], (False, "Failure 0xA700 Refused: Out of Resources")),
    ],
)
def test_duplicate_instance_counts_as_stored_unless_another_failure_is_listed(status, failures, expected):
    body = Dataset()
    body.FailedSOPSequence = [
        create_dataset({"ReferencedSOPInstanceUID": instance_uid, "FailureReason": reason})
        for instance_uid, reason in failures
    ]
    with run_mock_service(lambda _: (status, {}, body.to_json().encode())) as (url, _):
        outcome = store_image(url)
    assert (outcome.is_stored, outcome.detail) == expected


def test_client_ignores_redirects_and_environment_proxy(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "token").write_text("secret\n")
    with (
        run_mock_service(lambda _: (200, {}, b"")) as (other_url, other_requests),
        run_mock_service(lambda _: (307, {"Location": f"{other_url}/studies"}, b"")) as (url, requests),
    ):
        proxy = other_url.removesuffix("/dicom-web")
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        outcome = store_image(url, token_file=tmp_path / "token")
        assert (outcome.is_stored, other_requests) == (False, [])
        assert "Redirects are not followed" in outcome.detail
        assert [request.headers["Authorization"] for request in requests] == ["Bearer secret"]
        assert (store_image(url, proxy=proxy).is_stored, other_requests[0].path) == (True, f"{url}/studies")
        assert "holds spaces" in (token_error := store_image(url, token="sec\nret secret").detail)
    assert "secret" not in caplog.text + outcome.detail + token_error + repr(Peer(url=url, token="secret"))


@pytest.mark.slow
def test_https_verifies_both_sides(certificates):
    node_tls = certificates.get_tls_table("node")
    server_context = create_server_context(TlsSettings(**certificates.get_tls_table("pacs")))
    with run_mock_service(lambda _: (200, {}, b""), server_context) as (url, requests):
        for tls, cause in [
            (None, "its certificate is not trusted"),
            (node_tls | {"server_name": "other.test"}, "set server_name"),
            (certificates.get_tls_table(""), "our certificate"),
        ]:
            assert cause in store_image(url, tls=tls, token="secret").detail
        assert requests == []
        for tls in (node_tls, node_tls | {"server_name": "pacs.test"}):
            assert store_image(url, tls=tls).is_stored


def test_stow_times_out_once_and_reports_unreachable_service():
    with run_mock_service(lambda _: time.sleep(0.4) or (200, {}, b"")) as (url, requests):
        outcomes = list(send_instances(create_series(), Peer(url=url, timeout_seconds=0.2), ""))
    assert (["raise timeout_seconds" in outcome.detail for outcome in outcomes], len(requests)) == ([True] * 7, 1)
    assert "Check its address, and that it is running" in store_image(url).detail


@pytest.mark.parametrize("supports_offset", [True, False])
def test_qido_reads_all_pages(storage, caplog, supports_offset):
    studies = [{"0020000D": {"vr": "UI", "Value": [f"1.{index}"]}} for index in range(5)]

    def get_page(request):
        offset = int(parse_qs(urlsplit(request.path).query).get("offset", [0])[0])
        return 200, {}, json.dumps(studies[offset : offset + 2] if supports_offset else studies).encode()

    caplog.set_level(logging.DEBUG)
    with run_mock_service(get_page) as (url, requests):
        matches = WebArchive(ArchiveSettings(url=url), storage).find_matches("STUDY", {"PatientID": "ID-7731 a&b+"})
    assert [match.StudyInstanceUID for match in matches] == [f"1.{index}" for index in range(5)]
    assert ("?PatientID=ID-7731%20a%26b%2B&" in requests[0].path, "ID-7731" in caplog.text) == (True, False)


def test_wado_rejects_incomplete_study(storage):
    images, headers, responses = create_series(), {"Content-Type": MULTIPART_CONTENT_TYPE}, []
    body, study_uid = build_multipart_body(*images), images[0].StudyInstanceUID
    with run_mock_service(lambda _: responses.pop()) as (url, _):
        archive = WebArchive(ArchiveSettings(url=url), storage)
        for response, error_type, cause in [
            ((200, headers, body[: -len(CLOSING_BOUNDARY) - 100]), StudyRetrievalError, "incomplete study"),
            ((200, headers | {"Content-Length": len(body)}, body[:-100]), TryAgainError, "hung up"),
            ((200, {"Content-Type": "text/html"}, b"Log in"), StudyRetrievalError, "is not a study"),
            ((404, {}, b""), StudyRetrievalError, "HTTP 404"),
            ((206, headers, build_multipart_body(images[0])), StudyRetrievalError, "incomplete study"),
        ]:
            responses.append(response)
            with pytest.raises(error_type, match=cause):
                archive.retrieve_study(study_uid)
        assert len(storage.list_inbox_files()) == 6
        responses.append((200, headers, build_multipart_body(*images, create_series(StudyInstanceUID="1.2")[0])))
        assert (archive.retrieve_study(study_uid), len(storage.list_inbox_files())) == (1, 7)
