"""Reads the tables of a web page, and the saved output of a notebook. Nothing in either is run."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from html import unescape
from typing import Any

import numpy as np

from burnish.logs.reading.grids import table_of_cells
from burnish.logs.reading.names import is_trained_metric, our_name
from burnish.logs.reading.steps import trained_rows
from burnish.logs.reading.table import Table, fullest

_TAG = re.compile(r"<(/?)([a-zA-Z]\w*+)([^<>]*+)>")


def html_tables(page: str) -> Iterator[Table]:
    """Trainer's progress bar comes before its table, and gives the run's length."""
    rows: list[list[str]] = []
    cell: list[str] | None = None
    facts, end = {}, 0
    for tag in _TAG.finditer(page):
        if cell is not None:
            cell.append(page[end : tag.start()])
        is_end, name, end = bool(tag[1]), tag[2].lower(), tag.end()
        if cell is not None and name in ("td", "th", "tr", "table"):
            rows[-1].append(unescape("".join(cell)).strip())
            cell = None
        if name == "progress" and (total := re.search(r"""max=['"]?(\d{1,12})""", tag[3])):
            facts = {"max_steps": int(total[1]), "trainer": "trl"}
        elif name == "tr" and not is_end:
            rows.append([])
        elif name in ("td", "th") and not is_end and rows:
            cell = []
        elif name == "table":
            if table := table_of_cells(rows):
                yield replace(table, facts=table.facts | facts)
            rows, facts = [], {} if is_end else facts


def notebook_cells(text: str) -> list[Any] | None:
    if not re.match(r"\s*+\{", text) or '"nbformat"' not in text:
        return None
    try:
        cells = json.loads(text)["cells"]
    except (ValueError, KeyError, RecursionError):
        return None
    return cells if isinstance(cells, list) else None


def read_notebook(cells: list[Any], name: str, read_text: Callable[[str], Table | None]) -> list[Table]:
    """A cell that only shows an earlier cell's figures again is no run."""
    runs: list[Table] = []
    seen: dict[str, set[float]] = {}
    for number, cell in enumerate(cells, 1):
        html, printed = _outputs(cell)
        shown, text = list(html_tables(html)), read_text(printed)
        for table in shown if len(shown) > 1 else filter(None, [fullest([*shown, text])]):
            columns = {our_name(k): table.numbers(k)[0] for k in filter(is_trained_metric, table.columns)}
            values = {key: set(own[np.isfinite(own)].round(3).tolist()) for key, own in columns.items()}
            repeats = [own <= seen[key] for key, own in values.items() if key in seen and len(own) > 1]
            is_repeat = repeats and all(repeats) and "max_steps" not in table.facts
            if trained_rows(table).sum() > 1 and not is_repeat:
                runs.append(replace(table, name=f"{name}, cell {number}"))
                for key, own in values.items():
                    seen.setdefault(key, set()).update(own)
    return runs


def _outputs(cell: Any) -> tuple[str, str]:
    """A cell's HTML, and its text."""
    html, printed = [], []
    outputs = cell.get("outputs") if isinstance(cell, dict) else None
    for output in outputs if isinstance(outputs, list) else ():
        data = output.get("data") if isinstance(output, dict) else {}
        if not isinstance(data, dict):
            printed.append(_joined(output.get("text")))
        elif "text/html" in data:
            html.append(_joined(data["text/html"]))
        else:
            printed.append(_joined(data.get("text/plain")) + "\n")
    return "".join(html), "".join(printed)


def _joined(text: Any) -> str:
    return "".join(map(str, text)) if isinstance(text, list) else str(text or "")
