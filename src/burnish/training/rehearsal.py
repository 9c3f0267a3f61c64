"""`burnish check`: the first batches of a run, with their gradients and with no update."""

import math
import statistics
import time
from typing import Any

import torch

from burnish.config.schema import Config
from burnish.data.order import Batches, encode_held_out
from burnish.data.row import Row
from burnish.data.rows import Rows
from burnish.data.targets import Written
from burnish.data.template import Template
from burnish.doctor.live import findings_so_far
from burnish.doctor.preflight import Preflight
from burnish.errors import shortened
from burnish.logs import records
from burnish.logs.display import Display
from burnish.logs.run_folder import RunFolder
from burnish.methods.base import Outcome
from burnish.methods.grpo_objective import as_example
from burnish.rewards.base import TrainerState
from burnish.rewards.suite import RewardSuite
from burnish.training import setup
from burnish.training.memory import memory_metrics
from burnish.training.optimizer import Optimizer
from burnish.training.run import introduce, marked, open_model
from burnish.training.watch import Watch

_ROWS = 12  # with 8 completions each, a reward that fires one time in 20 is then missed one time in 100
_PATIENCE = 120  # seconds, after which no further batch is begun


def rehearse(
    config: Config,
    rows: Rows,
    eval_rows: list[Row],
    rewards: RewardSuite,
    folder: RunFolder,
    display: Display,
) -> Preflight:
    with setup.computing(folder.path):
        source, template = open_model(config, rows, {}, display)
        encode = setup.make_encoder(config, source, template, display)
        batches = Batches(rows, encode, config.seed, None, display)
        held_out = encode_held_out(eval_rows, encode, display)
        total, size = config.total_steps(batches.size), config.rows_per_batch
        for warning in rewards.start(config, None):
            display.warn(warning)
        policy = setup.load_policy(config, source, {}, display)
        introduce(config, policy, template, batches, display, example=False)
        method = setup.make_method(config, policy, template, rewards)
        optimizer = Optimizer(policy.parameters, config.optimizer)
        watch = Watch(config, total, [], display.warn)

        tried: list[records.Record] = []
        for number in range(max(2, math.ceil(_ROWS / size))):
            if sum(record["step_time"] for record in tried) > _PATIENCE:
                break
            display.note(f"Trying batch {number + 1}.", "dim")
            started, batch = time.perf_counter(), batches.take(number, size)
            method.prepare([batch], None, lambda _: None)
            outcome = method.backward(batch, TrainerState(number * config.updates_per_rollout, total))
            watch.before_update(number + 1, outcome)
            norm = optimizer.step(0.0)  # it moves nothing, and takes its memory
            own = {"step": number + 1, "grad_norm": norm, "step_time": time.perf_counter() - started}
            tried.append(outcome.metrics | own)
            example = _example(template, batch[0], outcome)

    mean, memory = records.merge(tried), memory_metrics(policy.device)
    seconds = _step_seconds(config, tried)
    evaluations = 2 + (total // config.eval_every if config.eval_every else 0)
    # A held-out row takes no gradient and, in GRPO, one completion.
    row_seconds = (
        mean.get("time/sample", seconds / 3) / size / (config.group_size / 2 if "reward" in mean else 1)
    )
    is_gpu = policy.device != torch.device("cpu")
    return Preflight(
        rows=batches.size,
        steps=total,
        example=shortened(example, 3000),
        batches=len(tried),
        cut_off_share=mean.get("completions/clipped_ratio"),
        tied_share=mean.get("frac_reward_zero_std"),
        rewards={name: mean[f"rewards/{name}/mean"] for name in records.reward_names(mean)},
        peak_memory_mb=(is_gpu and memory["gpu_mem_peak_mb"]) or memory["memory_peak_mb"] or 0,
        step_seconds=seconds,
        total_seconds=total * seconds + evaluations * len(held_out) * row_seconds,
        findings=findings_so_far(tried, config.method, {"settings": dict(config)}, "before"),
    )


def _step_seconds(config: Config, tried: list[records.Record]) -> float:
    """Further updates on a rollout cost only their gradient. The first batch pays for warming up."""
    again, settled = config.updates_per_rollout - 1, tried[1:] or tried
    return statistics.fmean(r["step_time"] + again * r["time/gradient"] for r in settled) / (again + 1)


def _example(template: Template, row: Any, outcome: Outcome) -> str:
    if isinstance(row, Written):
        sides = [marked(template, reply[-1].ids, reply[-1].scored) for reply in row.replies]
        return sides[0] if len(sides) == 1 else f"Chosen:\n{sides[0]}\n\nRejected:\n{sides[1]}"
    assert outcome.rollout is not None
    pairs = zip(outcome.rollout.prompts, outcome.rollout.completions, strict=True)
    prompt, completion = max(pairs, key=lambda pair: bool(pair[1].ids))  # an episode may have failed to start
    example = as_example(prompt.ids, completion)
    return marked(template, example.ids, example.scored)
