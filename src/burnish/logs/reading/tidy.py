"""Tables to logs: one run each, with known names, and one value per metric and step."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.errors import counted
from burnish.logs.log import Log, Series
from burnish.logs.reading.cells import is_empty, numbers, seconds
from burnish.logs.reading.names import RUN_NAMES, STEP_NAMES, is_metric, our_name, plain, unit
from burnish.logs.reading.table import Table, columns_of

_WANDB_COLUMN = re.compile(r"(.+) - (.+?)(__MIN|__MAX)?", re.DOTALL)
_BOOKKEEPING = {*STEP_NAMES, *RUN_NAMES, "", "id", "log_id", "space_id", "unnamed:_0"}
_CLOCKS = {"epoch", "timestamp", "max_steps", "step_time", "num_tokens"}  # rows of every kind have these
_TOTALS = ("train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos")


def tidy(table: Table, name: str) -> list[Log]:
    """`name` is for a run that the table does not name."""
    runs = [part for run in _runs(table) for part in _attempts(_widened(run))]
    logs = [_log(run, run.name or name) for run in runs]
    return [log for log in logs if any(len(series) for series in log.metrics.values())]


def _find(table: Table, names: tuple[str, ...]) -> str | None:
    filled = {plain(key): key for key, cells in table.columns.items() if not all(map(is_empty, cells))}
    return next((filled[name] for name in names if name in filled), None)


def _rows(table: Table, rows: list[int] | range, **changes: Any) -> Table:
    columns = {key: [cells[row] for row in rows] for key, cells in table.columns.items()}
    return replace(table, columns=columns, **changes)


def _runs(table: Table) -> Iterator[Table]:
    """W&B gives each run its own columns, and trackio its own rows."""
    matches = {key: _WANDB_COLUMN.fullmatch(key) for key in table.columns}
    if any(matches.values()) and sum(match is None for match in matches.values()) <= 1:
        shared = {key: table.columns[key] for key, match in matches.items() if not match}
        runs: dict[str, dict[str, list[Any]]] = defaultdict(lambda: dict(shared))
        for key, match in matches.items():
            if match and not match[3]:
                runs[match[1]][match[2]] = table.columns[key]
        yield from (replace(table, columns=columns, name=name) for name, columns in runs.items())
    elif (key := _find(table, RUN_NAMES)) and len(set(map(str, table.columns[key]))) < max(2, len(table)):
        names, rows, run = table.columns[_find(table, RUN_NAMES[1:]) or key], defaultdict(list), None
        for row, cell in enumerate(table.columns[key]):
            rows[run := run if is_empty(cell) else str(cell)].append(row)
        for members in rows.values():
            part = _rows(table, members, name=str(names[members[0]] or ""))
            kept = {k: c for k, c in part.columns.items() if len(rows) == 1 or not all(map(is_empty, c))}
            yield replace(part, columns=kept)
    else:
        yield table


def _widened(table: Table) -> Table:
    """A table with a row for each value, as MLflow exports it, gets a column for each metric."""
    step, value = _find(table, STEP_NAMES), _find(table, ("value",))
    metric = _find(table, ("tag", "metric", "key", "name"))
    if not (step and value and metric):
        return table
    records: dict[str, dict[str, Any]] = {}
    for at, name, cell in zip(*(table.columns[key] for key in (step, metric, value)), strict=True):
        records.setdefault(str(at), {"step": at})[str(name)] = cell
    return replace(table, columns=columns_of(records.values()))


def _numbers(table: Table, key: str) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    cells = table.columns[key]
    cells = list(map(seconds, cells)) if our_name(key) == "timestamp" else cells
    return numbers(cells, table.facts.get("decimal_comma", False))


def _steps(table: Table) -> NDArray[np.int64] | None:
    """A row with no step, such as an evaluation's, belongs to the one before."""
    key = _find(table, STEP_NAMES)
    if key is None:
        return None
    cells = table.columns[key]
    if any(isinstance(cell, str) and "/" in cell for cell in cells[:50]):  # ms-swift's "5/100"
        cells = [cell and str(cell).partition("/")[0] for cell in cells]
    values = numbers(cells, table.facts.get("decimal_comma", False))[0]
    if (other := _find(table, ("step", "_step"))) not in (None, key):
        calls, is_given = _numbers(table, str(other))[0], np.isfinite(values)
        values = calls if (calls == values)[is_given].all() else values  # they agree, and it has no gaps
    is_step = (values >= 0) & (values < 2**53) & (values == values.round())
    if is_step.sum() <= np.isfinite(values).sum() / 2:
        return None
    latest = np.maximum.accumulate(np.where(is_step, np.arange(len(values)), is_step.argmax()))
    steps: NDArray[np.int64] = values[latest].astype(np.int64)
    return steps


def _attempts(table: Table) -> Iterator[Table]:
    """Where the steps start over, another run has been written to the same file."""
    steps = _steps(table)
    lead = next((key for key in table.columns if is_metric(key) and our_name(key)[:5] != "eval_"), None)
    if steps is None or lead is None:
        yield table
        return
    rows = np.flatnonzero(_numbers(table, lead)[1])
    own = steps[rows]
    starts = rows[1:][(np.diff(own) < 0) & (own[1:] == own[:1])].tolist()
    if not starts or (np.diff(own) < 0).mean() > 0.3:
        yield table
        return
    for number, (start, end) in enumerate(pairwise([0, *starts, len(table)]), 1):
        note = f"The steps start over in this file, and this is attempt {number} of {len(starts) + 1}."
        part = _rows(table, range(start, end), notes=[*table.notes, note])
        yield replace(part, columns={k: c for k, c in part.columns.items() if not all(map(is_empty, c))})


