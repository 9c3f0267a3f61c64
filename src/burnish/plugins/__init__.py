"""Finds the code that a config names as `file.py:name` or `package.module:name`, and checks its options."""

import concurrent
import importlib
import inspect
import re
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from burnish import errors
from burnish.errors import InputError, describe, suggest
from burnish.plugins.neighbours import import_file, import_module

T = TypeVar("T")

_REFERENCE = re.compile(r"(?P<source>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_]\w*)")


def split_reference(text: str) -> tuple[str, str] | None:
    """The file or module and the name in a reference, or None if the text is not one."""
    match = _REFERENCE.fullmatch(text)
    return (match["source"], match["name"]) if match else None


def is_placeholder(value: Any) -> bool:
    """Whether it is what a run's config.yaml holds in place of an object that came from Python."""
    return isinstance(value, str) and value.endswith(" from Python>")


def load_object(source: str, name: str) -> Any:
    """Whatever a file or a module has under a name."""
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"{source} does not exist. Paths in a config file are relative to that file.")
    try:
        module = import_file(Path(source)) if is_file else import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {source} failed: {locate(error)}. Fix it and run again.") from error
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if key[0] != "_" and not inspect.ismodule(value)]
        raise InputError(f"{source} has no function or object '{name}'. {suggest(name, names)}")
    return getattr(module, name)


def load_function(source: str, name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = load_object(source, name)
    if not callable(function):
        raise InputError(f"'{name}' in {source} is of type {type(function).__name__}. Name a function.")
    return function


def function_name(function: Callable[..., Any]) -> str:
    """The name that TRL would log it under."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def check_options(factory: Callable[..., Any], options: Mapping[str, Any], label: str) -> None:
    """`label` names it in a message, as in "The reward 'judge'"."""
    parameters = inspect.signature(factory).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for option in sorted(options.keys() - named.keys()):
            raise InputError(f"{label} has no option '{option}'. {suggest(option, named)}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in options:
            raise InputError(f"{label} needs the option '{name}'. Add it beside 'use'.")


def build(kind: Callable[..., T], options: Mapping[str, Any], label: str) -> T:
    """A built-in, whose options pydantic validates."""
    check_options(kind, options, label)
    try:
        return kind(**options)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{label}, option '{problem['loc'][0]}': {problem['msg']}.") from None
    except re.error as error:
        raise InputError(f"{label} has a bad pattern: {error}. Fix {error.pattern!r}.") from None


def locate(error: BaseException) -> str:
    """An exception from the user's code, with the first line of that code on its way."""
    folders = (Path(str(module.__file__)).parent for module in (errors, importlib, concurrent))
    ours = ("<", *map(str, folders))
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)
    ]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return describe(error) + place
