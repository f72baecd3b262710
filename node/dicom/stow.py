"""STOW-RS client."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from uuid import uuid4

import httpx
from pydicom import Dataset

from node.dicom import status
from node.dicom.http import format_http_error, open_http_client
from node.dicom.multipart import MULTIPART_DICOM
from node.dicom.status import StoreOutcome
from node.settings.dicom import Destination, Peer
from pipelines.errors import TryAgainError

_NOT_STOW = "It answers, but not as STOW-RS does. Check url, which is what comes before /studies."
_PROCESSING_FAILURE = 0x0110
# Azure's 45070 means that the instance is stored. Its 45071 means that it is being created, which may yet fail.
_DUPLICATE_REASONS = (status.DUPLICATE_SOP_INSTANCE, 45070)


def post_instances(datasets: Sequence[Dataset], destination: Peer) -> Iterator[StoreOutcome]:
    """Post `datasets` to `destination`, and yield an outcome for each.

    Each object has its own request, so that a response without a body is unambiguous.
    """
    with open_http_client(destination) as client:
        for dataset in datasets:
            dataset.save_as(file := BytesIO(), enforce_file_format=True)
            yield _parse_outcome(_post_files(client, [file.getvalue()]), dataset.SOPInstanceUID)


def probe_service(destination: Destination) -> str:
    """Check the URL, TLS and credentials of `destination` with an empty request, which may be answered with 4xx."""
    with open_http_client(destination) as client:
        response = _post_files(client, [])
    if response.status_code not in (200, 202, 204, 400, 409, 415):
        raise TryAgainError(format_http_error(response))
    if response.is_success and "html" in response.headers.get("content-type", ""):
        raise TryAgainError(_NOT_STOW)
    return (
        f"It answers STOW-RS (HTTP {response.status_code} to an empty request). STOW-RS negotiates no object types, "
        f"so only the first delivery shows whether it accepts {', '.join(destination.objects)}."
    )


def _post_files(client: httpx.Client, files: list[bytes]) -> httpx.Response:
    boundary = uuid4().hex
    part_header = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
    body = b"".join(part_header + file + b"\r\n" for file in files) + f"--{boundary}--\r\n".encode()
    return client.post("studies", content=body, headers={"Content-Type": f"{MULTIPART_DICOM}; boundary={boundary}"})


def _parse_outcome(response: httpx.Response, sop_instance_uid: str) -> StoreOutcome:
    """Return the outcome in `response`. An empty 200 means stored, but an unrelated page, such as a login, does not."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        body = Dataset.from_json(dict(response.json()))
        if failures := [*(body.get("FailedSOPSequence") or ()), *(body.get("OtherFailuresSequence") or ())]:
            outcomes = (_get_failure_outcome(item, response, sop_instance_uid) for item in failures)
            return min(outcomes, key=lambda outcome: outcome.is_stored)
        for item in body.get("ReferencedSOPSequence") or ():
            if response.is_success and item.ReferencedSOPInstanceUID == sop_instance_uid:
                return replace(status.create_outcome(item.get("WarningReason") or 0), is_stored=True)
    if response.status_code == 200 and (not response.content or sop_instance_uid in response.text):
        return status.create_outcome(0)
    return StoreOutcome(False, _NOT_STOW if response.is_success else format_http_error(response))


def _get_failure_outcome(item: Dataset, response: httpx.Response, sop_instance_uid: str) -> StoreOutcome:
    """Return the outcome for `item`. Without ReferencedSOPInstanceUID it refers to the request's only instance."""
    reason = item.get("FailureReason") or _PROCESSING_FAILURE
    is_same_instance = (item.get("ReferencedSOPInstanceUID") or sop_instance_uid) == sop_instance_uid
    if reason in _DUPLICATE_REASONS and is_same_instance and response.status_code in (200, 202, 409):
        return status.create_duplicate_outcome(reason)
    if reason in _DUPLICATE_REASONS or status.is_accepted(reason):  # C-STORE's meaning of this code does not apply
        return StoreOutcome(False, f"Failure 0x{reason:04X} ({reason}), HTTP {response.status_code}", reason)
    return status.create_outcome(reason)
