"""What one row may be. Anything beyond is refused before it can fill the memory or the stack."""

from collections.abc import Iterator
from typing import IO, Any, NoReturn

from burnish.errors import InputError

MAX_CHARACTERS = 4_000_000  # about a million tokens
MAX_DEPTH = 32


def too_large(place: str) -> NoReturn:
    raise InputError(
        f"{place} runs on for over {MAX_CHARACTERS:,} characters, the limit for one row. "
        "Look for a quote that is never closed, or shorten the row."
    )


def too_deep(place: str) -> NoReturn:
    raise InputError(f"{place} is nested too deeply. Keep it within {MAX_DEPTH} levels.")


def check_depth(value: Any, place: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    too_deep(place)


def checked_lines(file: IO[str], name: str, first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), first):
        if len(line) > MAX_CHARACTERS:
            too_large(f"{name}, line {number}")
        check_encoding(line, f"{name}, line {number}")
        yield line.removeprefix("\ufeff")  # joined files carry a byte-order mark at the start of each part


def check_encoding(text: str, place: str) -> None:
    """Files are read so that a byte that is not UTF-8 becomes half a character, which is found here."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{place} is not UTF-8 text. Save the file as UTF-8, or name its true encoding, as in "
            "data.encoding=cp1252 for a CSV from Excel on a Western European or American Windows."
        ) from None
    if "\0" in text:
        raise InputError(f"{place} holds NUL bytes, as binary files do. Save it as text in UTF-8.")
