"""Decides by its content what a file is, and which files of a folder hold a run's log."""

import csv
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.errors import InputError, describe
from burnish.logs.log import Log
from burnish.logs.reading.events import is_event_file, read_events
from burnish.logs.reading.grids import read_grid
from burnish.logs.reading.names import is_metric, plain
from burnish.logs.reading.records import read_records
from burnish.logs.reading.table import Table, TooWide
from burnish.logs.reading.tidy import tidy

_LARGEST = 2 << 30  # bytes, once unpacked
_USUAL_NAMES = (
    "metrics.jsonl",
    "trainer_state.json",
    "trainer_log.jsonl",
    "logging.jsonl",
    "step_metrics.csv",
)
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_ESCAPES = re.compile(r"\x1b\[[\d;?]*+[A-Za-z]")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, an Excel workbook or a torch file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b":W&B": "W&B's own store",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer, not the log",
}
_ADVICE = (
    "Name a run's folder, a trainer_state.json, a table of metrics, an event file or a console's output."
)


def read_logs(sources: Iterable[str | os.PathLike[str]]) -> list[Log]:
    """Every run in these files and folders, each under a name of its own. "-" is standard input."""
    logs: list[Log] = []
    for source in sources:
        path = Path(source).expanduser()
        try:
            logs += _read_folder(path) if path.is_dir() else _read_file(path)
        except FileNotFoundError:
            raise InputError(f"{path} does not exist. {_ADVICE}") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is not a whole gzip file ({describe(error)}). Copy it again.") from None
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
        yield from tidy(read_events(path.read_bytes() for path in events), folder.resolve().name)
    else:
        for path in entries:
            with suppress(InputError, csv.Error, TooWide):
                if path.is_dir() and depth:
                    yield from _runs_in(path, depth - 1)
                elif path.suffix in (
                    ".db",
                    ".parquet",
                    ".csv",
                    ".tsv",
                    ".json",
                    ".jsonl",
                    ".log",
                    ".out",
                    ".txt",
                ):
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


def _table(path: Path) -> Table | None:
    with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
        data = file.read(16)
        if data == b"SQLite format 3\0":
            from burnish.logs.reading.stores import read_database

            return read_database(path)
        data += b"".join(_chunks(file, path))
    if data.startswith(b"\x1f\x8b"):
        data = b"".join(_chunks(gzip.GzipFile(fileobj=io.BytesIO(data)), path))
    if not data.strip():
        raise InputError(f"{path} is empty. If its run has only begun, wait for a step to be logged.")
    if data.startswith(b"PAR1"):
        from burnish.logs.reading.stores import read_parquet

        return read_parquet(data, path)
    if is_event_file(data[:32]):
        return read_events([data])
    for mark, kind in _OTHER_FORMATS.items():
        if data.startswith(mark):
            raise InputError(f"{path} is {kind}. Save or export the metrics as CSV or JSON.")
    encoding = json.detect_encoding(data[:4])
    text = data.decode(encoding, "replace")
    del data
    if text[:2000].count("\ufffd") > 200:
        raise InputError(f"{path} is a binary file of a kind that is not known. {_ADVICE}")
    if re.match(r"\s*<(!doctype html|html)", text, re.I):
        raise InputError(f"{path} is a web page. Save the raw file, or copy the page's text into a file.")
    text = _cleaned(text)
    # A console may print a small table, and a table's cell may hold JSON.
    grid = None if re.match(r"\s*(\[\s*)?\{", text) else read_grid(text)
    return max(filter(None, (grid, read_records(text))), key=len, default=None)


def _chunks(file: Any, path: Path) -> Iterator[bytes]:
    for count, chunk in enumerate(iter(lambda: file.read(1 << 24), b"")):
        if count << 24 >= _LARGEST:
            raise InputError(f"{path} is over {_LARGEST >> 30} GB, the limit for a log. Cut it into parts.")
        yield chunk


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
        return "standard input" if str(path) == "-" else Path(path.name.removesuffix(".gz")).stem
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
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((folder / "comparison.json").read_bytes())
        facts["comparison"] = {key: stored[key] for key in ("step", "verdict", "summary")}
    with suppress(OSError, ValueError, KeyError, TypeError, StopIteration):
        results = json.loads((folder / "eval.json").read_bytes())
        before, after = results["before"], results["after"]
        name = next(name for name in ("accuracy", "reward", "loss") if name in before["metrics"])
        facts["held_out"] = after["step"], name, float(before["metrics"][name]), float(after["metrics"][name])
    return facts
