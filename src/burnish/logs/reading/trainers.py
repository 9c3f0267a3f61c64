"""Which trainer wrote a log, by the columns that only it has."""

import re

from burnish.logs.reading.names import plain
from burnish.logs.reading.table import Table

_MARKS = {
    "burnish": r"skipped_update",
    "verl": r"(actor|critic|val-core)/.+",
    "tinker": r"env/all/.+|train_mean_nll|progress/done_frac",
    "prime-rl": r"(.+/)?solved?_none(/all)?|progress/ckpt_step|mismatch_kl(/.+)?|seq\._length",
    "llama-factory": r"current_steps",
    "ms-swift": r"global_step/max_steps",
    "axolotl": r"memory/max_(mem_)?(active|allocated).*",
    "mlx-lm": r"it/sec",
    "torchtune": r"tokens_per_second_per_gpu",
    "trl": r"train_runtime|training_loss|completions/.+|rewards/.+|mean_token_accuracy|objective/.+",
}


def trainer_of(table: Table) -> str | None:
    """A log of transformers' Trainer counts as TRL's, which has the same settings."""
    names = set(map(plain, table.columns))
    for trainer, mark in _MARKS.items():
        if any(re.fullmatch(mark, name) for name in names):
            return trainer
    return "trl" if {"loss", "learning_rate", "epoch"} <= names else None
