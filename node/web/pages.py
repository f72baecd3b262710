"""The HTML pages."""

import hashlib
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from db.states import ExamState, ReviewState
from db.tables import Exam
from node.admin import users
from node.records.history.patient_history import History, load_history
from node.records.lookup import get_exam_by_id, get_patient_by_id
from node.records.result_files import get_exam_transform
from node.records.views import worklist
from node.records.views.listings import get_patient_details, list_audit_rows, list_site_notes
from node.records.views.rows import Row, build_lesion_rows, format_report_sentence
from node.records.views.worklist import WorklistFilters
from node.web.access_log import record_access
from node.web.api.schemas import Cursor, RowId, ShortText
from node.web.guard import Admin, Viewer
from node.web.rendering import render_template
from pipelines.response.visits import Diagnosis, Disease, EventKind
from pipelines.vocabulary import LABEL_COLOURS, SEQUENCES

router = APIRouter(include_in_schema=False)
_PAGE_SIZE = 40
_REFERENCES = ("previous", "baseline", "nadir")
_VIEWS = {
    "all": ("All", WorklistFilters()),
    "needs-person": ("Needs a person", WorklistFilters(needs_attention=True)),
    "unreviewed": ("Not reviewed", WorklistFilters(review=ReviewState.UNREVIEWED)),
}


def _render_if_changed(request: Request, template: str, content: object, **values: object) -> Response:
    """Render `template`, or respond with 204 if the polling client already shows `content`.

    An element that is not replaced keeps its focus and its open menus.
    """
    digest = hashlib.sha256(repr(content).encode()).hexdigest()[:16]
    if request.headers.get("x-shown") == digest:
        return Response(status_code=204)
    return render_template(request, template, 200, digest=digest, **values)


@router.get("/")
def show_worklist(
    request: Request,
    site: Viewer,
    search: Annotated[ShortText, Query()] = "",
    view: Literal["all", "needs-person", "unreviewed"] = "all",
    state: ExamState | Literal[""] = "",
    page: Annotated[int, Query(ge=1, le=10**6)] = 1,
) -> Response:
    """Render one `page` of the exams that match `search`, `view` and `state`."""
    filters = WorklistFilters(search, state or None, _VIEWS[view][1].review, _VIEWS[view][1].needs_attention)
    with site.database.begin_read() as session:
        exams = worklist.find_exams(session, filters, _PAGE_SIZE + 1, offset=(page - 1) * _PAGE_SIZE)
        histories = worklist.load_histories(site, session, exams[:_PAGE_SIZE])
        rows = [worklist.build_worklist_row(history, exam) for exam, history in histories.items()]
    record_access(site, "worklist", (row["patient"] for row in rows))
    query, notes = {"search": search, "view": view, "state": state}, list_site_notes(site, errors_only=True)
    values = {"rows": rows, "notes": notes, "query": query, "page": page, "has_more": len(exams) > _PAGE_SIZE}
    return _render_if_changed(request, "worklist.html", values, views=_VIEWS, states=list(ExamState), **values)


@router.get("/patients/{patient}")
def show_patient(request: Request, site: Viewer, patient: RowId) -> Response:
    """Render the curves, exams, lesions and events of `patient`."""
    with site.database.begin_read() as session:
        history = load_history(site, session, get_patient_by_id(session, patient), with_outputs=True)
        details = get_patient_details(session, history)
        rows = [worklist.build_worklist_row(history, exam) for exam in history.exams]
    record_access(site, "patient", [details["patient"]])
    lesions: dict[str, dict[int, Row]] = {}
    for exam in history.exams:
        for lesion in build_lesion_rows(history, exam):
            lesions.setdefault(lesion["lesion"], {})[exam.id] = lesion
    values = {"patient": details, "rows": rows, "lesions": lesions}
    choices = [*Diagnosis, *Disease]
    return _render_if_changed(request, "patient.html", values, kinds=list(EventKind), choices=choices, **values)


@router.get("/exams/{exam}")
def show_exam(request: Request, site: Viewer, exam: RowId, tab: Literal["result", "series"] = "result") -> Response:
    """Render the result of `exam`, or its series if `tab` selects them or it has no result to show."""
    with site.database.begin_read() as session:
        row = get_exam_by_id(session, exam)
        history = load_history(site, session, row.patient, with_outputs=True)
        details = worklist.get_exam_details(session, history, row)
        result = None if row.is_withheld else row.result
        assessment = history.assessments.get(exam)
        values = {
            "exam": details,
            "is_unfinished": row.is_unfinished,
            "has_correction": row.has_correction,
            "series_overrides": row.series_overrides or {},
            "viewer": _build_viewer_data(history, row) if result and result.has_anatomy else None,
            "files": list(worklist.get_result_files(site, result)) if result else [],
            "references": list(map(assessment.get_reference_name, _REFERENCES)) if assessment else [],
            "sentence": format_report_sentence(assessment) if assessment and row.trusted_result else "",
            "lesions_are_pending": bool(assessment and row.trusted_result and assessment.visit.lesions is None),
        }
    record_access(site, f"exam {exam}", [history.patient.id])
    template = "exam_result.html" if result and tab == "result" else "exam_series.html"
    return _render_if_changed(request, template, values, has_result=bool(result), sequences=SEQUENCES, **values)


def _build_viewer_data(history: History, exam: Exam) -> Row:
    """Return the data that viewer.js reads for `exam`."""
    assert exam.result
    earlier_exams = history.exams[: history.exams.index(exam)]
    priors = [prior for prior in earlier_exams if get_exam_transform(history, exam.id, prior.id) is not None]
    lesions = [*exam.result.summary.lesions, *exam.result.summary.ne_lesions]
    return {
        "exam": exam.id,
        "date": str(exam.date or "Undated"),
        "result": exam.result.id,
        "sequences": exam.result.sequences,
        "sequence_names": {role: role.clinical_name for role in SEQUENCES},
        "colours": {label.value: colour for label, colour in LABEL_COLOURS.items()},
        "start_lps": lesions[0].centre_lps if lesions else None,
        "priors": [
            {"exam": result.exam_id, "date": str(result.exam.date), "result": result.id, "sequences": result.sequences}
            for result in (history.chain[prior.id].result for prior in reversed(priors))
        ],
    }


@router.get("/account")
def show_account(request: Request, _: Viewer) -> Response:
    """Render the form that changes the user's password."""
    return render_template(request, "account.html")


@router.get("/admin")
def show_admin_page(request: Request, site: Admin, after: Cursor = 0) -> Response:
    """Render the users, and the audit entries older than the entry `after`."""
    with site.database.begin_read() as session:
        audit_rows = list_audit_rows(session, None, 100, after)
    return render_template(request, "admin.html", users=users.list_users(site), audit_rows=audit_rows)
