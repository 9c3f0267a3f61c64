"""Rewards to advantages, within groups."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_TIE = 1e-8


@dataclass(frozen=True)
class Advantages:
    values: list[float]  # exactly 0 for a tied group, and for an unscored completion
    reward_std: float | None  # the mean over groups of the spread within each
    tied_share: float


def compute_advantages(rewards: Sequence[float | None], group_size: int, scale: str) -> Advantages:
    """Centre each group, and divide by the spread of the `group`, of the `batch`, or by `none`."""
    batch_spread = _spread(rewards) or 0.0
    values: list[float] = []
    spreads = []
    for start in range(0, len(rewards), group_size):
        group = rewards[start : start + group_size]
        spreads.append(spread := _spread(group))
        if spread is None or spread <= _TIE:
            values += [0.0] * len(group)
            continue
        centre = statistics.fmean(reward for reward in group if reward is not None)
        divisor = {"group": spread + 1e-4, "batch": batch_spread + 1e-4, "none": 1.0}[scale]
        values += [0.0 if reward is None else (reward - centre) / divisor for reward in group]
    known = [spread for spread in spreads if spread is not None]
    untied = sum(spread > _TIE for spread in known)
    return Advantages(values, statistics.fmean(known) if known else None, 1 - untied / len(spreads))


def _spread(rewards: Sequence[float | None]) -> float | None:
    scored = [reward for reward in rewards if reward is not None]
    return statistics.stdev(scored) if len(scored) > 1 else None
