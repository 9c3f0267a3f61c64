"""Writes the samples and the metrics, and shows each step."""

from functools import partial

from burnish.logs.display import Display
from burnish.logs.records import Record, merge
from burnish.logs.writer import LogWriter
from burnish.training.run import Callback, Run


class SampleLogger(Callback):
    """It comes before evaluation, since a run that is broken off there does not sample this step again."""

    def __init__(self, logs: LogWriter) -> None:
        self._logs = logs

    def on_step(self, run: Run, record: Record) -> None:
        run.ranks.on_main(partial(self._logs.write_samples, run.step, run.samples))


class MetricLogger(Callback):
    def __init__(self, logs: LogWriter, every: int, display: Display) -> None:
        self._logs, self._every, self._display = logs, every, display

    def on_step(self, run: Run, record: Record) -> None:
        is_logged = run.step % self._every == 0 or run.is_over or run.progress.owes_eval
        if is_logged:
            record = self._write(run)
        self._display.step(record, run.samples, is_logged)

    def on_end(self, run: Run) -> None:
        history = self._logs.history
        logged: int = run.ranks.on_main(lambda: history[-1]["step"] if history else 0)
        if run.progress.unlogged and logged < run.step:
            self._write(run)  # it was stopped from on_save, when the step had been passed over

    def _write(self, run: Run) -> Record:
        record = run.ranks.on_main(partial(self._logs.write_record, merge(run.progress.unlogged)))
        run.update(unlogged=[], owes_eval=False)
        return record


class StepClock(Callback):
    """It comes last, so that a step's time leaves out what the other callbacks take."""

    def on_start(self, run: Run) -> None:
        run.restart_clock()

    def on_step(self, run: Run, record: Record) -> None:
        run.restart_clock()
