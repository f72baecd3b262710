"""Indexes the files in the inbox by patient, exam and series."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import batched
from pathlib import Path

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from db import queries
from db.database import is_outage
from db.states import InstanceState
from db.tables import Exam, Instance, Patient, Prior, Search, Series, utc_now
from node.logs import log_failure
from node.records.headers import read_headers, read_stored_header
from node.records.searches import confirm_brain_exam
from node.records.state_machine import schedule_recheck
from node.site import Site
from node.stages.ingest import backfill, body_parts, conflicts, rejections
from node.storage import is_disk_full
from pipelines.dicom import header
from pipelines.dicom.duplicates import DuplicateKind, classify_duplicate
from pipelines.dicom.rejection_notes import read_rejection_note
from pipelines.dicom.series import group_by
from pipelines.errors import UnusableInputError
from pipelines.identification.body_part_names import BodyPart
from pipelines.identification.body_parts import classify_image
from pipelines.identification.exams import EXAM_SPAN

logger = logging.getLogger(__name__)

_BATCH_SIZE = 200
_SEG_SOP_CLASSES = ("1.2.840.10008.5.1.4.1.1.66.4", "1.2.840.10008.5.1.4.1.1.66.7")  # binary and label map
_REINDEXED_STATES = (InstanceState.OVERRULED, InstanceState.OTHER_BODY_PART)


def index_received_instances(site: Site, on_progress: Callable[[], None] = lambda: None) -> None:
    """Index and remove the files now in the inbox, calling `on_progress` after each batch.

    The call is idempotent, so it can be repeated after a crash at any point.
    """
    _backfill_instances(site, on_progress)
    for batch in batched(site.storage.list_inbox_files(), _BATCH_SIZE, strict=False):
        _index_batch(site, list(batch))
        on_progress()


def _backfill_instances(site: Site, on_progress: Callable[[], None]) -> None:
    """Backfill all exams, before any report can refer to one, and then one batch of unused instances per call."""
    with site.database.begin_read() as session:
        has_more_exams = backfill.has_pending_instances(session)
    while has_more_exams:
        with site.database.begin_write() as session:
            if not (has_more_exams := backfill.backfill_next_exam(site, session)):
                reindex_instances(site, session, backfill.backfill_unused_instances(site, session))
        on_progress()


def _index_batch(site: Site, batch: list[Path]) -> None:
    """Index `batch` in one transaction. On an error, bisect it and quarantine the file that fails."""
    try:
        site.storage.link_inbox_files(batch)
        with site.database.begin_write() as session:
            hashes = [path.stem for path in batch]
            existing = {row.sha256: row for row in session.scalars(select(Instance).where(Instance.sha256.in_(hashes)))}
            reindex_instances(site, session, [row for row in existing.values() if row.state in _REINDEXED_STATES])
            _index_instances(site, session, [sha256 for sha256 in hashes if sha256 not in existing])
            _mark_priors_indexed(site, session, hashes)
    except Exception as error:
        if is_outage(error) or is_disk_full(error):
            raise
        if len(batch) > 1:
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                _index_batch(site, half)
        else:
            log_failure(error)
            logger.error("Cannot index %s. The file is quarantined, and is retried every hour.", batch[0])
            site.storage.quarantine_file(batch[0])
    else:
        for path in batch:
            path.unlink()


def _mark_priors_indexed(site: Site, session: Session, hashes: list[str]) -> None:
    study_uids = set()
    for sha256 in hashes:
        with suppress(UnusableInputError):
            study_uids.add(read_stored_header(site, sha256).study_instance_uid)
    for prior in session.scalars(select(Prior).where(Prior.study_instance_uid.in_(study_uids), ~Prior.is_indexed)):
        prior.is_indexed = True
        if prior.search_id:
            queries.request_comparisons(session, session.get_one(Search, prior.search_id))


def reindex_instances(site: Site, session: Session, rows: Sequence[Instance]) -> None:
    """Index the files of `rows` as if newly received, preserving `is_committed` and `is_declared_brain`."""
    if not rows:
        return
    hashes = [row.sha256 for row in rows]
    flags = {
        Instance.is_committed: [row.sha256 for row in rows if row.is_committed],
        Instance.is_declared_brain: [row.sha256 for row in rows if row.is_declared_brain],
    }
    brain_study_uids = {row.study_instance_uid for row in rows if row.is_declared_brain}
    session.execute(delete(Instance).where(Instance.sha256.in_(hashes)))
    _index_instances(site, session, hashes, brain_study_uids)
    for column, flagged_hashes in flags.items():
        session.execute(update(Instance).where(Instance.sha256.in_(flagged_hashes)).values({column: True}))


def _index_instances(
    site: Site, session: Session, hashes: list[str], brain_study_uids: Collection[str | None] = ()
) -> None:
    """Add a row for each stored file in `hashes`, and restart the quiet period of each exam that changes.

    The studies in `brain_study_uids` join an exam regardless of the body part in their headers.
    """
    instances = []
    for sha256 in hashes:
        try:
            instance = read_stored_header(site, sha256)
            note = read_rejection_note(instance)
        except UnusableInputError as error:
            logger.warning("A damaged file is stored but not used: %s", error)
            row = Instance(sha256=sha256, sop_instance_uid="", study_instance_uid="", state=InstanceState.DAMAGED)
            session.add(row)
            continue
        if note:
            session.add(row := _create_row(instance, InstanceState.REJECTION_NOTE, None))
            reindex_instances(site, session, rejections.apply_rejection_note(site, session, row, instance, note))
        else:
            instances.append(instance)
    rejected_paths = {instance.path for instance in rejections.find_rejected_objects(session, instances)}
    images = []
    for instance in instances:
        if instance.path in rejected_paths:
            session.add(_create_row(instance, InstanceState.REJECTED, None))
        elif instance.is_mr_image:
            images.append(instance)
        else:
            session.add(_create_row(instance, InstanceState.SET_ASIDE, None))
            if instance.sop_class_uid in _SEG_SOP_CLASSES:
                _propose_correction(site, session, instance)
    for study_images in group_by(images, lambda image: image.study_instance_uid):
        _index_study(site, session, study_images, is_brain=study_images[0].study_instance_uid in brain_study_uids)


def _index_study(site: Site, session: Session, images: list[header.InstanceHeader], *, is_brain: bool) -> None:
    """Exclude `images`, which are of one study, or add them to an exam with the study's previously excluded images."""
    if not is_brain and body_parts.is_other_body_part(site, session, images):
        session.add_all(_create_row(image, InstanceState.OTHER_BODY_PART, None) for image in images)
        return
    changed_exams = _index_images(site, session, images)
    for exam in changed_exams:
        exam.last_received_at, exam.is_background = utc_now(), exam.is_background and queries.is_prior(session, exam)
        schedule_recheck(exam, exam.last_received_at + timedelta(seconds=site.settings.listener.quiet_seconds))
    for exam in (exam for exam in changed_exams if not exam.is_brain):
        if is_brain or any(classify_image(image) is BodyPart.HEAD for image in images):
            confirm_brain_exam(site, session, exam)
    excluded = body_parts.get_excluded_images(session, images[0].study_instance_uid)
    if changed_exams:
        stored_rows = [row for row in excluded if site.storage.get_image_path(row.sha256).exists()]
        reindex_instances(site, session, stored_rows)


