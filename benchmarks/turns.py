"""Lets trainers in separate processes take their steps in turn, so that a machine whose speed drifts treats
them alike. One that waits is asleep, and its clock is not running.
"""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from socket import socket, socketpair
from tempfile import TemporaryFile

_VARIABLE = "BURNISH_BENCH_TURNS"


def wait() -> None:
    """A trainer calls this before each step."""
    if descriptor := os.environ.get(_VARIABLE):
        os.write(int(descriptor), b".")
        os.read(int(descriptor), 1)


def run_in_turns(commands: Sequence[tuple[list[str], Mapping[str, str]]]) -> None:
    """Each command comes with the variables to add to its environment."""
    with ExitStack() as stack:
        channels: list[socket] = []
        running = []
        for command, variables in commands:
            (ours, theirs), output = socketpair(), stack.enter_context(TemporaryFile())
            with theirs:
                process = subprocess.Popen(
                    command,
                    stdout=output,
                    stderr=output,
                    env={**os.environ, **variables, _VARIABLE: str(theirs.fileno())},
                    pass_fds=[theirs.fileno()],
                )
            stack.callback(process.kill)
            running.append((process, output))
            channels += [ours] if stack.enter_context(ours).recv(1) else []
        while channels:
            channels = [channel for channel in channels if _give_turn(channel)]
        for process, output in running:
            if process.wait():
                output.seek(0)
                sys.exit(f"A trainer failed:\n{output.read().decode(errors='replace')}")


def _give_turn(channel: socket) -> bool:
    """Whether it wants another."""
    with suppress(OSError):
        channel.send(b".")
        return bool(channel.recv(1))
    return False
