"""Lets a command run the node and wait until its exams are finished."""

import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from time import sleep

from sqlalchemy.orm import Session

from db import queries
from db.states import AWAITS_COMPARISON, COMPARISON_FAILED, FetchState
from db.tables import Exam, Search, utc_now
from node.records.deliveries import requires_acceptance
from node.records.history.patient_history import load_history
from node.records.views.listings import build_exam_row
from node.records.views.rows import Row
from node.site import Site
from pipelines.errors import GlionodeError

_POLL_INTERVAL_S = 0.5


@contextmanager
def ensure_node_running(site: Site, *, with_listener: bool) -> Iterator[Callable[[], None]]:
    """Run the node in a thread, optionally `with_listener`, unless one is already serving `site`.

    Yield a function that sleeps for one poll interval, and raises the error of that thread if it has failed.
    """
    if site.storage.is_served():
        yield lambda: sleep(_POLL_INTERVAL_S)
        return
    from node.runtime.service import run_node

    stop_event = threading.Event()
    with ThreadPoolExecutor() as executor:
        future = executor.submit(run_node, site, stop_event, with_listener=with_listener)
        try:
            yield lambda: future.result() if wait([future], _POLL_INTERVAL_S).done else None
        finally:
            stop_event.set()


def wait_for_studies(
    site: Site, search_id: int, pause: Callable[[], None], on_progress: Callable[[str], None]
) -> tuple[list[str], str]:
    """Wait for search `search_id`, and return the UIDs of the retrieved studies and the search's note.

    `pause` is called between polls, and `on_progress` with each new status. Raise GlionodeError if the archive fails.
    """
    last_status = ""
    while True:
        with site.database.begin_read() as session:
            search = session.get_one(Search, search_id)
            requested = [prior for prior in search.priors if prior.state is not FetchState.SKIPPED]
        uids = [prior.study_instance_uid for prior in requested if prior.state in (FetchState.DONE, FetchState.PARTIAL)]
        if search.failure_count:
            raise GlionodeError(f"The archive failed after {len(uids)} studies. {search.error_message}")
        if search.state is FetchState.DONE:
            return uids, search.note
        status = f"Retrieved {len(uids)} of {len(requested)} studies" if search.was_answered else "Searching"
        if status != last_status:
            on_progress(last_status := status)
        pause()


def wait_for_exams(
    site: Site, study_uids: Collection[str], pause: Callable[[], None], on_progress: Callable[[str], None]
) -> list[Row]:
    """Wait until the exams of `study_uids` are processed, compared and offered once to each destination.

    Return their rows. `pause` is called between polls, and `on_progress` with each new status.
    """
    last_status, inbox_files = "", site.storage.list_inbox_files()
    while any(path.exists() for path in inbox_files):
        pause()
    while True:
        with site.database.begin_read() as session:
            exams = queries.find_exams_by_study(session, study_uids)
            unfinished_count = sum(exam.is_unfinished for exam in exams)
            if not unfinished_count and not any(_has_pending_work(site, session, exam) for exam in exams):
                return [build_exam_row(exam) for exam in exams]
        if (status := f"Processed {len(exams) - unfinished_count} of {len(exams)} exams") != last_status:
            on_progress(last_status := status)
        pause()


def _has_pending_work(site: Site, session: Session, exam: Exam) -> bool:
    patient = exam.patient.root_patient
    if patient.revision and (patient.due_at is None or patient.due_at <= utc_now()):
        return True  # the follow-up task may issue or reissue outputs
    finished_exams = (row for row in patient.all_exams if not row.is_unfinished)
    deliveries = (delivery for row in finished_exams for delivery in row.pending_deliveries)
    if any(not delivery.attempts and not requires_acceptance(site, delivery.output.result) for delivery in deliveries):
        return True
    if not (result := exam.trusted_result) or exam.reason.startswith(COMPARISON_FAILED):
        return False
    is_comparable = exam.date and result.has_anatomy
    is_compared = not is_comparable or load_history(site, session, exam.patient).get_comparison(exam.id)
    return not is_compared or exam.reason == AWAITS_COMPARISON
