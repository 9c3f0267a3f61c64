"""Which rows a step trains on: a function of the seed and the step alone, so a resume needs no state."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from burnish.data.row import Row
from burnish.data.rows import ROLES, Rows
from burnish.data.spool import Spool
from burnish.data.survey import SURVEY, Survey, SurveyFile
from burnish.data.tally import Dropped, Pace, Reporter, Tally
from burnish.errors import InputError, RunFailed, counted

T = TypeVar("T")
Encoder = Callable[[Row, Tally], T]  # it may also have `many(rows, tally)`, with None for a dropped row

_ALWAYS_ENCODED = 10_000
_WORTH_REMEMBERING = 1_000
_CHUNK = 256


Order = Callable[[int, int], NDArray[np.int64]]  # from the number of rows and the epoch, to their order


class Epochs(NamedTuple):
    """An order in which no batch runs on into the next epoch, so the last of each may be short."""

    order: Order
    unit: int = 1  # each epoch leaves out the rows beyond a multiple of this


class Batches(Generic[T]):
    """The training rows as tokens. Sources with weights take turns, each at its own pace through its rows."""

    def __init__(
        self,
        rows: Rows,
        encode: Encoder[T],
        seed: int,
        draws: int | None,
        reporter: Reporter,
        file: SurveyFile | None = None,
        epochs: Epochs | None = None,
    ) -> None:
        """A run that makes only so many `draws` does not tokenise the rows that it will never reach.

        If the `file` says which rows are dropped, the others are tokenised only as they come up.
        """
        self._rows, self._sources = rows, [share for share in rows.shares if share.weight]
        weights = [Fraction(str(share.weight)) for share in self._sources] or [Fraction(1)]
        self._shares = [weight / sum(weights) for weight in weights]
        self._later_shares = [weight / sum(weights[number:]) for number, weight in enumerate(weights)]
        self._epochs, order = epochs, epochs.order if epochs else None
        self._streams = (
            [] if self._sources else [_Shuffled(rows, encode, [seed], draws, reporter, file, order)]
        )
        for number, source in enumerate(self._sources):
            if not (own := rows.of_source(source)):
                raise InputError(
                    f"data.eval_split holds out every row of {source.name}. Lower it, or remove that source."
                )
            own_draws = draws and math.ceil(draws * self._shares[number]) + len(weights)
            own_file = file and replace(file, path=file.path.with_stem(f"{file.path.stem}-{number}"))
            self._streams.append(_Shuffled(own, encode, [seed, number], own_draws, reporter, own_file))
        self.size = sum(stream.size for stream in self._streams)  # of an epoch
        self.first = self._streams[0].first

    def take(self, batch: int, size: int) -> list[T]:
        """The batch'th batch, counted from 0. Without `epochs` it runs on into the next, so none is short."""
        start, end = batch * size, (batch + 1) * size
        if self._epochs:
            epoch, place = divmod(start, self.epoch_length(size))
            start = epoch * self.size + place
            end = min(start + size, (epoch + 1) * self.size - self.size % self._epochs.unit)
        return [self._draw(number) for number in range(start, end)]

    def epoch_length(self, size: int) -> int:
        """In rows. A short batch counts as a whole one."""
        if not self._epochs:
            return self.size
        if self.size < (unit := self._epochs.unit):
            raise InputError(
                f"A batch takes {unit:,} rows, and there are only {self.size:,}. Lower the batch size."
            )
        return math.ceil((self.size - self.size % unit) / size) * size

    def until_all_are_seen(self, size: int, most: int) -> Iterator[list[T]]:
        """The first batches. With weights, a large source may take several epochs to show all its rows."""
        draws = max(stream.size / share for stream, share in zip(self._streams, self._shares, strict=True))
        is_whole = not (self._epochs and self.size % self._epochs.unit)  # or any epoch may bring a new row
        count = min(most, math.ceil(draws / size)) if is_whole else most
        return (self.take(number, size) for number in range(count))

    def remember(self) -> None:
        """Write the files for a resume. The run's folder must exist."""
        for stream in self._streams:
            stream.remember()

    def describe(self, draws: int) -> list[str]:
        """What each of several sources gives to a run of so many draws."""
        if self._sources:
            parts = [(stream.size, float(s)) for stream, s in zip(self._streams, self._shares, strict=True)]
        else:
            sizes = [len(self._rows.of_source(source)) for source in self._rows.shares]
            parts = [(size, size / len(self._rows)) for size in sizes]
        return [
            f"{source.name}: {100 * share:.3g}% of the rows drawn, which is {_passes(draws * share, size)} "
            f"over its {counted(size, 'row')} in this run."
            for source, (size, share) in zip(self._sources or self._rows.shares, parts, strict=True)
        ]

    def _draw(self, number: int) -> T:
        """A source takes a draw whenever its share of the draws so far reaches a whole number. The others
        divide the remaining draws in the same way, so the shares hold in every stretch of the run."""
        for stream, share in zip(self._streams, self._later_shares, strict=True):
            taken = math.floor(number * share)
            if math.floor((number + 1) * share) > taken:
                return stream.draw(taken)
            number -= taken
        raise AssertionError("the last source takes every draw that is left")


