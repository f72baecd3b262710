"""Webhook alerts. Each is sent once and names only exam IDs, because an exam's reason can quote free text."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import httpx
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from db.states import Attention, DeliveryState
from db.tables import Alert, Delivery, Exam, Output, utc_now
from node.logs import log_failure
from node.monitoring.health import NO_DATABASE, find_unreported_exams, list_problems_and_warnings
from node.site import Site

logger = logging.getLogger(__name__)

type AlertKeys = set[tuple[str, int]]
"""Pairs of an alert's kind and its exam ID, which is 0 for a problem of the site."""

_TITLE_BY_KIND = {
    "held": "Held exams",
    "failed": "Failed exams",
    "stuck": "Exams whose delivery is stuck",
    "late": "Exams that still have no report",
}
_MIN_PROBLEM_DURATION_S = 120
_POLL_INTERVAL_S, _RETRY_DELAY_S, _TIMEOUT_S, _MAX_LISTED_IDS = 5, 60, 10, 20


@contextmanager
def run_alerter(site: Site) -> Iterator[None]:
    """Send the alerts of `site` until the block ends, in a separate thread so that a slow webhook blocks nothing."""

    def poll_alerts(alerter: Alerter) -> None:
        delay_s = _POLL_INTERVAL_S
        while not stop.wait(delay_s):
            try:
                delay_s = _POLL_INTERVAL_S if alerter.send_new_alerts() else _RETRY_DELAY_S
            except Exception as error:  # noqa: BLE001 - the thread must survive any error
                log_failure(error)

    stop = threading.Event()
    if site.settings.alerts.webhook_url:
        threading.Thread(target=poll_alerts, args=(Alerter(site),), daemon=True).start()
    try:
        yield
    finally:
        stop.set()


class Alerter:
    """Sends new alerts to the webhook. Sent alerts are stored in the database, so a restart does not repeat them."""

    def __init__(self, site: Site) -> None:
        self._site, self._first_seen_s = site, dict[str, float]()
        with site.database.begin_read() as session:
            self._sent = self._stored = {(alert.kind, alert.subject_id) for alert in session.scalars(select(Alert))}

    def send_new_alerts(self) -> bool:
        """Post all new alerts in one message. Return False if that failed and must be retried."""
        problems = list_problems_and_warnings(self._site)
        if NO_DATABASE in problems:
            alerts = self._sent | self._filter_persistent(problems)
        else:
            with self._site.database.begin_read() as session:
                alerts = _find_exam_alerts(self._site, session) | self._filter_persistent(problems)
        if alerts - self._sent and not _post_alerts(self._site, alerts - self._sent):
            return False
        self._sent = alerts
        if NO_DATABASE not in problems and self._stored != alerts:
            with self._site.database.begin_write() as session:
                session.execute(delete(Alert))
                session.add_all(Alert(kind=kind, subject_id=exam_id) for kind, exam_id in alerts)
            self._stored = alerts
        return True

    def _filter_persistent(self, problems: list[str]) -> AlertKeys:
        """Return the alerts for those `problems` that have outlasted a restart of a worker or the database."""
        now_s = time.monotonic()
        min_duration_s = min(_MIN_PROBLEM_DURATION_S, 60 * self._site.settings.alerts.stuck_minutes)
        self._first_seen_s = {problem: self._first_seen_s.get(problem, now_s) for problem in problems}
        ages_s = {(problem, 0): now_s - since_s for problem, since_s in self._first_seen_s.items()}
        return {key for key, age_s in ages_s.items() if age_s >= min_duration_s or key in self._sent}


def _find_exam_alerts(site: Site, session: Session) -> AlertKeys:
    stopped = session.execute(select(Exam.state, Exam.id).where(Exam.attention == Attention.STOPPED))
    cutoff = utc_now() - timedelta(minutes=site.settings.alerts.stuck_minutes)
    is_overdue = (Delivery.state == DeliveryState.PENDING) & (Delivery.first_attempt_at < cutoff)
    is_stuck = (Delivery.state == DeliveryState.FAILED) | is_overdue
    stuck = select(Output.exam_id).join(Delivery).where(is_stuck, Output.superseded_at.is_(None))
    alerts = {(str(state), exam_id) for state, exam_id in stopped}
    alerts |= {("stuck", exam_id) for exam_id in session.scalars(stuck)}
    unreported = find_unreported_exams(session)
    return alerts | {("late", exam_id) for exam_id, since in unreported.items() if since < cutoff}


def _post_alerts(site: Site, alerts: AlertKeys) -> bool:
    ids_by_kind = {kind: sorted(exam_id for key, exam_id in alerts if key == kind) for kind in _TITLE_BY_KIND}
    problems = sorted(kind for kind, _ in alerts if kind not in _TITLE_BY_KIND)
    lines = [
        f"{_TITLE_BY_KIND[kind]}: {', '.join(map(str, exam_ids[:_MAX_LISTED_IDS]))}"
        + (f" and {len(exam_ids) - _MAX_LISTED_IDS} more." if len(exam_ids) > _MAX_LISTED_IDS else ".")
        for kind, exam_ids in ids_by_kind.items()
        if exam_ids
    ]
    lines += [f"{problem.capitalize()}." for problem in problems]
    ae_title = site.settings.listener.ae_title
    message = {"text": f"{ae_title}: {' '.join(lines)}", "node": ae_title, **ids_by_kind, "problems": problems}
    try:
        response = httpx.post(site.settings.alerts.webhook_url, json=message, timeout=_TIMEOUT_S)
    except (httpx.HTTPError, httpx.InvalidURL) as error:  # its message contains the URL, which is often a secret
        logger.warning("The webhook cannot be reached (%s). The alert will be retried.", type(error).__name__)
        return False
    if response.status_code >= 300:
        logger.warning("The webhook returned HTTP %d. The alert will be retried.", response.status_code)
    return response.status_code < 300
