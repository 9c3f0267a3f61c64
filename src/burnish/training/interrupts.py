"""Lets Ctrl-C and SIGTERM wait until the run is at a point where it can be saved."""

import math
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from burnish.ranks import Ranks

_USUAL: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
_GRACE_SECONDS = 15  # Slurm and Kubernetes kill after 30 by default


class Interrupts:
    """Either raises KeyboardInterrupt, but not between `hold` and `release`. A second Ctrl-C never waits.

    A second SIGTERM does wait, because a scheduler and torchrun may each send one.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.is_held = False
        self._ranks = ranks
        self._received: list[int] = []
        self._due = math.inf
        # A handler of the caller's own stays, and only the main thread may set one.
        is_main = threading.current_thread() is threading.main_thread()
        self._ours = [
            number for number, usual in _USUAL.items() if is_main and signal.getsignal(number) is usual
        ]

    def __enter__(self) -> Self:
        for number in self._ours:
            signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        for number in self._ours:
            signal.signal(number, _USUAL[number])
        if signal.SIGTERM in self._received and kind in (None, KeyboardInterrupt):
            raise SystemExit(128 + signal.SIGTERM)

    def is_pending(self) -> bool:
        return bool(self._received)

    def is_overdue(self) -> bool:
        """Whether a signal has waited so long that a kill may come before the checkpoint."""
        return time.monotonic() > self._due

    def hold(self) -> None:
        self.is_held = True

    def release(self, error: BaseException | None = None) -> None:
        """Raise a signal that has been waiting, or else `error`. If one rank has either, all raise."""

        def raise_if_any() -> None:
            if self._received or error:
                raise KeyboardInterrupt if self._received else error  # type: ignore[misc]

        self.is_held = False
        self._ranks.gather(raise_if_any)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_first, insists = not self._received, number == signal.SIGINT and number in self._received
        self._received.append(number)
        self._due = min(self._due, time.monotonic() + _GRACE_SECONDS)
        if insists or (is_first and not self.is_held and self._ranks.is_apart):
            raise KeyboardInterrupt
