"""Warns a run that is at odds with the stage before it: in its prompts, or in the rows that it holds out."""

from collections.abc import Callable, Sequence
from itertools import islice

from burnish.config.load import load_config
from burnish.config.prompting import lost_prompting, prompting, prompting_of
from burnish.config.schema import Config
from burnish.config.stored import earlier_run
from burnish.data.prompts import shared_prompting
from burnish.data.row import Row
from burnish.data.rows import Rows, prompt_key
from burnish.errors import InputError
from burnish.training.inputs import RowCache


def warn_of_lost_prompting(
    config: Config, first: Config | None, rows: Rows, warn: Callable[[str], None]
) -> None:
    """`first` is the stage that `sft_first` asks for, which may not have run yet."""
    earlier = prompting(dict(first)) if first else prompting_of(config.model)
    now = prompting(dict(config)) | shared_prompting(islice(rows, 1))  # rows may bring the same along
    source = "The stage sft_first" if first else f"The run that made {config.model}"
    for warning in lost_prompting(source, earlier, now):
        warn(warning)


def warn_of_earlier_overlap(
    config: Config,
    first: Config | None,
    held_out: Sequence[Row],
    warn: Callable[[str], None],
    cache: RowCache | None = None,
) -> list[str]:
    """Returns the warning too, as a note for a result. A stage whose rows are not at hand is passed over."""
    try:
        settings = None if first or not held_out else earlier_run(config.model)
        earlier = first or (load_config(settings) if settings else None)
        if not held_out or earlier is None or _splits_alike(earlier, config):
            return []
        rows = (cache or RowCache()).trained(earlier, earlier.data.eval_split)
    except InputError:
        return []
    # Another template makes another prompt of the same line of a file.
    keys, places = set(rows.keys.tolist()), {row.place for row in rows if not row.place.startswith("data.")}
    if not (count := sum(prompt_key(row) in keys or row.place in places for row in held_out)):
        return []
    fact = f"The stage before this run trains on {count:,} of the {len(held_out):,} held-out rows"
    warn(f"{fact}. Hold them out there too. An sft_first with no data.train of its own does.")
    return [f"{fact}, so these figures flatter both models."]


def _splits_alike(one: Config, other: Config) -> bool:
    same = ("eval_split", "prompt_template", "columns")
    if not one.data.eval_split or any(getattr(one.data, key) != getattr(other.data, key) for key in same):
        return False
    kinds = {config.data.split_as or config.rows for config in (one, other)}
    return len(kinds) == 1 and (one.data.train is other.data.train or one.data.train == other.data.train)
