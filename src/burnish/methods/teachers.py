"""What gives the log-probabilities of a student's tokens: a model in this process, or a vLLM server."""

import asyncio
import math
import os
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from burnish.background import event_loop
from burnish.config.methods import TeacherConfig
from burnish.core.sequences import Trajectory
from burnish.errors import InputError, RunFailed, require_plain_key
from burnish.learner.token_learner import TokenLearner
from burnish.model.engines.base import Wanted
from burnish.model.loading.source import Source
from burnish.rewards.judge_api import connect

T = TypeVar("T")
_SAME_FAMILY = "Choose a teacher of the student's family, or train by SFT on what this one writes."
_CONCURRENCY, _SECONDS, _RETRIES = 64, 600, 6


class Mark(NamedTuple):
    """What a teacher says of one sampled token."""

    logprob: float
    top_logprob: float  # of its own likeliest token in that place
    top_id: int


class Teacher(Protocol):
    fingerprint: str  # of its weights, where they are in a folder

    def score(self, trajectories: Sequence[Trajectory]) -> list[list[Mark]]: ...


class LocalTeacher:
    """It scores at the student's temperature, and among the same candidates, so a copy of it has no KL."""

    def __init__(self, source: Source, student: Source, load: Callable[[], TokenLearner]) -> None:
        self._name, self._longest = source.adapter or source.base, source.context_length
        theirs, own = source.tokenizer.get_vocab(), student.tokenizer.get_vocab()
        if others := sorted(theirs.items() ^ own.items()):
            raise InputError(
                f"The teacher {self._name} has another tokenizer than the student: they differ on the token "
                f"{others[0][0]!r}, for one. {_SAME_FAMILY}"
            )
        self._vocabulary, self.fingerprint, self._model = source.vocabulary, source.fingerprint(), load()

    def score(self, trajectories: Sequence[Trajectory]) -> list[list[Mark]]:
        for sequence in (each.sequence for each in trajectories if each.tokens):
            if self._longest and len(sequence.context) > self._longest:
                raise InputError(
                    f"The teacher {self._name} reads at most {self._longest:,} tokens, and a prompt with its "
                    f"completion has {len(sequence.ids):,}. Lower max_new_tokens, or use shorter prompts."
                )
            if max(sequence.ids) >= self._vocabulary:
                raise RunFailed(
                    f"The student sampled the token {max(sequence.ids)}, for which the teacher {self._name} "
                    "has no row. Resize the teacher's embeddings to the student's."
                )
        if not trajectories:
            return []
        scores = self._model.score(trajectories, Wanted(top=True))
        if not scores.tokens.logprobs.isfinite().all():
            raise RunFailed(f"The teacher {self._name} gives outputs that are not finite. Try dtype=float32.")
        fields = scores.tokens.logprobs, scores.tokens.top_logprobs, scores.tokens.top_ids
        rows = scores.by_item(torch.stack([field for field in fields if field is not None], 1))
        marks = {
            item: [Mark(own, top, int(token)) for own, top, token in part.tolist()]
            for item, part in zip(scores.items, rows, strict=True)
        }
        return [marks.get(item, []) for item in range(len(trajectories))]


class ServedTeacher:
    fingerprint = ""

    def __init__(self, settings: TeacherConfig, student: Source) -> None:
        self._settings, self._key = settings, os.environ.get(settings.api_key_env, "").strip()
        require_plain_key(self._key, settings.api_key_env)
        tokenizer = student.tokenizer
        ids = sorted({*range(0, len(tokenizer), len(tokenizer) // 500 + 1), *tokenizer.added_tokens_decoder})
        text = tokenizer.decode(ids) + " 1234 words, naïvely\n\n  spaced."
        (theirs,) = self._ask(
            "/tokenize", [{"prompt": text, "add_special_tokens": False}], lambda _, reply: reply["tokens"]
        )
        if theirs != tokenizer.encode(text, add_special_tokens=False, verbose=False):
            raise InputError(
                f"The teacher at {settings.base_url} has another tokenizer than the student. {_SAME_FAMILY}"
            )

    def score(self, trajectories: Sequence[Trajectory]) -> list[list[Mark]]:
        def mark(token: int, given: dict[str, Any]) -> Mark:
            values = {int(key): float(value["logprob"]) for key, value in given.items()}
            if not all(map(math.isfinite, values.values())):
                raise ValueError("its log-probabilities are not finite")
            top = max(values, key=values.__getitem__)
            return Mark(values[token], values[top], top)

        def read(body: dict[str, Any], reply: Any) -> list[Mark]:
            pairs = zip(body["prompt"][1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True)
            return [mark(*pair) for pair in pairs]

        prompts = list(dict.fromkeys(each.sequence.ids for each in trajectories if each.tokens))
        bodies = [{"prompt": ids, "max_tokens": 1, "temperature": 1, "prompt_logprobs": 1} for ids in prompts]
        known = dict(zip(prompts, self._ask("/v1/completions", bodies, read), strict=True))
        sequences = (each.sequence for each in trajectories)
        return [[known[each.ids][place - 1] for place in each.trained] for each in sequences]

    def _ask(self, path: str, bodies: list[dict[str, Any]], read: Callable[[Any, Any], T]) -> list[T]:
        settings, slots = self._settings, asyncio.Semaphore(_CONCURRENCY)

        async def one(client: Any, body: dict[str, Any]) -> T:
            async with slots:
                reply = await client.post(path, cast_to=object, body=body | {"model": settings.model})
            return read(body, reply)

        async def every() -> list[T]:
            client = connect(str(settings.base_url), self._key, _SECONDS, _RETRIES)
            async with client, asyncio.TaskGroup() as group:
                tasks = [group.create_task(one(client, body)) for body in bodies]
            return [task.result() for task in tasks]

        try:
            return _wait_for(every())
        except ExceptionGroup as errors:  # a broken server can make the client raise anything
            said = " ".join(f"{type(error := errors.exceptions[0]).__name__}: {error}".split())
            raise RunFailed(
                f"The teacher at {settings.base_url} did not answer {path} as vLLM does "
                f"({(said.replace(self._key, '***') if self._key else said)[:400]}). Check teacher.model, "
                f"{settings.api_key_env} and the server, and run again to resume."
            ) from None


def _wait_for(work: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(work, event_loop("servers"))
    try:
        return future.result()
    finally:
        future.cancel()
