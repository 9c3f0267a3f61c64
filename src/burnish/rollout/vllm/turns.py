"""Runs requests on the servers, a turn at a time. The caller's hooks are all called on its own thread."""

import queue
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import groupby

import numpy as np

from burnish.core.rollouts import Dialogue, Request, Sampling
from burnish.core.sequences import Trajectory
from burnish.rollout.vllm.pool import Pool
from burnish.rollout.vllm.server import Published, Turn

_POLL_SECONDS = 0.005


class Turns:
    """A row is a request's index. A group shares a server, and so its cache of the prompt."""

    def __init__(
        self, pool: Pool, weights: Published, requests: Sequence[Request], sampling: Sampling
    ) -> None:
        self._pool, self._weights, self._requests, self._sampling = pool, weights, requests, sampling
        self._trajectories = [
            Trajectory(request.prompt, version=weights.version, temperature=sampling.temperature or 1.0)
            for request in requests
        ]
        groups = groupby(request.prompt if request.group is None else request.group for request in requests)
        self._homes = [home for (_, group), home in zip(groups, pool.turns, strict=False) for _ in group]
        self._replies: queue.SimpleQueue[tuple[int, Future[tuple[Turn, int]]]] = queue.SimpleQueue()
        self._waiting: dict[int, Dialogue] = {}
        self._open = len(requests)

    def run(self) -> list[Trajectory]:
        try:
            for row in range(len(self._requests)):
                self._ask(row)
            while self._open:
                reply = None
                with suppress(queue.Empty):
                    reply = self._replies.get(timeout=_POLL_SECONDS if self._waiting else 1)
                if reply:
                    self._append(reply[0], *reply[1].result())
                if self._replies.empty():
                    self._resume()
        finally:
            self._pool.cancel()
        return self._trajectories

    def _ask(self, row: int) -> None:
        request, trajectory, sampling = self._requests[row], self._trajectories[row], self._sampling
        stream = np.random.SeedSequence(request.seed, spawn_key=[len(trajectory.tokens)])
        options = {
            "prompt": trajectory.sequence.ids + trajectory.observations.get(len(trajectory.tokens), ()),
            "max_tokens": request.tokens_left(trajectory, sampling),
            "temperature": sampling.temperature,
            "stop_token_ids": sorted(sampling.stop_ids),
            "seed": int(stream.generate_state(1, np.uint64)[0]) >> 1,
        }
        future = self._pool.ask(self._weights, options, self._homes[row])
        future.add_done_callback(lambda done: self._replies.put((row, done)))

    def _append(self, row: int, turn: Turn, server: int) -> None:
        request, trajectory = self._requests[row], self._trajectories[row]
        self._homes[row] = server
        trajectory.tokens += turn.tokens
        trajectory.logprobs += turn.logprobs
        trajectory.entropy -= sum(turn.logprobs)  # an unbiased estimate: a server gives no distributions
        trajectory.finished = turn.tokens[-1] in self._sampling.stop_ids
        if trajectory.finished and request.dialogue:
            request.dialogue.answer(trajectory)
            self._waiting[row] = request.dialogue
        else:
            self._end(row)

    def _resume(self) -> None:
        for row in [row for row, dialogue in self._waiting.items() if dialogue.is_answered()]:
            trajectory, ids = self._trajectories[row], self._waiting.pop(row).observation()
            trajectory.finished = ids is None
            if ids is not None and self._requests[row].tokens_left(trajectory, self._sampling, len(ids)) > 0:
                trajectory.observations[len(trajectory.tokens)] = ids
                self._ask(row)
            else:
                self._end(row)

    def _end(self, row: int) -> None:
        self._open -= 1
        if on_end := self._requests[row].on_end:
            on_end(self._trajectories[row])
