"""Queries that several packages of the node share."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from itertools import batched
from uuid import UUID

from sqlalchemy import ColumnExpressionArgument, Select, exists, func, select
from sqlalchemy.orm import QueryableAttribute, Session, selectinload

from db.states import ExamState, FetchState, InstanceState
from db.tables import Exam, Instance, Output, Patient, Prior, Result, Search, Series

_MAX_PARAMETERS = 5000
_OUTPUT_LOADERS = (
    selectinload(Exam.outputs).selectinload(Output.deliveries),
    selectinload(Exam.results).selectinload(Result.outputs),
)


def find_by_uids[Row](
    session: Session, query: Select[Row], column: QueryableAttribute[str], uids: Iterable[str]
) -> list[Row]:
    """Return the rows of `query` whose `column` is among `uids`, querying in batches of `_MAX_PARAMETERS`."""
    batches = batched(uids, _MAX_PARAMETERS, strict=False)
    return [row for batch in batches for row in session.scalars(query.where(column.in_(batch)))]


def has_rows(session: Session, *conditions: ColumnExpressionArgument[bool]) -> bool:
    """Return whether any row satisfies all `conditions`."""
    return bool(session.scalar(select(exists().where(*conditions))))


def find_patients_by_id(session: Session, dicom_id: str) -> Sequence[Patient]:
    """Return the patient records with `dicom_id`, ordered by issuer."""
    return session.scalars(select(Patient).where(Patient.dicom_id == dicom_id).order_by(Patient.issuer)).all()


def get_exam_at_revision(session: Session, exam_id: int, revision: UUID) -> Exam | None:
    """Return exam `exam_id`, or None if it was deleted or no longer has `revision`."""
    return session.scalar(select(Exam).where(Exam.id == exam_id, Exam.revision == revision))


def get_unfinished_exam(session: Session, exam_id: int, revision: UUID) -> Exam | None:
    """Return exam `exam_id`, or None if it has finished or no longer has `revision`."""
    exam = get_exam_at_revision(session, exam_id, revision)
    return exam if exam and exam.is_unfinished else None


def find_nearby_exams(patient: Patient, timestamp: datetime | None, span: timedelta) -> list[Exam]:
    """Return the exams of `patient` that started within `span` of `timestamp`, nearest first."""
    if timestamp is None:
        return []
    distances = {exam: abs(exam.started_at - timestamp) for exam in patient.exams if exam.started_at}
    return sorted((exam for exam, distance in distances.items() if distance <= span), key=distances.__getitem__)


def get_patient_at_revision(session: Session, patient_id: int, revision: UUID) -> Patient | None:
    """Return patient `patient_id`, or None if it was deleted or no longer has `revision`."""
    return session.scalar(select(Patient).where(Patient.id == patient_id, Patient.revision == revision))


def find_zero_padded_id(session: Session, dicom_id: str) -> str | None:
    """Return a stored patient ID that is `dicom_id` with leading zeros added, or None."""
    padded_ids = ["0" * zero_count + dicom_id for zero_count in range(1, 20)]
    return session.scalar(select(Patient.dicom_id).where(Patient.dicom_id.in_(padded_ids)))


def find_exams_by_study(session: Session, study_uids: Collection[str]) -> list[Exam]:
    """Return the exams that have a series of any of `study_uids`, ordered by ID."""
    exams = find_by_uids(session, select(Exam).join(Series), Series.study_instance_uid, study_uids)
    return sorted(set(exams), key=lambda exam: exam.id)


def list_searches(session: Session, patient: Patient) -> list[Search]:
    """Return the searches for `patient` and the records merged into it, oldest first."""
    ids = {(record.dicom_id, issuer) for record in patient.records for issuer in (record.issuer, None)}
    dicom_ids = {dicom_id for dicom_id, _ in ids}
    searches = session.scalars(select(Search).where(Search.dicom_id.in_(dicom_ids)).order_by(Search.id))
    return [search for search in searches if (search.dicom_id, search.issuer) in ids]


def is_requested_study(session: Session, study_uid: str) -> bool:
    """Return whether study `study_uid` was requested from the archive or imported as a prior."""
    prior = session.get(Prior, study_uid)
    return prior is not None and prior.state is not FetchState.SKIPPED and not prior.was_sent


def request_comparisons(session: Session, search: Search) -> None:
    """Make the follow-up step due for every patient whose unfetched studies depend on `search`."""
    for patient in find_patients_by_id(session, search.dicom_id):
        patient.schedule_comparison()


def is_prior(session: Session, exam: Exam) -> bool:
    """Return whether all studies of `exam` were requested or imported, and none of its results is for PACS."""
    is_requested = all(is_requested_study(session, uid) for uid in exam.study_uids)
    return is_requested and not any(result.is_for_pacs for result in exam.results)


def find_instances(session: Session, *conditions: ColumnExpressionArgument[bool]) -> Sequence[Instance]:
    """Return the instances that satisfy all `conditions`, in the order of indexing."""
    return session.scalars(select(Instance).where(*conditions).order_by(Instance.id)).all()


def list_instances(session: Session, exams: Iterable[Exam], state: InstanceState) -> Sequence[Instance]:
    """Return the instances of `exams` that are in `state`, in the order of indexing."""
    series_ids = [series.id for exam in exams for series in exam.series]
    return find_instances(session, Instance.series_id.in_(series_ids), Instance.state == state)


def count_instances(session: Session, state: InstanceState) -> int:
    """Return the number of instances in `state`."""
    return session.scalar(select(func.count()).where(Instance.state == state)) or 0


def preload_patients(session: Session, patients: Sequence[Patient], *, with_outputs: bool = False) -> Sequence[Patient]:
    """Eagerly load the rows that the histories of `patients` need, optionally `with_outputs`. Return `patients`."""
    results = [selectinload(Result.volumes), selectinload(Result.comparison), selectinload(Result.remeasurements)]
    outputs = _OUTPUT_LOADERS if with_outputs else ()
    exams = selectinload(Patient.exams).options(selectinload(Exam.results).options(*results), *outputs)
    searches = selectinload(Patient.searches).selectinload(Search.priors)
    query = select(Patient).options(exams, searches, selectinload(Patient.events), selectinload(Patient.aliases))
    records = patients
    while records:
        session.scalars(query.where(Patient.id.in_([record.id for record in records]))).all()
        records = [alias for record in records for alias in record.aliases]
    return patients


def list_latest_exams(session: Session, limit: int, state: ExamState | None) -> Sequence[Exam]:
    """Return the `limit` newest exams, only those in `state` if given, with their results and outputs loaded."""
    results = selectinload(Exam.results).selectinload(Result.volumes)
    query = select(Exam).options(results, *_OUTPUT_LOADERS, selectinload(Exam.patient))
    query = query.where(Exam.state == state) if state else query
    return session.scalars(query.order_by(Exam.id.desc()).limit(limit)).all()


def get_first_series_value(exams: Iterable[Exam], field: str) -> str:
    """Return the first non-empty `field` (birth date or sex) among the series of `exams`, in the order of arrival."""
    all_series = sorted((series for exam in exams for series in exam.series), key=lambda series: series.id)
    return next(filter(None, (getattr(series, field) for series in all_series)), "")
