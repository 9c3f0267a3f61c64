"""A workload on Burnish, through its public API and with its default engine settings."""

import json
from pathlib import Path

from workloads import ALPHA, GROUP, LR, MODEL, PROMPTS, RANK, Step, Workload

import burnish


def run(workload: Workload, seed: int, output: Path) -> list[Step]:
    burnish.train(
        "quickstart",
        model=MODEL,
        data={"eval": None, "system_prompt": workload.system_prompt},
        output=output,
        device="cpu",
        seed=seed,
        steps=workload.steps,
        lora={"rank": RANK, "alpha": ALPHA},
        optimizer={"lr": LR, "schedule": "linear"},
        prompts_per_step=PROMPTS,
        group_size=GROUP,
        max_new_tokens=workload.max_new_tokens,
        beta=workload.beta,
    )
    records = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return [
        Step(
            total=record["step_time"],
            sample=record["time/sample"],
            reference=record.get("time/reference", 0.0),
            completion_tokens=round(record["completions/mean_length"] * PROMPTS * GROUP),
        )
        for record in records
    ]
