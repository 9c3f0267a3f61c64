"""A workload on Burnish, through its public API and with its default engine settings."""

import json
from pathlib import Path
from typing import Any

import workloads as spec
from workloads import Step, Workload

import burnish


def grpo(workload: Workload, seed: int, output: Path) -> list[Step]:
    burnish.train(
        "quickstart",
        model=spec.MODEL,
        data={"eval": None, "system_prompt": workload.system_prompt},
        output=output,
        device="cpu",
        seed=seed,
        steps=workload.steps,
        lora={"rank": spec.RANK, "alpha": spec.ALPHA},
        optimizer={"lr": spec.LR, "schedule": "linear"},
        prompts_per_step=spec.PROMPTS,
        group_size=spec.GROUP,
        max_new_tokens=workload.max_new_tokens,
        beta=workload.beta,
    )
    return [
        Step(
            total=record["step_time"],
            sample=record["time/sample"],
            reference=record.get("time/reference", 0.0),
            completion_tokens=round(record["completions/mean_length"] * spec.PROMPTS * spec.GROUP),
        )
        for record in _records(output)
    ]


def dpo(workload: Workload, seed: int, output: Path) -> list[Step]:
    burnish.train(
        {
            "method": "dpo",
            "model": spec.MODEL,
            "data": {"train": spec.preference_pairs(workload.steps)},
            "output": output,
            "device": "cpu",
            "seed": seed,
            "steps": workload.steps,
            "lora": {"rank": spec.RANK, "alpha": spec.ALPHA},
            "optimizer": {"lr": spec.DPO_LR},
            "batch_size": spec.PAIRS,
            "max_length": spec.MAX_LENGTH,
            "beta": workload.beta,
        }
    )
    return [Step(record["step_time"], 0.0, record["time/reference"], 0) for record in _records(output)]


def _records(output: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
