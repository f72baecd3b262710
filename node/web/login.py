"""Login and logout routes."""

import math
import re
from dataclasses import replace
from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from node.admin import users
from node.site import Site
from node.web.guard import SESSION_COOKIE, Viewer
from node.web.rendering import render_template

router = APIRouter(include_in_schema=False)


def check_password(request: Request, name: str, password: str) -> None:
    """Raise 403 if `password` is not that of the user `name`, or 429 if the attempt is throttled."""
    site: Site = request.app.state.site
    throttle, address = request.app.state.throttle, request.client.host if request.client else ""
    if wait_s := math.ceil(throttle.register_attempt(name, address)):
        raise HTTPException(429, f"Too many wrong passwords. Wait {wait_s} seconds.", {"Retry-After": str(wait_s)})
    if not users.verify_password(site, name, password):
        with site.database.begin_write() as session:  # omits `name`: users often type their password there
            replace(site, actor=address).add_audit_entry(session, "wrong password", None)
        raise HTTPException(403, "The name or the password is wrong.")
    throttle.register_success(name, address)


@router.get("/login")
def show_login_page(request: Request, next: str = "/") -> Response:
    """Render the login form, which redirects to `next`."""
    return render_template(request, "login.html", next=next, is_empty=not users.list_users(request.app.state.site))


@router.post("/login")
def log_in(
    request: Request,
    name: Annotated[str, Form()] = "",
    password: Annotated[str, Form()] = "",
    next: Annotated[str, Form()] = "/",
) -> Response:
    """Start a session for `name`, and redirect to `next` if it is a local path."""
    try:
        check_password(request, name, password)
    except HTTPException as error:
        page = render_template(request, "login.html", error.status_code, next=next, name=name, message=error.detail)
        page.headers.update(error.headers or {})
        return page
    site: Site = replace(request.app.state.site, actor=name.strip().casefold())
    web = site.settings.web
    token = users.issue_token(site, name, timedelta(hours=web.session_hours), is_session=True)
    response = RedirectResponse(next if re.fullmatch(r"(/\w+)+", next, re.ASCII) else "/", 303)
    is_https = bool(web.certificate or web.proxies)
    response.set_cookie(SESSION_COOKIE, token, httponly=True, samesite="lax", secure=is_https)
    return response


@router.post("/logout", status_code=204)
def log_out(request: Request, response: Response, site: Viewer) -> None:
    """Revoke the session of `request`, and delete its cookie."""
    users.revoke_token(site, request.cookies.get(SESSION_COOKIE, ""))
    response.delete_cookie(SESSION_COOKIE)
