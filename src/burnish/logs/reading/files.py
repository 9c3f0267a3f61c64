"""From the files and folders that a user names to the runs in them."""

import csv
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.errors import InputError, describe, suggest
from burnish.files.opening import check_size, unpacked_name
from burnish.logs.log import Log
from burnish.logs.reading.charts import axis_of, joined
from burnish.logs.reading.contents import ADVICE, events_in, tables_in
from burnish.logs.reading.names import known_names, our_name, plain
from burnish.logs.reading.table import Table, TooWide
from burnish.logs.reading.tidy import tidy

_USUAL_NAMES = (
    "metrics.jsonl",
    "trainer_state.json",
    "trainer_log.jsonl",
    "logging.jsonl",
    "step_metrics.csv",
)
_SUFFIXES = (".db", ".parquet", ".csv", ".tsv", ".json", ".jsonl", ".log", ".out", ".txt", ".ipynb")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")

Chosen = Mapping[str, str]  # for a metric, the column that the user says it is in


def read_logs(sources: Iterable[str | os.PathLike[str]], metrics: Chosen | None = None) -> list[Log]:
    """Every run in these files and folders, each under a name of its own. "-" is standard input."""
    chosen = {known_metric(name): column for name, column in (metrics or {}).items()}
    logs: list[Log] = []
    charts: dict[Path, list[tuple[Path, Table]]] = defaultdict(list)
    for path in (Path(source).expanduser() for source in sources):
        with _reading(path):
            if str(path) != "-" and not path.exists():
                raise InputError(f"{path} does not exist. {ADVICE}")
            if path.is_dir():
                logs += _read_folder(path, chosen)
            elif (tables := tables_in(path)) and axis_of(tables[0]):
                charts[path.parent].append((path, tables[0]))
            else:
                logs += _runs(path, tables, chosen)
    for own in charts.values():
        with _reading(own[0][0]):
            logs += _runs(own[0][0], joined(table for _, table in own), chosen)
    if not logs:
        raise InputError(f"No log was given. {ADVICE}")
    for name, column in chosen.items():
        if not any(plain(log.columns.get(name, "")) == plain(column) for log in logs):
            found = {key for log in logs for key in (*log.columns.values(), *log.unused)}
            raise InputError(f"The log has no column of numbers '{column}'. {suggest(column, sorted(found))}")
    seen: Counter[str] = Counter()
    for index, log in enumerate(logs):
        seen[log.name] += 1
        if seen[log.name] > 1:
            logs[index] = replace(log, name=f"{log.name} ({seen[log.name]})")
    return logs


def known_metric(name: str) -> str:
    ours = "step" if name.strip().lower() == "step" else our_name(name)
    if ours not in known_names() and not ours.startswith("rewards/"):
        raise InputError(
            f"--metric takes METRIC=COLUMN, and '{name}' is no metric. {suggest(name, known_names())}"
        )
    return ours


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror or describe(error)}). Check it.") from None
    except (csv.Error, TooWide, RecursionError) as error:
        raise InputError(f"{path} is no table of metrics ({describe(error)}). {ADVICE}") from None


def _read_folder(folder: Path, chosen: Chosen) -> list[Log]:
    logs = list(_runs_in(folder, chosen, 4))
    if not logs:
        for path in folder.iterdir():
            if path.suffix in _SUFFIXES:
                check_size(path)
        raise InputError(f"{folder} holds no log, such as {' or '.join(_USUAL_NAMES[:2])}. {ADVICE}")
    return logs


def _runs_in(folder: Path, chosen: Chosen, depth: int) -> Iterator[Log]:
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    numbered = {int(match[1]): path for path in entries if (match := _CHECKPOINT.fullmatch(path.name))}
    states = [numbered[step] / "trainer_state.json" for step in sorted(numbered, reverse=True)]
    files = [path for path in entries if path.is_file()]
    events = [path for path in files if "tfevents" in path.name]
    usual = [path for path in (*(folder / name for name in _USUAL_NAMES), *states) if path.is_file()]
    if usual:
        # A state that was saved at the end of an earlier attempt may be behind the newest checkpoint's.
        rivals = [path for path in usual if path.name == usual[0].name][:2]
        found = (_runs(path, tables_in(path), chosen) for path in rivals)
        yield from max(found, key=lambda logs: logs[-1].steps[-1])
        return
    if events:
        yield from tidy(events_in(events), folder.resolve().name, chosen)
        return
    charts: list[Table] = []
    for path in entries:
        with suppress(InputError, csv.Error, TooWide):
            if path.is_dir() and depth:
                yield from _runs_in(path, chosen, depth - 1)
            elif path.suffix in _SUFFIXES and (tables := tables_in(path)):
                if axis_of(tables[0]):
                    charts.append(tables[0])
                else:
                    yield from (log for log in _runs(path, tables, chosen) if log.method != "unknown")
    yield from (log for table in joined(charts) for log in tidy(table, folder.resolve().name, chosen))


def _runs(path: Path, tables: list[Table], chosen: Chosen) -> list[Log]:
    logs = [log for table in tables for log in tidy(table, _name(path), chosen)]
    if not logs or (logs[0].method == "unknown" and not logs[0].has_steps):
        advice = ADVICE
        if tables:
            names = ", ".join(map(repr, list(tables[0].columns)[:8]))
            advice = f"Its columns are {names}. If one is a reward, add --metric reward=COLUMN. {ADVICE}"
        raise InputError(f"{path} holds no steps with metrics, such as a loss or a reward. {advice}")
    run = _burnish_run(path.parent) if path.name in _USUAL_NAMES else None
    return [
        replace(log, facts=log.facts | run, method=run["method"], folder=path.parent) if run else log
        for log in logs
    ]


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
            "trainer": "burnish",
        }
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        return None
    with suppress(OSError, ValueError, KeyError, TypeError, StopIteration):
        results = json.loads((folder / "eval.json").read_bytes())
        before, after = results["before"], results["after"]
        name = next(name for name in ("accuracy", "reward", "loss") if name in before["metrics"])
        facts["held_out"] = after["step"], name, float(before["metrics"][name]), float(after["metrics"][name])
    return facts
