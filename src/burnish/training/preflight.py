"""`burnish check`: the first batches of a run, with their gradients and with no update."""

import math
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from burnish.config.schema import Config
from burnish.core.sequences import Replies
from burnish.data.order import Batches, encode_held_out
from burnish.data.prompts import Prompt
from burnish.data.template import Template
from burnish.doctor.findings import Finding
from burnish.doctor.live import findings_so_far
from burnish.doctor.preflight import Preflight, judge_finding
from burnish.errors import shortened
from burnish.logs import records
from burnish.logs.display import Display
from burnish.logs.run_folder import RunFolder
from burnish.methods.base import Method, TrainingBatch
from burnish.methods.rollouts import ScoredRollouts
from burnish.model.loading.in_memory import LoadedModel
from burnish.model.loading.source import open_source
from burnish.rewards.base import Batch, TrainerState, joined
from burnish.rewards.judge_trial import try_judge
from burnish.rewards.suite import RewardSuite
from burnish.training.build import Setup, computing
from burnish.training.callbacks.monitor import Monitor
from burnish.training.inputs import Inputs
from burnish.training.introduction import introduce, marked
from burnish.training.memory import memory_metrics
from burnish.training.plugin_state import PluginState

_ROWS = 12  # with 8 completions each, a reward that fires one time in 20 is then missed one time in 100
_PATIENCE = 120  # seconds, after which no further batch is begun


def try_first_batches(
    config: Config,
    inputs: Inputs,
    folder: RunFolder,
    display: Display,
    loaded: LoadedModel | None,
    tokenizer: Any,
) -> Preflight:
    plugins = PluginState(replace(inputs.code, callbacks=[]).objects())
    with computing(folder.path), plugins.preserved(), ExitStack() as stack:
        source = loaded.source() if loaded else open_source(config.model, None, tokenizer, config.quantize)
        setup = Setup(config, source, display, inputs.rows)
        stack.callback(setup.close)
        batches = Batches(inputs.rows, setup.encoder, config.seed, None, display)
        held_out = encode_held_out(inputs.eval_rows, setup.encoder, display)
        total, size = config.total_steps(batches.size), config.rows_per_batch
        method = setup.method(inputs.code, None, total, loaded=loaded)
        learner, policy = method.parts.learner, method.parts.learner.policy
        introduce(config, total, policy, setup.template, batches, display, shows_row=False)
        monitor = Monitor(folder.settings, total, "loss" in inputs.code.plugins, display.warn)

        tried: list[records.Record] = []
        sampled: list[ScoredRollouts] = []
        for number in range(max(2, math.ceil(_ROWS / size))):
            if sum(record["step_time"] for record in tried) > _PATIENCE:
                break
            display.note(f"Trying batch {number + 1}.", "dim")
            started, rows = time.perf_counter(), batches.take(number, size)
            method.prepare([], [rows], None)
            batch = method.collect(rows, TrainerState(number * config.updates_per_batch, total))
            metrics = batch.metrics | learner.forward_backward(batch.sequences, method.loss, **batch.inputs)
            sampled += [batch.rollouts] if batch.rollouts and config.trains_on_rewards else []
            monitor.check_batch(number + 1, batch, metrics)
            norm = learner.step(lr=0.0)["grad_norm"]  # it moves nothing, and takes its memory
            method.parts.rollouts.update_weights(learner)
            tried.append(
                metrics | {"step": number + 1, "grad_norm": norm, "step_time": time.perf_counter() - started}
            )
        example = _example(setup.template, batch)
        answer_seconds = (
            _try_answers(method, setup.questions(inputs.questions), display) if config.rewards else 0
        )
        evaluations = 2 + (total // config.eval_every if config.eval_every else 0)
        completions = total // config.updates_per_batch * size * config.sequences_per_row
        judges, doubts = _try_judges(inputs.code.rewards, sampled, completions + evaluations * len(held_out))

    mean, memory = records.merge(tried), memory_metrics(policy.device)
    seconds = _step_seconds(config, tried)
    # A held-out row takes no gradient and, in GRPO, one completion.
    row_seconds = mean.get("time/sample", seconds / 3) / size / max(config.sequences_per_row / 2, 1)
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
        total_seconds=total * seconds + evaluations * (len(held_out) * row_seconds + answer_seconds),
        findings=findings_so_far(tried, config.method, {"settings": folder.settings}, "before") + doubts,
        judges=judges,
    )


def _try_judges(
    rewards: RewardSuite, sampled: list[ScoredRollouts], total: int
) -> tuple[dict[str, dict[str, float]], list[Finding]]:
    """`total` is the number of completions in the whole run."""
    batch, results, findings = joined([each.batch for each in sampled]) if sampled else Batch([]), {}, []
    truth = [
        score for name in rewards.graders[:1] for each in sampled for score in each.scores.by_reward[name]
    ]
    for judge in rewards.judges if sampled else ():
        shares = try_judge(judge, batch.completions, truth)
        results[judge.name] = {test: share.value for test, share in shares.items()} | {
            key.replace("_", " "): batch.counts.get(f"rewards/{judge.name}/{key}", 0)
            * total
            / len(batch.completions)
            for key in ("requests", "prompt_tokens", "completion_tokens")
        }
        findings += [judge_finding(judge.name, test, s.value, s.pairs) for test, s in shares.items()]
    return results, list(filter(None, findings))


def _try_answers(method: Method[Any, Any], questions: list[Prompt], display: Display) -> float:
    """For a method whose rewards only measure. Returns the seconds that all the questions would take."""
    if not questions:
        return 0
    started, tried = time.perf_counter(), questions[:_ROWS]
    result = method.answer(tried, TrainerState())
    for warning in result.warnings:
        display.warn(warning)
    display.answers({"reply": result.samples[0]}, result.samples[0]["reference"])
    return (time.perf_counter() - started) * len(questions) / len(tried)


def _step_seconds(config: Config, tried: list[records.Record]) -> float:
    """Further updates on a rollout cost only their gradient. The first batch pays for warming up."""
    again, settled = getattr(config, "updates_per_rollout", 1) - 1, tried[1:] or tried
    return (
        statistics.fmean(r["step_time"] + again * r["time/gradient"] for r in settled)
        / config.updates_per_batch
    )


def _example(template: Template, batch: TrainingBatch) -> str:
    if isinstance(row := batch.sequences[0], Replies):
        sides = [marked(template, reply[-1]) for reply in row.replies]
        return sides[0] if len(sides) == 1 else f"Chosen:\n{sides[0]}\n\nRejected:\n{sides[1]}"
    assert batch.rollouts is not None
    # An episode may have failed to start.
    return marked(template, max(batch.rollouts.trajectories, key=lambda each: bool(each.tokens)).sequence)
