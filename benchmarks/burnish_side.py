"""A workload on Burnish, through its public API. Its matrix products are counted on the way."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import turns
import workloads as spec
from workloads import Step, Workload

import burnish
from burnish.core.metrics import Stopwatch
from burnish.model.engines.fast import FastEngine
from burnish.model.head import Head
from burnish.model.kernels.matmul import MATMULS


class InTurn:
    """A callback that waits before each step. A step's time leaves out what callbacks take."""

    def on_start(self, run: Any) -> None:
        turns.wait()

    def on_step(self, run: Any, record: Any) -> None:
        if run.step < run.total_steps:
            turns.wait()


def grpo(workload: Workload, seed: int, output: Path) -> list[Step]:
    settings = {
        "data": {"eval": None, "system_prompt": workload.system_prompt},
        "optimizer": {"lr": spec.LR, "schedule": "linear"},
        "prompts_per_step": spec.PROMPTS,
        "group_size": spec.GROUP,
        "max_new_tokens": workload.max_new_tokens,
        "save_every": spec.MARKS[0],
        "keep_checkpoints": None,
    }
    return _train("quickstart", settings, workload, seed, output)


def dpo(workload: Workload, seed: int, output: Path) -> list[Step]:
    config = {"method": "dpo", "data": {"train": spec.preference_pairs(workload.steps)}}
    settings = {"optimizer": {"lr": spec.DPO_LR}, "batch_size": spec.PAIRS, "max_length": spec.MAX_LENGTH}
    return _train(config, settings, workload, seed, output)


def _train(config: Any, settings: dict[str, Any], workload: Workload, seed: int, output: Path) -> list[Step]:
    with _counting() as flops:
        burnish.train(
            config,
            model=workload.model,
            output=output,
            device="cpu",
            seed=seed,
            steps=workload.steps,
            lora={"rank": spec.RANK, "alpha": spec.ALPHA, "targets": workload.lora_targets},
            beta=workload.beta,
            engine=workload.engine,
            callbacks=[InTurn()],
            **settings,
        )
    records = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return [
        Step(
            total=record["step_time"],
            sample=record.get("time/sample", 0.0),
            reference=record.get("time/reference", 0.0),
            completion_tokens=round(record.get("completions/mean_length", 0) * spec.PROMPTS * spec.GROUP),
            flops={} if workload.engine.get("checkpointing") else counts,  # recomputing is no useful work
        )
        for record, counts in zip(records, flops, strict=False)
    ]


@contextmanager
def _counting() -> Iterator[list[dict[str, float]]]:
    """The operations of each step, by phase. Attention and LoRA's small products are left out."""
    steps: list[dict[str, float]] = [{}]
    total, timed, hidden, logits = Counter[str](), Stopwatch.phase, FastEngine.hidden, Head.logits

    def counted(linear: Any, x: Any, *operands: Any) -> Any:
        y = linear(x, *operands)
        total["flops"] += 2 * x.numel() * y.shape[-1] * (not torch.is_inference_mode_enabled())
        return y

    # Sampling has products of its own, so it is counted by its tokens.
    def counted_body(engine: FastEngine, tokens: Any, *rest: Any) -> Any:
        if torch.is_inference_mode_enabled():
            total["flops"] += 2 * len(tokens) * weights(engine)
        return hidden(engine, tokens, *rest)

    def counted_head(head: Head, rows: Any) -> Any:
        total["flops"] += 2 * len(rows) * head.linear.weight.numel()
        return logits(head, rows)

    weights = cache(lambda engine: sum(linear.weight.numel() for linear in engine._linears))

    @contextmanager
    def phase(clock: Stopwatch, name: str) -> Iterator[None]:
        total.clear()
        with timed(clock, name):
            yield
        steps[-1][name] = total["flops"]
        if name == "gradient":
            steps.append({})

    matmuls = {name: replace(each, linear=partial(counted, each.linear)) for name, each in MATMULS.items()}
    with (
        patch.dict(MATMULS, matmuls),
        patch.object(FastEngine, "hidden", counted_body),
        patch.object(Head, "logits", counted_head),
        patch.object(Stopwatch, "phase", phase),
    ):
        yield steps
