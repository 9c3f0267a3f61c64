"""The training loop. Every rank runs it, with the same batches and results. The first keeps the logs."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

from burnish.config.schema import Config
from burnish.data.order import Batches
from burnish.logs import records
from burnish.logs.display import Display
from burnish.logs.writer import LogWriter
from burnish.methods.base import Method, Outcome
from burnish.model.policy import Policy
from burnish.rewards.base import TrainerState
from burnish.training.checkpoints import Progress
from burnish.training.held_out import HeldOut
from burnish.training.interrupts import Interrupts
from burnish.training.memory import memory_metrics
from burnish.training.optimizer import Optimizer
from burnish.training.saver import Saver
from burnish.training.schedule import rate_factor
from burnish.training.watch import Watch


class Trainer:
    def __init__(
        self,
        config: Config,
        policy: Policy,
        tokenizer: Any,
        method: Method[Any],
        batches: Batches[Any],
        total: int,
        held_out: HeldOut,
        display: Display,
    ) -> None:
        self._config, self._policy, self._ranks, self._method = config, policy, policy.ranks, method
        self._batches, self._held_out, self._display = batches, held_out, display
        self._total = total
        self._optimizer = Optimizer(policy.parameters, config.optimizer, policy.ranks)
        self._saver = Saver(config, policy, tokenizer, method, self._optimizer, display.warn)
        self._progress = Progress()

    @property
    def state(self) -> TrainerState:
        step = self._progress.step
        return TrainerState(step, self._total, self._epoch(step), self._progress.num_tokens)

    def restore(self, progress: Progress) -> None:
        self._saver.restore(progress)
        self._progress = progress

    def train(self, logs: LogWriter) -> Progress:
        """Take the remaining steps and write `final/`. If that fails, save whatever is whole."""
        self._logs, self._watch = logs, Watch(self._config, self._total, logs.history, self._display.warn)
        with Interrupts(self._ranks) as self._interrupts:
            try:
                if self._progress.owes_eval:
                    self._finish_step([])
                for step in range(self._progress.step + 1, self._total + 1):
                    self._take_step(step)
            except BaseException as error:
                if not self._interrupts.is_held and self._ranks.agree_on(error):
                    self._interrupts.hold()
                    self._saver.checkpoint(self._progress, self._trainer_state)
                if step := self._saver.saved.step:
                    self._display.note(f"Saved at step {step}. The same command resumes the run.")
                raise
        self._saver.final(self._progress)
        return self._progress

    def _take_step(self, step: int) -> None:
        config, on_main, started = self._config, self._ranks.on_main, time.perf_counter()
        batch = self._batches.take((step - 1) // config.updates_per_rollout, config.rows_per_batch)
        outcome = self._method.backward(batch, self.state)
        on_main(partial(self._watch.before_update, step, outcome))

        # From here to the rollout's last update the run cannot be saved: checkpoints hold no completions.
        self._interrupts.hold()
        rate = config.peak_lr * rate_factor(config.optimizer, step, self._total)
        is_finite = math.isfinite(outcome.metrics["loss"] or 0)
        grad_norm = self._optimizer.step(rate) if is_finite else self._optimizer.skip()
        record = self._record(step, outcome, rate, grad_norm, started)
        unlogged = [*self._progress.unlogged, record]
        self._progress = replace(
            self._progress, step=step, num_tokens=record["num_tokens"], unlogged=unlogged
        )
        samples = outcome.rollout.samples() if outcome.rollout else []
        on_main(partial(self._logs.write_samples, step, samples))
        self._watch.after_update(outcome, record)
        self._finish_step(samples)

    def _finish_step(self, samples: list[dict[str, Any]]) -> None:
        """Evaluate, log and save, as each is due."""
        config, step, on_main = self._config, self._progress.step, self._ranks.on_main
        is_last = step == self._total
        is_evaluated = config.eval_every is not None and (step % config.eval_every == 0 or is_last)
        *earlier, record = self._progress.unlogged
        if is_evaluated:  # it may be long, so it can be broken off, and is then the first thing on a resume
            self._progress = replace(self._progress, owes_eval=True)
            self._interrupts.release()
            record = record | self._evaluate()
        self._interrupts.hold()
        is_logged = step % config.log_every == 0 or is_last or is_evaluated
        shown = (
            on_main(partial(self._logs.write_record, records.merge([*earlier, record])))
            if is_logged
            else record
        )
        self._progress = replace(
            self._progress, unlogged=[] if is_logged else [*earlier, record], owes_eval=False
        )
        if is_evaluated:
            self._note_if_best(record)
        self._display.step(shown, samples, is_logged)
        on_main(partial(self._watch.diagnose, record))

        if step % config.updates_per_rollout == 0:
            saved, best = self._saver.saved, self._progress.best
            is_due = step // config.save_every > (saved.step - saved.owes_eval) // config.save_every
            if is_due or is_last or (best and best["step"] == step):
                self._saver.checkpoint(self._progress, self._trainer_state)
            self._interrupts.release()
            if not is_last:
                on_main(self._watch.stop_if_wasted)

    def _epoch(self, step: int) -> float:
        return step * self._config.rows_per_batch / (self._config.updates_per_rollout * self._batches.size)

    def _record(
        self, step: int, outcome: Outcome, rate: float, grad_norm: float, started: float
    ) -> records.Record:
        own = {
            "step": step,
            "epoch": self._epoch(step),
            "learning_rate": rate,
            "grad_norm": grad_norm,
            "skipped_update": int(not math.isfinite(grad_norm)),
            "num_tokens": self._progress.num_tokens + outcome.tokens,
            "step_time": time.perf_counter() - started,
            "timestamp": time.time(),
            **memory_metrics(self._policy.device),
        }
        return own | outcome.metrics | own  # first in the line, and not to be replaced by a reward's metric

    def _evaluate(self) -> records.Record:
        started = time.perf_counter()
        metrics = self._held_out.measure("after", self._method, self.state)
        return {f"eval_{key}": value for key, value in metrics.items()} | {
            "eval_runtime": time.perf_counter() - started
        }

    def _note_if_best(self, record: records.Record) -> None:
        key, sign = records.best_metric(self._config.method)
        value, best = record[key], self._progress.best
        if best and best["data"] != self._held_out.data:  # other rows cannot be compared with it
            best = None
        if value is not None and math.isfinite(value) and (not best or sign * value > sign * best["value"]):
            best = {"step": record["step"], "value": value, "data": self._held_out.data}
        self._progress = replace(self._progress, best=best)

    def _trainer_state(self) -> dict[str, Any]:
        self._logs.sync()  # a checkpoint must never be ahead of the logs
        step, tokens = self._progress.step, self._progress.num_tokens
        known = records.state_of_run(self._config, self._total, self._epoch(self._total), self._progress.best)
        return records.trainer_state(
            self._logs.history, {"step": step, "epoch": self._epoch(step), "num_tokens": tokens}, known
        )
