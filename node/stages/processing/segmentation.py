"""Segments a queued exam and stores the result."""

import hashlib
import logging
from collections.abc import Iterable
from uuid import UUID

from db import queries
from db.states import RemeasurementState
from db.tables import Exam, Result, utc_now
from node.models.selection import select_inputs
from node.outputs.summary_reader import read_findings
from node.records import state_machine
from node.records.headers import get_exam_preferences, list_image_hashes, read_exams
from node.records.results import create_result_row
from node.site import Site
from node.stages.processing.jobs import ModelRunner, SegmentationJob
from pipelines.dicom.series import Stack
from pipelines.errors import TryAgainError, UnusableInputError
from pipelines.quality.findings import FindingCode, QualityFinding
from pipelines.quality.policy import QualityError, needs_review
from pipelines.quality.sequences import check_missing_sequences
from pipelines.vocabulary import Role

logger = logging.getLogger(__name__)


def segment_exam(site: Site, runner: ModelRunner, exam_id: int, revision: UUID) -> None:
    """Run the models on exam `exam_id` through `runner` and store the result, unless `revision` is outdated.

    The call is idempotent: an existing result from the same images is kept. A reader's correction is never replaced.
    """
    with site.database.begin_write() as session:
        if (exam := queries.get_unfinished_exam(session, exam_id, revision)) is None:
            return
        state_machine.mark_processing(exam)
        image_hashes, is_corrected = list_image_hashes(session, [exam]), exam.has_correction
        may_reuse = is_corrected or not exam.is_rerun_requested
        reusable_sha256 = exam.result.inputs_sha256 if exam.result and may_reuse else None
        stored_findings = read_findings(exam.result.summary) if exam.result else ()
        tracking_key, preferences = exam.patient.root_patient.tracking_key, get_exam_preferences(site, exam)
    (dicom_exam,) = read_exams(site, image_hashes, preferences)
    model, stacks = select_inputs(site.settings.models, dicom_exam)
    findings = tuple(check_missing_sequences(model.missing_roles, dicom_exam.selection))
    if not is_corrected and _has_unidentified_sequence(findings) != _has_unidentified_sequence(stored_findings):
        reusable_sha256 = None  # an unused series was added or removed, which changes the findings but not the inputs
    inputs_sha256, result = _hash_inputs(stacks), None
    with site.storage.create_workspace() as workspace:
        try:
            if inputs_sha256 != reusable_sha256 and is_corrected:
                raise UnusableInputError(
                    "Its images have changed since a reader corrected its result. Choose the earlier series again to "
                    "keep the correction, or reject it to have a new result made."
                )
            if inputs_sha256 != reusable_sha256:
                logger.info("Exam %d is being processed.", exam_id)
                summary = runner.segment(SegmentationJob(dicom_exam, model.name, workspace, tracking_key, findings))
                result = create_result_row(site, summary, inputs_sha256, site.storage.publish_workspace(workspace))
        except (UnusableInputError, TryAgainError) as error:
            with site.database.begin_write() as session:
                if exam := queries.get_unfinished_exam(session, exam_id, revision):
                    _record_error(site, exam, error, is_incomplete=bool(model.missing_roles))
            return
    with site.database.begin_write() as session:
        if exam := queries.get_unfinished_exam(session, exam_id, revision):
            _store_result(site, exam, result)
            return
    # The revision is outdated: images arrived during the job, or another worker took over.
    site.storage.delete_result_directories([result.directory] if result else [])


def _record_error(site: Site, exam: Exam, error: UnusableInputError | TryAgainError, *, is_incomplete: bool) -> None:
    code = error.finding.code if isinstance(error, QualityError) else FindingCode.UNUSABLE_INPUT
    if isinstance(error, TryAgainError):
        state_machine.record_interruption(exam, str(error))
    elif is_incomplete:
        state_machine.hold_after_deadline(site, exam, str(error), code)
    else:
        state_machine.hold_exam(exam, str(error), code)


def _has_unidentified_sequence(findings: Iterable[QualityFinding]) -> bool:
    return needs_review(finding for finding in findings if finding.code is FindingCode.MISSING_SEQUENCE)


def _hash_inputs(stacks: dict[Role, Stack]) -> str:
    names = [f"{role} {instance.path.name}" for role, stack in stacks.items() for instance in stack.instances]
    return hashlib.sha256("\n".join(names).encode()).hexdigest()


def _delete_failed_remeasurements(exam: Exam) -> None:
    """Delete the failed remeasurements of the patient of `exam`, so that each new result has them retried."""
    for result in (result for other in exam.patient.all_exams for result in other.results):
        result.remeasurements = [row for row in result.remeasurements if row.state is not RemeasurementState.FAILED]


def _store_result(site: Site, exam: Exam, result: Result | None) -> None:
    """Make `result` the current result of `exam`, or keep the existing one if it is None, and mark `exam` processed."""
    if result:
        if old := exam.result:
            old.supersede()
            keys = {"ce_ml", "ne_ml", "lesions"}
            if not old.author and old.summary.to_json(keys) == result.summary.to_json(keys):
                result.review, result.reviewer, result.reviewed_at = old.review, old.reviewer, old.reviewed_at
                result.accepted_findings = old.accepted_findings
        result.is_for_pacs = not exam.is_background
        exam.results.append(result)
        _delete_failed_remeasurements(exam)
        logger.info("Exam %d has a result.", exam.id)
    assert exam.result
    state_machine.mark_processed(exam)
    for delivery in exam.pending_deliveries:  # they were suspended during the hold
        if delivery.output.is_notice:
            delivery.output.supersede()  # it is issued again if it still applies
        else:
            delivery.due_at = utc_now()
    sources = {source.series_instance_uid: (role, source.reason) for role, source in exam.result.summary.series.items()}
    for series in exam.series:  # pixel data can override the header roles, and a model may omit sequences
        series.selected = series.series_instance_uid in sources
        series.role, series.reason = sources.get(series.series_instance_uid, (series.role, series.reason))
    state_machine.update_exam_state(site, exam)
    exam.patient.schedule_comparison()
