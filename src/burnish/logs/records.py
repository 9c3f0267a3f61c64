"""Metric records, and the layouts of other trainers that they are also written in."""

import csv
import io
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Record = dict[str, Any]  # flat: each value is a number, or None where there is nothing to report

_LAST_VALUE = {
    "step", "epoch", "num_tokens", "grad_norm", "learning_rate", "loss_scale", "timestamp",
    "memory_mb", "memory_peak_mb", "gpu_mem_alloc_mb", "gpu_mem_peak_mb", "gpu_mem_share",
}  # fmt: skip


def merge(steps: Sequence[Record]) -> Record:
    """One record for the steps since the last: means, as TRL logs them, but for running values."""
    merged: Record = {}
    for key in dict.fromkeys(key for step in steps for key in step):
        values = [step[key] for step in steps if key in step]
        if len(values) == 1 or key in _LAST_VALUE:
            merged[key] = values[-1]
        else:
            finite = [value for value in values if value is not None and math.isfinite(value)]
            merged[key] = statistics.fmean(finite) if finite else None
    return merged


def reward_names(keys: Iterable[str]) -> list[str]:
    return [key[8:-5] for key in keys if key.startswith("rewards/") and key.endswith("/mean")]


def csv_columns(metrics: Iterable[str], rewards: Iterable[str]) -> dict[str, str]:
    """Each column of step_metrics.csv, and the metric in it."""
    return {
        **{key: key for key in ("step", "epoch", "loss", "learning_rate", "grad_norm")},
        **{f"rewards/{name}": f"rewards/{name}/mean" for name in rewards},
        **{key: key for key in (*metrics, "gpu_mem_alloc_mb", "gpu_mem_peak_mb")},
        "step_time_sec": "step_time",
    }


def csv_text(records: Sequence[Record], columns: dict[str, str], header: bool) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if header:
        writer.writerow(map(_inert, columns))
    writer.writerows([_inert(record.get(key)) for key in columns.values()] for record in records)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that looks like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def trainer_state(history: Sequence[Record], last: Record, known: dict[str, Any]) -> dict[str, Any]:
    """trainer_state.json after the step `last`. `transformers` refuses any key beyond these."""
    flags = ("epoch_stop", "evaluate", "log", "save", "training_stop")
    state = {
        "best_global_step": None,
        "best_metric": None,
        "best_model_checkpoint": None,
        "epoch": last.get("epoch"),
        "eval_steps": 500,
        "global_step": last["step"],
        "is_hyper_param_search": False,
        "is_local_process_zero": True,
        "is_world_process_zero": True,
        "log_history": [{key: value for key, value in row.items() if value is not None} for row in history],
        "logging_steps": 1,
        "max_steps": last["step"],
        "num_input_tokens_seen": last.get("num_tokens", 0),
        "num_train_epochs": math.ceil(last.get("epoch", 0)),
        "save_steps": 500,
        "stateful_callbacks": {
            "TrainerControl": {"args": {f"should_{flag}": False for flag in flags}, "attributes": {}}
        },
        "total_flos": 0.0,
        "train_batch_size": None,
        "trial_name": None,
        "trial_params": None,
    }
    return state | {key: value for key, value in known.items() if key in state and value is not None}
