"""Authentication and authorisation.

Every request is checked before its body is read, so a new route requires a login unless it is in `PUBLIC_PATHS`.
"""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Annotated
from urllib.parse import quote

from fastapi import Depends, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, RedirectResponse

from db.states import UserRole
from node.admin.users import authenticate_token
from node.site import Site
from pipelines.limits import MAX_UPLOAD_BYTES

SESSION_COOKIE = "glionode_session"
PUBLIC_PATHS = ("/health", "/login")
DICOMWEB_PREFIX = "/dicom-web/"
_MAX_BODY_BYTES = 2**16
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; connect-src 'self' data: blob:; "
    "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'; form-action 'self'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def compute_csrf_token(request: Request) -> str:
    """Return the CSRF token for the session cookie of `request`."""
    return hmac.new(request.cookies.get(SESSION_COOKIE, "").encode(), b"csrf", hashlib.sha256).hexdigest()


async def guard_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Reject `request` or pass it to `call_next`, and add the security and cache headers to the response."""
    response = await _check_request(request) or await call_next(request)
    response.headers.update(_SECURITY_HEADERS)
    is_asset = request.url.path.startswith("/static/") and response.status_code < 300
    response.headers["Cache-Control"] = "private, no-cache" if is_asset else "no-store"
    return response


async def _check_request(request: Request) -> Response | None:
    """Set `request.state.user`, and return an error response if `request` is not allowed."""
    path, is_mutating = request.scope["path"], request.method not in ("GET", "HEAD")
    if is_mutating and request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        return _reject_request(403, "Another site may not send this request.")
    if path not in PUBLIC_PATHS:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        is_session = scheme.lower() != "bearer"
        token = request.cookies.get(SESSION_COOKIE, "") if is_session else bearer.strip()
        site = request.app.state.site
        request.state.user = await run_in_threadpool(authenticate_token, site, token, is_session=is_session)
        if request.state.user is None:
            return _request_login(request)
        csrf_token = request.headers.get("x-csrf-token", "").encode()
        if is_session and is_mutating and not hmac.compare_digest(csrf_token, compute_csrf_token(request).encode()):
            return _reject_request(403, "The page is out of date. Load it again.")
        if path.startswith(DICOMWEB_PREFIX):  # STOW-RS bodies are streamed, with a limit per object
            return None
        if request.state.user.role is UserRole.SENDER:
            return _reject_request(403, f"A sender can only store images, at {DICOMWEB_PREFIX}studies.")
    if "transfer-encoding" in request.headers:
        return _reject_request(411, "Give the body's length in Content-Length.")
    limit = MAX_UPLOAD_BYTES if path.endswith("/proposals") else _MAX_BODY_BYTES
    if int(request.headers.get("content-length", 0)) > limit:
        return _reject_request(413, f"The body is larger than the limit of {limit:,} bytes.")
    return None


def _request_login(request: Request) -> Response:
    if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
        return RedirectResponse(f"/login?next={quote(request.scope['path'])}", 303)
    return _reject_request(401, "Log in, or send a token.", {"WWW-Authenticate": "Bearer", "HX-Redirect": "/login"})


def _reject_request(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": message}, status, headers)


class RequireRole:
    """A dependency that returns the site with the user as its actor, or raises 403 if the user lacks `role`."""

    def __init__(self, role: UserRole) -> None:
        self.role = role

    def __call__(self, request: Request) -> Site:
        if not request.state.user.role.includes_role(self.role):
            raise HTTPException(403, f"This needs the role {self.role}.")
        site: Site = request.app.state.site
        return replace(site, actor=request.state.user.name)


Sender = Annotated[Site, Depends(RequireRole(UserRole.SENDER))]
Viewer = Annotated[Site, Depends(RequireRole(UserRole.VIEWER))]
Reviewer = Annotated[Site, Depends(RequireRole(UserRole.REVIEWER))]
Admin = Annotated[Site, Depends(RequireRole(UserRole.ADMIN))]
