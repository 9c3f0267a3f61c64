"""Burnish beside tuned TRL, and beside another checkout of itself.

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
from workloads import DATA, LEAN, MODEL, WORKLOADS, Workload

Measurement = dict[str, Any]
PHASES = ("sample", "reference", "gradient")
COLUMNS = (
    "Workload",
    "Trainer",
    "Step (s)",
    "Sample",
    "Reference",
    "Update",
    "Tokens",
    "Peak (GB)",
    "Burnish's speed-up",
)


class Side(NamedTuple):
    trainer: str
    workload: Workload
    checkout: Path = Path(__file__).resolve().parents[1]  # whose src/ is measured

    def command(self, seed: int, folder: Path) -> tuple[list[str], dict[str, str]]:
        script, settings = Path(__file__).with_name("measure.py"), json.dumps(asdict(self.workload))
        path = os.pathsep.join(filter(None, [str(self.checkout / "src"), os.environ.get("PYTHONPATH")]))
        return [sys.executable, str(script), self.trainer, settings, str(seed), str(folder)], {
            "PYTHONPATH": path
        }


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
        f"{key}/share": count / (means[key] or 1) / (result["peak_flops"] or 1)
        for key, count in flops.items()
    }
    return means | shares | {"wall": result["wall"], "gigabytes": result["peak_bytes"] / 1e9}


def cost(workload: Workload, run: dict[str, float]) -> float:
    """What is compared. Where nothing is sampled, both trainers do the same work in a step."""
    return run["wall"] if workload.whole_run else run["total"] / (run["completion_tokens"] or 1)


def speed_up(workload: Workload, runs: list[dict[str, float]], peers: list[dict[str, float]]) -> str:
    """How many times as fast as its peer Burnish is. Each run is compared with the peer's run beside it."""
    pairs = list(zip(runs, peers, strict=True))
    ratios = [cost(workload, peer) / cost(workload, run) for run, peer in pairs]
    cell = f"**{median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"
    if workload.method != "grpo":
        return cell
    sampling = (
        peer["sample"] / peer["completion_tokens"] / (run["sample"] / run["completion_tokens"])
        for run, peer in pairs
    )
    return f"{cell}, sampling {median(sampling):.2f}x"


def table_row(label: str, workload: Workload, results: list[Measurement], ours: list[Measurement]) -> str:
    """Medians, but the highest peak. `ours` are Burnish's results, if these are a peer's."""
    runs = list(map(figures, results))
    middle = {key: median(run[key] for run in runs) for key in runs[0]}
    cells = [
        f"{middle[key]:.1f}" * bool(middle[key])
        + f" ({middle[f'{key}/share']:.0%})" * bool(middle[f"{key}/share"])
        for key in ("total", *PHASES)
    ]
    cells += [
        f"{middle['completion_tokens']:,.0f}" * bool(middle["completion_tokens"]),
        f"{max(run['gigabytes'] for run in runs):.2f}",
        speed_up(workload, list(map(figures, ours)), runs) if ours else "",
    ]
    return f"| {label} | {' | '.join(cells)} |"


def chosen_sides(workload: Workload, options: argparse.Namespace) -> dict[str, Side]:
    sides, checkout = {"Burnish": Side("burnish", workload)}, options.against_checkout
    if options.least_memory:
        sides["Burnish, least memory"] = Side("burnish", replace(workload, engine=LEAN))
    if options.layer:
        return sides | {"burnish.trl": Side("trl", replace(workload, library="burnish.trl"))}
    if checkout:
        sides[f"Burnish in {checkout}"] = Side("burnish", workload, checkout)
    return sides | ({"TRL": Side("trl", workload)} if options.with_trl or not checkout else {})


def compare(name: str, sides: dict[str, Side], seeds: list[int], records: list[Measurement]) -> list[str]:
    """Whole runs are repeated for each seed. Otherwise, each step counts as a run."""
    workload = sides["Burnish"].workload
    if workload.whole_run:
        runs = [[measure([side], seed)[0] for side in sides.values()] for seed in seeds]
        results = dict(zip(sides, map(list, zip(*runs, strict=True)), strict=True))
    else:
        results = {
            label: [result | {"steps": [step]} for step in result["steps"]]
            for label, result in zip(sides, measure(list(sides.values()), seeds[0]), strict=True)
        }
    peak = max(run["peak_flops"] for runs in results.values() for run in runs)  # noise only lowers it
    results = {label: [run | {"peak_flops": peak} for run in runs] for label, runs in results.items()}
    records += [{"workload": name, "trainer": label, **run} for label in sides for run in results[label]]
    return [
        table_row(f"`{name}` | {label}", workload, runs, results["Burnish"] * (label != "Burnish"))
        for label, runs in results.items()
    ]


def other_checkout(name: str) -> Path:
    folder = Path(name).resolve()
    if not (folder / "src/burnish/__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{name} is not a checkout of Burnish: it has no src/burnish")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of quickstart's runs")
    parser.add_argument("--steps", type=int, help="in place of each workload's own")
    parser.add_argument("--save", type=Path, metavar="FILE.json", help="every run's figures, for curves.py")
    parser.add_argument("--least-memory", action="store_true", help="also time Burnish's leanest settings")
    parser.add_argument("--bf16", action="store_true", help="every trainer computes in bf16, not fp32")
    parser.add_argument("--with-trl", action="store_true", help="keep TRL in, beside another checkout")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--against-checkout",
        type=other_checkout,
        metavar="PATH",
        help="compare with the Burnish in this folder, and leave TRL out",
    )
    instead.add_argument("--layer", action="store_true", help="compare with TRL's script on burnish.trl")
    instead.add_argument(
        "--tune", type=int, nargs="+", metavar="SIZE", help="time TRL alone, at these micro-batch sizes"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])  # before any clock starts
    trainers = () if options.against_checkout and not options.with_trl else ("burnish", "trl")
    print(", ".join(f"{name} {version(name)}" for name in (*trainers, "torch", "transformers")) + "\n")
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}", flush=True)
    records: list[Measurement] = []
    for name in options.workloads or WORKLOADS:
        workload = replace(WORKLOADS[name], steps=options.steps or WORKLOADS[name].steps)
        workload = replace(workload, dtype="bfloat16") if options.bf16 else workload
        if (data := DATA.get(workload.data or "")) and not data.path.is_file():
            print(f"{name} is not run. Set {data.variable} to {data.wanted}")
        elif options.tune:
            for size in options.tune:
                trial = replace(workload, trl_micro_batch=size, steps=options.steps or 2, whole_run=False)
                results = measure([Side("trl", trial)], options.seeds[0])
                print(table_row(f"`{name}` | TRL at {size}", trial, results, []), flush=True)
        else:
            rows = compare(name, chosen_sides(workload, options), options.seeds, records)
            print(*rows, sep="\n", flush=True)
            if options.save:
                options.save.write_text(json.dumps(records))
    if records:
        peak = median(record["peak_flops"] for record in records) / 1e9
        print(f"\nIn brackets: the share of the matrix-product peak, which was {peak:.0f} GFLOPS.")


if __name__ == "__main__":
    main()
