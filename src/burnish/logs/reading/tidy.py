"""Tables to logs: known names, and one value per metric and step."""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from burnish.errors import brief, counted
from burnish.logs.log import Log, Numbers, Series
from burnish.logs.reading.cells import is_empty, number
from burnish.logs.reading.names import (
    RUN_NAMES,
    STEP_NAMES,
    in_our_unit,
    is_metric,
    is_read,
    is_trained_metric,
    our_name,
    plain,
    trust,
)
from burnish.logs.reading.runs import split_runs
from burnish.logs.reading.steps import (
    find_steps,
    is_per_sample,
    latest,
    mean_by_step,
    step_column,
    trained_rows,
)
from burnish.logs.reading.table import Table
from burnish.logs.reading.trainers import trainer_of

Parsed = dict[str, tuple[Numbers, NDArray[np.bool_]]]  # each column's values, and which cells hold one

_BOOKKEEPING = {*STEP_NAMES, *RUN_NAMES, "", "id", "log_id", "space_id", "unnamed:_0", "log_history"}
_OF_RL = re.compile(r"^(actor|critic|val-core)/|(pg|policy|grpo|ppo)_loss|advantage|mismatch_kl")
_OF_PROGRESS = ("loss", "reward", "eval_loss", "eval_reward", "eval_accuracy")
_TOTALS = ("train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos")


def tidy(table: Table, name: str, chosen: Mapping[str, str] | None = None) -> list[Log]:
    """`name` is for a run that the table does not name. `chosen` has the user's column for a metric."""
    logs = [_log(run, run.name or name) for run in split_runs(table, chosen or {})]
    return [log for log in logs if any(len(series) for series in log.metrics.values())]


def _log(table: Table, name: str) -> Log:
    facts, notes = dict(table.facts), list(table.notes)
    parsed = _without_padding(
        {key: table.numbers(key) for key in table.columns if plain(key) not in _BOOKKEEPING}
    )
    steps = find_steps(table)
    if steps is None:
        trained = trained_rows(table)
        steps = np.cumsum(trained) if trained.any() else np.arange(len(table)) + 1
        facts["counted"] = True
        notes.append("The log has no steps, so its records are numbered from 1.")
    is_summary = _summaries(parsed, steps)
    if is_summary.any():
        facts["ended"] = True
        notes.append("The run's closing summary is not a step, and is left out.")

    metrics: dict[str, Series] = {}
    labels: dict[str, dict[int, str]] = {}
    written = facts.pop("renamed", {})
    columns = {"step": written.get(key, key)} if (key := step_column(table)) else {}
    repeated, has_commas = 0, facts.get("decimal_comma", False)
    names = _names(parsed, "current_steps" in table.columns)
    for key, ours in names.items():
        (values, given), cells = parsed[key], table.columns[key]
        is_text = [] if given.all() else [not is_empty(c) and number(c, has_commas) is None for c in cells]
        if any(is_text) and is_metric(ours):
            example = brief(cells[is_text.index(True)])
            notes.append(
                f"{counted(sum(is_text), 'value')} of {key} could not be read as a number, such as {example}."
            )
        if any(is_text) and not given.any():
            texts = zip(steps.tolist(), cells, is_text & ~is_summary, strict=True)
            labels[key] = {step: str(cell) for step, cell, is_kept in texts if is_kept}
        elif not given.any() or (given := given & ~is_summary).any():
            series = Series(steps[given], in_our_unit(key, values[given]))
            if is_per_sample(series):
                series, note = mean_by_step(series), "Each step has several records, so their mean is taken."
                notes += [note] * (note not in notes)
            metrics[ours] = latest(series)
            if series and is_read(ours) and (ours != key or our_name(key) == key):
                columns[ours] = written.get(key, key)
            repeated = max(repeated, (len(series) - len(metrics[ours])) * is_metric(ours))
    if repeated:
        notes.append(
            f"{counted(repeated, 'record')} gave way to later ones for the same steps, as after a resume."
        )
    if total := _max_steps(table, facts.pop("max_steps", None), metrics.pop("max_steps", None)):
        facts["max_steps"] = total
    all_steps = np.unique(np.concatenate([steps[:0], *(series.steps for series in metrics.values())]))
    notes += [
        f"'{columns[ours]}' was taken for {ours}. If that is '{key}', add --metric {ours}={key}"
        for key in names
        if (ours := our_name(key)) in _OF_PROGRESS
        and columns.get(ours, key) != key
        and trust(columns[ours]) > 2
    ][:3]
    unused = [written.get(key, key) for key in names if written.get(key, key) not in columns.values()]
    facts.setdefault("trainer", trainer_of(table))
    method = _method(metrics, list(parsed), "loss" in written)
    return Log(name, method, all_steps, metrics, labels, facts, notes, columns=columns, unused=unused)


