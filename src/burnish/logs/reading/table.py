"""What each reader gives: columns as they were written, before names and steps are sorted out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.logs.log import Numbers
from burnish.logs.reading.cells import is_empty, numbers, seconds
from burnish.logs.reading.names import is_metric, our_name, plain

BREAKS_OFF = "The log breaks off, as one does while it is written. Its whole records are read."


@dataclass
class Table:
    columns: dict[str, list[Any]]  # all of one length, with None where a record has no value
    name: str = ""  # of the run, if the file gives one
    facts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _parsed: dict[str, tuple[Numbers, NDArray[np.bool_]]] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def find(self, *names: str) -> str | None:
        """The column with the first of these names that is filled at all."""
        keys = {plain(key): key for key in self.columns}
        return next(
            (keys[n] for n in names if n in keys and not all(map(is_empty, self.columns[keys[n]]))), None
        )

    def numbers(self, key: str) -> tuple[Numbers, NDArray[np.bool_]]:
        if key not in self._parsed:
            cells = self.columns[key]
            cells = list(map(seconds, cells)) if our_name(key) == "timestamp" else cells
            self._parsed[key] = numbers(cells, self.facts.get("decimal_comma", False))
        return self._parsed[key]


class TooWide(Exception):
    """Records that share no keys would make a table of mostly nothing."""


def columns_of(records: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Nested objects become names with slashes."""
    rows = [_flat(record) if dict in map(type, record.values()) else record for record in records]
    keys = dict.fromkeys(chain.from_iterable(rows))
    if len(keys) * len(rows) > max(10_000_000, 20 * sum(map(len, rows))):
        raise TooWide
    return {key: [row.get(key) for row in rows] for key in keys}


def _flat(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if not isinstance(value, dict):
            flat[prefix + key] = value
        elif prefix.count("/") < 4:
            is_wrapper = not prefix and key in ("data", "metrics", "logs", "log")
            flat |= _flat(value, "" if is_wrapper and key not in value else f"{prefix}{key}/")
    return flat


def fullest(readings: Iterable[Table | None]) -> Table | None:
    """Of several readings of one text, the one with the most values of metrics, and then of rows."""

    def size(table: Table) -> tuple[int, int]:
        known = (cells for key, cells in table.columns.items() if is_metric(key.rpartition(" - ")[2]))
        return sum(len(cells) - cells.count(None) for cells in known), len(table)

    return max(filter(None, readings), key=size, default=None)
