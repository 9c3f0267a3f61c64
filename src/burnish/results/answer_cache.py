"""Keeps what a model has computed for `burnish eval`, so that an evaluation can be stopped and resumed.

Only the model's own work is kept, under its weights and its exact input. Rewards are computed afresh.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from burnish.core.rollouts import Request, RolloutEngine, Sampling, WeightSource
from burnish.core.sequences import Trajectory
from burnish.errors import is_out_of_memory
from burnish.logs.progress import Progress

ANSWER_CACHE = "answer_cache.jsonl"


class AnswerCache:
    def __init__(self, folder: Path, model: object) -> None:
        """`model` identifies the weights and their precision. A folder that is read-only keeps nothing."""
        self._path, self._model, self._entries = folder / ANSWER_CACHE, model, dict[str, Any]()
        with suppress(OSError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):  # a kill may have cut it short
                    key, self._entries[key] = json.loads(line)

    def get(self, question: object) -> Any:
        return self._entries.get(self._key(question))

    def put(self, question: object, answer: Any) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write("\n" + json.dumps([self._key(question), answer], separators=(",", ":")))

    def _key(self, question: object) -> str:
        return hashlib.sha256(repr((self._model, question)).encode()).hexdigest()[:32]


class _Diverged(Exception):
    """An environment has answered otherwise than it did in the episode that was kept."""


class CachedEngine:
    """A `RolloutEngine` that asks another only for what the cache lacks. `engine` may load the weights."""

    is_remote = False

    def __init__(self, engine: Callable[[], RolloutEngine], cache: AnswerCache, progress: Progress) -> None:
        self._engine, self._cache, self._progress = engine, cache, progress
        self._replays_episodes = True

    def prepare(self) -> None: ...

    def serving(self) -> AbstractContextManager[None]:
        return nullcontext()

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> list[Trajectory]:
        kept = [self._recall(request, sampling) for request in requests]
        missing = [request for request, trajectory in zip(requests, kept, strict=True) if not trajectory]
        self._progress.advance(len(requests) - len(missing), is_stored=True)
        watched = [replace(request, on_end=partial(self._keep, request, sampling)) for request in missing]
        fresh = iter(self._engine().submit(watched, sampling) if watched else [])
        return [trajectory or next(fresh) for trajectory in kept]

    def recover(self, error: Exception, requests: int) -> bool:
        if isinstance(error, _Diverged):
            self._replays_episodes = False
            return True
        return is_out_of_memory(error) and self._engine().recover(error, requests)

    def update_weights(self, source: WeightSource) -> None:
        raise NotImplementedError("the weights of a model that is being measured never change")

    def close(self) -> None: ...

    def _keep(self, request: Request, sampling: Sampling, trajectory: Trajectory) -> None:
        answer = [trajectory.tokens, trajectory.finished, list(trajectory.observations.items())]
        self._cache.put(_question(request, sampling), answer)
        self._progress.advance()
        if request.on_end:
            request.on_end(trajectory)

    def _recall(self, request: Request, sampling: Sampling) -> Trajectory | None:
        """The turns of an episode are sent to its environment again, since that gives the rewards."""
        answer = self._cache.get(_question(request, sampling))
        if answer is None or (request.dialogue and not self._replays_episodes):
            return None
        tokens, finished, observed = answer
        observations = {count: tuple(ids) for count, ids in observed}
        if dialogue := request.dialogue:
            for count in [*observations, *[len(tokens)] * (tokens[-1] in sampling.stop_ids)]:
                dialogue.answer(Trajectory(request.prompt, tokens[:count], finished=True))
                ids = dialogue.observation()
                if (ids != observations[count]) if count in observations else (ids is None) != finished:
                    raise _Diverged
        trajectory = Trajectory(request.prompt, tokens, finished=finished, observations=observations)
        if request.on_end:
            request.on_end(trajectory)
        return trajectory


def _question(request: Request, sampling: Sampling) -> object:
    settings = replace(sampling, stop_ids=frozenset()), sorted(sampling.stop_ids)
    return request.prompt, request.seed, request.token_budget, bool(request.dialogue), settings