def _propose_correction(site: Site, session: Session, instance: header.InstanceHeader) -> None:
    """Propose the SEG `instance` as a correction, unless this node created it.

    Only the SOP Instance UID identifies the node's own SEG, because editors preserve most other attributes.
    """
    from node.records.proposals import propose_received_mask  # deferred: it imports the image libraries

    exams = queries.find_exams_by_study(session, [instance.study_instance_uid])
    if all(result.summary.objects["seg"] != instance.sop_instance_uid for exam in exams for result in exam.results):
        for result in (exam.result for exam in exams if exam.result):
            if result.summary.study_instance_uid == instance.study_instance_uid:
                propose_received_mask(site, session, result, instance.path, instance.sender)


def _index_images(site: Site, session: Session, images: list[header.InstanceHeader]) -> set[Exam]:
    """Add rows for `images`, which are of one study, resolving duplicates. Return the exams that changed."""
    query = select(Instance).where(Instance.sop_instance_uid.in_([image.sop_instance_uid for image in images]))
    # Some anonymisers repeat instance UIDs across series, so the series is part of the key.
    in_use = {
        (row.series.series_instance_uid, row.sop_instance_uid): row
        for row in session.scalars(query.where(Instance.state == InstanceState.IN_USE))
        if row.series
    }
    series_rows: dict[object, Series] = {}
    has_overruled_owner: dict[header.PatientHeader, bool] = {}
    changed_exams, moved_exams = set(), set()
    for image in images:
        key = image.series_instance_uid, image.sop_instance_uid
        used_row = in_use.get(key)
        kind = DuplicateKind.BETTER
        if used_row and site.storage.get_image_path(used_row.sha256).exists():
            kind = classify_duplicate(read_stored_header(site, used_row.sha256), image)
        if kind is DuplicateKind.SAME:
            session.add(_create_row(image, InstanceState.SET_ASIDE, None))
            continue
        if used_row and used_row.series and kind is DuplicateKind.CONFLICT:
            exam = used_row.series.exam
            if conflicts.is_overruled_copy(exam, read_stored_header(site, used_row.sha256), image):
                session.add(_create_row(image, InstanceState.OVERRULED, used_row.series))
                moved_exams |= {exam} if exam.was_moved else set()
            else:
                session.add(_create_row(image, InstanceState.CONFLICTING, used_row.series))
                changed_exams.add(exam)
            continue
        if image.patient not in has_overruled_owner:
            has_overruled_owner[image.patient] = conflicts.has_overruled_owner(session, image)
        if not used_row and has_overruled_owner[image.patient]:
            session.add(_create_row(image, InstanceState.OVERRULED, None))
            continue
        if used_row and used_row.series:
            used_row.state, series = InstanceState.SET_ASIDE, used_row.series
        else:
            series_key = image.patient, image.study_instance_uid, image.series_instance_uid
            series = series_rows.get(series_key) or _get_or_create_series(site, session, image)
            series_rows[series_key] = series
        series.last_acquired_at = max(filter(None, (series.last_acquired_at, image.acquired_at)), default=None)
        in_use[key] = _create_row(image, InstanceState.IN_USE, series)
        session.add(in_use[key])
        changed_exams.add(series.exam)
    for exam in moved_exams:
        conflicts.adopt_corrected_copies(site, session, exam)
    return changed_exams


