"""Speaks up, once each, about what wastes a run, and ends a run that cannot learn."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from burnish.config.schema import Config
from burnish.errors import InputError, RunFailed
from burnish.methods.base import Outcome
from burnish.methods.rollout import Rollout
from burnish.rewards.base import Failure

_CUT_OFF_SHARE = 0.3
_SAMPLER_GAP = 0.05
_FLAT_ROLLOUTS = 10  # before a reward that has never told two completions apart is reported
_FAULTS_IN_A_ROW = 3
_CHOSEN_FALL = 0.25  # nats a token


class Watch:
    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        self._config, self._warn = config, warn
        self._said: set[str] = set()
        self._streaks: Counter[str] = Counter()
        self._varied: set[str] = set()
        self._rollouts = 0
        self._last: Rollout | None = None
        self._worst, self._best = math.inf, -math.inf

    def before_update(self, step: int, outcome: Outcome) -> None:
        """Raises if the rewards are not fit to learn from."""
        if self._config.method == "dpo":
            self._check_dpo(step, outcome)
        if outcome.rollout is None:
            return
        self._last = outcome.rollout
        self._rollouts += 1
        totals = [total for total in outcome.rollout.scores.totals if total is not None]
        self._worst, self._best = min([self._worst, *totals]), max([self._best, *totals])
        cut_off = outcome.metrics["completions/clipped_ratio"] or 0
        if cut_off > _CUT_OFF_SHARE:
            self._once(
                "truncation",
                f"Step {step}: {cut_off:.0%} of completions were cut off at max_new_tokens="
                f"{self._config.max_new_tokens}. Raise it, unless the rewards are meant to teach brevity.",
            )
        gap = outcome.metrics.get("sampling/sampling_logp_difference/mean") or 0
        if gap > _SAMPLER_GAP:
            self._once(
                "sampler",
                f"Step {step}: the sampler's and the trainer's log-probabilities differ by {gap:.2g} a "
                "token. Try dtype=float32, or engine.fast=false.",
            )
        for source, failures in outcome.rollout.scores.failures_by_source().items():
            self._check_failures(step, source, failures, len(outcome.rollout.completions))
        for name in outcome.rollout.scores.by_reward:
            self._check_variation(name, outcome.rollout)
        for name in outcome.rollout.scores.unused_weights:
            self._once(
                f"weight/{name}", f"environment.weights has '{name}', which no episode has returned yet."
            )

    def after_update(self, step: int, outcome: Outcome, grad_norm: float) -> None:
        if not math.isfinite(grad_norm):
            self._warn(f"Step {step}: the gradient is not finite, so the update was skipped.")
        self._streak("non-finite", not math.isfinite(grad_norm))
        self._streak("no-signal", not outcome.has_signal)

    def stop_if_wasted(self) -> None:
        broken, idle = self._streaks["non-finite"], self._streaks["no-signal"]
        if broken >= _FAULTS_IN_A_ROW:
            raise RunFailed(
                f"The gradient was not finite for {broken} steps in a row. "
                "Start a new run with a lower optimizer.lr, or with dtype=float32."
            )
        if not self._config.max_wasted_steps or idle < self._config.max_wasted_steps:
            return
        message = (
            f"No completion was better than another in its group for {idle} steps in a row, "
            "so nothing is being learned."
        )
        assert self._last is not None
        is_solved = self._worst < self._best and set(self._last.scores.totals) == {self._best}
        if is_solved:
            self._once(
                "solved", f"{message} All now get the best reward yet seen: harder data would teach more."
            )
            return
        cause = (
            "Read samples.jsonl: if all are right, use harder data; if none, easier data or another reward."
        )
        if sum(c.finished for c in self._last.completions) < len(self._last.completions) / 2:
            cause = f"Most completions are cut off at max_new_tokens={self._config.max_new_tokens}: raise it."
        raise RunFailed(f"{message} {cause} To train on, set max_wasted_steps=null.")

    def _check_dpo(self, step: int, outcome: Outcome) -> None:
        change = outcome.metrics["logratio_per_token/chosen"] or 0
        if step == 1 and abs(change) > _SAMPLER_GAP:
            raise RunFailed(
                f"Before any update, the policy and its reference differ by {change:.2g} a token, so the "
                "model is not a function of its weights. Try dtype=float32, or engine.fast=false."
            )
        if self._streak("chosen-falling", change < -_CHOSEN_FALL) >= _FAULTS_IN_A_ROW:
            self._once(
                "chosen-falling",
                f"Step {step}: the chosen replies have become less likely, by {-change:.2f} nats a token. "
                "Read some replies with `burnish chat`. If they are worse, set sft_weight=1, lower "
                "optimizer.lr or raise beta.",
            )

    def _check_failures(self, step: int, source: str, failures: Sequence[Failure], count: int) -> None:
        streak = self._streak(f"failing/{source}", len(failures) > count / 2)
        if not failures:
            return
        message = f"{source} failed on {len(failures)} of {count} completions: {failures[0].reason}."
        if step == 1 and len(failures) == count:
            raise InputError(f"{message} Fix it, and run again.")
        if streak >= _FAULTS_IN_A_ROW:
            raise RunFailed(f"{message} That is {streak} batches in a row. Fix it and run again to resume.")
        self._once(f"failure/{source}", f"Step {step}: {message} Such completions are left unscored.")

    def _check_variation(self, name: str, rollout: Rollout) -> None:
        scores, size = rollout.scores.by_reward[name], rollout.group_size
        for start in range(0, len(scores), size):
            if len({score for score in scores[start : start + size] if isinstance(score, float)}) > 1:
                self._varied.add(name)
        if self._rollouts >= _FLAT_ROLLOUTS and name not in self._varied:
            self._once(
                f"flat/{name}",
                f"The reward '{name}' has not varied within any group in {self._rollouts} batches, so it has "
                "taught nothing. Try it on a good answer, and read samples.jsonl.",
            )

    def _streak(self, key: str, holds: bool) -> int:
        self._streaks[key] = self._streaks[key] + 1 if holds else 0
        return self._streaks[key]

    def _once(self, key: str, message: str) -> None:
        if key not in self._said:
            self._said.add(key)
            self._warn(message)
