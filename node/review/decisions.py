"""Acceptance and rejection of results."""

from sqlalchemy.orm import Session

from db.states import ReviewState
from db.tables import Result, utc_now
from node.records.history.patient_history import History, load_history
from node.records.lookup import get_result_by_id
from node.records.results import record_review_decision
from node.records.state_machine import schedule_recheck, update_exam_state
from node.site import Site
from pipelines.errors import ConflictError


def get_current_result(session: Session, result_id: int, *, allow_withheld: bool = False) -> Result:
    """Return the result `result_id`, or raise ConflictError if it may differ from what the reader has seen.

    That is the case if it is superseded, its exam is unfinished, or it is withheld and `allow_withheld` is false.
    """
    result = get_result_by_id(session, result_id)
    if result.superseded_at:
        raise ConflictError("A newer result has replaced this one. Review the newer result.")
    if result.exam.is_unfinished or (result.exam.is_withheld and not allow_withheld):
        raise ConflictError(f"The exam is {result.exam.state}, so its result may change. Wait until it is ready.")
    return result


def check_review_token(site: Site, history: History, result: Result, review_token: str | None) -> None:
    """Raise ConflictError unless the caller has seen the current review state of `result`.

    A caller that gives no `review_token` may not override another reader's rejection.
    """
    decision = f"{result.reviewer} has {result.review} this result." if result.reviewer else ""
    if review_token is None:
        if result.review is ReviewState.REJECTED and result.reviewer != site.actor:
            raise ConflictError(f"{decision} To override that, pass the exam's current review_token.")
    elif review_token != history.get_review_token(result.exam):
        raise ConflictError(f"The review or its findings have changed, so look at it again. {decision}".strip())


def review_result(site: Site, result_id: int, decision: ReviewState, review_token: str | None = None) -> None:
    """Record `decision` on the result `result_id`. A rejected result is excluded from the curve and the nadir.

    Either decision can be reversed. Accepting an accepted result accepts the findings that have arisen since.
    """
    with site.database.begin_write() as session:
        result = get_current_result(session, result_id, allow_withheld=decision is ReviewState.REJECTED)
        exam, history = result.exam, load_history(site, session, result.exam.patient)
        if result.review is decision and not history.get_open_findings(exam):
            return
        check_review_token(site, history, result, review_token)
        if ReviewState.REJECTED in (decision, result.review):
            for output in result.current_outputs:
                output.supersede()
        result.accepted_findings = history.get_review_keys(exam) if decision is ReviewState.ACCEPTED else None
        record_review_decision(site, result, decision)
        if decision is ReviewState.ACCEPTED:  # accepting a new lesion can change the category, and thus the keys
            result.accepted_findings = History(history.patient, history.rules).get_review_keys(exam)
        for delivery in exam.pending_deliveries:
            if delivery.output.is_notice and decision is ReviewState.ACCEPTED:
                delivery.output.supersede()
            else:
                delivery.due_at = utc_now()
        if exam.result_is_withdrawn:  # a correction may have been the reason for its hold
            schedule_recheck(exam)
        update_exam_state(site, exam)
        exam.patient.schedule_comparison()
        action = "accept" if decision is ReviewState.ACCEPTED else "reject"
        site.add_audit_entry(session, action, exam.patient, result.title)
