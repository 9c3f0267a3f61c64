"""The part of the Python API that reads logs."""

import os
from collections.abc import Mapping
from pathlib import Path

from burnish.doctor.diagnosis import diagnose_log
from burnish.doctor.findings import Diagnosis
from burnish.doctor.report import is_report, page
from burnish.errors import InputError, suggest
from burnish.logs.files import write_bytes
from burnish.logs.layouts import LAYOUTS, laid_out
from burnish.logs.reading.files import read_logs

Place = str | os.PathLike[str]


def diagnose(*logs: Place, metrics: Mapping[str, str] | None = None) -> list[Diagnosis]:
    """A verdict and findings for each run in these folders and files, whichever trainer wrote them.

    `metrics` says which column holds a metric, as in `{"reward": "my_score"}`.
    """
    return [diagnose_log(log) for log in read_logs(logs, metrics)]


def report(*logs: Place, output: Place = "report.html", metrics: Mapping[str, str] | None = None) -> Path:
    """Write one page with the findings and the charts of all these runs. It replaces only another report."""
    path = Path(output).expanduser()
    if path.exists() and not is_report(path):
        raise InputError(f"{path} exists, and is not a report. Name another file with --output.")
    return _write(path, page(read_logs(logs, metrics)).encode())


def convert(log: Place, /, *, to: str, output: Place, run: str | None = None) -> Path:
    """Write a log to a new file, in the layout `trainer-state`, `step-csv`, `json` or `trackio`."""
    path, to = Path(output).expanduser(), to.lower()
    if to not in LAYOUTS:
        raise InputError(f"There is no layout '{to}'. {suggest(to, LAYOUTS)}")
    if path.exists():
        raise InputError(f"{path} exists already. Name another file with --output.")
    if path.suffix == ".parquet" and to != "trackio":
        raise InputError(f"The layout '{to}' is text. Give {path} another suffix, or use --to trackio.")
    logs = read_logs([log])
    chosen = [each for each in logs if run in (None, each.name)]
    if not chosen or (len(chosen) > 1 and to != "trackio"):
        raise InputError(
            f"Choose one of the runs in {log} with --run. {suggest('', (each.name for each in logs))}"
        )
    return _write(path, laid_out(chosen, to, as_parquet=path.suffix == ".parquet"))


def _write(path: Path, content: bytes) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, content)
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({error.strerror}). Name another file with --output."
        ) from None
    return path
