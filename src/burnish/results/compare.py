"""Runs one model, or two, on the same held-out rows."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from burnish.data.rows import prompt_key
from burnish.errors import InputError, RunFailed
from burnish.logs.display import Display
from burnish.logs.progress import Progress
from burnish.methods.base import Measures
from burnish.results.answer_measures import Side, compare_answers, find_faults
from burnish.results.comparison import Comparison, conclude
from burnish.results.eval_rows import EvalRows
from burnish.results.local_model import LocalModel
from burnish.results.ollama import OllamaModel
from burnish.results.subjects import Subject
from burnish.rewards.base import TrainerState
from burnish.rewards.suite import RewardSuite
from burnish.training.build import computing, implementation
from burnish.training.inputs import start_rewards


def compare(
    subjects: Sequence[Subject],
    tables: Sequence[EvalRows],
    rewards: RewardSuite,
    samples: int,
    folder: Path,
    display: Display,
) -> tuple[Comparison, list[dict[str, Any]]]:
    """The measures, and each row with its answers. `tables` has the rows as each subject is given them."""
    config, run = subjects[-1].config, subjects[-1].run
    with computing(folder), display.progress(0, "answers" if config.scores_answers else "rows") as progress:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)  # for a judge's cache
        start_rewards(config, rewards, folder if os.access(folder, os.W_OK) else None, display)
        models: list[LocalModel | OllamaModel] = [
            OllamaModel(subject.config, rewards, folder, progress)
            if subject.is_served
            else LocalModel(subject, table.rows, rewards, folder, display, progress)
            for subject, table in zip(subjects, tables, strict=True)
        ]
        work = _Work(
            _shared([model.prompts(table.questions) for model, table in zip(models, tables, strict=True)]),
            _examples(models, tables, config.writes_text)
            if config.rows != "prompts" or not config.scores_answers
            else [],
            samples if config.rows == "prompts" and config.scores_answers else 0,
            config.seed,
            # One state for both sides, so that a reward that changes during a run marks them alike.
            TrainerState(run.step, run.recorded["steps"]) if run else TrainerState(),
        )
        if not (work.prompts[0] if config.scores_answers else work.examples):
            raise InputError(
                "The two models cannot be measured on the same rows. If their tokenizers differ, a loss per "
                "token does not compare them: set 'rewards', which score their answers."
            )
        sides, figures = work.run(models, [subject.name for subject in subjects], progress)

    for subject, rows in zip(subjects, figures, strict=False):
        if not all(np.isfinite(value).all() for row in rows for value in row.values()):
            where = subject.run.weights if subject.run and not subject.is_start else subject.config.model
            raise RunFailed(
                f"The weights in {where} give outputs that are not finite. Try an earlier checkpoint."
            )
    measures, notes = _measures(subjects, sides, figures, work, rewards)
    count = len(work.prompts[0] if config.scores_answers else work.examples[0])
    result = conclude(
        config.method, run.step if run else 0, count, measures, notes, [s.name for s in subjects]
    )
    return result, _records(sides, figures, work, rewards.answer_column)


@dataclass(frozen=True)
class _Work:
    prompts: list[list[Any]]  # for each model
    examples: list[list[Any]]  # the same, if the rows have written replies whose likelihood compares
    samples: int
    seed: int
    state: TrainerState

    def run(
        self, models: Sequence[LocalModel | OllamaModel], names: Sequence[str], progress: Progress
    ) -> tuple[list[Side], list[list[dict[str, Any]]]]:
        """Each model's answers, and its figures for the written replies. One model is in memory at a time."""
        progress.extend(sum(map(len, self.prompts)) * (1 + self.samples) + sum(map(len, self.examples)))
        sides, figures = [], []
        for index, (model, name, prompts) in enumerate(zip(models, names, self.prompts, strict=True)):
            models[index - 1].release()
            progress.label = f"Evaluating {name}"
            if self.examples and isinstance(model, LocalModel):
                figures.append(model.score(self.examples[index]))
            if prompts:
                first = model.answerer.greedy(prompts, self.state)
                sampled = self.samples and model.answerer.sampled(
                    prompts, self.samples, self.seed, self.state
                )
                sides.append(Side(name, prompts, first, sampled.scores if sampled else None))
        for index in (1, 0) if len(sides) == 2 else ():
            progress.label = f"Looking again at answers of {names[index]} that were cut off"
            answerer = models[index].answerer
            sides[index] = find_faults(sides[index], sides[1 - index], answerer, self.state, progress.extend)
            models[index].release()
        return sides, figures


def _shared(encoded: list[list[Any]]) -> list[list[Any]]:
    """The rows that no model had to drop."""
    places = set.intersection(*({item.row.place for item in items} for items in encoded))
    return [[item for item in items if item.row.place in places] for items in encoded]


def _examples(
    models: Sequence[LocalModel | OllamaModel], tables: Sequence[EvalRows], is_per_token: bool
) -> list[list[Any]]:
    """None unless every model gives log-probabilities, of the same tokens."""
    local = [model for model in models if isinstance(model, LocalModel)]
    if len(local) < len(models):
        return []
    examples = _shared([model.examples(list(table.rows)) for model, table in zip(local, tables, strict=True)])
    return (
        examples if examples[0] and (not is_per_token or local[0].vocabulary == local[-1].vocabulary) else []
    )


def _measures(
    subjects: Sequence[Subject], sides: list[Side], figures: list[Any], work: _Work, rewards: RewardSuite
) -> Measures:
    """The task's own measures come first, if there are rewards."""
    config, parts = subjects[-1].config, []
    if config.scores_answers:
        parts.append(compare_answers(sides, rewards, [prompt_key(item.row) for item in work.prompts[-1]]))
    if figures:
        keys = [prompt_key(item.row) for item in work.examples[-1]]
        parts.append(implementation(config).compare(config, keys, *figures))
    measures = {name: measure for own, _ in parts for name, measure in own.items()}
    return measures, [note for _, notes in parts for note in notes]


def _records(sides: list[Side], figures: list[Any], work: _Work, column: str) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    keys = ("before", "after")[-len(work.prompts) :]
    for key, side in zip(keys, sides, strict=False):
        for index, record in enumerate(side.first.answers(column)):
            row = rows.setdefault(record["place"], {})
            row |= {name: record.pop(name) for name in ("place", "prompt", "reference")}
            row[key] = record | ({"fault": side.faults[index]} if index in side.faults else {})
    for key, examples, own in zip(keys, work.examples, figures, strict=False):
        for example, record in zip(examples, own, strict=True):
            row = rows.setdefault(
                example.row.place, {"place": example.row.place, "prompt": example.row.prompt}
            )
            row.setdefault(key, {})["written_reply"] = record
    return list(rows.values())
