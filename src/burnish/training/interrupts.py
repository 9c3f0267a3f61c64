"""Lets Ctrl-C wait until the run is at a point where it can be saved."""

import signal
import threading
from types import FrameType
from typing import Self


class Interrupts:
    """Between `hold` and `release`, a first Ctrl-C is put off. A second one never is."""

    def __init__(self) -> None:
        self.is_held = False
        self._is_pending = False
        # A handler of the caller's own stays, and only the main thread may set one.
        self._is_ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )

    def __enter__(self) -> Self:
        if self._is_ours:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def hold(self) -> None:
        self.is_held = True

    def release(self) -> None:
        self.is_held = False
        if self._is_pending:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_pending or not self.is_held:
            raise KeyboardInterrupt
        self._is_pending = True
