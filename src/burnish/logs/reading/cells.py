"""Cells to numbers, as programs, spreadsheets and web pages write them."""

import math
import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.logs.log import Numbers

_EMPTY = {"", "null", "none", "no log", "-", "n/a", "#n/a", "na", "undefined"}
_SPACED = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")  # thousands, as in 1 222 and 1'222
_LARGEST = 1e100  # beyond it, squares overflow


def numbers(cells: list[Any], decimal_comma: bool = False) -> tuple[Numbers, NDArray[np.bool_]]:
    """A column's values, and which of its cells hold one."""
    cells = [number(cell, True) for cell in cells] if decimal_comma else cells
    try:
        values = np.array(cells, dtype=np.float64).reshape(len(cells))
    except (ValueError, TypeError, OverflowError):
        cells = [number(cell) for cell in cells]
        values = np.array(cells, dtype=np.float64)
    is_given = ~np.isnan(values)
    if not is_given.all():
        is_given = np.array([cell is not None for cell in cells])
    values[np.abs(values) > _LARGEST] *= np.inf
    return values, is_given


def number(cell: Any, decimal_comma: bool = False) -> float | None:
    if not isinstance(cell, str):
        try:
            return None if cell is None else float(cell)
        except OverflowError:
            return math.inf
        except (TypeError, ValueError):
            return None
    if cell.isascii() and cell.replace(",", "", decimal_comma).isdigit():  # most cells, and quickly
        return float(cell.replace(",", "."))
    text = unicodedata.normalize("NFKC", cell).strip().lstrip("'").replace("\u2212", "-")
    text = re.sub(r"\A\(([\d.,]+)\)\Z|\A([\d.,]+)-\Z", r"-\1\2", text)  # as accountants write it
    if text in ("#NUM!", "#DIV/0!"):
        return math.nan
    digits = text.removesuffix("%").rstrip()
    value = _parsed(digits, decimal_comma)
    if value is None and decimal_comma:  # a spreadsheet leaves 0.5 as it finds it
        value = _parsed(digits, False)
    return value / 100 if value is not None and text.endswith("%") else value


def _parsed(text: str, decimal_comma: bool) -> float | None:
    locale, point, group = ("de", ",", ".") if decimal_comma else ("en", ".", ",")
    text = _SPACED.sub(group, text)
    try:
        if group not in text:
            return float(text.replace(point, "."))
        from babel.numbers import parse_decimal  # few logs need it

        return float(parse_decimal(text, locale, strict=True))
    except (ValueError, ArithmeticError):
        return None


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _EMPTY)


def has_decimal_mark(cell: str, mark: str) -> bool:
    """Whether the cell is a number only if this comma or point is its decimal mark."""
    if cell.rfind(mark) <= cell.rfind("." if mark == "," else ","):
        return False
    text = unicodedata.normalize("NFKC", cell).strip(" '%()-\u2212")
    return _parsed(text, mark == ",") is not None and _parsed(text, mark != ",") is None


def seconds(cell: Any) -> Any:
    """A date as seconds since 1970. One with no zone is taken as UTC, as trackio writes it."""
    with suppress(ValueError, TypeError, OverflowError):
        moment = cell if isinstance(cell, datetime) else datetime.fromisoformat(cell)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return cell
