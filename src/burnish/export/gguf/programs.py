"""Runs llama.cpp's own programs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from burnish.errors import RunFailed


def convert(script: Path, model: Path, output: Path, kind: str) -> None:
    _run(script.name, sys.executable, script, model, "--outfile", output, "--outtype", kind)
    if not output.is_file():
        raise RunFailed(f"Nothing was exported: {script} wrote no file. Name llama.cpp's converter.")


def quantize(whole: Path, output: Path, kind: str) -> None:
    _run("llama-quantize", "llama-quantize", whole, output, kind.upper())


def tokenize(weights: Path, text: str) -> list[int] | None:
    """With BOS, if the file asks for it. None if llama-tokenize is not installed."""
    if not shutil.which(program := "llama-tokenize"):
        return None
    options = "--stdin", "--ids", "--no-escape", "--log-disable"
    return list(json.loads(_run(program, program, "--model", weights, *options, given=text)))


def _run(name: str, *command: str | os.PathLike[str], given: str = "") -> bytes:
    result = subprocess.run(command, input=given.encode(), capture_output=True)
    if result.returncode:
        said = (result.stderr or result.stdout).decode(errors="replace").strip().splitlines()
        raise RunFailed("\n".join([f"Nothing was exported: {name} failed. Its last lines were:", *said[-6:]]))
    return result.stdout
