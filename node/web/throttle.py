"""Exponential backoff for failed logins."""

import threading
import time
from collections.abc import Callable

# The limit per name is higher than per address and name, because reaching it also locks the legitimate user out.
_ATTEMPTS_BEFORE_BACKOFF = {"pair": 5, "name": 20, "address": 30}
_MAX_DELAY_S, _EXPIRY_S = 900, 86400


class LoginThrottle:
    """Counts failed logins per name, per address and per pair of both. It is thread-safe."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._failures: dict[tuple[str, str], tuple[int, float]] = {}

    def register_attempt(self, name: str, address: str) -> float:
        """Return the seconds to wait before a login as `name` from `address`, or 0 if it may proceed now.

        An allowed attempt counts as failed until `register_success`, so concurrent attempts cannot exceed the limit.
        """
        keys, now = _build_keys(name, address), self._clock()
        with self._lock:
            self._failures = {key: entry for key, entry in self._failures.items() if now - entry[1] < _EXPIRY_S}
            entries = {key: self._failures.get(key, (0, now)) for key in keys}
            delays_s = [
                last_at + min(2 ** min(count - _ATTEMPTS_BEFORE_BACKOFF[kind] + 1, 20), _MAX_DELAY_S) - now
                for (kind, _), (count, last_at) in entries.items()
                if count >= _ATTEMPTS_BEFORE_BACKOFF[kind]
            ]
            if (delay_s := max(delays_s, default=0)) > 0:
                return float(delay_s)
            self._failures |= {key: (count + 1, now) for key, (count, _) in entries.items()}
        return 0

    def register_success(self, name: str, address: str) -> None:
        """Withdraw the last attempt for `name` and `address`, and reset the failure count of that pair."""
        with self._lock:
            for key in _build_keys(name, address):
                count, last_at = self._failures.pop(key, (1, 0))
                if key[0] != "pair" and count > 1:
                    self._failures[key] = count - 1, last_at


def _build_keys(name: str, address: str) -> list[tuple[str, str]]:
    name = name.strip().casefold()[:64]
    return [("pair", f"{address} {name}"), ("name", name), ("address", address)]
