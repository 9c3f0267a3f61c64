"""Event loops for async code. Each has its own thread, because a notebook runs one on the main thread."""

import asyncio
import threading
from functools import cache

_LOCK = threading.Lock()


def event_loop(purpose: str) -> asyncio.AbstractEventLoop:
    """One loop per purpose for all runs: clients and semaphores are bound to the first that uses them."""
    with _LOCK:
        return _start(purpose)


@cache
def _start(purpose: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=purpose, daemon=True).start()
    return loop
