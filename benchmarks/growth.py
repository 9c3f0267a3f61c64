"""How Burnish's time and memory grow with the sequences, the batch, the model and the steps."""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import fmean
from typing import Any

from workloads import LONG_SYSTEM_PROMPT

import burnish
from burnish.recipes import word_problems


def letters(completion: str) -> int:
    return sum(map(ord, completion))


def long_prompts() -> list[dict[str, str]]:
    """About 640 tokens each, of which they share only the chat template's prefix."""
    questions = [row["question"] for row in word_problems.train()]
    return [{"question": " ".join(questions[start : start + 19])} for start in range(0, 950, 19)]


# At this temperature the model seldom finds its stop token, so completions have the length that is asked for.
BASE = {"steps": 1, "beta": 0.04, "temperature": 2.5, "rewards": [letters]}
_EPISODE = {
    "data.system_prompt": " ".join([LONG_SYSTEM_PROMPT] * 4)[:3760],  # 800 tokens with the question
    "prompts_per_step": 1,
    "group_size": 4,
    "max_new_tokens": 1200,
}
CASES: dict[str, dict[str, Any]] = {
    "base": {},
    "prompt-x10": {"data.train": long_prompts()},
    "completion-x10": {"max_new_tokens": 320},
    "group-x10": {"group_size": 80},
    "prompts-x10": {"prompts_per_step": 40},
    "360M": {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    "all-weights": {"lora": None, "optimizer.lr": 1e-6},
    "episode": _EPISODE,
    "episode-checkpointed": _EPISODE | {"engine.checkpointing": True},
    "1000-steps": {
        "data.chat": False,
        "beta": 0,
        "prompts_per_step": 1,
        "group_size": 2,
        "max_new_tokens": 4,
        "optimizer.lr": 1e-5,
        "steps": 1000,
    },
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
        run = burnish.train("quickstart", output=folder, **common | BASE | settings)
        return [json.loads(line) for line in (run.output / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    print(
        "| Case | Prompt | Completion | Step (s) | Sample | Reference | Update | Peak (GB) |\n"
        + "|---" * 8
        + "|"
    )
    for name in parser.parse_args().cases or CASES:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            records = process.submit(measure, CASES[name]).result()
        keys = "completion_length", "step_time", "time/sample", "time/reference", "time/gradient"
        length, *seconds = (fmean(record.get(key, 0) for record in records) for key in keys)
        rows = CASES[name].get("prompts_per_step", 4) * CASES[name].get("group_size", 8) * len(records)
        cells = [f"{records[-1]['num_tokens'] / rows - length:,.0f}", f"{length:,.0f}"]
        cells += [f"{value:.1f}" for value in seconds]
        marks = sorted({len(records) // 5, len(records) - 1})  # of a long run, after a fifth and at the end
        cells.append(" to ".join(f"{records[mark]['memory_peak_mb'] * 2**20 / 1e9:.2f}" for mark in marks))
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
