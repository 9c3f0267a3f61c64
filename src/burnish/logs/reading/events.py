"""Reads the scalars of TensorBoard's event files."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

from burnish.logs.reading.table import BREAKS_OFF, Table, columns_of

_FORMS = {1: "<f", 2: "<d"}  # by TensorFlow's numbers for float and double


def is_event_file(start: bytes) -> bool:
    """Its first record is short, and opens with the time of day."""
    return len(start) > 20 and start[2:8] == bytes(6) and start[0] > 0 and start[12] == 0x09


def read_events(files: Iterable[bytes]) -> Table:
    """`files` are those of one run, oldest first."""
    from google.protobuf.message import DecodeError  # slow to import
    from tensorboard.compat.proto.event_pb2 import Event

    records: list[dict[str, Any]] = []
    notes = []
    for data in files:
        try:
            for event in map(Event.FromString, _messages(data)):
                for entry in event.summary.value:
                    if (value := _scalar(entry)) is None:
                        continue
                    if not records or records[-1]["step"] != event.step or entry.tag in records[-1]:
                        records.append({"step": event.step, "timestamp": event.wall_time})
                    records[-1][entry.tag] = value
        except (struct.error, DecodeError):
            notes = [BREAKS_OFF]
    return Table(columns_of(records), notes=notes)


def _messages(data: bytes) -> Iterator[bytes]:
    """TensorBoard's own reader computes each checksum in Python, and does not say that a file breaks off."""
    at = 0
    while at < len(data):
        (size,) = struct.unpack_from("<Q", data, at)
        yield struct.unpack_from(f"12x{size}s4x", data, at)[0]  # a checksum stands on each side
        at += size + 16


def _scalar(entry: Any) -> float | None:
    if entry.HasField("simple_value"):
        return float(entry.simple_value)
    tensor, form = entry.tensor, _FORMS.get(entry.tensor.dtype)
    if form and len(tensor.tensor_content) == struct.calcsize(form):
        return float(struct.unpack(form, tensor.tensor_content)[0])
    values = tensor.float_val or tensor.double_val
    return values[0] if len(values) == 1 else None
