"""Which rows a step trains on: a function of the seed and the step alone, so a resume needs no state."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from burnish.data.row import Row
from burnish.data.rows import ROLES, Rows
from burnish.data.spool import Spool
from burnish.data.tally import Dropped, Tally, Voice
from burnish.errors import InputError

T = TypeVar("T")
Encoder = Callable[[Row, Tally], T]

_ALWAYS_ENCODED = 10_000


class Batches(Generic[T]):
    """The training rows as tokens. Each epoch is a fresh shuffle, less the rows that were dropped."""

    def __init__(self, rows: Rows, encode: Encoder[T], seed: int, draws: int | None, voice: Voice) -> None:
        """A run that makes only so many `draws` does not tokenise the rows that it will never reach."""
        self._seed, self._slots = seed, np.full(len(rows), -1)
        self._items: list[T] | Spool[T] = [] if isinstance(rows.store, list) else Spool()
        self._epoch, self._order = -1, self._slots
        enough = len(rows) if draws is None else max(draws, _ALWAYS_ENCODED)
        tally, seen = Tally(), 0
        for index in range(len(rows)) if enough >= len(rows) else self._shuffle(0):
            seen += 1
            for item in _encode([rows[index]], encode, tally):
                self._slots[index] = len(self._items)
                self._items.append(item)
            if len(self._items) == enough:
                break
        label = ROLES["train"] if seen == len(rows) else "training rows that were tokenised"
        _report(tally, len(self._items), seen, label, voice)
        self.size = round(len(self._items) * len(rows) / seen)  # of an epoch; exact if every row was seen
        self.first = self._items[0]

    def take(self, batch: int, size: int) -> list[T]:
        """The batch'th batch, counted from 0. A batch runs on into the next epoch, so none is short."""
        items = []
        for draw in range(batch * size, (batch + 1) * size):
            epoch, place = divmod(draw, len(self._items))
            if epoch != self._epoch:
                slots = self._slots[self._shuffle(epoch)]
                self._epoch, self._order = epoch, slots[slots >= 0]
            items.append(self._items[int(self._order[place])])
        return items

    def _shuffle(self, epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._slots))


def encode_held_out(rows: list[Row], encode: Encoder[T], voice: Voice) -> list[T]:
    tally = Tally()
    items = _encode(rows, encode, tally)
    if rows:
        _report(tally, len(items), len(rows), ROLES["eval"], voice)
    return items


def _encode(rows: Iterable[Row], encode: Encoder[T], tally: Tally) -> list[T]:
    items = []
    for row in rows:
        try:
            items.append(encode(row, tally))
        except Dropped as reason:
            tally.drop(reason, row.place)
    return items


def _report(tally: Tally, kept: int, seen: int, label: str, voice: Voice) -> None:
    sentences = tally.sentences(seen, label)
    if not kept:
        raise InputError(f"No row is left. {' '.join(sentences)} Change that setting, or the rows.")
    for sentence in sentences:
        voice.warn(sentence)
