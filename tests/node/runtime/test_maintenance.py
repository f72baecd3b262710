import threading
from types import SimpleNamespace

from node.runtime import maintenance
from node.runtime.maintenance import HOURLY, MaintenanceJob, create_storage_jobs


def test_run_if_idle_skips_overlapping_run_and_waits_ten_times_last_duration(monkeypatch):
    clock, start_times = SimpleNamespace(now_s=0), []

    def run_for_five_seconds():
        start_times.append(clock.now_s)
        clock.now_s += 5
        job.run_if_idle()

    monkeypatch.setattr(maintenance, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    job = MaintenanceJob("slow", HOURLY, run_for_five_seconds)
    for clock.now_s in (0, 30, 60):
        job.run_if_idle()
    assert start_times == [0, 60]


def test_storage_jobs_hold_lock_and_do_nothing_after_stop(node, monkeypatch):
    lock, stop_event, lock_states = threading.Lock(), threading.Event(), []
    monkeypatch.setattr(maintenance, "apply_retention", lambda _: lock_states.append(lock.locked()))
    retention = create_storage_jobs(node.site, lock, stop_event)[0]
    retention.function()
    stop_event.set()
    retention.function()
    assert lock_states == [True]
