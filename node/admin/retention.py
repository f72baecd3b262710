"""Retention: deletes old series that no result was made from, and objects that no exam uses.

Results, their source series and unfinished exams are never deleted.
"""

import logging
from collections.abc import Collection
from datetime import datetime, timedelta

from sqlalchemy import delete, exists, select, update

from db import queries
from db.states import Attention, ExamState, InstanceState
from db.tables import Exam, Instance, Prior, Remeasurement, Result, Series, utc_now
from node.records.deliveries import get_destinations, requires_acceptance
from node.records.headers import get_exam_preferences, read_exams
from node.site import Site
from pipelines.errors import UnusableInputError
from pipelines.identification.preferences import Preferences

logger = logging.getLogger(__name__)

_EXAM_BATCH_SIZE, _FILE_BATCH_SIZE = 3, 5000
_EXPIRING_STATES = (
    InstanceState.SET_ASIDE,
    InstanceState.DAMAGED,
    InstanceState.OTHER_BODY_PART,
    InstanceState.REJECTED,
)


def apply_retention(site: Site) -> None:
    """Delete one batch of the expired data of `site`.

    It must not run concurrently with indexing, because a newly received image can be one of the deleted files.
    """
    days = site.settings.retention.unused_series_days
    if days == "never":
        return
    cutoff = utc_now() - timedelta(days=days)
    is_expired = Exam.is_pruned.is_(False), Exam.last_received_at < cutoff
    with site.database.begin_read() as session:
        query = select(Exam).where(*is_expired, Exam.state.in_((ExamState.READY, ExamState.DELIVERED)))
        query = query.where(Exam.attention == Attention.NONE)
        exam_ids = []
        for exam in session.scalars(query.execution_options(yield_per=20)):
            if _is_fully_delivered(site, exam):
                exam_ids.append(exam.id)
            if len(exam_ids) == _EXAM_BATCH_SIZE:
                break
    for exam_id in exam_ids:
        _prune_exam(site, exam_id)
    _remove_files(site, cutoff)
    _remove_remeasurements(site, cutoff)


def _is_fully_delivered(site: Site, exam: Exam) -> bool:
    """Return whether `exam` has a trusted result with no outstanding delivery."""
    result = exam.trusted_result
    if not result or (result.is_for_pacs and requires_acceptance(site, result)):
        return False
    return exam.state is ExamState.DELIVERED or not (
        result.deliveries or (result.is_for_pacs and get_destinations(site, result))
    )


def _prune_exam(site: Site, exam_id: int) -> None:
    """Set the unused series of an exam aside, unless a rerun without them would select different series."""
    with site.database.begin_read() as session:
        if (exam := session.get(Exam, exam_id)) is None:
            return
        images = queries.list_instances(session, [exam], InstanceState.IN_USE)
        unused = _find_unused_series(exam, {image.series_id for image in images if image.is_committed})
        preferences, revision = get_exam_preferences(site, exam), exam.revision
    all_hashes = [image.sha256 for image in images]
    kept_hashes = [image.sha256 for image in images if image.series_id not in unused]
    try:
        if unused and _select_series(site, kept_hashes, preferences) != _select_series(site, all_hashes, preferences):
            unused = set()
    except UnusableInputError:
        unused = set()
    with site.database.begin_write() as session:
        if (exam := queries.get_exam_at_revision(session, exam_id, revision)) is None:
            return
        exam.is_pruned, is_unused = True, Instance.series_id.in_(unused)
        session.execute(update(Instance).where(is_unused).values(series_id=None, state=InstanceState.SET_ASIDE))
        for series in session.scalars(select(Series).where(Series.id.in_(unused))).all():
            session.delete(series)
    if unused:
        logger.info("Exam %d: %d unused series are past their retention.", exam_id, len(unused))


def _find_unused_series(exam: Exam, committed_ids: Collection[int | None]) -> set[int]:
    """Return the IDs of the series to prune. A sequence that the current model does not use is kept for the next."""
    source_uids = {source.series_instance_uid for result in exam.results for source in result.summary.series.values()}
    covered_roles = {"other", *(exam.result.summary.series if exam.result else ())}
    return {
        series.id
        for series in exam.series
        if series.role in covered_roles
        and not series.selected
        and series.series_instance_uid not in source_uids
        and series.id not in committed_ids
    }


def _select_series(site: Site, hashes: list[str], preferences: Preferences) -> list[object]:
    return [
        (
            exam.date,
            exam.selection.is_t1_order_guessed,
            {role: choice.series.header.series_instance_uid for role, choice in exam.selection.selected.items()},
        )
        for exam in read_exams(site, hashes, preferences)
    ]


def _remove_remeasurements(site: Site, cutoff: datetime) -> None:
    """Delete the remeasurements of results that were superseded before `cutoff`. No comparison uses them."""
    is_expired = exists().where(Result.id == Remeasurement.result_id, Result.superseded_at < cutoff)
    with site.database.begin_write() as session:
        session.execute(delete(Remeasurement).where(is_expired))


def _remove_files(site: Site, cutoff: datetime) -> None:
    """Delete expired objects that no exam uses, each file before its row so that an interruption orphans no file."""
    query = select(Instance).where(
        (Instance.series_id.is_(None) & Instance.state.in_(_EXPIRING_STATES))
        | (Instance.state == InstanceState.OVERRULED),
        Instance.study_instance_uid.is_not(None),  # otherwise it has not been checked since the upgrade
        Instance.is_committed.is_(False),
        Instance.received_at < cutoff,
    )
    with site.database.begin_write() as session:
        instances = session.scalars(query.limit(_FILE_BATCH_SIZE)).all()
        for instance in instances:
            site.storage.get_image_path(instance.sha256).unlink(missing_ok=True)
            session.delete(instance)
        # Without objects, nothing links an imported study's row to its patient, so `erase` could not find it.
        is_expired = Prior.study_instance_uid.in_({instance.study_instance_uid for instance in instances})
        has_objects = exists().where(Instance.study_instance_uid == Prior.study_instance_uid)
        session.flush()
        session.execute(delete(Prior).where(is_expired, Prior.search_id.is_(None), ~has_objects))