def _log(table: Table, name: str) -> Log:
    facts, notes = dict(table.facts), list(table.notes)
    keys = [key for key in table.columns if plain(key) not in _BOOKKEEPING]
    parsed = {key: _numbers(table, key) for key in keys}
    steps = _steps(table)
    if steps is None:
        trained = [
            given for key, (_, given) in parsed.items() if is_metric(key) and our_name(key)[:5] != "eval_"
        ]
        steps = np.cumsum(np.any(trained, 0)) if trained else np.arange(len(table)) + 1
        facts["counted"] = True
        notes.append("The log has no steps, so its records are numbered from 1.")
    is_summary = _summaries(parsed, steps)
    if is_summary.any():
        facts["ended"] = True
        notes.append("The run's closing summary is not a step, and is left out.")

    metrics: dict[str, Series] = {}
    labels: dict[str, dict[int, str]] = {}
    repeated = 0
    for key, ours in _names(table, keys).items():
        values, given = parsed[key]
        twins = (
            parsed[other][0] for other in keys if other != key and our_name(other) == our_name(key) != ours
        )
        if any(np.array_equal(values, twin, equal_nan=True) for twin in twins):
            continue
        if not given.any() and not all(map(is_empty, cells := table.columns[key])):
            texts = zip(steps.tolist(), cells, is_summary.tolist(), strict=True)
            labels[key] = {step: str(cell) for step, cell, skip in texts if not skip and not is_empty(cell)}
        elif not given.any() or (given := given & ~is_summary).any():
            series = Series(steps[given], values[given] * unit(key))
            metrics[ours] = _latest(series)
            if is_metric(ours) and ours not in _CLOCKS:
                repeated = max(repeated, len(series) - len(metrics[ours]))
    if repeated:
        notes.append(
            f"{counted(repeated, 'record')} gave way to later ones for the same steps, as after a resume."
        )
    if total := metrics.pop("max_steps", None):
        facts.setdefault("max_steps", total.values[-1])
    if (key := _find(table, ("global_step/max_steps",))) and (cell := next(filter(None, table.columns[key]))):
        facts.setdefault("max_steps", numbers([str(cell).partition("/")[2]])[0][0])
    if not (isinstance(total_steps := facts.get("max_steps"), int | float) and 0 < total_steps < 2**53):
        facts.pop("max_steps", None)
    all_steps = np.unique(np.concatenate([steps[:0], *(series.steps for series in metrics.values())]))
    return Log(name, _method(metrics, keys), all_steps, metrics, labels, facts, notes)


def _names(table: Table, keys: list[str]) -> dict[str, str]:
    """Of two columns that mean the same, the one that has our name keeps it, and the other its own."""
    is_llama_factory = "current_steps" in table.columns  # whose `accuracy` is that of pairs
    wanted = {
        key: "rewards/accuracies" if is_llama_factory and key == "accuracy" else our_name(key) for key in keys
    }
    owners: dict[str, str] = {}
    for key in sorted(keys, key=lambda key: plain(key) != wanted[key].lower()):
        owners.setdefault(wanted[key], key)
    return {
        key: ours if owners[ours] == key else key
        for key, ours in wanted.items()
        if owners[ours] == key or key != ours
    }


def _summaries(
    parsed: dict[str, tuple[NDArray[np.float64], NDArray[np.bool_]]], steps: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """The rows with a run's totals, and a last one that repeats a step with nothing but clocks and memory."""
    is_summary = np.zeros(len(steps), bool)
    for key, (_, given) in parsed.items():
        if plain(key) in _TOTALS and (given.sum() == 1 or given.mean() < 0.5) and len(steps) > 1:
            is_summary |= given
    measured = [
        given for key, (_, given) in parsed.items() if is_metric(key) and not _is_clock(our_name(key))
    ]
    if measured and len(steps) > 1 and steps[-1] == steps[-2] and not any(given[-1] for given in measured):
        is_summary[-1] |= any(given[-1] and given[-2] for _, given in parsed.values())
    return is_summary


def _is_clock(name: str) -> bool:
    return name in _CLOCKS or name.startswith("gpu_mem")


def _latest(series: Series) -> Series:
    """A resume goes back some steps. What was logged beyond that point was lost with its weights."""
    steps = series.steps
    if (np.diff(steps) > 0).all():
        return series
    if (np.diff(steps) < 0).mean() > 0.3 or len(np.unique(steps)) == len(steps):  # only sorted otherwise
        order = np.argsort(steps, kind="stable")
        series = Series(steps[order], series.values[order])
    following = np.minimum.accumulate(series.steps[::-1])[::-1]
    return series[np.append(series.steps[:-1] < following[1:], True)]


def _method(metrics: dict[str, Series], keys: list[str]) -> str:
    names = {name.removeprefix("eval_") for name, series in metrics.items() if len(series)}
    if names & {"rewards/margins", "rewards/accuracies", "rewards/chosen", "logps/chosen"}:
        return "dpo"
    is_verl = any(key.startswith(("actor/", "critic/", "val-core/")) for key in keys)
    signs = ("reward", "kl", "completions/", "frac_reward_zero_std", "clip_ratio")
    if is_verl or any(name.startswith(signs) for name in names):
        return "grpo"
    return "sft" if "loss" in names else "unknown"
