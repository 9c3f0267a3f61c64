"""`adaptive_sampling`: spends a GRPO step's samples on prompts whose groups are unlikely to tie.

A completion is odd if its reward is not its group's commonest. With rewards of 0 and 1, the odd share is the
pass rate or the failure rate, whichever is lower. Each prompt's share has a beta distribution, which starts
from the mean share of the prompts when they were new.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from burnish.core.metrics import Metrics
from burnish.data.prompts import Prompt
from burnish.data.rows import prompt_key
from burnish.logs.files import read_json, to_json
from burnish.losses.advantages import scored_groups
from burnish.methods.rollouts import ScoredRollouts

_FILE = "pass_rates.json"
_PRIOR_COMPLETIONS = 2  # what the other prompts' mean counts for
_KEPT = 0.5  # of a prompt's counts at its next visit, since the policy has moved on
_KEPT_OF_NEW = 0.98  # of the new prompts' counts, at the next new one
_UNLIKELY = 0.15  # a group with a lower chance of differing stops at half its size
_MOST_RETURNS = 3  # between a prompt's own turns. One that came back at every step would be learned by heart


class Slot(NamedTuple):
    """One group of a step."""

    prompt: Prompt
    size: int
    is_fixed: bool = True  # nothing that was measured has chosen its prompt
    is_return: bool = False  # its prompt has taken another's place


@dataclass
class _Counts:
    """Each is a pair: the odd completions, and all that were scored."""

    prompts: dict[str, tuple[float, float]] = field(default_factory=dict)
    new: tuple[float, float] = (1.0, 2.0)
    returns: dict[str, int] = field(default_factory=dict)  # of each prompt, since its own last turn
    # The latest batch is added only when the next begins, since a resume may have to sample it again.
    latest_batch: int = -1
    latest: list[tuple[str, int, int, bool]] = field(default_factory=list)


class PassRates:
    def __init__(self, group_size: int, seed: int) -> None:
        self._size, self._seed, self._counts = group_size, seed, _Counts()
        self._prompts: dict[str, Prompt] = {}

    def choose(self, rows: Sequence[Prompt], batch: int) -> list[Slot]:
        """Half of the `rows` stay, so that new prompts are found. Each of the others meets an earlier prompt,
        and gives way to it if its group is over twice as likely to differ.
        """
        self._add_latest(batch)
        keys, rng = self._register(rows), np.random.default_rng([self._seed, batch, 0, 6])
        rivals = [
            key
            for key, (odd, _) in self._counts.prompts.items()
            if odd and key not in keys and self._counts.returns[key] < _MOST_RETURNS
        ]
        chances, prompts = np.array([self._chance(key) for key in rivals]), list(rows)
        open_places = rng.permutation(len(rows))[: len(rows) // 2].tolist()
        for place in open_places:
            if chances.any():
                rival = rng.choice(len(rivals), p=chances**2 / (chances**2).sum())
                if chances[rival] > 2 * self._chance(keys[place]):
                    keys[place], chances[rival] = rivals[rival], 0
                    prompts[place] = self._prompts[keys[place]]
        half = max(math.ceil(self._size / 2), 2)
        return [
            Slot(
                prompt,
                half if self._chance(key) < _UNLIKELY else self._size,
                place not in open_places,
                prompt is not rows[place],
            )
            for place, (prompt, key) in enumerate(zip(prompts, keys, strict=True))
        ]

    def observe(self, slots: Sequence[Slot], rollouts: ScoredRollouts, batch: int) -> None:
        groups = scored_groups(rollouts.scores.totals, rollouts.sizes)
        self._counts.latest_batch = batch
        self._counts.latest = [
            (_key(slot.prompt), _odd(group.values()), len(group), slot.is_return)
            for slot, group in zip(slots, groups, strict=True)
            if len(group) > 1
        ]

    def save(self, checkpoint: Path) -> None:
        (checkpoint / _FILE).write_text(to_json(asdict(self._counts)))

    def load(self, checkpoint: Path, batches: Iterable[Sequence[Prompt]]) -> None:
        """`batches` are the run's rows from its start."""
        self._counts = _Counts(**read_json(checkpoint / _FILE))
        missing = {*self._counts.prompts, *(key for key, *_ in self._counts.latest)}
        for rows in batches:
            missing.difference_update(self._register(rows))
            if not missing:
                break

    def _register(self, rows: Sequence[Prompt]) -> list[str]:
        """Of rows that ask the same thing, the run's first is the one to go back to."""
        keys = list(map(_key, rows))
        for key, row in zip(keys, rows, strict=True):
            self._prompts.setdefault(key, row)
        return keys

    def _add_latest(self, batch: int) -> None:
        counts = self._counts
        for key, odd, scored, is_return in counts.latest if counts.latest_batch < batch else ():
            counts.returns[key] = counts.returns[key] + 1 if is_return else 0
            if key not in counts.prompts:
                counts.new = _KEPT_OF_NEW * counts.new[0] + odd, _KEPT_OF_NEW * counts.new[1] + scored
            earlier = counts.prompts.get(key, (0, 0))
            counts.prompts[key] = _KEPT * earlier[0] + odd, _KEPT * earlier[1] + scored
        counts.latest = []

    def _chance(self, key: str) -> float:
        """That a whole group has an odd completion."""
        odd, scored = self._counts.prompts.get(key, (0, 0))
        odd += _PRIOR_COMPLETIONS * self._counts.new[0] / self._counts.new[1]
        scored += _PRIOR_COMPLETIONS
        return 1 - math.prod(1 - odd / (scored + drawn) for drawn in range(self._size))


def unbiased_metrics(slots: Sequence[Slot], rollouts: ScoredRollouts) -> Metrics:
    """The mean rewards of the fixed prompts, each counted once. Those of the whole step would rise as soon as
    easier prompts were chosen, whether or not the model had learned.
    """
    scores = rollouts.scores
    columns: Mapping[str, Sequence[object]] = {
        "reward": scores.totals,
        **{f"rewards/{name}/mean": values for name, values in scores.by_reward.items()},
    }
    metrics: Metrics = {}
    for name, values in columns.items():
        groups = scored_groups([each if isinstance(each, float) else None for each in values], rollouts.sizes)
        means = [
            fmean(own.values()) for own, slot in zip(groups, slots, strict=True) if own and slot.is_fixed
        ]
        metrics[name] = fmean(means) if means else None
    return metrics


def _key(prompt: Prompt) -> str:
    return f"{prompt_key(prompt.row):x}"


def _odd(rewards: Iterable[float]) -> int:
    counts = Counter(round(reward, 8) for reward in rewards)
    return counts.total() - max(counts.values())
