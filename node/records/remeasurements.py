"""State changes of remeasurement rows."""

import logging

from sqlalchemy.orm import Session

from db.states import RemeasurementState
from db.tables import Remeasurement, utc_now
from node.site import Site

logger = logging.getLogger(__name__)
_MAX_INTERRUPTIONS = 3


def fail_remeasurement(site: Site, remeasurement_id: int, reason: str) -> None:
    """Mark remeasurement `remeasurement_id` as failed with `reason` in a new transaction, if it is still pending."""
    with site.database.begin_write() as session:
        if row := get_pending_remeasurement(session, remeasurement_id):
            mark_remeasurement_failed(row, reason)


def restart_remeasurement(row: Remeasurement, *, counts_as_interruption: bool) -> None:
    """Make `row` due again. With `counts_as_interruption`, it fails instead at `_MAX_INTERRUPTIONS`."""
    row.interruption_count += counts_as_interruption
    if row.interruption_count >= _MAX_INTERRUPTIONS:
        reason = f"Its worker exited or stopped sending heartbeats {row.interruption_count} times."
        mark_remeasurement_failed(row, reason)
    else:
        row.due_at = utc_now()


def get_pending_remeasurement(session: Session, remeasurement_id: int) -> Remeasurement | None:
    """Return remeasurement `remeasurement_id`, or None if it was deleted or has finished."""
    row = session.get(Remeasurement, remeasurement_id)
    return row if row and row.state is RemeasurementState.PENDING else None


def mark_remeasurement_failed(row: Remeasurement, reason: str) -> None:
    """Mark `row` as failed, log `reason`, and schedule the patient's comparison."""
    row.state, row.due_at = RemeasurementState.FAILED, None
    row.result.exam.patient.schedule_comparison()
    logger.warning("Exam %d could not be remeasured. %s", row.result.exam_id, reason)
