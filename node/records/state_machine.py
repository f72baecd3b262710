"""The exam state machine. No other module assigns `Exam.state`.

Every change of state is an `ExamEvent` in `TRANSITIONS`. The functions also set the columns that accompany the state.
The caller must hold a write transaction.
"""

import logging
from collections.abc import Collection
from datetime import datetime, timedelta
from enum import StrEnum, auto
from typing import NamedTuple
from uuid import uuid4

from db.states import (
    AWAITS_COMPARISON,
    COMPARISON_FAILED,
    UNFINISHED_STATES,
    Attention,
    DeliveryState,
    ExamState,
    ReviewState,
)
from db.tables import Exam, Result, utc_now
from node.records.deliveries import get_destinations, requires_acceptance
from node.site import Site
from pipelines.quality.findings import FindingCode

logger = logging.getLogger(__name__)

_MAX_INTERRUPTIONS = 3


class ExamEvent(StrEnum):
    RECHECK = auto()
    QUEUE = auto()
    START = auto()
    COMPLETE = auto()
    HOLD = auto()
    FAIL = auto()
    AWAIT_DELIVERY = auto()
    DELIVER = auto()
    WITHHOLD = auto()


class Transition(NamedTuple):
    sources: Collection[ExamState]
    target: ExamState


# HELD is among them because a result that fails the coverage check is kept, and passes once the earlier exams change.
_PROCESSED = (ExamState.READY, ExamState.DELIVERED, ExamState.HELD)

# A step that is repeated after a crash finds the state that its first run set, so several events accept their target.
TRANSITIONS = {
    ExamEvent.RECHECK: Transition(tuple(ExamState), ExamState.RECEIVING),
    ExamEvent.QUEUE: Transition(UNFINISHED_STATES, ExamState.QUEUED),
    ExamEvent.START: Transition((ExamState.QUEUED, ExamState.PROCESSING), ExamState.PROCESSING),
    ExamEvent.COMPLETE: Transition((ExamState.QUEUED, ExamState.PROCESSING), ExamState.READY),
    ExamEvent.HOLD: Transition(UNFINISHED_STATES, ExamState.HELD),
    ExamEvent.FAIL: Transition(UNFINISHED_STATES, ExamState.FAILED),
    ExamEvent.AWAIT_DELIVERY: Transition(_PROCESSED, ExamState.READY),
    ExamEvent.DELIVER: Transition(_PROCESSED, ExamState.DELIVERED),
    ExamEvent.WITHHOLD: Transition(_PROCESSED, ExamState.HELD),
}


class InvalidTransitionError(RuntimeError):
    """An event was applied in a state that `TRANSITIONS` does not list for it."""


def _apply_event(exam: Exam, event: ExamEvent) -> None:
    sources, target = TRANSITIONS[event]
    if (exam.state or ExamState.RECEIVING) not in sources:  # None until a new row is flushed
        raise InvalidTransitionError(f"Event {event} is not allowed for exam {exam.id} in state {exam.state}.")
    exam.state = target


def schedule_recheck(exam: Exam, due_at: datetime | None = None, reason: str = "") -> None:
    """Return `exam` to RECEIVING, to be validated again at `due_at` (default: now). `reason` is shown meanwhile.

    This is how a held or failed exam is released: new images and readers' actions call it, and validation then queues
    the exam or holds it again. The new revision invalidates every task of the old one. Only a hold for a result's
    `coverage_error` is released elsewhere, by `update_exam_state`.
    """
    _apply_event(exam, ExamEvent.RECHECK)
    exam.reason, exam.revision, exam.due_at = reason, uuid4(), due_at or utc_now()
    exam.attention, exam.is_pruned = Attention.IN_PROGRESS, False


def mark_queued(exam: Exam) -> None:
    """Record that `exam` has passed validation."""
    _apply_event(exam, ExamEvent.QUEUE)
    exam.reason = ""


def mark_processing(exam: Exam) -> None:
    """Record that a worker has started on `exam`."""
    _apply_event(exam, ExamEvent.START)


def mark_processed(exam: Exam) -> None:
    """Record that `exam.result` is valid for the current images, which ends any withdrawal."""
    _apply_event(exam, ExamEvent.COMPLETE)
    exam.interruption_count, exam.result_is_withdrawn, exam.is_rerun_requested = 0, False, False


def hold_exam(exam: Exam, reason: str, code: FindingCode = FindingCode.UNUSABLE_INPUT) -> None:
    """Hold `exam` for the error finding with `code` and the message `reason`. `schedule_recheck` releases it."""
    _stop_exam(exam, ExamEvent.HOLD, reason, code)


def get_arrival_deadline(site: Site, exam: Exam) -> datetime:
    """Return the time until which missing images of `exam` are awaited."""
    return exam.last_received_at + timedelta(seconds=site.settings.listener.incomplete_seconds)


