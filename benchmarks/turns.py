"""Lets trainers in separate processes take their steps in turn, so that a machine whose speed drifts treats
them alike. One that waits is asleep, and its clock is not running.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from socket import socket, socketpair
from tempfile import TemporaryFile

_VARIABLE = "BURNISH_BENCH_TURNS"


def wait() -> None:
    """A trainer calls this before each step."""
    if descriptor := os.environ.get(_VARIABLE):
        os.write(int(descriptor), b".")
        os.read(int(descriptor), 1)


def run_in_turns(commands: Sequence[list[str]]) -> None:
    with ExitStack() as stack:
        lines: list[socket] = []
        running = []
        for command in commands:
            (ours, theirs), output = socketpair(), stack.enter_context(TemporaryFile())
            with theirs:
                process = subprocess.Popen(
                    command,
                    stdout=output,
                    stderr=output,
                    env=os.environ | {_VARIABLE: str(theirs.fileno())},
                    pass_fds=[theirs.fileno()],
                )
            stack.callback(process.kill)
            running.append((process, output))
            lines += [ours] if stack.enter_context(ours).recv(1) else []
        while lines:
            lines = [line for line in lines if _give_turn(line)]
        for process, output in running:
            if process.wait():
                output.seek(0)
                sys.exit(f"A trainer failed:\n{output.read().decode(errors='replace')}")


def _give_turn(line: socket) -> bool:
    """Whether it wants another."""
    with suppress(OSError):
        line.send(b".")
        return bool(line.recv(1))
    return False
