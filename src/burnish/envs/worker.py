"""Runs one episode's calls on a thread of their own, so that a hang costs that episode alone."""

import asyncio
import ctypes
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any

from burnish.background import event_loop, replace_if_blocked


class OutOfTime(Exception):
    pass


class Worker:
    """Calls run one at a time, and share a budget of `seconds`. Waiting for the model costs none of it."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._awaited: Future[Any] | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], Any]) -> None:
        self._future: Future[Any] = Future()
        self._submitted, self._deadline = time.monotonic(), time.monotonic() + self._left
        self._calls.put((call, self._future))

    @property
    def is_ready(self) -> bool:
        """Whether `result` would not wait."""
        return self._future.done() or time.monotonic() >= self._deadline

    def result(self) -> Any:
        """What the last call returned or raised."""
        wait([self._future], max(0, self._deadline - time.monotonic()))
        if not self._future.done() or self._left < 0:
            raise OutOfTime
        return self._future.result()

    def settle(self, value: Any) -> Any:
        """From within a call: the value itself or, if it came from an async function, its result."""
        if not inspect.isawaitable(value):
            return value
        self._awaited = asyncio.run_coroutine_threadsafe(_contained(value), event_loop("environments"))
        return self._awaited.result()

    def stop(self) -> None:
        """A thread cannot be killed. One that loops in Python is interrupted, and one that waits is left."""
        self._calls.put(None)
        if self._awaited and self._awaited.cancel():
            replace_if_blocked("environments")
        if not self._future.done():
            ident = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                value = call()
                self._left -= time.monotonic() - self._submitted
                future.set_result(value)
            except BaseException as error:
                if not future.done():
                    future.set_exception(error)


async def _contained(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except SystemExit as error:  # it would end the loop for every episode
        raise RuntimeError("it called sys.exit") from error
