"""Evaluates on the held-out rows, and notes which step did best."""

import math
import time
from collections.abc import Callable
from typing import Any

from burnish.logs.records import Record
from burnish.methods.base import Method
from burnish.training.held_out import HeldOut
from burnish.training.run import Callback, Run


class Evaluator(Callback):
    def __init__(
        self,
        method: Method[Any, Any],
        held_out: HeldOut,
        every: int | None,
        best_metric: tuple[str, int],
        refresh_report: Callable[[], None],
    ) -> None:
        self._method, self._held_out, self._every = method, held_out, every
        self._best_metric, self._refresh_report = best_metric, refresh_report

    def on_step(self, run: Run, record: Record) -> None:
        if self._every is None or (run.step % self._every and not run.is_over):
            return
        # It may be long, so it can be broken off. It is then the first thing that a resumed run does.
        run.update(owes_eval=True)
        run.release_interrupts()
        metrics = self._measure(run)
        run.hold_interrupts()
        self._report(run, record, metrics)

    def after_stop(self, run: Run, record: Record) -> None:
        """Signals and errors wait for this evaluation, or a resume would call the user's on_step twice."""
        if self._every is None or not run.is_over or not self._held_out.needs("after", run.step):
            return
        try:
            metrics = self._measure(run)
        except Exception as error:
            if not run.ranks.agree_on(error):
                raise
            run.fail(error)
        else:
            self._report(run, record, metrics)

    def on_end(self, run: Run) -> None:
        if self._held_out.needs("after", run.step):
            run.callbacks.on_eval(run, {"step": run.step} | self._measure(run))
        run.ranks.on_main(self._held_out.save)
        if self._held_out.rows:
            run.ranks.on_main(self._refresh_report)

    def _measure(self, run: Run) -> Record:
        started = time.perf_counter()
        metrics = self._held_out.measure("after", self._method, run.state)
        named = {f"eval_{key}": value for key, value in metrics.items()}
        return named | {"eval_runtime": time.perf_counter() - started}

    def _report(self, run: Run, record: Record, metrics: Record) -> None:
        record |= metrics
        self._note_if_best(run, record)
        run.callbacks.on_eval(run, {"step": run.step} | metrics)

    def _note_if_best(self, run: Run, record: Record) -> None:
        key, sign = self._best_metric
        value, best = record[key], run.progress.best
        if best and best["data"] != self._held_out.data:  # other rows cannot be compared with it
            best = None
        if value is not None and math.isfinite(value) and (not best or sign * value > sign * best["value"]):
            best = {"step": run.step, "value": value, "data": self._held_out.data}
        run.update(best=best)


class StopEvaluator(Callback):
    """It follows the user's callbacks. A step that they stop at is evaluated before it is saved."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def on_step(self, run: Run, record: Record) -> None:
        self._evaluator.after_stop(run, record)
