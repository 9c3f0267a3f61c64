"""Trains and measures the runs of a sweep, one after another. Each resumes, and so does the whole."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from burnish.config.load import ConfigSource, load_config, split_stages
from burnish.config.schema import TASK_KEYS
from burnish.doctor.report import REPORT, page
from burnish.errors import InputError, RunFailed
from burnish.logs.display import Display
from burnish.logs.files import to_json, write_text
from burnish.logs.reading.files import read_logs
from burnish.logs.run_folder import FINAL, resolved_settings
from burnish.results.comparison import Comparison, label_of_first, sign_of
from burnish.results.evaluation import measure, store
from burnish.results.saved_run import open_run
from burnish.results.subjects import Subject, on_task, start_and_end
from burnish.results.sweep import Sweep, SweepRow, combinations, folder_name, label, pooled, summarise
from burnish.training.inputs import RowCache
from burnish.training.stages import Stages

SWEEP = "sweep.json"

_OF_THE_TASK = (*TASK_KEYS, "method", "data.eval", "data.max_eval_rows", "data.completion_template")
_MOVES_THE_SPLIT = re.compile(r"method|data|data\.(train|eval_split|columns|prompt_template)(\..*)?")


@dataclass
class Trial:
    settings: dict[str, Any]
    stages: Stages
    subject: Subject | None = None  # once it is trained
    result: Comparison | None = None
    failure: str = ""

    @property
    def folder(self) -> Path:
        return Path(self.stages.main.output)

    @property
    def without_seed(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key != "seed"}


def plan_sweep(
    config: ConfigSource,
    grid: Mapping[str, Sequence[Any]],
    overrides: Mapping[str, Any],
    warn: Callable[[str], None],
) -> list[Trial]:
    """Every run's settings are checked before the first one trains."""
    trials = []
    for settings in combinations(grid):
        own = load_config(config, {**overrides, **settings}, warn)
        if own.data.eval is None and not own.data.eval_split:
            raise InputError(
                "A sweep compares its runs on held-out rows. Set data.eval_split=200, or data.eval."
            )
        if own.data.eval_split and (moving := [key for key in settings if _MOVES_THE_SPLIT.fullmatch(key)]):
            raise InputError(
                f"With another '{moving[0]}', data.eval_split holds out other rows, so runs would train "
                "on each other's. Put the held-out rows in a file of their own, as data.eval."
            )
        of_the_kl = [key for key in settings if re.match("teacher|temperature|top_[kp]", key)]
        if of_the_kl and own.rows == "prompts" and not own.scores_answers:
            raise InputError(
                f"With another '{of_the_kl[0]}', the KL is another measure, so it cannot rank these runs. "
                "Set 'rewards', which score their answers."
            )
        folder = Path(own.output if "output" in overrides else f"{own.output}-sweep")
        if (folder / "config.yaml").exists():
            raise InputError(f"{folder} holds a single run. Set output to another folder for the sweep.")
        first, main = split_stages(own.model_copy(update={"output": str(folder / folder_name(settings))}))
        if first:  # runs whose first stage is the same share it
            same = to_json(resolved_settings(first) | {"output": None, "display": None})
            shared = folder / f"sft-{hashlib.sha256(same.encode()).hexdigest()[:6]}"
            first = first.model_copy(update={"output": str(shared)})
            main = main.model_copy(update={"model": str(shared / FINAL)})
        trials.append(Trial(settings, Stages(first, main)))
    if "model" in grid and (main := trials[0].stages.main).writes_text and not main.scores_answers:
        _require_one_vocabulary({(trial.stages.first or trial.stages.main).model for trial in trials})
    return trials


def _require_one_vocabulary(models: set[str]) -> None:
    from burnish.model.loading.source import open_source  # it imports torch

    first, *others = (open_source(model).tokenizer.get_vocab() for model in models)
    if any(other != first for other in others):
        raise InputError(
            "These models have different tokenizers, so a loss per token does not compare them. Set "
            "'rewards', which score their answers."
        )


