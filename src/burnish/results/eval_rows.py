"""An evaluation's held-out rows, as each model is given them, and whether it may have trained on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from burnish.config.plugin_code import code_fingerprints, edited
from burnish.config.schema import TASK_KEYS
from burnish.data.held_out import choose, split, warn_of_overlap
from burnish.data.row import Row
from burnish.data.rows import Rows
from burnish.data.tally import Reporter
from burnish.errors import InputError
from burnish.plugins import is_placeholder
from burnish.results.saved_run import SavedRun
from burnish.results.subjects import Subject
from burnish.training.earlier_stage import warn_of_earlier_overlap
from burnish.training.inputs import RowCache, held_out_role, questions_of


@dataclass(frozen=True)
class EvalRows:
    rows: Rows  # as the method reads them
    questions: list[Row]  # those to answer, as prompts


def rows_to_compare(
    task: Subject, subjects: Sequence[Subject], cache: RowCache, reporter: Reporter
) -> tuple[list[EvalRows], list[str]]:
    """The rows for each subject, and what a reader of the result should know about them."""
    config = task.config
    _require_inputs(task, reporter)
    held_out, notes = _held_out(task, cache, reporter)
    places = {row.place for row in choose(held_out, config.data.max_eval_rows, reporter)}
    tables: dict[str | None, EvalRows] = {}
    for subject in subjects:
        own = subject.config
        if own.data.prompt_template not in tables:
            rows = held_out
            if own.data.prompt_template != config.data.prompt_template:
                rows = cache.load(own, held_out_role(own))
            rows = rows.where(np.array([row.place in places for row in rows]))
            tables[own.data.prompt_template] = EvalRows(rows, questions_of(own, list(rows)))
        if subject.run and subject.run is not task.run:
            overlap = _overlap(subject.run, tables[own.data.prompt_template].rows, cache, reporter)
            notes += [f"For {subject.name}: {note}" for note in overlap]
        if subject.run and not subject.is_start:
            rows = tables[own.data.prompt_template].rows
            notes += warn_of_earlier_overlap(subject.run.config, None, list(rows), reporter.warn, cache)
    return [tables[subject.config.data.prompt_template] for subject in subjects], list(dict.fromkeys(notes))


def _require_inputs(task: Subject, reporter: Reporter) -> None:
    config, data = task.config, task.config.data
    if data.eval is None and not data.eval_split:
        problem = f"{task.name} is not a Burnish run, and as a model it has no held-out rows"
        if task.run or data.train != []:
            problem = f"{task.run.folder if task.run else 'The config'} has no held-out rows"
        raise InputError(f"{problem}. Name some, as in data.eval=test.jsonl.")
    code = [("rewards", reward.use) for reward in config.rewards]
    if environment := config.environment:
        code += [("environment", use) for use in (environment.use, *environment.options.get("functions", ()))]
    for key, value in ((f"data.{held_out_role(config)}", getattr(data, held_out_role(config))), *code):
        if is_placeholder(value):
            raise InputError(
                f"The run's '{key}' came from Python, so it was not stored. Give it again, as an argument of "
                f"burnish.evaluate or as {key}=..."
            )
    was = task.run.recorded.get("code", {}) if task.run else {}
    for name in edited(was, code_fingerprints({key: getattr(config, key) for key in TASK_KEYS})):
        reporter.warn(
            f"The code of the {name} has changed since the run. Both models are judged by the new one."
        )


def _held_out(task: Subject, cache: RowCache, reporter: Reporter) -> tuple[Rows, list[str]]:
    data, run = task.config.data, task.run
    rows = cache.load(task.config, held_out_role(task.config), reporter)
    if not data.eval_split:
        return rows, _overlap(run, rows, cache, reporter) if run else []
    train, held_out = split(rows, data.eval_split)
    if run and train.fingerprint != run.recorded.get("data"):
        raise InputError(
            "The training rows or the data settings are not those of the run, so the split would hold "
            "rows that it trained on. Restore them, or name other rows with data.eval=FILE."
        )
    return held_out, []


def _overlap(run: SavedRun, held_out: Rows, cache: RowCache, reporter: Reporter) -> list[str]:
    try:
        train = cache.trained(run.config, run.recorded.get("eval_split"))
    except InputError:
        return ["The training rows are not at hand, so overlap with them was not checked."]
    notes = warn_of_overlap(train, held_out, reporter)
    if train.fingerprint != run.recorded.get("data"):
        notes.append("The training rows have changed since the run, so overlap with them may be missed.")
    return notes
