"""The held-out rows of a saved run, and whether it may have trained on them."""

from typing import Any

from burnish.config.plugin_code import code_fingerprints, edited
from burnish.data.held_out import choose, split, warn_of_overlap
from burnish.data.row import Row
from burnish.data.rows import load_rows
from burnish.data.tally import Silent, Voice
from burnish.errors import InputError
from burnish.results.saved_run import SavedRun


def rows_to_compare(run: SavedRun, voice: Voice) -> tuple[list[Row], list[str]]:
    """The rows, and what a reader of the result should know about them."""
    config, data = run.config, run.config.data
    if data.eval is None and not data.eval_split:
        raise InputError(f"{run.folder} has no held-out rows. Name some, as in data.eval=test.jsonl.")
    needed = {"data.train": data.train} if data.eval_split else {"data.eval": data.eval}
    code = [("rewards", reward.use) for reward in config.rewards]
    if environment := config.environment:
        code += [("environment", use) for use in (environment.use, *environment.options.get("functions", ()))]
    for key, value in (*needed.items(), *code):
        if _was_python_object(value):
            raise InputError(
                f"The run's '{key}' came from Python, so it was not stored. Give it again, as an argument of "
                f"burnish.evaluate or as {key}=..."
            )
    for name in edited(run.recorded.get("code", {}), code_fingerprints(dict(config))):
        voice.warn(
            f"The code of the {name} has changed since the run. Both models are judged by the new one."
        )

    if data.eval_split:
        train, held_out = split(load_rows(config, "train", voice), data.eval_split)
        if train.fingerprint != run.recorded.get("data"):
            raise InputError(
                "The training rows or the data settings are not those of the run, so the split would hold "
                "rows that it trained on. Restore them, or name other rows with data.eval=FILE."
            )
        return choose(held_out, data.max_eval_rows, voice), []

    held_out = load_rows(config, "eval", voice)
    try:
        train = load_rows(config, "train", Silent())
        if share := run.recorded.get("eval_split"):
            train = split(train, share)[0]
    except InputError:
        notes = ["The training rows are not at hand, so overlap with them was not checked."]
    else:
        notes = warn_of_overlap(train, held_out, voice)
        if train.fingerprint != run.recorded.get("data"):
            notes.append("The training rows have changed since the run, so overlap with them may be missed.")
    return choose(held_out, data.max_eval_rows, voice), notes


def _was_python_object(value: Any) -> bool:
    return isinstance(value, str) and value.endswith(" from Python>")
