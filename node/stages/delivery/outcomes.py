"""Records the outcome of a delivery attempt, and schedules the next attempt."""

import logging
from datetime import datetime, timedelta

from db.states import DeliveryState
from db.tables import Delivery
from node.dicom.status import StoreOutcome
from node.records.state_machine import update_exam_state
from node.settings.dicom import DeliverySettings
from node.site import Site

logger = logging.getLogger(__name__)


def record_delivery_outcome(
    site: Site, delivery: Delivery, now: datetime, outcome: StoreOutcome, *, may_retry: bool = True
) -> None:
    """Record `outcome` on `delivery` at `now`. After a failure, schedule a retry if `may_retry` and time remains."""
    settings = site.settings.delivery
    delivery.detail, delivery.transaction_uid, delivery.due_at = outcome.detail, None, None
    if outcome.is_stored:
        delivery.state = DeliveryState.DELIVERED
    elif not may_retry or is_retry_period_over(delivery, now, settings):
        delivery.state = DeliveryState.FAILED
    elif delivery.state is DeliveryState.PENDING:
        delivery.due_at = now + timedelta(seconds=settings.get_retry_delay_s(delivery.attempts))
    propagate_delivery_change(site, delivery, outcome.detail, logging.INFO if outcome.is_stored else logging.WARNING)


def is_retry_period_over(delivery: Delivery, now: datetime, settings: DeliverySettings) -> bool:
    """Return whether `settings.give_up_days` have passed between the first attempt of `delivery` and `now`."""
    return now - (delivery.first_attempt_at or now) >= timedelta(days=settings.give_up_days)


def propagate_delivery_change(site: Site, delivery: Delivery, message: str, level: int = logging.INFO) -> None:
    """Update the state of the exam of `delivery`, and log `message` at `level`."""
    update_exam_state(site, exam := delivery.output.exam)
    if delivery.output.superseded_at:  # superseded in transit, so the destination may need a notice
        exam.patient.schedule_comparison()
    logger.log(level, "Exam %d, %s to %s: %s", exam.id, delivery.kind.upper(), delivery.destination, message)
