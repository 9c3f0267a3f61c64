"""Named numbers about a step, and a clock for its phases."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Metrics = dict[str, float | None]  # None: there is nothing to report


class Stopwatch:
    def __init__(self, synchronize: Callable[[], None]) -> None:
        """`synchronize` waits for the device, so that time is put down to the phase that spent it."""
        self._synchronize = synchronize
        self.seconds: Metrics = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._synchronize()
        self.seconds[f"time/{name}"] = time.perf_counter() - start
