"""Finds the user's function that a config names as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from burnish.errors import InputError, describe, suggest

_REFERENCE = re.compile(r"(?P<source>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_]\w*)")


def split_reference(text: str) -> tuple[str, str] | None:
    """The file or module and the name in a reference, or None if the text is not one."""
    match = _REFERENCE.fullmatch(text)
    return (match["source"], match["name"]) if match else None


def load_function(source: str, name: str) -> Callable[..., Any]:
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{source} does not exist. Paths in a config file are relative to that file.")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {source} failed: {locate(error)}. Fix it and run again.") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"{source} has no function '{name}'. {suggest(name, functions)}")
    return function


def locate(error: BaseException) -> str:
    """An exception from the user's code, with the first line of that code on its way."""
    ours = (str(Path(__file__).parent), "<", str(Path(importlib.__file__).parent))
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)
    ]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return describe(error) + place


def _import_file(path: Path) -> ModuleType:
    """Run a file once per content, so that its functions share state and an edit is picked up."""
    source = path.read_bytes()
    name = f"_burnish_{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for the file's own imports of its neighbours
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
