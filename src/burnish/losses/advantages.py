"""Rewards to advantages. An advantage function takes one group's rewards, and gives a value for each."""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from burnish.errors import InputError, brief
from burnish.plugins.calls import Plugin

_TIE = 1e-8

Rewards = Sequence[float | None]  # None: the completion has no score


def grpo(rewards: list[float], batch_rewards: list[float], scale_rewards: str) -> list[float]:
    """Each reward less the group's mean, over the standard deviation of the `group` or the `batch`."""
    if is_tied(rewards):
        return [0.0] * len(rewards)
    spread = statistics.stdev(batch_rewards if scale_rewards == "batch" else rewards)
    mean, divisor = statistics.fmean(rewards), 1.0 if scale_rewards == "none" else spread + 1e-4
    return [(reward - mean) / divisor for reward in rewards]


def rloo(rewards: list[float]) -> list[float]:
    """Each reward less the mean of the others."""
    if is_tied(rewards):
        return [0.0] * len(rewards)
    return [reward - (math.fsum(rewards) - reward) / (len(rewards) - 1) for reward in rewards]


def is_tied(rewards: Sequence[float]) -> bool:
    """Rewards that differ only by rounding are."""
    return len(rewards) < 2 or statistics.stdev(rewards) <= _TIE


def scored_groups(rewards: Rewards, group_size: int) -> list[dict[int, float]]:
    """Each group's rewards by their place in the batch, without the completions that have none."""
    places = (range(start, start + group_size) for start in range(0, len(rewards), group_size))
    return [{i: reward for i in group if (reward := rewards[i]) is not None} for group in places]


def tied_share(rewards: Rewards, group_size: int) -> float:
    return statistics.fmean(is_tied(list(group.values())) for group in scored_groups(rewards, group_size))


def mean_spread(rewards: Rewards, group_size: int) -> float | None:
    """The mean over groups of the standard deviation within each."""
    spreads = [statistics.stdev(g.values()) for g in scored_groups(rewards, group_size) if len(g) > 1]
    return statistics.fmean(spreads) if spreads else None


def compute_advantages(
    function: Plugin,
    rewards: Rewards,
    lengths: Sequence[int],
    group_size: int,
    settings: Mapping[str, Any],
) -> list[float]:
    """An unscored completion gets 0 and is hidden from the function. So is a group with one score."""
    advantages = [0.0] * len(rewards)
    for group in scored_groups(rewards, group_size):
        if len(group) > 1:
            offered = {
                "rewards": list(group.values()),
                "lengths": [lengths[place] for place in group],
                "batch_rewards": [reward for reward in rewards if reward is not None],
            }
            values = _numbers(function, function({**settings, **offered}), len(group))
            for place, value in zip(group, values, strict=True):
                advantages[place] = value
    return advantages


def _numbers(function: Plugin, result: Any, count: int) -> list[float]:
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(result, str | Mapping):
            values = [float(value) for value in result]
            if len(values) == count and all(map(math.isfinite, values)):
                return values
    raise InputError(
        f"{function.label} returned {brief(result)} for a group of {count} rewards. "
        f"Return {count} finite numbers."
    )
