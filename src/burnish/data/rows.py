"""Loads a source into checked rows, and says what it found."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.config.schema import Config
from burnish.data.limits import MAX_CHARACTERS, check_depth, too_large
from burnish.data.row import Row
from burnish.data.shapes import Reading, known_columns
from burnish.data.sources import read_source
from burnish.data.spool import Spool
from burnish.data.tally import Dropped, Tally, Voice
from burnish.errors import InputError, counted
from burnish.plugins import split_reference

ROLES = {"train": "training rows", "eval": "held-out rows"}

_LONG_SYSTEM = 200  # characters
_ENCODER = json.JSONEncoder(
    default=lambda value: str(value) if isinstance(value, Decimal) else type(value).__name__,
    ensure_ascii=False,
    skipkeys=True,
)


@dataclass(frozen=True)
class Rows:
    store: list[Row] | Spool[Row]  # a list where the user's own objects are in the rows
    indices: NDArray[np.int64]  # into the store
    keys: NDArray[np.uint64]  # equal for rows that ask the same thing
    fingerprint: str  # by content and order, wherever it is stored
    wants_chat: bool  # some row is meant for an assistant
    unread: tuple[str, ...] = ()  # the columns that no shape, template, mapping or environment took

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Row:
        return self.store[int(self.indices[index])]

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def where(self, wanted: NDArray[np.bool_]) -> "Rows":
        digest = hashlib.sha256(self.fingerprint.encode() + wanted.tobytes()).hexdigest()[:16]
        return replace(self, indices=self.indices[wanted], keys=self.keys[wanted], fingerprint=digest)


def load_rows(config: Config, role: str, voice: Voice) -> Rows:
    """The rows of `data.train` or `data.eval`."""
    source = getattr(config.data, role)
    store: list[Row] | Spool[Row] = [] if _holds_objects(source) else Spool()
    keys, digest, tally = array("Q"), hashlib.sha256(), Tally()
    shapes: Counter[tuple[str, ...]] = Counter()
    present: dict[str, Any] = {}
    total, wants_chat = 0, False
    has_tasks = config.environment and config.environment.use != "tools"
    for place, record in read_source(
        source, role, known_columns(config.data), lambda m: voice.note(m, "dim")
    ):
        total += 1
        reading = Reading(place, _checked(record, place), config.method, config.data)
        content = _content(reading.columns)
        if len(content) > MAX_CHARACTERS:
            too_large(place)
        digest.update(content.encode(errors="surrogatepass"))
        try:
            row = replace(reading.episode_row(), situation=content) if has_tasks else reading.row()
        except Dropped as reason:
            tally.drop(reason, place)
            continue
        if config.method == "grpo" and row.messages[-1]["role"] == "assistant":
            tally.add(
                "end with an assistant message, which the model will continue. If it is the answer, put the "
                "conversation in a 'messages' column",
                place,
            )
        shapes[reading.form, *reading.used] += 1
        present |= row.columns
        if config.method != "grpo":  # only rewards read the columns
            row = replace(row, columns={})
        store.append(row)
        keys.append(prompt_key(row))
        wants_chat |= bool(row.chat or config.environment)

    dropped = tally.sentences(total, ROLES[role])
    if not store:
        name = source if isinstance(source, str) else f"data.{role}"
        problem = f"has no usable rows: {' '.join(dropped)}" if total else "has no rows."
        raise InputError(f"{name} {problem} Give data.{role} at least one.")
    used = {column for _, *columns in shapes for column in columns}
    mapped = {name.lower() for name in config.data.columns.values()}
    unread = () if has_tasks else tuple(n for n in present if n not in used and n.lower() not in mapped)
    voice.note(_recognised(shapes, () if config.method == "grpo" else unread, role), "dim")
    for sentence in dropped:
        voice.warn(sentence)
    indices = np.arange(len(store))
    return Rows(store, indices, np.array(keys, np.uint64), digest.hexdigest()[:16], wants_chat, unread)


def fingerprint(rows: Iterable[Row]) -> str:
    """Identifies a selection of rows by content and order."""
    digest = hashlib.sha256()
    for row in rows:
        content = _ENCODER.encode([row.prompt, row.replies, row.system, row.tools]) + _content(row.columns)
        digest.update(content.encode(errors="surrogatepass"))
    return digest.hexdigest()[:16]


def _holds_objects(source: Any) -> bool:
    return isinstance(source, list) or (isinstance(source, str) and bool(split_reference(source)))


def _checked(record: Any, place: str) -> Mapping[str, Any]:
    if not isinstance(record, Mapping):
        raise InputError(
            f'{place} is a {type(record).__name__}. Give one object per row, like {{"prompt": "..."}}.'
        )
    check_depth(record.values(), place)
    return record


def _content(columns: Mapping[str, Any]) -> str:
    return _ENCODER.encode(sorted(columns.items()))


def prompt_key(row: Row) -> int:
    """Equal for rows that ask the same thing, whatever their case and spacing. A conversation is known by
    what comes before its first reply, since every later turn of it is trained on too.

    A system message is set aside, unless it is long enough to be the matter itself, such as a document.
    """
    said = " ".join(message["content"] for message in row.messages if message["role"] != "system")
    system = row.system or "".join(m["content"] for m in row.messages if m["role"] == "system")
    text = f"{system} {said}" if len(system) > max(len(said), _LONG_SYSTEM) else said
    text = (" ".join(text.lower().split()) or str(row.replies)) + row.situation
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest())


def _recognised(shapes: Counter[tuple[str, ...]], unread: Iterable[str], role: str) -> str:
    parts = [
        f"{counted(count, 'row')} of {' / '.join(dict.fromkeys(columns))} ({form})"
        for (form, *columns), count in shapes.most_common(4)
    ]
    others = ", and other shapes" if len(shapes) > 4 else ""
    rest = ", ".join(unread)
    return f"data.{role}: {', '.join(parts)}{others}." + (f" Not used: {rest}." if rest else "")
