"""Burnish and tuned TRL side by side. docs/benchmarks.md gives the method and the current figures."""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from workloads import MODEL, PREFERENCES, WORKLOADS, Workload

Measurement = dict[str, Any]


def measure(trainer: str, workload: Workload, seed: int) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(__file__).with_name("measure.py")
        command = [sys.executable, str(script), trainer, json.dumps(asdict(workload)), str(seed), folder]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{trainer} failed:\n{process.stdout}{process.stderr}")
        return json.loads((Path(folder) / "result.json").read_text())


def per_step(result: Measurement, key: str) -> float:
    return sum(step[key] for step in result["steps"]) / len(result["steps"])


def per_token(result: Measurement) -> float:
    """Where nothing is sampled, both trainers do the same work, and this is the time per step."""
    return per_step(result, "total") / (per_step(result, "completion_tokens") or 1)


def table_row(label: str, result: Measurement) -> str:
    total, sample, reference = (per_step(result, key) for key in ("total", "sample", "reference"))
    tokens = per_step(result, "completion_tokens")
    cells = [
        *(f"{seconds:.1f}" for seconds in (total, sample, reference, total - sample - reference)),
        f"{tokens:.0f}" if tokens else "",
        f"{1000 * per_token(result):.1f}" if tokens else "",
        f"{result['wall']:.0f}",
        f"{result['peak_bytes'] / 1e9:.1f}",
        f"{result['accuracy']:.2f}" if "accuracy" in result else "",
    ]
    return f"| {label} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="in place of each workload's own")
    parser.add_argument(
        "--tune", type=int, nargs="+", metavar="SIZE", help="time TRL alone, at these micro-batch sizes"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])  # before any clock starts
    print(
        ", ".join(f"{name} {version(name)}" for name in ("burnish", "trl", "torch", "transformers")),
        end="\n\n",
    )
    columns = ["Run", "Step (s)", "Sample", "Reference", "Update", "Tokens a step", "ms a token", "Wall (s)"]
    columns += ["Peak (GB)", "Accuracy"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    ratios = []
    for name in options.workloads or WORKLOADS:
        workload = replace(WORKLOADS[name], steps=options.steps or WORKLOADS[name].steps)
        if workload.method == "dpo" and not PREFERENCES.is_file():
            ratios.append(f"{name}: not run. Set BURNISH_BENCH_PAIRS to hh-rlhf's harmless-base test.jsonl")
            continue
        if options.tune:
            for size in options.tune:
                trial = replace(workload, trl_micro_batch=size, steps=options.steps or 2, whole_run=False)
                print(table_row(f"`{name}`, TRL at {size}", measure("trl", trial, options.seed)), flush=True)
            continue
        ours = measure("burnish", workload, options.seed)
        print(table_row(f"`{name}`, Burnish", ours), flush=True)
        peer = measure("trl", workload, options.seed)
        print(table_row(f"`{name}`, TRL", peer), flush=True)
        unit = "completion token" if workload.method == "grpo" else "step"
        ratio = f"{name}: {per_token(peer) / per_token(ours):.1f}x TRL's speed per {unit}"
        ratios.append(
            ratio + (f", {peer['wall'] / ours['wall']:.1f}x in wall time" if workload.whole_run else "")
        )
    print("", *ratios, sep="\n")


if __name__ == "__main__":
    main()