def hold_after_deadline(site: Site, exam: Exam, reason: str, code: FindingCode = FindingCode.UNUSABLE_INPUT) -> None:
    """Hold `exam` with `reason` and `code`, or recheck it at its arrival deadline if that has not passed."""
    if utc_now() < (deadline := get_arrival_deadline(site, exam)):
        schedule_recheck(exam, deadline, reason)
    else:
        hold_exam(exam, reason, code)


def fail_exam(exam: Exam, reason: str) -> None:
    """Mark `exam` as failed with `reason`. The new revision prevents a stalled worker from storing a result."""
    remedy = f"Once the cause is gone, run `glionode reprocess {exam.id}`."
    _stop_exam(exam, ExamEvent.FAIL, f"{reason} {remedy}", FindingCode.PROCESSING_FAILED)
    exam.revision = uuid4()


def record_interruption(exam: Exam, reason: str) -> None:
    """Requeue `exam` after a crash or timeout, or fail it with `reason` at `_MAX_INTERRUPTIONS`."""
    exam.interruption_count += 1
    if exam.interruption_count >= _MAX_INTERRUPTIONS:
        fail_exam(exam, reason)
    else:
        logger.warning("Exam %d was interrupted, and is queued again.", exam.id)
        schedule_recheck(exam, reason=reason)


def _stop_exam(exam: Exam, event: ExamEvent, reason: str, code: FindingCode) -> None:
    _apply_event(exam, event)
    withdraw_result(exam, code)
    exam.reason, exam.attention, exam.interruption_count = reason, Attention.STOPPED, 0
    exam.patient.schedule_comparison()
    # `reason` is not logged, because it can quote series descriptions.
    logger.warning("Exam %d is %s. `glionode status` gives the reason.", exam.id, exam.state)


def close_exam(exam: Exam, reason: str) -> None:
    """Hold `exam`, which has no images left, with `reason`. It needs no attention and is not validated again."""
    _apply_event(exam, ExamEvent.HOLD)
    withdraw_result(exam, FindingCode.EXAM_WITHDRAWN)
    exam.reason, exam.attention, exam.due_at, exam.started_at = reason, Attention.NONE, None, None


def withdraw_result(exam: Exam, code: FindingCode) -> None:
    """Exclude the result of `exam` from curves and deliveries until `mark_processed`. `code` names the cause."""
    exam.result_is_withdrawn, exam.hold_code = True, code


def mark_comparison_failed(exam: Exam, reason: str) -> None:
    """Show `reason` on `exam` if its first report still waits for the comparison. The state does not change."""
    if not exam.is_unfinished and exam.trusted_result and not exam.trusted_result.deliveries:
        exam.reason, exam.attention = f"{COMPARISON_FAILED} {reason}", Attention.DELIVERY


def update_exam_state(site: Site, exam: Exam) -> None:
    """Derive the state, reason and attention of a processed `exam` from its result and deliveries.

    This also holds and releases an exam by its result's `coverage_error`. An unfinished exam is left unchanged.
    """
    if exam.is_unfinished:
        return
    undelivered = [delivery for delivery in exam.deliveries if delivery.state is not DeliveryState.DELIVERED]
    errors = [f"Not delivered to {failed.destination}: {failed.detail}" for failed in undelivered if failed.detail]
    if not (result := exam.result) or exam.result_is_withdrawn:
        if exam.attention != Attention.STOPPED:  # a closed exam, of which only the retraction remains
            exam.attention = Attention.DELIVERY if errors else Attention.NONE
        return
    if result.coverage_error:
        _apply_event(exam, ExamEvent.WITHHOLD)
        exam.attention, exam.reason = Attention.STOPPED, result.coverage_error
        exam.hold_code = FindingCode.LESION_OUTSIDE_FIELD_OF_VIEW
        return
    deliveries = exam.deliveries if result.review is ReviewState.REJECTED else result.deliveries
    _apply_event(exam, ExamEvent.DELIVER if deliveries and not undelivered else ExamEvent.AWAIT_DELIVERY)
    conditions = {
        Attention.PROPOSAL: any(not proposal.error_message for proposal in exam.open_proposals),
        Attention.DELIVERY: errors,
        Attention.REVIEW: result.awaits_review,
    }
    exam.attention = next((attention for attention, applies in conditions.items() if applies), Attention.NONE)
    status = " ".join(dict.fromkeys(errors))
    uncommitted = sorted({delivery.destination for delivery in undelivered if delivery.transaction_uid})
    if uncommitted and not errors:
        status = f"It is stored, and waits for the commitment of {', '.join(uncommitted)}."
    exam.reason = _format_reason(site, result, status)


def _format_reason(site: Site, result: Result, delivery_status: str) -> str:
    if result.review is ReviewState.REJECTED:
        return f"Its result was rejected by {result.reviewer}. {delivery_status}".strip()
    if result.deliveries or not get_destinations(site, result):
        return delivery_status
    if not result.is_for_pacs:
        return "It is not sent: it is a prior, or was only brought up to the current model."
    return "It is sent once a reviewer accepts it." if requires_acceptance(site, result) else AWAITS_COMPARISON
