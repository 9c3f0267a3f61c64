"""Reads the scalars of TensorBoard's event files."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DT_DOUBLE, DT_FLOAT
from tensorboard.util.tensor_util import make_ndarray

from burnish.logs.reading.table import BREAKS_OFF, Table, columns_of

_FRAME = 16  # bytes around each record
_SUMMARY = "train/train_runtime"  # it opens transformers' closing record, which has the last step's number


def read_events(files: Iterable[bytes]) -> Table:
    """`files` are those of one run, oldest first."""
    records: list[dict[str, Any]] = []
    unread = 0
    for data in files:
        unread += len(data)
        with suppress(DecodeError, ValueError):
            for message in _messages(data):
                event = Event.FromString(message)
                unread -= len(message) + _FRAME
                for entry in event.summary.value:
                    if (value := _scalar(entry)) is None:
                        continue
                    is_same = records and records[-1]["step"] == event.step and entry.tag not in records[-1]
                    if not is_same or entry.tag == _SUMMARY:
                        records.append({"step": event.step, "timestamp": event.wall_time})
                    records[-1][entry.tag] = value
    return Table(columns_of(records), notes=[BREAKS_OFF] if unread else [])


def _messages(data: bytes) -> Iterator[bytes]:
    """TensorBoard's reader takes only a path, and stops without a word at a record that is damaged."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "events")).write_bytes(data)
        yield from RawEventFileLoader(str(path)).Load()


def _scalar(entry: Any) -> float | None:
    if entry.HasField("simple_value"):
        return float(entry.simple_value)
    values = make_ndarray(entry.tensor).ravel() if entry.tensor.dtype in (DT_FLOAT, DT_DOUBLE) else []
    return float(values[0]) if len(values) == 1 else None