def _without_padding(parsed: Parsed) -> Parsed:
    """pandas gives a training row NaN for each metric of evaluation, and the reverse. Those are gaps."""
    held_out = [key for key in parsed if our_name(key).startswith("eval_")]
    trained = [key for key in parsed if is_trained_metric(key)]
    totals = [key for key in parsed if plain(key) in _TOTALS]
    has = [np.any([np.isfinite(parsed[key][0]) for key in keys], 0) for keys in (trained, held_out, totals)]
    is_other = (has[1] | has[2]) & ~has[0]
    gaps = dict.fromkeys(parsed, is_other)
    for key in held_out:
        gaps[key] = (has[0] & _is_padded(parsed[key][1], has[0] & has[1], has[0]) | has[2]) & ~has[1]
    gaps |= dict.fromkeys(
        totals + [key for key in trained if plain(key) == "train_loss"] * bool(totals), np.True_
    )
    return {key: (values, given & ~(gaps[key] & np.isnan(values))) for key, (values, given) in parsed.items()}


def _is_padded(given: NDArray[np.bool_], has_both: NDArray[np.bool_], is_trained: NDArray[np.bool_]) -> bool:
    """Not if it leaves cells empty, or if every row was evaluated until the values turned to NaN."""
    evaluated = int(np.sum(has_both))
    return bool(np.all(given | ~is_trained) and not (evaluated > 1 and has_both[:evaluated].all()))


def _max_steps(table: Table, stated: object, column: Series | None) -> float | None:
    if key := table.find("global_step/max_steps"):
        stated = str(next(filter(None, table.columns[key]), "")).partition("/")[2]
    total = number(stated) or (column.values[-1] if column else None)
    return float(total) if total and 0 < total < 2**53 else None


def _names(parsed: Parsed, is_llama_factory: bool) -> dict[str, str]:
    """Of columns that mean the same, one takes our name. The others keep their own, unless they repeat it."""
    rivals = defaultdict(list)
    for key in parsed:
        rivals["rewards/accuracies" if is_llama_factory and key == "accuracy" else our_name(key)].append(key)
    names: dict[str, str] = {}
    for ours, keys in rivals.items():
        most = max(parsed[key][1].sum() for key in keys)
        owner = min(keys, key=lambda key: (parsed[key][1].sum() <= most / 4, trust(key)))
        repeats = {
            key
            for key in keys
            if key == ours or np.array_equal(parsed[key][0], parsed[owner][0], equal_nan=True)
        }
        names |= {owner: ours} | {key: key for key in keys if key not in repeats}
    return names


def _summaries(parsed: Parsed, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
    """The rows with a run's totals, and a last one that repeats a step with nothing but clocks and memory."""
    is_summary = np.zeros(len(steps), bool)
    for key, (_, given) in parsed.items():
        if plain(key) in _TOTALS and (given.sum() == 1 or given.mean() < 0.5) and len(steps) > 1:
            is_summary |= given
    measured = [given for key, (_, given) in parsed.items() if is_metric(key)]
    if measured and len(steps) > 1 and steps[-1] == steps[-2] and not any(given[-1] for given in measured):
        is_summary[-1] |= any(given[-1] and given[-2] for _, given in parsed.values())
    return is_summary


def _method(metrics: dict[str, Series], keys: list[str], trusts_loss: bool) -> str:
    """A policy's loss says nothing of progress, so any sign of RL counts, even in a log with no reward."""
    names = {name.removeprefix("eval_") for name, series in metrics.items() if len(series)}
    if names & {"rewards/margins", "rewards/accuracies", "rewards/chosen", "logps/chosen"}:
        return "dpo"
    if names >= {"margin", "accuracy"}:  # a reward model's, whose mean reward may go anywhere
        return "reward"
    if "value_loss" in metrics and metrics["value_loss"].values.any():
        return "ppo"
    if "teacher_kl" in names:
        return "distill"
    signs = (
        "reward",
        "completions/",
        "frac_reward_zero_std",
        "clip_ratio",
        *["accuracy"] * ("loss" not in names),
    )
    is_negative = "loss" in metrics and (metrics["loss"].values < 0).any()
    is_hinted = "kl" in names or is_negative or any(_OF_RL.search(plain(key)) for key in keys)
    if any(name.startswith(signs) for name in names) or (is_hinted and not trusts_loss):
        return "grpo"
    return "sft" if "loss" in names else "unknown"
