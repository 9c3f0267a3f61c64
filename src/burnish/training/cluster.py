"""The ranks that torchrun starts, and how the failure of one ends them all.

An error in `gather` is exchanged like a result, so all ranks raise it together and can still save. Any
other is left in the rendezvous store, where a thread on each rank finds it even if the rank is stuck in a
collective. The same thread notices a rank that has died without a word.
"""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from types import FrameType
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.errors import BurnishError, InputError, RunFailed, describe
from burnish.logs.display import printable
from burnish.ranks import Ranks

T = TypeVar("T")

_PULSE, _GRACE, _SILENCE = 0.25, 10, 120  # seconds
_LOST = "Contact with another rank was lost. It may have been killed, as for want of memory."
_BROKEN_LINK = re.compile(r"gloo|nccl|Connection (reset|closed)", re.I)


class _CalledOff(KeyboardInterrupt):
    """Another rank has failed. Like Ctrl-C, this is never taken for a reward's own error."""


def backend() -> str:
    """Windows has no NCCL. gloo takes CUDA tensors too, by way of the host."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"


class Cluster(Ranks):
    def __init__(self) -> None:
        try:
            # No collective times out: sampling can be long, and a rank that has died is noticed otherwise.
            store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(minutes=30)))
            store = dist.PrefixStore(f"burnish/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
            self._store = dist.PrefixStore(f"{store.add(f'runs/{self.rank}', 1)}", store)
            self._owns_group = not dist.is_initialized()
            if self._owns_group:
                dist.init_process_group(
                    backend(),
                    timeout=timedelta(days=7),
                    store=self._store,
                    rank=self.rank,
                    world_size=self.size,
                )
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"WORLD_SIZE is set, but the ranks cannot meet ({describe(error)}). Start them with "
                "torchrun, or unset it to train in one process."
            ) from error
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._calls, self._is_apart, self._called_off = 0, False, 0
        self._agreed: BaseException | None = None
        self._cause: str | None = None
        self._closing = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, daemon=True)
        self._can_signal = os.name == "posix" and threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        if self._can_signal:
            self._handler = signal.signal(signal.SIGUSR2, self._call_off)
        self._watchdog.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        if error is None:
            self.gather(lambda: None)
        self._closing.set()
        self._watchdog.join(1)
        if self._can_signal:
            signal.signal(signal.SIGUSR2, self._handler)
        if error is None and self._owns_group:
            dist.destroy_process_group()
        elif isinstance(error, RuntimeError) and _BROKEN_LINK.search(str(error)):
            raise RunFailed(self._announced() or f"{_LOST} ({describe(error)})") from None
        elif error and not self._agreed:
            with suppress(RuntimeError):
                self._store.compare_set("cause", "", self._blame(error))
            time.sleep(3 * _PULSE)  # the store may live in this process

    @property
    def is_apart(self) -> bool:
        return self._is_apart

    def agree_on(self, error: BaseException) -> bool:
        return error is self._agreed

    def gather(self, work: Callable[[], T]) -> list[T]:
        self._calls += 1
        result, own = None, None
        try:
            try:
                self._is_apart = True
                result = work()
            finally:
                self._is_apart = False
        except _CalledOff:
            self._is_apart = False
        except BaseException as error:
            self._is_apart, own = False, error
            self._store.set(f"stop/{self._calls}", "")
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, (result, own and self._for_others(own)))
        if failure := own or next((error for _, error in outcomes if error), None):
            self._agreed = failure
            raise failure
        return [result for result, _ in outcomes]

    def add_up(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor)

    def _for_others(self, error: BaseException) -> BaseException:
        if isinstance(error, KeyboardInterrupt):
            return KeyboardInterrupt()
        return (InputError if isinstance(error, InputError) else RunFailed)(self._blame(error))

    def _blame(self, error: BaseException) -> str:
        return f"On rank {self.rank}: {error if isinstance(error, BurnishError) else describe(error)}"

    def _announced(self) -> str | None:
        with suppress(RuntimeError):
            if not self._cause and self._store.check(["cause"]):
                self._cause = self._store.get("cause").decode()
        return self._cause

    def _call_off(self, number: int, frame: FrameType | None) -> None:
        if self._is_apart and self._called_off == self._calls:
            raise _CalledOff

    def _watch(self) -> None:
        """Each rank listens for the pulse of the next."""
        following, beats, heard = (self.rank + 1) % self.size, 0, time.monotonic()
        try:
            while not self._announced():
                if self._closing.wait(_PULSE):
                    return
                self._store.add(f"pulse/{self.rank}", 1)
                if beats != (beats := self._store.add(f"pulse/{following}", 0)):
                    heard = time.monotonic()
                elif time.monotonic() > heard + _SILENCE:
                    self._store.compare_set(
                        "cause", "", f"Rank {following} has been silent for {_SILENCE} s. Check its host."
                    )
                calls = self._calls
                if self._can_signal and self._called_off != calls and self._store.check([f"stop/{calls}"]):
                    self._called_off = calls
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
        except RuntimeError:  # the store has gone, with its host
            pass
        if not self._closing.wait(_GRACE if self._agreed else _GRACE / 5):
            print(f"error: {printable(self._cause or _LOST)}", file=sys.stderr, flush=True)
            os._exit(1)
