"""Timing of processing stages."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopwatch:
    """Accumulates the duration of each stage in `timings_s`, and calls `on_stage` with its name when it starts."""

    def __init__(self, on_stage: Callable[[str], None] = lambda _: None) -> None:
        self.timings_s: dict[str, float] = {}
        self._on_stage = on_stage

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Add the duration of the `with` block to the stage `name`."""
        self._on_stage(name)
        start = time.perf_counter()
        yield
        self.timings_s[name] = round(self.timings_s.get(name, 0) + time.perf_counter() - start, 3)
