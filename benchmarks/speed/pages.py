"""Pages and the API of a running node, at 1,000 and at 100,000 exams."""

import timeit
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import httpx

from benchmarks.speed.inputs import Inputs
from benchmarks.speed.servers import create_auth_headers, run_node
from benchmarks.speed.tables import Table
from benchmarks.speed.usage import monitor_usage
from db.states import UserRole
from node.web.server import get_base_url

_REQUEST_COUNT = 3
_PATHS = (
    *("/", "/?view=needs-person", "/?view=unreviewed", "/?state=delivered", "/?search=phantom+00050", "/patients/50"),
    *("/api/patients", "/api/patients/50", "/api/exams", "/api/volumes?limit=100", "/api/volumes"),
)


def run_benchmark(inputs: Inputs, _: Path) -> Iterator[Table]:
    (small, small_gb), (large, large_gb) = (
        _measure_latencies(inputs.get_cohort_config(exams)) for exams in (1_000, 100_000)
    )
    rows = [
        {"Path": f"`{path}`", "1,000 exams, ms": small[path], "100,000 exams, ms": large[path]}
        | {"Ratio": large[path] / small[path]}
        for path in _PATHS
    ]
    note = (
        f"The median of {_REQUEST_COUNT} requests. The server's memory peaked at {small_gb:.2f} and {large_gb:.2f} GB."
    )
    yield Table("Pages and the API, by number of exams", rows, note)


def _measure_latencies(config: Path) -> tuple[dict[str, float], float]:
    """Return the median latency in ms of each path, and the server's peak memory in GB."""

    def time_request(path: str) -> float:
        return 1000 * median(
            timeit.repeat(lambda: client.get(path).raise_for_status(), number=1, repeat=_REQUEST_COUNT)
        )

    with run_node(config) as node:
        address, headers = get_base_url(node.site.settings.web), create_auth_headers(node.site, UserRole.VIEWER)
        with (
            httpx.Client(base_url=address, headers=headers, trust_env=False, timeout=60) as client,
            monitor_usage(node.process.pid, with_children=False) as usage,
        ):
            latencies_ms = {path: time_request(path) for path in _PATHS}
    return latencies_ms, usage.peak_gb
