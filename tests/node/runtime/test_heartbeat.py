import threading
from types import SimpleNamespace

import pytest

from db.tables import SERVE_PROCESS
from node.runtime import loop
from node.runtime.workers import Heartbeat
from pipelines.errors import SetupError

STUB_RUNNER = SimpleNamespace(fingerprints="a", device="cpu")


def test_heartbeat_rejects_worker_with_different_series_rules(node, make_node):
    Heartbeat(node.site, SERVE_PROCESS, None).send_heartbeat()
    worker_node = make_node(rest='[[series_rules]]\nname = "*stealth*"\nrole = "t1c"')
    with pytest.raises(SetupError, match="Give it the node's series_rules"):
        Heartbeat(worker_node.site, "worker", STUB_RUNNER).send_heartbeat()


def test_main_loop_stops_heartbeat_while_critical_task_fails(node, monkeypatch):
    def raise_permission_error():
        events.append("failure")
        if events.count("failure") == 9:
            stop_event.set()
        raise PermissionError

    events, stop_event = [], threading.Event()
    monkeypatch.setattr(loop, "_RETRY_DELAY_S", 0)
    monkeypatch.setattr(loop, "_POLL_INTERVAL_S", 0)
    loop.MainLoop(node.site, lambda: events.append("heartbeat"), None).run(stop_event, raise_permission_error)
    assert events == ["heartbeat", "failure"] * 6 + ["failure"] * 3
