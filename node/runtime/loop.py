"""The main loop of a node or a worker. It runs what must not depend on the queue: dispatch and liveness."""

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from db.database import is_outage
from node.logs import log_failure
from node.runtime.model_process import ModelProcess
from node.runtime.systemd import notify_systemd
from node.site import Site
from pipelines.errors import SetupError

_POLL_INTERVAL_S, _RETRY_DELAY_S, _WATCHDOG_INTERVAL_S, _MAX_FAILURES = 0.25, 5, 5, 5


@dataclass
class MainLoop:
    """Polls, sends heartbeats and notifies systemd. Setting `wake_event` starts the next iteration at once."""

    site: Site
    send_heartbeat: Callable[[], None]
    model_process: ModelProcess | None
    after_outage: Callable[[], None] = lambda: None
    wake_event: threading.Event = field(default_factory=threading.Event)
    _failure_count: int = 0
    _has_progressed: bool = True

    def run(self, stop_event: threading.Event, poll: Callable[[], None] = lambda: None) -> None:
        """Call `poll` until `stop_event` is set. Only SetupError ends the loop."""
        notify_systemd("READY")
        threading.Thread(target=self._notify_watchdog, args=(stop_event,), daemon=True).start()
        gc.freeze()  # otherwise each full collection traverses all imported objects, which doubles a page's latency
        while not stop_event.is_set():
            self.wake_event.wait(_POLL_INTERVAL_S)
            self.wake_event.clear()
            try:
                self.report_progress()
                poll()
                self._failure_count = 0
            except SetupError:
                raise
            except Exception as error:  # noqa: BLE001 - a full disk or a database restart is transient
                log_failure(error)
                if is_outage(error):
                    self.after_outage()
                else:
                    self._failure_count += 1
                stop_event.wait(_RETRY_DELAY_S)
        notify_systemd("STOPPING")

    def report_progress(self) -> None:
        """Send a heartbeat, unless `poll` keeps failing, which then shows as a stall. A slow `poll` calls this."""
        self._has_progressed = True
        if self.model_process:
            self.model_process.raise_if_failed()
        if self._failure_count <= _MAX_FAILURES:
            self.send_heartbeat()

    def _notify_watchdog(self, stop_event: threading.Event) -> None:
        """Notify systemd on progress and during a database outage, when a restart would only stop the listener too."""
        while not stop_event.is_set():
            if self._has_progressed or not self.site.database.is_reachable():
                notify_systemd("WATCHDOG")
            self._has_progressed = False
            stop_event.wait(_WATCHDOG_INTERVAL_S)
