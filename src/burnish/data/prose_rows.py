"""Reads a text file as rows of running text."""

from itertools import groupby
from typing import IO

from burnish.data.limits import checked_lines
from burnish.data.request import Records, Request


def read_prose(file: IO[str], name: str, request: Request) -> Records:
    """A row is a paragraph or, where no blank line parts the text, a line."""
    blocks = sum(
        is_text for is_text, _ in groupby(checked_lines(file, name), lambda line: bool(line.strip()))
    )
    file.seek(0)
    request.note(f"{name} is read as text, with a row for each {'paragraph' if blocks > 1 else 'line'}.")
    for is_text, block in groupby(
        enumerate(checked_lines(file, name), 1), lambda item: bool(item[1].strip())
    ):
        if is_text:
            for lines in [list(block)] if blocks > 1 else ([line] for line in block):
                text = "".join(line for _, line in lines)
                yield f"{name}, line {lines[0][0]}", {"text": text.removesuffix("\n")}
