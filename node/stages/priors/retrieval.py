"""Runs a search for priors in steps: first the query, then the retrieval of one study per step."""

import logging
from collections.abc import Collection, Sequence
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from db import queries
from db.states import FetchState
from db.tables import Exam, Patient, Prior, Search, Series, utc_now
from node.dicom.archive import DicomArchive, StudyRetrievalError
from node.records.searches import get_discarded_studies, may_lack_images
from node.site import Site
from node.stages.priors.study_selection import Archive, StudyCriteria, StudySelection, select_studies
from pipelines.errors import GlionodeError, SetupError, TryAgainError
from pipelines.vocabulary import SEQUENCES

logger = logging.getLogger(__name__)

_RETRY_DELAYS_MINUTES = (1, 5, 25)


def create_archive_client(site: Site) -> Archive:
    """Return the DIMSE or DICOMweb client for the archive of `site`. Raises SetupError if none is configured."""
    settings, listener = site.settings.archive, site.settings.listener
    if settings is None:
        raise SetupError("No archive is configured. Add [archive], with its ae_title, host and port, or its url.")
    if settings.url:
        from node.dicom.web_archive import WebArchive  # deferred: the HTTP library is slow to import

        return WebArchive(settings, site.storage)
    return DicomArchive(settings, listener.ae_title, listener.port, site.storage)


def probe_archive(site: Site) -> str:
    """Query the archive for a nonexistent patient and return a status message, or raise. Nothing is retrieved."""
    return create_archive_client(site).probe_services()


def request_prior_search(site: Site, dicom_id: str, issuer: str | None) -> int:
    """Add a search for all brain MRI of the patient with `dicom_id` and `issuer`, of any date, and return its ID."""
    create_archive_client(site)  # validates the configuration
    with site.database.begin_write() as session:
        session.add(search := Search(dicom_id=dicom_id, issuer=issuer))
        session.flush()
        queries.request_comparisons(session, search)
        return search.id


def fetch_next_prior(site: Site, search_id: int) -> None:
    """Run the next step of search `search_id`: the query if it is unanswered, else the retrieval of one prior."""
    with site.database.begin_read() as session:
        search = session.get(Search, search_id)
        if search is None or search.state is not FetchState.PENDING:
            return
        criteria = None if search.was_answered else _build_study_criteria(session, search)
        present_uids = {uid for exam in _get_exams(session, search) for uid in exam.study_uids} if criteria else set()
        prior = next((prior for prior in search.priors if prior.state is FetchState.PENDING), None)
    try:
        archive = create_archive_client(site)
        assert site.settings.archive
        if criteria:
            selection = select_studies(archive, criteria, site.settings.archive.max_visits)
            _record_selection(site, search_id, selection, present_uids)
        elif prior:
            _retrieve_study(site, archive, search_id, prior.study_instance_uid)
    except GlionodeError as error:
        record_search_failure(site, search_id, str(error), may_retry=isinstance(error, TryAgainError))
        return
    with site.database.begin_write() as session:
        search = session.get_one(Search, search_id)
        states = {prior.state for prior in search.priors}
        if FetchState.PENDING in states:
            search.due_at = utc_now() + timedelta(seconds=site.settings.archive.pause_seconds if prior else 0)
        elif FetchState.FAILED in states:
            _record_failure(session, search, search.error_message, may_retry=True)
        else:
            search.state, search.error_message = FetchState.DONE, ""
            queries.request_comparisons(session, search)


def record_search_failure(site: Site, search_id: int, reason: str, *, may_retry: bool = False) -> None:
    """Record `reason` on search `search_id`, and fail it unless `may_retry` is true and a retry remains."""
    with site.database.begin_write() as session:
        if search := session.get(Search, search_id):
            _record_failure(session, search, reason, may_retry=may_retry)


def _record_failure(session: Session, search: Search, reason: str, *, may_retry: bool) -> None:
    logger.warning("Search %d for priors failed. `glionode status` gives the reason.", search.id)
    search.error_message, search.failure_count = reason, search.failure_count + 1
    if may_retry and search.failure_count <= len(_RETRY_DELAYS_MINUTES):
        search.due_at = utc_now() + timedelta(minutes=_RETRY_DELAYS_MINUTES[search.failure_count - 1])
        for prior in search.priors:
            prior.state = FetchState.PENDING if prior.state is FetchState.FAILED else prior.state
    else:
        search.state = FetchState.FAILED
    queries.request_comparisons(session, search)


