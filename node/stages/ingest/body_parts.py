"""Excludes MR studies of other body parts. Their instances belong to no exam or patient, and expire."""

import logging
from collections.abc import Iterable, Sequence

from sqlalchemy.orm import Session

from db import queries
from db.states import InstanceState
from db.tables import AuditEntry, Comparison, Exam, Instance, Patient, Series
from node.records.headers import read_headers
from node.site import Site
from node.stages.ingest.removal import remove_instances
from pipelines.dicom import header
from pipelines.dicom import series as dicom_series
from pipelines.identification.body_part_names import BodyPart
from pipelines.identification.body_parts import classify_image, classify_study

logger = logging.getLogger(__name__)


def is_other_body_part(site: Site, session: Session, images: Sequence[header.InstanceHeader]) -> bool:
    """Return whether to exclude `images`, the new images of one study, as not showing the brain.

    This is always False for a study that has an exam, which `validate_exam` classifies.
    """
    study_uid = images[0].study_instance_uid
    if queries.has_rows(session, Series.study_instance_uid == study_uid) or _is_declared_brain(session, study_uid):
        return False
    if all(classify_image(image) is BodyPart.OTHER for image in images):
        return True
    earlier_images = read_headers(site, get_excluded_images(session, study_uid)).values()
    return classify_study(dicom_series.group_series([*earlier_images, *images])) is BodyPart.OTHER


def get_excluded_images(session: Session, study_uid: str) -> Sequence[Instance]:
    """Return the instances of study `study_uid` that were excluded as another body part, in order of arrival."""
    conditions = Instance.study_instance_uid == study_uid, Instance.state == InstanceState.OTHER_BODY_PART
    return queries.find_instances(session, *conditions)


def exclude_non_brain_studies(session: Session, exam: Exam, series: Iterable[dicom_series.DicomSeries]) -> bool:
    """Remove the studies of other body parts among `series` from `exam`, and return whether there were any.

    A study is kept if a result was computed from it or a reader has selected one of its series.
    """
    protected_uids = exam.result_series_uids | set((exam.series_overrides or {}).values())
    study_uids = {
        study[0].header.study_instance_uid
        for study in dicom_series.group_by(series, lambda member: member.header.study_instance_uid)
        if classify_study(study) is BodyPart.OTHER
        and protected_uids.isdisjoint(member.header.series_instance_uid for member in study)
        and not _is_declared_brain(session, study[0].header.study_instance_uid)
    }
    if not study_uids:
        return False
    series_ids = [row.id for row in exam.series if row.study_instance_uid in study_uids]
    states = InstanceState.IN_USE, InstanceState.CONFLICTING
    instances = queries.find_instances(session, Instance.series_id.in_(series_ids), Instance.state.in_(states))
    logger.info("Exam %d: excluded %d series of another body part.", exam.id, len(series_ids))
    patient = exam.patient
    remove_instances(session, exam, instances, InstanceState.OTHER_BODY_PART, "Its images show no brain.")
    _delete_patient_if_unused(session, patient)
    return True


def _is_declared_brain(session: Session, study_uid: str) -> bool:
    return queries.has_rows(session, Instance.study_instance_uid == study_uid, Instance.is_declared_brain)


def _delete_patient_if_unused(session: Session, patient: Patient) -> None:
    """Delete `patient`, with the automatic searches for it, if nothing else refers to it."""
    if patient.exams or patient.events or patient.aliases or patient.merged_into:
        return
    searches = queries.list_searches(session, patient)
    foreign_keys = AuditEntry.patient_id == patient.id, Comparison.root_patient_id == patient.id
    if any(queries.has_rows(session, condition) for condition in foreign_keys):
        return
    if not any(search.priors or not search.is_automatic for search in searches):
        for row in (patient, *searches):
            session.delete(row)
