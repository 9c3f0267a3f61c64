"""Runs the starting model and the trained one on the same held-out rows."""

import os
from dataclasses import replace
from typing import Any

from burnish.data.order import encode_held_out
from burnish.data.row import Row
from burnish.data.rows import prompt_key
from burnish.errors import RunFailed
from burnish.logs.display import Display
from burnish.methods.grpo import Grpo
from burnish.model.loading import open_source
from burnish.results import grpo_measures
from burnish.results.comparison import Comparison, conclude
from burnish.results.saved_run import SavedRun
from burnish.results.trained import open_trained
from burnish.results.written_measures import dpo_measures, sft_measures
from burnish.rewards.base import TrainerState
from burnish.rewards.suite import RewardSuite
from burnish.training import setup


def compare(
    run: SavedRun, rows: list[Row], rewards: RewardSuite, samples: int, display: Display
) -> Comparison:
    config = run.config
    with setup.computing(run.folder):
        source = open_source(config.model)
        setup.check_start(source, run.recorded)
        source = replace(source, tokenizer=open_trained(run).tokenizer)  # it has the run's template
        template = setup.make_template(config, source)
        encoded = encode_held_out(rows, setup.make_encoder(config, source, template, display), display)
        for warning in rewards.start(config, run.folder if os.access(run.folder, os.W_OK) else None):
            display.warn(warning)
        policy = setup.load_policy(config, source, run.recorded, display)
        method = setup.make_method(config, policy, template, rewards)

        def measure(name: str, step: int, other: Any = None) -> Any:
            display.note(f"Evaluating {name} on {len(encoded):,} held-out rows.", "dim")
            if not isinstance(method, Grpo):
                return method.evaluate(encoded, TrainerState(step))
            cap = grpo_measures.LONGER * config.max_new_tokens
            if source.context_length:
                cap = min(cap, source.context_length - max(len(prompt.ids) for prompt in encoded))
            # One state for both sides, so that a reward that changes during a run marks them alike.
            state = TrainerState(run.step, run.recorded["steps"])
            return grpo_measures.answer(method, rewards, encoded, samples, cap, state, other)

        before = measure("the starting model", 0)
        policy.load(run.weights)
        after = measure(f"the model at step {run.step}", run.step, before)

    keys = [prompt_key(item.row) for item in encoded]
    if config.method == "grpo":
        measures, notes = grpo_measures.grpo_measures(before, after, rewards, keys)
    else:
        measures, notes = (
            dpo_measures(after, config.beta, keys)
            if config.method == "dpo"
            else sft_measures(before, after, keys)
        )
    if any(m.after != m.after for m in measures.values()):
        raise RunFailed(
            f"The weights in {run.weights} give outputs that are not finite. Try an earlier checkpoint."
        )
    return conclude(config.method, run.step, len(encoded), measures, notes)
