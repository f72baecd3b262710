"""Proposals: externally corrected masks, which take effect only when a reviewer accepts them."""

from pathlib import Path

from db.states import ReviewState
from db.tables import Result
from node.outputs.files import LABELS_FILE
from node.records.lookup import get_proposal_by_id
from node.records.proposals import create_proposal, store_proposal
from node.records.state_machine import update_exam_state
from node.review.corrections import apply_correction
from node.review.decisions import get_current_result
from node.site import Site
from pipelines.errors import ConflictError, UnusableInputError
from pipelines.imaging.nifti import read_nifti


def propose_mask(site: Site, result_id: int, path: Path) -> int:
    """Store the uploaded mask at `path` as a proposal for the result `result_id`, and return the proposal's ID."""
    with site.database.begin_read() as session:
        proposal = create_proposal(site, get_current_result(session, result_id), path, f"uploaded by {site.actor}")
    if proposal is None:
        raise UnusableInputError("The mask is the same as the result, so there is nothing to correct.")
    with site.database.begin_write() as session:
        store_proposal(site, session, session.get_one(Result, result_id), proposal)
    return proposal.id


def review_proposal(site: Site, proposal_id: int, decision: ReviewState, review_token: str | None = None) -> int:
    """Record `decision` on the proposal `proposal_id`, and return the ID of the result that is then current."""
    with site.database.begin_write() as session:
        proposal = get_proposal_by_id(session, proposal_id)
        if proposal.review is not ReviewState.UNREVIEWED:
            raise ConflictError(f"The proposal is {proposal.review} already.")
        if decision is ReviewState.REJECTED:
            proposal.review = decision
            update_exam_state(site, proposal.exam)
            detail = f"exam {proposal.exam_id}, {proposal.origin}"
            site.add_audit_entry(session, "reject proposal", proposal.exam.patient, detail)
            return proposal.result_id
        if proposal.blocking_reason or not proposal.exam.result:
            raise ConflictError(proposal.blocking_reason)
        result_id = proposal.exam.result.id
    labels = read_nifti(site.storage.results / proposal.directory / LABELS_FILE)
    return apply_correction(site, result_id, labels, f"mask {proposal.origin}", review_token, proposal_id=proposal_id)
