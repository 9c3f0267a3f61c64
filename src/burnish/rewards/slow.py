"""Names a reward that is taking long, while it is still running."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE = 20.0  # seconds


class SlowWarning:
    """The wait triples after each warning: an always slow reward goes quiet, and a hung one does not."""

    def __init__(self, name: str, advice: str, warn: Callable[[str], None]) -> None:
        self._name, self._advice, self._warn = name, advice, warn
        self._patience = _PATIENCE

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        threading.Thread(target=self._watch, args=[done], daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _watch(self, done: threading.Event) -> None:
        waited = 0.0
        while not done.wait(self._patience - waited):
            waited, self._patience = self._patience, 3 * self._patience
            self._warn(
                f"The reward '{self._name}' is still scoring one batch after {waited:g} s.{self._advice}"
            )
