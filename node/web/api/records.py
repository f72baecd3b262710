"""Read-only API routes for patients, exams and results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from sqlalchemy import select
from sqlalchemy.orm import Session

from db.states import ExamState, ReviewState
from db.tables import Exam, Patient
from node.records.history.patient_history import load_history
from node.records.lookup import get_exam_by_id, get_patient_by_id, get_result_by_id
from node.records.views import worklist
from node.records.views.cohort import ExportSubject
from node.records.views.listings import get_patient_details
from node.records.views.rows import Row, build_patient_row
from node.records.views.worklist import WorklistFilters, find_exams, load_histories
from node.site import Site
from node.web.access_log import record_access
from node.web.api import schemas
from node.web.api.schemas import Cursor, Limit, Page, PatientFilter, RowId, ShortText
from node.web.guard import Viewer

router = APIRouter(tags=["records"])


def _build_page(items: list[Row], rows: Sequence[Exam | Patient], limit: int) -> Row:
    return {"items": items, "next": rows[-1].id if len(rows) == limit else None}


@router.get("/patients", response_model=Page[schemas.Patient])
def list_patients(
    site: Viewer, patient_id: Annotated[ShortText | None, Query()] = None, after: Cursor = 0, limit: Limit = 100
) -> Row:
    """List patients. `patient_id` is the exact ID in the DICOM header; a merged ID finds the merged patient."""
    query = select(Patient).where(Patient.id > after).order_by(Patient.id).limit(limit)
    condition = Patient.merged_into_id.is_(None) if patient_id is None else Patient.dicom_id == patient_id.strip()
    with site.database.begin_read() as session:
        patients = session.scalars(query.where(condition)).all()
        items = [build_patient_row(root) for root in dict.fromkeys(patient.root_patient for patient in patients)]
    record_access(site, "list of patients", (item["patient"] for item in items))
    return _build_page(items, patients, limit)


@router.get("/patients/{patient}", response_model=schemas.PatientDetails)
def get_patient(site: Viewer, patient: RowId) -> Row:
    """Return `patient` with its events and volumes."""
    with site.database.begin_read() as session:
        details = get_patient_details(session, load_history(site, session, get_patient_by_id(session, patient)))
    record_access(site, "patient", [details["patient"]])
    return details


@contextmanager
def _load_subjects(
    site: Site, resource: str, find_matches: Callable[[Session], Sequence[Exam]]
) -> Iterator[tuple[Session, dict[Exam, ExportSubject]]]:
    """Yield a session and the subject of each exam from `find_matches`, then audit the access to `resource`."""
    with site.database.begin_read() as session:
        histories = load_histories(site, session, find_matches(session))
        yield session, {exam: ExportSubject(history, None) for exam, history in histories.items()}
    record_access(site, resource, (history.patient.id for history in histories.values()))


@router.get("/volumes", response_model=Page[schemas.VolumeRow])
def list_volumes(site: Viewer, patient: PatientFilter = None, after: Cursor = 0, limit: Limit = 500) -> Row:
    """List one row per exam, ordered by exam number. An exam without a valid result has null volumes."""
    find_matches = partial(find_exams, filters=WorklistFilters(patient=patient), limit=limit, after=after)
    with _load_subjects(site, "volumes", find_matches) as (_, subjects):
        return _build_page([subject.to_exam_row(exam) for exam, subject in subjects.items()], list(subjects), limit)


@router.get("/lesions", response_model=Page[schemas.LesionRow])
def list_lesions(site: Viewer, patient: PatientFilter = None, after: Cursor = 0, limit: Limit = 500) -> Row:
    """List one row per CE lesion and exam. `limit` counts exams, so a page before the last can be empty."""
    find_matches = partial(find_exams, filters=WorklistFilters(patient=patient), limit=limit, after=after)
    with _load_subjects(site, "lesions", find_matches) as (_, subjects):
        rows = [row for exam, subject in subjects.items() for row in subject.to_lesion_rows(exam)]
        return _build_page(rows, list(subjects), limit)


@router.get("/exams", response_model=Page[schemas.Exam])
def list_exams(
    site: Viewer,
    search: Annotated[ShortText, Query(description="A part of a patient's ID or name.")] = "",
    state: ExamState | None = None,
    review: ReviewState | None = None,
    needs_person: bool = False,
    patient: PatientFilter = None,
    after: Cursor = 0,
    limit: Limit = 100,
) -> Row:
    """List the exams that match the filters."""
    filters = WorklistFilters(search, state, review, needs_person, patient)
    find_matches = partial(find_exams, filters=filters, limit=limit, after=after)
    with _load_subjects(site, "worklist", find_matches) as (_, subjects):
        rows = [worklist.build_worklist_row(subject.history, exam) for exam, subject in subjects.items()]
        return _build_page(rows, list(subjects), limit)


@router.get("/exams/{exam}", response_model=schemas.ExamDetails)
def get_exam(site: Viewer, exam: RowId) -> Row:
    """Return `exam` with its series, lesions, results and deliveries."""
    with _load_subjects(site, f"exam {exam}", lambda session: [get_exam_by_id(session, exam)]) as (session, subjects):
        ((row, subject),) = subjects.items()
        return worklist.get_exam_details(session, subject.history, row)


@router.get("/exams/{exam}/assessments", response_model=list[schemas.AssessmentVersion])
def list_assessments(site: Viewer, exam: RowId) -> list[Row]:
    """List every version of the assessment of `exam`, with the rules that applied."""
    with site.database.begin_read() as session:
        row = get_exam_by_id(session, exam)
        keys = "version", "created_at", "content"
        versions = [{key: getattr(assessment, key) for key in keys} for assessment in row.assessments]
    record_access(site, f"exam {exam}", [row.patient_id])
    return versions


@router.get("/results/{result}", response_model=schemas.ResultDetails)
def get_result(site: Viewer, result: RowId) -> Row:
    """Return `result` with its findings and file names."""
    with site.database.begin_read() as session:
        row = get_result_by_id(session, result)
        details = worklist.get_result_details(site, load_history(site, session, row.exam.patient), row)
        patient_id = row.exam.patient_id
    record_access(site, f"exam {row.exam_id}", [patient_id])
    return details
