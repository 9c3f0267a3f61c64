"""Chooses the held-out rows, and keeps them out of training."""

import random

import numpy as np

from burnish.config.schema import DataConfig
from burnish.data.row import Row
from burnish.data.rows import Rows, RowUse, load_rows
from burnish.data.tally import Reporter
from burnish.errors import InputError


def load_data(data: DataConfig, use: RowUse, reporter: Reporter) -> tuple[Rows, list[Row]]:
    """The training rows and the held-out ones."""
    train = load_rows(data, use, "train", reporter)
    if data.eval_split:
        train, held_out = split(train, data.eval_split)
        reporter.note(f"{len(held_out):,} of them are held out (data.eval_split).", "dim")
    elif data.eval is not None:
        held_out = load_rows(data, use, "eval", reporter)
        warn_of_overlap(train, held_out, reporter)
    else:
        return train, []
    return train, choose(held_out, data.max_eval_rows, reporter)


def split(rows: Rows, size: float) -> tuple[Rows, Rows]:
    """Hold out a number of prompts or, below 1, a share of them. The seed has no say.

    Rows with the same prompt stay on one side.
    """
    train, held_out = rows.parted(rows.border(size))
    if not train or not held_out:
        raise InputError(
            f"data.eval_split leaves no {'held-out' if train else 'training'} rows but those that are marked "
            "as unwanted. Change it, or remove those rows."
        )
    return train, held_out


def warn_of_overlap(train: Rows, held_out: Rows, reporter: Reporter) -> list[str]:
    """Returns the warning too, without its example, as a note for a result that may be published."""
    seen = held_out.where(np.isin(held_out.keys, train.keys))
    if not seen:
        return []
    fact = f"{len(seen):,} of {len(held_out):,} held-out prompts also appear in training"
    reporter.warn(f"{fact} (such as {seen[0].place}). Remove them from one side.")
    return [f"{fact}, so these figures flatter the model."]


def choose(rows: Rows, limit: int | None, reporter: Reporter) -> list[Row]:
    if limit is None or len(rows) <= limit:
        return list(rows)
    reporter.note(f"Evaluating on {limit:,} of {len(rows):,} held-out rows (data.max_eval_rows).", "dim")
    # Not the first rows, because files are often sorted; and the same rows whatever the run's seed.
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), limit))]
