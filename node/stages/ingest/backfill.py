"""Applies the current ingest checks to instances that were indexed before database format 0004.

The migration cannot read files, so it leaves their `study_instance_uid` NULL for this module.
"""

from contextlib import suppress

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from db import queries
from db.states import InstanceState
from db.tables import Exam, Instance, Series
from node.records.headers import read_headers
from node.site import Site
from node.stages.ingest.body_parts import exclude_non_brain_studies
from node.stages.ingest.conflicts import record_overruled_copies
from node.stages.ingest.rejections import apply_rejection_note
from pipelines.dicom import header
from pipelines.dicom.rejection_notes import read_rejection_note
from pipelines.dicom.series import group_series
from pipelines.errors import UnusableInputError

_BATCH_SIZE = 200
_IS_PENDING = Instance.study_instance_uid.is_(None)


def has_pending_instances(session: Session) -> bool:
    """Return whether any instance still needs the backfill."""
    return queries.has_rows(session, _IS_PENDING)


def backfill_next_exam(site: Site, session: Session) -> bool:
    """Backfill one exam and exclude its unprocessed non-brain studies. Return False if no exam remains."""
    query = select(Exam).join(Series).join(Instance).where(_IS_PENDING, Instance.state == InstanceState.IN_USE)
    if (exam := session.scalar(query.limit(1))) is None:
        return False
    rows = queries.list_instances(session, [exam], InstanceState.IN_USE)
    for series in exam.series:
        in_use = Instance.series_id == series.id, Instance.state.in_((InstanceState.IN_USE, InstanceState.CONFLICTING))
        session.execute(update(Instance).where(*in_use).values(study_instance_uid=series.study_instance_uid))
    if len(headers := read_headers(site, rows)) == len(rows):
        exclude_non_brain_studies(session, exam, group_series(headers.values()))
    return True


def backfill_unused_instances(site: Site, session: Session) -> list[Instance]:
    """Backfill one batch of unused instances, applying rejection notes and decisions. Return the copies to reindex."""
    rows = session.scalars(select(Instance).where(_IS_PENDING).limit(_BATCH_SIZE)).all()
    headers, released_copies = read_headers(site, rows), []
    for row in rows:
        row.study_instance_uid = headers[row].study_instance_uid if row in headers else ""
    for row, instance in headers.items():
        with suppress(UnusableInputError):
            if note := read_rejection_note(instance):
                released_copies += apply_rejection_note(site, session, row, instance, note)
            elif row.state is InstanceState.OVERRULED:
                _backfill_overruled_copy(site, session, instance)
    return released_copies


def _backfill_overruled_copy(site: Site, session: Session, image: header.InstanceHeader) -> None:
    """Record that `image` was overruled by the copy in use or, if there is none, that its study was discarded."""
    conditions = Instance.sop_instance_uid == image.sop_instance_uid, Instance.state == InstanceState.IN_USE
    used_by_exam = {
        row.series.exam: used_image
        for row, used_image in read_headers(site, queries.find_instances(session, *conditions)).items()
        if row.series and used_image.series_instance_uid == image.series_instance_uid
    }
    for exam, used_image in used_by_exam.items():
        record_overruled_copies(exam, [(used_image, image)])
    if not used_by_exam:
        for patient in queries.find_patients_by_id(session, image.patient.id):
            patient.discarded_studies = sorted({*(patient.discarded_studies or ()), image.study_instance_uid})
