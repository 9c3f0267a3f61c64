"""Finds each row's step, and sorts out steps that come twice."""

import numpy as np
from numpy.typing import NDArray

from burnish.logs.log import Numbers, Series
from burnish.logs.reading.cells import numbers
from burnish.logs.reading.names import STEP_NAMES, is_trained_metric, plain
from burnish.logs.reading.table import Table


def trained_rows(table: Table) -> NDArray[np.bool_]:
    """Those that hold a metric of training, and are not an evaluation or a summary."""
    keys = [key for key in table.columns if is_trained_metric(key)][:3]
    if totals := table.find("train_runtime"):  # a summary's `train_loss` is the whole run's
        keys = [key for key in keys if plain(key) != "train_loss"] or keys
    rows = np.any([table.numbers(key)[1] for key in keys] or [np.zeros(len(table), bool)], 0)
    return np.asarray(rows & ~np.isfinite(table.numbers(totals)[0]) if totals and rows.sum() > 1 else rows)


def step_column(table: Table) -> str | None:
    return next(iter(_step_columns(table)), None)


def _step_columns(table: Table) -> dict[str, Numbers]:
    """Those that most rows of training fill, in order of trust."""
    trained = trained_rows(table)
    columns = {key: _step_values(table, key) for name in STEP_NAMES if (key := table.find(name))}
    return {
        key: values
        for key, values in columns.items()
        if np.isfinite(values[trained] if trained.any() else values).mean() > 0.5 * trained.any()
    }


def find_steps(table: Table) -> NDArray[np.int64] | None:
    """A row with no step, such as an evaluation's, belongs to the one before."""
    if not (usable := list(_step_columns(table).values())):
        return None
    values, is_given = usable[0], np.isfinite(usable[0])
    values = next(
        (other for other in usable[1:] if (other == values)[is_given].all()), values
    )  # with fewer gaps
    is_given = np.isfinite(values)
    steps = values[np.maximum.accumulate(np.where(is_given, np.arange(len(values)), is_given.argmax()))]
    if (falls := np.flatnonzero(np.diff(steps) < 0)).size and (key := table.find("epoch")):
        epochs = table.numbers(key)[0]
        if (epochs[falls + 1] == epochs[falls] + 1).all():  # they are counted within each epoch
            offsets = np.zeros(len(steps))
            offsets[falls + 1] = steps[falls] + (steps[falls + 1] == 0)
            steps = steps + offsets.cumsum()
    return np.asarray(steps, np.int64)


def _step_values(table: Table, key: str) -> Numbers:
    cells = table.columns[key]
    if any(isinstance(cell, str) and "/" in cell for cell in cells[:50]):  # ms-swift's "5/100"
        cells = [cell and str(cell).partition("/")[0] for cell in cells]
    values = numbers(cells, table.facts.get("decimal_comma", False))[0]
    return np.where((values >= 0) & (values < 2**53) & (values == values.round()), values, np.nan)


def is_per_sample(series: Series) -> bool:
    """Whether steps come several times in a row as a rule, as they do with a record for each completion."""
    return len(series) >= 10 and bool((np.diff(series.steps) == 0).mean() > 0.4)


def mean_by_step(series: Series) -> Series:
    starts = np.flatnonzero(np.diff(series.steps, prepend=-1))
    return Series(
        series.steps[starts], np.add.reduceat(series.values, starts) / np.diff(starts, append=len(series))
    )


def latest(series: Series) -> Series:
    """A resume goes back some steps. What was logged beyond that point was lost with its weights."""
    steps = series.steps
    if (np.diff(steps) > 0).all():
        return series
    if (np.diff(steps) < 0).mean() > 0.3 or len(np.unique(steps)) == len(steps):  # only sorted otherwise
        order = np.argsort(steps, kind="stable")
        series = Series(steps[order], series.values[order])
    following = np.minimum.accumulate(series.steps[::-1])[::-1]
    return series[np.append(series.steps[:-1] < following[1:], True)]
