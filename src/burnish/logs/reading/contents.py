"""Decides by its content what a file is, and reads its tables."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from burnish.errors import InputError
from burnish.files.opening import check_format, check_size, chunks, opened, unpacked_name
from burnish.logs.reading.charts import with_tag
from burnish.logs.reading.grids import read_any_grid, read_grid
from burnish.logs.reading.pages import html_tables, notebook_cells, read_notebook
from burnish.logs.reading.records import read_records
from burnish.logs.reading.table import Table, fullest

# Its first record is short, and opens with the time of day.
_EVENT_FILE = re.compile(rb"[^\0].\0{6}.{4}\x09.{8}", re.DOTALL)
_ESCAPES = re.compile(r"\x1b\[[\d;?]*+[A-Za-z]")
ADVICE = (
    "Name a run's folder, a trainer_state.json, a table of metrics, an event file, a notebook or a "
    "console's output."
)


def tables_in(path: Path) -> list[Table]:
    if path.is_file() and _is_database(path):
        from burnish.logs.reading.stores import read_database

        return list(filter(None, [read_database(path)]))
    data = _content(path)
    if not data.strip():
        raise InputError(f"{path} is empty. If its run has only begun, wait for a step to be logged.")
    if data.startswith(b"PAR1"):
        from burnish.logs.reading.stores import read_parquet

        return list(filter(None, [read_parquet(data, path)]))
    if _EVENT_FILE.match(data):
        return [_events([data])]
    check_format(data, path, "Save or export the metrics as CSV or JSON.")
    text = data.decode(json.detect_encoding(data[:4]), "replace")
    del data
    if text[:2000].count("\ufffd") > 200:
        raise InputError(f"{path} is a binary file of a kind that is not known. {ADVICE}")
    try:
        tables = _of_text(text, unpacked_name(path).stem)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return [with_tag(table, path) for table in tables]


def events_in(paths: Iterable[Path]) -> Table:
    return _events(map(_content, paths))


def _of_text(text: str, name: str) -> list[Table]:
    if (cells := notebook_cells(text)) is not None:
        if not (runs := read_notebook(cells, name, _of_plain_text)):
            raise InputError(
                "no cell's output holds steps with metrics. Run the notebook, and save it again."
            )
        return runs
    shown = list(html_tables(text)) if "<table" in text and not re.match(r"\s*+[\[{]", text) else []
    if not shown and re.match(r"\s*<(!doctype html|html)", text, re.I):
        raise InputError("it is a web page. Save the raw file, or copy the page's text into a file.")
    return shown or list(filter(None, [_of_plain_text(text) or read_any_grid(_cleaned(text) + "\n")]))


def _of_plain_text(text: str) -> Table | None:
    """A console may print a small table, and a table's cell may hold JSON."""
    text = _cleaned(text)
    grid = None if re.match(r"\s*(\[\s*)?\{", text) else read_grid(text)
    if grid and len(grid) > text.count("\n") * 0.9:
        return grid
    return fullest([grid, read_records(text)])


def _content(path: Path) -> bytes:
    check_size(path)
    with opened(path) as file:
        return b"".join(chunks(file, path))


def _events(files: Iterable[bytes]) -> Table:
    from burnish.logs.reading.events import read_events  # TensorBoard is slow to import

    return read_events(files)


def _is_database(path: Path) -> bool:
    with opened(path) as file:
        return bool(file.read(16) == b"SQLite format 3\0")


def _cleaned(text: str) -> str:
    """Without what a terminal adds, or a page that shows a file line by line."""
    for old, new in (
        ("\r\n", "\n"),
        ("\r", "\n"),
        ("\0", ""),
        ("\ufeff", ""),
        ("\u00a0", " "),
        ("\u201c", '"'),
        ("\u201d", '"'),
    ):
        text = text.replace(old, new)
    text = _ESCAPES.sub("", text) if "\x1b" in text else text
    lines = text[:20_000].split("\n")[:-1] or [text]
    if (
        sum(bool(re.fullmatch(r"\s*\|( *\d* *\|)?[^|]*\|\s*", line)) for line in lines) > 0.6 * len(lines)
        and "---|" not in text[:20_000]
    ):
        return re.sub(r"(?m)^[ \t]*+\|(?: *+\d*+ *+\|(?=.*\|))? ?| ?\|[ \t]*+$", "", text)
    numbered = [
        int(match[1]) for line in lines if (match := re.match(r'\s*(\d{1,9})(?:\s+["{}\[\]]|\s*$)', line))
    ]
    if len(numbered) > 0.4 * len(lines) and numbered[:5] == [1, 2, 3, 4, 5]:
        return re.sub(r'(?m)^[ \t]*+\d++(?=[ \t]++["{}\[\]]|[ \t]*+$)[ \t]*+', "", text)
    return text
