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
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([, \u00a0\u202f]\d{3})+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"-?\d+(\.\d{3})*,\d+(e[-+]?\d+)?%?", re.I)
_LARGEST = 1e100  # beyond it, squares overflow


def numbers(cells: list[Any], decimal_comma: bool = False) -> tuple[Numbers, NDArray[np.bool_]]:
    """A column's values, and which of its cells hold one."""
    try:
        if decimal_comma:
            raise ValueError
        values = np.array(cells, dtype=np.float64).reshape(len(cells))
    except (ValueError, TypeError, OverflowError):
        cells = [number(cell, decimal_comma) for cell in cells]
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
    text = unicodedata.normalize("NFKC", cell).strip().lstrip("'").replace("\u2212", "-")
    text = re.sub(r"\A\(([\d.,]+)\)\Z|\A([\d.,]+)-\Z", r"-\1\2", text)  # as accountants write it
    if decimal_comma and (_DECIMAL_COMMA.fullmatch(text) or re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text)):
        text = text.replace(".", "").replace(",", ".")
    elif _THOUSANDS.fullmatch(text):
        text = re.sub(r"[^\d.-]", "", text)
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return math.nan if text in ("#NUM!", "#DIV/0!") else None


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _EMPTY)


def has_decimal_commas(cells: list[str]) -> bool:
    """Whether some cell has a comma that cannot be a separator of thousands."""
    return any(
        _DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in cells if "," in cell
    )


def seconds(cell: Any) -> Any:
    """A date as seconds since 1970. One with no zone is taken as UTC, as trackio writes it."""
    with suppress(ValueError, TypeError, OverflowError):
        moment = cell if isinstance(cell, datetime) else datetime.fromisoformat(cell)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return cell
