"""Template rendering. Autoescaping prevents text from headers or users from being interpreted as HTML."""

from pathlib import Path

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader

from db.states import UserRole
from node.web.guard import compute_csrf_token
from pipelines.provenance import INTENDED_USE

STATIC_DIRECTORY = Path(__file__).with_name("static")
_TEMPLATES = Environment(
    loader=FileSystemLoader([STATIC_DIRECTORY.with_name("templates"), STATIC_DIRECTORY]),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals["intended_use"] = INTENDED_USE
_TEMPLATES.filters["ml"] = lambda value: "\N{EN DASH}" if value is None else f"{value:.2f}"
_TEMPLATES.filters["percent"] = lambda value: "" if value is None else f"{value:+.1f}\N{NO-BREAK SPACE}%"
_TEMPLATES.filters["sentence"] = lambda text: text[:1].upper() + text[1:] if text else ""


def render_template(request: Request, template: str, status: int = 200, **values: object) -> HTMLResponse:
    """Render `template` with `values` and the user of `request`, as a response with `status`."""
    user = getattr(request.state, "user", None)
    has_role = {role.value: bool(user and user.role.includes_role(role)) for role in UserRole}
    common = {"user": user, "has_role": has_role, "csrf_token": compute_csrf_token(request)}
    return HTMLResponse(_TEMPLATES.get_template(template).render(common | values), status)
