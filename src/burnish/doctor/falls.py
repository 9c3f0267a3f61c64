"""Where a metric fell, and whether a fall is too sharp for noise, however few the records."""

import numpy as np

from burnish.doctor.trend import MIN_RECORDS, Change
from burnish.logs.log import Numbers, Series

_SPREADS = 5  # how many of them a sharp fall spans
_MOST_SPLITS = 60


def sharp_fall(series: Series) -> Change | None:
    """A level that held, and then a far lower one until the end. Medians pass over dips that healed."""
    count, values, best = len(series), series.values, None
    for split in (
        np.unique(np.linspace(4, count - 4, _MOST_SPLITS).astype(int)) if count > MIN_RECORDS + 1 else ()
    ):
        before, after = values[max(0, split - max(10, count // 4)) : split], values[split:]
        high, low = float(np.median(before)), float(np.median(after))
        needed = _SPREADS * (1 + 3 / min(len(before), len(after))) * max(_spread(before), _spread(after))
        is_apart = np.quantile(after, 0.8) < (high + low) / 2 < np.quantile(before, 0.2)
        is_large = high - low > max(needed, 0.25 * abs(high), 0.25 * (high - values[: split // 4 + 1].mean()))
        if is_apart and is_large and (not best or high - low > -best.size):
            best = Change(high, low, needed, (int(series.steps[split - len(before)]), series.span[1]))
    return best or _last_records(series)


def _last_records(series: Series) -> Change | None:
    """The run may have been stopped as soon as it fell."""
    for count in range(2, min(len(series) - 2, 4)):
        before, after = series[:-count][-10:], series[-count:]
        high, low = before.median, after.median
        gap = before.values.min() - after.values.max()
        if high - low > 0.6 * abs(high) and gap > (high - low) / 2 and (low >= 0 or len(before) >= 8):
            return Change(high, low, 0, (before.span[0], series.span[1]))
    return None


def is_far_below(value: float, earlier: float) -> bool:
    """For held-out scores that are too few to show their noise."""
    return bool(earlier - value > max(0.2 * abs(earlier), 0.1))


def last_good_step(series: Series, fall: Change) -> int:
    """The end of the stretch over which the metric kept three quarters of what it then lost."""
    since = series[series.steps >= fall.steps[0]]
    surplus = np.clip(since.values, fall.after, fall.before) - (fall.before + fall.size / 4)
    return int(since.steps[np.cumsum(surplus).argmax()])


def _spread(values: Numbers) -> float:
    """As a standard deviation. The middle three fifths give it, since half the values may be equal."""
    low, high = np.quantile(values, [0.2, 0.8])
    return float(high - low) / 1.68
