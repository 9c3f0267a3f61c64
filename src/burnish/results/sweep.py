"""The runs of a sweep, and its one table."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from statistics import fmean, variance
from typing import Any

from burnish.doctor.trend import student
from burnish.errors import InputError, brief, counted, require
from burnish.logs.files import to_json
from burnish.methods.intervals import Measure

_MOST_RUNS = 256
_PLAIN = re.compile(r"[\w.=,+-]{1,120}")


@dataclass(frozen=True)
class SweepRow:
    """One combination of settings, over all its seeds."""

    settings: dict[str, Any]
    runs: list[Path]
    scores: list[float]
    """Each run's held-out measure. A run that failed has none."""
    from_start: Measure | None
    from_best: Measure | None
    """Against the best row, seed by seed. None for that row itself."""
    failures: list[str]


@dataclass(frozen=True)
class Sweep:
    output: Path
    measure: str
    summary: str
    rows: list[SweepRow]
    """The best first."""

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def table(self) -> list[list[str]]:
        lines = [["", "seeds", self.measure, "against the start (95%)", "against the best (95%)"]]
        for index, row in enumerate(self.rows):
            score = f"{fmean(row.scores):.3f}" if row.scores else "failed"
            seeds = f"{len(row.scores)} of {len(row.runs)}" if row.failures else str(len(row.runs))
            best = "best" if row.scores and not index else _change(row.from_best)
            lines.append(
                [label(row.settings) or "as configured", seeds, score, _change(row.from_start), best]
            )
        return lines


def combinations(grid: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Every run's settings. The seed changes slowest, so a sweep that is stopped has tried every value."""
    require(isinstance(grid, Mapping), "grid", grid, 'a dict, such as {"optimizer.lr": [1e-4, 3e-4]}')
    for key, values in grid.items():
        require(isinstance(values, list | tuple | range) and len(values) > 0, key, values, "a list of values")
        if len({label({key: value}) for value in values}) < len(values):
            raise InputError(f"'{key}' has a value twice, in {brief(values)}. Remove one.")
    if "output" in grid:
        raise InputError("'output' cannot be swept: it names the one folder that holds all the runs.")
    count = math.prod(map(len, grid.values()))
    if not 1 < count <= _MOST_RUNS:
        raise InputError(
            f"That is {counted(count, 'run')}, and a sweep has from 2 to {_MOST_RUNS}. List values with "
            "commas, as in optimizer.lr=1e-4,3e-4 seed=0,1."
        )
    keys = sorted(grid, key=lambda key: (key != "seed", key))
    return [dict(zip(keys, values, strict=True)) for values in product(*(grid[key] for key in keys))]


def label(settings: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else getattr(value, "__name__", None) or to_json(value)

    return " ".join(
        f"{key}={text(settings[key])}" for key in sorted(settings, key=lambda k: (k == "seed", k))
    )


def folder_name(settings: Mapping[str, Any]) -> str:
    """It depends on these settings alone, so values and seeds can be added to a sweep later."""
    text = label(settings)
    if (
        _PLAIN.fullmatch(name := text.replace(" ", ","))
        and text.count(" ") < len(settings)
        and text.islower()
    ):
        return name
    return (
        re.sub(r"[^\w.=,+-]+", "_", name)[-100:] + "-" + hashlib.sha256(ascii(text).encode()).hexdigest()[:6]
    )


def pooled(measures: Sequence[Measure]) -> Measure | None:
    """The mean over seeds, with an interval for other rows and other seeds alike.

    All seeds are measured on the same rows, so more seeds are taken to leave the rows' error as it is. The
    degrees of freedom are Satterthwaite's.
    """
    if len(measures) < 2:
        return measures[0] if measures else None
    before, after = fmean(m.before or 0 for m in measures), fmean(m.after for m in measures)
    prompts, seeds = min(m.prompts for m in measures), len(measures)
    reaches = [(m.high - m.low) / 2 for m in measures if m.high is not None and m.low is not None]
    if len(reaches) < seeds:
        return Measure(before, after, None, None, prompts)
    of_rows = fmean(reach**2 for reach in reaches) / student(0.05, prompts - 1) ** 2
    of_seeds = variance(m.change or 0 for m in measures) / seeds
    total, spread = of_rows + of_seeds, of_rows**2 / (prompts - 1) + of_seeds**2 / (seeds - 1)
    reach = student(0.05, total**2 / spread) * math.sqrt(total) if spread else 0.0
    return Measure(before, after, after - before - reach, after - before + reach, prompts)


def summarise(measure: str, rows: Sequence[SweepRow]) -> str:
    best, others = rows[0], [row for row in rows[1:] if row.scores]
    words = f"The best held-out {measure} is {fmean(best.scores):.3f}"
    if not others:
        return f"{words}, over {counted(len(best.scores), 'seed')}."
    close = sum(not (row.from_best and row.from_best.direction) for row in others)
    lead = (
        f"{close} of the {len(others)} other settings cannot be told from it"
        if close
        else "It is clearly ahead"
    )
    return f"{words}, with {label(best.settings)}. {lead}."


def _change(measure: Measure | None) -> str:
    if measure is None:
        return "-"
    interval = "" if measure.low is None else f" ({measure.low:+.3f} to {measure.high:+.3f})"
    return f"{measure.change:+.3f}{interval}"
