"""Audit entries for read access to patient data."""

from collections.abc import Iterable
from datetime import timedelta

from sqlalchemy import select

from db.tables import AuditEntry, utc_now
from node.site import Site

_REPEAT_INTERVAL = timedelta(minutes=15)  # pages poll every few seconds


def record_access(site: Site, resource: str, patient_ids: Iterable[int]) -> None:
    """Audit the access to `resource` for each of `patient_ids`, at most once per `_REPEAT_INTERVAL`.

    The caller must not hold a transaction: requests that each wait for a second connection could exhaust the pool.
    """
    unlogged_ids = set(patient_ids)
    is_recent = AuditEntry.recorded_at > utc_now() - _REPEAT_INTERVAL
    query = select(AuditEntry.patient_id).where(AuditEntry.patient_id.in_(unlogged_ids), is_recent)
    with site.database.begin_read() as session:
        unlogged_ids -= set(session.scalars(query.filter_by(actor=site.actor, action="see", detail=resource)))
    if unlogged_ids:
        with site.database.begin_write() as session:
            session.add_all(
                AuditEntry(actor=site.actor, action="see", patient_id=patient_id, detail=resource)
                for patient_id in unlogged_ids
            )
