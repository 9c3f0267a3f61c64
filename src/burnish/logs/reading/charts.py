"""Joins files that each hold one chart, as W&B and TensorBoard export them, into their runs."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from burnish.errors import InputError
from burnish.logs.reading.names import is_read, our_name, plain
from burnish.logs.reading.table import Table, columns_of

CHART_COLUMN = re.compile(r"(.+) - (.+?)(__MIN|__MAX)?", re.DOTALL)


def axis_of(table: Table) -> str | None:
    """The column that all runs share, if each of the others is named for a run and a metric."""
    shared = [key for key in table.columns if not CHART_COLUMN.fullmatch(key)]
    return shared[0] if len(shared) == 1 < len(table.columns) else None


def with_tag(table: Table, path: Path) -> Table:
    """TensorBoard's download has its run and its metric only in the file's name."""
    if list(map(plain, table.columns)) != ["wall_time", "step", "value"]:
        return table
    run, mark, tag = path.stem.rpartition("tag-")
    tag = re.sub(r"^(train|eval|actor|critic)_", r"\1/", tag)
    if not mark and not is_read(our_name(tag)):
        raise InputError(
            f"{path} does not say which metric its values are. Name it for that, as in loss{path.suffix}."
        )
    _, steps, values = table.columns.values()
    run = run.removeprefix("run-").strip("-_.") or path.absolute().parent.name
    return Table({"Step": steps, f"{run} - {tag}": values}, facts=table.facts, notes=table.notes)


def joined(charts: Iterable[Table]) -> list[Table]:
    """Charts over different axes, such as a tracker's count and the trainer's step, cannot be lined up."""
    by_axis: dict[str, list[Table]] = defaultdict(list)
    for chart in charts:
        by_axis[str(axis_of(chart))].append(chart)
    tables = [own[0] if len(own) == 1 else _joined(axis, own) for axis, own in by_axis.items()]
    for table in tables if len(tables) > 1 else ():
        table.notes.append(
            f"The charts have different x axes ({', '.join(by_axis)}), so they are read apart. Export all "
            "of them over one."
        )
    return tables


def _joined(axis: str, charts: list[Table]) -> Table:
    records: dict[float, dict[str, Any]] = defaultdict(dict)
    for chart in charts:
        places, has_place = chart.numbers(axis)
        for key in chart.columns:
            values, is_given = chart.numbers(key)
            for place, value in zip(places[is_given & has_place], values[is_given & has_place], strict=True):
                records[place][key] = value
    notes = list(dict.fromkeys(note for chart in charts for note in chart.notes))
    return Table(columns_of(records[place] for place in sorted(records)), notes=notes)
