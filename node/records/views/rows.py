"""Rows for an exam, a result and a lesion. A value that was not measured is None, never 0."""

from collections.abc import Sequence
from typing import Any

from db.states import FetchState
from db.tables import Exam, Patient, Result, Search
from node.outputs.uids import derive_lesion_uid
from node.records.history.patient_history import History, get_result_intervals, get_result_volumes
from pipelines.quality.alternatives import to_interval_fields
from pipelines.quality.findings import FindingRecord
from pipelines.response.assessment import REFERENCE_NAMES, Assessment
from pipelines.vocabulary import REPORTED_LABELS, TUMOUR_LABELS, Label

Row = dict[str, Any]

_CHANGE_PREFIXES = {
    (label, name): f"{label.name.lower()}_from_{name}" for label in reversed(TUMOUR_LABELS) for name in REFERENCE_NAMES
}
ASSESSMENT_COLUMNS: dict[str, type] = {
    **{f"{column}_{unit}": float for column in _CHANGE_PREFIXES.values() for unit in ("ml", "percent")},
    **dict.fromkeys(("previous_date", "baseline_date", "ce_nadir_date", "ne_nadir_date"), str),
    "baseline_is_assumed": bool,
    **dict.fromkeys(("suggestion", "suggestion_reason", "progression_date", "best_response", "disease"), str),
    **dict.fromkeys(("volumetric_suggestion", "volumetric_reason"), str),
    "flags": list,
}
VOLUME_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("date", "study_instance_uid"), str),
    **dict.fromkeys(("ce_ml", "ne_ml", "core_ml", "cavity_ml", "brain_ml"), float),
    "exam": int,
    **dict.fromkeys(("state", "model", "model_fingerprint"), str),
    "warnings": list,
    **dict.fromkeys(("folder", "review"), str),
    "is_corrected": bool,
    **ASSESSMENT_COLUMNS,
    "needs_review": bool,
    "findings": FindingRecord,
    **dict.fromkeys((key for label in REPORTED_LABELS for key in label.interval_keys), float),
}
# An exported table omits the result directory.
PORTABLE_COLUMNS = {column: column_type for column, column_type in VOLUME_COLUMNS.items() if column != "folder"}
LESION_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("lesion", "tracking_uid", "side", "change"), str),
    **dict.fromkeys(("volume_ml", "previous_ml", "long_mm", "short_mm"), float),
    "is_measurable": bool,
}


def get_volume_fields(result: Result | None) -> Row:
    """Return the volume of each reported label in `result`, or None for each if there is no result."""
    volumes_ml = get_result_volumes(result) if result else {}
    return {label.volume_key: volumes_ml.get(label) for label in REPORTED_LABELS}


def build_volume_row(history: History, exam: Exam) -> Row:
    """Return the `PORTABLE_COLUMNS` of `exam`. The result directory is omitted, because it depends on the site."""
    result = exam.trusted_result
    summary, findings = result and result.summary, history.get_findings(exam)
    return {
        "date": exam.date and (exam.date + history.date_shift).isoformat(),
        "study_instance_uid": summary and summary.study_instance_uid,
        **get_volume_fields(result),
        "brain_ml": summary and summary.brain_ml,
        "exam": exam.id,
        "state": exam.state,
        "model": summary and summary.models["tumour"].name,
        "model_fingerprint": result and result.model,
        "warnings": [finding.message for finding in findings],
        "review": exam.result and exam.result.review,
        "is_corrected": result and bool(result.author),
        **build_assessment_row(history, exam),
        "needs_review": bool(history.get_open_findings(exam)),
        "findings": [finding.to_record() for finding in findings],
        **to_interval_fields(get_result_intervals(result) if result else {}, REPORTED_LABELS),
    }


