"""Writes a run's checkpoints and its final weights. All ranks take part, and the first does the most."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.logs.files import as_os_error, to_json, write_text
from burnish.logs.records import Record
from burnish.logs.run_folder import FINAL
from burnish.methods.base import Method
from burnish.training.checkpoints import Progress, checkpoint_path, prune, snapshot
from burnish.training.driver import Driver
from burnish.training.run import Callback, Run


class StatefulRewards(Callback):
    """A reward's state is copied after each step, so the reward must not be at work on a later batch then."""

    def __init__(self, method: Method[Any, Any]) -> None:
        self._method = method

    def on_step(self, run: Run, record: Record) -> None:
        self._method.settle(run.interrupts.is_overdue)


class Saver(Callback):
    def __init__(
        self,
        method: Method[Any, Any],
        driver: Driver,
        every: int | None,
        keep: int | None,
        trainer_state: Callable[[Run], dict[str, Any]],
        refresh_report: Callable[[], None],
    ) -> None:
        self._learner, self._method, self._driver = method.parts.learner, method, driver
        self._every, self._keep = every, keep
        self._trainer_state, self._refresh_report = trainer_state, refresh_report
        self.saved = Progress()  # where the newest checkpoint stands
        self._is_tidy = False

    def on_start(self, run: Run) -> None:
        self.saved = run.progress

    def on_step(self, run: Run, record: Record) -> None:
        every, is_last = self._every, run.is_over and self._driver.saves_last_step
        is_due = every and run.step // every > (self.saved.step - self.saved.owes_eval) // every
        is_best = run.progress.best and run.progress.best["step"] == run.step
        if run.is_between_batches and (is_due or is_best or run.wants_save or is_last):
            self._method.settle(run.interrupts.is_pending)
            run.snapshot_plugins()
            self.checkpoint(run)

    def on_end(self, run: Run) -> None:
        if self._driver.saves_last_step:
            self._method.settle(run.interrupts.is_pending)
            self.checkpoint(run)  # of a run that was stopped from another hook than on_step
        is_saved = self.saved.step == run.step
        if not (
            self._is_tidy and is_saved
        ):  # the process that saved the last checkpoint may have been killed
            self._tidy(run)
        self._snapshot(run, run.output / FINAL, self.saved if is_saved else run.progress, lambda _: None)

    def checkpoint(self, run: Run) -> None:
        def write(folder: Path) -> None:
            self._learner.save_state(folder)
            self._method.save_begun(folder)
            run.plugin_state.save(folder, run.ranks.rank)
            if run.is_main:
                self._method.save(folder)
                self._driver.save(folder)
                text = to_json(self._trainer_state(run), indent=2, sort_keys=True) + "\n"
                (folder / "trainer_state.json").write_text(text)
                write_text(run.output / "trainer_state.json", text)

        run.update(is_stopped=run.is_over and run.step < run.total_steps and not run.progress.owes_eval)
        run.wants_save = False
        if (run.step, run.progress.owes_eval) == (self.saved.step, self.saved.owes_eval):
            self.saved = replace(self.saved, is_stopped=run.progress.is_stopped)
            return
        progress = replace(
            run.progress,
            budget=self._learner.policy.memory.budget.sizes,
            batch_metrics=run.progress.batch_metrics if run.progress.owes_eval else {},
        )
        self._snapshot(run, path := checkpoint_path(run.output, run.step), progress, write)
        self.saved = progress
        self._tidy(run)
        run.callbacks.on_save(run, path)

    def _snapshot(self, run: Run, path: Path, progress: Progress, write: Callable[[Path], None]) -> None:
        def begin() -> Path:
            folder = stack.enter_context(snapshot(path, progress))
            with as_os_error():
                run.tokenizer.save_pretrained(folder)
            return folder

        with ExitStack() as stack:
            folder = run.ranks.on_main(begin)
            self._learner.save(folder)
            run.ranks.gather(lambda: write(folder))
            run.ranks.on_main(stack.close)

    def _tidy(self, run: Run) -> None:
        def tidy() -> None:
            if not saved.owes_eval:  # or it may yet be replaced, and for a moment be absent
                prune(run.output, saved.step, self._keep, saved.best["step"] if saved.best else None)
            self._refresh_report()

        saved, self._is_tidy = self.saved, True
        run.ranks.on_main(tidy)
