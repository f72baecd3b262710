"""Heartbeats of the processes of a site, which DBOS does not provide."""

import hashlib
import logging
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from sqlalchemy import delete, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from db.tables import SERVE_PROCESS, Worker, utc_now
from node.runtime.model_process import ModelProcess
from node.settings import Settings
from node.site import Site
from pipelines.errors import SetupError
from pipelines.provenance import SOFTWARE_VERSION

logger = logging.getLogger(__name__)

_HEARTBEATS_PER_TAKEOVER = 6
_REMEDIES = {
    "release": "Install the same release on every machine.",
    "data_dir": "Mount the same directory on every machine.",
    "models": "Give every machine the same models and the same settings under [models].",
    "settings": "Give it the node's series_rules, default_issuers, destinations and [models], and restart both.",
    "host": "SQLite serves one machine only. Move to PostgreSQL with `glionode move-database`.",
}


class Heartbeat:
    """The `Worker` row of the process `name`. A worker's setup must match that of the node and of older workers."""

    def __init__(self, site: Site, name: str, model_process: ModelProcess | None) -> None:
        self._site, self._next_heartbeat_s, host = site, 0.0, socket.gethostname()
        setup = {
            "release": SOFTWARE_VERSION,
            "data_dir": site.storage.get_site_id(),
            "models": model_process.fingerprints if model_process else "",
            "settings": _hash_shared_settings(site.settings),
            "host": host if site.database.engine.name == "sqlite" else "",
        }
        device = model_process.device if model_process else ""
        self._row = Worker(name=name, host=host, device=device, setup=setup, started_at=utc_now())

    def send_heartbeat(self) -> None:
        """Update the row if a heartbeat is due. Raise SetupError if the setup does not match."""
        if time.monotonic() < self._next_heartbeat_s:
            return
        with self._site.database.begin_write() as session:
            self._check_peers(session)
            self._row.seen_at = utc_now()
            session.merge(self._row)
        interval_s = self._site.settings.workers.takeover_seconds / _HEARTBEATS_PER_TAKEOVER
        self._next_heartbeat_s = time.monotonic() + interval_s

    def wait_until_compatible(self) -> None:
        """Block until the setup matches. After a mismatch, the next heartbeat ends the process.

        This is called before each model task, since the node may have restarted with other settings.
        """
        while True:
            with suppress(SetupError, DBAPIError), self._site.database.begin_read() as session:
                self._check_peers(session)
                return
            time.sleep(1)

    def _check_peers(self, session: Session) -> None:
        worker = self._row
        for peer in session.scalars(select(Worker)) if worker.name != SERVE_PROCESS else ():
            if peer.name == SERVE_PROCESS or peer.started_at < worker.started_at:
                _check_same_setup(worker, peer)

    def unregister_worker(self) -> None:
        """Delete the row of a worker, or clear `seen_at` in that of the node."""
        with self._site.database.begin_write() as session:
            name = self._row.name
            statement = update(Worker).values(seen_at=None) if name == SERVE_PROCESS else delete(Worker)
            session.execute(statement.where(Worker.name == name))


def _hash_shared_settings(settings: Settings) -> str:
    """Return a hash of the `settings` that affect a result or its destinations."""
    fields = {
        "series_rules": True,
        "listener": {"default_issuers"},
        "destinations": {"__all__": {"name"}},
        "models": {"brain", "tumour", "for_missing_sequences", "incomplete_exams", "mirroring", "folds", "members"},
    }
    return hashlib.sha256(settings.model_dump_json(include=fields).encode()).hexdigest()[:12]  # type: ignore[arg-type]


def _check_same_setup(worker: Worker, peer: Worker) -> None:
    for key, remedy in _REMEDIES.items():
        actual, expected = worker.setup[key], peer.setup.get(key)
        if actual and expected and actual != expected:
            raise SetupError(f"This worker has the {key} {actual}, and {peer.name} has {expected}. {remedy}")


@dataclass
class WorkerMonitor:
    """Detects missing heartbeats. It times them on the local clock, since the clocks of two machines may differ."""

    site: Site
    _last_seen: dict[str, tuple[datetime | None, float]] = field(default_factory=dict)

    def remove_timed_out_workers(self) -> None:
        """Delete the row of each worker whose heartbeat has not changed for `takeover_seconds`."""
        with self.site.database.begin_read() as session:
            heartbeats = session.execute(select(Worker.name, Worker.seen_at).where(Worker.name != SERVE_PROCESS)).all()
        now_s, previous = time.monotonic(), self._last_seen
        self._last_seen = {
            name: previous[name] if name in previous and previous[name][0] == seen_at else (seen_at, now_s)
            for name, seen_at in heartbeats
        }
        for name, (seen_at, since_s) in self._last_seen.items():
            if now_s - since_s > self.site.settings.workers.takeover_seconds:
                logger.warning("The worker %s has sent no heartbeat within takeover_seconds.", name)
                with self.site.database.begin_write() as session:
                    session.execute(delete(Worker).where(Worker.name == name, Worker.seen_at == seen_at))

    def reset_timers(self) -> None:
        """Restart the timeouts after a database outage, during which no worker could send a heartbeat."""
        self._last_seen = {}
