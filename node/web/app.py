"""The FastAPI application: its routers, middleware and error responses."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from node.logs import log_failure
from node.site import Site
from node.web import dicomweb, login, monitoring, pages
from node.web.api import accounts, changes, files, records
from node.web.api.schemas import Problem
from node.web.guard import DICOMWEB_PREFIX, guard_request
from node.web.rendering import STATIC_DIRECTORY, render_template
from node.web.throttle import LoginThrottle
from pipelines.errors import ConflictError, GlionodeError, NotFoundError, UnusableInputError
from pipelines.provenance import INTENDED_USE, SOFTWARE, SOFTWARE_VERSION

_STATUS_BY_ERROR = {NotFoundError: 404, ConflictError: 409, UnusableInputError: 422, GlionodeError: 503}


def create_app(site: Site) -> FastAPI:
    """Return the web application for `site`."""
    app = FastAPI(
        title=SOFTWARE,
        version=SOFTWARE_VERSION,
        description=f"Volumes are in mL and lengths in mm. What was not measured is null, never 0. {INTENDED_USE}",
        openapi_url="/api/openapi.json",
        docs_url=None,  # its page loads scripts from the internet
        redoc_url=None,
    )
    app.state.site, app.state.throttle = site, LoginThrottle()
    error_responses: dict[int | str, dict[str, Any]] = {
        status: {"model": Problem} for status in (400, 401, 403, 404, 409, 411, 413, 422, 429)
    }
    api = APIRouter(prefix="/api", dependencies=[Depends(HTTPBearer(auto_error=False))], responses=error_responses)
    for module in (records, files, changes, accounts):
        api.include_router(module.router)
    for router in (api, dicomweb.router, login.router, pages.router, monitoring.router):
        app.include_router(router)
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    for error_type in (GlionodeError, HTTPException, RequestValidationError):
        app.exception_handler(error_type)(_create_error_response)
    app.middleware("http")(_handle_unexpected_errors)
    app.middleware("http")(guard_request)
    return app


async def _handle_unexpected_errors(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Log an unhandled error without its message, which can quote patient data, and respond with 500."""
    try:
        return await call_next(request)
    except Exception as error:  # noqa: BLE001 - the outermost handler of a request
        log_failure(error)
        return _create_error_response(request, HTTPException(500, "Internal error. See the node's log."))


def _create_error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError):
        status, message = 422, "; ".join(f"{cause['loc'][-1]}: {cause['msg']}" for cause in error.errors())
    else:
        status = next(status for error_type, status in _STATUS_BY_ERROR.items() if isinstance(error, error_type))
        message = str(error)
    message = message.encode(errors="replace").decode()  # JSON input can contain a lone surrogate
    if request.scope["path"].startswith(("/api/", DICOMWEB_PREFIX)):
        return JSONResponse({"detail": message}, status, headers)
    return render_template(request, "problem.html", status, message=message)
