"""Checkpoints: whole or absent, checked before use, and free of anything that runs when loaded."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from burnish.config.prompting import save_prompting
from burnish.config.stored import MANIFEST, stored_settings
from burnish.logs.files import new_folder, remove_folder, to_json
from burnish.logs.records import Record
from burnish.logs.run_folder import FINAL, FORMAT


@dataclass(frozen=True)
class Progress:
    """All that the loop carries from step to step, beside the weights and the optimizer."""

    step: int = 0
    num_tokens: int = 0
    unlogged: list[Record] = field(default_factory=list)  # the steps since the last record
    best: Record | None = None  # the best held-out result so far: its step, its value and which rows
    owes_eval: bool = False  # the step's evaluation was broken off, so the step is not yet logged
    budget: dict[str, int] = field(default_factory=dict)  # it may have shrunk since the run began
    is_stopped: bool = False  # a callback has ended the run here
    batch_metrics: Record = field(default_factory=dict)  # the last batch's. Saved only with `owes_eval`


@contextmanager
def snapshot(path: Path, progress: Progress) -> Iterator[Path]:
    """Yields a folder to save into. It appears at `path`, with a manifest, once it is complete."""
    with new_folder(path) as folder:
        yield folder
        save_prompting(stored_settings(path.parent), folder)
        _seal(folder, asdict(progress))


def seal_again(folder: Path) -> None:
    """For a snapshot that has been written over on purpose."""
    _seal(folder, json.loads((folder / MANIFEST).read_bytes())["progress"])


def _seal(folder: Path, progress: Record) -> None:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file() and file != folder / MANIFEST]
    digests = {file.relative_to(folder).as_posix(): _digest(file) for file in files}
    (folder / MANIFEST).write_text(
        to_json({"format": FORMAT, "progress": progress, "files": digests}, indent=2) + "\n"
    )


def checkpoint_path(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def read_snapshot(path: Path, warn: Callable[[str], None]) -> Progress | None:
    """Where a snapshot stands, or None if it is absent or damaged."""
    if not path.is_dir():
        return None
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        for name, digest in manifest["files"].items():
            if not (path / name).is_file() or _digest(path / name) != digest:
                fault = "damaged" if (path / name).is_file() else "missing"
                warn(f"{path} is passed over: its {name} is {fault}.")
                return None
        return Progress(**manifest["progress"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        warn(f"{path} is passed over: its {MANIFEST} is missing or damaged.")
        return None


def latest_progress(run: Path, warn: Callable[[str], None]) -> Progress:
    """Where the newest sound checkpoint stands. With none, that is the start."""
    readings = (read_snapshot(checkpoint_path(run, step), warn) for step in reversed(saved_steps(run)))
    return next(filter(None, readings), Progress())


def damage(run: Path) -> str:
    """A sentence for each of the run's snapshots that is damaged."""
    faults: list[str] = []
    for path in (*(checkpoint_path(run, step) for step in saved_steps(run)), run / FINAL):
        read_snapshot(path, faults.append)
    return "".join(f"{fault} " for fault in faults)


def prune(run: Path, newest: int, keep: int | None, best: int | None) -> None:
    if keep:
        for step in [step for step in saved_steps(run) if step <= newest][:-keep]:
            if step != best:
                remove_folder(checkpoint_path(run, step))


def saved_steps(run: Path) -> list[int]:
    matches = (re.fullmatch(r"checkpoint-([1-9][0-9]*)", path.name) for path in run.iterdir())
    return sorted(int(match[1]) for match in matches if match)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
