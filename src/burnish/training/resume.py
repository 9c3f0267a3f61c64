"""Whether a folder's run can be carried on, and what the user is told when it is."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from burnish.errors import InputError
from burnish.logs.display import Display
from burnish.logs.files import read_json, to_json, write_text
from burnish.logs.run_folder import FINAL, RunFolder
from burnish.logs.writer import METRICS, SAMPLES
from burnish.training.checkpoints import Progress, checkpoint_path, damage, saved_steps


def check_resumable(folder: RunFolder, progress: Progress, final: Progress | None, total: int) -> None:
    """Starting over is right only when it loses no weights."""
    reached = max(progress.step, final.step if final else 0)
    if reached > total:
        raise InputError(
            f"{folder.path} has already trained {reached} steps. Raise 'steps', or set a new output."
        )
    is_trained = (folder.path / FINAL).exists() and not (final and final.step == 0)  # or on_start stopped it
    if not progress.step and (saved_steps(folder.path) or is_trained):
        way_out = (
            f"To start from its final weights, set a new output and model={folder.path / FINAL}."
            if final
            else "Restore the damaged files, or set a new output to start afresh."
        )
        raise InputError(
            f"{damage(folder.path)}{folder.path} has no sound checkpoint to resume from. {way_out}"
        )


def restore_logs(run: Path, step: int, warn: Callable[[str], None]) -> None:
    """The checkpoint at `step` has a copy of the metrics up to it, but none of the samples."""
    if not step:
        return
    log, copy = run / METRICS, checkpoint_path(run, step) / "trainer_state.json"
    if not (log.is_file() and log.stat().st_size) and (history := read_json(copy)["log_history"]):
        write_text(log, "".join(to_json(record) + "\n" for record in history))
        warn(f"{log} was missing or empty. It is restored from the checkpoint at step {step}.")
    if not (run / SAMPLES).is_file():
        warn(f"{run / SAMPLES} is missing, so it will hold no completions up to step {step}.")


def announce_resume(
    folder: RunFolder,
    step: int,
    total: int,
    rate: Callable[[int, int], float],
    facts: dict[str, Any],
    display: Display,
) -> None:
    """`rate` takes a run's length and a step. `facts` are what the automatic settings come to now."""
    recorded = folder.recorded
    if not step:
        display.note("The last attempt saved no checkpoint, so the run and its logs start over.")
        return
    display.note(f"Resuming after step {step}.")
    if folder.changes:
        display.note(f"Changed since then: {'; '.join(folder.changes)}.")
    if (before := recorded["steps"]) != total and step < total:
        was, now, last = rate(before, min(step, before)), rate(total, step + 1), rate(total, total)
        display.note(
            f"The run had {before} steps. The learning rate now follows a run of {total}: it was {was:.3g}, "
            f"goes to {now:.3g} at step {step + 1}, and ends at {last:.3g}."
        )
    if recorded["dtype"] != facts["dtype"]:
        display.warn(f"The run was in {recorded['dtype']}. Another precision shifts the policy a little.")
    if recorded.get("c_kernels") and not facts["c_kernels"]:
        display.note("The run had Burnish's C kernels and now has none, which changes only rounding.")
    if (ranks := recorded.get("ranks", 1)) != facts["ranks"]:
        display.note(
            f"The number of ranks was {ranks} and is now {facts['ranks']}, which changes only rounding."
        )
