"""A measure of one model, or of two on the same rows, with a 95% interval."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from burnish.doctor.trend import student
from burnish.rewards.base import Ratio, Score

MIN_PROMPTS = 10  # fewer get no interval
_Z = 1.959964


@dataclass(frozen=True)
class Measure:
    before: float | None  # None if one model was measured alone
    after: float
    low: float | None  # of the change, or for one model of its value
    high: float | None
    prompts: int

    @property
    def change(self) -> float | None:
        return None if self.before is None else self.after - self.before

    @property
    def direction(self) -> int:
        """1 or -1 if the interval lies to one side of no change, and otherwise 0."""
        if self.before is None or self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)


def mean_of(keys: Sequence[int], *sides: Sequence[Score], is_share: bool = False) -> Measure | None:
    """For one side or two. Rows with equal `keys` have the same prompt. Unscored rows are left out."""
    rows = [row for row in zip(keys, *sides, strict=True) if all(isinstance(s, float) for s in row[1:])]
    if not rows:
        return None
    kept, *columns = zip(*rows, strict=True)
    values = [per_prompt(kept, column) for column in columns]
    if is_share:
        return paired_share(*values) if len(values) == 2 else _wilson(values[0])
    return _student([(column, [1.0] * len(column)) for column in values])


def ratio_of(keys: Sequence[int], *sides: Sequence[Ratio | None]) -> Measure | None:
    """The same for a ratio of two sums over the rows, such as a loss per token or an F1."""
    rows = [row for row in zip(keys, *sides, strict=True) if all(row[1:])]
    if not rows:
        return None
    kept, *columns = zip(*rows, strict=True)
    if all(ratio in ((0, 1), (1, 1)) for column in columns for ratio in column):
        return mean_of(kept, *([float(hit) for hit, _ in column] for column in columns), is_share=True)
    sums = [[per_prompt(kept, half, total=True) for half in zip(*column, strict=True)] for column in columns]
    return _student(sums) if all(sum(below) for _, below in sums) else None


def per_prompt(keys: Sequence[int], values: Sequence[float], total: bool = False) -> list[float]:
    """The mean, or the `total`, for each prompt. Rows that share a prompt are not independent draws."""
    groups: dict[int, list[float]] = {}
    for key, value in zip(keys, values, strict=True):
        groups.setdefault(key, []).append(value)
    return [sum(group) / (1 if total else len(group)) for group in groups.values()]


def _student(sides: Sequence[Sequence[Sequence[float]]]) -> Measure:
    """Student's interval. A side has two values for each prompt, and its measure is the ratio of their sums.

    The prompts are the independent draws, and the delta method gives each one's part in the error.
    """
    values, residuals = [], []
    for above, below in np.asarray(sides, float):
        values.append(float(above.sum() / below.sum()))
        residuals.append((above - values[-1] * below) / below.mean())
    before, count = values[0] if len(sides) == 2 else None, len(residuals[0])
    if count < MIN_PROMPTS:
        return Measure(before, values[-1], None, None, count)
    spread = (residuals[-1] if before is None else residuals[1] - residuals[0]).std(ddof=1)
    centre, reach = values[-1] - (before or 0), student(0.05, count - 1) * float(spread) / math.sqrt(count)
    return Measure(before, values[-1], centre - reach, centre + reach, count)


def paired_share(before: Sequence[float], after: Sequence[float]) -> Measure:
    """For values from 0 to 1. Agresti and Min's interval, which stays honest when few rows change.

    It adds half a row that was gained, half a row that was lost, and one that did not change.
    """
    was, now = float(np.mean(before)), float(np.mean(after))
    if len(before) < MIN_PROMPTS:
        return Measure(was, now, None, None, len(before))
    changes, count = np.subtract(after, before), len(before) + 2
    centre = float(changes.sum()) / count
    reach = _Z * math.sqrt(((float(np.square(changes).sum()) + 1) / count - centre**2) / count)
    return Measure(was, now, max(centre - reach, -1), min(centre + reach, 1), len(before))


def wins(margins: np.ndarray) -> list[float]:
    """A tie is half a win, so a model that has not moved scores as chance does."""
    return [0.5 + 0.5 * float(np.sign(margin)) for margin in margins]


def share_against_chance(hits: Sequence[float]) -> Measure:
    """A share, as a change from one half."""
    share = _wilson(hits)
    low, high = (None if end is None else end - 0.5 for end in (share.low, share.high))
    return Measure(0.5, share.after, low, high, share.prompts)


def _wilson(hits: Sequence[float]) -> Measure:
    count, share = len(hits), float(np.mean(hits))
    if count < MIN_PROMPTS:
        return Measure(None, share, None, None, count)
    centre = (share * count + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    return Measure(None, share, centre - reach, centre + reach, count)


def found(measures: Mapping[str, Measure | None]) -> dict[str, Measure]:
    return {name: measure for name, measure in measures.items() if measure}
