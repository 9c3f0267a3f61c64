"""A report on this machine's GPU: the GPU tests, then Burnish beside TRL, with a profile.

It downloads nothing. Jobs run in order of importance until the time is up, and gpu-report.md is rewritten
after each. It goes to $OUT if that is set, and to runs/ otherwise.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SHAPES = {  # width, inner width, layers, heads, key heads and vocabulary, as in Qwen2.5
    "tiny": (64, 128, 2, 4, 2, 1000),
    "0.5B": (896, 4864, 24, 14, 2, 151_936),
    "1.5B": (1536, 8960, 28, 12, 2, 151_936),
}
PROMPTS, GROUP, PAIRS, STEPS, PROMPT_TOKENS = 8, 8, 16, 4, 200
TESTS_SHARE, JOB_SHARE = 0.25, 0.2  # the most of the time that the tests, and any one job, may take
LEAST_SECONDS = 15  # no job can end in less
WARNING = re.compile(r"warning: (?!.*(truncation:|never ends a reply))")  # but not that random weights run on


@dataclass(frozen=True)
class Job:
    trainer: str  # Burnish, TRL or profile
    method: str
    shape: str
    model: str
    device: str
    tokens: int
    micro_batch: int = 0  # TRL's
    kernels: bool = True  # Burnish's

    @property
    def label(self) -> str:
        setting = f", micro-batch {self.micro_batch}" if self.micro_batch else ""
        return self.trainer + setting + ("" if self.kernels else ", engine.kernels=false")

    def __str__(self) -> str:
        return f"{self.shape} {self.method}, {self.label}"


@dataclass
class Report:
    heading: str
    tests: str = "Not run."
    results: dict[Job, dict[str, Any]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    pending: list[Job] = field(default_factory=list)

    def __str__(self) -> str:
        profiles = {job: result for job, result in self.results.items() if job.trainer == "profile"}
        parts = ["# GPU report", self.heading, "## Tests", self.tests, "## Steps", self._steps()]
        parts += [f"## Decoding {PROMPTS * GROUP} rows"]
        parts += [f"- {job.shape}: {found['decode'] * 1e3:.2f} ms a token" for job, found in profiles.items()]
        problems = self.problems + [f"- {job}: not run." for job in self.pending]
        parts += ["## Warnings, and jobs without a result", *(problems or ["None."])]
        for job, result in profiles.items():
            for name, table in result["profiles"].items():
                parts += [f"## {name}, {job.shape}", fenced(table)]
        return "\n\n".join(parts) + "\n"

    def _steps(self) -> str:
        phases = "step", "first", "sample", "reference", "gradient", "peak"
        lines = [
            f"Seconds: the median of {STEPS - 1} steps after the first. Speed is against TRL's best row.\n",
            "| Shape | Method | Trainer | Step | First | Sample | Reference | Gradient | Peak (GB) | Speed |",
            "|---" * 10 + "|",
        ]
        timed = {job: result for job, result in self.results.items() if job.trainer != "profile"}
        for job in sorted(timed, key=str):
            peers = [
                result["step"]
                for other, result in timed.items()
                if (other.trainer, other.shape, other.method) == ("TRL", job.shape, job.method)
            ]
            cells = [f"{timed[job][phase]:.2f}" if phase in timed[job] else "" for phase in phases]
            speed = f"{min(peers) / timed[job]['step']:.1f}x" if peers else ""
            lines.append(f"| {' | '.join([job.shape, job.method, job.label, *cells, speed])} |")
        return "\n".join(lines)


def fenced(text: str) -> str:
    return f"```\n{text}\n```"


def plan(options: argparse.Namespace, folder: Path) -> list[Job]:
    """Each shape's GRPO comes first, then DPO, and other settings last."""
    first, *others = options.micro_batches
    jobs = partial(Job, device=options.device, tokens=options.tokens)
    grpo, dpo = (
        [jobs("Burnish", method, shape, str(folder / shape)) for shape in options.shape]
        for method in ("grpo", "dpo")
    )

    def trl(job: Job, size: int = first) -> Job:
        return replace(job, trainer="TRL", micro_batch=size)

    return [
        *(each for job in grpo for each in (job, replace(job, trainer="profile"), trl(job))),
        *(each for job in dpo for each in (job, trl(job))),
        replace(grpo[0], kernels=False),
        *(trl(job, size) for size in others for job in (*dpo, *grpo)),
    ]