def _get_patients(session: Session, search: Search) -> list[Patient]:
    patients = queries.find_patients_by_id(session, search.dicom_id)
    return [patient for patient in patients if search.issuer in (None, patient.issuer)]


def _get_exams(session: Session, search: Search) -> list[Exam]:
    return [exam for patient in _get_patients(session, search) for exam in patient.all_exams]


def _build_study_criteria(session: Session, search: Search) -> StudyCriteria:
    exams = _get_exams(session, search)
    birth_date, sex = (queries.get_first_series_value(exams, field) for field in ("birth_date", "sex"))
    priors = _get_priors(session, search)
    # These include the studies of exams whose images have been removed.
    measured_uids = {result.summary.study_instance_uid for exam in exams for result in exam.results}
    known = measured_uids.union(*(exam.study_uids for exam in exams))
    known -= {prior.study_instance_uid for prior in priors if prior.state not in (FetchState.DONE, FetchState.SKIPPED)}
    known -= {study_uid for exam in exams if _is_incomplete(exam, search) for study_uid in exam.study_uids}
    known = known.union(*map(get_discarded_studies, _get_patients(session, search)))
    skipped = set()
    if search.is_automatic:
        known |= {prior.study_instance_uid for prior in priors if not prior.has_exam and not prior.is_unfetched}
        skipped = {prior.study_instance_uid for prior in priors if prior.state is FetchState.SKIPPED}
    return StudyCriteria(search.dicom_id, search.issuer, birth_date, sex, search.before, known, skipped)


def _get_priors(session: Session, search: Search) -> Sequence[Prior]:
    """Return the studies that any search has found for the patient of `search`."""
    query = select(Prior).join(Search).where(Search.dicom_id == search.dicom_id)
    if search.issuer is not None:
        query = query.where(Search.issuer.is_(None) | (Search.issuer == search.issuer))
    return session.scalars(query).all()


def _is_incomplete(exam: Exam, search: Search) -> bool:
    """Return whether `search` should retrieve the studies of `exam` again.

    A search that a user requested also covers an exam that is not yet validated, or was measured without a sequence.
    """
    if may_lack_images(exam) or search.is_automatic:
        return may_lack_images(exam)
    return not {series.role for series in exam.series} >= set(SEQUENCES)


def _record_selection(site: Site, search_id: int, selection: StudySelection, present_uids: Collection[str]) -> None:
    """Store `selection` as priors. `present_uids` are the studies that were indexed before the query.

    This must precede any retrieval, so that each study is recognised as a prior when it arrives.
    """
    with site.database.begin_write() as session:
        search = session.get_one(Search, search_id)
        search.was_answered, search.note, search.error_message = True, selection.note, ""
        studies = selection.selected | selection.skipped
        for prior in _get_priors(session, search):
            is_covered = search.before is None or (prior.date is not None and prior.date < search.before)
            is_search_finished = session.get_one(Search, prior.search_id).state is not FetchState.PENDING
            if is_covered and is_search_finished and prior.is_unfetched and prior.study_instance_uid not in studies:
                session.delete(prior)  # the archive no longer has it for this patient
        query = select(Series.study_instance_uid).where(Series.study_instance_uid.in_(studies))
        received_uids = set(session.scalars(query))
        for study_uid, study_date in studies.items():
            is_selected = study_uid in selection.selected
            if study_uid in received_uids and not (is_selected and study_uid in present_uids):
                continue  # it was received during the query, or is present and not selected
            prior = Prior(study_instance_uid=study_uid, search_id=search_id, date=study_date)
            prior.state = FetchState.PENDING if is_selected else FetchState.SKIPPED
            prior.was_sent = study_uid in received_uids and not queries.is_requested_study(session, study_uid)
            session.merge(prior)
        queries.request_comparisons(session, search)


def _retrieve_study(site: Site, archive: Archive, search_id: int, study_uid: str) -> None:
    """Retrieve `study_uid`. An error specific to it is recorded and not raised, so that the other studies continue."""
    error_message, failed_count = "", 0
    try:
        failed_count = archive.retrieve_study(study_uid)
    except StudyRetrievalError as error:
        error_message = str(error)
    with site.database.begin_write() as session:
        prior, search = session.get_one(Prior, study_uid), session.get_one(Search, search_id)
        prior.state = FetchState.FAILED if error_message else FetchState.PARTIAL if failed_count else FetchState.DONE
        queries.request_comparisons(session, search)
        search.error_message = error_message or search.error_message
        if failed_count:
            note = f"The archive failed to send {failed_count} objects of the study of {prior.date}."
            search.note = f"{search.note} {note}".strip()