def _create_row(instance: header.InstanceHeader, state: InstanceState, series: Series | None) -> Instance:
    return Instance(
        sha256=instance.path.stem,
        sop_instance_uid=instance.sop_instance_uid,
        study_instance_uid=instance.study_instance_uid,
        state=state,
        series=series,
    )


def _get_or_create_series(site: Site, session: Session, image: header.InstanceHeader) -> Series:
    exam = _get_or_create_exam(site, session, image)
    uids = image.study_instance_uid, image.series_instance_uid
    for series in exam.series:
        if (series.study_instance_uid, series.series_instance_uid) == uids:
            return series
    series = Series(study_instance_uid=image.study_instance_uid, series_instance_uid=image.series_instance_uid)
    series.description, series.birth_date, series.sex = image.description, image.patient.birth_date, image.patient.sex
    exam.series.append(series)
    return series


def _get_or_create_exam(site: Site, session: Session, image: header.InstanceHeader) -> Exam:
    """Return the exam for `image`, creating it and its patient if necessary.

    A new study joins an exam within `EXAM_SPAN` and shares its quiet period. `regroup_exams` splits separate visits.
    """
    if moved_exam := _find_moved_exam(site, session, image):
        return moved_exam
    candidates = queries.find_patients_by_id(session, image.patient.id)
    patient = next((row for row in candidates if row.issuer == image.patient.issuer), None)
    if patient is None:  # events can be entered without an issuer before the first images arrive
        patient = next((row for row in candidates if row.events and not row.exams and not row.issuer), None)
        session.add(patient := patient or Patient(dicom_id=image.patient.id))
    patient.issuer, patient.name = image.patient.issuer, patient.name or image.patient.name
    all_series = (series for exam in patient.exams for series in exam.series)
    if study_series := [series for series in all_series if series.study_instance_uid == image.study_instance_uid]:
        # `regroup_exams` may have split the study, so prefer the exam that has the same series.
        return max(study_series, key=lambda series: series.series_instance_uid == image.series_instance_uid).exam
    for exam in (exam for exam in patient.exams if not exam.series):  # reuse it to continue its report versions
        if any(result.summary.study_instance_uid == image.study_instance_uid for result in exam.results):
            exam.date, exam.started_at = image.acquired_on, image.acquired_at
            return exam
    if nearby_exams := queries.find_nearby_exams(patient, image.acquired_at, EXAM_SPAN):
        return nearby_exams[0]
    patient.exams.append(Exam(date=image.acquired_on, started_at=image.acquired_at))
    return patient.exams[-1]


def _find_moved_exam(site: Site, session: Session, image: header.InstanceHeader) -> Exam | None:
    """Return the exam with the study of `image` that a user has moved away from the patient in its header, if any."""
    exams = queries.find_exams_by_study(session, [image.study_instance_uid])
    identity = image.patient.id, image.patient.issuer
    if any((exam.patient.dicom_id, exam.patient.issuer) == identity for exam in exams):
        return None
    for exam in (exam for exam in exams if exam.was_moved):
        first_image = queries.list_instances(session, [exam], InstanceState.IN_USE)[:1]
        if any((used.patient.id, used.patient.issuer) == identity for used in read_headers(site, first_image).values()):
            return exam
    return None
