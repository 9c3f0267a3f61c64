"""Lets transformers' callbacks steer a run. Its own flow callback says when to log, evaluate and save."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from transformers.trainer_callback import ExportableState

from burnish.core.metrics import Metrics
from burnish.data.order import Encoder, Epochs
from burnish.data.row import Row
from burnish.data.rows import Rows
from burnish.data.tally import Tally
from burnish.errors import InputError, suggest
from burnish.logs.files import read_json, to_json
from burnish.logs.records import Record, merge
from burnish.methods.base import Evaluation, Method, TrainingBatch
from burnish.model.loading.in_memory import LoadedModel
from burnish.training.checkpoints import checkpoint_path
from burnish.training.driver import Driver
from burnish.training.held_out import HeldOut
from burnish.training.run import Run

if TYPE_CHECKING:
    from burnish.trl.trainer import Trainer

_STATE = "trl_state.json"
_FLAGS = ("should_log", "should_evaluate", "should_save", "should_training_stop", "should_epoch_stop")


class Steering(Driver):
    steers = True
    how_to_resume = "To go on from there, call train(resume_from_checkpoint=True)."

    def __init__(
        self,
        trainer: "Trainer",
        rows: Rows,
        held_out: list[tuple[Any, list[Row]]],
        epochs: Epochs,
        reference: LoadedModel | None,
        identity: dict[str, Any],
    ) -> None:
        """`held_out` has data sets with their rows. A resume must not change `identity`."""
        self._trainer, self._args, self._sets, self._identity = trainer, trainer.args, held_out, identity
        self.data, self.epochs, self.reference = (rows, held_out[0][1] if held_out else []), epochs, reference
        self.saves_last_step = self._args.save_strategy != "no"
        self.run: Run | None = None
        self.losses: list[float] = []
        self._unlogged: list[Record] = []
        self._owed = {"should_evaluate": False, "should_save": False}  # until the rollout's last step
        self._is_in_epoch = False

    def resume(self, checkpoint: Path) -> None:
        if not (checkpoint / _STATE).is_file():
            raise InputError(f"{checkpoint} was not written by a script. Resume it with `burnish train`.")
        saved = read_json(checkpoint / _STATE)
        if changed := [
            name for name, value in self._identity.items() if saved["identity"].get(name) != value
        ]:
            raise InputError(
                f"The run in {checkpoint.parent} had another {changed[0]}. Restore it to resume."
            )
        self._trainer.state = state = self._trainer.new_state(**saved["state"])
        if state.best_model_checkpoint:
            state.best_model_checkpoint = str(checkpoint_path(checkpoint.parent, state.best_global_step))
        self._unlogged = saved["unlogged"]
        for name, callback in self._stateful().items():
            vars(callback).update(saved["callbacks"].get(name, {}))

    def save(self, checkpoint: Path) -> None:
        kept = {
            "log_history",
            "best_metric",
            "best_global_step",
            "best_model_checkpoint",
            "global_step",
            "epoch",
        }
        saved = {
            "state": {name: getattr(self._trainer.state, name) for name in sorted(kept)},
            "callbacks": {
                name: callback.state()["attributes"] for name, callback in self._stateful().items()
            },
            "unlogged": self._unlogged,
            "identity": self._identity,
        }
        (checkpoint / _STATE).write_text(to_json(saved))

    def attach(self, method: Method[Any, Any], encoder: Encoder[Any], held_out: HeldOut) -> None:
        self.method, self._encode, self._held_out = method, encoder, held_out
        for _, rows in self._sets[1:]:
            method.prepare(self._encoded(rows), (), None)

    def measure(self, dataset: Any, read: Callable[[], list[Row]]) -> Evaluation:
        assert self.run
        if self._sets and dataset is self._sets[0][0]:
            when = "after" if self.run.step else "before"
            if self._held_out.needs(when, self.run.step):
                self._held_out.measure(when, self.method, self.run.state)
            return self._held_out.evaluation(when)
        rows = next((rows for known, rows in self._sets if known is dataset), None) or read()
        return self.method.evaluate(self._encoded(rows), self.run.state)

    def on_start(self, run: Run) -> None:
        self.run, plan, state = run, run.plan, self._trainer.state
        self._epoch_steps = plan.rows // plan.rows_per_batch * plan.updates_per_batch
        state.max_steps, state.num_train_epochs = plan.steps, math.ceil(plan.epoch(plan.steps))
        state.global_step, state.epoch = run.step, plan.epoch(run.step)
        state.compute_steps(self._args, plan.steps)
        handler, optimizer = self._trainer.callback_handler, self.method.parts.learner.optimizer.adamw
        self._trainer.optimizer = handler.optimizer = optimizer
        rates = SimpleNamespace(get_last_lr=lambda: [group["lr"] for group in optimizer.param_groups])
        self._trainer.lr_scheduler = handler.lr_scheduler = rates
        handler.model = run.model
        self._tell("on_train_begin")
        if self._args.eval_on_start and not run.step:
            self._guarded(self._trainer.evaluate)
        run.wants_stop = self._agreed()["should_training_stop"]

    def before_batch(self, run: Run) -> None:
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self._tell("on_epoch_begin")
        self._tell("on_step_begin")
        run.restart_clock()

    def before_update(self, run: Run, batch: TrainingBatch, metrics: Metrics) -> None:
        for _ in range(self._args.gradient_accumulation_steps - 1):
            self._tell("on_substep_end")
        self._tell("on_pre_optimizer_step")

    def on_step(self, run: Run, record: Record) -> None:
        state = self._trainer.state
        self._tell("on_optimizer_step")
        state.global_step, state.epoch, state.num_input_tokens_seen = (
            run.step,
            record["epoch"],
            record["num_tokens"],
        )
        self.losses.append(record["loss"])
        self._unlogged.append(dict(record))
        self._tell("on_step_end")
        self._obey(run, record)
        if run.step % self._epoch_steps == 0 or run.is_over:
            self._is_in_epoch = False
            self._tell("on_epoch_end")
            self._obey(run, record)
        if not run.is_between_batches:
            self._tell("on_step_begin")

    def on_save(self, run: Run, path: Path) -> None:
        self._tell("on_save")
        run.wants_stop |= self._agreed()["should_training_stop"]

    def _obey(self, run: Run, record: Record) -> None:
        flags = self._agreed()
        if flags["should_log"] and self._unlogged:
            merged, self._unlogged = merge(self._unlogged), []
            logs = {
                key: value
                for key, value in merged.items()
                if value is not None and key not in ("step", "timestamp")
            }
            self._guarded(partial(self._trainer.log, {"loss": logs.get("loss", math.nan)} | logs))
            flags = self._agreed()
        self._owed = {flag: is_owed or flags[flag] for flag, is_owed in self._owed.items()}
        if run.is_between_batches:  # a checkpoint holds no completions, so the best step must be such a one
            if self._owed["should_evaluate"]:
                self._guarded(partial(self._evaluate, run, record))
                flags = self._agreed()
            run.wants_save |= self._owed["should_save"] or flags["should_save"]
            self._owed = dict.fromkeys(self._owed, False)
        run.wants_stop |= flags["should_training_stop"]
        if flags["should_epoch_stop"] and not run.wants_stop:
            run.fail(
                InputError(
                    "A callback set should_epoch_stop, which Burnish cannot do. Set should_training_stop."
                )
            )

    def _evaluate(self, run: Run, record: Record) -> None:
        metrics, args, state = self._trainer.evaluate(), self._args, self._trainer.state
        record |= {
            key: value
            for key, value in metrics.items()
            if key.startswith("eval_") and isinstance(value, int | float)
        }
        if not args.metric_for_best_model:
            return
        if (key := "eval_" + args.metric_for_best_model.removeprefix("eval_")) not in metrics:
            raise InputError(f"metric_for_best_model: there is no '{key}'. {suggest(key, metrics)}")
        sign = 1 if args.greater_is_better else -1
        if math.isfinite(metrics[key]) and (
            state.best_metric is None or sign * metrics[key] > sign * state.best_metric
        ):
            state.best_metric, state.best_global_step = metrics[key], run.step
            if args.load_best_model_at_end or args.save_strategy != "no":
                state.best_model_checkpoint = str(checkpoint_path(run.output, run.step))
                run.update(best={"step": run.step, "value": metrics[key], "data": self._held_out.data})

    def _tell(self, event: str) -> None:
        trainer = self._trainer

        def call() -> None:
            trainer.control = getattr(trainer.callback_handler, event)(
                self._args, trainer.state, trainer.control
            )

        self._guarded(call)

    def _guarded(self, work: Callable[[], object]) -> None:
        """An error is raised as it is, but only once the step is saved."""
        assert self.run
        try:
            work()
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            self.run.fail(error)
        if self.run.model.training:  # code that samples often ends with model.train(), which turns dropout on
            self.run.model.eval()

    def _agreed(self) -> dict[str, bool]:
        """What one rank asks for, all do."""
        assert self.run
        asked = self.run.ranks.gather(lambda: dataclasses.asdict(self._trainer.control))
        return {flag: any(own[flag] for own in asked) for flag in _FLAGS}

    def _encoded(self, rows: list[Row]) -> list[Any]:
        return list(
            filter(None, (Tally().attempt(self._encode, row, Tally(), place=row.place) for row in rows))
        )

    def _stateful(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return {type(each).__name__: each for each in callbacks if isinstance(each, ExportableState)}
