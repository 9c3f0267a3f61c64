"""Runs the starting model and the trained one on the same held-out rows."""

import os
from dataclasses import replace
from typing import Any

from burnish.data.order import encode_held_out
from burnish.data.row import Row
from burnish.data.rows import prompt_key
from burnish.errors import RunFailed
from burnish.logs.display import Display
from burnish.model.loading.source import open_source
from burnish.results.comparison import Comparison, conclude
from burnish.results.saved_run import SavedRun
from burnish.rewards.base import TrainerState
from burnish.training.build import Setup, check_start, computing
from burnish.training.inputs import UserCode


def compare(run: SavedRun, rows: list[Row], code: UserCode, samples: int, display: Display) -> Comparison:
    config = run.config
    with computing(run.folder):
        source = open_source(config.model, tokenizer=run.weights)  # that one has the run's template
        check_start(source, run.recorded)
        setup = Setup(config, replace(source, stop_ids=run.recorded["stop_ids"]), display)
        encoded = encode_held_out(rows, setup.encoder, display)
        method = setup.method(
            code, run.folder if os.access(run.folder, os.W_OK) else None, recorded=run.recorded
        )
        # One state for both sides, so that a reward that changes during a run marks them alike.
        state = TrainerState(run.step, run.recorded["steps"])

        def examine(name: str, before: Any) -> Any:
            display.note(f"Evaluating {name} on {len(encoded):,} held-out rows.", "dim")
            return method.examine(encoded, state, samples, before)

        before = examine("the starting model", None)
        method.parts.learner.policy.weights.load(run.weights)
        after = examine(f"the model at step {run.step}", before)

    measures, notes = method.compare(before, after, [prompt_key(item.row) for item in encoded])
    if any(m.after != m.after for m in measures.values()):
        raise RunFailed(
            f"The weights in {run.weights} give outputs that are not finite. Try an earlier checkpoint."
        )
    return conclude(config.method, run.step, len(encoded), measures, notes)
