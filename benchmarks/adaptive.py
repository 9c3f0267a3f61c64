"""Time to a held-out accuracy with `adaptive_sampling` and without, on a task where most groups tie."""

import argparse
import random
import re
import tempfile
from statistics import fmean, median
from typing import Any

import burnish
from burnish.recipes import word_problems

TARGET, HELD_OUT = 0.7, 50


def rows(count: int, hard_share: float) -> list[dict[str, str]]:
    """The quickstart's problems. Most get numbers of five digits, which the model can seldom work with."""
    rng, made = random.Random(0), []
    for problem in word_problems.problems(1000, held_out=False):
        question, answer = problem.question, problem.answer
        if rng.random() < hard_share:
            numbers = sorted(rng.sample(range(10_000, 100_000), 2), reverse=True)
            question = re.sub(r"\d", "{}", question).format(*numbers)
            answer = word_problems.OPERATIONS[problem.sign](*numbers)
        made.append({"question": question, "answer": str(answer)})
    return made[:count]


class UntilGood:
    def on_step(self, run: Any, record: dict[str, Any]) -> None:
        self.history = [*getattr(self, "history", []), record]
        if record.get("eval_reward", 0) >= TARGET:
            run.stop()


def train(is_adaptive: bool, seed: int, steps: int, problems: list[dict[str, str]]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        burnish.train(
            {},
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            data={"train": problems, "eval": word_problems.held_out()[:HELD_OUT]},
            rewards=[word_problems.correct],
            adaptive_sampling=is_adaptive,
            prompts_per_step=8,
            max_new_tokens=32,
            optimizer={"lr": 3e-4, "schedule": "constant"},
            steps=steps,
            eval_every=4,
            max_wasted_steps=None,
            callbacks=[watcher := UntilGood()],
            seed=seed,
            output=f"{folder}/run",
            display="none",
        )
    return watcher.history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=60, help="after which a run is given up")
    parser.add_argument("--hard", type=float, default=0.85, help="the share of problems out of reach")
    parser.add_argument("--rows", type=int, default=1000, help="with few, a run takes several epochs")
    options, ratios = parser.parse_args(), []
    print(
        "| Seed | Adaptive | Steps | Seconds | Tied groups | Accuracy, every 4 steps |\n" + "|---" * 6 + "|"
    )
    for seed in options.seeds:
        seconds = []
        for is_adaptive in (False, True):
            history = train(is_adaptive, seed, options.steps, rows(options.rows, options.hard))
            seconds.append(sum(record["step_time"] for record in history))
            tied = fmean(record["frac_reward_zero_std"] for record in history)
            curve = " ".join(f"{record['eval_reward']:.2f}" for record in history if "eval_reward" in record)
            print(
                f"| {seed} | {is_adaptive} | {len(history)} | {seconds[-1]:.0f} | {tied:.0%} | {curve} |",
                flush=True,
            )
        ratios.append(seconds[0] / seconds[1])
    print(f"\nSpeed-up: {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
