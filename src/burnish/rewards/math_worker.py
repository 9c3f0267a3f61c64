"""The process that grades for the `math` reward.

math-verify's own time limit is an alarm signal, which works only on the main thread. A process can be
killed from any thread, and its memory can be limited.
"""

import logging
import os
import signal
import sys
from concurrent.futures import BrokenExecutor
from typing import Any

from burnish.errors import RunFailed, describe
from burnish.rewards.base import Failure

_MEMORY_LIMIT = 2 << 30
_START_SECONDS = 120


class Grader:
    """The worker starts on first use, and again after it was killed."""

    def __init__(self) -> None:
        self._pool: Any = None

    def grade(self, reference: str, answer: str | None, timeout: float) -> bool | Failure | None:
        """The verdict, or None if time ran out. With no answer, whether the reference is usable."""
        try:
            verdict: bool | Failure = self._started().submit(_grade, reference, answer).result(timeout)
        except (TimeoutError, BrokenExecutor) as error:
            self.close()
            return None if isinstance(error, TimeoutError) else Failure("the grading process died")
        return verdict

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown(kill_workers=True)

    def _started(self) -> Any:
        from loky import ProcessPoolExecutor  # unlike multiprocessing, it never runs the user's script again

        if not self._pool:
            # A safe path keeps a random.py in the user's folder from standing in for the real one.
            self._pool = ProcessPoolExecutor(
                1, initializer=_follow, initargs=[os.getpid()], env={"PYTHONSAFEPATH": "1"}
            )
            try:
                self._pool.submit(_warm_up).result(_START_SECONDS)
            except Exception as error:
                self.close()
                raise RunFailed(
                    f"The math grader did not start ({describe(error)}). Check that math-verify imports."
                ) from None
        return self._pool


def _follow(trainer: int) -> None:
    """Leave Ctrl-C to the trainer, and end when it does."""

    def exit_if_orphaned(*_: object) -> None:
        if os.getppid() != trainer:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":  # a signal is handled even inside a huge power, where no thread would run
        signal.signal(signal.SIGALRM, exit_if_orphaned)
        signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)


def _warm_up() -> None:
    """The first call is slow, and must not count as a stall."""
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    logging.disable()
    _grade("\\frac{1}{2}", "It is $0.5$, or 1/2.")
    if sys.platform == "linux":
        import resource

        import psutil

        limit = psutil.Process().memory_info().vms + _MEMORY_LIMIT
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        if hard == resource.RLIM_INFINITY or limit < hard:
            resource.setrlimit(resource.RLIMIT_AS, (limit, hard))


def _grade(reference: str, answer: str | None) -> bool | Failure:
    from burnish.rewards.math_grading import is_right, is_usable  # slow to import, so the trainer does not

    try:
        return is_usable(reference) if answer is None else is_right(reference, answer)
    except Exception as error:
        return Failure(describe(error))
