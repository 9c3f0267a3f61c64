"""Finds a run's settings and trained weights, and checks that they are whole."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config.load import RUN_KEY, load_config, read_yaml
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.logs.run_folder import CONFIG, FINAL, FORMAT
from burnish.training.checkpoints import checkpoint_path, latest_progress, read_snapshot

_FIXED = ("method", "model", "lora", "output")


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
    recorded = (
        read_yaml(folder / CONFIG).get(RUN_KEY) if path.is_dir() and (folder / CONFIG).is_file() else None
    )
    if not isinstance(recorded, dict) or not isinstance(recorded.get("format"), int):
        raise InputError(f"{run} is not a Burnish run. Name the folder that was the run's 'output'.")
    if recorded["format"] > FORMAT:
        raise InputError(f"{folder} was written by a newer Burnish (format {recorded['format']}). Upgrade.")
    for key in overrides:
        if key.split(".")[0] in _FIXED:
            raise InputError(f"'{key}' was fixed when the run was trained. Leave it out.")
    if best and path != folder:
        raise InputError(f"--best chooses a checkpoint, and {run} is one already. Name the run's folder.")

    weights = _choose(folder, best, warn) if path == folder else path
    progress = read_snapshot(weights, warn)
    if progress is None:
        raise InputError(f"{weights} holds no sound weights. Name another checkpoint in {folder}.")
    # Held-out rows that are named now take the place of the run's own split.
    data = overrides.get("data")
    given = overrides.get("data.eval", data.get("eval") if isinstance(data, Mapping) else None)
    unset: dict[str, Any] = {"eval_every": None} | ({} if given is None else {"data.eval_split": None})
    settings = read_yaml(folder / CONFIG)
    settings = _followed(settings, Path(str(settings.get("output"))), folder)
    return SavedRun(
        folder, weights, progress.step, load_config(settings, unset | dict(overrides), warn), recorded
    )


def _followed(value: Any, was: Path, now: Path) -> Any:
    """If the run has moved, a file that has gone is looked for where it would be had it moved too."""
    if isinstance(value, dict):
        return {key: _followed(item, was, now) for key, item in value.items()}
    if isinstance(value, list):
        return [_followed(item, was, now) for item in value]
    if was == now or not isinstance(value, str) or not Path(value).is_absolute():
        return value
    path, colon, name = value.rpartition(":") if ".py:" in value else (value, "", "")
    with suppress(OSError, ValueError):
        if not Path(path).exists() and (moved := (now / os.path.relpath(path, was)).resolve()).exists():
            return f"{moved}{colon}{name}"
    return value


def _choose(folder: Path, best: bool, warn: Callable[[str], None]) -> Path:
    latest, final = latest_progress(folder, warn), read_snapshot(folder / FINAL, warn)
    is_finished = final is not None and final.step >= latest.step
    if not is_finished and not latest.step:
        raise InputError(f"{folder} has saved no weights yet. Train it first.")
    if best:
        chosen = (final if final and is_finished else latest).best
        if chosen is None:
            raise InputError(
                f"{folder} has no best checkpoint, since it ran without eval_every. Drop --best."
            )
        return checkpoint_path(folder, chosen["step"])
    if is_finished:
        return folder / FINAL
    warn(f"The run has not finished. Using its checkpoint at step {latest.step}.")
    return checkpoint_path(folder, latest.step)
