"""A script's output_dir. It is a run's folder, and an earlier run in it is moved aside, never overwritten."""

import math
import os
import shutil
import time
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from burnish.config.schema import JUDGE_CACHE
from burnish.config.stored import CONFIG, MANIFEST, stored_settings
from burnish.data.survey import SURVEY
from burnish.data.tally import Reporter
from burnish.doctor.report import REPORT
from burnish.errors import InputError
from burnish.logs.comparisons import ANSWERS, COMPARISON
from burnish.logs.lock import locked
from burnish.logs.run_folder import FINAL, LOCK, START, START_BASE
from burnish.logs.writer import METRICS, SAMPLES, STEP_CSV
from burnish.results.answer_cache import ANSWER_CACHE
from burnish.training.checkpoints import checkpoint_path, latest_progress, read_snapshot

EARLIER = "earlier-runs"
MODEL_FILES = (
    "adapter_config.json",
    "adapter_model.*",
    "config.json",
    "generation_config.json",
    "model*.safetensors*",
    "pytorch_model*",
)

_TO_RESUME = (CONFIG, METRICS, SAMPLES, "eval.json", START, START_BASE)
_RUN_FILES = (
    *_TO_RESUME, FINAL, STEP_CSV, REPORT, SURVEY, COMPARISON, ANSWERS, ANSWER_CACHE, JUDGE_CACHE, "against-*",
    "checkpoint-[0-9]*", "trainer_state.json", "train_results.json", "eval_results.json", "all_results.json",
)  # fmt: skip


class Output:
    """Only the first rank uses it."""

    def __init__(self, path: Path, reporter: Reporter) -> None:
        self.path, self._reporter = path, reporter
        self._aside: Path | None = None
        self._began = time.time()

    def begin(self, resume: Any, source: Path) -> tuple[Path | None, Path]:
        """Make the folder free, or leave it at the checkpoint to resume from. `source` is where the model was
        loaded from. Returns that checkpoint, and where the model's files are now.
        """
        checkpoint, self._aside, self._began = self._find(resume) if resume else None, None, time.time()
        with locked(self.path / LOCK, self.path, "training in", "set another output_dir"):
            if checkpoint and checkpoint.parent == self.path and checkpoint == self._newest():
                return checkpoint, source
            if self.path == Path.cwd() and (self.path / CONFIG).exists() and not stored_settings(self.path):
                raise InputError(
                    f"The run needs the name of your {self.path / CONFIG}. Set another output_dir."
                )
            has_model = source != self.path and any(self.path.glob("*model*.safetensors"))
            self._move_aside(self.path, (*_RUN_FILES, *MODEL_FILES * has_model))
            if checkpoint:
                self._copy_back(self._where(checkpoint))
            return checkpoint and self.path / checkpoint.name, self._where(source)

    def undo(self) -> None:
        """For a run that was refused before it began. All that is removed here is a copy."""
        if not self._aside:
            return
        for path in {path for pattern in _RUN_FILES for path in self.path.glob(pattern)}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in list(self._aside.iterdir()):
            path.rename(self.path / path.name)
        os.removedirs(self._aside)
        self._aside = None
        self._reporter.note("The earlier run's files are back in their place.")

    def make_room(self, folder: Path, patterns: Iterable[str]) -> None:
        """For files that are about to be written. Those of an earlier script stay with its run."""
        if folder.is_relative_to(self.path) and not (folder / MANIFEST).exists():
            self._move_aside(folder, patterns, before=self._began)

    def _where(self, path: Path) -> Path:
        if (
            self._aside
            and self.path in path.parents
            and (moved := self._aside / path.relative_to(self.path)).exists()
        ):
            return moved
        return path

    def _copy_back(self, checkpoint: Path) -> None:
        run, progress = checkpoint.parent, read_snapshot(checkpoint, self._reporter.warn)
        best = [checkpoint_path(run, progress.best["step"]).name] if progress and progress.best else []
        for name in dict.fromkeys((*_TO_RESUME, checkpoint.name, *best)):
            if (run / name).exists():
                (shutil.copytree if (run / name).is_dir() else shutil.copy2)(run / name, self.path / name)

    def _newest(self) -> Path | None:
        step = self.path.is_dir() and latest_progress(self.path, self._reporter.warn).step
        return checkpoint_path(self.path, step) if step else None

    def _find(self, resume: Any) -> Path:
        checkpoint = self._newest() if resume is True else Path(resume).expanduser().resolve()
        if checkpoint is None or not checkpoint.is_dir():
            raise InputError(
                f"There is no checkpoint to resume from in {checkpoint or self.path}. Leave out "
                "resume_from_checkpoint."
            )
        is_ours = (checkpoint / MANIFEST).is_file() and stored_settings(checkpoint.parent)
        progress = read_snapshot(checkpoint, self._reporter.warn) if is_ours else None
        if not progress or checkpoint != checkpoint_path(checkpoint.parent, progress.step):
            raise InputError(
                f"{checkpoint} is not a sound checkpoint in the folder of a Burnish run, so it cannot be "
                "resumed. To train on from its weights, load them as the model."
            )
        return checkpoint

    def _move_aside(self, folder: Path, patterns: Iterable[str], before: float = math.inf) -> None:
        paths = {path for pattern in patterns for path in folder.glob(pattern)}
        if not (found := sorted(path for path in paths if path.lstat().st_mtime < before)):
            return
        if not self._aside:
            self._aside = next(p for n in count(1) if not (p := self.path / EARLIER / str(n)).exists())
            self._reporter.note(f"The files of an earlier run are moved to {self._aside}.")
        (target := self._aside / folder.relative_to(self.path)).mkdir(parents=True, exist_ok=True)
        for path in found:
            path.rename(target / path.name)
