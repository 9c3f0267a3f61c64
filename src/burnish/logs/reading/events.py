"""Reads the scalars of TensorBoard's event files, which takes less than importing TensorBoard does."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

from burnish.logs.reading.table import BREAKS_OFF, Table, columns_of

_FLOAT, _DOUBLE = 1, 2  # TensorFlow's numbers for its types


def is_event_file(start: bytes) -> bool:
    """Its first record is short, and opens with the time of day."""
    return len(start) > 20 and start[2:8] == bytes(6) and start[0] > 0 and start[12] == 0x09


def read_events(files: Iterable[bytes]) -> Table:
    """`files` are those of one run, oldest first."""
    records: list[dict[str, Any]] = []
    notes = []
    for data in files:
        try:
            for step, time, tag, value in _scalars(data):
                if not records or records[-1]["step"] != step or tag in records[-1]:
                    records.append({"step": step, "timestamp": time})
                records[-1][tag] = value
        except (IndexError, struct.error, ValueError, TypeError, AttributeError):
            notes = [BREAKS_OFF]
    return Table(columns_of(records), notes=notes)


def _scalars(data: bytes) -> Iterator[tuple[int, float, str, float]]:
    at = 0
    while at < len(data):
        (size,) = struct.unpack_from("<Q", data, at)  # then a checksum, the event, and another checksum
        if at + size + 16 > len(data):
            raise IndexError
        event = dict(_fields(data[at + 12 : at + 12 + size]))  # 1: time, 2: step, 5: summary
        at += size + 16
        for _, item in _fields(event.get(5, b"")):
            entry = dict(_fields(item))  # 1: tag, 2: a plain value, 8: a tensor
            value = struct.unpack("<f", entry[2])[0] if 2 in entry else _single(entry.get(8, b""))
            if value is not None:
                time = struct.unpack("<d", event.get(1, bytes(8)))[0]
                yield event.get(2, 0), time, entry.get(1, b"").decode(errors="replace"), value


def _single(tensor: bytes) -> float | None:
    fields = dict(_fields(tensor))  # 1: type, 4: raw content, 5: floats, 6: doubles
    form = {_FLOAT: "<f", _DOUBLE: "<d"}.get(fields.get(1, 0))
    content = fields.get(4) or fields.get(5) or fields.get(6) or b""
    return struct.unpack(form, content)[0] if form and len(content) == struct.calcsize(form) else None


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protocol buffer's fields: whole numbers as such, and all else as bytes."""
    at = 0
    while at < len(message):
        key, at = _whole_number(message, at)
        kind = key & 7
        size, at = _whole_number(message, at) if kind in (0, 2) else (8 if kind == 1 else 4, at)
        yield key >> 3, size if kind == 0 else message[at : at + size]
        at += size if kind else 0


def _whole_number(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := message[at]) & 0x80 and shift < 64:
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
    return value | byte << shift, at + 1
