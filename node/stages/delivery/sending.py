"""Sends an exam's reports and notices to one destination. This is the last stage of an exam's path."""

from datetime import UTC, datetime, timedelta
from itertools import islice

from db.states import DeliveryState
from db.tables import Delivery, Exam, utc_now
from node.dicom.sender import send_instances
from node.dicom.status import StoreOutcome
from node.records.deliveries import belongs_to_patient, read_output, requires_acceptance
from node.settings.dicom import DeliverySettings
from node.settings.output_kinds import OutputKind
from node.site import Site
from node.stages.delivery import commitment_scu
from node.stages.delivery.commitment_scu import CommitmentRequest
from node.stages.delivery.outcomes import propagate_delivery_change, record_delivery_outcome

_BUSY_EXAM_DELAY_S = 5
_PATIENT_MISMATCH = StoreOutcome(
    False, "Its images name another patient, under whom PACS would file it. Correct them at their source."
)
_FILES_MISSING = StoreOutcome(False, "Its files are missing from data_dir.")
# The window allows for scanner clock skew, and for acquisition times that mark the start of a sequence.
_LIVE_ACQUISITION_WINDOW = timedelta(minutes=20)


def deliver_outputs(site: Site, exam_id: int, destination_name: str) -> None:
    """Make one attempt at the claimed deliveries of exam `exam_id` to `destination_name`, and reschedule failures."""
    with site.database.begin_write() as session:
        if (exam := session.get(Exam, exam_id)) is None:
            return
        claimed = _get_claimed_deliveries(exam, destination_name)
        if not (
            deliveries := [delivery for delivery in claimed if not requires_acceptance(site, delivery.output.result)]
        ):
            return
        delay_s = _BUSY_EXAM_DELAY_S if exam.is_unfinished else _get_scanner_delay_s(exam, site.settings.delivery)
        if delay_s > 0:
            for delivery in deliveries:
                delivery.due_at = utc_now() + timedelta(seconds=delay_s)
            return
        deliveries = commitment_scu.record_commitment_timeouts(site, deliveries)
        records, study_uids = exam.patient.root_patient.records, exam.study_uids
        outputs = {delivery.id: delivery.output for delivery in deliveries}
    series_by_id = {delivery_id: read_output(site, output) for delivery_id, output in outputs.items()}
    started_at = utc_now()
    with site.database.begin_write() as session:
        exam, deliveries = session.get(Exam, exam_id), []
        for delivery in (row for row in (exam.pending_deliveries if exam else ()) if row.id in series_by_id):
            # A notice has the patient and study of the objects that it retracts, even if the exam has been moved.
            if delivery.output.is_notice or all(
                dataset.StudyInstanceUID in study_uids and belongs_to_patient(dataset, records)
                for dataset in series_by_id[delivery.id]
            ):
                delivery.last_attempt_at = started_at  # PACS may now receive it, even if no response is recorded
                deliveries.append(delivery)
            else:
                record_delivery_outcome(site, delivery, started_at, _PATIENT_MISMATCH, may_retry=False)
    series_by_id = {key: objects for key, objects in series_by_id.items() if key in {row.id for row in deliveries}}
    if not series_by_id:
        return
    datasets = [dataset for objects in series_by_id.values() for dataset in objects]
    destination = next((peer for peer in site.settings.destinations if peer.name == destination_name), None)
    request = None
    if destination and destination.commitment:
        request = commitment_scu.create_commitment_request(deliveries, destination)
    if destination:
        outcomes = send_instances(datasets, destination, site.settings.listener.ae_title)
    else:
        outcomes = (StoreOutcome(False, "The configuration no longer names this destination.") for _ in datasets)
    for delivery_id, objects in series_by_id.items():
        series_outcomes = list(islice(outcomes, len(objects))) or [_FILES_MISSING]
        worst_outcome = min(series_outcomes, key=lambda outcome: (outcome.is_stored, not outcome.status))
        _record_attempt(site, delivery_id, started_at, worst_outcome, request=request)
    list(outcomes)  # releases the association
    if destination and request:
        commitment_scu.request_commitment(site, destination, request.transaction_uid)


def mark_delivery_failed(site: Site, exam_id: int, destination_name: str, reason: str) -> None:
    """Record a failed attempt with `reason` on the claimed deliveries of exam `exam_id` to `destination_name`."""
    with site.database.begin_read() as session:
        exam = session.get(Exam, exam_id)
        delivery_ids = [delivery.id for delivery in _get_claimed_deliveries(exam, destination_name)] if exam else []
    for delivery_id in delivery_ids:
        _record_attempt(site, delivery_id, utc_now(), StoreOutcome(False, reason))


def _get_claimed_deliveries(exam: Exam, destination_name: str) -> list[Delivery]:
    """Return the pending deliveries whose `due_at` the dispatcher has cleared, in sending order: notices first."""
    deliveries = [row for row in exam.pending_deliveries if row.destination == destination_name and row.due_at is None]
    return sorted(deliveries, key=lambda row: (not row.output.is_notice, list(OutputKind).index(OutputKind(row.kind))))


def _get_scanner_delay_s(exam: Exam, settings: DeliverySettings) -> float:
    """Return the remaining scanner quiet period if `exam` was received during its acquisition, else 0.

    Objects cannot be recalled from PACS, and a running scanner may still repeat a degraded sequence.
    """
    acquired_at = max(filter(None, (series.last_acquired_at for series in exam.series)), default=datetime.min)
    received_at = exam.last_received_at.replace(tzinfo=UTC).astimezone().replace(tzinfo=None)
    if abs(received_at - acquired_at) > _LIVE_ACQUISITION_WINDOW:
        return 0
    return settings.scanner_quiet_seconds - (utc_now() - exam.last_received_at).total_seconds()


def _record_attempt(
    site: Site, delivery_id: int, now: datetime, outcome: StoreOutcome, *, request: CommitmentRequest | None = None
) -> None:
    """Record `outcome`. All deliveries of an attempt must pass the same `now`, so that they are retried together."""
    with site.database.begin_write() as session:
        if (delivery := session.get(Delivery, delivery_id)) is None or delivery.state is DeliveryState.DELIVERED:
            return
        delivery.attempts += 1
        delivery.status = outcome.status
        delivery.first_attempt_at, delivery.last_attempt_at = delivery.first_attempt_at or now, now
        if outcome.is_stored and request:
            delivery.transaction_uid, delivery.due_at = request.transaction_uid, request.deadline
            propagate_delivery_change(site, delivery, "Stored; awaiting storage commitment.")
        else:
            record_delivery_outcome(site, delivery, now, outcome)
