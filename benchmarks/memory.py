"""How Burnish's memory grows with the batch, with the steps and with long sequences."""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from workloads import LONG_SYSTEM_PROMPT

import burnish


def letters(completion: str) -> int:
    return sum(map(ord, completion))


# A prompt of 800 tokens. At this temperature the model seldom finds its stop token.
_LONG = {
    "data.system_prompt": " ".join([LONG_SYSTEM_PROMPT] * 4)[:3760],
    "prompts_per_step": 1,
    "group_size": 4,
    "max_new_tokens": 1200,
    "temperature": 2.5,
    "beta": 0.04,
    "steps": 1,
}
CASES: dict[str, dict[str, Any]] = {
    "4-prompts": {"prompts_per_step": 4, "steps": 3, "beta": 0.04},
    "40-prompts": {"prompts_per_step": 40, "steps": 2, "beta": 0.04},
    "1000-steps": {
        "data.chat": False,
        "rewards": [letters],
        "prompts_per_step": 1,
        "group_size": 2,
        "max_new_tokens": 4,
        "optimizer.lr": 1e-5,
        "steps": 1000,
    },
    "long": _LONG,
    "long-checkpointed": _LONG | {"engine.checkpointing": True},
}


def measure(settings: dict[str, Any]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        common = {
            "data.eval": None,
            "device": "cpu",
            "display": "none",
            "max_wasted_steps": None,
            "save_every": 100,
        }
        run = burnish.train("quickstart", output=folder, **common | settings)
        return [json.loads(line) for line in (run.output / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    print(
        "| Case | Tokens a step | Longest completion | Step (s) | Peak after a fifth of the steps (GB) | "
        "At the end |"
    )
    print("|---|---|---|---|---|---|")
    for name in parser.parse_args().cases or CASES:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            records = process.submit(measure, CASES[name]).result()
        early, last = (
            record["memory_peak_mb"] * 2**20 / 1e9 for record in (records[len(records) // 5], records[-1])
        )
        tokens, longest = (
            records[-1]["num_tokens"] / len(records),
            max(r["completions/max_length"] for r in records),
        )
        seconds = sum(record["step_time"] for record in records) / len(records)
        print(
            f"| {name} | {tokens:,.0f} | {longest:,} | {seconds:.1f} | {early:.2f} | {last:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
