"""`burnish eval`, from what the user names to the files that it leaves."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.doctor.report import REPORT, refresh_report
from burnish.errors import InputError
from burnish.logs.comparisons import keep_comparison
from burnish.logs.display import Display
from burnish.results.comparison import Comparison, table
from burnish.results.eval_rows import rows_to_compare
from burnish.results.subjects import Subject
from burnish.training.inputs import SHOWN_ANSWERS, RowCache, checked_rewards, learn_labels


def measure(
    task: Subject, subjects: Sequence[Subject], samples: int, folder: Path, cache: RowCache, display: Display
) -> tuple[Comparison, list[dict[str, Any]]]:
    """The result, and each row with its answers."""
    tables, notes = rows_to_compare(task, subjects, cache, display)
    with checked_rewards(task.config, display, tables[-1].questions) as rewards:
        learn_labels(rewards, lambda: cache.load(task.config, "train"))

        from burnish.results.compare import compare  # it imports torch

        result, answers = compare(subjects, tables, rewards, samples, folder, display)
    return replace(result, notes=result.notes + notes), answers


def result_folder(task: Subject, subjects: Sequence[Subject]) -> Path:
    """A run's folder holds only the comparison with its own start, which the doctor quotes."""
    if task.run and subjects[0].is_start:
        return task.run.folder
    if task.run:
        other = next(subject for subject in subjects if subject.run is not task.run)
        return task.run.folder / f"against-{_slug(other.name)}"
    name = "-against-".join(_slug(subject.name) for subject in reversed(subjects))
    return Path(task.config.output).parent / f"eval-{name}"


def check_folder(folder: Path, subjects: Sequence[Subject]) -> None:
    if (folder / "config.yaml").exists() and not (subjects[0].is_start and subjects[-1].home == folder):
        raise InputError(f"{folder} holds a run, whose own results would be replaced. Name another --output.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder with --output.")


def present(result: Comparison, answers: list[dict[str, Any]], folder: Path, display: Display) -> Comparison:
    """Show the result, and store it with its answers and its report."""
    display.note(f"\n{result.summary}\n", "bold")
    display.table(table(result.as_dict()["measures"], result.models))
    display.note("\n".join(["", *result.notes]))
    answered = [row for row in answers if "completion" in row["after"]]
    lowest = sorted(answered, key=lambda row: row["after"]["reward"] or 0)[:SHOWN_ANSWERS]
    if lowest:
        display.note("\nThe lowest rewards:" if lowest[0]["after"]["rewards"] else "\nSome answers:", "bold")
    for row in lowest:
        sides = [row[key] | {"prompt": row["prompt"]} for key in ("before", "after") if key in row]
        display.answers(dict(zip(result.models, sides, strict=False)), row["reference"])
    path, is_kept = store(result, answers, folder, display)
    if path:
        display.note(f"\nEach row's answers are in {path}" + f", and in {REPORT} beside it." * is_kept, "dim")
    return replace(result, answers=path)


def store(
    result: Comparison, answers: list[dict[str, Any]], folder: Path, display: Display
) -> tuple[Path | None, bool]:
    """Where the answers went, and whether the folder's comparison and report are now of this result."""
    stored = {key: value for key, value in result.as_dict().items() if key != "answers"}
    stored["table"] = table(stored["measures"], result.models)
    path, is_kept = keep_comparison(folder, stored, answers, display.warn)
    if is_kept:
        refresh_report(folder, display.warn)
    return path, is_kept


def _slug(name: str) -> str:
    parts = Path(name).parts
    last = parts[-2:] if parts and re.fullmatch(r"final|checkpoint-\d+", parts[-1]) else parts[-1:]
    return re.sub(r"[^\w.=,]+", "-", "-".join(last)).strip("-.")[:80] or "model"
