"""Logging. Logs identify exams by ID, and contain no patient names or patient IDs."""

import logging
import os
import re
import threading
import traceback
import warnings
from dataclasses import dataclass

logger = logging.getLogger(__name__)

_FORMAT = "%(asctime)s %(levelname)s %(message)s"
_PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}
_BURST_COUNT, _WINDOW_S, _MAX_TRACKED_MESSAGES = 10, 60, 1000
_SHA256 = re.compile(r"[0-9a-f]{64}")


class _JournalFormatter(logging.Formatter):
    """Prefixes each line with its syslog priority. The journal adds the timestamp."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, 7)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


class RateLimitFilter(logging.Filter):
    """Passes one record every ten seconds, without its traceback."""

    _next_allowed_s = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if record.created < self._next_allowed_s:
            return False
        self._next_allowed_s, record.exc_info = record.created + 10, None
        return True


@dataclass
class _Window:
    start_s: float
    record_count: int = 0


class RepeatFilter(logging.Filter):
    """Passes `_BURST_COUNT` equal messages per `_WINDOW_S`. The first of the next window gives the suppressed count.

    Messages that differ only in an object's hash are equal, since a fault of one image usually affects its series.
    """

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[str, _Window] = {}
        self._lock = threading.Lock()

    def filter(self, record: logging.LogRecord) -> bool:
        try:
            message = record.getMessage()
        except TypeError, ValueError:  # the handler reports a malformed record, without raising in the caller
            return True
        key, suffix = _SHA256.sub("", message), ""
        with self._lock:
            window = self._windows.pop(key, None) or _Window(record.created)
            if not 0 <= record.created - window.start_s < _WINDOW_S:
                if window.record_count > _BURST_COUNT:
                    suffix = f" [{window.record_count - _BURST_COUNT} repeats were suppressed]"
                window = _Window(record.created)
            window.record_count += 1
            self._windows[key] = window
            if len(self._windows) > _MAX_TRACKED_MESSAGES:
                del self._windows[next(iter(self._windows))]  # the least recently logged
            if window.record_count == _BURST_COUNT:
                suffix = f" [repeats are suppressed for up to {_WINDOW_S} s]"
            record.msg, record.args = message + suffix, None
            return window.record_count <= _BURST_COUNT


def _is_stderr_journal() -> bool:
    if not (stream := os.environ.get("JOURNAL_STREAM")):
        return False
    stderr = os.fstat(2)
    return stream == f"{stderr.st_dev}:{stderr.st_ino}"


def configure_logging() -> None:
    """Send the log to stderr with repeats limited, and silence warnings and the DICOM libraries."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JournalFormatter() if _is_stderr_journal() else logging.Formatter(_FORMAT))
    handler.addFilter(RepeatFilter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("node").setLevel(logging.INFO)
    # The DICOM libraries log invalid values, including patient names. The node logs the relevant errors itself.
    for library in ("pydicom", "pynetdicom", "highdicom"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")


def log_failure(error: Exception) -> str:
    """Log the traceback of `error` without its message, which can quote a header. Return the message for storage."""
    from db.database import is_outage
    from node.storage import is_disk_full

    if is_outage(error):
        logger.error("The database does not answer, or is full (%s).", type(getattr(error, "orig", error)).__name__)
    elif is_disk_full(error):
        logger.error("The disk is nearly full. Work goes on once there is room.")
    else:
        logger.error("%s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return f"{type(error).__name__}: {error}."
