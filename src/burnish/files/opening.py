"""Opens a file, whatever it is compressed with, and says why one cannot be read."""

import codecs
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NoReturn

from xopen import xopen

from burnish.errors import InputError, describe

MAX_BYTES = 2 << 30  # of a file that is read whole, once unpacked
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")

_CHUNK = 1 << 24
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, an Excel workbook or a torch file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b":W&B": "W&B's own store",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer, not the file itself",
}


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file's unpacked bytes, as a stream that can `peek`. "-" is standard input."""
    is_packed = False
    try:
        # Given no name, xopen goes by content. A browser may unpack a download and leave its suffix.
        raw = (
            sys.stdin.buffer if str(path) == "-" else io.BufferedReader(io.FileIO(os.open(path, os.O_RDONLY)))
        )
        with raw, xopen(raw, "rb", threads=0) as file:
            is_packed = file is not raw
            yield file
    except InputError:
        raise
    except Exception as error:  # the decompressors share no narrower base
        if is_packed:
            raise InputError(
                f"{path} is not a whole compressed file ({describe(error)}). Copy it again."
            ) from error
        if isinstance(error, OSError):
            raise InputError(
                f"{path} cannot be read ({error.strerror or describe(error)}). Check it."
            ) from None
        raise


def check_format(start: bytes, path: Path, advice: str) -> None:
    """Refuse, by name, a kind of file that is often given by mistake."""
    for mark, kind in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise InputError(f"{path} is {kind}. {advice}")


def check_size(path: Path) -> None:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        _too_large(path)


def chunks(file: IO[Any], name: Path | str) -> Iterator[Any]:
    """All of a file that is to be held in memory. A compressed one shows its size only as it is read."""
    for count, chunk in enumerate(iter(lambda: file.read(_CHUNK) or None, None)):
        if count * _CHUNK >= MAX_BYTES:
            _too_large(name)
        yield chunk


def as_text(file: Any, legacy: str | None) -> io.TextIOWrapper:
    """`legacy` is the encoding of a file that is not Unicode. It is never guessed: code pages look alike.

    A byte that does not belong to the encoding becomes half a character, so that its line can be named.
    """
    encoding: str = json.detect_encoding(file.peek(4)[:4])
    if legacy and encoding == "utf-8":  # one setting serves all of a run's files, and some may be UTF-8
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(1 << 18), b""), encoding):
                pass
        except UnicodeDecodeError:
            encoding = legacy
        file.seek(0)
    return io.TextIOWrapper(file, encoding, errors="surrogateescape")


def unpacked_name(path: Path) -> Path:
    """`a.csv` for `a.csv.gz`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


def _too_large(name: Path | str) -> NoReturn:
    raise InputError(
        f"{name} is over {MAX_BYTES >> 30} GB, the most that is read at once. Cut it into parts."
    )
