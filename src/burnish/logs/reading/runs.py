"""Parts a table into its runs, each with a column for each metric."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from burnish.logs.reading.cells import is_empty
from burnish.logs.reading.charts import CHART_COLUMN
from burnish.logs.reading.names import RUN_NAMES, STEP_NAMES, is_trained_metric, our_name, plain
from burnish.logs.reading.steps import find_steps, trained_rows
from burnish.logs.reading.table import Table, columns_of

_HELD_OUT = ("eval", "val", "valid", "validation", "test")
_MOST_ATTEMPTS = 20


def split_runs(table: Table, chosen: Mapping[str, str]) -> list[Table]:
    """`chosen` has the column that the user has named for a metric."""
    return [part for run in _named(table) for part in _attempts(_by_split(_renamed(_widened(run), chosen)))]


def _renamed(table: Table, chosen: Mapping[str, str]) -> Table:
    found = {key: name for name, column in chosen.items() if (key := table.find(plain(column)))}
    if not found:
        return table
    taken = {*found.values(), *STEP_NAMES * ("step" in found.values())}
    names = {key: f"{key}, set aside" for key in table.columns if {plain(key), our_name(key)} & taken} | found
    columns = {names.get(key, key): cells for key, cells in table.columns.items()}
    return replace(table, columns=columns, facts=table.facts | {"renamed": {v: k for k, v in names.items()}})


def _rows(table: Table, rows: list[int] | range, **changes: Any) -> Table:
    """Without the columns that only other runs fill."""
    if len(rows) == len(table):
        return replace(table, **changes)
    columns = {key: [cells[row] for row in rows] for key, cells in table.columns.items()}
    return replace(table, columns={k: c for k, c in columns.items() if not all(map(is_empty, c))}, **changes)


def _named(table: Table) -> Iterator[Table]:
    """W&B gives each run its own columns, and trackio its own rows."""
    matches = {key: CHART_COLUMN.fullmatch(key) for key in table.columns}
    if any(matches.values()) and sum(match is None for match in matches.values()) <= 1:
        shared = {key: table.columns[key] for key, match in matches.items() if not match}
        runs: dict[str, dict[str, list[Any]]] = defaultdict(lambda: dict(shared))
        for key, match in matches.items():
            if match and not match[3]:
                runs[match[1]][match[2]] = table.columns[key]
        yield from (replace(table, columns=columns, name=name) for name, columns in runs.items())
    elif (ids := table.find(*RUN_NAMES)) and len(set(map(str, table.columns[ids]))) < max(2, len(table)):
        rows: dict[str, list[int]] = defaultdict(list)
        run, names = "", table.columns.get(table.find(*RUN_NAMES[1:]) or "")
        for row, cell in enumerate(table.columns[ids]):
            rows[run := run if is_empty(cell) else str(cell)].append(row)
        for members in rows.values():
            yield _rows(table, members, name=str((names and names[members[0]]) or table.name))
    else:
        yield table


def _widened(table: Table) -> Table:
    """A table with a row for each value, as MLflow exports it."""
    step, value, metric = (
        table.find(*STEP_NAMES),
        table.find("value"),
        table.find("tag", "metric", "key", "name"),
    )
    if not (step and value and metric):
        return table
    records: dict[str, dict[str, Any]] = {}
    for at, name, cell in zip(*(table.columns[key] for key in (step, metric, value)), strict=True):
        records.setdefault(str(at), {"step": at})[str(name)] = cell
    return replace(table, columns=columns_of(records.values()))


def _by_split(table: Table) -> Table:
    """A table in which a column says which rows are evaluations."""
    split = table.find("split", "phase", "mode", "stage", "type", "event")
    held_out = [str(cell).lower() in _HELD_OUT for cell in table.columns[split]] if split else []
    if not any(held_out):
        return table
    columns = dict(table.columns)
    for key, cells in table.columns.items():
        if is_trained_metric(key) and f"eval_{key}" not in columns:
            for name, is_wanted in ((key, False), (f"eval_{key}", True)):
                columns[name] = [
                    cell if flag == is_wanted else None for cell, flag in zip(cells, held_out, strict=True)
                ]
    return replace(table, columns=columns)


def _attempts(table: Table) -> Iterator[Table]:
    """Where the steps start over, another run has been written to the same file."""
    steps, rows = find_steps(table), np.flatnonzero(trained_rows(table))
    own = rows if steps is None else steps[rows]
    falls = np.diff(own) < 0
    starts = rows[1:][falls & (own[1:] <= own[:1])].tolist()
    if not 0 < len(starts) < _MOST_ATTEMPTS or falls.mean() > 0.3:
        yield table
        return
    for number, (start, end) in enumerate(pairwise([0, *starts, len(table)]), 1):
        note = f"The steps start over in this file, and this is attempt {number} of {len(starts) + 1}."
        yield _rows(table, range(start, end), notes=[*table.notes, note])
