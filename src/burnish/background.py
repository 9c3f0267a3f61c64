"""Work on other threads. Event loops get their own, because a notebook runs one on the main thread."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_LOCK = threading.Lock()
_LOOPS: dict[str, asyncio.AbstractEventLoop] = {}


def event_loop(purpose: str) -> asyncio.AbstractEventLoop:
    """One loop per purpose for all runs: clients and semaphores are bound to the first that uses them."""
    with _LOCK:
        if purpose not in _LOOPS:
            loop = _LOOPS[purpose] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name=purpose, daemon=True).start()
        return _LOOPS[purpose]


def replace_if_blocked(purpose: str) -> None:
    """A coroutine that never yields would hold up all later ones. It is left behind with its loop."""
    answered = threading.Event()
    event_loop(purpose).call_soon_threadsafe(answered.set)
    if not answered.wait(1):
        with _LOCK:
            _LOOPS.pop(purpose, None)


class Lane:
    """Runs calls one at a time, in order. Unlike an executor's, a call that hangs lets the process end."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        if self._thread.ident is None:
            self._thread.start()
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
