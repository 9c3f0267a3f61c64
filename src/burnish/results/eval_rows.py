"""The held-out rows of a saved run, and whether it may have trained on them."""

from typing import Any

from burnish.data.held_out import choose, overlap, split
from burnish.data.row import Row
from burnish.data.rows import load_rows
from burnish.data.tally import Voice
from burnish.errors import InputError
from burnish.results.saved_run import SavedRun


def rows_to_compare(run: SavedRun, voice: Voice) -> tuple[list[Row], list[str]]:
    """The rows, and what a reader of the result should know about them."""
    config, data = run.config, run.config.data
    if data.eval is None and not data.eval_split:
        raise InputError(f"{run.folder} has no held-out rows. Name some, as in data.eval=test.jsonl.")
    needed = {"data.train": data.train} if data.eval_split else {"data.eval": data.eval}
    for key, value in (*needed.items(), *(("rewards", reward.use) for reward in config.rewards)):
        if _was_python_object(value):
            raise InputError(
                f"The run's '{key}' came from Python, so it was not stored. Give it again, as an argument of "
                f"burnish.evaluate or as {key}=..."
            )

    if data.eval_split:
        rows = load_rows(config, "train", voice)
        if rows.fingerprint != run.recorded.get("data") or data.eval_split != run.recorded.get("eval_split"):
            raise InputError(
                "The training rows or data.eval_split are not those of the run, so the split would hold rows "
                "that it trained on. Restore them, or name other rows with data.eval=FILE."
            )
        return choose(split(rows, data.eval_split)[1], data.max_eval_rows, voice), []

    held_out = load_rows(config, "eval", voice)
    try:
        train = load_rows(config, "train", _Silence())
    except InputError:
        notes = ["The training rows are not at hand, so overlap with them was not checked."]
    else:
        if (share := run.recorded.get("eval_split")) and train.fingerprint == run.recorded.get("data"):
            train = split(train, share)[0]
        notes = overlap(train, held_out)
    return choose(held_out, data.max_eval_rows, voice), notes


class _Silence:
    def note(self, message: str, style: str = "") -> None: ...

    def warn(self, message: str) -> None: ...


def _was_python_object(value: Any) -> bool:
    return isinstance(value, str) and value.endswith(" from Python>")
