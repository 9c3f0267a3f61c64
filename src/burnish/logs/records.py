"""Metric records, and the layouts of other trainers that they are also written in."""

import csv
import io
import math
import statistics
from collections.abc import Sequence
from typing import Any

from burnish.config.schema import Config

Record = dict[str, Any]  # flat: each value is a number, or None where there is nothing to report

_LAST_VALUE = {
    "step", "epoch", "num_tokens", "grad_norm", "learning_rate",
    "memory_mb", "memory_peak_mb", "gpu_mem_alloc_mb", "gpu_mem_peak_mb",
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


def step_csv(records: Sequence[Record], rewards: Sequence[str], header: bool) -> str:
    """Rows of step_metrics.csv."""
    columns = {
        **{key: key for key in ("step", "epoch", "loss", "learning_rate", "grad_norm")},
        **{f"rewards/{name}": f"rewards/{name}/mean" for name in rewards},
        **{key: key for key in ("reward", "reward_std", "gpu_mem_alloc_mb", "gpu_mem_peak_mb")},
        "step_time_sec": "step_time",
    }
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if header:
        writer.writerow(columns)
    writer.writerows([record.get(key) for key in columns.values()] for record in records)
    return text.getvalue()


def trainer_state(
    history: Sequence[Record], last: Record, total_steps: int, epochs: float, config: Config
) -> dict[str, Any]:
    """trainer_state.json after the step `last`. `transformers` refuses any key beyond these."""
    flags = ("epoch_stop", "evaluate", "log", "save", "training_stop")
    return {
        "best_global_step": None,
        "best_metric": None,
        "best_model_checkpoint": None,
        "epoch": last["epoch"],
        "eval_steps": total_steps,
        "global_step": last["step"],
        "is_hyper_param_search": False,
        "is_local_process_zero": True,
        "is_world_process_zero": True,
        "log_history": [{key: value for key, value in row.items() if value is not None} for row in history],
        "logging_steps": config.log_every,
        "max_steps": total_steps,
        "num_input_tokens_seen": last["num_tokens"],
        "num_train_epochs": math.ceil(epochs),
        "save_steps": config.save_every,
        "stateful_callbacks": {
            "TrainerControl": {"args": {f"should_{flag}": False for flag in flags}, "attributes": {}}
        },
        "total_flos": 0.0,
        "train_batch_size": config.prompts_per_step * config.group_size,
        "trial_name": None,
        "trial_params": None,
    }
