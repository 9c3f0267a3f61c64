"""A run in progress, as its callbacks see it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burnish.core.metrics import Metrics
from burnish.errors import InputError
from burnish.logs.records import Record
from burnish.methods.base import TrainingBatch
from burnish.model.policy import Policy
from burnish.rewards.base import TrainerState
from burnish.training.checkpoints import Progress
from burnish.training.interrupts import Interrupts
from burnish.training.memory import memory_metrics
from burnish.training.plugin_state import PluginState


@dataclass(frozen=True)
class Plan:
    steps: int
    rows: int  # in an epoch
    rows_per_batch: int
    updates_per_batch: int

    def epoch(self, step: int) -> float:
        return step * self.rows_per_batch / (self.updates_per_batch * self.rows)

    def state(self, step: int, num_tokens: int = 0) -> TrainerState:
        return TrainerState(step, self.steps, self.epoch(step), num_tokens)


class Callback:
    """What happens around a step. A user's callback has the same hooks, but for the two `before_`."""

    def on_start(self, run: "Run") -> None: ...

    def before_batch(self, run: "Run") -> None: ...

    def before_update(self, run: "Run", batch: TrainingBatch, metrics: Metrics) -> None:
        """The gradient is ready. An error here leaves the weights as they are."""

    def on_step(self, run: "Run", record: Record) -> None: ...

    def on_eval(self, run: "Run", metrics: Record) -> None: ...

    def on_save(self, run: "Run", path: Path) -> None: ...

    def on_end(self, run: "Run") -> None: ...


class Callbacks(Callback):
    """Tells each of several, in order. The end has an order of its own."""

    def __init__(self, callbacks: Sequence[Callback], at_end: Sequence[Callback]) -> None:
        self._callbacks, self._at_end = callbacks, at_end

    def on_start(self, run: "Run") -> None:
        self._tell("on_start", run)

    def before_batch(self, run: "Run") -> None:
        self._tell("before_batch", run)

    def before_update(self, run: "Run", batch: TrainingBatch, metrics: Metrics) -> None:
        self._tell("before_update", run, batch, metrics)

    def on_step(self, run: "Run", record: Record) -> None:
        self._tell("on_step", run, record)

    def on_eval(self, run: "Run", metrics: Record) -> None:
        self._tell("on_eval", run, metrics)

    def on_save(self, run: "Run", path: Path) -> None:
        self._tell("on_save", run, path)

    def on_end(self, run: "Run") -> None:
        for callback in self._at_end:
            callback.on_end(run)

    def _tell(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)


class Run:
    """Public: `step`, `total_steps`, `output`, `model`, `tokenizer`, `is_main`, `history`, `samples`,
    `stop` and `save`. The rest is for the loop and the built-in callbacks.
    """

    def __init__(
        self,
        output: Path,
        plan: Plan,
        progress: Progress,
        policy: Policy,
        tokenizer: Any,
        history: list[Record],
        plugins: PluginState,
        callbacks: Callback,
    ) -> None:
        self.output, self.model, self.tokenizer, self.history = output, policy.model, tokenizer, history
        self.samples: list[dict[str, Any]] = []  # this step's completions, with their rewards
        self.total_steps, self.is_main = plan.steps, not policy.ranks.rank
        self.plan, self.progress, self.callbacks, self.ranks = plan, progress, callbacks, policy.ranks
        self.interrupts, self._device, self._plugins = Interrupts(policy.ranks), policy.device, plugins
        self.plugin_state = plugins.snapshot()  # as it was when the run could last be saved
        self.wants_save = self.wants_stop = False
        self._error: BaseException | None = None
        self._started = time.perf_counter()

    @property
    def step(self) -> int:
        """The optimizer steps taken so far."""
        return self.progress.step

    def stop(self) -> None:
        """Save, and end as a finished run. The updates on this rollout are made first."""
        self.wants_stop = True

    def save(self) -> None:
        """Write a checkpoint after this step, or after the last update on its rollout."""
        self.wants_save = True

    @property
    def state(self) -> TrainerState:
        return self.plan.state(self.step, self.progress.num_tokens)

    def state_before(self, batch: int) -> TrainerState:
        """For a batch that is still to come. The count of tokens is today's."""
        return self.plan.state(batch * self.plan.updates_per_batch, self.progress.num_tokens)

    @property
    def batch_number(self) -> int:
        return self.step // self.plan.updates_per_batch

    @property
    def is_between_batches(self) -> bool:
        return self.step % self.plan.updates_per_batch == 0

    @property
    def is_over(self) -> bool:
        return self.step == self.total_steps or (self.wants_stop and self.is_between_batches)

    def count_step(self, batch: TrainingBatch, metrics: Metrics) -> Record:
        """Returns the step's record. What belongs to the batch goes with its first update."""
        is_first, step = self.is_between_batches, self.step + 1
        own = {
            "step": step,
            "epoch": self.plan.epoch(step),
            **{key: metrics[key] for key in ("learning_rate", "grad_norm", "skipped_update")},
            "num_tokens": self.progress.num_tokens + batch.tokens * is_first,
            "step_time": time.perf_counter() - self._started,
            "timestamp": time.time(),
            **memory_metrics(self._device),
        }
        # Ours come first in the line, and no metric of a reward's can replace them.
        record = own | (batch.metrics if is_first else {}) | metrics | own
        self.samples = batch.samples if is_first else []
        self.update(step=step, num_tokens=record["num_tokens"], unlogged=[*self.progress.unlogged, record])
        self.update(batch_metrics=batch.metrics)
        return record

    def update(self, **changes: Any) -> None:
        self.progress = replace(self.progress, **changes)

    def restart_clock(self) -> None:
        """The next step's time begins now."""
        self._started = time.perf_counter()

    def fail(self, error: BaseException) -> None:
        """Raise this on all ranks, as soon as the run can be saved."""
        self._error = self._error or error

    def hold_interrupts(self) -> None:
        self.interrupts.hold()

    def snapshot_plugins(self) -> None:
        """A state that cannot be saved ends the run, and does not cost it the weights."""
        try:
            self.ranks.gather(lambda: setattr(self, "plugin_state", self._plugins.snapshot()))
        except InputError as error:
            self.fail(InputError(f"{error} A resume gives the plug-ins their state from before this step."))

    def release_interrupts(self) -> None:
        """The run can be saved from here on, so a signal or an error that has been waiting is raised."""
        self.snapshot_plugins()
        self.interrupts.release(self._error)
