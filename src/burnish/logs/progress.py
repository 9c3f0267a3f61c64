"""How far a long job is, and how long it has left: a bar on a terminal, and a line now and then elsewhere."""

import time
from collections.abc import Callable

from rich.console import RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_FRAMES = 15.0, 0.2


class Progress:
    def __init__(
        self, total: int, unit: str, show: Callable[[RenderableType | str], None], is_live: bool
    ) -> None:
        self.label, self._total, self._unit, self._show, self._is_live = "", total, unit, show, is_live
        self._done = self._computed = 0
        self._began = self._last_shown = time.monotonic()

    def extend(self, count: int) -> None:
        """More work has turned up."""
        self._total += count

    def advance(self, count: int = 1, is_stored: bool = False) -> None:
        """Work that was stored from an earlier try says nothing of the pace."""
        self._done += count
        self._computed += count * (not is_stored)
        wait, now = _SECONDS_BETWEEN_FRAMES if self._is_live else _SECONDS_BETWEEN_LINES, time.monotonic()
        if now - self._last_shown >= wait:
            self._last_shown = now
            self._show(self.bar() if self._is_live else f"{self.label}: {self._words()}")

    def bar(self) -> RenderableType:
        line = Table.grid(padding=(0, 1))
        line.add_row(Text(self.label), ProgressBar(self._total, self._done, width=24), self._words())
        return line

    def _words(self) -> str:
        done = min(self._done, self._total)  # work that ran out of memory is counted again
        pace = (time.monotonic() - self._began) / max(self._computed, 1)
        is_known = self._computed >= min(self._total / 20, 64)  # the first of a batch waits for all of it
        left = f", time left {duration(pace * (self._total - done))}" if self._computed and is_known else ""
        return f"{done:,}/{self._total:,} {self._unit}{left}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"
