"""Writes a run's checkpoints and its final weights. All ranks take part, and the first does the most."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.config.schema import Config
from burnish.doctor.report import refresh_report
from burnish.logs.files import as_os_error, to_json, write_text
from burnish.logs.run_folder import FINAL
from burnish.methods.base import Method
from burnish.model.policy import Policy
from burnish.training.checkpoints import Progress, checkpoint_path, prune, snapshot
from burnish.training.optimizer import Optimizer


class Saver:
    def __init__(
        self,
        config: Config,
        policy: Policy,
        tokenizer: Any,
        method: Method[Any],
        optimizer: Optimizer,
        warn: Callable[[str], None],
    ) -> None:
        self._config, self._policy, self._tokenizer = config, policy, tokenizer
        self._method, self._optimizer, self._warn = method, optimizer, warn
        self._folder, self._ranks = Path(config.output), policy.ranks
        self.saved = Progress()  # where the newest checkpoint stands
        self._is_tidy = False

    def restore(self, progress: Progress) -> None:
        checkpoint = checkpoint_path(self._folder, progress.step)
        self._policy.load(checkpoint)
        self._optimizer.load(checkpoint)
        self.saved = progress

    def checkpoint(self, progress: Progress, trainer_state: Callable[[], dict[str, Any]]) -> None:
        def write(folder: Path) -> None:
            self._optimizer.save(folder)
            if not self._ranks.rank:
                self._method.save(folder)
                text = to_json(trainer_state(), indent=2, sort_keys=True) + "\n"
                (folder / "trainer_state.json").write_text(text)
                write_text(self._folder / "trainer_state.json", text)

        if (progress.step, progress.owes_eval) != (self.saved.step, self.saved.owes_eval):
            progress = replace(progress, budget=self._policy.budget.sizes)
            self._snapshot(checkpoint_path(self._folder, progress.step), progress, write)
            self.saved = progress
            self._tidy()

    def final(self, progress: Progress) -> None:
        if not self._is_tidy:  # the process that saved the last checkpoint was killed
            self._tidy()
        self._snapshot(self._folder / FINAL, progress, lambda _: None)

    def _snapshot(self, path: Path, progress: Progress, write: Callable[[Path], None]) -> None:
        def begin() -> Path:
            folder = stack.enter_context(snapshot(path, progress))
            self._policy.save(folder, weights)
            with as_os_error():
                self._tokenizer.save_pretrained(folder)
            return folder

        weights = self._policy.collect()
        with ExitStack() as stack:
            folder = self._ranks.on_main(begin)
            self._ranks.gather(lambda: write(folder))
            self._ranks.on_main(stack.close)

    def _tidy(self) -> None:
        def tidy() -> None:
            if not saved.owes_eval:  # or it may yet be replaced, and for a moment be absent
                prune(
                    self._folder,
                    saved.step,
                    self._config.keep_checkpoints,
                    saved.best["step"] if saved.best else None,
                )
            refresh_report(self._folder, self._warn)

        saved, self._is_tidy = self.saved, True
        self._ranks.on_main(tidy)
