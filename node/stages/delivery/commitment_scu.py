"""Storage commitment as SCU: requests commitment from a destination, and records its report."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session

from db.states import DeliveryState
from db.tables import Delivery, utc_now
from node.dicom import commitment
from node.dicom.status import StoreOutcome
from node.outputs.uids import generate_uid
from node.records.deliveries import read_output
from node.settings.dicom import Destination
from node.site import Site
from node.stages.delivery.outcomes import is_retry_period_over, propagate_delivery_change, record_delivery_outcome
from pipelines.errors import GlionodeError

_REPORT_TIMEOUT_DETAIL = (
    "Stored, but no commitment report came in time. Check that it knows this node's address and is in "
    "allowed_callers, or raise commitment_seconds."
)


@dataclass(frozen=True)
class CommitmentRequest:
    """The Transaction UID of a storage commitment request, and the deadline for its report."""

    transaction_uid: str
    deadline: datetime


def create_commitment_request(deliveries: list[Delivery], destination: Destination) -> CommitmentRequest:
    """Return a new request to `destination` for the commitment of `deliveries`.

    Its UID shares a root with that of any unanswered request for them, so that a late report is still accepted.
    """
    root = next((_get_uid_root(row.transaction_uid) for row in deliveries if row.transaction_uid), f"{generate_uid()}.")
    deadline = utc_now() + timedelta(seconds=destination.commitment_seconds)
    return CommitmentRequest(f"{root}{secrets.randbelow(10**12)}", deadline)


def request_commitment(site: Site, destination: Destination, transaction_uid: str) -> None:
    """Ask `destination` to commit the deliveries that have `transaction_uid`.

    The caller must have stored the UID on the deliveries, because another process can receive the report immediately.
    """

    def is_answered() -> bool:
        with site.database.begin_read() as session:
            return not _get_uncommitted(session, transaction_uid)

    try:
        with site.database.begin_read() as session:
            deliveries = _get_uncommitted(session, transaction_uid)
            references = [reference for delivery in deliveries for reference in _read_references(site, delivery)]
        if references:
            caller, on_report = site.settings.listener.ae_title, partial(record_commitment_report, site)
            commitment.send_commitment_request(destination, caller, transaction_uid, references, on_report, is_answered)
    except GlionodeError as error:
        with site.database.begin_write() as session:
            now = utc_now()
            for delivery in _get_uncommitted(session, transaction_uid):
                record_delivery_outcome(site, delivery, now, StoreOutcome(False, f"Stored, but not committed. {error}"))


def record_commitment_report(site: Site, report: commitment.CommitmentReport) -> None:
    """Mark each delivery whose instances `report` all commits as delivered, and retry the others that it covers."""
    with site.database.begin_write() as session:
        now, root = utc_now(), _get_uid_root(report.transaction_uid)
        uncommitted = session.scalars(select(Delivery).where(Delivery.transaction_uid > "")).all()
        for delivery in (row for row in uncommitted if _get_uid_root(row.transaction_uid or "") == root):
            references = _read_references(site, delivery)
            if references and set(references) <= set(report.committed):
                record_delivery_outcome(site, delivery, now, StoreOutcome(True, "Stored and committed"))
            elif delivery.transaction_uid == report.transaction_uid:
                reason = next((f"reason 0x{report.failed[ref]:04X}" for ref in references if ref in report.failed), "")
                detail = f"Stored, but it does not commit to keeping it ({reason or 'left out of its report'})."
                record_delivery_outcome(site, delivery, now, StoreOutcome(False, detail))


def record_commitment_timeouts(site: Site, deliveries: list[Delivery]) -> list[Delivery]:
    """Record a timeout on those of `deliveries` that await a commitment report, and return those still pending.

    A delivery that fails permanently keeps its Transaction UID, so that a late report is still accepted.
    """
    for delivery in deliveries:
        if delivery.transaction_uid and delivery.first_attempt_at:
            delivery.detail = _REPORT_TIMEOUT_DETAIL
            if is_retry_period_over(delivery, utc_now(), site.settings.delivery):
                delivery.state = DeliveryState.FAILED
            propagate_delivery_change(site, delivery, _REPORT_TIMEOUT_DETAIL, logging.WARNING)
    return [delivery for delivery in deliveries if delivery.state is DeliveryState.PENDING]


def _get_uid_root(transaction_uid: str) -> str:
    return f"{transaction_uid.rpartition('.')[0]}."


def _get_uncommitted(session: Session, transaction_uid: str) -> Sequence[Delivery]:
    return session.scalars(select(Delivery).where(Delivery.transaction_uid == transaction_uid)).all()


def _read_references(site: Site, delivery: Delivery) -> list[commitment.SopReference]:
    headers = read_output(site, delivery.output, headers_only=True)
    return [(str(header.SOPClassUID), str(header.SOPInstanceUID)) for header in headers]
