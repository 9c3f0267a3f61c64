"""Reads JSON Lines, or one JSON list, a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from burnish.data.limits import MAX_CHARACTERS, check_encoding, too_deep, too_large
from burnish.errors import InputError

_CHUNK = 1 << 18
_BLANK = re.compile(r"[\s\ufeff]*")  # joined files carry a byte-order mark at the start of each part
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|examples|instances|items|train)"\s*:\s*(?=\[)')
_ADVICE = 'Write one object per line, like {"prompt": "..."}, or one JSON list of such objects.'


def read_json(file: IO[str], name: str, may_be_wrapped: bool) -> Iterator[tuple[str, Any]]:
    """Each row's place (for messages) and value. A wrapped list looks like `{"data": [...]}`."""
    text = _Text(file, name)
    text.peek()
    is_wrapped = may_be_wrapped and text.take(_WRAPPER)
    if text.peek() != "[":
        while text.peek():
            place = text.place
            yield place, text.value(place)
        return
    text.skip("[")
    number = 0
    while not text.skip("]"):
        number += 1
        if not text.peek():
            raise InputError(
                f"{text.place}: the list is never closed, so the file is cut short. Copy it again."
            )
        place = f"{text.place}, row {number}"
        yield place, text.value(place)
        if not text.skip(",") and text.peek() not in ("]", ""):
            raise InputError(f"{text.place}: a comma is missing after row {number}. Add it.")
    if (is_wrapped and not text.skip("}")) or text.peek():
        raise InputError(f"{text.place}: there is more after the list of rows. {_ADVICE}")


class _Text:
    """A window on a file that holds little more than the row being read."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._window, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder(object_pairs_hook=_unique_keys).raw_decode

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not blank, or none at the end of the file."""
        for _ in range(MAX_CHARACTERS // _CHUNK + 2):
            self.take(_BLANK)
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]
        too_large(self.place)

    def skip(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def take(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self._window, self._at):
            self._move_to(match.end())
        return bool(match)

    def value(self, place: str) -> Any:
        while True:
            try:
                value, end = self._decode(self._window, self._at)
            except json.JSONDecodeError as error:
                at_edge = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if at_edge and len(self._window) - self._at > MAX_CHARACTERS:
                    too_large(place)
                if not at_edge or not self._read_more():
                    check_encoding(self._window[self._at : error.pos + 1], place)
                    line = self._line + self._window.count("\n", self._at, error.pos)
                    raise InputError(
                        f"{place} is not valid JSON ({error.msg.removesuffix(' at')} at line {line}, "
                        f"column {error.colno}). {_ADVICE}"
                    ) from None
            except RecursionError:
                too_deep(place)
            except ValueError as error:
                raise InputError(f"{place} cannot be read ({error}). Fix that row.") from None
            else:
                check_encoding(self._window[self._at : end], place)
                self._move_to(end)
                return value

    def _move_to(self, end: int) -> None:
        self._line += self._window.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._window) - self._at))
        if more:
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key '{key}' is given twice")
            seen.add(key)
    return record
