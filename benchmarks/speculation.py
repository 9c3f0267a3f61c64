"""The most that exact speculation could gain on `reasoning`, by replaying one batch of real samples.

Each completion has its own random stream, so a draft is accepted if and only if it is the recorded token.
A draft is charged for its matrix products alone. Finding it, and its attention, are taken to be free.
"""

import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from workloads import GROUP, MODEL, WORKLOADS, maths_problems

import burnish
from burnish.core.sequences import Trajectory
from burnish.rollout.scheduler import Scheduler

WORKLOAD = WORKLOADS["reasoning"]


class Recording(NamedTuple):
    trajectories: list[Trajectory]
    seconds: Any  # of each decode step
    rows: Any
    cached: Any  # the tokens that its rows attend to


def record(rows: list[dict[str, Any]], **settings: Any) -> Recording:
    steps, schedulers, append = [], set(), Scheduler.append

    def timed(scheduler: Scheduler, tokens: Any) -> None:
        live = [scheduler.trajectories[row] for row in scheduler.live]
        cached = sum(len(each.prompt_tokens) + len(each.tokens) for each in live)
        steps.append((time.perf_counter(), len(set(scheduler.live.values())), cached))
        schedulers.add(scheduler)
        append(scheduler, tokens)

    with tempfile.TemporaryDirectory() as folder, patch.object(Scheduler, "append", timed):
        burnish.generate(MODEL, rows, Path(folder, "out.jsonl"), display="none", **settings)
    (scheduler,), (clock, counts, cached) = schedulers, np.array(steps).T
    return Recording(scheduler.trajectories, np.diff(clock), counts[1:], cached[1:])


def product_costs() -> tuple[float, float]:
    """The seconds of a step and of each of its rows, from short completions that end one after another."""

    def may_grow(scheduler: Scheduler, row: int) -> bool:
        return len(scheduler.trajectories[row].tokens) < 2 + row

    with patch.object(Scheduler, "_may_grow", may_grow):
        short = record([{"prompt": "Hello"}] * 32, temperature=3, data={"chat": False})
    per_row, per_step = np.polyfit(short.rows, short.seconds, 1)
    return per_step, per_row


def as_text(ids: Any) -> str:
    """One character for each token, so that `rfind` can search them."""
    return "".join(map(chr, ids))


def draft(own: str, sources: list[str], shortest: int, length: int) -> str:
    """What followed the longest ending of `own` where it was last seen."""
    for size, source in product(range(8, shortest - 1, -1), sources):
        if (start := source.rfind(own[-size:], 0, -1)) >= 0:
            return source[start + size : start + size + length]
    return ""


def replay(
    trajectories: list[Trajectory], costs: list[float], most_rows: int, shortest: int, length: int
) -> tuple[float, float]:
    """The seconds of sampling, if steps of at most `most_rows` rows draft, and the share that is accepted."""
    texts = [as_text([*each.prompt_tokens, *each.tokens]) for each in trajectories]
    ends = [len(each.prompt_tokens) + 1 for each in trajectories]
    seconds, drafted, accepted = 0.0, 0, 0
    while live := [row for row, text in enumerate(texts) if ends[row] < len(text)]:
        known = [text[:end] for text, end in zip(texts, ends, strict=True)]
        seconds += costs[0]
        for row in live:
            group = [known[row], *known[row - row % GROUP :][:GROUP]]
            guess = draft(known[row], group, shortest, length) if len(live) <= most_rows else ""
            right = max(n for n in range(len(guess) + 1) if texts[row].startswith(guess[:n], ends[row]))
            seconds += costs[1] * (1 + len(guess)) + costs[2] * ends[row]
            drafted, accepted, ends[row] = drafted + len(guess), accepted + right, ends[row] + 1 + right
    return seconds, accepted / max(drafted, 1)


if __name__ == "__main__":
    problems = [row for row in maths_problems(WORKLOAD)[: WORKLOAD.prompts] for _ in range(GROUP)]
    real, (step, row) = (
        record(problems, temperature=1, max_new_tokens=WORKLOAD.max_new_tokens),
        product_costs(),
    )
    attention = (real.seconds - step - row * real.rows).sum() / real.cached.sum()
    print(
        f"A step takes {step * 1e3:.1f} ms, a row {row * 1e3:.2f}, and a cached token {attention * 1e3:.4f}."
    )
    recorded = real.trajectories, [step, row, attention]
    plain = replay(*recorded, 0, 1, 1)[0]
    print(f"Sampling took {real.seconds.sum():.1f} s. Without drafts, the replay takes {plain:.1f}.")
    print("| Rows at most | Shortest match | Draft | Accepted | Speed-up |\n|---|---|---|---|---|")
    for most_rows, shortest, length in product((16, 64), (2, 4, 6), (1, 3)):
        seconds, share = replay(*recorded, most_rows, shortest, length)
        print(f"| {most_rows} | {shortest} | {length} | {share:.0%} | {plain / seconds:.3f}x |", flush=True)
