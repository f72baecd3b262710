"""Streams a multipart/related body of DICOM files into the inbox, for STOW-RS and WADO-RS."""

from dataclasses import dataclass
from email.message import Message
from io import BytesIO
from typing import Self

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError

from node.dicom.commitment import SopReference
from node.dicom.encoding import encode_file_meta
from node.dicom.file_head import HEAD_BYTES, read_file_head
from node.dicom.inbox import ObjectWriter, StoreStatus, log_refusal
from node.storage import Storage
from pipelines.errors import UnusableInputError
from pipelines.limits import MAX_FILES

MULTIPART_DICOM = 'multipart/related; type="application/dicom"'
DICOM_JSON = "application/dicom+json"


@dataclass(frozen=True)
class PartResult:
    """The status of one part. `reference` is None if the part is unreadable."""

    status: StoreStatus
    reference: SopReference | None = None


class MultipartReceiver:
    """An incremental parser that writes each part to the inbox of `storage`.

    A part is durable before it appears in `results`. If `study_uid` is given, objects of other studies are refused.
    """

    def __init__(self, content_type: str, storage: Storage, sender: str, study_uid: str | None) -> None:
        header = Message()
        header["Content-Type"] = content_type
        part_type, boundary = str(header.get_param("type", "application/dicom")).lower(), header.get_boundary()
        invalid_type = UnusableInputError(f"The body must be {MULTIPART_DICOM}, with a boundary.")
        if header.get_content_type() != "multipart/related" or part_type != "application/dicom" or not boundary:
            raise invalid_type
        try:
            self._parser = MultipartParser(
                boundary, {"on_part_data": self._write_part, "on_part_end": self._finish_part, "on_end": self._end_body}
            )
        except FormParserError as error:
            raise invalid_type from error
        self.results: list[PartResult] = []
        self.is_complete = False
        self._storage, self._sender, self._study_uid = storage, sender, study_uid
        self._begin_part()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._discard_part()

    def write(self, chunk: bytes) -> None:
        """Parse the next `chunk` of the body. Raises UnusableInputError if it is malformed or has too many parts."""
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise UnusableInputError("The body is not valid multipart.") from error

    def _begin_part(self) -> None:
        self._head = bytearray()
        self._reference: SopReference | None = None
        self._destination: ObjectWriter | StoreStatus | None = None
        """None while `_head` is being buffered, then the part's writer or the status that refuses it."""

    def _discard_part(self) -> None:
        if isinstance(self._destination, ObjectWriter):
            self._destination.discard()

    def _write_part(self, data: bytes, start: int, end: int) -> None:
        if isinstance(self._destination, ObjectWriter):
            self._destination.write(data[start:end])
        elif self._destination is None:
            self._head += data[start:end]
            if len(self._head) >= HEAD_BYTES:
                self._destination = self._open_destination()

    def _finish_part(self) -> None:
        if len(self.results) >= MAX_FILES:
            raise UnusableInputError(f"The body has more parts than the limit of {MAX_FILES:,}.")
        destination = self._open_destination() if self._destination is None else self._destination
        status = destination.commit() if isinstance(destination, ObjectWriter) else destination
        self.results.append(PartResult(status, self._reference))
        self._begin_part()

    def _open_destination(self) -> ObjectWriter | StoreStatus:
        head, self._head = bytes(self._head), bytearray()
        try:
            self._reference, syntax, study_uid, data_set_offset = _parse_head(head)
        except Exception:  # noqa: BLE001 - pydicom raises many exception types for damaged input
            log_refusal(self._sender, StoreStatus.UNREADABLE, "it is not DICOM, or lacks a SOP class or instance UID")
            return StoreStatus.UNREADABLE
        if self._study_uid not in (None, study_uid):
            log_refusal(self._sender, StoreStatus.STUDY_MISMATCH, "its StudyInstanceUID differs from the URL's")
            return StoreStatus.STUDY_MISMATCH
        writer = ObjectWriter(self._storage, encode_file_meta(*self._reference, syntax, self._sender), self._sender)
        writer.write(head[data_set_offset:])
        return writer

    def _end_body(self) -> None:
        self.is_complete = True


def _parse_head(content: bytes) -> tuple[SopReference, str, str, int]:
    """Return the SOP reference, transfer syntax, study UID and data set offset of the file head `content`."""
    head = read_file_head(BytesIO(content))
    header, syntax = head.dataset, head.file_meta.TransferSyntaxUID
    if not (header.SOPClassUID and header.SOPInstanceUID and syntax):
        raise ValueError("SOPClassUID, SOPInstanceUID or TransferSyntaxUID is empty.")
    reference = str(header.SOPClassUID), str(header.SOPInstanceUID)
    return reference, str(syntax), str(header.get("StudyInstanceUID") or ""), head.data_set_offset
