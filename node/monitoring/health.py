"""Health checks: the conditions that prevent the node from working."""

import time
from datetime import datetime, timedelta

from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from db.states import AWAITS_COMPARISON, COMPARISON_FAILED, UNFINISHED_STATES, ExamState
from db.tables import SERVE_PROCESS, Exam, Result, Worker, utc_now
from node.site import Site

NO_DATABASE = "the database does not answer"
LOW_DISK_SPACE = "the disk is nearly full, so images are refused"
NO_NODE = "the node is not running, or has stalled"
UNINDEXED_OBJECTS = "some objects could not be indexed, and the log names them"
STALE_BACKUP = "the last backup is over two days old"
NO_WORKER = "no worker runs the models"


def list_live_workers(site: Site, session: Session) -> list[Worker]:
    """Return the live processes of `site`, oldest first.

    A live node expires silent workers itself. Otherwise liveness is judged by the age of each heartbeat.
    """
    cutoff = utc_now() - timedelta(seconds=site.settings.workers.takeover_seconds)
    workers = session.scalars(select(Worker).where(Worker.seen_at.is_not(None)).order_by(Worker.started_at)).all()
    recent = [worker for worker in workers if worker.seen_at and worker.seen_at > cutoff]
    return list(workers) if any(worker.name == SERVE_PROCESS for worker in recent) else recent


def list_problems(site: Site) -> list[str]:
    """Return the messages for the conditions that make `site` unhealthy, most severe first."""
    problems = [] if site.storage.has_free_space() else [LOW_DISK_SPACE]
    if site.storage.list_quarantined_files():
        problems.append(UNINDEXED_OBJECTS)
    try:
        with site.database.begin_read() as session:
            workers = list_live_workers(site, session)
    except DBAPIError:
        return [NO_DATABASE, *problems]
    if not any(worker.name == SERVE_PROCESS for worker in workers):
        return [NO_NODE, *problems]
    return problems if any(worker.device for worker in workers) else [NO_WORKER, *problems]


def list_problems_and_warnings(site: Site) -> list[str]:
    """Return the problems of `site`, followed by the warnings that do not affect its health."""
    stamp = site.storage.backup_stamp
    return list_problems(site) + [STALE_BACKUP] * (stamp.exists() and time.time() - stamp.stat().st_mtime > 2 * 86400)


def format_health_summary(site: Site) -> list[str]:
    """Return human-readable lines with the exam counts, workers and problems of `site`."""
    with site.database.begin_read() as session:
        counts = {state: count for state, count in count_exams_by_state(session).items() if count}
        workers = [f"{worker.name} ({worker.device})" for worker in list_live_workers(site, session) if worker.device]
    lines = {
        "Exams": ", ".join(f"{count} {state}" for state, count in counts.items()),
        "Workers": "; ".join(workers),
        "Warnings": "; ".join(list_problems_and_warnings(site)),
    }
    return [f"{title}: {text}." for title, text in lines.items() if text]


def count_exams_by_state(session: Session) -> dict[str, int]:
    """Return the number of exams in every state, including zeros."""
    counts = session.execute(select(Exam.state, func.count()).group_by(Exam.state))
    return {str(state): 0 for state in ExamState} | {str(state): count for state, count in counts}


def find_unreported_exams(session: Session) -> dict[int, datetime]:
    """Return, by exam ID, since when each exam has awaited its result or report. Priors and reruns are excluded."""
    unfinished = select(Exam.id, Exam.last_received_at).where(
        Exam.state.in_(UNFINISHED_STATES), ~Exam.is_background, ~Exam.is_rerun_requested
    )
    uncompared = (Exam.reason == AWAITS_COMPARISON) | Exam.reason.startswith(COMPARISON_FAILED)
    ready = select(Exam.id, Result.created_at).join(Result).where(Exam.state == ExamState.READY, uncompared)
    rows = (*session.execute(unfinished), *session.execute(ready.where(Result.superseded_at.is_(None))))
    return {row[0]: row[1] for row in rows}
