"""The process that grades for the `math` reward.

It reads `[reference, completion]` as a line of JSON, and answers with true, false or an error's text.
"""

import json
import logging
import os
import re
import sys
import threading
import time
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from burnish.errors import describe

_MEMORY_LIMIT = 2 << 30
_BOX = "\\boxed{"
_DELIMITED = re.compile(r"(?<!\\)\$.*(?<!\\)\$|\\\(.*\\\)|\\\[.*\\\]|\\boxed", re.DOTALL)


def grade(reference: str, completion: str | None) -> bool:
    gold = _parse_reference(reference)
    if completion is None:
        return any(not isinstance(form, str) for form in gold) and _equal(gold, gold)
    answers = [parse(completion[max(0, completion.rfind(_BOX)) :], parsing_timeout=None)]
    if completion.count(_BOX) > 1:
        # Nearby boxes merge into a set, which is right for several solutions. Otherwise only the last counts.
        merged = parse(completion, parsing_timeout=None)
        if merged and getattr(merged[0], "is_FiniteSet", False) and len(merged[0]) > 1:
            answers.append(merged)
    return any(_equal(gold, answer) for answer in answers)


@lru_cache(maxsize=256)
def _parse_reference(reference: str) -> Any:
    """Bare LaTeX goes in a box, because math-verify would read `2\\sqrt{3}` as 2."""
    return parse(reference if _DELIMITED.search(reference) else f"{_BOX}{reference}}}", parsing_timeout=None)


def _equal(gold: Any, answer: Any) -> bool:
    return bool(verify(gold, answer, timeout_seconds=None))  # the order matters


def _limit_memory() -> None:
    if sys.platform == "linux":
        import resource

        import psutil

        limit = psutil.Process().memory_info().vms + _MEMORY_LIMIT
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        if hard == resource.RLIM_INFINITY or limit < hard:
            resource.setrlimit(resource.RLIMIT_AS, (limit, hard))


def _exit_with(parent: int) -> None:
    """A trainer that was killed must not leave us computing."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    grade("\\frac{1}{2}", "It is $0.5$, or 1/2.")  # the first call is slow, and must not count as a stall
    threading.Thread(target=_exit_with, args=[os.getppid()], daemon=True).start()
    _limit_memory()
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        verdict: bool | str
        try:
            verdict = grade(*json.loads(line))
        except Exception as error:
            verdict = describe(error)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main()
