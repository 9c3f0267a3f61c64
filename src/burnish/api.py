"""The Python API."""

import random
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config.load import ConfigSource, load_config
from burnish.config.schema import Config
from burnish.data.rows import Row, fingerprint, load_rows
from burnish.logs.display import Display
from burnish.logs.run_folder import FINAL, RunFolder
from burnish.rewards.suite import RewardSuite


@dataclass(frozen=True)
class Result:
    """A finished run."""

    output: Path
    """The run's folder."""
    final: Path
    """The trained adapter or model."""
    steps: int
    before: dict[str, float | None] | None
    """Greedy metrics of the starting model on `data.eval`, if that is set."""
    after: dict[str, float | None] | None
    """The same for the trained model."""


def train(config: ConfigSource, /, **overrides: Any) -> Result:
    """Train a model, or resume the run that is already in the output folder.

    `config` is a YAML file, a built-in recipe's name or a dict. Data may be a list of dicts or a
    `datasets.Dataset`, and rewards may be functions. An override that is a dict is merged into its
    section, as in `optimizer={"lr": 1e-4}`, and dotted keys work too.

    Raises InputError for bad input, and RunFailed when training cannot go on.
    """
    settings = load_config(config, overrides)
    display = Display(settings.display)
    rows = load_rows(settings.data, "train")
    eval_rows = _held_out_rows(settings, display)
    if prefilled := [row for row in rows if row.messages[-1]["role"] == "assistant"]:
        display.warn(
            f"{len(prefilled):,} prompts, such as {prefilled[0].place}, end with an assistant message, which "
            "the model will continue. If it is the answer, put the conversation in a 'messages' column."
        )
    folder = RunFolder(settings, fingerprint(rows))
    with closing(RewardSuite(settings.rewards)) as rewards, folder.claim():
        for warning in rewards.check(rows) + rewards.check(eval_rows):
            display.warn(warning)

        from burnish.training.run import run  # torch takes seconds to import, so bad input is found first

        steps, held_out = run(settings, rows, eval_rows, rewards, folder, display)
    held_out.show()
    display.note(f"The trained {'adapter' if settings.lora else 'model'} is in {folder.path / FINAL}")
    return Result(
        folder.path, folder.path / FINAL, steps, held_out.metrics("before"), held_out.metrics("after")
    )


def _held_out_rows(settings: Config, display: Display) -> list[Row]:
    rows, limit = load_rows(settings.data, "eval"), settings.data.max_eval_rows
    if limit is None or len(rows) <= limit:
        return rows
    display.note(f"Evaluating on {limit:,} of {len(rows):,} held-out rows (data.max_eval_rows).", "dim")
    # Not the first rows, because files are often sorted; and the same rows whatever the run's seed.
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), limit))]
