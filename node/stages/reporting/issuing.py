"""Decides which of a patient's reports and notices are due, and stores them with their deliveries."""

import logging
from collections.abc import Sequence
from math import inf
from uuid import UUID

from db import queries
from db.states import FetchState, RemeasurementState, ReviewState
from db.tables import Exam, Result, Search, utc_now
from node.outputs.summary_reader import read_findings
from node.records.deliveries import create_deliveries, requires_acceptance
from node.records.history.patient_history import History, load_current_history
from node.records.state_machine import get_arrival_deadline, update_exam_state
from node.site import Site
from node.stages.reporting import reports
from node.stages.reporting.notices import build_notices, get_due_notice, is_last_sent_output_notice
from pipelines.quality.findings import FindingCode

logger = logging.getLogger(__name__)


def issue_outputs(site: Site, patient_id: int, revision: UUID) -> None:
    """Issue the notices and reports that are due for patient `patient_id`, unless `revision` is outdated.

    While a remeasurement is pending, outdated reports are cancelled and only notices are issued.
    """
    with site.database.begin_write() as session:
        if not (history := load_current_history(site, session, patient_id, revision)):
            return
        remeasurements = (row for exam in history.exams for result in exam.results for row in result.remeasurements)
        if is_remeasuring := any(row.state is RemeasurementState.PENDING for row in remeasurements):
            for exam in history.exams:
                reports.cancel_stale_deliveries(history, exam)
    if _issue_notices(site, history, revision) and not is_remeasuring:
        _issue_reports(site, patient_id, revision)


def _issue_reports(site: Site, patient_id: int, revision: UUID) -> None:
    """Issue the due reports. Files are written outside any transaction, and deleted if `revision` is then outdated."""
    with site.database.begin_write() as session:
        if not (history := load_current_history(site, session, patient_id, revision)):
            return
        searches = queries.list_searches(session, history.patient)
        for exam in history.exams:
            reports.cancel_stale_deliveries(history, exam)
            _update_result_flags(site, history, exam)
        delays_s = {exam: _get_report_delay_s(site, history, exam, searches) for exam in history.exams}
    for exam in (exam for exam, delay_s in delays_s.items() if delay_s <= 0):
        outputs = reports.write_report_outputs(site, history, exam, searches)
        with site.database.begin_write() as session:
            if not queries.get_patient_at_revision(session, patient_id, revision):
                directories = {output.directory for output in outputs} - {result.directory for result in exam.results}
                site.storage.delete_result_directories(directories)
                return
            stored_exam = session.get_one(Exam, exam.id)
            assert stored_exam.result
            for old_output in stored_exam.result.current_outputs:
                if old_output.kind in {output.kind for output in outputs}:
                    old_output.supersede()
            stored_exam.outputs += outputs
            stored_exam.result.outputs += outputs
            create_deliveries(site, stored_exam.result)
            session.flush()
            update_exam_state(site, stored_exam)
        logger.info("Exam %d has a report.", exam.id)
    if (delay_s := min((delay_s for delay_s in delays_s.values() if delay_s > 0), default=inf)) < inf:
        with site.database.begin_write() as session:
            if patient := queries.get_patient_at_revision(session, patient_id, revision):
                patient.schedule_comparison(delay_s)


def _issue_notices(site: Site, history: History, revision: UUID) -> bool:
    """Issue the notices that are due, and cancel those that no longer apply. Return False if the patient changed."""
    for exam in (exam for exam in history.exams if not exam.is_unfinished):
        due = get_due_notice(site, history.patient, exam)
        outdated_ids = [row.id for row in exam.current_notices if due is None or row.content_key != due.finding.code]
        notices = build_notices(site, exam, due) if due and due.destinations else []
        if not (notices or outdated_ids):
            continue
        with site.database.begin_write() as session:
            if not queries.get_patient_at_revision(session, history.patient.id, revision):
                return False
            if not (stored_exam := queries.get_exam_at_revision(session, exam.id, exam.revision)):
                continue  # the exam has changed; its completion schedules another comparison
            for output in stored_exam.outputs:
                is_retracted = notices and not output.is_notice and output.superseded_at is None
                if is_retracted or output.id in outdated_ids:  # a reinstated result is then resent
                    output.supersede()
            stored_exam.outputs += notices
            session.flush()
            update_exam_state(site, stored_exam)
        if notices:
            logger.info("Exam %d has a notice.", exam.id)
    return True


def _update_result_flags(site: Site, history: History, exam: Exam) -> None:
    """Update `is_for_pacs` and `awaits_review` on the result of `exam`, and then the exam's state."""
    if result := exam.result:
        are_all_finished = not any(other.is_unfinished for other in history.exams)
        is_contradicted = are_all_finished and reports.contradicts_sent_report(history, exam)
        if is_contradicted or (exam.trusted_result and is_last_sent_output_notice(exam)):
            result.is_for_pacs = True
        is_alarming = exam.id in history.assessments and history.assessments[exam.id].is_alarming
        is_reviewable = result.review is ReviewState.UNREVIEWED and any(row.is_for_pacs for row in exam.results)
        result.awaits_review = bool(history.get_open_findings(exam)) or (
            is_reviewable and (is_alarming or (result.is_for_pacs and requires_acceptance(site, result)))
        )
    update_exam_state(site, exam)


def _get_sequence_delay_s(site: Site, exam: Exam, result: Result) -> float:
    """Return the seconds for which a missing sequence may still arrive and supersede `result`."""
    if all(finding.code is not FindingCode.MISSING_SEQUENCE for finding in read_findings(result.summary)):
        return 0
    return (get_arrival_deadline(site, exam) - utc_now()).total_seconds()


def _get_report_delay_s(site: Site, history: History, exam: Exam, searches: Sequence[Search]) -> float:
    """Return the seconds until the report of `exam` is due, or infinity if that requires a change to the patient.

    A first report waits for priors up to `wait_for_priors_seconds`. A later version waits for all of them, so that only
    one is issued.
    """
    result = exam.result
    if not result or not reports.get_missing_output_kinds(site, history, exam) or requires_acceptance(site, result):
        return inf
    if not result.current_outputs and (remaining_s := _get_sequence_delay_s(site, exam, result)) > 0:
        return remaining_s
    pending = [search for search in searches if search.state is FetchState.PENDING]
    has_unfinished_prior = any(other.is_unfinished for other in history.exams[: history.exams.index(exam)])
    if result.current_outputs:
        return inf if pending or has_unfinished_prior else 0
    if has_unfinished_prior or any(not search.error_message for search in pending):
        return site.settings.delivery.wait_for_priors_seconds - (utc_now() - result.created_at).total_seconds()
    return 0
