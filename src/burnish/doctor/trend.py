"""Whether a metric has moved, allowing for its noise and for records that resemble their neighbours.

A long series is averaged into bins. What a smooth curve leaves unexplained is taken as first-order
autoregressive noise, and two stretches differ if their means are further apart than that noise allows.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from burnish.logs.log import Numbers, Series

MIN_RECORDS = 6
_BINS = 80
_RISK = 0.01  # of each interval


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    margin: float  # half the width of the 99% interval
    steps: tuple[int, int]
    is_apart: bool = False  # the two stretches are far from overlapping, whatever the interval says

    @property
    def size(self) -> float:
        return self.after - self.before

    @property
    def direction(self) -> int:
        """1 or -1 if the interval lies to one side of no change, and otherwise 0."""
        margin = 0 if self.is_apart else self.margin
        return (self.size > margin) - (self.size < -margin)

    def __str__(self) -> str:
        if self.is_apart:
            return f"from {self.before:.3g} to {self.after:.3g}, with no overlap between those records"
        low, high = self.size - self.margin, self.size + self.margin
        return (
            f"from {self.before:.3g} to {self.after:.3g} (a change of {self.size:+.2g}, "
            f"99% interval {low:+.2g} to {high:+.2g})"
        )


class Trend:
    def __init__(self, series: Series, is_held_out: bool = False) -> None:
        """It needs MIN_RECORDS finite values. A held-out metric's first one is a fair baseline by itself."""
        edges = np.linspace(0, len(series), min(len(series), _BINS) + 1).round().astype(int)
        if _BINS < len(series) < 4 * _BINS:  # bins of one and of two records would differ in noise
            edges = (
                np.linspace(0, len(series), len(series) // -(-len(series) // _BINS) + 1).round().astype(int)
            )
        self._values = np.add.reduceat(series.values, edges[:-1]) / np.diff(edges)
        self._first, self._last = series.steps[edges[:-1]], series.steps[edges[1:] - 1]
        self._variance, self._rho, self._freedom = _noise(self._values[is_held_out:])
        self._first_count = 1 if is_held_out else max(3, len(self._values) // 20)

    @property
    def overall(self) -> Change:
        """The first quarter against the last. A rise that was over sooner is judged from the very start."""
        count = len(self._values)
        quarter = max(3, round(count / 4))
        end = slice(count - quarter, count)
        change = self._between(slice(0, quarter), end)
        early = self._between(slice(0, self._first_count), end, looks=4)
        if not (early.direction or change.direction):  # a steep start or a leap has passed for noise
            low, high = sorted((self._values[:quarter], self._values[end]), key=np.mean)
            jump = float(np.median(np.abs(np.diff(self._values))))
            return replace(change, is_apart=bool(high.min() - low.max() > 4 * jump > 0))
        return (
            early
            if early.direction and abs(early.size) > 1.5 * abs(change.size) * abs(change.direction)
            else change
        )

    def rise_and_fall(self) -> tuple[Change, Change]:
        """From the start to the best stretch, and from there to the end."""
        count = len(self._values)
        width = max(2, round(count / 10))
        peak = int(np.convolve(self._values, np.ones(width), "valid").argmax())
        best, looks = slice(peak, peak + width), 2 * count // width
        return (
            self._between(slice(0, width), best, looks),
            self._between(best, slice(count - width, count), looks),
        )

    def _between(self, first: slice, second: slice, looks: int = 1) -> Change:
        """`looks` is how many comparisons this one was picked from."""
        before, after = self._values[first], self._values[second]
        error = math.sqrt(self._variance_of_mean(len(before)) + self._variance_of_mean(len(after)))
        rounding = 1e-6 * float(np.abs(self._values).max())
        steps = int(self._first[first][0]), int(self._last[second][-1])
        margin = max(student(_RISK / looks, self._freedom) * error, rounding)
        return Change(float(before.mean()), float(after.mean()), margin, steps)

    def _variance_of_mean(self, count: int) -> float:
        lags = np.arange(1, count)
        return self._variance / count * float(1 + 2 * ((1 - lags / count) * self._rho**lags).sum())


def student(risk: float, freedom: float) -> float:
    """The two-sided point of Student's t."""
    from scipy.special import stdtrit  # slow to import, and `burnish --help` comes this way

    return float(stdtrit(freedom, 1 - risk / 2))


def _noise(values: Numbers) -> tuple[float, float, float]:
    """The noise's variance, its correlation from one bin to the next, and its degrees of freedom."""
    count = len(values)
    time = np.linspace(0, 1, count)
    terms = [np.ones(count), time, np.exp(-6 * time), time**2, time**3]
    terms = terms[: 3 + (count >= 30) + (count >= 55)]
    residuals = _unexplained(values, terms)
    # A run that breaks at one point is not thereby noisy.
    breaks = [[time > at, np.maximum(time - at, 0)] for at in time[1:-2]] if count >= 15 else []
    best = min(breaks, key=lambda extra: np.square(_unexplained(values, terms + extra)).sum(), default=None)
    if (
        best
        and np.square(rest := _unexplained(values, terms + best)).sum()
        < max(0.2, 1 - 28 / count) * np.square(residuals).sum()
    ):
        residuals, terms = rest, terms + best
    total, used = float(np.square(residuals).sum()), len(terms)
    seen = float(residuals[1:] @ residuals[:-1]) / total if total else 0.0
    # Fitting a curve takes some of the correlation with it, and some of the variance. Few records say
    # little about the correlation, so it is taken to be on the high side.
    rho = (seen + used / count) / max(1 - (used + 2) / count, 0.5) + 0.7 / math.sqrt(count)
    rho = min(max(rho, 0.0), 0.85)
    spread = (1 + rho) / (1 - rho)
    # A floor, since a curve can swallow a lone spike. Steady movement is no part of it.
    jumps = float(np.diff(values).var()) / 2
    variance = max(total / max(count - used * spread, count / 3), jumps)
    return variance, rho, max((count - used) / math.sqrt(spread), 4)


def _unexplained(values: Numbers, terms: list[Numbers]) -> Numbers:
    design = np.stack(terms, 1).astype(float)
    residuals: Numbers = values - design @ np.linalg.lstsq(design, values, rcond=None)[0]
    return residuals
