"""Reads a JSON Lines file, however an editor encoded it."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.errors import InputError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # first, because it starts with UTF-16's mark
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's place (for messages) and value. Blank lines are passed over."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
            file.seek(0)
            encoding = next(
                (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), "utf-8"
            )
            for number, line in enumerate(io.TextIOWrapper(file, encoding, errors="surrogateescape"), 1):
                # Joined files carry a byte-order mark at the start of each part.
                if text := line.lstrip("\ufeff").strip():
                    place = f"{path}, line {number}"
                    yield place, _parse(text, place)
    except FileNotFoundError:
        raise InputError(
            f"{path} does not exist. Paths in a config file are relative to that file."
        ) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Name a JSONL file.") from None
    except UnicodeError:
        raise InputError(f"{path} is not valid {encoding.upper()} text. Save it as UTF-8.") from None


def _parse(text: str, place: str) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{place} is not UTF-8 text. Save the file as JSONL in UTF-8.") from None
    if "\0" in text:
        raise InputError(
            f"{place} holds NUL bytes, as UTF-16 and binary files do. Save it as JSONL in UTF-8."
        )
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({error.msg}, column {error.colno})"
    except RecursionError:
        problem = "is nested too deeply"
    except ValueError as error:
        problem = f"cannot be read ({error})"
    raise InputError(f'{place} {problem}. Each line must be one whole JSON object, like {{"prompt": "..."}}.')


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key '{max(keys, key=keys.count)}' is given twice")
    return record
