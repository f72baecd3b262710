"""API routes for users and the audit trail."""

from fastapi import APIRouter, Request

from node.admin import users
from node.records.lookup import get_patient_by_id
from node.records.views.listings import list_audit_rows
from node.records.views.rows import Row
from node.web.api import schemas
from node.web.api.schemas import Cursor, Limit, Page, PatientFilter
from node.web.guard import Admin, Viewer
from node.web.login import check_password
from pipelines.errors import ConflictError

router = APIRouter(tags=["accounts"])


@router.post("/password", status_code=204)
def change_own_password(site: Viewer, request: Request, body: schemas.NewPassword) -> None:
    """Change the caller's password, which revokes the caller's sessions and tokens."""
    check_password(request, site.actor, body.old_password)
    users.update_user(site, site.actor, password=body.password)


@router.get("/users", response_model=list[schemas.User])
def list_users(site: Admin) -> list[users.UserIdentity]:
    """List the users by name."""
    return users.list_users(site)


@router.post("/users", status_code=204)
def add_user(site: Admin, body: schemas.NewUser) -> None:
    """Create a user."""
    users.add_user(site, body.name, body.role, body.password)


@router.delete("/users/{name}", status_code=204)
def remove_user(site: Admin, name: str) -> None:
    """Delete the user `name`, who must not be the caller."""
    if name.strip().casefold() == site.actor:
        raise ConflictError("You cannot remove yourself.")
    users.remove_user(site, name)


@router.get("/audit", response_model=Page[schemas.AuditEntry])
def list_audit_trail(site: Admin, patient: PatientFilter = None, after: Cursor = 0, limit: Limit = 100) -> Row:
    """List the audit entries, newest first, optionally only those of `patient`."""
    with site.database.begin_read() as session:
        rows = list_audit_rows(session, get_patient_by_id(session, patient) if patient else None, limit, after)
    return {"items": rows, "next": rows[-1]["number"] if len(rows) == limit else None}
