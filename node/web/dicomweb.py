"""The STOW-RS endpoint, which receives images on the web port."""

import asyncio
from xml.etree.ElementTree import Element, SubElement, tostring

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydicom import Dataset
from starlette.requests import ClientDisconnect

from node.dicom.commitment import create_reference_item
from node.dicom.inbox import StoreStatus
from node.dicom.multipart import DICOM_JSON, MultipartReceiver, PartResult
from node.web.guard import DICOMWEB_PREFIX, Sender
from pipelines.errors import UnusableInputError

router = APIRouter(prefix=DICOMWEB_PREFIX.rstrip("/"), include_in_schema=False)

_DICOM_XML = "application/dicom+xml"


@router.post("/studies")
@router.post("/studies/{study}")
async def store_instances(request: Request, site: Sender) -> Response:
    """Store the objects in the multipart body of `request`, and respond with the status of each."""
    sender = site.actor.encode("ascii", "replace").decode()[:16]  # used in place of a calling AE title
    try:
        content_type = request.headers.get("content-type", "")
        receiver = MultipartReceiver(content_type, site.storage, sender, request.path_params.get("study"))
    except UnusableInputError as error:
        raise HTTPException(415, str(error)) from error
    with receiver:
        body_error = await _read_body(request, receiver, site.settings.listener.idle_seconds)
    if not receiver.results:
        raise HTTPException(400, body_error or "The body holds no object.")
    results = [*receiver.results, *([PartResult(StoreStatus.UNREADABLE)] if body_error else [])]
    response, status, accept = _build_response(results), _get_http_status(results), request.headers.get("accept", "")
    if "xml" in accept and "json" not in accept:
        root = Element("NativeDicomModel", xmlns="http://dicom.nema.org/PS3.19/models/NativeDICOM")
        content = tostring(_append_xml(response, root), "utf-8", xml_declaration=True)
        return Response(content, status, media_type=_DICOM_XML)
    return Response(response.to_json(), status, media_type=DICOM_JSON)


async def _read_body(request: Request, receiver: MultipartReceiver, idle_timeout_s: float) -> str:
    """Stream the body into `receiver`, and return an error message or "". Objects before an error are kept."""
    chunks = request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks, b""), idle_timeout_s):
            await run_in_threadpool(receiver.write, chunk)
    except TimeoutError, ClientDisconnect:
        raise HTTPException(408, f"The body stalled for {idle_timeout_s:g} s.", {"Connection": "close"}) from None
    except UnusableInputError as error:
        return str(error)
    return "" if receiver.is_complete else "The body ends before its closing boundary."


def _get_http_status(results: list[PartResult]) -> int:
    statuses = {result.status for result in results}
    if StoreStatus.SUCCESS in statuses:
        return 200 if len(statuses) == 1 else 202
    return 503 if StoreStatus.OUT_OF_RESOURCES in statuses else 409  # senders retry after 503, but not after 409


def _build_response(results: list[PartResult]) -> Dataset:
    response = Dataset()
    response.RetrieveURL = ""  # required, although the node offers no retrieval
    for result in results:
        if result.reference is None:
            keyword, item = "OtherFailuresSequence", Dataset()
            item.FailureReason = int(result.status)
        elif result.status is StoreStatus.SUCCESS:
            keyword, item = "ReferencedSOPSequence", create_reference_item(result.reference)
            item.RetrieveURL = ""
        else:
            keyword, item = "FailedSOPSequence", create_reference_item(result.reference, result.status)
        response.setdefault(keyword, []).value.append(item)
    return response


def _append_xml(dataset: Dataset, parent: Element) -> Element:
    for element in dataset:
        attribute = SubElement(
            parent, "DicomAttribute", {"tag": f"{element.tag:08X}"}, vr=element.VR, keyword=element.keyword
        )
        if element.VR == "SQ":
            for number, item in enumerate(element.value, 1):
                _append_xml(item, SubElement(attribute, "Item", number=str(number)))
        elif not element.is_empty:
            SubElement(attribute, "Value", number="1").text = str(element.value)
    return parent
