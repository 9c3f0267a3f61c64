"""The report: one page that holds its data, its script and plotly.js, and may fetch nothing."""

import importlib.util
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from burnish.doctor.diagnosis import diagnose_log
from burnish.doctor.findings import at
from burnish.doctor.words import heading, remarks, understood
from burnish.errors import BurnishError, describe
from burnish.logs.answers import held_out_answers
from burnish.logs.files import to_json, write_text
from burnish.logs.log import Log, Series
from burnish.logs.reading.files import read_logs
from burnish.logs.samples import some_groups

REPORT = "report.html"

_PAGE = Path(__file__).parent / "page"
_SIGNATURE = b'<meta name="generator" content="Burnish">'
_POINTS = 1000  # of a line
_MOST_CHARTS = 300
# Each chart's title, and the metrics on it.
_CHARTS = {
    "Reward": r"(eval_)?reward|eval_accuracy",
    "Reward by function": r"rewards/.+/mean",
    "Loss": r"(eval_)?loss",
    "Chosen and rejected": r"rewards/(chosen|rejected|margins)",
    "Accuracy": r"(eval_)?(rewards/accuracies|mean_token_accuracy)",
    "Length, in tokens": r"completions/(mean|min|max)_length",
    "Cut off and tied": r"completions/clipped_ratio|frac_reward_zero_std",
    "KL": r"kl",
    "Entropy": r"entropy",
    "Gradient norm": r"grad_norm",
    "Learning rate": r"learning_rate",
    "Seconds a step": r"step_time|time/.+",
    "Memory, in MiB": r"(gpu_mem_\w+|memory|memory_peak)_mb",
}


def page(logs: Sequence[Log], summary: dict[str, Any] | None = None) -> str:
    """`summary` leads the page. It has a `name`, and may have a `summary`, a `table`, `notes` and `rows`."""
    names = dict.fromkeys(name for log in logs for name in log.metrics if log[name])
    runs = [_run(log) for log in logs]
    charts = [
        {"title": title, "metrics": [n for n in names if re.fullmatch(pattern, n)]}
        for title, pattern in _CHARTS.items()
    ]
    charted = {name for chart in charts for name in chart["metrics"]}
    marked = {finding["metric"] for run in runs for finding in run["findings"]}
    others = [name for name in names if name not in charted and name != "timestamp"]
    charts += [{"title": name, "metrics": [name]} for name in others if name in marked]
    more = [{"title": name, "metrics": [name]} for name in others if name not in marked][:_MOST_CHARTS]
    shown = [name for chart in charts + more for name in chart["metrics"]]
    for run, log in zip(runs, logs, strict=True):
        run["lines"] = {name: _line(log[name]) for name in shown if log[name]}
    data: dict[str, Any] = {
        "runs": runs,
        "charts": [chart for chart in charts if chart["metrics"]],
        "more": more,
    }
    found = [(log.name, log.folder and held_out_answers(log.folder)) for log in logs]
    data["lead"] = summary
    data["evaluations"] = [answers | {"name": name} for name, answers in found if answers]
    parts = {
        "style": (_PAGE / "report.css").read_text(encoding="utf-8"),
        "script": "".join((_PAGE / name).read_text(encoding="utf-8") for name in ("report.js", "answers.js")),
        "plotly": _plotly() if logs else "",
        "data": to_json(data, separators=(",", ":")).replace("<", "\\u003c"),  # no text can close its tag
    }
    template = (_PAGE / "report.html").read_text(encoding="utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], template)


def is_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _SIGNATURE in file.read(400)
    except OSError:
        return False


def refresh_report(run: Path, warn: Callable[[str], None]) -> None:
    """The report of a run, or of an evaluation. It can be made again, so no fault in it may cost the run."""
    try:
        if not (run / "config.yaml").exists():
            write_text(run / REPORT, page([], (held_out_answers(run) or {}) | {"name": run.name}))
        elif (run / "metrics.jsonl").stat().st_size:
            write_text(run / REPORT, page(read_logs([run])))
    except Exception as error:
        warn(
            f"{run / REPORT} could not be written "
            f"({error if isinstance(error, BurnishError) else describe(error)})."
        )


def _run(log: Log) -> dict[str, Any]:
    diagnosis = diagnose_log(log)
    run: dict[str, Any] = diagnosis.as_dict() | {"heading": heading(diagnosis), "notes": remarks(diagnosis)}
    run["columns"] = understood(diagnosis)
    for finding in run["findings"]:
        finding["where"] = at(finding["steps"])
    return run | {"samples": some_groups(log.folder / "samples.jsonl") if log.folder else []}


def _line(series: Series) -> dict[str, list[Any]]:
    """A long series keeps each stretch's mean, and its extremes, so that no spike is lost."""
    if len(series) <= _POINTS:
        return {"x": series.steps.tolist(), "y": list(_rounded(series.values))}
    starts = np.linspace(0, len(series), _POINTS, endpoint=False).astype(int)
    means = np.add.reduceat(series.values, starts) / np.diff(starts, append=len(series))
    low, high = (extreme.reduceat(series.values, starts) for extreme in (np.minimum, np.maximum))
    columns = {"y": means, "low": low, "high": high}
    return {"x": series.steps[starts].tolist()} | {
        key: list(_rounded(values)) for key, values in columns.items()
    }


def _rounded(values: Any) -> Iterator[float]:
    return (float(f"{value:.5g}") for value in values.tolist())


def _plotly() -> str:
    """The package is never imported: all that is wanted is the script that it ships."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise BurnishError("A report needs the package plotly. Install Burnish again, with its dependencies.")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
