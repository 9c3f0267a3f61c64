"""A run's metrics in one vocabulary, whoever wrote them and however they were stored."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.logs.records import reward_names

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Series:
    """One metric, at the steps that have it. A NaN is one that was logged, and never a gap."""

    steps: NDArray[np.int64]  # rising
    values: Numbers

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, which: slice | NDArray[np.bool_]) -> "Series":
        return Series(self.steps[which], self.values[which])

    @property
    def finite(self) -> "Series":
        return self[np.isfinite(self.values)]

    @property
    def span(self) -> tuple[int, int]:
        return int(self.steps[0]), int(self.steps[-1])

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def median(self) -> float:
        return float(np.median(self.values))

    def head(self, share: float, at_least: int = 1) -> "Series":
        return self[: max(at_least, round(share * len(self)))]

    def tail(self, share: float, at_least: int = 1) -> "Series":
        return self[-max(at_least, round(share * len(self))) :]

    def at(self, steps: NDArray[np.int64]) -> Numbers:
        """The values at these steps, with NaN where there is none."""
        if not len(self):
            return np.full(len(steps), np.nan)
        places = np.searchsorted(self.steps, steps).clip(max=len(self) - 1)
        return np.where(self.steps[places] == steps, self.values[places], np.nan)


_NOTHING = Series(np.zeros(0, np.int64), np.zeros(0))


@dataclass(frozen=True)
class Log:
    name: str
    method: str  # one of Burnish's, ppo or unknown
    steps: NDArray[np.int64]  # of every record
    metrics: dict[str, Series]  # a column that was never filled is here, and empty
    labels: dict[str, dict[int, str]] = field(default_factory=dict)  # the columns that hold text
    facts: dict[str, Any] = field(default_factory=dict)  # such as max_steps, and a Burnish run's settings
    notes: list[str] = field(default_factory=list)  # what was done to read it
    folder: Path | None = None  # of a Burnish run
    columns: dict[str, str] = field(default_factory=dict)  # the one that each known metric was read from
    unused: list[str] = field(default_factory=list)  # the columns that no rule reads

    def __getitem__(self, name: str) -> Series:
        """The finite values of a metric. With none, the series is empty, and so false."""
        return self.metrics.get(name, _NOTHING).finite

    @property
    def rewards(self) -> list[str]:
        """The names of the reward functions."""
        return reward_names(self.metrics)

    @property
    def has_steps(self) -> bool:
        """If not, its records were only counted."""
        return not self.facts.get("counted")
