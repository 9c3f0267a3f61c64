"""Appends to a run's logs as steps finish."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from burnish.errors import InputError
from burnish.logs.files import sync, to_json, write_text
from burnish.logs.records import Record, csv_columns, csv_text, reward_names

METRICS, SAMPLES, STEP_CSV = "metrics.jsonl", "samples.jsonl", "step_metrics.csv"


class LogWriter:
    def __init__(self, folder: Path, main_metrics: Sequence[str], send: Callable[[Record], None]) -> None:
        """It touches no file until `open`. Each record also goes to `send`."""
        self._folder, self._main_metrics, self._send = folder, main_metrics, send
        self.history: list[Record] = []

    def open(self, step: int, is_logged: bool, code_changes: Sequence[Record]) -> None:
        """Carry on after `step`. What an earlier process logged beyond it is about to be done again."""
        self._edited_at = [change["step"] for change in code_changes]
        folder, last = self._folder, {METRICS: step if is_logged else step - 1, SAMPLES: step}
        lengths = {name: _length_until(folder / name, last[name]) for name in last}
        for name, length in lengths.items():
            os.truncate(folder / name, length)
            if length and not _ends_line(folder / name):
                self._append(name, "\n")
        lines = (folder / METRICS).read_bytes().splitlines()
        self.history[:] = [json.loads(line) for line in lines if line.strip()]
        self._rewrite_csv()

    def write_record(self, record: Record) -> Record:
        """Returns the record as it was stored."""
        previous = self.history[-1]["step"] if self.history else 0
        if any(previous < step <= record["step"] for step in self._edited_at):
            record = record | {"code_changed": 1}
        line = to_json(record)
        self.history.append(json.loads(line))
        self._append(METRICS, line + "\n")
        if set(reward_names(record)) <= self._rewards.keys():
            self._append(STEP_CSV, csv_text(self.history[-1:], self._columns, header=False))
        else:  # an environment names its rewards as it goes
            self._rewrite_csv()
        self._send(self.history[-1])
        return self.history[-1]

    def write_samples(self, step: int, samples: Sequence[dict[str, Any]]) -> None:
        self._append(SAMPLES, "".join(to_json({"step": step, **sample}) + "\n" for sample in samples))

    def sync(self) -> None:
        for name in (METRICS, SAMPLES):
            sync(self._folder / name)

    def _rewrite_csv(self) -> None:
        self._rewards = dict.fromkeys(name for record in self.history for name in reward_names(record))
        self._columns = csv_columns(self._main_metrics, self._rewards)
        write_text(self._folder / STEP_CSV, csv_text(self.history, self._columns, header=True))

    def _append(self, name: str, text: str) -> None:
        with (self._folder / name).open("a", encoding="utf-8", newline="") as file:
            file.write(text)


def _ends_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() == b"\n"


def _length_until(path: Path, step: int) -> int:
    """The bytes of a log up to the end of `step`. Only its last line may be torn."""
    path.touch()
    length = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip() and json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                if next(file, None) is None:
                    break
                raise InputError(f"{path}, line {number} is not a record. Mend or remove it.") from None
            length += len(line)
    return length
