"""Reads CSV and TSV as spreadsheets save them: any common separator, a title, blank rows."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import IO, Any

from burnish.data.limits import MAX_CHARACTERS, check_encoding, too_large
from burnish.errors import InputError

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 30  # lines
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")
_DECIMAL_COMMA = re.compile(r"-?\d+(\.\d{3})*,\d+")


def read_csv(file: IO[str], name: str, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each row's place and cells. Names are in lower case, and an empty cell is None.

    The header is the first line with a `known` name. One with several cells comes before one with one.
    """
    lines = _lines(file, name)
    opening = list(islice(lines, _HEADER_WITHIN))
    if not "".join(opening).strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    start, separator = _find_header(opening, known)
    reader = csv.reader(
        chain(opening[start:], lines),
        delimiter=separator,
        strict=True,
        skipinitialspace=f"{separator} " in opening[start],
    )
    header: list[str] = []
    while True:
        place = f"{name}, line {start + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                too_large(place)
            raise InputError(
                f"{place} has a quote out of place ({error}). Put the whole cell in quotes, and write "
                'each quote inside it twice: "She said ""hi""."'
            ) from None
        if cells is None:
            return
        if not header:
            header = _header(cells, place)
        elif "".join(cells).strip() and _names(cells) != header:  # joined files repeat the header
            yield place, _record(header, cells, separator, place)


def _lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            too_large(f"{name}, line {number}")
        check_encoding(line, f"{name}, line {number}")
        yield line.removeprefix("\ufeff")


def _find_header(lines: list[str], known: Collection[str]) -> tuple[int, str]:
    def merit(choice: tuple[int, str]) -> tuple[bool, bool, int, int]:
        number, separator = choice
        names = set(
            _names(next(csv.reader([lines[number]], delimiter=separator, skipinitialspace=True), []))
        ) - {""}
        hits = sum(name in known for name in names)
        return hits > 0, len(names) > 1, -number, hits

    # Once a line leaves a quote open, those after it are inside a cell.
    last = next((n for n, line in enumerate(lines) if line.count('"') % 2), len(lines)) or len(lines)
    return max(((number, separator) for number in range(last) for separator in _SEPARATORS), key=merit)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _header(cells: list[str], place: str) -> list[str]:
    names = _names(cells)
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"{place} names the column '{name}' twice. Rename one.")
        seen.add(name)
    return names


def _record(header: list[str], cells: list[str], separator: str, place: str) -> dict[str, str | None]:
    named = max(index for index, name in enumerate(header, 1) if name)
    if len(cells) < named or "".join(cells[named:]).strip():
        raise InputError(
            f"{place} has {len(cells)} cells where the header has {named}. Put quotes around any cell that "
            f"holds {separator!r} or a line break, and remove lines that are not rows."
        )
    record = {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
    answer = record.get("answer") or ""
    if _WHOLE_FLOAT.fullmatch(answer):  # as pandas writes a column of whole numbers that has a gap
        record["answer"] = answer.removesuffix(".0")
    if separator == ";" and _DECIMAL_COMMA.fullmatch(answer):
        raise InputError(
            f"{place}: the answer {answer} may have a decimal comma, which would be read as a list or as "
            "thousands. Write decimals with a point, or save the file with commas between its cells."
        )
    return record
