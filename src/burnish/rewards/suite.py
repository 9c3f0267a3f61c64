"""A run's rewards together: built from the config, checked against the data, and summed by weight."""

import inspect
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from burnish.config.schema import RewardConfig
from burnish.data.row import Row
from burnish.errors import InputError, suggest
from burnish.plugins import load_function, split_reference
from burnish.rewards.base import Batch, Failure, Reward, Score
from burnish.rewards.functions import FunctionReward
from burnish.rewards.math_reward import Math
from burnish.rewards.text import Exact, Regex

BUILT_IN: dict[str, type[Reward]] = {"math": Math, "exact": Exact, "regex": Regex}


@dataclass(frozen=True)
class Scores:
    by_reward: dict[str, list[Score]]
    totals: list[float | None]  # None: a reward failed, or none applied

    def values(self, name: str) -> list[float]:
        """The numbers that one reward gave."""
        return [score for score in self.by_reward[name] if isinstance(score, float)]

    def failures(self, name: str) -> list[Failure]:
        return [score for score in self.by_reward[name] if isinstance(score, Failure)]

    def is_binary(self, name: str | None) -> bool:
        return name is not None and set() < set(self.values(name)) <= {0, 1}

    def failure_warnings(self) -> list[str]:
        return [
            f"The reward '{name}' failed on {len(failures)} of {len(self.totals)} held-out completions: "
            f"{failures[0].reason}. They are left out of its mean."
            for name in self.by_reward
            if (failures := self.failures(name))
        ]

    def metrics(self) -> dict[str, float | None]:
        totals = [total for total in self.totals if total is not None]
        metrics = {"reward": mean(totals), "frac_unscored": 1 - len(totals) / len(self.totals)}
        for name in self.by_reward:
            values = self.values(name)
            metrics[f"rewards/{name}/mean"] = mean(values)
            metrics[f"rewards/{name}/std"] = statistics.stdev(values) if len(values) > 1 else None
            metrics[f"rewards/{name}/failures"] = len(self.failures(name))
        return metrics


class RewardSuite:
    def __init__(self, configs: Sequence[RewardConfig]) -> None:
        self._rewards = [_build(config) for config in configs]
        self._weights = [config.weight for config in configs]
        self.names: list[str] = []
        for reward, config in zip(self._rewards, configs, strict=True):
            name = stem = config.name or reward.name
            copies = 1
            while name in self.names:  # or two rewards would be logged as one
                copies += 1
                name = f"{stem}_{copies}"
            reward.name = name
            self.names.append(name)

    @property
    def task(self) -> str | None:
        """The reward that says whether an answer is right: one that reads the reference, if there is one.

        A penalty never is, and nor is a function that is only watched.
        """
        ranks: dict[type, int] = {Math: 0, Exact: 0, Regex: 2}
        candidates = [
            reward
            for reward, weight in zip(self._rewards, self._weights, strict=True)
            if weight > 0 or (weight == 0 and isinstance(reward, Math | Exact))
        ]
        return min(candidates, key=lambda reward: ranks.get(type(reward), 1)).name if candidates else None

    @property
    def answer_column(self) -> str:
        return next((r.column for r in self._rewards if isinstance(r, Math | Exact)), "answer")

    def check(self, rows: Iterable[Row]) -> list[str]:
        """Raise InputError if the rows cannot be scored. Returns warnings."""
        return [warning for reward in self._rewards for warning in reward.check(rows)]

    def score(self, batch: Batch) -> Scores:
        by_reward = {reward.name: reward.score(batch) for reward in self._rewards}
        return Scores(by_reward, [self._total(scores) for scores in zip(*by_reward.values(), strict=True)])

    def close(self) -> None:
        for reward in self._rewards:
            reward.close()

    def _total(self, scores: Sequence[Score]) -> float | None:
        """A reward of weight 0 is only watched, so it has no say in whether a completion is scored."""
        counted = [(weight, score) for weight, score in zip(self._weights, scores, strict=True) if weight]
        if any(isinstance(score, Failure) for _, score in counted):
            return None
        parts = [weight * score for weight, score in counted if isinstance(score, float)]
        return sum(parts) if parts else None


def mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _build(config: RewardConfig) -> Reward:
    if callable(config.use):
        return FunctionReward(config.use, config.options)
    if reference := split_reference(config.use):
        return FunctionReward(load_function(*reference), config.options)
    if config.use not in BUILT_IN:
        raise InputError(
            f"There is no built-in reward '{config.use}'. {suggest(config.use, BUILT_IN)} "
            "Name a function of your own as file.py:function."
        )
    kind = BUILT_IN[config.use]
    known = inspect.signature(kind).parameters
    for option in sorted(config.options.keys() - known):
        raise InputError(f"The reward '{config.use}' has no option '{option}'. {suggest(option, known)}")
    try:
        reward = kind(**config.options)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"The reward '{config.use}', option '{problem['loc'][0]}': {problem['msg']}."
        ) from None
    except re.error as error:
        raise InputError(
            f"The reward '{config.use}' has a bad pattern: {error}. Fix {error.pattern!r}."
        ) from None
    reward.name = config.use
    return reward
