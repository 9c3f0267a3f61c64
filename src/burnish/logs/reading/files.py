"""Decides by its content what a file is, and which files of a folder hold a run's log."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.errors import InputError, describe
from burnish.files.opening import check_format, check_size, chunks, opened, unpacked_name
from burnish.logs.log import Log
from burnish.logs.reading.grids import read_grid
from burnish.logs.reading.names import is_metric, plain
from burnish.logs.reading.records import read_records
from burnish.logs.reading.table import Table, TooWide
from burnish.logs.reading.tidy import tidy

_USUAL_NAMES = (
    "metrics.jsonl",
    "trainer_state.json",
    "trainer_log.jsonl",
    "logging.jsonl",
    "step_metrics.csv",
)
_SUFFIXES = (".db", ".parquet", ".csv", ".tsv", ".json", ".jsonl", ".log", ".out", ".txt")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
# Its first record is short, and opens with the time of day.
_EVENT_FILE = re.compile(rb"[^\0].\0{6}.{4}\x09.{8}", re.DOTALL)
_ESCAPES = re.compile(r"\x1b\[[\d;?]*+[A-Za-z]")
_ADVICE = (
    "Name a run's folder, a trainer_state.json, a table of metrics, an event file or a console's output."
)


def read_logs(sources: Iterable[str | os.PathLike[str]]) -> list[Log]:
    """Every run in these files and folders, each under a name of its own. "-" is standard input."""
    logs: list[Log] = []
    for source in sources:
        path = Path(source).expanduser()
        try:
            if str(path) != "-" and not path.exists():
                raise InputError(f"{path} does not exist. {_ADVICE}")
            logs += _read_folder(path) if path.is_dir() else _read_file(path)
        except OSError as error:
            raise InputError(
                f"{path} cannot be read ({error.strerror or describe(error)}). Check it."
            ) from None
        except (csv.Error, TooWide, RecursionError) as error:
            raise InputError(f"{path} is no table of metrics ({describe(error)}). {_ADVICE}") from None
    if not logs:
        raise InputError(f"No log was given. {_ADVICE}")
    seen: Counter[str] = Counter()
    for index, log in enumerate(logs):
        seen[log.name] += 1
        if seen[log.name] > 1:
            logs[index] = replace(log, name=f"{log.name} ({seen[log.name]})")
    return logs


def _read_folder(folder: Path) -> list[Log]:
    logs = list(_runs_in(folder, 4))
    if not logs:
        for path in folder.iterdir():
            if path.suffix in _SUFFIXES:
                check_size(path)
        raise InputError(f"{folder} holds no log, such as {' or '.join(_USUAL_NAMES[:2])}. {_ADVICE}")
    return logs


def _runs_in(folder: Path, depth: int) -> Iterator[Log]:
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    numbered = {int(match[1]): path for path in entries if (match := _CHECKPOINT.fullmatch(path.name))}
    states = [numbered[step] / "trainer_state.json" for step in sorted(numbered, reverse=True)]
    files = [path for path in entries if path.is_file()]
    events = [path for path in files if "tfevents" in path.name]
    usual = [path for path in (*(folder / name for name in _USUAL_NAMES), *states) if path.is_file()]
    if usual:
        # A state that was saved at the end of an earlier attempt may be behind the newest checkpoint's.
        rivals = [path for path in usual if path.name == usual[0].name][:2]
        yield from max(map(_read_file, rivals), key=lambda logs: logs[-1].steps[-1])
    elif events:
        yield from tidy(_events(map(_content, events)), folder.resolve().name)
    else:
        for path in entries:
            with suppress(InputError, csv.Error, TooWide):
                if path.is_dir() and depth:
                    yield from _runs_in(path, depth - 1)
                elif path.suffix in _SUFFIXES:
                    yield from (log for log in _read_file(path) if log.method != "unknown")


def _read_file(path: Path) -> list[Log]:
    table = _table(path)
    if table and list(map(plain, table.columns)) == ["wall_time", "step", "value"]:  # TensorBoard's download
        tag = re.sub(r"^(train|eval|actor|critic)_", r"\1/", path.stem.rpartition("tag-")[2])
        if not is_metric(tag):
            raise InputError(
                f"{path} does not say which metric its values are. Name it for that, as in loss{path.suffix}."
            )
        table.columns[tag] = table.columns.pop(list(table.columns)[2])
    logs = tidy(table, _name(path)) if table else []
    if not logs or (logs[0].method == "unknown" and not logs[0].has_steps):
        columns = f" Its columns are {', '.join(map(repr, list(table.columns)[:8]))}." if table else ""
        raise InputError(
            f"{path} holds no steps with metrics, such as a loss or a reward.{columns} {_ADVICE}"
        )
    run = _burnish_run(path.parent) if path.name in _USUAL_NAMES else None
    return [
        replace(log, facts=log.facts | run, method=run["method"], folder=path.parent) if run else log
        for log in logs
    ]


def _content(path: Path) -> bytes:
    check_size(path)
    with opened(path) as file:
        return b"".join(chunks(file, path))


def _events(files: Iterable[bytes]) -> Table:
    from burnish.logs.reading.events import read_events  # TensorBoard is slow to import

    return read_events(files)


def _is_database(path: Path) -> bool:
    with opened(path) as file:
        return bool(file.read(16) == b"SQLite format 3\0")


def _table(path: Path) -> Table | None:
    if path.is_file() and _is_database(path):
        from burnish.logs.reading.stores import read_database

        return read_database(path)
    data = _content(path)
    if not data.strip():
        raise InputError(f"{path} is empty. If its run has only begun, wait for a step to be logged.")
    if data.startswith(b"PAR1"):
        from burnish.logs.reading.stores import read_parquet

        return read_parquet(data, path)
    if _EVENT_FILE.match(data):
        return _events([data])
    check_format(data, path, "Save or export the metrics as CSV or JSON.")
    text = data.decode(json.detect_encoding(data[:4]), "replace")
    del data
    if text[:2000].count("\ufffd") > 200:
        raise InputError(f"{path} is a binary file of a kind that is not known. {_ADVICE}")
    if re.match(r"\s*<(!doctype html|html)", text, re.I):
        raise InputError(f"{path} is a web page. Save the raw file, or copy the page's text into a file.")
    text = _cleaned(text)
    # A console may print a small table, and a table's cell may hold JSON.
    try:
        grid = None if re.match(r"\s*(\[\s*)?\{", text) else read_grid(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return max(filter(None, (grid, read_records(text))), key=len, default=None)


def _cleaned(text: str) -> str:
    """Without what a terminal adds, or a page that shows a file line by line."""
    for old, new in (
        ("\r\n", "\n"),
        ("\r", "\n"),
        ("\0", ""),
        ("\ufeff", ""),
        ("\u00a0", " "),
        ("\u201c", '"'),
        ("\u201d", '"'),
    ):
        text = text.replace(old, new)
    text = _ESCAPES.sub("", text) if "\x1b" in text else text
    lines = text[:20_000].split("\n")[:-1] or [text]
    if (
        sum(bool(re.fullmatch(r"\s*\|( *\d* *\|)?[^|]*\|\s*", line)) for line in lines) > 0.6 * len(lines)
        and "---|" not in text[:20_000]
    ):
        return re.sub(r"(?m)^[ \t]*+\|(?: *+\d*+ *+\|(?=.*\|))? ?| ?\|[ \t]*+$", "", text)
    numbered = [
        int(match[1]) for line in lines if (match := re.match(r'\s*(\d{1,9})(?:\s+["{}\[\]]|\s*$)', line))
    ]
    if len(numbered) > 0.4 * len(lines) and numbered[:5] == [1, 2, 3, 4, 5]:
        return re.sub(r'(?m)^[ \t]*+\d++(?=[ \t]++["{}\[\]]|[ \t]*+$)[ \t]*+', "", text)
    return text


def _name(path: Path) -> str:
    """A file that every run has is known by its folder."""
    if path.name not in _USUAL_NAMES and "tfevents." not in path.name:
        return "standard input" if str(path) == "-" else unpacked_name(path).stem
    folder = path.absolute().parent
    return (folder.parent if _CHECKPOINT.fullmatch(folder.name) else folder).resolve().name


def _burnish_run(folder: Path) -> dict[str, Any] | None:
    """What a run's own files add to its metrics."""
    if not (folder / "config.yaml").is_file():
        return None
    import yaml

    try:
        settings = yaml.safe_load((folder / "config.yaml").read_bytes())
        facts = {
            "method": str(settings["method"]),
            "max_steps": int(settings["run"]["steps"]),
            "settings": settings,
        }
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        return None
    with suppress(OSError, ValueError, KeyError, TypeError, StopIteration):
        results = json.loads((folder / "eval.json").read_bytes())
        before, after = results["before"], results["after"]
        name = next(name for name in ("accuracy", "reward", "loss") if name in before["metrics"])
        facts["held_out"] = after["step"], name, float(before["metrics"][name]), float(after["metrics"][name])
    return facts
