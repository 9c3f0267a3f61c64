"""The rows that `burnish generate` reads, and the file that it writes and can carry on."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from burnish.config.schema import DataConfig
from burnish.data.marks import unsupported
from burnish.data.messages import about_media
from burnish.data.row import Row
from burnish.data.rows import checked_record, each_source
from burnish.data.shapes import Reading, known_columns
from burnish.data.sources import read_source
from burnish.data.spool import Spool
from burnish.data.tally import Dropped, Pace, Reporter, Tally
from burnish.errors import InputError
from burnish.logs.files import json_line, write_text
from burnish.logs.lock import locked

COMPLETION, DISPLACED = "completion", "original_completion"

Asked = tuple[Row, dict[str, Any]]  # the prompt, and the columns to write beside its completion


def read_prompts(data: DataConfig, reporter: Reporter) -> Spool[Asked]:
    """Every row of `data.eval`, in order. All are read before any is answered, so a fault costs no work."""
    rows, tally, pace = Spool[Asked](), Tally(), Pace(reporter)
    records = (
        (place, record, own)
        for own in each_source(data, "eval")
        for place, record in read_source(
            own.eval, "eval", known_columns(own), reporter.note, reporter.warn, own.encoding
        )
    )
    for place, record, own in records:
        reading = Reading(place, checked_record(record, place), "prompts", own, is_bare=True)
        try:
            row = reading.row()
        except Dropped as reason:
            raise InputError(f"{place} cannot be answered: {reason}. Correct it, or remove it.") from None
        if COMPLETION in record and DISPLACED in record:
            raise InputError(
                f"{place} has both '{COMPLETION}' and '{DISPLACED}'. Rename one, or it would be lost."
            )
        moved = [f"have a '{COMPLETION}' already, which is kept as '{DISPLACED}'"] * (COMPLETION in record)
        has_media = any([*unsupported(place, reading.spare(), False), *about_media(reading.objections)])
        unseen = ["have a picture, a video or sound, which the model is not given"] * has_media
        for event in (*reading.events, *moved, *unseen):
            tally.add(event, place)
        rows.append(
            (
                replace(row, columns={}),
                {DISPLACED if key == COMPLETION else key: value for key, value in record.items()},
            )
        )
        pace.note(f"Read {len(rows):,} rows.")
    if not len(rows):
        raise InputError(
            f"{data.eval if isinstance(data.eval, str) else 'The input'} has no rows. Give at least one."
        )
    for sentence in tally.sentences(len(rows), "rows"):
        reporter.warn(sentence)
    return rows


class OutputFile:
    """It grows row by row. A hidden file beside it says which model and settings wrote it."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in (".jsonl", ".ndjson") or path.is_dir():
            raise InputError(
                f"The output is written as JSON Lines, so {path} should be a file named *.jsonl."
            )
        self.path, self._mark = path, path.with_name(f".{path.name}.burnish")
        if path.exists() and path.stat().st_size and not self._mark.exists():
            raise InputError(
                f"{path} exists, and `burnish generate` did not write it. Name another --output."
            )

    @contextmanager
    def opened(self, writer: object, rows: Spool[Asked]) -> Iterator[int]:
        """Yields how many of the rows it holds already. `writer` is all that decides a completion."""
        digest = hashlib.sha256(repr(writer).encode()).hexdigest()
        lock = locked(self._mark.with_suffix(".lock"), self.path, "writing", "name another --output")
        with lock, self._open() as self._file:
            if self._file.tell() and self._mark.read_text() != digest:
                raise InputError(
                    f"{self.path} was written by another model, or with other settings. Delete it, or name "
                    "another --output."
                )
            write_text(self._mark, digest)
            yield self._count_done(rows)

    def write(self, columns: Mapping[str, Any], completion: str | None) -> None:
        self._file.write(json_line({**columns, COMPLETION: completion}))
        self._file.flush()

    def _open(self) -> IO[bytes]:
        try:
            return self.path.open("a+b")
        except OSError as error:
            raise InputError(f"Cannot write {self.path} ({error.strerror}). Name another --output.") from None

    def _count_done(self, rows: Spool[Asked]) -> int:
        self._file.seek(0)
        done = size = 0
        for line in self._file:
            if not line.endswith(b"\n"):  # a kill cut it short
                break
            start = (
                json_line({**rows[done][1], COMPLETION: None}).removesuffix(b"null}\n")
                if done < len(rows)
                else None
            )
            if not start or not line.startswith(start):
                raise InputError(
                    f"{self.path}, line {done + 1}, is not row {done + 1} of the input, so one of the two "
                    "has changed. Delete the output, or name another --output."
                )
            done, size = done + 1, size + len(line)
        self._file.truncate(size)
        return done
