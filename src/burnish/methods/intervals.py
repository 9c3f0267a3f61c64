"""A measure before and after training on the same rows, with a 95% interval for its change."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from burnish.doctor.trend import student

MIN_PROMPTS = 10  # fewer get no interval
_Z = 1.959964


@dataclass(frozen=True)
class Measure:
    before: float
    after: float
    low: float | None  # of the change
    high: float | None
    prompts: int

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def direction(self) -> int:
        """1 or -1 if the interval lies to one side of no change, and otherwise 0."""
        return 0 if self.low is None or self.high is None else (self.low > 0) - (self.high < 0)


def per_prompt(keys: Sequence[int], values: Sequence[float], total: bool = False) -> list[float]:
    """The mean, or the `total`, for each prompt. Rows that share a prompt are not independent draws."""
    groups: dict[int, list[float]] = {}
    for key, value in zip(keys, values, strict=True):
        groups.setdefault(key, []).append(value)
    return [sum(group) / (1 if total else len(group)) for group in groups.values()]


def paired_mean(
    before: Sequence[float], after: Sequence[float], sizes: Sequence[float] | None = None
) -> Measure:
    """Student's interval. With `sizes`, each value is a sum over that many tokens.

    The mean is then per token, but the values are still the independent draws.
    """
    weights = np.ones(len(before)) if sizes is None else np.asarray(sizes, float)
    was, now = (float(np.sum(side) / weights.sum()) for side in (before, after))
    if len(before) < MIN_PROMPTS:
        return Measure(was, now, None, None, len(before))
    residuals = (np.subtract(after, before) - (now - was) * weights) / weights.mean()
    reach = student(0.05, len(before) - 1) * float(residuals.std(ddof=1)) / math.sqrt(len(before))
    return Measure(was, now, now - was - reach, now - was + reach, len(before))


def paired_per_token(
    keys: Sequence[int], before: Sequence[float], after: Sequence[float], tokens: Sequence[float]
) -> Measure:
    """For each row's sums over its tokens."""
    return paired_mean(*(per_prompt(keys, column, total=True) for column in (before, after, tokens)))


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


def share_against_chance(hits: Sequence[float]) -> Measure:
    """Wilson's interval for a share, as a change from one half."""
    count, share = len(hits), float(np.mean(hits))
    if count < MIN_PROMPTS:
        return Measure(0.5, share, None, None, count)
    centre = (share * count + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    return Measure(0.5, share, centre - reach - 0.5, centre + reach - 0.5, count)
