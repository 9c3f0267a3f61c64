"""Burnish beside tuned TRL, or beside another checkout of itself.

docs/benchmarks.md gives the method and the current figures.
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from shapes import SHAPES
from turns import run_in_turns
from workloads import LEAN, MODEL, PREFERENCES, WORKLOADS, Workload

Measurement = dict[str, Any]
PHASES = ("sample", "reference", "gradient")
COLUMNS = ("Workload", "Trainer", "Step (s)", "Sample", "Reference", "Update", "Tokens", "Peak (GB)", "Speed")


class Side(NamedTuple):
    trainer: str
    workload: Workload
    checkout: Path = Path(__file__).resolve().parents[1]  # its own benchmarks/ runs, on its own src/

    def command(self, seed: int, folder: Path) -> tuple[list[str], dict[str, str]]:
        # Without the defaults, since an older checkout may not have those fields.
        changed = {
            name: value
            for name, value in asdict(self.workload).items()
            if value != getattr(Workload, name, ...)
        }
        script, settings = self.checkout / "benchmarks/measure.py", json.dumps(changed)
        path = os.pathsep.join(filter(None, [str(self.checkout / "src"), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": path, "BURNISH_BENCH_PAIRS": str(PREFERENCES)}
        return [sys.executable, str(script), self.trainer, settings, str(seed), str(folder)], variables


def measure(sides: list[Side], seed: int) -> list[Measurement]:
    """Each trainer's result. They take their steps in turn."""
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name, str(index)) for index in range(len(sides))]
        if (shape := SHAPES.get(sides[0].workload.model)) is not None:
            model = shape.save(Path(name, "model"), tokenizer=MODEL)
            sides = [side._replace(workload=replace(side.workload, model=model)) for side in sides]
        run_in_turns([side.command(seed, folder) for side, folder in zip(sides, folders, strict=True)])
        return [json.loads((folder / "result.json").read_text()) for folder in folders]


def figures(result: Measurement) -> dict[str, float]:
    """One run's means over its steps."""
    steps = result["steps"]
    means = {
        key: sum(step[key] for step in steps) / len(steps)
        for key in ("total", "sample", "reference", "completion_tokens")
    }
    means["gradient"] = means["total"] - means["sample"] - means["reference"]
    flops = {phase: sum(step["flops"].get(phase, 0) for step in steps) / len(steps) for phase in PHASES}
    flops["total"] = sum(flops.values())
    shares = {
        f"{key}/share": count / (means[key] or 1) / result["peak_flops"] for key, count in flops.items()
    }
    return means | shares | {"wall": result["wall"], "gigabytes": result["peak_bytes"] / 1e9}


def cost(workload: Workload, run: dict[str, float]) -> float:
    """What is compared. Where nothing is sampled, both trainers do the same work in a step."""
    return run["wall"] if workload.whole_run else run["total"] / (run["completion_tokens"] or 1)


def table_row(label: str, workload: Workload, results: list[Measurement], peers: list[Measurement]) -> str:
    """Medians, but the highest peak. Each run is compared with the peer's run beside it."""
    runs = list(map(figures, results))
    middle = {key: median(run[key] for run in runs) for key in runs[0]}
    cells = [
        f"{middle[key]:.1f}" * bool(middle[key])
        + f" ({middle[f'{key}/share']:.0%})" * bool(middle[f"{key}/share"])
        for key in ("total", *PHASES)
    ]
    ratios = [
        cost(workload, figures(peer)) / cost(workload, run) for run, peer in zip(runs, peers, strict=False)
    ]
    cells += [
        f"{middle['completion_tokens']:,.0f}" * bool(middle["completion_tokens"]),
        f"{max(run['gigabytes'] for run in runs):.1f}",
        f"**{median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else "",
    ]
    return f"| {label} | {' | '.join(cells)} |"


def compare(
    name: str, workload: Workload, seeds: list[int], records: list[Measurement], checkout: Path | None
) -> list[str]:
    """Whole runs are repeated for each seed. Otherwise, each step counts as a run.

    The peer is the other `checkout`, if there is one, and otherwise TRL.
    """
    peer = f"Burnish in {checkout}" if checkout else "TRL"
    sides = {
        "Burnish": Side("burnish", workload),
        peer: Side("burnish", workload, checkout) if checkout else Side("trl", workload),
    }
    if workload.whole_run:
        runs = [[measure([side], seed)[0] for side in sides.values()] for seed in seeds]
        results = dict(zip(sides, map(list, zip(*runs, strict=True)), strict=True))
    else:
        if not checkout:
            sides["Burnish, least memory"] = Side("burnish", replace(workload, engine=LEAN))
        results = {
            label: [result | {"steps": [step]} for step in result["steps"]]
            for label, result in zip(sides, measure(list(sides.values()), seeds[0]), strict=True)
        }
    peak = max(run["peak_flops"] for runs in results.values() for run in runs)  # noise only lowers it
    results = {label: [run | {"peak_flops": peak} for run in runs] for label, runs in results.items()}
    records += [{"workload": name, "trainer": label, **run} for label in sides for run in results[label]]
    peers = results.pop(peer)
    rows = [table_row(f"`{name}` | {label}", workload, runs, peers) for label, runs in results.items()]
    return [*rows, table_row(f"`{name}` | {peer}", workload, peers, [])]


def other_checkout(name: str) -> Path:
    folder = Path(name).resolve()
    for file in ("benchmarks/measure.py", "benchmarks/burnish_side.py", "src/burnish/__init__.py"):
        if not (folder / file).is_file():
            raise argparse.ArgumentTypeError(f"{name} is not a checkout of Burnish: it has no {file}")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of quickstart's runs")
    parser.add_argument("--steps", type=int, help="in place of each workload's own")
    parser.add_argument("--save", type=Path, metavar="FILE.json", help="every run's figures, for curves.py")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--against-checkout",
        type=other_checkout,
        metavar="PATH",
        help="compare with the Burnish in this folder, and leave TRL out",
    )
    instead.add_argument(
        "--tune", type=int, nargs="+", metavar="SIZE", help="time TRL alone, at these micro-batch sizes"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])  # before any clock starts
    trainers = () if options.against_checkout else ("burnish", "trl")
    print(", ".join(f"{name} {version(name)}" for name in (*trainers, "torch", "transformers")) + "\n")
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}", flush=True)
    records: list[Measurement] = []
    for name in options.workloads or WORKLOADS:
        workload = replace(WORKLOADS[name], steps=options.steps or WORKLOADS[name].steps)
        if workload.method == "dpo" and not PREFERENCES.is_file():
            print("dpo is not run. Set BURNISH_BENCH_PAIRS to hh-rlhf's harmless-base test.jsonl")
        elif options.tune:
            for size in options.tune:
                trial = replace(workload, trl_micro_batch=size, steps=options.steps or 2, whole_run=False)
                results = measure([Side("trl", trial)], options.seeds[0])
                print(table_row(f"`{name}` | TRL at {size}", trial, results, []), flush=True)
        else:
            rows = compare(name, workload, options.seeds, records, options.against_checkout)
            print(*rows, sep="\n", flush=True)
            if options.save:
                options.save.write_text(json.dumps(records))
    if records:
        peak = median(record["peak_flops"] for record in records) / 1e9
        print(f"\nIn brackets: the share of the matrix-product peak, which was {peak:.0f} GFLOPS.")


if __name__ == "__main__":
    main()
