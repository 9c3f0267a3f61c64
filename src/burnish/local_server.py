"""Runs a Python module that serves HTTP on loopback, for as long as this process lives."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

from burnish.errors import InputError

_START_SECONDS = 1800  # it may have a model to download
# The server and its workers end when its standard input closes, as it does however the trainer dies.
_PROGRAM = (
    "import sys\n"
    "sys.path = [folder for folder in sys.path if folder]\n"  # a user's file must not hide a package
    "import os, runpy, threading\n"
    "end = lambda: os.killpg(0, 9) if os.name == 'posix' else os._exit(0)\n"
    "threading.Thread(target=lambda: (os.read(0, 1), end()), daemon=True).start()\n"
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


class LocalServer:
    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], fault: str, python: str | None = None
    ) -> None:
        """`arguments` begin with the module, which must take --host and --port. `fault` is the message if it
        does not start, with {} for the cause.
        """
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        self.url, self._environment, self._fault = f"http://127.0.0.1:{self._port}", environment, fault
        self._command = [python or sys.executable, "-c", _PROGRAM]
        self._command += [*arguments, "--host", "127.0.0.1", "--port", str(self._port)]
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._process and self._process.poll() is None)

    def start(self) -> None:
        """Returns once it answers. A server that has died starts again on the same port."""
        self.close()
        with tempfile.TemporaryFile() as log:
            try:
                process = self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    # Its threads must not spin on cores that the trainer needs.
                    env={"OMP_WAIT_POLICY": "passive", **self._environment, "HF_HUB_DISABLE_TELEMETRY": "1"},
                    start_new_session=True,  # Ctrl-C is for the trainer, which may have a step to finish
                )
            except OSError as error:
                raise InputError(self._fault.replace("{}", str(error))) from None
            deadline = time.monotonic() + _START_SECONDS
            while process.poll() is None and time.monotonic() < deadline:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                        return
                time.sleep(0.2)
            self.close()
            raise InputError(self._fault.replace("{}", _last_words(log)))

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with process, suppress(ProcessLookupError):  # closes the pipe and waits
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()


def _last_words(log: IO[bytes]) -> str:
    """A worker's error comes before that of the server, which only says that the worker failed."""
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    errors = [line for line in lines if "Error: " in line][-3:]
    return " ".join(line.strip()[-300:] for line in dict.fromkeys(errors or lines[-2:])) or "it said nothing"
