"""Messages of the Storage Commitment Push Model, for the SCU and SCP roles."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from io import BytesIO

from pydicom import Dataset, uid
from pynetdicom import build_role, evt
from pynetdicom.association import Association
from pynetdicom.dimse_primitives import N_EVENT_REPORT
from pynetdicom.dsutils import encode
from pynetdicom.presentation import PresentationContextTuple

from node.dicom.network import build_uncompressed_context, format_no_response, is_class_rejected, open_association
from node.dicom.status import is_accepted
from node.settings.dicom import Peer
from pipelines.errors import TryAgainError

STORAGE_COMMITMENT, _INSTANCE_UID = uid.UID("1.2.840.10008.1.20.1"), uid.UID("1.2.840.10008.1.20.1.1")
COMMITMENT_NOT_OFFERED = (
    "It does not offer storage commitment. Have its administrator allow that, or set commitment = false."
)
REQUEST_ACTION = 1
REPORT_WAIT_S = 5.0
"""The time for which the requesting association stays open for a report."""
_POLL_INTERVAL_S = 0.05

type SopReference = tuple[str, str]
"""A SOP class UID and a SOP instance UID."""


class CommitmentStatus(IntEnum):
    """The DIMSE status of the response to a commitment request or report."""

    SUCCESS = 0x0000
    PROCESSING_FAILURE = 0x0110
    INVALID_ARGUMENT = 0x0115
    NO_SUCH_ACTION = 0x0123


class FailureReason(IntEnum):
    """The reason why the node does not commit to an instance."""

    NO_SUCH_INSTANCE = 0x0112
    CLASS_CONFLICT = 0x0119


@dataclass(frozen=True)
class CommitmentReport:
    """The content of an N-EVENT-REPORT. `failed` maps each failed reference to its failure reason."""

    transaction_uid: str
    committed: list[SopReference]
    failed: dict[SopReference, int]

    @property
    def event_type(self) -> int:
        return 2 if self.failed else 1

    def to_dataset(self) -> Dataset:
        """Return the report as event information."""
        dataset = Dataset()
        dataset.TransactionUID = self.transaction_uid
        if self.committed:
            dataset.ReferencedSOPSequence = [create_reference_item(reference) for reference in self.committed]
        if self.failed:
            dataset.FailedSOPSequence = [create_reference_item(*failure) for failure in self.failed.items()]
        return dataset


def create_reference_item(reference: SopReference, failure_reason: int = 0) -> Dataset:
    """Return a sequence item for `reference`, with `failure_reason` unless that is 0."""
    item = Dataset()
    item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = reference
    if failure_reason:
        item.FailureReason = int(failure_reason)
    return item


def parse_references(items: Iterable[Dataset] | None) -> list[SopReference]:
    """Return the references in the sequence `items`. A missing UID becomes an empty string."""
    return [
        (str(item.get("ReferencedSOPClassUID") or ""), str(item.get("ReferencedSOPInstanceUID") or ""))
        for item in items or ()
    ]


def handle_commitment_report(event: evt.Event, record_report: Callable[[CommitmentReport], None]) -> tuple[int, None]:
    """Pass the report in the N-EVENT-REPORT `event` to `record_report`, and return the response status."""
    dataset = event.event_information
    if not dataset.get("TransactionUID"):
        return CommitmentStatus.INVALID_ARGUMENT, None
    failures = dataset.get("FailedSOPSequence") or []
    failed = dict(zip(parse_references(failures), (item.get("FailureReason") or 0 for item in failures), strict=True))
    committed = [ref for ref in parse_references(dataset.get("ReferencedSOPSequence")) if ref not in failed]
    record_report(CommitmentReport(str(dataset.TransactionUID), committed, failed))
    return CommitmentStatus.SUCCESS, None


def send_commitment_request(
    peer: Peer,
    calling_ae_title: str,
    transaction_uid: str,
    references: list[SopReference],
    record_report: Callable[[CommitmentReport], None],
    has_report: Callable[[], bool],
) -> None:
    """Ask `peer` to commit to `references` under `transaction_uid`.

    The association stays open until `has_report` returns true, for at most REPORT_WAIT_S. A report on it is passed to
    `record_report`. A report on a new association goes to the listener.
    """
    handler_threads: list[threading.Thread] = []

    def handle_report(event: evt.Event) -> tuple[int, None]:
        handler_threads.append(threading.current_thread())
        return handle_commitment_report(event, record_report)

    dataset = CommitmentReport(transaction_uid, references, {}).to_dataset()  # a request has the same attributes
    handlers: list[evt.EventHandlerType] = [(evt.EVT_N_EVENT_REPORT, handle_report)]
    contexts = [build_uncompressed_context(STORAGE_COMMITMENT)]
    with open_association(peer, calling_ae_title, contexts, handlers=handlers) as association:
        if is_class_rejected(association, STORAGE_COMMITMENT):
            raise TryAgainError(COMMITMENT_NOT_OFFERED)
        try:
            _send_checked(peer, "request", association.send_n_action, dataset, REQUEST_ACTION)
            deadline = time.monotonic() + REPORT_WAIT_S
            while association.is_established and time.monotonic() < deadline and not has_report():
                time.sleep(_POLL_INTERVAL_S)
        finally:
            for thread in handler_threads:  # the response to the report must be sent before the release
                thread.join()


def send_report_to_peer(peer: Peer, calling_ae_title: str, report: CommitmentReport) -> None:
    """Send `report` to `peer` on a new association, on which the requestor proposes the SCP role."""
    role = build_role(STORAGE_COMMITMENT, scp_role=True)
    contexts = [build_uncompressed_context(STORAGE_COMMITMENT)]
    with open_association(peer, calling_ae_title, contexts, [role]) as association:
        if is_class_rejected(association, STORAGE_COMMITMENT):
            raise TryAgainError("It does not accept commitment reports. Have its administrator allow that.")
        _send_checked(peer, "report", association.send_n_event_report, report.to_dataset(), report.event_type)


def send_report_on_association(
    association: Association, context: PresentationContextTuple, message_id: int, report: CommitmentReport
) -> bool:
    """Send `report` with `message_id` in `context` of the caller's `association`. Return whether it was accepted.

    pynetdicom's `send_n_event_report` would mistake the caller's next request for the response.
    """
    statuses: list[int] = []

    def record_status(event: evt.Event) -> None:
        if event.message.command_set.get("MessageIDBeingRespondedTo") == message_id:
            statuses.append(event.message.command_set.Status)

    message = N_EVENT_REPORT()
    message.MessageID, message.EventTypeID = message_id, report.event_type
    message.AffectedSOPClassUID, message.AffectedSOPInstanceUID = STORAGE_COMMITMENT, _INSTANCE_UID
    message.EventInformation = BytesIO(encode(report.to_dataset(), context.transfer_syntax.is_implicit_VR, True) or b"")
    association.bind(evt.EVT_DIMSE_RECV, record_status)
    if association.is_established:
        association.dimse.send_msg(message, context.context_id)
    while association.is_established and not statuses:  # bounded by the association's idle timeout
        time.sleep(_POLL_INTERVAL_S)
    association.unbind(evt.EVT_DIMSE_RECV, record_status)
    return any(map(is_accepted, statuses))


def _send_checked(peer: Peer, name: str, send: Callable[..., tuple[Dataset, Dataset | None]], *args: object) -> None:
    try:
        status = send(*args, STORAGE_COMMITMENT, _INSTANCE_UID)[0].get("Status")
    except RuntimeError:  # the association has ended
        status = None
    if status is None:
        raise TryAgainError(format_no_response(peer))
    if not is_accepted(status):
        raise TryAgainError(f"It refuses the commitment {name} with status 0x{status:04X}.")
