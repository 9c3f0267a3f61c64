"""Runs Python in processes that start at once, as forks of one that has imported the slow libraries.

Burnish is not among those, so each process imports it afresh. Unlike new interpreters, all of them hash
strings alike, and none runs `atexit`.
"""

import gc
import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["torch.distributed.run", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama", "peft"]
)


class Python:
    """`arguments` are as for the command: a script, "-m" and a module, or "-c" and code, and then theirs."""

    def __init__(self, *arguments, env=None, cwd=None, typed=""):
        self._arguments, self._folder = list(map(str, arguments)), tempfile.TemporaryDirectory()
        self._streams = [Path(self._folder.name, name) for name in ("in", "out", "err")]
        for path, text in zip(self._streams, (typed, "", ""), strict=True):
            path.write_text(text)
        setting = self._arguments, self._streams, os.environ | (env or {}), cwd or Path.cwd()
        # Loading a plug-in from this folder may have replaced this module, and pickle wants the current one.
        self._process = _FORKS.Process(target=importlib.import_module(__name__)._main, args=setting)
        self._process.start()

    def result(self, timeout=400):
        with self._folder:
            try:
                self._process.join(timeout)
                status, shown = self._process.exitcode, [path.read_text() for path in self._streams[1:]]
            finally:
                self._process.kill()
        assert status is not None, f"it did not end within {timeout} s: {shown}"
        return subprocess.CompletedProcess(self._arguments, status, *shown)


def _main(arguments, streams, environment, cwd):
    gc.freeze()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), number)
    sys.stdin = streams[0].open()
    kind, *rest = arguments
    sys.argv = rest if kind in ("-c", "-m") else arguments
    if kind == "-c":
        exec(rest[0], {"__name__": "__main__"})
    elif kind == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(kind, run_name="__main__")


def output(*arguments, **options):
    """What a process that succeeds has printed."""
    result = Python(*arguments, **options).result()
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def torchrun(ranks, *arguments, forked=True):
    from tiny import free_port  # each process imports this module, and tiny imports Burnish

    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options += ["--run-path", "--start-method=fork"] * forked
    return output("-m", "torch.distributed.run", *options, *arguments)
