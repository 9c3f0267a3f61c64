"""The training loop."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.config.schema import Config
from burnish.data.order import Batches
from burnish.doctor.report import refresh_report
from burnish.logs import records
from burnish.logs.display import Display
from burnish.logs.files import to_json, write_text
from burnish.logs.run_folder import FINAL
from burnish.logs.writer import LogWriter
from burnish.methods.base import Method, Outcome
from burnish.model.policy import Policy
from burnish.rewards.base import TrainerState
from burnish.training.checkpoints import OPTIMIZER, Progress, checkpoint_path, prune, snapshot
from burnish.training.held_out import HeldOut
from burnish.training.interrupts import Interrupts
from burnish.training.memory import memory_metrics
from burnish.training.optimizer import Optimizer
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
        held_out: HeldOut,
        display: Display,
    ) -> None:
        self._config, self._policy, self._tokenizer, self._method = config, policy, tokenizer, method
        self._batches, self._held_out, self._display = batches, held_out, display
        self._total = config.total_steps(batches.size)
        self._folder = Path(config.output)
        self._optimizer = Optimizer(policy.parameters, config.optimizer)
        self._progress = Progress()
        self._saved_step = 0

    @property
    def state(self) -> TrainerState:
        step = self._progress.step
        return TrainerState(step, self._total, self._epoch(step), self._progress.num_tokens)

    def restore(self, progress: Progress) -> None:
        checkpoint = checkpoint_path(self._folder, progress.step)
        self._policy.load(checkpoint)
        self._optimizer.load(checkpoint / OPTIMIZER)
        self._progress, self._saved_step = progress, progress.step

    def train(self, logs: LogWriter) -> Progress:
        """Take the remaining steps and write `final/`. If that fails, save whatever is whole."""
        with Interrupts() as interrupts:
            try:
                self._take_steps(logs, interrupts)
            except BaseException:
                if not interrupts.is_held:
                    self._save_checkpoint(logs)
                if self._saved_step:
                    self._display.note(f"Saved at step {self._saved_step}. The same command resumes the run.")
                raise
        with snapshot(self._folder / FINAL, self._progress) as folder:
            self._save_model(folder)
        return self._progress

    @property
    def _best(self) -> records.Record | None:
        return self._progress.best

    def _epoch(self, step: int) -> float:
        return step * self._config.rows_per_batch / (self._config.updates_per_rollout * self._batches.size)

    def _take_steps(self, logs: LogWriter, interrupts: Interrupts) -> None:
        config, watch = self._config, Watch(self._config, self._total, logs.history, self._display.warn)
        for step in range(self._progress.step + 1, self._total + 1):
            started = time.perf_counter()
            batch = self._batches.take((step - 1) // config.updates_per_rollout, config.rows_per_batch)
            outcome = self._method.backward(batch, self.state)
            watch.before_update(step, outcome)

            # From here to the rollout's last update the run cannot be saved: checkpoints hold no completions.
            interrupts.hold()
            rate = config.peak_lr * rate_factor(config.optimizer, step, self._total)
            grad_norm = self._optimizer.step(rate)
            watch.after_update(outcome, self._log(logs, outcome, rate, grad_norm, started))

            if step % config.updates_per_rollout == 0:
                is_due = step // config.save_every > self._saved_step // config.save_every
                if is_due or step == self._total or (self._best and self._best["step"] == step):
                    self._save_checkpoint(logs)
                interrupts.release()
                if step < self._total:
                    watch.stop_if_wasted()

    def _log(
        self, logs: LogWriter, outcome: Outcome, rate: float, grad_norm: float, started: float
    ) -> records.Record:
        step = self._progress.step + 1
        tokens = self._progress.num_tokens + outcome.tokens
        own = {
            "step": step,
            "epoch": self._epoch(step),
            "learning_rate": rate,
            "grad_norm": grad_norm,
            "skipped_update": int(not math.isfinite(grad_norm)),
            "num_tokens": tokens,
            "step_time": time.perf_counter() - started,
            "timestamp": time.time(),
            **memory_metrics(self._policy.device),
        }
        record = own | outcome.metrics | own  # first in the line, and not to be replaced by a reward's metric
        samples = outcome.rollout.samples() if outcome.rollout else []
        logs.write_samples(step, samples)
        self._progress = replace(self._progress, step=step, num_tokens=tokens)
        is_last, every = step == self._total, self._config.eval_every
        is_evaluated = every is not None and (step % every == 0 or is_last)
        if is_evaluated:
            record |= self._evaluate()
        self._progress = replace(self._progress, unlogged=[*self._progress.unlogged, record])
        is_logged = step % self._config.log_every == 0 or is_last or is_evaluated
        shown = record
        if is_logged:
            shown = logs.write_record(records.merge(self._progress.unlogged))
            self._progress = replace(self._progress, unlogged=[])
        self._display.step(shown, samples, is_logged)
        return record

    def _evaluate(self) -> records.Record:
        """Held-out metrics for this step's record. It also notes whether they are the best yet."""
        started = time.perf_counter()
        metrics = self._held_out.measure("after", self._method, self.state)
        record = {f"eval_{key}": value for key, value in metrics.items()}
        key, sign = records.best_metric(self._config.method)
        value = record[key]
        if self._best and self._best["data"] != self._held_out.data:  # other rows cannot be compared with it
            self._progress = replace(self._progress, best=None)
        if (
            value is not None
            and math.isfinite(value)
            and (not self._best or sign * value > sign * self._best["value"])
        ):
            best = {"step": self._progress.step, "value": value, "data": self._held_out.data}
            self._progress = replace(self._progress, best=best)
        return record | {"eval_runtime": time.perf_counter() - started}

    def _save_checkpoint(self, logs: LogWriter) -> None:
        config, state = self._config, self.state
        step = state.global_step
        if step == self._saved_step:
            return
        logs.sync()
        position = {"step": step, "epoch": state.epoch, "num_tokens": state.num_input_tokens_seen}
        known = records.state_of_run(config, self._total, self._epoch(self._total), self._best)
        layout = records.trainer_state(logs.history, position, known)
        text = to_json(layout, indent=2, sort_keys=True) + "\n"
        write_text(self._folder / "trainer_state.json", text)
        with snapshot(checkpoint_path(self._folder, step), self._progress) as folder:
            self._save_model(folder)
            self._optimizer.save(folder / OPTIMIZER)
            self._method.save(folder)
            (folder / "trainer_state.json").write_text(text)
        self._saved_step = step
        prune(self._folder, step, config.keep_checkpoints, self._best["step"] if self._best else None)
        refresh_report(self._folder, self._display.warn)

    def _save_model(self, folder: Path) -> None:
        self._policy.save(folder)
        self._tokenizer.save_pretrained(folder)