def run_sweep(trials: list[Trial], train: Callable[[Stages], object], display: Display) -> Sweep:
    """A run that fails is reported, and the others go on. All are measured on the task of the first."""
    folder, task, cache = trials[0].folder.parent, None, RowCache()
    varied = [key for key in trials[0].settings if key.startswith(_OF_THE_TASK)]
    for number, trial in enumerate(trials, 1):
        name, config = label(trial.settings), trial.stages.main
        display.note(f"\nRun {number} of {len(trials)}: {name}", "bold")
        try:
            train(trial.stages)
            own = Subject(
                name, config, replace(open_run(trial.folder, False, {}, display.warn), config=config)
            )
            task = task or own
            trial.subject = on_task(own, task.config, {})
            trial.result, answers = measure(task, start_and_end(trial.subject), 0, folder, cache, display)
        except RunFailed as error:
            trial.failure = f"{name}: {error}"
            display.warn(f"This run failed, and the sweep goes on. {error}")
            continue
        if not varied:
            store(trial.result, answers, trial.folder, display)
    if task is None or not any(trial.result for trial in trials):
        raise RunFailed(f"Every run of the sweep failed. The first was {trials[0].failure}")

    sweep = _ranked(trials, task, folder, cache)
    notes = [failure for row in sweep.rows for failure in row.failures]
    said = (note for trial in trials if trial.result for note in trial.result.notes)
    notes += dict.fromkeys(note for note in said if "flatter" in note or "failed on" in note)
    if varied:
        notes.append(
            f"{', '.join(varied)} would change the measure, so every run is measured as for {task.name}."
        )
    if len(sweep.rows) == len(trials):
        notes.append("With one seed, the intervals cover the choice of rows, and not the luck of training.")
    notes.append("These rows chose the best setting, so they flatter it. Measure it on other rows.")
    logs = read_logs([trial.folder for trial in trials if trial.result])
    lead = {"name": folder.name, "summary": sweep.summary, "table": sweep.table(), "notes": notes}
    write_text(folder / SWEEP, to_json(sweep.as_dict(), indent=1) + "\n")
    write_text(folder / REPORT, page(logs, lead))
    display.note(f"\n{sweep.summary}\n", "bold")
    display.table(sweep.table())
    display.note("\n".join(["", *notes, f"All runs are compared in {folder / REPORT}"]))
    return sweep


def _ranked(trials: list[Trial], task: Subject, folder: Path, cache: RowCache) -> Sweep:
    results = [trial.result.measures for trial in trials if trial.result]
    key = next(key for key in results[0] if all(key in measures for measures in results))
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(label(trial.without_seed), []).append(trial)

    def scores(group: list[Trial]) -> list[float]:
        return [trial.result.measures[key].after for trial in group if trial.result]

    def rank(group: list[Trial]) -> tuple[bool, float]:
        """A setting that fails on some seed is not recommended over one that does not."""
        return any(t.failure for t in group), -sign_of(key) * fmean(scores(group) or [-sign_of(key) * 1e30])

    best, *others = sorted(groups.values(), key=rank)
    rows = []
    for group in (best, *others):
        pairs = [
            [a.subject, b.subject]
            for a, b in zip(best, group, strict=True)
            if a.result and b.result and a is not b
        ]
        against = [
            measure(task, list(filter(None, pair)), 0, folder, cache, Display("silent"))[0].measures
            for pair in pairs
        ]
        rows.append(
            SweepRow(
                group[0].without_seed,
                [trial.folder for trial in group],
                scores(group),
                pooled([trial.result.measures[key] for trial in group if trial.result]),
                pooled([measures[key] for measures in against if key in measures]),
                [trial.failure for trial in group if trial.failure],
            )
        )
    name = label_of_first({key: results[0][key]} | results[0])
    return Sweep(folder, name, summarise(name, rows), rows)
