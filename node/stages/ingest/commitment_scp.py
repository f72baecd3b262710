"""Storage commitment as SCP: stores the requests of callers, and sends the reports."""

import logging
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from pydicom.errors import InvalidDicomError
from pydicom.filereader import read_file_meta_info
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContextTuple
from sqlalchemy import delete, select, update

from db import queries
from db.tables import Commitment, Instance, utc_now
from node.dicom import commitment
from node.dicom.commitment import CommitmentReport, CommitmentStatus, FailureReason, SopReference
from node.logs import log_failure
from node.settings.dicom import Peer
from node.site import Site
from pipelines.errors import GlionodeError
from pipelines.limits import MAX_FILES

logger = logging.getLogger(__name__)

_INBOX_POLL_INTERVAL_S = 0.5
_SAME_ASSOCIATION_TIMEOUT_S = 60
_NO_ADDRESS_REASON = "Its association has ended, and its address is unknown. Add it to report_to under [listener]."


def send_commitment_report(site: Site, commitment_id: int) -> None:
    """Make one attempt to send the report for request `commitment_id` on a new association. A failure is retried."""
    with site.database.begin_read() as session:
        if (row := session.get(Commitment, commitment_id)) is None:
            return
    if (peer := _find_peer(site, row.caller)) is None:
        record_commitment_failure(site, commitment_id, _NO_ADDRESS_REASON)
    elif (report := _commit_instances(site, row)) is None:
        with site.database.begin_write() as session:
            due_at = utc_now() + timedelta(seconds=_INBOX_POLL_INTERVAL_S)
            session.execute(update(Commitment).where(Commitment.id == commitment_id).values(due_at=due_at))
    else:
        try:
            commitment.send_report_to_peer(peer, site.settings.listener.ae_title, report)
        except GlionodeError as error:
            record_commitment_failure(site, commitment_id, str(error))
        else:
            _complete_request(site, row, report)


def record_commitment_failure(site: Site, commitment_id: int, reason: str) -> None:
    """Log `reason` and schedule a retry of request `commitment_id`, or delete the request after `give_up_days`."""
    settings = site.settings.delivery
    with site.database.begin_write() as session:
        if (row := session.get(Commitment, commitment_id)) is None:
            return
        row.attempt_count += 1
        row.due_at = utc_now() + timedelta(seconds=settings.get_retry_delay_s(row.attempt_count))
        if is_expired := utc_now() - row.created_at >= timedelta(days=settings.give_up_days):
            session.delete(row)
    logger.warning("Commitment report to %r is %s. %s", row.caller, "given up" if is_expired else "deferred", reason)


def _find_peer(site: Site, ae_title: str) -> Peer | None:
    settings = site.settings
    peers = (*settings.listener.report_to, *settings.destinations, settings.archive)
    return next((peer for peer in peers if peer and not peer.url and peer.ae_title == ae_title), None)


def handle_commitment_request(event: evt.Event, site: Site) -> tuple[int, None]:
    """Store the storage commitment request in the N-ACTION `event`, and return the response status.

    If `site` has no address for the caller, a thread sends the report on the same association.
    """
    if event.action_type != commitment.REQUEST_ACTION:
        return CommitmentStatus.NO_SUCH_ACTION, None
    request, caller = event.action_information, event.assoc.remote["ae_title"]
    references = commitment.parse_references(request.get("ReferencedSOPSequence"))
    if not (request.get("TransactionUID") and 0 < len(references) <= MAX_FILES and all(map(all, references))):
        return CommitmentStatus.INVALID_ARGUMENT, None
    has_address = _find_peer(site, caller) is not None
    row = Commitment(caller=caller, transaction_uid=str(request.TransactionUID), instances=references)
    row.due_at = utc_now() + timedelta(seconds=0 if has_address else _SAME_ASSOCIATION_TIMEOUT_S)
    try:
        with site.database.begin_write() as session:
            session.add(row)
    except Exception as error:  # noqa: BLE001 - top-level handler of a request
        log_failure(error)
        return CommitmentStatus.PROCESSING_FAILURE, None
    if not has_address:
        arguments = site, row, event.assoc, event.context
        threading.Thread(target=_report_on_open_association, args=arguments, daemon=True).start()
    return CommitmentStatus.SUCCESS, None


def _report_on_open_association(
    site: Site, row: Commitment, association: Association, context: PresentationContextTuple
) -> None:
    try:
        report = None
        while report is None:
            # The first delay lets the N-ACTION response go out, and lets a caller release the association.
            time.sleep(_INBOX_POLL_INTERVAL_S)
            if not association.is_established:
                return
            report = _commit_instances(site, row)
        if commitment.send_report_on_association(association, context, row.id % 2**16, report):
            _complete_request(site, row, report)
    except Exception as error:  # noqa: BLE001 - top-level handler of a thread; the row remains due
        log_failure(error)


def _commit_instances(site: Site, row: Commitment) -> CommitmentReport | None:
    """Mark the stored instances that `row` references as committed, and return the report.

    Return None while any of them is in the inbox, where it has no row to mark yet.
    """
    requested = dict.fromkeys((sop_class, sop_instance) for sop_class, sop_instance in row.instances)
    # The inbox must be read before the database, because a file leaves it only after its row is committed.
    if any(reference in requested for reference in _read_references(site.storage.list_inbox_files()).values()):
        return None
    uids = {sop_instance for _, sop_instance in requested}
    with site.database.begin_read() as session:
        hashes = queries.find_by_uids(session, select(Instance.sha256), Instance.sop_instance_uid, uids)
    stored, committed = _read_references(map(site.storage.get_image_path, hashes)), set()
    with site.database.begin_write() as session:
        for path, reference in stored.items():
            statement = update(Instance).where(Instance.sha256 == path.stem).values(is_committed=True)
            if reference in requested and path.exists() and session.scalar(statement.returning(Instance.id)):
                committed.add(reference)
    uncommitted = [reference for reference in requested if reference not in committed]
    conflict_uids = {sop_instance for _, sop_instance in set(stored.values()).difference(uncommitted)}
    failed: dict[SopReference, int] = {
        reference: FailureReason.CLASS_CONFLICT if reference[1] in conflict_uids else FailureReason.NO_SUCH_INSTANCE
        for reference in uncommitted
    }
    return CommitmentReport(row.transaction_uid, [ref for ref in requested if ref in committed], failed)


def _read_references(paths: Iterable[Path]) -> dict[Path, SopReference]:
    """Return the SOP class and instance UIDs of each readable file among `paths`."""
    references = {}
    for path in paths:
        with suppress(FileNotFoundError, InvalidDicomError, AttributeError):
            meta = read_file_meta_info(path)
            references[path] = str(meta.MediaStorageSOPClassUID), str(meta.MediaStorageSOPInstanceUID)
    return references


def _complete_request(site: Site, row: Commitment, report: CommitmentReport) -> None:
    with site.database.begin_write() as session:
        session.execute(delete(Commitment).where(Commitment.id == row.id))
    logger.info("Reported to %r: %d committed, %d failed.", row.caller, len(report.committed), len(report.failed))
