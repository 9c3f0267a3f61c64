"""Reads tables in text: CSV and TSV, Markdown, and what a web page's table viewer gives when it is copied."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from burnish.errors import InputError, counted
from burnish.files.tables import header_readings
from burnish.logs.reading.cells import has_decimal_mark, is_empty, number
from burnish.logs.reading.names import STEP_NAMES, is_metric, plain
from burnish.logs.reading.table import BREAKS_OFF, Table

_HEADER_WITHIN = 5000  # lines
_HINT = re.compile("step|iter|epoch|loss|reward|entropy|acc|kl|grad", re.I)
_RULE = re.compile(r"^[ \t]*+\|?(?: *+:?-{3,}+:? *+\|)++(?: *+:?-{3,}+:?)?[ \t]*+$", re.MULTILINE)
_UNCLEAR = re.compile(r"-?[1-9]\d{0,2}[,.]\d{3}")
_TYPE = re.compile(r"(u?int|float|string|large_string|bool|null|timestamp|list|dict)")


def read_grid(text: str) -> Table | None:
    return _ruled(text) or _separated(text)


def read_any_grid(text: str) -> Table | None:
    """A table whose first line names its columns, though none of them is known."""
    lines = io.StringIO(text)
    mark, names = max(header_readings(next(lines)[:130_000]).items(), key=lambda reading: len(reading[1]))
    if len(names) < 2 or not all(re.fullmatch(r"[A-Za-z][\w/@. ()-]*", name) for name in names):
        return None
    return _table(names, csv.reader(lines, delimiter=mark, skipinitialspace=True), text.endswith("\n"))


def table_of_cells(rows: list[list[str]]) -> Table | None:
    """The first row is the header."""
    return _table(rows[0], rows[1:], True) if rows and _is_header(rows[0]) else None


def _count_known(names: list[str]) -> int:
    """W&B puts a run's name before each metric's."""
    return sum(plain(n) in (*STEP_NAMES, "epoch") or is_metric(n.rpartition(" - ")[2]) for n in names)


def _is_header(names: list[str]) -> bool:
    is_fragment = any(re.match(r"""\s*[{\[]|.*['"]\s*:""", name) for name in names)
    return _count_known(names) > 0 and not is_fragment and all(number(name) is None for name in names)


def _separated(text: str) -> Table | None:
    lines = io.StringIO(text)
    for line in islice(lines, _HEADER_WITHIN):
        if len(line) > 130_000 or not _HINT.search(line):
            continue
        splits = header_readings(line)
        headers = {mark: names for mark, names in splits.items() if len(names) > 1 and _is_header(names)}
        rest = lines.tell()
        if headers:
            mark = max(headers, key=lambda mark: (_count_known(headers[mark]), len(headers[mark])))
            table = _table(
                headers[mark], csv.reader(lines, delimiter=mark, skipinitialspace=True), text.endswith("\n")
            )
        else:
            table = _aligned(line, lines)
        if table or headers:
            return table
        lines.seek(rest)
    return None


def _aligned(header: str, lines: Iterator[str]) -> Table | None:
    """Columns with only spaces between them. A name may hold a space too, so every row must fit exactly."""
    names = re.sub(r"(?i)(training|validation) (loss)", r"\1_\2", header.replace(" / ", "/")).split()
    first = next(lines, "").replace("No log", "-").split()
    has_index = len(first) == len(names) + 1 and first[0] == "0"  # as pandas prints it
    if len(names) < 2 or len(first) != len(names) + has_index or not _is_header(names):
        return None
    if not all(is_empty(cell) or number(cell) is not None for cell in first):
        return None
    rows = chain([first], (line.replace("No log", "-").split() for line in lines))
    return _table(names, (row[has_index:] for row in rows if len(row) == len(first)), True)


def _ruled(text: str) -> Table | None:
    rule = _RULE.search(text)
    if rule is None:
        return None
    width = len(re.findall("-+", rule[0]))
    head, body = text[: rule.start()].rstrip(), text[rule.end() :].strip()
    if len(names := _cells(head.rpartition("\n")[2])) == width and _is_header(names):
        return _table(names, map(_cells, body.split("\n")), True)
    # In a viewer, cells run over several lines, and each name has its type and range below it.
    names = [_viewer_name(cell) for cell in head.removesuffix("|").split("|")[-width:]]
    cells = [cell.strip() for cell in body.removeprefix("|").split("|")]
    rows = (cells[start : start + width] for start in range(0, len(cells) - width + 1, width))
    return _table(names, rows, True) if _is_header(names) else None


def _cells(line: str) -> list[str]:
    return [cell.strip(" *`") for cell in line.strip().removeprefix("|").removesuffix("|").split("|")]


def _viewer_name(cell: str) -> str:
    lines = [line.strip() for line in cell.strip().split("\n") if line.strip()] or [""]
    typed = [index for index, line in enumerate(lines) if index and _TYPE.match(line)]
    return lines[typed[-1] - 1] if typed else lines[0]


def _table(names: list[str], lines: Iterable[list[str]], is_whole: bool) -> Table | None:
    names = [name.strip().removeprefix("'") for name in names]
    width = max(index for index, name in enumerate(names, 1) if name)
    rows = [row for row in lines if any(row) and row[:width] != names[:width]]
    notes = []
    if rows and not is_whole and 1 < len(rows[-1]) < width:
        rows.pop()
        notes.append(BREAKS_OFF)
    step = next((index for index, name in enumerate(names) if plain(name) in STEP_NAMES), None)

    def fits(row: list[str]) -> bool:
        """Not a page's footer, a line of totals, or a row that a stray separator has shifted."""
        at = row[step] if step is not None and step < len(row) else None
        has_step = is_empty(at) or number(str(at).partition("/")[0], True) is not None
        return len(row) > 1 and not any(row[len(names) :]) and has_step

    kept = [row + [""] * (width - len(row)) if len(row) < width else row for row in rows if fits(row)]
    if not kept or all(number(cell, True) is None for row in kept[:20] for cell in row):
        return None
    if skipped := sum(len(row) > 1 for row in rows) - len(kept):
        notes.append(f"{counted(skipped, 'line')} did not fit the header, and could not be read.")
    columns: dict[str, list[str | None]] = {}
    for name, cells in zip(names, zip(*kept, strict=False), strict=False):
        columns[f"{name} (2)" if name in columns else name] = [cell or None for cell in cells]
    return Table(columns, facts={"decimal_comma": _has_decimal_commas(columns)}, notes=notes)


def _has_decimal_commas(columns: dict[str, list[str | None]]) -> bool:
    """A number that can be read in only one way decides for the whole table. A metric's comes first."""
    if not any("," in cell for cells in columns.values() for cell in cells if cell):
        return False
    metrics = list(filter(is_metric, columns))

    def marks_in(names: Iterable[str]) -> list[str]:
        cells = [cell for name in names for cell in columns[name] if cell]
        return [mark for mark in ",." if any(has_decimal_mark(cell, mark) for cell in cells)]

    marks = marks_in(metrics) or marks_in(columns)
    if len(marks) != 1:
        for name in metrics:
            # With no decimal comma in sight, a point is a decimal point.
            for cell in (cell for cell in columns[name] if cell and _UNCLEAR.fullmatch(cell.strip())):
                if marks or "," in cell:
                    raise InputError(
                        f"the {name} {cell} may have a decimal mark or a separator of thousands, and the "
                        "other numbers do not show which. Save the table with decimal points, and no such "
                        "separators."
                    )
    return "," in marks
