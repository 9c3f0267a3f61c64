"""The doctor inside any trainer of transformers or TRL."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from burnish.doctor.diagnosis import diagnose_log
from burnish.doctor.findings import Diagnosis
from burnish.doctor.live import LiveDoctor, as_warning
from burnish.doctor.report import REPORT, is_report, page
from burnish.doctor.words import lines
from burnish.errors import describe
from burnish.logs.display import Display
from burnish.logs.files import write_text
from burnish.logs.reading.table import Table, columns_of
from burnish.logs.reading.tidy import tidy


class DoctorCallback(TrainerCallback):  # type: ignore[misc]
    """Warns as the run goes. At its end, prints the verdict and writes report.html to the output folder.

    The verdict is then also in `diagnosis`. It never stops a run, or changes it.
    """

    def __init__(self) -> None:
        self.diagnosis: Diagnosis | None = None
        self._doctor: LiveDoctor | None = None
        self._display = Display("plain")

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            self._doctor = LiveDoctor(None, _facts(state), state.log_history)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        with self._harmless():
            for finding in self._doctor.see({**logs, "step": state.global_step}) if self._doctor else ():
                self._display.warn(as_warning(state.global_step, finding))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        self._doctor, path = None, Path(args.output_dir, REPORT)
        with self._harmless():
            logs = tidy(Table(columns_of(state.log_history), facts=_facts(state)), path.resolve().parent.name)
            if not logs:
                self._display.warn("The doctor was given no records. Lower logging_steps.")
                return
            self.diagnosis = diagnose_log(logs[-1])
            for line in lines(self.diagnosis):
                self._display.paragraph(*line)
            if path.exists() and not is_report(path):
                self._display.warn(f"{path} exists, and is not a report, so none was written.")
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, page(logs[-1:]))
            self._display.note(f"\nCharts and findings are in {path}", "dim")

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # no fault of the doctor's may cost a run
            self._doctor = None
            self._display.warn(f"The doctor failed ({describe(error)}), and watches this run no more.")


def _facts(state: Any) -> dict[str, Any]:
    return {"max_steps": state.max_steps, "trainer": "trl"}
