"""Prometheus metrics. They are read from the database, so they cover all machines and survive a restart."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from db.states import DeliveryState
from db.tables import Delivery, Output, utc_now
from node.monitoring.health import count_exams_by_state, find_unreported_exams, list_live_workers, list_problems
from node.site import Site


def render_metrics(site: Site) -> bytes:
    """Return the metrics of `site` and of this process in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_SiteCollector(site))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


@dataclass(eq=False)
class _SiteCollector(Collector):
    site: Site

    def collect(self) -> Iterator[GaugeMetricFamily]:
        storage = self.site.storage
        yield _create_gauge("healthy", "1 unless /health reports a problem", not list_problems(self.site))
        yield _create_gauge("disk_free_bytes", "Free space in data_dir", shutil.disk_usage(storage.root).free)
        yield _create_gauge("disk_reserve_bytes", "Free space required to accept images", storage.reserve_bytes)
        yield _create_gauge("inbox_objects", "Objects awaiting indexing", sum(1 for _ in storage.inbox.iterdir()))
        if storage.backup_stamp.exists():
            backup_time = storage.backup_stamp.stat().st_mtime
            yield _create_gauge("backup_timestamp_seconds", "End time of the last backup", backup_time)
        with self.site.database.begin_read() as session:
            worker_count = sum(bool(worker.device) for worker in list_live_workers(self.site, session))
            yield _create_gauge("workers", "Workers that run the models", worker_count)
            yield _create_labelled_gauge("exams", "Exams by state", "state", count_exams_by_state(session))
            age_s = _get_age_s(min(find_unreported_exams(session).values(), default=None))
            yield _create_gauge("oldest_unreported_exam_seconds", "Age, excluding priors and reruns", age_s)
            yield from _collect_deliveries(self.site, session)


def _collect_deliveries(site: Site, session: Session) -> Iterator[GaugeMetricFamily]:
    by_destination = select(Delivery.destination, func.count(), func.min(Delivery.first_attempt_at)).join(Output)
    for state in (DeliveryState.PENDING, DeliveryState.FAILED):
        query = by_destination.where(Delivery.state == state, Output.superseded_at.is_(None))
        rows = session.execute(query.group_by(Delivery.destination)).all()
        zeros = {destination.name: 0.0 for destination in site.settings.destinations}
        counts = zeros | {name: count for name, count, _ in rows}
        yield _create_labelled_gauge(f"deliveries_{state}", "Series count", "destination", counts)
        if state is DeliveryState.PENDING:
            ages = zeros | {name: _get_age_s(since) for name, _, since in rows}
            help_text = "Time since first attempt"
            yield _create_labelled_gauge("oldest_pending_delivery_seconds", help_text, "destination", ages)


def _get_age_s(timestamp: datetime | None) -> float:
    return (utc_now() - timestamp).total_seconds() if timestamp else 0


def _create_gauge(name: str, help_text: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"glionode_{name}", help_text, value)


def _create_labelled_gauge(name: str, help_text: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"glionode_{name}", help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
