"""Writes any log in the layouts of other trainers and trackers."""

import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from burnish.logs.log import Log
from burnish.logs.records import Record, csv_columns, csv_text, trainer_state

LAYOUTS = ("trainer-state", "step-csv", "json", "trackio")

_COUNTS = ("num_tokens", "max_steps", "save_steps", "eval_steps", "logging_steps", "train_batch_size")
_GPU = {"gpu_mem_alloc_mb": ("gpu/0/allocated_memory", 1 / 1024), "gpu_mem_share": ("gpu/0/memory_usage", 1)}


def laid_out(logs: Sequence[Log], layout: str, as_parquet: bool = False) -> bytes:
    """Only trackio's table holds several runs. A value that was logged as NaN stays so, as in Trainer's."""
    log = logs[0]
    if layout == "trackio":
        rows = [row for each in logs for row in _trackio_rows(each)]
        rows = [{"id": number} | row for number, row in enumerate(rows, 1)]
        columns = {key: key for row in rows for key in row}
        return _parquet(rows, columns) if as_parquet else _csv(rows, columns)
    records = _records(log)
    if layout == "step-csv":  # its own columns, and then all the others
        from burnish.config.methods import METHODS  # it loads pydantic, which the doctor does without

        columns = csv_columns(METHODS[log.method].main_metrics if log.method in METHODS else (), log.rewards)
        others = [
            key for key in (*log.metrics, *log.labels) if key not in columns.values() and key not in columns
        ]
        return _csv(records, columns | {key: key for key in others})
    if layout == "json":
        return _json([{_short_name(key, log): value for key, value in record.items()} for record in records])
    last = {"step": records[-1]["step"]} | {
        k: _typed(k, log[k].values[-1]) for k in ("epoch", "num_tokens") if log[k]
    }
    known = {"logging_steps": np.median(np.diff(log.steps, prepend=0))} | log.facts
    known = {key: _typed(key, value) for key, value in known.items() if isinstance(value, int | float)}
    return _json(trainer_state(records, last, known), sort_keys=True)


def tracker_name(key: str) -> str:
    """As Trainer sends it."""
    return f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}"


def for_trackers(record: Record) -> Record:
    sent = {}
    for key, value in record.items():
        if key not in ("step", "timestamp") and value is not None:
            name, unit = _GPU.get(key, (tracker_name(key), 1))
            sent[name] = value * unit
    return sent | {"train/global_step": record["step"]}


def _records(log: Log) -> list[Record]:
    records: dict[int, Record] = {step: {"step": step} for step in log.steps.tolist()}
    for key, series in log.metrics.items():
        for step, value in zip(series.steps.tolist(), series.values.tolist(), strict=True):
            records[step][key] = _typed(key, value)
    for key, texts in log.labels.items():
        for step in texts.keys() & records.keys():
            records[step][key] = texts[step]
    return list(records.values())


def _typed(key: str, value: Any) -> Any:
    return int(value) if key in _COUNTS and math.isfinite(value) and value == int(value) else value


def _short_name(key: str, log: Log) -> str:
    short = {"loss": "training_loss"}.get(key, key.removeprefix("completions/"))
    if match := re.fullmatch(r"rewards/(\w+)/(mean|std)", key):
        short = f"{match[1]}{'_reward' * ('reward' not in match[1].lower())}_{match[2]}"
    return key if short in log.metrics else short


def _trackio_rows(log: Log) -> Iterable[Record]:
    """Its `step` counts the calls that logged."""
    for call, record in enumerate(_records(log)):
        seconds = record.get("timestamp")
        is_time = isinstance(seconds, float) and 0 <= seconds < 1e11
        moment = (
            datetime.fromtimestamp(record["timestamp"], UTC).replace(tzinfo=None).isoformat()
            if is_time
            else None
        )
        yield {"timestamp": moment, "run_name": log.name, "step": call} | for_trackers(record)


def _json(value: Any, **options: Any) -> bytes:
    return (json.dumps(value, indent=2, **options) + "\n").encode()


def _csv(rows: Sequence[Record], columns: dict[str, str]) -> bytes:
    return csv_text(rows, columns, header=True).encode(errors="replace")


def _parquet(rows: Sequence[Record], columns: Iterable[str]) -> bytes:
    import pyarrow  # slow to import
    from pyarrow import parquet

    def column(key: str) -> list[Any]:
        cells = [row.get(key) for row in rows]
        is_text = any(isinstance(cell, str) for cell in cells)
        return (
            [None if cell is None else str(cell).encode(errors="replace").decode() for cell in cells]
            if is_text
            else cells
        )

    file = io.BytesIO()
    parquet.write_table(
        pyarrow.table({key.encode(errors="replace").decode(): column(key) for key in columns}), file
    )
    return file.getvalue()
