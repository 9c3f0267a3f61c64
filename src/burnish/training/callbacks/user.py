"""Calls the user's own callbacks, on every rank."""

from pathlib import Path
from typing import Any

from burnish.errors import BurnishError, RunFailed, brief
from burnish.logs.records import Record
from burnish.plugins import locate
from burnish.plugins.hooks import Hooks
from burnish.training.run import Callback, Run

_FINISHED = "The run has finished and is saved, so running it again will not call on_end."


class UserCallback(Callback):
    """An error in one is raised only once the step is logged and can be saved, so nothing is lost."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks

    def on_start(self, run: Run) -> None:
        self._call("on_start", run)

    def on_step(self, run: Run, record: Record) -> None:
        """It sees the batch's metrics at each update. Numbers that it adds to the record are logged."""
        given = record | run.progress.batch_metrics | record
        self._call("on_step", run, copy := dict(given))
        for key in [key for key in copy if key not in given]:
            try:
                record[str(key)] = None if copy[key] is None else float(copy[key])
            except (TypeError, ValueError, RuntimeError):
                run.fail(
                    RunFailed(f"{self._hooks.label} logged {brief(copy[key])} as '{key}'. Log a number.")
                )

    def on_eval(self, run: Run, metrics: Record) -> None:
        self._call("on_eval", run, dict(metrics))

    def on_save(self, run: Run, path: Path) -> None:
        self._call("on_save", run, path)

    def on_end(self, run: Run) -> None:
        self._call("on_end", run)

    def _call(self, hook: str, run: Run, *arguments: Any) -> None:
        def call() -> tuple[bool, bool]:
            try:
                self._hooks.call(hook, run, *arguments)
            except (BurnishError, KeyboardInterrupt, SystemExit) as error:
                run.fail(error)
            except Exception as error:
                advice = _FINISHED if hook == "on_end" else "Fix it and run again."
                failure = RunFailed(f"{self._hooks.label} failed in {hook}: {locate(error)}. {advice}")
                failure.__cause__ = error
                run.fail(failure)
            run.model.eval()  # code that samples often ends with model.train(), which turns dropout on
            return run.wants_stop, run.wants_save

        if hook in self._hooks:  # what one rank asks for, all do
            run.wants_stop, run.wants_save = map(any, zip(*run.ranks.gather(call), strict=True))
