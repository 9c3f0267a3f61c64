"""A run's servers together. A request that one of them fails goes to another, or waits for one to return."""

import asyncio
import itertools
import os
import secrets
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from burnish.background import event_loop
from burnish.config.rollouts import RolloutsConfig
from burnish.errors import RunFailed, require_plain_key
from burnish.local_server import LocalServer
from burnish.rollout.vllm.server import Published, Server, Turn, Unavailable

_RETRY_SECONDS = 1.0  # when no server is left
_OTHER_FILES = 512


class Pool:
    def __init__(
        self, settings: RolloutsConfig, own: Callable[[str], LocalServer], warn: Callable[[str], None]
    ) -> None:
        """`own` makes a server with a key, for settings that name none."""
        key = os.environ.get(settings.api_key_env, "").strip() if settings.base_url else secrets.token_hex()
        require_plain_key(key, settings.api_key_env)
        self._process = None if settings.base_url else own(key)
        urls = [self._process.url] if self._process else settings.base_url
        slots = min(settings.concurrency, max(_sockets(settings.concurrency * len(urls)) // len(urls), 1))
        settings = settings.model_copy(update={"concurrency": slots})
        self.servers = [Server(url, key, settings, warn, self._process) for url in urls]
        self.turns = itertools.count()  # of the groups, which go round the servers
        self._patience, self._gave_up, self._answered = settings.patience, "", 0
        self._asked: set[Future[tuple[Turn, int]]] = set()

    def start(self) -> None:
        if self._process:
            self._process.start()

    def ask(self, weights: Published, options: dict[str, Any], home: int) -> Future[tuple[Turn, int]]:
        """The turn, and the server that drew it. That is `home`, counted round the servers, if it is in."""
        future = asyncio.run_coroutine_threadsafe(self._sample(weights, options, home), event_loop("servers"))
        self._asked.add(future)
        future.add_done_callback(self._asked.discard)
        return future

    def cancel(self) -> None:
        for future in self._asked.copy():
            future.cancel()

    def close(self) -> None:
        self._gave_up = self._gave_up or "The run is over."
        self.cancel()
        wait([asyncio.run_coroutine_threadsafe(s.close(), event_loop("servers")) for s in self.servers], 10)
        if self._process:
            self._process.close()

    async def _sample(self, weights: Published, options: dict[str, Any], home: int) -> tuple[Turn, int]:
        servers, tried, deadline, answered = self.servers, set[int](), 0.0, -1
        while not self._gave_up:
            ready = [place for place, server in enumerate(servers) if not server.is_out]
            if not ready:
                for server in servers:
                    server.back_at = min(server.back_at, time.monotonic() + _RETRY_SECONDS)
                await asyncio.sleep(_RETRY_SECONDS / 10)
                continue
            ready = [place for place in ready if place not in tried] or ready
            place = home % len(servers) if home % len(servers) in ready else ready[home % len(ready)]
            try:
                turn = await servers[place].sample(weights, options)
                self._answered += 1
                return turn, place
            except Unavailable:
                if answered != self._answered:  # a server has worked since this request last failed
                    tried, deadline, answered = set(), time.monotonic() + self._patience, self._answered
                tried.add(place)
            is_hopeless = all(server.is_out or place in tried for place, server in enumerate(servers))
            if is_hopeless and time.monotonic() >= deadline:
                faults = " ".join(f"{server.url}: {server.fault}." for server in servers[:4])
                self._gave_up = (
                    f"No vLLM server is left, after rollouts.patience={self._patience:g} s. {faults} Start "
                    "or mend one, and run again."
                )
        raise RunFailed(self._gave_up)


def _sockets(wanted: int) -> int:
    """How many connections may be open at once. The usual limit of 1,024 files is raised if it can be."""
    if sys.platform == "win32":
        return wanted
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if limit == resource.RLIM_INFINITY else limit for limit in limits)
    if soft < wanted + _OTHER_FILES:
        soft = min(wanted + _OTHER_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, limits[1]))
    return soft - min(_OTHER_FILES, soft // 2)
