"""Starts `transformers serve` on loopback, for a judge that has no server of its own."""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from typing import IO

from burnish.errors import InputError

_START_SECONDS = 1800  # it may have a model to download
# The server ends when its standard input closes, as it does however the trainer dies.
_PROGRAM = (
    "import os, sys, threading\n"
    "threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()\n"
    "from transformers.cli.transformers import main\n"
    "main()"
)


class LocalServer:
    def __init__(self, model: str) -> None:
        self._model = model
        self._process: subprocess.Popen[bytes] | None = None
        if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
            raise InputError(
                "A judge with 'serve' needs a web server. Install Burnish with its extra 'serve'."
            )

    def start(self) -> str:
        """Returns the endpoint's URL, once it answers."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        arguments = ["serve", self._model, "--host", "127.0.0.1", "--port", str(port), "--dtype", _dtype()]
        with tempfile.TemporaryFile() as log:
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # Its threads must not spin on cores that the trainer needs.
                env={"OMP_WAIT_POLICY": "passive", **os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"},
                start_new_session=True,  # Ctrl-C is for the trainer, which may still have a step to finish
            )
            deadline = time.monotonic() + _START_SECONDS
            while process.poll() is None and time.monotonic() < deadline:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        return f"http://127.0.0.1:{port}/v1"
                time.sleep(0.2)
            self.close()
            raise InputError(
                f"The judge '{self._model}' could not be served ({_last_words(log)}). Check its 'model'."
            )

    def close(self) -> None:
        if self._process:
            self._process.kill()
            with self._process:  # closes the pipe and waits
                self._process = None


def _dtype() -> str:
    """Most CPUs compute 16-bit products slowly."""
    return "auto" if os.path.exists("/dev/nvidiactl") else "float32"  # noqa: PTH110


def _last_words(log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    return " ".join(lines[-2:])[-400:] or "it said nothing"
