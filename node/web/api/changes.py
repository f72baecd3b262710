"""API routes that change results, exams and clinical events."""

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool

from db.states import ReviewState
from node.records.lookup import get_patient_by_id, get_proposal_by_id, get_result_by_id
from node.records.views.rows import Row
from node.records.views.worklist import build_proposal_row, build_result_row
from node.review import corrections, decisions, events, exam_actions, proposals
from node.site import Site
from node.web.api import schemas
from node.web.api.schemas import ReviewToken, RowId
from node.web.guard import Admin, Reviewer
from pipelines.dates import parse_date
from pipelines.vocabulary import Label, Role

router = APIRouter(tags=["review"])
_BINARY_BODY = {
    "requestBody": {"required": True, "content": {"application/octet-stream": {"schema": {"format": "binary"}}}}
}


def _load_result_row(site: Site, result_id: int) -> Row:
    with site.database.begin_read() as session:
        return build_result_row(get_result_by_id(session, result_id))


@router.post("/results/{result}/review", response_model=schemas.Result)
def review_result(site: Reviewer, result: RowId, body: schemas.Decision, review_token: ReviewToken = None) -> Row:
    """Accept or reject `result`."""
    decisions.review_result(site, result, ReviewState(body.decision), review_token)
    return _load_result_row(site, result)


@router.post("/results/{result}/lesions/{lesion}", response_model=schemas.Result, status_code=201)
def relabel_lesion(
    site: Reviewer, result: RowId, lesion: str, body: schemas.Relabelling, review_token: ReviewToken = None
) -> Row:
    """Relabel or remove `lesion`, such as "L2" for CE or "N2" for NE, and return the new result."""
    label = Label.__members__.get(body.label)
    return _load_result_row(site, corrections.relabel_lesion(site, result, lesion, label, review_token))


@router.post("/results/{result}/undo", response_model=schemas.Result, status_code=201)
def undo_correction(site: Reviewer, result: RowId, review_token: ReviewToken = None) -> Row:
    """Restore the labels from before the correction `result`, and return the new result."""
    return _load_result_row(site, corrections.undo_correction(site, result, review_token))


@router.post(
    "/results/{result}/proposals", response_model=schemas.Proposal, status_code=201, openapi_extra=_BINARY_BODY
)
async def propose_mask(site: Reviewer, result: RowId, request: Request) -> Row:
    """Propose the mask in the body (.nii, .nii.gz or DICOM SEG). `result` is unchanged until it is accepted."""
    with site.storage.create_workspace() as workspace:
        with (path := workspace / "mask.nii").open("wb+") as file:
            async for chunk in request.stream():
                file.write(chunk)
            file.seek(0)
            is_compressed = file.read(2) == b"\x1f\x8b"
        path = path.rename(workspace / "mask.nii.gz") if is_compressed else path
        proposal_id = await run_in_threadpool(proposals.propose_mask, site, result, path)
    with site.database.begin_read() as session:
        return build_proposal_row(get_proposal_by_id(session, proposal_id))


@router.post("/proposals/{proposal}/review", response_model=schemas.Result)
def review_proposal(site: Reviewer, proposal: RowId, body: schemas.Decision, review_token: ReviewToken = None) -> Row:
    """Accept or reject `proposal`, and return the current result. Accepting it creates a new, accepted result."""
    return _load_result_row(site, proposals.review_proposal(site, proposal, ReviewState(body.decision), review_token))


@router.post("/exams/{exam}/rerun", status_code=204)
def rerun_exam(site: Reviewer, exam: RowId, body: schemas.SeriesChoice | None = None) -> None:
    """Schedule a new result for `exam`. Without a body, the previous series selection applies."""
    selected_series = {Role(role): uid for role, uid in body.model_dump().items() if uid} if body else None
    exam_actions.reprocess_exam(site, exam, None, selected_series, withhold_priors=True)


@router.post("/exams/{exam}/resend", status_code=204)
def resend_exam(site: Reviewer, exam: RowId) -> None:
    """Send the outputs of `exam` again, with the same UIDs."""
    exam_actions.resend_exam(site, exam)


@router.post("/exams/{exam}/discard", status_code=204)
def discard_exam(site: Admin, exam: RowId) -> None:
    """Remove `exam` from its patient's record. Its files are kept, and sending them again undoes this."""
    exam_actions.discard_exam(site, exam, [])


def _save_event(site: Site, patient_id: int, body: schemas.NewEvent, replaced_id: int | None) -> Row:
    event = events.parse_event(parse_date(body.date), body.event, body.value)
    with site.database.begin_read() as session:
        root_id = get_patient_by_id(session, patient_id).id
    event_id = events.add_event(site, root_id, event, replaced_id)
    return {"number": event_id, "date": event.date, "event": event.kind, "value": event.value}


@router.post("/patients/{patient}/events", response_model=schemas.Event, status_code=201)
def add_event(site: Reviewer, patient: RowId, body: schemas.NewEvent) -> Row:
    """Add a clinical event to `patient`."""
    return _save_event(site, patient, body, None)


@router.put("/patients/{patient}/events/{event}", response_model=schemas.Event)
def replace_event(site: Reviewer, patient: RowId, event: RowId, body: schemas.NewEvent) -> Row:
    """Replace `event` of `patient`. The replacement has a new number."""
    return _save_event(site, patient, body, event)


@router.delete("/events/{event}", status_code=204)
def remove_event(site: Reviewer, event: RowId) -> None:
    """Delete `event`."""
    events.remove_event(site, event)
