"""Decides what each decode step computes. It holds no tensors.

Each prompt is read once. Completions that agree so far are one branch, computed once. One that ends makes
room for the next request. In an episode, a completion waits in the cache for its observation.
"""

import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from burnish.core.rollouts import Dialogue, Request, Sampling
from burnish.core.sequences import Ids, Trajectory, shared_length

_POLL_SECONDS = 0.002
_ROOT = -1  # stands for a row, and holds what all prompts begin with


@dataclass(frozen=True)
class Limits:
    rows: int  # completions in the cache
    read_tokens: int  # of prompts, in one step
    held_tokens: int  # of prompts, in the cache
    refill: float = 1  # the share of the rows that must be free before more join. At 1, batches take turns
    siblings: int | None = None  # the most rows that may grow from one reading of a prompt
    is_eager: bool = False  # whether an episode goes on once it is answered, so that timing decides batches


class Drawn(NamedTuple):
    token: int
    logprob: float
    entropy: float
    candidates: list[Any]  # one array of ids or, without top-k and top-p, none


class Scheduler:
    """A row is a request's index. `live` has the rows that are to draw next, each with its row of logits."""

    def __init__(self, requests: Sequence[Request], sampling: Sampling, version: int, limits: Limits) -> None:
        self._requests, self._sampling, self._limits = requests, sampling, limits
        temperature, prompts = sampling.temperature or 1.0, [request.prompt for request in requests]
        self.trajectories = [Trajectory(ids, version=version, temperature=temperature) for ids in prompts]
        groups = (list(rows) for _, rows in groupby(range(len(prompts)), prompts.__getitem__))
        self._queue = deque(piece for group in groups for piece in _cut(group, limits.rows))
        self._refills = limits.refill < 1
        self._root: Ids = ()  # later prompts join as its children. It may be empty
        if prompts and self._refills:
            shared, shortest = shared_length(min(prompts), max(prompts)), min(map(len, prompts))
            self._root = prompts[0][: min(shared, shortest - 1)]  # each must have a token left to read
        self.live: dict[int, int] = {}
        self._branches: dict[int, int] = {}  # of each row that is in the cache
        self._waiting: dict[int, Dialogue] = {}
        self._runs: dict[int, Ids] = {}  # what each row must read next
        self._groups: dict[int, int] = {}  # the first row of each row's group
        self._held: Counter[int] = Counter()  # the rows that each group still has in the cache

    def begin(self) -> list[Ids]:
        """The prompts for an empty cache, or none if all is done."""
        prompts: list[Ids] = []
        self._branches = {}
        for group in self._admitted(shares_prefixes=self._limits.siblings is None):
            for rows in _cut(group, self._limits.siblings or len(group)):
                self._branches |= dict.fromkeys(rows, len(prompts))
                prompts.append(self._requests[rows[0]].prompt)
        self.live = dict(self._branches)
        if self._refills and self._queue:
            self._branches[_ROOT] = len(prompts)
            prompts.append(self._root)
        return prompts

    def append(self, tokens: Iterable[Drawn]) -> None:
        """One for each live row."""
        for row, drawn in zip(self.live, tokens, strict=True):
            trajectory, request = self.trajectories[row], self._requests[row]
            trajectory.tokens.append(drawn.token)
            trajectory.logprobs.append(drawn.logprob)
            trajectory.candidates += drawn.candidates
            trajectory.entropy += drawn.entropy
            trajectory.finished = drawn.token in self._sampling.stop_ids
            if request.on_token:
                request.on_token(trajectory)
            if not trajectory.finished and self._may_grow(row):
                self._runs[row] = (drawn.token,)
            elif trajectory.finished and request.dialogue:
                request.dialogue.answer(trajectory)
                self._waiting[row] = request.dialogue
            else:
                self._end(row)

    def step(self) -> tuple[list[int], list[Ids]] | None:
        """The parents and runs for `Decoder.decode`, or None if the cache is done with."""
        while True:
            self._resume()
            self._refill()
            if self._runs or not self._waiting:
                break
            time.sleep(_POLL_SECONDS)
        runs, self._runs = self._runs, {}
        children: dict[tuple[int, Ids], int] = {}
        self._branches = {
            row: children.setdefault((self._branches[row], runs.get(row, ())), len(children))
            for row in (*runs, *self._waiting, *[_ROOT] * bool(self._refills and self._queue))
        }
        self.live = {row: self._branches[row] for row in runs}
        return ([parent for parent, _ in children], [run for _, run in children]) if runs else None

    def _resume(self) -> None:
        """Unless `is_eager`, all episodes start their next turn together."""
        if self._runs and not self._limits.is_eager:
            return
        for row, dialogue in sorted(self._waiting.items()):
            if self._limits.is_eager and not dialogue.is_answered():
                continue
            del self._waiting[row]
            trajectory, ids = self.trajectories[row], dialogue.observation()
            trajectory.finished = ids is None
            if ids is not None and self._may_grow(row, len(ids)):
                trajectory.observations[len(trajectory.tokens)] = ids
                self._runs[row] = (trajectory.tokens[-1], *ids)
            else:
                self._end(row)

    def _refill(self) -> None:
        if self._refills and len(self._groups) <= (1 - self._limits.refill) * self._limits.rows:
            for row in (row for group in self._admitted(shares_prefixes=False) for row in group):
                self._branches[row] = self._branches[_ROOT]
                self._runs[row] = self._requests[row].prompt[len(self._root) :]

    def _admitted(self, shares_prefixes: bool) -> list[list[int]]:
        """The next groups, as far as they fit. An empty cache takes one in any case."""
        limits, previous, read = self._limits, self._root, 0
        admitted: list[list[int]] = []
        while self._queue and len(self._groups) + len(self._queue[0]) <= limits.rows:
            group = self._queue[0]
            prompt = self._requests[group[0]].prompt
            read += len(prompt) - (shared_length(previous, prompt) if shares_prefixes else len(self._root))
            held = sum(len(self._requests[row].prompt) - len(self._root) for row in (*self._held, group[0]))
            if (admitted and read > limits.read_tokens) or (self._groups and held > limits.held_tokens):
                break
            admitted.append(self._queue.popleft())
            self._groups |= dict.fromkeys(group, group[0])
            self._held[group[0]], previous = len(group), prompt
        return admitted

    def _may_grow(self, row: int, extra: int = 0) -> bool:
        return self._requests[row].tokens_left(self.trajectories[row], self._sampling, extra) > 0

    def _end(self, row: int) -> None:
        self._held -= Counter([self._groups.pop(row)])
        if on_end := self._requests[row].on_end:
            on_end(self.trajectories[row])


def _cut(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
