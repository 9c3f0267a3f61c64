"""Sampling ahead and on vLLM servers, measured on the quickstart. docs/servers.md has the figures.

python benchmarks/servers.py overlap | learning | memory VLLM_PYTHON | restart VLLM_PYTHON
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean
from typing import Any

import burnish
from burnish.local_server import LocalServer
from burnish.recipes import word_problems

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
CORRECT = "burnish.recipes.word_problems:correct"


def records(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.is_file() else []


@contextmanager
def slow_judge(seconds: float) -> Iterator[dict[str, Any]]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            time.sleep(seconds)
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "Score: 5"}}]}).encode())

        def log_message(self, *_: Any) -> None: ...

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        yield {
            "use": "judge",
            "base_url": url,
            "model": "slow",
            "rubric": "-",
            "concurrency": 32,
            "cache": False,
        }
        server.shutdown()


def overlap(folder: Path) -> None:
    """The learning rate is all but 0, and `beta` keeps tied groups in, so that all steps do like work."""

    def step_seconds(name: str, staleness: int, *judge: Any) -> float:
        settings = {"data.eval": None, "optimizer.lr": 1e-9, "beta": 0.04, "steps": 8, "display": "none"}
        rollouts, rewards = {"max_staleness": staleness}, [CORRECT, *judge]
        run = burnish.train(
            "quickstart", output=folder / name, rewards=rewards, rollouts=rollouts, **settings
        )
        return fmean(record["step_time"] for record in records(run.output)[1:])

    compute = step_seconds("alone", 0)
    with slow_judge(compute) as judge:
        waiting, ahead = (step_seconds(f"judged-{staleness}", staleness, judge) for staleness in (0, 1))
    print(
        f"A step takes {compute:.2f} s alone, {waiting:.2f} with the judge, and {ahead:.2f} one batch ahead."
    )
    print(f"Speed-up: {waiting / ahead:.2f}x")


def learning(folder: Path) -> None:
    for staleness in (0, 1):
        for seed in range(3):
            output, rollouts = folder / f"{staleness}-{seed}", {"max_staleness": staleness}
            burnish.train("quickstart", output=output, seed=seed, rollouts=rollouts, display="none")
            print(f"max_staleness {staleness}, seed {seed}: {accuracy(output)}", flush=True)


def accuracy(run: Path) -> str:
    results = json.loads((run / "eval.json").read_text())
    return " to ".join(f"{results[when]['metrics']['accuracy']:.2f}" for when in ("before", "after"))


def vllm(python: str, model: str) -> LocalServer:
    flags = ["--model", model, "--dtype", "float32", "--enforce-eager", "--enable-lora"]
    flags += ["--max-model-len", "512", "--kv-cache-memory-bytes", str(2**30)]
    switches = ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_SERVER_DEV_MODE", "VLLM_NO_USAGE_STATS")
    environment = os.environ | dict.fromkeys(switches, "1") | {"VLLM_HOST_IP": "127.0.0.1"}
    server = LocalServer(["vllm.entrypoints.openai.api_server", *flags], environment, "vLLM: {}", python)
    server.start()
    return server


def on_ranks(ranks: int, run: Path, url: str, *overrides: str) -> subprocess.Popen[bytes]:
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    train = ["-m", "burnish", "train", "quickstart", f"output={run}", "display=plain", *overrides]
    servers = ["rollouts.engine=vllm", f"rollouts.base_url={url}", "rollouts.patience=600"]
    return subprocess.Popen([*launch, "--master-addr=127.0.0.1", *train, *servers], stdout=sys.stderr)


class Peak:
    """A callback. It comes after the run has loaded, trained and saved."""

    def on_end(self, run: Any) -> None:
        from burnish.training.memory import peak_process_bytes

        (run.output / f"peak-{os.environ['RANK']}").write_text(f"{peak_process_bytes() / 1e9:.2f}")


def memory(folder: Path, python: str) -> None:
    small = [
        f"model={LARGER}",
        "steps=1",
        "prompts_per_step=2",
        "group_size=2",
        "max_new_tokens=8",
        "beta=0.04",
    ]
    (rows := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, word_problems.held_out()[:2])))
    small += [f"data.eval={rows}", f"callbacks=[{__file__}:Peak]", "engine.tokens_per_pass=128"]
    with closing(vllm(python, LARGER)) as server:
        for name, settings in (("LoRA", []), ("all weights", ["lora=null", "optimizer.lr=1e-6"])):
            for ranks in (1, 2):
                if on_ranks(
                    ranks, run := folder / f"{name[:3]}-{ranks}", server.url, *small, *settings
                ).wait():
                    sys.exit(1)
                peaks = " and ".join(path.read_text() for path in sorted(run.glob("peak-*")))
                print(f"{name} on {ranks}: {peaks} GB", flush=True)


def restart(folder: Path, python: str) -> None:
    with closing(vllm(python, SMALL)) as server:
        training = on_ranks(2, run := folder / "run", server.url)
        while len(records(run)) < 10 and training.poll() is None:
            time.sleep(0.2)
        time.sleep(1)  # so that requests are under way
        server.start()  # it kills the old one first
        if training.wait():
            sys.exit(1)
    gap = max(record.get("sampling/sampling_logp_difference/max", 0) for record in records(run))
    print(f"Accuracy went from {accuracy(run)}. Log-probabilities differed by at most {gap:.1e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for command in (overlap, learning, memory, restart):
        (own := commands.add_parser(command.__name__)).set_defaults(command=command)
        if command in (memory, restart):
            own.add_argument("python", help="of an environment that has vLLM")
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as name:
        options.pop("command")(Path(name), **options)
