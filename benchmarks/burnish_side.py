"""A workload on Burnish, through its public API, so that it runs on any release."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import turns
import workloads as spec
from workloads import Step, Workload

import burnish

IS_THIS_CHECKOUT = Path(burnish.__file__).resolve().is_relative_to(Path(__file__).resolve().parents[1])


class InTurn:
    """A callback that waits before each step. A step's time leaves out what callbacks take."""

    def on_start(self, run: Any) -> None:
        turns.wait()

    def on_step(self, run: Any, record: Any) -> None:
        if run.step < run.total_steps:
            turns.wait()


def grpo(workload: Workload, seed: int, output: Path) -> list[Step]:
    settings = {
        "optimizer": {"lr": spec.LR, "schedule": "linear"},
        "beta": workload.beta,
        "prompts_per_step": workload.prompts,
        "group_size": spec.GROUP,
        "max_new_tokens": workload.max_new_tokens,
        "save_every": spec.MARKS[0],
        "keep_checkpoints": None,
    }
    if workload.data:
        config = {"data": {"train": spec.maths_problems(workload)}, "rewards": [spec.last_number]}
        return _train(config, settings, workload, seed, output)
    settings["data"] = {"eval": None, "system_prompt": workload.system_prompt}
    return _train("quickstart", settings, workload, seed, output)


def dpo(workload: Workload, seed: int, output: Path) -> list[Step]:
    config = {
        "method": "dpo",
        "beta": workload.beta,
        "data": {"train": spec.preference_pairs(workload.steps)},
    }
    settings = {"optimizer": {"lr": spec.DPO_LR}, "batch_size": spec.PAIRS, "max_length": spec.MAX_LENGTH}
    return _train(config, settings, workload, seed, output)


def reward(workload: Workload, seed: int, output: Path) -> list[Step]:
    config = {"method": "reward", "data": {"train": spec.preference_pairs(workload.steps)}}
    settings = {"optimizer": {"lr": spec.LR}, "batch_size": spec.PAIRS, "max_length": spec.MAX_LENGTH}
    return _train(config, settings, workload, seed, output)


def sft(workload: Workload, seed: int, output: Path) -> list[Step]:
    config = {"method": "sft", "data": {"train": spec.examples(workload.steps)}}
    return _train(config, {"optimizer": {"lr": spec.LR}, "batch_size": spec.EXAMPLES}, workload, seed, output)


def _train(config: Any, settings: dict[str, Any], workload: Workload, seed: int, output: Path) -> list[Step]:
    with ExitStack() as stack:
        flops: list[dict[str, float]] = [{}] * workload.steps
        if IS_THIS_CHECKOUT and not workload.engine.get("checkpointing"):  # recomputing is no useful work
            from flops import counting

            flops = stack.enter_context(counting())
        if hasattr(burnish, "Learner"):
            settings["callbacks"] = [InTurn()]
        else:  # the first release has no callbacks
            from burnish.training.loop import Trainer

            take = Trainer._take_step
            stack.enter_context(
                patch.object(Trainer, "_take_step", lambda *call: turns.wait() or take(*call))
            )
        burnish.train(
            config,
            model=workload.model,
            output=output,
            device="cpu",
            dtype=workload.dtype,
            seed=seed,
            steps=workload.steps,
            lora={"rank": spec.RANK, "alpha": spec.ALPHA, "targets": workload.lora_targets},
            engine=workload.engine,
            **settings,
        )
    records = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return [
        Step(
            total=record["step_time"],
            sample=record.get("time/sample", 0.0),
            reference=record.get("time/reference", 0.0),
            completion_tokens=round(record.get("completions/mean_length", 0) * workload.prompts * spec.GROUP),
            flops=counts,
        )
        for record, counts in zip(records, flops, strict=False)
    ]
