"""Compares a patient's exams after any change to the patient, and records the assessments."""

from dataclasses import asdict
from itertools import count
from uuid import UUID

from db import queries
from db.documents import RemeasurementConditions
from db.states import RemeasurementState
from db.tables import Assessment, Patient, Remeasurement, Result
from node.records.history.acceptance import ALL_LESIONS_KEY, is_implicit_acceptance
from node.records.history.patient_history import History, load_current_history
from node.records.reruns import rerun_outdated_exams
from node.records.state_machine import mark_comparison_failed, update_exam_state
from node.records.views.rows import build_assessment_record
from node.site import Site
from node.stages.followup.coverage import check_coverage
from node.stages.followup.lesion_tracking import compute_comparisons
from pipelines.vocabulary import Label

_RETRY_DELAY_S = 3600


def compare_exams(site: Site, patient_id: int, revision: UUID) -> None:
    """Check coverage, track lesions and record assessments for patient `patient_id`.

    Images are read outside any transaction, and nothing is stored once `revision` is outdated. If remeasurements are
    needed, they are only requested; each one that finishes schedules another comparison.
    """
    with site.database.begin_write() as session:
        if not (history := load_current_history(site, session, patient_id, revision)):
            return
        rerun_outdated_exams(site, history.exams)
    checks = check_coverage(site, history.exams)
    with site.database.begin_write() as session:
        if not (history := load_current_history(site, session, patient_id, revision)):
            return
        for check in checks:
            result = session.get_one(Result, check.result_id)
            result.coverage_basis, result.coverage_error = check.basis, check.error
            update_exam_state(site, result.exam)
        if _request_remeasurements(history):
            return
    _store_comparisons(site, history, revision)
    with site.database.begin_write() as session:
        if history := load_current_history(site, session, patient_id, revision):
            _record_assessments(_resolve_implicit_acceptances(history))


def record_comparison_failure(site: Site, patient_id: int, reason: str) -> None:
    """Schedule another comparison of patient `patient_id`, and show `reason` on each exam that waits for it."""
    with site.database.begin_write() as session:
        if patient := session.get(Patient, patient_id):
            patient.schedule_comparison(delay_s=_RETRY_DELAY_S)
            for exam in patient.all_exams:
                mark_comparison_failed(exam, reason)


def _request_remeasurements(history: History) -> bool:
    """Add the rows that `history` needs, and delete pending rows that it does not. Return whether any is pending."""
    required = {
        (member.entry.result, member.required_conditions.key): member.required_conditions
        for members in history.groups.values()
        for member in members
        if member.required_conditions
    }
    is_pending = False
    for result in (result for exam in history.exams for result in exam.results):
        for row in list(result.remeasurements):
            if required.pop((result, row.key), None):
                is_pending |= row.state is RemeasurementState.PENDING
            elif row.state is RemeasurementState.PENDING:
                result.remeasurements.remove(row)
    for (result, key), conditions in required.items():
        fields = asdict(conditions) | {"sequences": sorted(conditions.sequences)}
        result.remeasurements.append(Remeasurement(key=key, conditions=RemeasurementConditions.model_validate(fields)))
    return is_pending or bool(required)


def _store_comparisons(site: Site, history: History, revision: UUID) -> None:
    patient = history.patient
    counters = {Label.CE: count(patient.last_lesion_number + 1), Label.NE: count(patient.last_ne_lesion_number + 1)}
    comparisons = compute_comparisons(site, history, counters)
    with site.database.begin_write() as session:
        if not (stored_patient := queries.get_patient_at_revision(session, patient.id, revision)):
            return
        stored_patient.last_lesion_number = next(counters[Label.CE]) - 1
        stored_patient.last_ne_lesion_number = next(counters[Label.NE]) - 1
        for comparison in comparisons:
            session.merge(comparison)


def _resolve_implicit_acceptances(history: History) -> History:
    """Replace each acceptance that names no lesion with the keys of the lesions that are new now."""
    for entry in history.chain.values():
        if not is_implicit_acceptance(result := entry.result) or not history.get_comparison(entry.exam.id):
            continue
        covered_keys = history.get_implicit_lesion_keys(result)
        result.accepted_findings = [key for key in result.accepted_findings or () if key != ALL_LESIONS_KEY]
        review_keys = History(history.patient, history.rules).get_review_keys(entry.exam)
        result.accepted_findings = sorted({*result.accepted_findings, *covered_keys.intersection(review_keys)})
        history = History(history.patient, history.rules)
    return history


def _record_assessments(history: History) -> None:
    for exam in history.exams:
        if exam.id in history.assessments and (exam.trusted_result or exam.assessments):
            content = build_assessment_record(history, exam)
            if not exam.assessments or exam.assessments[-1].content != content:
                exam.assessments.append(Assessment(version=len(exam.assessments) + 1, content=content))
