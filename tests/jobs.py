"""Small runs that other processes can do too. As a script, it trains each config in a JSON file."""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

import burnish
from burnish.recipes import word_problems

RANK = int(os.environ.get("RANK", 0))


def vowels(completion):
    return sum(letter in "aeiou" for letter in completion) / max(len(completion), 1)


def one_stands_out(completions, log_metric, log_extra, answer):
    """Most groups are tied, so that a rank may be left with nothing. Only some ranks log."""
    if "2" in answer:
        log_metric("twos", 2)
    log_extra("size", list(map(len, completions)))
    return [
        sum(map(ord, text)) * (gold in ("2", "42")) for text, gold in zip(completions, answer, strict=True)
    ]


def steep(logprobs):
    """Its gradient overflows float16."""
    return -100 * logprobs


def trouble(completions, trainer_state, kind):
    """From the third step on, the last rank has it, and the others are busy for a long time."""
    if trainer_state.global_step >= 2 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if not RANK:
            time.sleep(200)
        if kind == "nonsense":
            return "no numbers"
        os.kill(os.getpid(), getattr(signal, kind))
    return list(map(len, completions))


class Echo:
    def reset(self, seed):
        self.name = "even" if seed % 2 else "odd"
        return f"Task {seed % 100}."

    def step(self, action):
        return action[:5] or "Nothing.", {self.name: len(action)}, False


class HeldShare:
    """Logs how many of the base model's matrices' weights this rank has."""

    def on_step(self, run, record):
        matrices = [p for name, p in run.model.named_parameters() if p.ndim > 1 and "lora_" not in name]
        record["held"] = sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in matrices)


def job(method, model, output, **changes):
    problems = word_problems.train()[:9]
    settings = {"method": method, "model": model, "output": str(output), "device": "cpu", "steps": 4}
    # With so large an eps, a gradient that is all but 0 cannot turn rounding into a whole step.
    settings |= {"lora": {"rank": 4}, "optimizer": {"lr": 3e-3, "eps": 1e-3, "schedule": "constant"}}
    if method == "grpo":
        settings |= {"data": {"train": problems[:7], "eval": problems[7:]}, "rewards": [f"{__file__}:vowels"]}
        settings |= {"prompts_per_step": 3, "group_size": 4, "beta": 0.1}
    elif method == "distill":
        settings |= {"data": {"train": problems[:7], "eval": problems[7:]}, "prompts_per_step": 3}
    else:
        pairs = [
            {
                "prompt": row["question"],
                "chosen": f"It is {row['answer']}." * (n + 1),
                "rejected": "How many?",
            }
            for n, row in enumerate(problems)
        ]
        settings |= {"data": {"train": pairs[:7], "eval": pairs[7:]}, "batch_size": 3}
    settings |= {} if method == "reward" else {"max_new_tokens": 8}
    return settings | {"eval_every": 2, "max_wasted_steps": None} | changes


def outcome(folder):
    """All that a run leaves, but for times and memory."""

    def steady(record):
        return {key: value for key, value in record.items() if "time" not in key and "mem" not in key}

    (weights,) = (folder / "final").glob("*.safetensors")
    held_out = folder / "eval.json"
    return {
        "metrics": [steady(json.loads(line)) for line in (folder / "metrics.jsonl").read_text().splitlines()],
        "state": list(map(steady, json.loads((folder / "trainer_state.json").read_text())["log_history"])),
        "csv": [line.split(",")[:5] for line in (folder / "step_metrics.csv").read_text().splitlines()],
        "samples": (folder / "samples.jsonl").read_text(),
        "held out": held_out.is_file() and held_out.read_text(),
        "weights": weights.read_bytes(),
    }


if __name__ == "__main__":
    for config in json.loads(Path(sys.argv[1]).read_text()):
        burnish.train(config)
        gc.freeze()  # or collections walk through all that it has imported
