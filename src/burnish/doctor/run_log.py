"""A log as the rules see it: metrics that are there or else not checked, and what several rules derive."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from burnish.doctor.findings import Finding
from burnish.doctor.trend import MIN_RECORDS, Trend
from burnish.logs.comparisons import read_comparison
from burnish.logs.log import Log, Series

Stage = Literal["before", "during", "after"]  # a pre-flight's few batches, a live run, or a log
_TASK = re.compile(r"correct|accura|math|exact|success|answer|task|execution|solved|pass|(?<![a-z])acc", re.I)
_FORM = re.compile(
    r"(?<![a-z])(format\w*|xml\w*|tags?|think\w*|structure|length|count|int|reasoning|style)(?![a-z])", re.I
)
SUSTAINED = 5  # records in a row


class NotChecked(Exception):
    """The log lacks what a rule needs. The message says what."""


class RunLog:
    def __init__(self, log: Log, stage: Stage = "after") -> None:
        self.log, self.stage = log, stage
        self._trends: dict[str, Trend] = {}

    def need(self, name: str, records: int = 1) -> Series:
        series = self.log[name]
        if not series:
            raise NotChecked(
                f"{name} is never finite" if self.log.metrics.get(name) else f"the log has no {name}"
            )
        if len(series) < records:
            raise NotChecked(f"{name} has {len(series)} of the {records} records that this needs")
        return series

    def has_own(self, setting: str) -> bool:
        """Whether a run of ours had the user's own function as its loss or advantage."""
        value = self.log.facts.get("settings", {}).get(setting) or "none"
        use = value.get("use") if isinstance(value, dict) else value
        return not str(use).isidentifier()  # a built-in's name is, and file.py:name is not

    def need_built_in_loss(self) -> None:
        if self.has_own("loss"):
            raise NotChecked("the run has a loss of its own, whose scale is not known")

    def trend(self, name: str) -> Trend:
        if self.stage == "before":
            raise NotChecked("nothing has been trained")
        if name == "reward" and self.has_ranks:
            raise NotChecked("a judge ranks each group, so the mean reward cannot rise")
        if name not in self._trends:
            self._trends[name] = Trend(self.need(name, MIN_RECORDS), name.startswith("eval_"))
        return self._trends[name]

    def direction(self, name: str) -> int | None:
        """None if that cannot be told."""
        try:
            return self.trend(name).overall.direction
        except NotChecked:
            return None

    @cached_property
    def has_ranks(self) -> bool:
        """Whether the only rewards that count are ranks within a group."""
        rewards = self.log.facts.get("settings", {}).get("rewards") or ()
        counted = [each for each in rewards if not isinstance(each, dict) or each.get("weight", 1)]
        return bool(counted) and all(isinstance(each, dict) and each.get("rank") is True for each in counted)

    @cached_property
    def method(self) -> str:
        """Whose rules apply. A method with none of its own gets GRPO's if its steps have a reward."""
        is_new = self.log.method not in ("grpo", "dpo", "sft", "kto", "reward", "unknown")
        has_reward = self.log["reward"].values.any() or self.log.method == "ppo"
        return "grpo" if is_new and has_reward else self.log.method

    @cached_property
    def sign(self) -> int:
        """1 if more of the lead metric is better."""
        return 1 if self.method == "grpo" else -1

    @cached_property
    def trained(self) -> str:
        """The metric that training drives."""
        if self.method != "grpo":
            return "teacher_kl" if self.log["teacher_kl"] else "loss"
        parts = [f"rewards/{name}/mean" for name in self.log.rewards]
        stand_in = parts[0] if len(parts) == 1 and not self.log["accuracy"] else self.task
        return stand_in if stand_in and not self.log["reward"] else "reward"

    @cached_property
    def task(self) -> str | None:
        """The training metric that, by its name, tells right answers from wrong."""
        others = [name for name in self.log.rewards if not _FORM.search(name)]
        named = list(filter(_TASK.search, others))
        alone = [f"rewards/{others[0]}/mean"] if len(others) == 1 and self.forms else []
        return next(
            filter(self.log.__getitem__, [*(f"rewards/{n}/mean" for n in named), "accuracy", *alone]), None
        )

    @cached_property
    def forms(self) -> list[str]:
        """The rewards that, by their names, pay for an answer's form."""
        return [f"rewards/{name}/mean" for name in self.log.rewards if _FORM.search(name)]

    @cached_property
    def held_out(self) -> str | None:
        patterns = ("eval_accuracy", "eval_reward") if self.sign > 0 else ("eval_loss", r"eval_\w+_loss")
        names = (name for pattern in patterns for name in self.log.metrics if re.fullmatch(pattern, name))
        return next(filter(self.log.__getitem__, names), None)

    @cached_property
    def comparison(self) -> dict[str, Any] | None:
        """The stored result of `burnish eval`, whichever step it is for."""
        return read_comparison(self.log.folder) if self.log.folder else None

    @cached_property
    def last_comparison(self) -> dict[str, Any] | None:
        """The same, if it is for the last step."""
        return self.comparison if self.comparison and self.comparison["step"] == self.log.steps[-1] else None

    @cached_property
    def lead(self) -> str:
        """The metric that says best whether the run learned: a held-out one, if it has enough records."""
        held_out = self.held_out
        has_enough = held_out and (len(self.log[held_out]) >= 2 * MIN_RECORDS or not self.log[self.trained])
        return held_out if held_out and has_enough else self.trained

    @cached_property
    def ties(self) -> tuple[str, Series] | None:
        """The share of groups with no signal. Most logs only show the steps on which it was all of them."""
        if self.log.method == "ppo":
            return None
        if series := self.log["frac_reward_zero_std"]:
            return "frac_reward_zero_std", series
        for name in ("reward_std", "advantage_max"):
            if series := self.log[name]:
                return name, Series(series.steps, (series.values <= 1e-8).astype(float))
        return None

    @cached_property
    def learns_from_ties(self) -> bool:
        """Whether a teacher, or the user's own loss or advantage, gave a gradient when all groups tied."""
        if self.log["teacher_kl"]:
            return True
        if not self.ties or not (self.has_own("loss") or self.has_own("advantage")):
            return False
        norms = self.log["grad_norm"].at(self.ties[1][self.ties[1].values == 1].steps)
        return bool(len(norms) and (norms > 0).all())


@dataclass(frozen=True)
class Rule:
    """It raises NotChecked, or yields what it finds."""

    code: str
    methods: tuple[str, ...]  # with none, it is for all
    check: Callable[[RunLog], Iterator[Finding]]


def longest_run(series: Series, holds: NDArray[np.bool_]) -> Series:
    """The longest stretch of records for which something holds."""
    edges = np.flatnonzero(np.diff(np.concatenate([[0], holds, [0]])))
    starts, ends = edges[::2], edges[1::2]
    best = int((ends - starts).argmax()) if len(starts) else None
    return series[:0] if best is None else series[starts[best] : ends[best]]


def final_run(series: Series, holds: NDArray[np.bool_]) -> Series:
    """The records at the end for which something holds."""
    return series if holds.all() else series[len(series) - int(holds[::-1].argmin()) :]


def local_median(series: Series, width: int = 20) -> NDArray[np.float64]:
    """For each record, the median of its block of about `width`."""
    blocks = np.array_split(series.values, max(1, min(len(series) // width, 500)))
    return np.concatenate([np.full(len(block), np.median(block)) for block in blocks])
