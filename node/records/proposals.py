"""Validates and stores a mask from another program as a proposed correction."""

from pathlib import Path

import numpy as np
from sqlalchemy.orm import Session

from db.tables import Proposal, Result
from node.logs import log_failure
from node.outputs.files import ALIGNED_LABELS_FILE, LABELS_FILE
from node.outputs.mask_reader import read_mask
from node.records.result_files import load_segmentation, read_seg_header
from node.records.state_machine import update_exam_state
from node.site import Site
from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import write_nifti
from pipelines.imaging.resampling import regrid_labels
from pipelines.segmentation_result import compute_label_volumes


def propose_received_mask(site: Site, session: Session, result: Result, path: Path, sender: str) -> None:
    """Store the mask at `path`, which `sender` sent by C-STORE, as a proposal for `result`.

    The association has ended, so an error in the mask is stored in the proposal, for the exam's page.
    """
    origin = f"sent by {sender or 'an unknown sender'}"
    try:
        proposal = create_proposal(site, result, path, origin)
    except Exception as error:  # noqa: BLE001 - an error here would block the indexing of all later images
        error_message = str(error) if isinstance(error, UnusableInputError) else log_failure(error)
        proposal = Proposal(origin=origin, directory="", volumes_ml={}, error_message=error_message)
    if proposal:
        store_proposal(site, session, result, proposal)


def create_proposal(site: Site, result: Result, path: Path, origin: str) -> Proposal | None:
    """Validate the mask at `path` against `result`, publish its files, and return an unsaved proposal from `origin`.

    Return None if the mask equals that of `result`, as when the node's own SEG returns under a new UID.
    """
    if not result.has_anatomy:
        raise UnusableInputError(
            "The result was stored without its images. Rerun the exam, and correct the new result."
        )
    original = load_segmentation(site, result)
    seg = read_seg_header(site, result)
    labels = read_mask(path, seg, original, {record.dicom_id for record in result.exam.patient.root_patient.records})
    if np.array_equal(labels.array, original.labels.array):
        return None
    with site.storage.create_workspace() as workspace:
        write_nifti(labels, workspace / LABELS_FILE)
        write_nifti(regrid_labels(labels, original.brain.grid), workspace / ALIGNED_LABELS_FILE)
        directory = site.storage.publish_workspace(workspace)
    volumes_ml = {label.volume_key: ml for label, ml in compute_label_volumes(labels, original.measured_labels).items()}
    return Proposal(origin=origin, directory=directory, volumes_ml=volumes_ml, error_message="")


def store_proposal(site: Site, session: Session, result: Result, proposal: Proposal) -> None:
    """Add `proposal` to the exam of `result`, update the exam's state, and add an audit entry."""
    proposal.result_id = result.id
    result.exam.proposals.append(proposal)
    session.flush()
    update_exam_state(site, result.exam)
    site.add_audit_entry(session, "propose mask", result.exam.patient, f"{result.title}, {proposal.origin}")
