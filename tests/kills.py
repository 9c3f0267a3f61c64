"""Kills runs at random moments, resumes them, and compares what they leave with an unbroken run's.

python tests/kills.py --kills 120
"""

import argparse
import gc
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import jobs
import tiny
import torch

import burnish
import burnish.training.job  # once, so that each attempt starts at once

CHANGES = [
    ("grpo", {}),
    ("dpo", {"lora": None, "log_every": 3}),
    ("sft", {"save_every": 2}),
    ("grpo", {"lora": None, "updates_per_rollout": 2}),
    ("dpo", {}),
    (
        "grpo",
        {"environment": {"use": jobs.Echo, "max_turns": 1}, "prompts_per_step": 1, "max_new_tokens": 20},
    ),
    ("sft", {"lora": None, "eval_every": None}),
]


def attempt(settings, seconds=None, number=signal.SIGKILL):
    """Train in a process of its own, and signal it after `seconds`. Returns whether it had finished."""
    if not (child := os.fork()):
        status = 0
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            burnish.train(settings)
        except (KeyboardInterrupt, SystemExit):
            status = 130
        except BaseException:
            traceback.print_exc()
            status = 1
        os._exit(status)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, number)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == 1:
        sys.exit(f"An attempt failed in {settings['output']}")
    return status == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    gc.freeze()  # or each fork copies all that is imported, to look for garbage in it
    rng, kills, runs = random.Random(options.seed), Counter(), 0
    with tempfile.TemporaryDirectory() as name:
        folder, unbroken = Path(name), {}
        model = tiny.save_model(folder / "model", "llama", eos_token_id=tiny.MANY_STOPS)
        common = {"steps": 6, "save_every": 1, "keep_checkpoints": 1, "display": "none"}
        common["engine"] = {"matmul": "torch"}  # or two runs might choose differently
        while kills["all"] < options.kills or runs < 3:
            method, changes = CHANGES[kind := runs % len(CHANGES)]
            output = folder / f"run-{runs}"
            settings = jobs.job(method, model, output, **common | changes)
            if kind not in unbroken:
                started = time.monotonic()
                burnish.train(settings, output=folder / f"unbroken-{kind}")
                unbroken[kind] = jobs.outcome(folder / f"unbroken-{kind}"), time.monotonic() - started
            expected, seconds = unbroken[kind]
            for _ in range(8):
                number = rng.choice([signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGINT])
                if attempt(settings, rng.uniform(0, 0.8 * seconds), number):
                    break
                kills.update(["all", number.name, *["while writing"] * any(output.glob(".partial-*"))])
            attempt(settings)
            found = jobs.outcome(output)
            if parts := [part for part in expected if found[part] != expected[part]]:
                sys.exit(f"{method} with {changes} diverged in: {', '.join(parts)}")
            runs += 1
    print(f"No divergence in {runs} runs. Kills: {dict(kills)}")


if __name__ == "__main__":
    main()
