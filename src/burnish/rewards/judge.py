"""The built-in `judge`: a language model grades each completion by a rubric, or ranks each group."""

import hashlib
import json
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, validate_call

from burnish.config.fields import Count, Integer, Location, Number, Positive, Section
from burnish.config.schema import JUDGE_CACHE
from burnish.data.messages import Message
from burnish.data.row import Row, require_column
from burnish.errors import InputError, RunFailed, brief
from burnish.plugins import load_function
from burnish.rewards.base import Batch, Completion, Failure, Reward, RewardContext, Score
from burnish.rewards.judge_api import Declined, TokenOdds
from burnish.rewards.judge_client import JudgeClient, Read, Verdict
from burnish.rewards.rankings import ranking_briefing, read_ranking
from burnish.rewards.verdicts import VerdictCache, briefing, case, expected_score, read_score

_WINDOW = 100  # requests that the failure budget looks back over

Ticket = tuple[str, int] | Score  # a case's key and a response's place in it, unless there is nothing to ask


class Example(Section):
    prompt: str
    response: str
    reference: str | None = None
    score: Number


class Judge(Reward):
    @validate_call
    def __init__(
        self,
        model: Location,
        rubric: Annotated[str, Field(min_length=1)],
        base_url: Annotated[str, Field(pattern=r"^https?://[^/\s]+")] | None = None,
        scale: tuple[Number, Number] = (0, 10),
        reference: str | None = None,
        examples: list[Example] | None = None,
        request: dict[str, Any] | None = None,
        api_key_env: str = "OPENAI_API_KEY",
        concurrency: Count = 8,
        timeout: Positive = 120.0,
        retries: Annotated[Integer, Field(ge=0)] = 4,
        max_failures: Annotated[Integer, Field(ge=0, le=_WINDOW)] = 25,
        cache: bool | Location = True,
        serve: bool = False,
        local: bool = False,
        rank: bool = False,
    ) -> None:
        if scale[0] >= scale[1] or any(not scale[0] <= e.score <= scale[1] for e in examples or ()):
            raise InputError("A judge's 'scale' is [worst, best], and holds its examples' scores. Fix it.")
        if serve and base_url:
            raise InputError(
                "A judge with 'serve' starts its own server. Set serve=false, or drop 'base_url'."
            )
        if local and (serve or base_url or request or rank):
            raise InputError(
                "A 'local' judge needs no server, and writes no text. Drop 'serve', 'base_url', 'request' "
                "and 'rank', or set local=false."
            )
        self._scale, self.reference, self._max_failures, self.ranks = scale, reference, max_failures, rank
        self._grading = briefing(rubric, scale, bool(reference), [dict(e) for e in examples or ()])
        self._ranking = ranking_briefing(rubric, bool(reference))
        fields = ({"logprobs": None} if rank else {}) | (request or {})
        self._client = JudgeClient(model, base_url, fields, api_key_env, concurrency, timeout, retries, serve)
        self._model, self._is_local, self._cache_setting = model, local, cache
        self._local: Any = None
        self._unasked: dict[str, list[Message]] = {}  # for a local judge, which takes them all at once
        self._asked: dict[str, Future[Verdict]] = {}
        self._failed: deque[bool] = deque(maxlen=_WINDOW)

    def check(self, rows: Iterable[Row]) -> list[str]:
        if self.reference:
            require_column(rows, self.reference, f"the reward '{self.name}'")
        return []

    def start(self, context: RewardContext) -> list[str]:
        folder = context.folder
        path = folder / JUDGE_CACHE if folder and self._cache_setting else None
        path = Path(self._cache_setting) if isinstance(self._cache_setting, str) else path
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise InputError(f"The reward '{self.name}' cannot keep its cache at {path}. Name a file.")
        self._cache, self._system_prompt = VerdictCache(path), context.system_prompt
        if self._is_local:
            kind = load_function("burnish.training.local_judge", "LocalJudge")  # it imports torch
            self._local = kind(self._model, self._scale, context)
            return list(self._local.warnings)
        self._client.start(self.name, context.judge_odds)
        return []

    def begin(self, completion: Completion) -> None:
        if not self.ranks and not (completion.episode and completion.episode.failure):
            self._graded(completion)

    def score(self, batch: Batch, shuffles: bool = True) -> list[Score]:
        groups = (list(own) for _, own in groupby(batch.completions, lambda each: each.row.place))
        verdicts: dict[str, Verdict] = {}
        try:
            tickets = [
                ticket
                for group in groups
                for ticket in (
                    self._ranked(group, shuffles) if self.ranks and group[1:] else map(self._graded, group)
                )
            ]
            if unasked := dict(sorted(self._unasked.items())):  # the order in which they ended may vary
                found = self._local.grade(list(unasked.values()))
                verdicts |= dict(zip(unasked, map(self._counted, found), strict=True))
            while waiting := {future: key for key, future in self._asked.items() if key not in verdicts}:
                for future in wait(waiting, return_when=FIRST_COMPLETED).done:
                    verdicts[waiting[future]] = self._counted(future.result())
        finally:
            self._forget()
            given = ((key, v.scores) for key, v in verdicts.items() if not isinstance(v.scores, Failure))
            self._cache.add({_entry(key, at): score for key, own in given for at, score in enumerate(own)})
        for name, count in (
            ("requests", len(verdicts)),
            ("prompt_tokens", sum(verdict.prompt_tokens for verdict in verdicts.values())),
            ("completion_tokens", sum(verdict.completion_tokens for verdict in verdicts.values())),
        ):
            batch.log_count(f"rewards/{self.name}/{name}", count)

        def outcome(key: str, place: int) -> Score:
            scores = verdicts[key].scores if key in verdicts else None
            return scores if isinstance(scores, Failure) else self._cache.scores[_entry(key, place)]

        return [outcome(*ticket) if isinstance(ticket, tuple) else ticket for ticket in tickets]

    def close(self) -> None:
        self._forget()
        self._client.close()
        self._local = None

    def _graded(self, completion: Completion) -> Ticket:
        shown = self._case(completion.row, _response(completion), "response")
        return self._submit([*self._grading, shown], 1, self._read_grade), 0

    def _ranked(self, group: Sequence[Completion], shuffles: bool) -> list[Ticket]:
        """Equal responses are shown once. Hashes order them, so that the order is random and repeats."""
        keys = [_hash([each.row.prompt, _response(each)]) for each in group]
        responses = dict(zip(keys, map(_response, group), strict=True))
        if len(responses) == 1:
            return [0.5] * len(group)
        salt = sorted(responses)
        order = sorted(responses, key=lambda key: _hash([key, salt])) if shuffles else list(responses)
        numbered = {str(number): responses[key] for number, key in enumerate(order, 1)}
        messages = [*self._ranking, self._case(group[0].row, numbered, "responses")]
        asked = self._submit(messages, len(order), partial(_read_ranks, len(order)))
        return [(asked, order.index(key)) for key in keys]

    def _case(self, row: Row, shown: Any, key: str) -> Message:
        messages = row.conversation(self._system_prompt)
        prompt = messages[0]["content"] if len(messages) == 1 else messages
        return case(prompt, shown, row.columns[self.reference] if self.reference else None, key)

    def _submit(self, messages: list[Message], count: int, read: Read) -> str:
        """Ask, unless the same has been asked. Returns the case's key."""
        key = _hash(self._client.options | ({"local": True} if self._local else {}) | {"messages": messages})
        if key not in self._asked and any(_entry(key, at) not in self._cache.scores for at in range(count)):
            if self._local:
                self._unasked[key] = messages
            else:
                self._asked[key] = self._client.ask(messages, read)
        return key

    def _read_grade(self, text: str, tokens: Sequence[TokenOdds]) -> list[float] | Failure:
        if (score := read_score(text, self._scale)) is None:
            low, high = self._scale
            return Failure(f"the verdict has no score from {low:g} to {high:g}: {brief(text.strip()[-55:])}")
        return [expected_score(score, tokens, self._scale)]

    def _counted(self, verdict: Verdict) -> Verdict:
        if isinstance(verdict.scores, Declined):
            return verdict
        self._failed.append(isinstance(verdict.scores, Failure))
        if isinstance(verdict.scores, Failure) and sum(self._failed) > self._max_failures:
            raise RunFailed(
                f"The reward '{self.name}' failed on {sum(self._failed)} of its last {len(self._failed)} "
                f"requests, which is over its max_failures={self._max_failures}. The last time, "
                f"{verdict.scores.reason}. Fix that, and run again to resume."
            )
        return verdict

    def _forget(self) -> None:
        asked, self._asked, self._unasked = self._asked, {}, {}
        for future in asked.values():
            future.cancel()


def _read_ranks(count: int, text: str, tokens: Sequence[TokenOdds]) -> list[float] | Failure:
    return read_ranking(text, count) or Failure(
        f"the verdict does not end with a ranking of all {count} responses: {brief(text.strip()[-55:])}"
    )


def _response(completion: Completion) -> Any:
    return completion.episode.transcript if completion.episode else completion.text


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _entry(key: str, place: int) -> str:
    return f"{key}/{place}" if place else key