def _passes(draws: float, rows: int) -> str:
    count = f"{draws / max(rows, 1):,.2f}".rstrip("0").rstrip(".")
    return f"{count} pass{'es' * (count != '1')}"


class _Shuffled(Generic[T]):
    """Rows without end. Each pass is a fresh shuffle, less the rows that were dropped."""

    def __init__(
        self,
        rows: Rows,
        encode: Encoder[T],
        seed: list[int],
        draws: int | None,
        reporter: Reporter,
        file: SurveyFile | None,
        order: Order | None = None,
    ) -> None:
        """`seed` is the run's, and then the source's number if there are several."""
        self._rows, self._encode, self._seed, self._file = rows, encode, seed, file
        self._given_order = order
        self._items: list[T] | Spool[T] = [] if isinstance(rows.store, list) else Spool()
        self._slots = np.full(len(rows), -1)  # where each row's tokens are among the items
        enough = len(rows) if draws is None else min(len(rows), max(draws, _ALWAYS_ENCODED))
        candidates = np.arange(len(rows)) if enough == len(rows) else self._shuffle(0)
        self._identity = [rows.fingerprint, len(rows), *seed, enough]
        self._survey = (file and file.read(self._identity)) or self._encode_all(candidates, enough, reporter)
        for sentence in self._survey.warnings:
            reporter.warn(sentence)
        seen = candidates[: self._survey.seen]
        kept = seen[~np.isin(seen, self._survey.dropped)]
        self._is_kept = np.isin(np.arange(len(rows)), kept)
        self._epoch, self._order = -1, kept
        self.size = round(len(kept) * len(rows) / len(seen))  # of an epoch; exact if every row was seen
        self.first = self._item(int(kept[0]))

    def draw(self, number: int) -> T:
        epoch, place = divmod(number, len(self._order))
        if epoch != self._epoch:
            shuffled = self._shuffle(epoch)
            self._epoch, self._order = epoch, shuffled[self._is_kept[shuffled]]
        return self._item(int(self._order[place]))

    def remember(self) -> None:
        if self._file and self._survey.seen >= _WORTH_REMEMBERING:
            self._file.write(self._identity, self._survey)

    def _encode_all(self, candidates: NDArray[np.int64], enough: int, reporter: Reporter) -> Survey:
        tally, pace, seen, dropped = Tally(), Pace(reporter), 0, []
        if enough >= _WORTH_REMEMBERING:
            reporter.note(f"Tokenising {enough:,} training rows.", "dim")
        while (chunk := candidates[seen : seen + min(_CHUNK, enough - len(self._items))].tolist()) != []:
            items = _encode([self._rows[index] for index in chunk], self._encode, tally)
            for index, item in zip(chunk, items, strict=True):
                if item is None:
                    dropped.append(index)
                else:
                    self._keep(index, item)
            seen += len(chunk)
            pace.note(f"Tokenised {len(self._items):,} of {enough:,} training rows.")
        label = ROLES["train"] if seen == len(candidates) else "training rows that were tokenised"
        return Survey(seen, dropped, _warnings(tally, len(self._items), seen, label))

    def _item(self, index: int) -> T:
        if self._slots[index] < 0:
            row = self._rows[index]
            try:
                self._keep(index, self._encode(row, Tally()))
            except Dropped as reason:
                raise RunFailed(
                    f"{row.place} could be trained on when the run began, and now {reason}. Delete "
                    f"{self._file.path.name if self._file else SURVEY} in the run's folder, and resume."
                ) from None
        return self._items[int(self._slots[index])]

    def _keep(self, index: int, item: T) -> None:
        self._slots[index] = len(self._items)
        self._items.append(item)

    def _shuffle(self, epoch: int) -> NDArray[np.int64]:
        if self._given_order:
            return self._given_order(len(self._slots), epoch)
        return np.random.default_rng([*self._seed, epoch]).permutation(len(self._slots))


def encode_held_out(rows: list[Row], encode: Encoder[T], reporter: Reporter) -> list[T]:
    tally, pace = Tally(), Pace(reporter)
    items: list[T] = []
    for start in range(0, len(rows), _CHUNK):
        items += [item for item in _encode(rows[start : start + _CHUNK], encode, tally) if item is not None]
        pace.note(f"Tokenised {len(items):,} of {len(rows):,} held-out rows.")
    for sentence in _warnings(tally, len(items), len(rows), ROLES["eval"]):
        reporter.warn(sentence)
    return items


def _encode(rows: Sequence[Row], encode: Encoder[T], tally: Tally) -> list[T | None]:
    if many := getattr(encode, "many", None):
        return list(many(rows, tally))
    return [tally.attempt(encode, row, tally, place=row.place) for row in rows]


def _warnings(tally: Tally, kept: int, seen: int, label: str) -> list[str]:
    sentences = tally.sentences(seen, label)
    if seen and not kept:
        raise InputError(f"No row is left. {' '.join(sentences)} Change that setting, or the rows.")
    return sentences
