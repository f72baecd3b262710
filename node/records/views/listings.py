"""A patient's volume history, and the lists of exams, site notes and audit entries."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from db import queries
from db.states import ExamState, FetchState, InstanceState
from db.tables import AuditEntry, Exam, Patient, Search
from node.records.history.patient_history import History, load_history
from node.records.lookup import find_patient
from node.records.views import rows
from node.records.views.rows import Row
from node.site import Site
from pipelines.vocabulary import Label

_UNUSED_INSTANCES = {
    InstanceState.DAMAGED: "Received but damaged, so kept and not used (the log names the files)",
    InstanceState.SET_ASIDE: "Kept and not used, as they are second copies or not MR images",
    InstanceState.OTHER_BODY_PART: "MR images of other body parts, set aside",
    InstanceState.REJECTED: "Not used, as PACS has rejected them",
}


@dataclass(frozen=True)
class VolumeHistory:
    """The volume rows of a patient's exams, and the gaps among them."""

    rows: list[Row]
    gaps: list[str]
    """A sentence for each exam without volumes, and for missing priors. Neither becomes a row of zeros."""
    history: History


def load_volume_history(site: Site, patient_id: str, issuer: str | None) -> VolumeHistory:
    """Return the volume history of the patient with `patient_id` and `issuer`, read in a new transaction."""
    with site.database.begin_read() as session:
        history = load_history(site, session, find_patient(session, patient_id, issuer))
        volume_rows, gaps = [], rows.format_search_notes(queries.list_searches(session, history.patient))
        for exam in history.exams:
            if result := exam.trusted_result:
                extras: Row = {"folder": site.storage.results / result.directory}
                extras["lesions"] = rows.build_lesion_rows(history, exam)
                extras["ne_lesions"] = rows.build_lesion_rows(history, exam, Label.NE)
                volume_rows.append(rows.build_volume_row(history, exam) | extras)
            else:
                exam_date = exam.date or "unknown date"
                gaps.append(f"Exam {exam.id} of {exam_date} has no volumes: it is {exam.state}. {exam.reason}".strip())
        return VolumeHistory(volume_rows, gaps, history)


def get_patient_details(session: Session, history: History) -> Row:
    """Return the identity, events, volumes, search notes and report sentence of the patient of `history`."""
    patient_row = rows.build_patient_row(history.patient)
    measured_exams = (exam for exam in history.exams if exam.trusted_result)
    latest = next(reversed(history.assessments.values()), None)
    return patient_row | {
        "other_ids": [record.title for record in history.patient.records[1:]],
        "events": rows.build_event_rows(history),
        "volumes": [patient_row | rows.build_volume_row(history, exam) for exam in measured_exams],
        "notes": rows.format_search_notes(queries.list_searches(session, history.patient)),
        "sentence": rows.format_report_sentence(latest) if latest and latest.visit.volumes_ml else None,
    }


def list_exam_rows(site: Site, limit: int, state: ExamState | None) -> list[Row]:
    """Return the rows of the `limit` newest exams, only those in `state` if given."""
    with site.database.begin_read() as session:
        return [build_exam_row(exam) for exam in queries.list_latest_exams(session, limit, state)]


def list_site_notes(site: Site, *, errors_only: bool = False) -> list[str]:
    """Return notes on unused objects and failed searches. With `errors_only`, only damaged objects are counted."""
    with site.database.begin_read() as session:
        states = (InstanceState.DAMAGED,) if errors_only else _UNUSED_INSTANCES
        notes = {_UNUSED_INSTANCES[state]: queries.count_instances(session, state) for state in states}
        recent_searches = session.scalars(select(Search).order_by(Search.id.desc()).limit(20)).all()
    searches = {search.dicom_id: search for search in reversed(recent_searches)}.values()
    status_texts = {FetchState.FAILED: "given up", FetchState.PENDING: "to be tried again"}
    errors = [
        f'Priors of "{search.dicom_id}", {status_texts[search.state]}: {search.error_message}'
        for search in searches
        if search.error_message
    ]
    return [*(f"{note}: {count}." for note, count in notes.items() if count), *errors]


def build_exam_row(exam: Exam) -> Row:
    """Return the state, volumes, series and deliveries of `exam`."""
    series_fields = ("study_instance_uid", "series_instance_uid", "description", "role", "selected", "reason")
    delivery_fields = ("destination", "kind", "sop_instance_uid", "state", "attempts", "status", "detail")
    return {
        "exam": exam.id,
        "patient_id": exam.patient.dicom_id,
        "issuer": exam.patient.issuer,
        "date": exam.date,
        "state": exam.state,
        "reason": exam.reason,
        **rows.get_volume_fields(exam.trusted_result),
        "review": exam.result and exam.result.review,
        "series": [{field: getattr(series, field) for field in series_fields} for series in exam.series],
        "deliveries": [{field: getattr(delivery, field) for field in delivery_fields} for delivery in exam.deliveries],
    }


def list_audit_rows(session: Session, patient: Patient | None, limit: int, before: int | None) -> list[Row]:
    """Return the `limit` newest audit entries, restricted to `patient` and to IDs below `before` if given."""
    query = select(AuditEntry, Patient.dicom_id).outerjoin(Patient).order_by(AuditEntry.id.desc()).limit(limit)
    query = query.where(AuditEntry.patient_id.in_([record.id for record in patient.records])) if patient else query
    return [
        {"number": entry.id, "at": entry.recorded_at.replace(microsecond=0), "patient_id": dicom_id}
        | {field: getattr(entry, field) for field in ("actor", "action", "detail")}
        for entry, dicom_id in session.execute(query.where(AuditEntry.id < before) if before else query)
    ]
