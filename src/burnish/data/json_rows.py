"""Reads JSON Lines a line at a time, and any other JSON file whole.

A streaming parser would save memory, but ijson refuses the NaN that Python writes and names no line.
"""

import io
import json
import re
from collections import Counter
from itertools import chain, islice
from typing import IO, Any

from burnish.data.limits import MAX_CHARACTERS, check_encoding, checked_lines, too_deep
from burnish.data.request import Records, Request
from burnish.errors import InputError
from burnish.files.opening import chunks
from burnish.files.splits import are_splits
from burnish.files.tables import rows_of_columns

_BETWEEN_ROWS = re.compile(r"[\s\ufeff,]*")  # joined files carry a byte-order mark at the start of each part
_ONE_OBJECT_THEN_MORE = re.compile(r"[\s\ufeff]*+\{[^\n]*\}[ \t,]*+\n[\s\ufeff]*+\{")
_OPENS_A_LIST = re.compile(r"[\s\ufeff]*+\[")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items")
_ADVICE = 'Write one object per line, like {"prompt": "..."}, or one JSON list of such objects.'


def read_json(file: IO[str], name: str, request: Request, may_be_wrapped: bool) -> Records:
    """A wrapped list looks like `{"data": [...]}`. In JSON Lines, that is a row."""
    text = file.read(1 << 16)
    text += file.readline(MAX_CHARACTERS + 1) + file.readline(MAX_CHARACTERS + 1)
    if _ONE_OBJECT_THEN_MORE.match(text):
        lines = chain(checked_lines(io.StringIO(text), name), checked_lines(file, name, text.count("\n") + 1))
        for number, line in enumerate(lines, 1):
            yield from _values(line.removesuffix("\n"), name, number)
        return
    text = "".join([text, *chunks(file, name)])
    if fault := _NOT_TEXT.search(text):
        number = text.count("\n", 0, fault.start()) + 1
        check_encoding(fault[0], f"{name}, line {number}")
    is_list = bool(_OPENS_A_LIST.match(text))
    values = _values(text, name, 1, is_list)
    opening = list(islice(values, 2))
    if not is_list and len(opening) == 1 and isinstance(whole := opening[0][1], dict):
        yield from _table(whole, name, request, may_be_wrapped) or opening
    else:
        yield from chain(opening, values)


def is_description(value: Any, request: Request, is_named_so: bool) -> bool:
    """Whether a file's one value says something about the data, and is neither a row nor a table of them."""
    if not isinstance(value, dict):
        return False
    tables = [value[key] for key in _lists_of_rows(value)]
    if is_named_so:
        return not any(isinstance(rows, list) and request.count_known(rows[0]) for rows in tables)
    return not (tables or request.count_known(value) or _is_by_label(value, request))


def _values(text: str, name: str, line: int, is_list: bool = False) -> Records:
    """The values that follow one another in the text, or the items of the list that it is."""

    def after_gap(at: int) -> int:
        return _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]

    first_line, counted_to, number = line, 0, 0
    at = after_gap(0) + is_list
    while True:
        at = after_gap(at)
        line, counted_to, number = line + text.count("\n", counted_to, at), at, number + 1
        place = f"{name}, line {line}"
        if is_list and at == len(text):
            raise InputError(f"{place}: the list is never closed, so the file is cut short. Copy it again.")
        if is_list and text[at] == "]" and after_gap(at + 1) < len(text):
            raise InputError(f"{place}: there is more after the list of rows. {_ADVICE}")
        if at == len(text) or (is_list and text[at] == "]"):
            return
        place += f", row {number}" * is_list
        try:
            value, end = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{place} is not valid JSON ({error.msg.removesuffix(' at')} at line "
                f"{first_line + error.lineno - 1}, column {error.colno}). {_ADVICE}"
            ) from None
        except RecursionError:
            too_deep(place)
        except ValueError as error:
            raise InputError(f"{place} cannot be read ({error}). Fix that row.") from None
        yield place, value
        at = end


def _table(whole: dict[str, Any], name: str, request: Request, may_be_wrapped: bool) -> Records | None:
    """The rows of a file that is one object. None if that object is itself a row."""
    keys = _lists_of_rows(whole)
    if keys and not request.count_known(whole) and (may_be_wrapped or are_splits(whole)):
        chosen = request.choose(keys, name)
        if len(whole) > 1:
            request.tell(chosen, whole, name)
        return chain.from_iterable(_numbered(whole[key], f"{name}, '{key}'") for key in chosen)
    if whole.keys() - {"index"} == {"columns", "data"} and _all_are(list, [whole["columns"], whole["data"]]):
        names = list(map(str, whole["columns"]))  # pandas' orient="split"
        fits = all(isinstance(row, list) and len(row) == len(set(names)) for row in whole["data"])
        return (
            _numbered([dict(zip(names, row, strict=False)) for row in whole["data"]], name) if fits else None
        )
    if _is_by_label(whole, request):
        return _numbered(list(whole.values()), name)
    return _numbered(whole, name) if _is_by_column(whole, request) else None


def _lists_of_rows(whole: dict[str, Any]) -> list[str]:
    """The keys that hold splits or, failing those, a wrapped list."""
    lists = [key for key, rows in whole.items() if isinstance(rows, list) and _all_are(dict, rows[:1])]
    columns = [
        key for key, cells in whole.items() if isinstance(cells, dict) and _all_are(list, cells.values())
    ]
    return [key for key in lists + columns if are_splits([key])] or [key for key in lists if key in _WRAPPERS]


def _is_by_label(whole: dict[str, Any], request: Request) -> bool:
    """`{"0": row, "1": row}`, as pandas' orient="index" writes it."""
    rows = whole.values()
    return not request.count_known(whole) and _all_are(dict, rows) and all(map(request.count_known, rows))


def _is_by_column(whole: dict[str, Any], request: Request) -> bool:
    """A row's `prompt` may be a list too, but then of messages."""
    known = [cells for name, cells in whole.items() if request.count_known([name])]
    if _all_are(dict, whole.values()):
        return all(label.isdigit() for cells in whole.values() for label in cells) or (
            bool(known) and len({tuple(cells) for cells in whole.values()}) == 1 and "role" not in known[0]
        )
    return _all_are(list, whole.values()) and bool(known) and not any(_all_are(dict, c[:1]) for c in known)


def _all_are(kind: type, values: Any) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)


def _numbered(table: list[Any] | dict[str, Any], name: str) -> Records:
    try:
        rows = rows_of_columns(table) if isinstance(table, dict) else table
    except ValueError as error:
        raise InputError(f"{name} {error}.") from None
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError(f"the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}' is given twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)
