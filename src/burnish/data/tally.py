"""Counts the rows that something happened to, so that it is said once and never left unsaid."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_NOTES = 5.0


class Reporter(Protocol):
    def note(self, message: str, style: str = "") -> None: ...

    def warn(self, message: str) -> None: ...


class Silent:
    """A reporter that says nothing."""

    def note(self, message: str, style: str = "") -> None: ...

    def warn(self, message: str) -> None: ...


class Pace:
    """Shows the progress of work that turns out to be slow."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._last = reporter, time.monotonic()

    def note(self, message: str) -> None:
        if (now := time.monotonic()) - self._last >= _SECONDS_BETWEEN_NOTES:
            self._reporter.note(message, "dim")
            self._last = now


class Dropped(Exception):
    """A row is well formed, but nothing can be learned from it. The message says why."""


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, event: str, place: str, count: int = 1) -> None:
        self._counts[event] += count
        self._first.setdefault(event, place)

    def attempt(self, work: Callable[..., T], *arguments: Any, place: str) -> T | None:
        """The result of some work on a row, or None if it drops the row."""
        try:
            return work(*arguments)
        except Dropped as reason:
            self.add(f"dropped: {reason}", place)
            return None

    def events(self) -> list[str]:
        return list(self._counts)

    def sentences(self, total: int, rows: str) -> list[str]:
        """`rows` says what was counted, such as "training rows"."""
        return [
            f"{count:,} of {total:,} {rows} {event} (such as {self._first[event]})."
            for event, count in self._counts.most_common()
        ]
