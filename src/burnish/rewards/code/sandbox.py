"""Runs Python in bubblewrap: no network, no environment, nothing to write to, and only Python's own files."""

import json
import math
import os
import platform
import selectors
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from burnish.errors import InputError
from burnish.rewards.code.seccomp import one_process_filter

_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_STARTED = b"started "
_START_SECONDS = 10


class NotStarted(Exception):
    """The sandbox failed before any of the program ran."""


@dataclass(frozen=True)
class Outcome:
    succeeded: bool  # it ended with the status 0, within its limits
    output: bytes
    verdict: bytes


class Sandbox:
    def __init__(self, seconds: float, memory: int, output: int) -> None:
        """`seconds` are of processor time, so that a busy machine fails no program. The others are bytes."""
        self._filter = one_process_filter(platform.machine()) if sys.platform == "linux" else None
        if not self._filter:
            raise InputError("The reward 'code' needs Linux on x86-64 or ARM64. Train there, or in WSL 2.")
        if not (bubblewrap := shutil.which("bwrap")):
            raise InputError(
                "The reward 'code' runs programs only in bubblewrap, which is missing. Install it with: apt "
                "install bubblewrap, or: conda install -c conda-forge bubblewrap"
            )
        self._wall_seconds = 3 * seconds
        self._limits = {"CPU": math.ceil(seconds), "AS": memory, "FSIZE": output, "NOFILE": 32, "CORE": 0}
        python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
        shown = dict.fromkeys([*_SYSTEM_LIBRARIES, str(python.parents[1] / "lib"), str(python)])
        self._command = [
            bubblewrap,
            *("--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"),
            *("--die-with-parent", "--new-session", "--hostname", "sandbox", "--chdir", "/"),
            *(word for path in shown for word in ("--ro-bind-try", path, path)),
            *("--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"),
        ]
        self._python = [str(python), "-S", "-P", "-c", Path(__file__).with_name("inside.py").read_text()]

    def run(self, job: dict[str, Any], typed: str = "") -> Outcome:
        """`job` is for inside.py, and `typed` is the standard input."""
        with ExitStack() as stack:

            def file(content: bytes = b"") -> IO[bytes]:
                made = stack.enter_context(tempfile.TemporaryFile(buffering=0))
                made.write(content)
                made.seek(0)
                return made

            try:
                given, rules = (
                    file(json.dumps(job | {"limits": self._limits}).encode()),
                    file(self._filter or b""),
                )
                stdin, stdout, stderr = file(typed.encode(errors="replace")), file(), file()
                # A pipe, so that the program cannot take back that it started.
                ends = zip(os.pipe(), ("rb", "wb"), strict=True)
                verdict, pipe = (stack.enter_context(os.fdopen(end, mode, 0)) for end, mode in ends)
                numbers = [each.fileno() for each in (rules, given, pipe)]
                process = subprocess.Popen(
                    [*self._command, "--seccomp", str(numbers[0]), *self._python, *map(str, numbers[1:])],
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=numbers,
                    env={"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MALLOC_ARENA_MAX": "1"},
                    start_new_session=True,  # Ctrl-C is for the trainer
                )
            except OSError as error:
                raise NotStarted(str(error)) from None
            try:
                pipe.close()
                said = self._wait(process, verdict)
            finally:
                process.kill()
                process.wait()
            if not said.startswith(_STARTED):
                stderr.seek(0)
                raise NotStarted(" ".join(stderr.read().decode(errors="replace").split())[-300:] or "it hung")
            stdout.seek(0)
            return Outcome(process.returncode == 0, stdout.read(), said.removeprefix(_STARTED))

    def _wait(self, process: subprocess.Popen[bytes], verdict: IO[bytes]) -> bytes:
        """The program's time begins once it has started. The pipe closes when the sandbox ends."""
        said, deadline = b"", time.monotonic() + _START_SECONDS
        with selectors.DefaultSelector() as selector:
            selector.register(verdict, selectors.EVENT_READ)
            while (
                len(said) < 4096
                and selector.select(deadline - time.monotonic())
                and (more := verdict.read(4096))
            ):
                deadline = deadline if said else time.monotonic() + self._wall_seconds
                said += more
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
        return said
