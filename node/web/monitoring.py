"""The health and metrics endpoints."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from node.monitoring.health import list_problems
from node.monitoring.metrics import render_metrics
from node.web.guard import Viewer

router = APIRouter(include_in_schema=False)


@router.get("/health")
def get_health(request: Request) -> Response:
    """Respond with 200 if the node is healthy, or with 503 and its problems."""
    problems = list_problems(request.app.state.site)
    return JSONResponse({"status": "; ".join(problems) or "ok"}, 503 if problems else 200)


@router.get("/metrics")
def get_metrics(site: Viewer) -> Response:
    """Return the metrics of `site` in the Prometheus text format."""
    return Response(render_metrics(site), media_type=CONTENT_TYPE_PLAIN_0_0_4)
