"""The rows of the worklist, and the content of the exam page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from db import queries
from db.states import Attention, DeliveryState, ExamState, InstanceState, ReviewState
from db.tables import Exam, Instance, Patient, Proposal, Result
from node.outputs.summary_reader import read_findings
from node.records.history.patient_history import History
from node.records.lookup import get_patient_by_id
from node.records.views.listings import build_exam_row
from node.records.views.rows import Row, build_lesion_rows, build_patient_row, build_volume_row, get_volume_fields
from node.settings.output_kinds import OutputKind
from node.site import Site
from pipelines.vocabulary import Label


@dataclass(frozen=True)
class WorklistFilters:
    """The criteria of `find_exams`. An empty criterion matches all exams."""

    search: str = ""
    """A substring of a patient's ID or name, or an exam ID."""
    state: ExamState | None = None
    review: ReviewState | None = None
    needs_attention: bool = False
    patient: int | None = None


def find_exams(
    session: Session, filters: WorklistFilters, limit: int, *, offset: int = 0, after: int | None = None
) -> Sequence[Exam]:
    """Return up to `limit` exams that match `filters`, from `offset`, by descending attention and then newest first.

    If `after` is given, return the exams with higher IDs in ID order instead, which is stable under concurrent changes.
    """
    query = select(Exam)
    if search := filters.search.strip():
        matches_name = func.replace(Patient.name, "^", " ").icontains(search.replace("^", " "), autoescape=True)
        patients = select(Patient.id).where(or_(Patient.dicom_id.icontains(search, autoescape=True), matches_name))
        exam_id = int(search) if search.isdecimal() and len(search) < 10 else 0
        query = query.where(or_(Exam.patient_id.in_(patients), Exam.id == exam_id))
    if filters.patient:
        records = get_patient_by_id(session, filters.patient).records
        query = query.where(Exam.patient_id.in_([record.id for record in records]))
    if filters.state:
        query = query.where(Exam.state == filters.state)
    if filters.review:
        query = query.where(Exam.results.any((Result.review == filters.review) & Result.superseded_at.is_(None)))
    if filters.needs_attention:
        query = query.where(Exam.attention > Attention.IN_PROGRESS)
    if after is None:
        return session.scalars(query.order_by(Exam.attention.desc(), Exam.id.desc()).offset(offset).limit(limit)).all()
    return session.scalars(query.where(Exam.id > after).order_by(Exam.id).limit(limit)).all()


def load_histories(site: Site, session: Session, exams: Sequence[Exam]) -> dict[Exam, History]:
    """Return the history of the patient of each of `exams`, with its outputs loaded."""
    records = session.scalars(select(Patient).where(Patient.id.in_({exam.patient_id for exam in exams}))).all()
    patients = queries.preload_patients(session, list({record.root_patient for record in records}), with_outputs=True)
    histories = {patient: History(patient, site.settings.response) for patient in patients}
    return {exam: histories[exam.patient.root_patient] for exam in exams}


def build_worklist_row(history: History, exam: Exam) -> Row:
    """Return the volume row of `exam` with its patient, required action, headline and delivery counts."""
    deliveries, assessment = exam.deliveries, history.assessments.get(exam.id)
    return {
        **build_volume_row(history, exam),
        **build_patient_row(history.patient),
        "reason": exam.reason,
        "needs": Attention(exam.attention).required_action,
        "result": exam.result and exam.result.id,
        "review_token": history.get_review_token(exam),
        "headline": assessment.headline if assessment else None,
        "tone": assessment.tone if assessment else "neutral",
        "delivered": sum(delivery.state is DeliveryState.DELIVERED for delivery in deliveries),
        "to_deliver": len(deliveries),
    }


def get_exam_details(session: Session, history: History, exam: Exam) -> Row:
    """Return the worklist row of `exam` with its series, deliveries, lesions, results and open proposals."""
    in_use = Instance.series_id.in_([series.id for series in exam.series]), Instance.state == InstanceState.IN_USE
    counts = session.execute(select(Instance.series_id, func.count()).where(*in_use).group_by(Instance.series_id))
    image_counts, exam_row = dict(counts.all()), build_exam_row(exam)
    return build_worklist_row(history, exam) | {
        "series": [
            row | {"series": series.id, "images": image_counts.get(series.id, 0)}
            for series, row in zip(exam.series, exam_row["series"], strict=True)
        ],
        "deliveries": exam_row["deliveries"],
        "lesions": build_lesion_rows(history, exam),
        "ne_lesions": build_lesion_rows(history, exam, Label.NE),
        "results": [build_result_row(result) for result in exam.results],
        "proposals": [build_proposal_row(proposal) for proposal in exam.open_proposals],
    }


def build_result_row(result: Result) -> Row:
    """Return the volumes, origin and review state of `result`."""
    return {
        "result": result.id,
        "exam": result.exam_id,
        **get_volume_fields(result),
        "model_fingerprint": result.model,
        "correction": result.summary.correction,
        "author": result.author or None,
        "reviewer": result.reviewer or None,
        **{field: getattr(result, field) for field in ("review", "reviewed_at", "created_at", "superseded_at")},
    }


def get_result_details(site: Site, history: History, result: Result) -> Row:
    """Return the row of `result` with its files and findings. An untrusted result has only its stored findings."""
    is_current = result is result.exam.trusted_result
    findings = history.get_findings(result.exam) if is_current else read_findings(result.summary)
    return build_result_row(result) | {
        "files": list(get_result_files(site, result)),
        "findings": [finding.to_record() for finding in findings],
        "needs_review": is_current and bool(history.get_open_findings(result.exam)),
    }


def build_proposal_row(proposal: Proposal) -> Row:
    """Return the origin of `proposal`, and its volumes beside those of the current result."""
    current_ml = get_volume_fields(proposal.exam.result)
    return {
        "proposal": proposal.id,
        "result": proposal.result_id,
        "origin": proposal.origin,
        "problem": proposal.blocking_reason,
        "created_at": proposal.created_at,
        "volumes": [
            {"label": key.removesuffix("_ml").upper(), "before_ml": current_ml[key], "after_ml": volume_ml}
            for key, volume_ml in proposal.volumes_ml.items()
            if current_ml[key] is not None
        ],
    }


def get_result_files(site: Site, result: Result) -> dict[str, Path]:
    """Return the files of `result` by name. The report is the latest issued, or else the single-exam report."""
    files = {path.name: path for path in sorted((site.storage.results / result.directory).glob("*"))}
    for output in result.outputs:
        if output.kind not in (OutputKind.SEG, OutputKind.CONTOURS):
            paths = OutputKind(output.kind).list_files(site.storage.results / output.directory)
            files |= {f"{output.kind}.dcm": path for path in paths}
    return files
