"""Compares the estimate of `burnish check --fit` with the measured peak. Each case has a process of its own.

Usage: fit.py [CASE ...]
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from shapes import SHAPES
from workloads import MODEL

from burnish.recipes import word_problems

ALL, ONCE = {"lora": None}, {"steps": 1}  # the first step makes the optimizer's state, which LoRA keeps small
GRPO = {"prompts_per_step": 2, "group_size": 8, "max_new_tokens": 32, "temperature": 1.5, "beta": 0.04}
# Each is the method, the words in a reply, and further settings. A model is one of SHAPES.
CASES: dict[str, tuple[str, int, dict[str, Any]]] = {
    "sft-nf4": ("sft", 60, {"batch_size": 4, "quantize": "nf4", **ONCE}),
    "sft-long-row": ("sft", 1100, {"batch_size": 1, "max_length": 2048, **ONCE}),
    "sft-all-weights": ("sft", 40, {"batch_size": 2, **ALL}),
    "sft-hybrid": ("sft", 100, {"batch_size": 3, "model": "qwen3.5", **ONCE}),
    "dpo": ("dpo", 40, {"batch_size": 4, **ONCE}),
    "grpo": ("grpo", 0, GRPO | ONCE),
}


def rows(method: str, words: int) -> list[dict[str, str]]:
    problems, rng = word_problems.train()[:32], random.Random(0)
    vocabulary = [word for row in problems for word in row["question"].split() if word.isalpha()]
    columns = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "grpo": []}[method]
    return [
        {"prompt": row["question"], **{name: " ".join(rng.choices(vocabulary, k=words)) for name in columns}}
        for row in problems
    ]


def letters(completion: str) -> float:
    """It seldom ties, so no completion skips the update."""
    return float(sum(map(ord, completion)))


def measure(name: str, folder: str) -> None:
    import psutil

    import burnish
    from burnish.training.memory import peak_process_bytes

    method, words, settings = CASES[name]
    config = {"method": method, "model": MODEL, "data": {"train": rows(method, words)}, "steps": 2}
    config |= {"device": "cpu", "display": "none", "output": f"{folder}/run"} | settings
    config |= {"rewards": [letters]} if method == "grpo" else {}
    if "model" in settings:
        config["model"] = SHAPES[settings["model"]].save(Path(folder, "model"), MODEL)
    memory = (psutil.virtual_memory().available + psutil.Process().memory_info().rss) / 2**30
    burnish.train(config)
    peak = peak_process_bytes() / 2**30
    fit = burnish.check(config, fit=f"{memory:.2f}GB")
    Path(folder, "result.json").write_text(json.dumps({"peak": peak, "fit": fit.as_dict()}))


def main(names: list[str]) -> None:
    print("| Case | Estimate (GB) | Measured (GB) | Error |\n|---|---|---|---|")
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, __file__, "--measure", name, folder], check=True)
            result = json.loads(Path(folder, "result.json").read_text())
        estimate, peak = result["fit"]["peak_memory_mb"] / 1024, result["peak"]
        print(f"| `{name}` | {estimate:.2f} | {peak:.2f} | {estimate / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main(sys.argv[1:])
