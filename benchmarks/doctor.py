"""Times `burnish doctor` and `burnish report` as whole processes, on made-up GRPO logs of 27 metrics."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_NAMES = [
    *(f"clip_ratio/{name}" for name in ("high_max", "high_mean", "low_mean", "low_min", "region_mean")),
    *(f"completions/{size}{kind}_length" for size in ("max", "mean", "min") for kind in ("", "_terminated")),
    *(f"rewards/{name}/{part}" for name in ("correct", "format") for part in ("mean", "std")),
    *(
        "completions/clipped_ratio",
        "entropy",
        "frac_reward_zero_std",
        "grad_norm",
        "kl",
        "loss",
        "reward_std",
    ),
]


def write_log(path: Path, steps: int) -> None:
    rng = random.Random(0)
    history = [
        {name: rng.random() / 4 for name in _NAMES}
        | {"step": step, "epoch": step / steps, "num_tokens": 9000 * step}
        | {"learning_rate": 1e-5 * (1 - (step - 1) / steps), "reward": step / steps + rng.random()}
        for step in range(1, steps + 1)
    ]
    path.write_text(json.dumps({"log_history": history, "max_steps": steps}, indent=2))


def measure(*arguments: object) -> tuple[float, float]:
    """Seconds and peak GB."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "burnish", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"burnish {arguments[0]} failed")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    print("| Steps | Log (MB) | Command | Median of 3 (s) | Peak (GB) |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        log, page = Path(folder, "trainer_state.json"), Path(folder, "report.html")
        for steps in (250, 100_000):
            # In a process of its own, since a child's peak starts at its parent's.
            subprocess.run([sys.executable, __file__, log, str(steps)], check=True)
            for command in (["doctor", log], ["report", log, "-o", page]):
                seconds, peaks = zip(*(measure(*command) for _ in range(3)), strict=True)
                cells = f"{statistics.median(seconds):.2f} | {max(peaks):.2f}"
                print(
                    f"| {steps:,} | {log.stat().st_size / 1e6:.1f} | `{command[0]}` | {cells} |", flush=True
                )


if __name__ == "__main__":
    write_log(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()
