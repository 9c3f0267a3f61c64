"""Passes on the doctor's findings as a run goes, and ends a run that is certainly wasted."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from burnish.core.metrics import Metrics
from burnish.doctor.live import LiveDoctor, as_warning
from burnish.errors import InputError, RunFailed
from burnish.logs.records import Record
from burnish.methods.base import TrainingBatch
from burnish.methods.rollouts import ScoredRollouts
from burnish.rewards.base import Failure
from burnish.rewards.judge_api import Declined
from burnish.training.run import Callback, Run

_START_GAP = 0.05  # nats a token
_FAULTS_IN_A_ROW = 3


class Monitor(Callback):
    """The first rank watches for all."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        steps: int,
        is_own_loss: bool,
        warn: Callable[[str], None],
        has_other_reference: bool = False,
    ) -> None:
        self._has_other_reference = has_other_reference
        self._settings, self._steps, self._is_own_loss, self._warn = settings, steps, is_own_loss, warn
        self._said: set[str] = set()
        self._streaks: Counter[str] = Counter()
        self._batch: TrainingBatch | None = None
        self._last: ScoredRollouts | None = None
        self._worst, self._best = math.inf, -math.inf

    def on_start(self, run: Run) -> None:
        facts = {"max_steps": self._steps, "settings": self._settings}
        self._doctor = LiveDoctor(self._settings["method"], facts, run.history)

    def before_update(self, run: Run, batch: TrainingBatch, metrics: Metrics) -> None:
        run.ranks.on_main(partial(self.check_batch, run.step + 1, batch, metrics))

    def on_step(self, run: Run, record: Record) -> None:
        run.ranks.on_main(partial(self._review, run, record))

    def check_batch(self, step: int, batch: TrainingBatch, metrics: Metrics) -> None:
        """Raises if the batch is not fit to learn from."""
        change = metrics.get("logratio_per_token/chosen") or 0
        if step == 1 and abs(change) > _START_GAP and not self._has_other_reference:
            raise RunFailed(
                f"Before any update, the policy and its reference differ by {change:.2g} a token, so the "
                "model is not a function of its weights. Try dtype=float32, or engine.fast=false."
            )
        is_new, self._batch, self._last = batch is not self._batch, batch, batch.rollouts
        if not (is_new and batch.rollouts):
            return
        scores = batch.rollouts.scores
        totals = [total for total in scores.totals if total is not None]
        self._worst, self._best = min([self._worst, *totals]), max([self._best, *totals])
        for source, failures in scores.failures_by_source().items():
            self._check_failures(step, source, failures, len(scores.totals))
        for name in scores.unused_weights:
            self._once(
                f"weight/{name}", f"environment.weights has '{name}', which no episode has returned yet."
            )

    def _review(self, run: Run, record: Record) -> None:
        if self._batch:  # a resumed run may begin by finishing the step that it was broken off in
            self._count_faults(self._batch, record)
        for finding in self._doctor.see(record):
            if finding.code != "lr-restart":  # only a resume with more steps does that, and it says so
                self._warn(as_warning(record["step"], finding))
        limit = self._settings["max_wasted_steps"]
        if limit and run.is_between_batches and not run.is_over and (waste := self._waste(limit)):
            run.fail(RunFailed(f"{waste} To train on, set max_wasted_steps=null."))

    def _count_faults(self, batch: TrainingBatch, record: Record) -> None:
        if record["skipped_update"]:
            self._warn(
                f"Step {record['step']}: the loss or the gradient is not finite, so the update was skipped."
            )
        self._streak("non-finite", record["skipped_update"])
        # The user's own loss may learn from a group whose rewards are tied.
        has_signal = batch.has_signal or (self._is_own_loss and record["grad_norm"] > 0)
        self._streak("no-signal", not has_signal)
        self._streak("zero-gradient", has_signal and record["grad_norm"] == 0)
        is_rewarded = "reward" in batch.metrics  # a teacher has something to say of any token
        sampled = batch.rollouts.trajectories if batch.rollouts and is_rewarded else ()
        self._streak("cut-off", bool(sampled) and not any(each.finished for each in sampled))

    def _waste(self, limit: int) -> str | None:
        cap = f"max_new_tokens={self._settings.get('max_new_tokens')}"
        if (steps := self._streaks["non-finite"]) >= _FAULTS_IN_A_ROW:
            return (
                f"The gradient was not finite for {steps} steps in a row. "
                "Start a new run with a lower optimizer.lr, or with dtype=float32."
            )
        if (steps := self._streaks["zero-gradient"]) >= limit:
            return f"The gradient was 0 for {steps} steps in a row. These rows have nothing more to teach."
        if (steps := self._streaks["no-signal"]) >= limit and self._last:
            fact = (
                f"No completion was better than another in its group for {steps} steps in a row, "
                "so nothing is being learned."
            )
            if self._worst < self._best and set(self._last.scores.totals) == {self._best}:
                self._once(
                    "solved", f"{fact} All now get the best reward yet seen: harder data would teach more."
                )
                return None
            if sum(c.finished for c in self._last.trajectories) < len(self._last.trajectories) / 2:
                return f"{fact} Most completions are cut off at {cap}: raise it."
            return (
                f"{fact} Read samples.jsonl: if all are right, use harder data; if none, easier data or "
                "another reward."
            )
        if (steps := self._streaks["cut-off"]) >= limit:
            return (
                f"Every completion was cut off at {cap} for {steps} steps in a row. Raise it, in a new run."
            )
        return None

    def _check_failures(self, step: int, source: str, failures: Sequence[Failure], count: int) -> None:
        faults = sum(not isinstance(failure, Declined) for failure in failures)
        streak = self._streak(f"failing/{source}", faults > count / 2)
        if not failures:
            return
        message = f"{source} failed on {len(failures)} of {count} completions: {failures[0].reason}."
        if step == 1 and faults == count:
            raise InputError(f"{message} Fix it, and run again.")
        if streak >= _FAULTS_IN_A_ROW:
            raise RunFailed(f"{message} That is {streak} batches in a row. Fix it and run again to resume.")
        self._once(f"failure/{source}", f"Step {step}: {message} Such completions are left unscored.")

    def _streak(self, key: str, holds: bool) -> int:
        self._streaks[key] = self._streaks[key] + 1 if holds else 0
        return self._streaks[key]

    def _once(self, key: str, message: str) -> None:
        if key not in self._said:
            self._said.add(key)
            self._warn(message)