def run(arguments: list[str], seconds: float, device: str) -> tuple[str | None, list[str]]:
    """Runs Python. Returns why it did not succeed, if it did not, and the lines that it printed."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    settings = {"HF_HUB_OFFLINE": "1", "BURNISH_TEST_DEVICE": device, "PYTHONPATH": paths}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments], cwd=ROOT, env=os.environ | settings, stdout=log, stderr=log
        )
        try:
            problem = f"failed with status {process.returncode}" if process.wait(seconds) else None
        except subprocess.TimeoutExpired:
            problem = f"stopped after {seconds:.0f} s"
            process.send_signal(signal.SIGINT)  # pytest then lists its failures, and a job says where it was
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            process.kill()
            process.wait()
        log.seek(0)
        return problem, log.read().splitlines()


def heading(options: argparse.Namespace) -> str:
    name = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    device = "A CPU, which only tries the script"
    if options.device == "cuda":
        problem, lines = run(["-c", name], 60, "cuda")
        if problem or not (device := lines[-1]):
            sys.exit(
                "torch finds no CUDA device. To try the script on a CPU: make gpu-report ARGS='--device cpu'"
            )
    installed = {each.name: each.version for each in metadata.distributions()}
    versions = [
        f"{name} {installed.get(name, 'missing')}" for name in ("torch", "triton", "transformers", "trl")
    ]
    return (
        f"{device}. {', '.join(versions)}.\n\nRandom weights in bf16, with LoRA on all linear layers. GRPO "
        f"takes {PROMPTS} prompts x {GROUP} completions of {options.tokens} tokens, and DPO {PAIRS} pairs of "
        "about that length. TRL samples with `generate`, not with vLLM."
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the script")
    parser.add_argument("--seconds", type=float, default=560, help="the time for everything")
    parser.add_argument("--shape", choices=SHAPES, nargs="+", default=["0.5B", "1.5B"])
    parser.add_argument("--tokens", type=int, default=256, help="of a completion or a reply")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[16, 8], help="TRL's")
    parser.add_argument("--tests", default="", help="which tests to run, as for pytest's -k")
    if parser.parse_args().device == "cpu":
        parser.set_defaults(shape=["tiny"], tokens=8, micro_batches=[16], tests="packed_trees and llama")
    return parser.parse_args()


def main() -> None:
    options = parse()
    deadline = time.monotonic() + options.seconds
    report = Report(heading(options))
    path = Path(os.environ.get("OUT") or ROOT / "runs") / "gpu-report.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        report.pending = plan(options, Path(name))
        path.write_text(str(report))
        print("The GPU tests", flush=True)
        workers = min((os.cpu_count() or 1) // 4, 4)  # most of their time goes on compiling kernels
        tests = [
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "--disable-warnings",
            f"-n{workers}",
            "tests/test_gpu.py",
        ]
        problem, lines = run([*tests, "-k", options.tests], TESTS_SHARE * options.seconds, options.device)
        report.tests = f"They {problem or 'passed'}.\n\n" + fenced("\n".join(lines[-150:]))
        has_failed = bool(problem)
        path.write_text(str(report))
        while report.pending and (left := deadline - time.monotonic()) > LEAST_SECONDS:
            job, folder = report.pending.pop(0), Path(tempfile.mkdtemp(dir=name))
            print(job, flush=True)
            command = [str(ROOT / "benchmarks/gpu_jobs.py"), json.dumps(asdict(job)), str(folder)]
            problem, lines = run(command, min(JOB_SHARE * options.seconds, left), options.device)
            report.problems += [f"- {job}: {line}" for line in lines if WARNING.match(line)]
            if problem:
                report.problems += [f"- {job}: {problem}.", fenced("\n".join(lines[-15:]))]
                has_failed |= problem.startswith("failed")
            else:
                report.results[job] = json.loads((folder / "result.json").read_text())
            path.write_text(str(report))
            shutil.rmtree(folder)
    print(f"\n{report}\nWritten to {path}")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
