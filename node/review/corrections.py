"""Corrections: a reader's edited labels are stored as a new result."""

from dataclasses import replace

import numpy as np

from db.documents import ResultOrigin
from db.states import ReviewState
from db.tables import Proposal, Result
from node.outputs.aligned_images import write_aligned_images
from node.outputs.files import LABELS_FILE, get_aligned_filename
from node.outputs.result import write_result_files
from node.outputs.summary_reader import read_volumes
from node.records.headers import read_stacks
from node.records.history.acceptance import ALL_LESIONS_KEY
from node.records.history.patient_history import load_history
from node.records.result_files import load_segmentation
from node.records.results import create_result_row, record_review_decision
from node.records.state_machine import update_exam_state
from node.review.decisions import check_review_token, get_current_result
from node.settings.output_kinds import OutputKind
from node.site import Site
from pipelines.dicom.series import Stack
from pipelines.errors import ConflictError, NotFoundError, UnusableInputError
from pipelines.imaging.nifti import read_nifti
from pipelines.imaging.resampling import regrid_labels
from pipelines.imaging.volume import Grid, Volume
from pipelines.measurement.lesions import find_components
from pipelines.quality.findings import FindingCode
from pipelines.quality.gates import check_volumes
from pipelines.segmentation_result import compute_label_volumes
from pipelines.stopwatch import Stopwatch
from pipelines.vocabulary import Label, Role, get_reference_role


def relabel_lesion(site: Site, result_id: int, name: str, label: Label | None, review_token: str | None = None) -> int:
    """Set the lesion `name` to `label`, or remove it if `label` is None. Return the ID of the new result."""
    with site.database.begin_read() as session:
        result = _require_images(get_current_result(session, result_id))
        assessment = load_history(site, session, result.exam.patient).assessments.get(result.exam_id)
    if assessment is None or assessment.visit.lesions is None:
        raise ConflictError("The result's lesions are not numbered yet. Try again shortly.")
    lesions = (*assessment.visit.lesions, *(assessment.visit.ne_lesions or ()))
    lesion = next((lesion for lesion in lesions if lesion.name == name and lesion.volume_ml), None)
    if lesion is None or (centre := lesion.centre_lps) is None:
        raise NotFoundError("The result has no such lesion.")
    if label and (label in (Label.CE, lesion.label) or label not in read_volumes(result.summary)):
        raise UnusableInputError(f"A {lesion.label.name} lesion of this model cannot become {label.name}.")
    labels = read_nifti(site.storage.results / result.directory / LABELS_FILE)
    components = find_components(labels, lesion.label)
    component = min(components, key=lambda component: float(np.linalg.norm(np.subtract(component.centre, centre))))
    labels.array[component.get_indices(labels.grid)] = label or 0
    description = f"{name} relabelled as {label.name}" if label else f"{name} removed"
    return apply_correction(site, result_id, labels, description, review_token)


def undo_correction(site: Site, result_id: int, review_token: str | None = None) -> int:
    """Restore the labels from before the correction `result_id` as a new result, and return its ID."""
    with site.database.begin_read() as session:
        result = get_current_result(session, result_id)
        if not result.author:
            raise ConflictError("This result is not a correction, so there is nothing to undo.")
        seg_uid = result.summary.corrects
        previous = next(row for row in result.exam.results if row.summary.objects[OutputKind.SEG] == seg_uid)
    labels = read_nifti(site.storage.results / previous.directory / LABELS_FILE)
    is_automatic = not previous.author
    return apply_correction(site, result_id, labels, "last correction undone", review_token, is_automatic=is_automatic)


def apply_correction(
    site: Site,
    result_id: int,
    labels: Volume,
    description: str,
    review_token: str | None,
    *,
    proposal_id: int | None = None,
    is_automatic: bool = False,
) -> int:
    """Supersede the result `result_id` with a new result that has `labels`, and return the new ID.

    `labels` must be on the grid of the old result. With a `proposal_id`, the proposal and the new result are accepted;
    a single edit is not. `is_automatic` means that `labels` are the model's, so the result has no author.
    """
    author = "" if is_automatic else site.actor
    with site.database.begin_read() as session:
        previous = _require_images(get_current_result(session, result_id))
        check_review_token(site, load_history(site, session, previous.exam.patient), previous, review_token)
        tracking_key, revision = previous.exam.patient.root_patient.tracking_key, previous.exam.revision
    with site.storage.create_workspace() as workspace:
        original = load_segmentation(site, previous)
        findings = [finding for finding in original.findings if finding.code is not FindingCode.SMALL_CE_VOLUME]
        findings += check_volumes(compute_label_volumes(labels, original.measured_labels))
        aligned_labels = regrid_labels(labels, original.brain.grid)
        corrected = replace(
            original,
            labels=labels,
            aligned_labels=aligned_labels,
            findings=tuple(findings),
            is_corrected=not is_automatic,
        )
        origin = ResultOrigin(
            **previous.summary.to_json({"date", "study_instance_uid", "series"}),
            corrects=previous.summary.objects[OutputKind.SEG],
            correction=description,
            author=author,
        )
        for role in original.aligned_images:
            filename = get_aligned_filename(role)
            (workspace / filename).hardlink_to(site.storage.results / previous.directory / filename)
        write_aligned_images(corrected, workspace)
        stack = _find_source_stack(site, previous, labels.grid)
        summary = write_result_files(corrected, stack, origin, workspace, tracking_key, Stopwatch())
        result = create_result_row(site, summary, previous.inputs_sha256, site.storage.publish_workspace(workspace))
    try:
        with site.database.begin_write() as session:
            exam = (previous := get_current_result(session, result_id)).exam
            if exam.revision != revision:
                raise ConflictError("The exam has changed during the correction. Reload it and try again.")
            check_review_token(site, history := load_history(site, session, exam.patient), previous, review_token)
            accepted_keys = history.get_review_keys(exam)
            result.accepted_findings = None if is_automatic else accepted_keys + [ALL_LESIONS_KEY] * bool(proposal_id)
            result.author, result.is_for_pacs = author, any(version.is_for_pacs for version in exam.results)
            previous.supersede()
            exam.results.append(result)
            if proposal_id:
                session.get_one(Proposal, proposal_id).review = ReviewState.ACCEPTED
                record_review_decision(site, result, ReviewState.ACCEPTED)
            session.flush()
            update_exam_state(site, exam)
            exam.patient.schedule_comparison()
            site.add_audit_entry(session, "correct", exam.patient, f"{result.title}: {description}")
    except ConflictError, NotFoundError:
        site.storage.delete_result_directories([result.directory])
        raise
    return result.id


def _require_images(result: Result) -> Result:
    if not result.has_anatomy:
        raise ConflictError("This result was stored without its images. Rerun the exam, and correct the new result.")
    return result


def _find_source_stack(site: Site, result: Result, grid: Grid) -> Stack:
    sources = result.summary.series
    series_uid = sources[get_reference_role(list(map(Role, sources)))].series_instance_uid
    for stack in read_stacks(site, result.exam_id, series_uid):
        if stack.grid and stack.grid.matches(grid):
            return stack
    raise ConflictError("The series that this result was made from is no longer stored. Send it again.")
