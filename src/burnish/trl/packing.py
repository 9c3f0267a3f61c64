"""Packs rows as TRL does. Burnish never pads, so this only decides which rows share a batch."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import islice

from burnish.core.sequences import Replies, TokenSequence
from burnish.data.row import Row
from burnish.data.tally import Tally
from burnish.trl.tokens import piece, with_text

_TOGETHER = 1000  # rows, as in a batch of `Dataset.map`


def packed(length: int, strategy: str, rows: Iterable[Row], tally: Tally) -> Iterator[Row]:
    rows = iter(rows)
    while batch := list(islice(rows, _TOGETHER)):
        sequences = [(row.place, each) for row in batch if row.tokens for each in row.tokens.replies[0]]
        if strategy == "wrapped":
            packs = [[part] for part in _parts(_joined(each for _, each in sequences), length)]
        elif strategy in ("bfd", "ffd"):
            for place in (place for place, each in sequences if len(each.ids) > length):
                tally.add(f"are cut at max_length={length}, and lose their end", place)
            packs = _best_fit([piece(each, 0, length) for _, each in sequences], length)
        else:
            packs = _best_fit([part for _, each in sequences for part in _parts(each, length)], length)
        for number, pack in enumerate(packs, 1):
            if trained := tuple(each for each in pack if each.trained):
                yield with_text(f"{batch[0].place} and on, pack {number}", "", [], Replies((trained,)))


def _joined(sequences: Iterable[TokenSequence]) -> TokenSequence:
    ids: list[int] = []
    trained: list[int] = []
    for sequence in sequences:
        trained += (len(ids) + position for position in sequence.trained)
        ids += sequence.ids
    return TokenSequence(tuple(ids), trained)


def _parts(sequence: TokenSequence, length: int) -> Iterator[TokenSequence]:
    for start in range(0, len(sequence.ids), length):
        first, last = (bisect_left(sequence.trained, edge) for edge in (start, start + length))
        yield piece(TokenSequence(sequence.ids, sequence.trained[first:last]), start, start + length)


def _best_fit(sequences: list[TokenSequence], length: int) -> list[list[TokenSequence]]:
    """From the longest down, each goes where it leaves the least room. Equal packs take turns."""
    packs: list[list[TokenSequence]] = []
    rooms: list[tuple[int, int, int]] = []  # sorted: the tokens left, when that came to be, and the pack
    for time, sequence in enumerate(sorted(sequences, key=lambda each: -len(each.ids))):
        if (place := bisect_left(rooms, (len(sequence.ids),))) < len(rooms):
            room, _, pack = rooms.pop(place)
        else:
            room, pack = length, len(packs)
            packs.append([])
        packs[pack].append(sequence)
        insort(rooms, (room - len(sequence.ids), time, pack))
    return packs
