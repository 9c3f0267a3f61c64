"""Counts the rows that something happened to, so that it is said once and never left unsaid."""

from collections import Counter
from typing import Protocol


class Voice(Protocol):
    def note(self, message: str, style: str = "") -> None: ...

    def warn(self, message: str) -> None: ...


class Dropped(Exception):
    """A row is well formed, but nothing can be learned from it. The message says why."""


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, event: str, place: str) -> None:
        self._counts[event] += 1
        self._first.setdefault(event, place)

    def drop(self, reason: Dropped, place: str) -> None:
        self.add(f"dropped: {reason}", place)

    def events(self) -> list[str]:
        return list(self._counts)

    def sentences(self, total: int, rows: str) -> list[str]:
        """`rows` says what was counted, such as "training rows"."""
        return [
            f"{count:,} of {total:,} {rows} {event} (such as {self._first[event]})."
            for event, count in self._counts.most_common()
        ]
