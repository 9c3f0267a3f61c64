"""Finds a run's settings and trained weights, and checks that they are whole."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config.load import load_config
from burnish.config.schema import Config
from burnish.config.stored import CONFIG, stored_settings
from burnish.config.yaml_files import RUN_KEY
from burnish.errors import InputError
from burnish.logs.run_folder import FINAL, FORMAT, require_config
from burnish.training.checkpoints import checkpoint_path, damage, latest_progress, read_snapshot

_FIXED = ("rollouts", "method", "model", "lora", "output")


@dataclass(frozen=True)
class SavedRun:
    folder: Path
    weights: Path
    step: int
    config: Config
    recorded: dict[str, Any]  # the `run` key of its config.yaml


def open_run(
    run: str | os.PathLike[str], best: bool, overrides: Mapping[str, Any], warn: Callable[[str], None]
) -> SavedRun:
    """`run` is a run's folder, or a checkpoint in one."""
    path = Path(run).expanduser().resolve()
    folder = path if (path / CONFIG).is_file() else path.parent
    settings = stored_settings(folder) if path.is_dir() else None
    if settings is None:
        require_config(path)
        raise InputError(f"{run} is not a Burnish run. Name the folder that was the run's 'output'.")
    recorded = settings[RUN_KEY]
    if recorded["format"] > FORMAT:
        raise InputError(f"{folder} was written by a newer Burnish (format {recorded['format']}). Upgrade.")
    for key in overrides:
        if key.split(".")[0] in _FIXED:
            raise InputError(f"'{key}' was fixed when the run was trained. Leave it out.")
    if best and path != folder:
        raise InputError(f"--best chooses a checkpoint, and {run} is one already. Name the run's folder.")

    weights = _choose(folder, best, recorded["steps"], warn) if path == folder else path
    faults: list[str] = []
    progress = read_snapshot(weights, faults.append)
    if progress is None:
        fault = faults[0] if faults else f"{weights} is missing."
        raise InputError(f"{fault} It holds no sound weights. Name another checkpoint in {folder}.")
    settings.pop("rollouts", None)  # a saved run is sampled by the built-in engine
    config = load_config(settings, unsplit(overrides) | dict(overrides), warn)
    return SavedRun(folder, weights, progress.step, config, recorded)


def unsplit(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Settings to put beneath these overrides. Held-out rows that they name take the place of a split."""
    data = overrides.get("data")
    given = overrides.get("data.eval", data.get("eval") if isinstance(data, Mapping) else None)
    return {"eval_every": None} | ({} if given is None else {"data.eval_split": None})


def _choose(folder: Path, best: bool, total: int, warn: Callable[[str], None]) -> Path:
    latest, final = latest_progress(folder, warn), read_snapshot(folder / FINAL, warn)
    is_finished = final is not None and final.step >= latest.step
    if not is_finished and not latest.step:
        if faults := damage(folder):
            raise InputError(f"{faults}The run has no other weights. Restore those files, or train again.")
        raise InputError(f"{folder} has saved no weights yet. Train it first.")
    if best:
        chosen = (final if final and is_finished else latest).best
        if chosen is None:
            raise InputError(
                f"{folder} has no best checkpoint, since it ran without eval_every or ended before an "
                "evaluation was due. Drop --best."
            )
        return checkpoint_path(folder, chosen["step"])
    if is_finished:
        return folder / FINAL
    cause = "The run has not finished"
    if final is None and (folder / FINAL).exists():
        cause = f"{folder / FINAL} is damaged"
    elif latest.step >= total:
        cause = f"{folder / FINAL} is missing"
    warn(f"{cause}. Using the checkpoint at step {latest.step}. `burnish train` writes {FINAL}/ from it.")
    return checkpoint_path(folder, latest.step)
