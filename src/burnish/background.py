"""Event loops for async code. Each has its own thread, because a notebook runs one on the main thread."""

import asyncio
import threading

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