def build_assessment_row(history: History, exam: Exam) -> Row:
    """Return the `ASSESSMENT_COLUMNS` of `exam`."""
    flags = [finding.message for finding in history.get_comparison_findings(exam)]
    row: Row = dict.fromkeys(ASSESSMENT_COLUMNS) | {"flags": flags}
    if (assessment := history.assessments.get(exam.id)) is None:
        return row
    for (label, reference), change in assessment.changes.items():
        prefix = _CHANGE_PREFIXES[label, reference]
        row |= {f"{prefix}_ml": change.delta_ml, f"{prefix}_percent": change.percent}
        date_column = f"{label.name.lower()}_nadir_date" if reference == "nadir" else f"{reference}_date"
        row[date_column] = str(change.reference.date)
    progression_date = assessment.rano.progression_date
    return row | {
        "baseline_is_assumed": assessment.baseline_is_assumed if row["baseline_date"] else None,
        "suggestion": assessment.rano.label,
        "suggestion_reason": assessment.rano.reason,
        "progression_date": progression_date and progression_date.isoformat(),
        "best_response": assessment.best_response,
        "disease": assessment.disease,
        "volumetric_suggestion": assessment.volumetric.label,
        "volumetric_reason": assessment.volumetric.reason,
    }


def build_assessment_record(history: History, exam: Exam) -> Row:
    """Return the assessment of `exam` with the result ID, volumes and rules that a later reader needs to trace it."""
    result = exam.trusted_result
    rules = history.rules.model_dump(mode="json")
    fields = get_volume_fields(result) | build_assessment_row(history, exam)
    return {"result": result and result.id, **fields, "rules": rules}


def build_lesion_rows(history: History, exam: Exam, label: Label = Label.CE) -> list[Row]:
    """Return one row for each tracked lesion of `label` in `exam`."""
    assessment = history.assessments.get(exam.id)
    fields = ("volume_ml", "previous_ml", "long_mm", "short_mm", "is_measurable", "centre_lps")
    lesions = assessment and (assessment.visit.lesions if label is Label.CE else assessment.visit.ne_lesions)
    return [
        {
            "lesion": lesion.name,
            "tracking_uid": derive_lesion_uid(lesion, history.patient.tracking_key),
            "side": lesion.side or None,
            "change": lesion.status_text,
            **{field: getattr(lesion, field) for field in fields},
        }
        for lesion in lesions or ()
    ]


def format_report_sentence(assessment: Assessment) -> str:
    """Return `assessment` as text to paste into the radiology report."""
    parts = []
    for label, name in {Label.CE: "enhancing tumour", Label.NE: "non-enhancing abnormality"}.items():
        if (volume_ml := assessment.visit.volumes_ml.get(label)) is not None:
            changes = {change.reference.date: change for key, change in assessment.changes.items() if key[0] is label}
            change_texts = (changes[date].format_text() for date in sorted(changes, reverse=True))
            parts.append(f"{name} {volume_ml:.2f} mL" + (f" ({', '.join(change_texts)})" if changes else ""))
    is_verified = assessment.visit.is_accepted and not assessment.needs_review
    review = "accepted by a reader" if is_verified else "unverified" if assessment.needs_review else "not reviewed"
    notes = dict.fromkeys([*(finding.message for finding in assessment.open_findings), *assessment.rano.flags])
    return (
        f"Automated volumetry of {assessment.visit.date} (research use, {review}): {'; '.join(parts)}. "
        f"Imaging-only suggestion by RANO 2.0: {assessment.rano.label}."
    ) + "".join(f" {note}" for note in notes)


def format_search_notes(searches: Sequence[Search]) -> list[str]:
    """Return the notes on missing priors from the last of `searches` for each patient ID and issuer."""
    notes = []
    for search in {(search.dicom_id, search.issuer or ""): search for search in searches}.values():
        if search.error_message:
            notes.append(f"Earlier exams may be missing, as the archive failed. {search.error_message}")
        elif search.state is FetchState.PENDING:
            notes.append("Earlier exams are still being retrieved.")
        notes += [search.note] if search.note else []
    return notes


def build_event_rows(history: History) -> list[Row]:
    """Return one row for each event of `history`, in date order."""
    return [
        {"number": event.id, "date": event.date, "event": event.kind, "value": event.value}
        for event in history.stored_events
    ]


def build_patient_row(patient: Patient) -> Row:
    """Return the IDs and the display name of `patient`."""
    name = " ".join(patient.name.split("=")[0].replace("^", " ").split())
    return {"patient": patient.id, "patient_id": patient.dicom_id, "issuer": patient.issuer, "name": name}
