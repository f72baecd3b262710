"""The periodic jobs of a node, which DBOS schedules start."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from node.admin.orphaned_files import remove_orphaned_files
from node.admin.retention import apply_retention
from node.logs import log_failure
from node.site import Site

# The first field is seconds.
EVERY_30_SECONDS, HOURLY = "*/30 * * * * *", "0 0 * * * *"
_MAX_DUTY_CYCLE = 0.1


@dataclass
class MaintenanceJob:
    name: str
    cron: str
    function: Callable[[], object]
    _next_run_s: float = 0

    def run_if_idle(self) -> None:
        """Call `function`, unless it is running or would exceed `_MAX_DUTY_CYCLE`. An error is only logged."""
        if (started_s := time.monotonic()) < self._next_run_s:
            return
        self._next_run_s = math.inf
        try:
            self.function()
        except Exception as error:  # noqa: BLE001 - DBOS would store the message; the next scheduled run is the retry
            log_failure(error)
        self._next_run_s = started_s + (time.monotonic() - started_s) / _MAX_DUTY_CYCLE


def create_storage_jobs(site: Site, storage_lock: threading.Lock, stop_event: threading.Event) -> list[MaintenanceJob]:
    """Return the jobs that delete or move files. Each holds `storage_lock`, and does nothing after `stop_event`."""

    def run_locked(function: Callable[..., object], *args: Site) -> None:
        with storage_lock:
            if not stop_event.is_set():
                function(*args)

    return [
        MaintenanceJob("retention", EVERY_30_SECONDS, partial(run_locked, apply_retention, site)),
        MaintenanceJob("orphaned_files", HOURLY, partial(run_locked, remove_orphaned_files, site)),
        MaintenanceJob("quarantined_files", HOURLY, partial(run_locked, site.storage.requeue_quarantined_files)),
    ]
