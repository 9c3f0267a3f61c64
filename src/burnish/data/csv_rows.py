"""Reads CSV and TSV as spreadsheets save them: any common delimiter, a title, blank rows."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import IO, Any

from burnish.data.limits import MAX_CHARACTERS, checked_lines, too_large
from burnish.data.request import Records, Request
from burnish.errors import InputError
from burnish.files.tables import DELIMITERS, header_readings

HEADER_WITHIN = 30  # lines

_WHOLE_FLOAT = re.compile(r"-?\d+\.0")
_DECIMAL_COMMA = re.compile(r"-?\d+(\.\d{3})*,\d+")


class TextRecord(dict[str, str | None]):
    """A row of a format that has no types, in which a number or a list can only be written as text."""


def with_whole_answer(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """With a table's answer `72.0` as `72`. pandas writes whole numbers so, if their column has a gap."""
    answer = record.get("answer") if isinstance(record, TextRecord) else None
    return {**record, "answer": answer[:-2]} if answer and _WHOLE_FLOAT.fullmatch(answer) else record


def read_csv(file: IO[str], name: str, request: Request, prefers_tabs: bool) -> Records:
    lines = checked_lines(file, name)
    opening = list(islice(lines, HEADER_WITHIN))
    if not "".join(opening).strip():
        return
    start, delimiter = _find_header(opening, request, "\t" * prefers_tabs + DELIMITERS)
    is_spaced = f"{delimiter} " in opening[start]

    def rows(lines: Iterable[str], has_quoting: bool = True) -> Iterator[tuple[str, list[str]]]:
        reader = csv.reader(
            islice(lines, start, None),
            delimiter=delimiter,
            strict=True,
            skipinitialspace=is_spaced,
            quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        )
        line = start + 1
        try:
            for cells in reader:
                yield f"{name}, line {line}", cells
                line = start + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                too_large(f"{name}, line {line}")
            raise _MisplacedQuote(
                f"{name}, line {line} has a quote out of place ({error}). Put the whole cell in quotes, and "
                'write each quote inside it twice: "She said ""hi""."'
            ) from None

    table = rows(chain(opening, lines))
    if delimiter == "\t":  # spreadsheets quote its cells as in a CSV, and most programs never do
        has_quoting = _is_well_quoted(table)
        if not has_quoting:
            request.note(f"{name} does not put its cells in quotes, so every quote in it is read as text.")
        file.seek(0)
        table = rows(checked_lines(file, name), has_quoting)
    advice = f"Put quotes around any cell that holds {delimiter!r} or a line break"
    for place, record in table_records(table, advice):
        if delimiter == ";" and _DECIMAL_COMMA.fullmatch(answer := record.get("answer") or ""):
            raise InputError(
                f"{place}: the answer {answer} may have a decimal comma, which would be read as a list or as "
                "thousands. Write decimals with a point, or save the file with commas between its cells."
            )
        if delimiter == "\t" and _looks_like_rows(record):
            request.warn(
                f"{place} has a quoted cell that runs over lines which look like rows of their own. If they "
                'are, put each cell that holds a quote in quotes, and write that quote twice: """Hi"" is".'
            )
        yield place, record


def _looks_like_rows(record: TextRecord) -> bool:
    lines = "\t".join(cell or "" for cell in record.values()).split("\n")
    return len(lines) > 1 and len(record) > 1 and all(line.count("\t") == len(record) - 1 for line in lines)


def is_table(file: IO[str], name: str, request: Request) -> bool:
    """Whether a text file opens with a header. A sentence may have a known word between commas too."""
    opening = list(islice(checked_lines(file, name), HEADER_WITHIN))
    file.seek(0)
    if not "".join(opening).strip():
        return True
    start, delimiter = _find_header(opening, request, DELIMITERS)
    header, *rows = filter(None, csv.reader(opening[start:], delimiter=delimiter, skipinitialspace=True))
    known = request.count_known(header)
    if len(header) == 1:
        return bool(known) and not "".join(opening[:start]).strip()
    fitting = sum(len(row) == len(header) for row in rows)
    if delimiter == "\t" and header[0]:
        return bool(known) or fitting == len(rows)
    return known == len(header) or (bool(known) and fitting > len(rows) / 2)


def header_merit(cells: list[str], line: int, request: Request) -> tuple[bool, bool, int, int]:
    """The header is the first line with a known name. One with several cells comes before one with one."""
    known = request.count_known(cells)
    return known > 0, len(set(_names(cells)) - {""}) > 1, -line, known


def table_records(rows: Iterable[tuple[str, list[str]]], advice: str) -> Records:
    """The first row is the header. Names are in lower case, and an empty cell is None."""
    header: list[str] = []
    width = 0
    for place, cells in rows:
        if not "".join(cells).strip() or _names(cells) == header:  # joined files repeat the header
            continue
        if not header:
            header = _names(cells)
            width = max(index for index, name in enumerate(header, 1) if name)
            if twice := next((name for name in header if name and header.count(name) > 1), None):
                raise InputError(f"{place} names the column '{twice}' twice. Rename one.")
        elif len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"{place} has {len(cells)} cells where the header has {width}. {advice}, and remove lines "
                "that are not rows."
            )
        else:
            yield (
                place,
                TextRecord((name, cell or None) for name, cell in zip(header, cells, strict=False) if name),
            )


class _MisplacedQuote(InputError):
    pass


def _is_well_quoted(rows: Iterable[object]) -> bool:
    try:
        for _ in rows:
            pass
    except _MisplacedQuote:
        return False
    return True


def _find_header(lines: list[str], request: Request, delimiters: str) -> tuple[int, str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    # Once a line leaves a quote open, those after it are inside a cell.
    last = next((n for n, line in enumerate(lines) if line.count('"') % 2), len(lines)) or len(lines)
    merits = {
        (number, delimiter): header_merit(cells, number, request)
        for number, line in enumerate(lines[:last])
        for delimiter, cells in header_readings(line, delimiters).items()
    }
    return max(merits, key=merits.__getitem__)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
