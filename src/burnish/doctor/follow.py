"""Watches logs as they grow, and gives each warning as soon as it shows."""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from burnish.doctor.live import News, as_warning
from burnish.doctor.rules import apply_rules
from burnish.doctor.run_log import RunLog
from burnish.errors import InputError
from burnish.logs.display import Display
from burnish.logs.log import Log
from burnish.logs.reading.files import known_metric, read_logs

_PAUSE = 1.0  # seconds
_RESTS = 10  # times as long as the last look took, so that a large log leaves the processor to its run


def follow(sources: Sequence[str], metrics: Mapping[str, str], display: Display) -> list[Log]:
    """Until every run or standard input has ended, or Ctrl-C is pressed. Returns the logs as they are."""
    metrics = {known_metric(name): column for name, column in metrics.items()}
    news: dict[str, News] = defaultdict(News)
    seen, complaint = None, ""
    with _growing(sources) as (paths, is_open):
        with suppress(KeyboardInterrupt):
            while is_open():
                began, state = time.monotonic(), _state(paths)
                try:
                    logs = read_logs(paths, metrics) if state != seen else []
                except InputError as error:
                    if not complaint:
                        display.note(complaint := f"Waiting. {'' if '-' in sources else error}", "dim")
                    logs = []
                for log in logs:
                    for finding in news[log.name].among(apply_rules(RunLog(log, "during"))[0]):
                        display.warn(
                            f"{log.name}: " * (len(logs) > 1) + as_warning(int(log.steps[-1]), finding)
                        )
                if logs and "-" not in sources and all(map(_has_ended, logs)):
                    break
                seen = state
                time.sleep(max(_PAUSE, _RESTS * (time.monotonic() - began)))
        return read_logs(paths, metrics)


def _has_ended(log: Log) -> bool:
    return bool(
        log.facts.get("ended")
        or (log.has_steps and log.steps[-1] >= log.facts.get("max_steps", float("inf")))
    )


def _state(paths: Sequence[Path]) -> list[tuple[int, int]]:
    """Changes when a file does, or one in a folder."""
    state = []
    for path in paths:
        for file in path.rglob("*") if path.is_dir() else [path]:
            with suppress(OSError):
                state.append(((status := file.stat()).st_size, status.st_mtime_ns))
    return state


@contextmanager
def _growing(sources: Sequence[str]) -> Iterator[tuple[list[Path], Callable[[], bool]]]:
    """Standard input is copied to a file, which can be read again."""
    if "-" not in sources:
        yield [Path(source).expanduser() for source in sources], lambda: True
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder, "standard input")
        (reader := threading.Thread(target=_copy, args=[copy.open("wb", buffering=0)], daemon=True)).start()
        yield [copy if source == "-" else Path(source).expanduser() for source in sources], reader.is_alive


def _copy(file: BinaryIO) -> None:
    with file:
        while chunk := os.read(sys.stdin.fileno(), 1 << 16):
            file.write(chunk)
