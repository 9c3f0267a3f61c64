"""The errors that Burnish raises on purpose. Each message gives the cause and the fix."""

import difflib
import re
from collections.abc import Iterable
from importlib.util import find_spec


class BurnishError(Exception):
    """Base of the errors that the command prints without a traceback."""


class InputError(BurnishError):
    """A config, a data file, a reward or an output folder needs fixing. The command exits with 2."""


class RunFailed(BurnishError):
    """Training started and could not go on. The command exits with 1."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all when none is near."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.7)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"The choices are: {', '.join(names)}." if names else "There are none."


def require_plain_key(key: str, variable: str) -> None:
    """Any other could not go in a request's header."""
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds characters that no key has. Set it again.")


def method_name(method: str) -> str:
    return {"distill": "Distillation", "reward": "Reward modelling"}.get(method, method.upper())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def describe(error: BaseException) -> str:
    """Another library's exception on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def brief(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def require(holds: bool, name: str, value: object, wanted: str) -> None:
    """Check an argument of the Python API."""
    if not holds:
        raise InputError(f"'{name}' is {brief(value)}. Make it {wanted}.")


def require_bitsandbytes(subject: str) -> None:
    if not find_spec("bitsandbytes"):
        raise InputError(
            f"{subject} needs the package bitsandbytes. Install it with: pip install bitsandbytes"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a RuntimeError for it, which only its words tell from others. They differ by platform."""
    is_worded_so = isinstance(error, RuntimeError) and re.search(
        "can't allocate memory|out of memory|not enough memory|Invalid buffer size", str(error)
    )
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or bool(is_worded_so)
