"""The held-out rows of a saved run, and whether it may have trained on them."""

from burnish.config.plugin_code import code_fingerprints, edited
from burnish.config.schema import TASK_KEYS
from burnish.data.held_out import choose, split, warn_of_overlap
from burnish.data.row import Row
from burnish.data.rows import load_rows
from burnish.data.tally import Reporter, Silent
from burnish.errors import InputError
from burnish.plugins import is_placeholder
from burnish.results.saved_run import SavedRun
from burnish.training.inputs import row_use


def rows_to_compare(run: SavedRun, reporter: Reporter) -> tuple[list[Row], list[str]]:
    """The rows, and what a reader of the result should know about them."""
    config, data = run.config, run.config.data
    if data.eval is None and not data.eval_split:
        raise InputError(f"{run.folder} has no held-out rows. Name some, as in data.eval=test.jsonl.")
    use = row_use(config)
    needed = {"data.train": data.train} if data.eval_split else {"data.eval": data.eval}
    code = [("rewards", reward.use) for reward in config.rewards]
    if environment := config.environment:
        code += [("environment", use) for use in (environment.use, *environment.options.get("functions", ()))]
    for key, value in (*needed.items(), *code):
        if is_placeholder(value):
            raise InputError(
                f"The run's '{key}' came from Python, so it was not stored. Give it again, as an argument of "
                f"burnish.evaluate or as {key}=..."
            )
    for name in edited(
        run.recorded.get("code", {}), code_fingerprints({key: getattr(config, key) for key in TASK_KEYS})
    ):
        reporter.warn(
            f"The code of the {name} has changed since the run. Both models are judged by the new one."
        )

    if data.eval_split:
        train, held_out = split(load_rows(data, use, "train", reporter), data.eval_split)
        if train.fingerprint != run.recorded.get("data"):
            raise InputError(
                "The training rows or the data settings are not those of the run, so the split would hold "
                "rows that it trained on. Restore them, or name other rows with data.eval=FILE."
            )
        return choose(held_out, data.max_eval_rows, reporter), []

    held_out = load_rows(data, use, "eval", reporter)
    try:
        train = load_rows(data, use, "train", Silent())
        if share := run.recorded.get("eval_split"):
            train = split(train, share)[0]
    except InputError:
        notes = ["The training rows are not at hand, so overlap with them was not checked."]
    else:
        notes = warn_of_overlap(train, held_out, reporter)
        if train.fingerprint != run.recorded.get("data"):
            notes.append("The training rows have changed since the run, so overlap with them may be missed.")
    return choose(held_out, data.max_eval_rows, reporter), notes
