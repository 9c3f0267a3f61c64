"""The built-in `judge`: a model behind any OpenAI-compatible endpoint grades by a rubric."""

import asyncio
import hashlib
import json
import os
import re
from collections import deque
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, validate_call

from burnish.background import event_loop
from burnish.config.fields import Count, Integer, Location, Number, Positive, Section
from burnish.config.schema import JUDGE_CACHE
from burnish.data.row import Row, require_column
from burnish.errors import BurnishError, InputError, RunFailed, brief
from burnish.rewards.base import Batch, Completion, Failure, Reward, RewardContext, Score
from burnish.rewards.judge_api import (
    Declined,
    connect,
    is_moderated,
    local_judge,
    message_text,
    rejected_field,
)
from burnish.rewards.verdicts import VerdictCache, briefing, case, read_score

_WINDOW = 100  # requests that the failure budget looks back over
_OPENAI = "https://api.openai.com/v1"


class Example(Section):
    prompt: str
    response: str
    reference: str | None = None
    score: Number


@dataclass(frozen=True)
class _Verdict:
    score: float | Failure
    prompt_tokens: int = 0
    completion_tokens: int = 0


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
    ) -> None:
        if scale[0] >= scale[1] or any(not scale[0] <= e.score <= scale[1] for e in examples or ()):
            raise InputError("A judge's 'scale' is [worst, best], and holds its examples' scores. Fix it.")
        if serve and base_url:
            raise InputError(
                "A judge with 'serve' starts its own server. Set serve=false, or drop 'base_url'."
            )
        self._scale, self._reference, self._max_failures = scale, reference, max_failures
        self._briefing = briefing(rubric, scale, bool(reference), [dict(e) for e in examples or ()])
        options = {"temperature": 0} | (request or {}) | {"model": model}
        self._options = {key: value for key, value in options.items() if value is not None}
        self._fields = {key: value for key, value in self._options.items() if key != "model"}  # as sent
        self._needs_temperature = bool((request or {}).get("temperature"))
        self._url = base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI
        self._server = local_judge(model) if serve else None
        self._key_name, self._key = api_key_env, "" if serve else os.environ.get(api_key_env, "").strip()
        self._timeout, self._retries = timeout, retries
        self._cache_setting, self._concurrency = cache, concurrency
        self._client: Any = None
        self._asked: dict[str, Future[_Verdict]] = {}
        self._failed: deque[bool] = deque(maxlen=_WINDOW)
        self._fatal: BurnishError | None = None

    def check(self, rows: Iterable[Row]) -> list[str]:
        if self._reference:
            require_column(rows, self._reference, f"the reward '{self.name}'")
        return []

    def start(self, context: RewardContext) -> list[str]:
        folder = context.folder
        if not self._server and not self._key and self._url == _OPENAI:
            raise InputError(
                f"The reward '{self.name}' has no key for OpenAI. Set {self._key_name} in the environment, "
                "or give it the base_url of another server."
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{self._key_name} holds characters that no key has. Set it again.")
        path = folder / JUDGE_CACHE if folder and self._cache_setting else None
        path = Path(self._cache_setting) if isinstance(self._cache_setting, str) else path
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise InputError(f"The reward '{self.name}' cannot keep its cache at {path}. Name a file.")
        self._cache, self._system_prompt = VerdictCache(path), context.system_prompt
        try:
            _ = urlsplit(self._url).port
        except ValueError:
            raise InputError(
                f"The reward '{self.name}' has a base_url that is not a URL. Check its host and port."
            ) from None
        if self._server:
            self._server.start()
        url = f"{self._server.url}/v1" if self._server else self._url
        self._client = connect(url, self._key, self._timeout, self._retries)
        self._slots = asyncio.Semaphore(self._concurrency)
        return []

    def begin(self, completion: Completion) -> None:
        self._submit(completion)

    def score(self, batch: Batch) -> list[Score]:
        keys = [self._submit(completion) for completion in batch.completions]
        verdicts: dict[str, _Verdict] = {}
        try:
            while waiting := {future: key for key, future in self._asked.items() if key not in verdicts}:
                for future in wait(waiting, return_when=FIRST_COMPLETED).done:
                    verdicts[waiting[future]] = self._counted(future.result())
        finally:
            self._forget()
            self._cache.add({key: v.score for key, v in verdicts.items() if isinstance(v.score, float)})
        for name, count in (
            ("requests", len(verdicts)),
            ("prompt_tokens", sum(verdict.prompt_tokens for verdict in verdicts.values())),
            ("completion_tokens", sum(verdict.completion_tokens for verdict in verdicts.values())),
        ):
            batch.log_count(f"rewards/{self.name}/{name}", count)
        return [verdicts[key].score if key in verdicts else self._cache.scores.get(key) for key in keys]

    def close(self) -> None:
        self._forget()
        if self._client:
            wait([asyncio.run_coroutine_threadsafe(self._client.close(), event_loop("judges"))], 5)
        if self._server:
            self._server.close()

    def _submit(self, completion: Completion) -> str:
        """Ask, unless the same has been asked. Returns the request's key."""
        if self._fatal:
            raise self._fatal
        if completion.episode and completion.episode.failure:
            return ""
        messages = completion.row.conversation(self._system_prompt)
        shown = case(
            messages[0]["content"] if len(messages) == 1 else messages,
            completion.episode.transcript if completion.episode else completion.text,
            completion.row.columns[self._reference] if self._reference else None,
        )
        body = self._options | {"messages": [*self._briefing, shown]}
        key = hashlib.sha256(json.dumps(body, sort_keys=True, default=str).encode()).hexdigest()[:32]
        if key not in self._cache.scores and key not in self._asked:
            self._asked[key] = asyncio.run_coroutine_threadsafe(self._ask(body), event_loop("judges"))
        return key

    async def _ask(self, body: dict[str, Any]) -> _Verdict:
        async with self._slots:
            if self._fatal:
                raise self._fatal
            try:
                reply = await self._send(body["model"], body["messages"])
            except Exception as error:  # a broken server can make the client raise anything
                return _Verdict(self._failure(error))
        usage = getattr(reply, "usage", None)
        counts = (getattr(usage, name, 0) for name in ("prompt_tokens", "completion_tokens"))
        return _Verdict(self._read(reply), *(count if isinstance(count, int) else 0 for count in counts))

    async def _send(self, model: str, messages: list[Any]) -> Any:
        """Reasoning models take no temperature, and have another name for max_tokens. Their errors say so."""
        while True:
            fields = dict(self._fields)
            try:
                return await self._client.chat.completions.create(
                    model=model, messages=messages, extra_body=fields
                )
            except Exception as error:
                rejected = rejected_field(error, fields)
                if rejected == "max_tokens":
                    self._fields.setdefault("max_completion_tokens", fields[rejected])
                elif rejected != "temperature" or self._needs_temperature:
                    raise
                self._fields.pop(rejected, None)

    def _failure(self, error: Exception) -> Failure:
        """Raises InputError if every other request would fail too."""
        reason = f"{type(error).__name__}: {self._quoted(error)}"
        if getattr(error, "status_code", None) in (400, 403, 422, 451) and is_moderated(error):
            return Declined(f"the server's moderation blocked the request ({reason})")
        if advice := self._advice(error):
            self._fatal = InputError(f"The reward '{self.name}' was refused ({reason}). {advice}")
            raise self._fatal from None
        return Failure(f"the request to {_public(self._client.base_url)} failed ({reason})")

    def _read(self, reply: Any) -> float | Failure:
        if error := getattr(reply, "error", None):  # a gateway that has already answered 200
            kind = Declined if is_moderated(error) else Failure
            return kind(f"the server answered with an error ({self._quoted(error)})")
        try:
            choice = reply.choices[0]
            ending = getattr(choice, "finish_reason", None)
            if ending == "content_filter":
                return Declined("the server's content filter withheld the verdict")
            text, refusal = map(self._without_key, message_text(choice.message))
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):
            return Failure("the server's answer is not a chat completion")
        if refusal or ending == "refusal":
            return Declined(f"the judge refused to grade: {brief(refusal)}")
        if ending == "length":  # its last number may be anything
            return Failure("the verdict was cut off at the request's max_tokens, which reasoning uses up too")
        score = read_score(text, self._scale)
        if score is None:
            low, high = self._scale
            return Failure(f"the verdict has no score from {low:g} to {high:g}: {brief(text.strip()[-55:])}")
        return score

    def _advice(self, error: Exception) -> str | None:
        """For the answers that no retry and no other completion will change."""
        if field := rejected_field(error, self._fields):
            return f"Take '{field}' out of its 'request'."
        status = getattr(error, "status_code", None)
        if status in (401, 403):
            return f"Put a key that {_public(self._url)} accepts in {self._key_name}."
        return "Check its 'model' and its 'base_url', which usually ends with /v1." if status == 404 else None

    def _counted(self, verdict: _Verdict) -> _Verdict:
        if isinstance(verdict.score, Declined):
            return verdict
        self._failed.append(isinstance(verdict.score, Failure))
        if isinstance(verdict.score, Failure) and sum(self._failed) > self._max_failures:
            raise RunFailed(
                f"The reward '{self.name}' failed on {sum(self._failed)} of its last {len(self._failed)} "
                f"requests, which is over its max_failures={self._max_failures}. The last time, "
                f"{verdict.score.reason}. Fix that, and run again to resume."
            )
        return verdict

    def _forget(self) -> None:
        asked, self._asked = self._asked, {}
        for future in asked.values():
            future.cancel()

    def _quoted(self, error: object) -> str:
        return self._without_key(" ".join(str(error).split()))[:300]

    def _without_key(self, text: str) -> str:
        """A server may quote the key back. A placeholder such as "1" is no secret, and may be the score."""
        return text.replace(self._key, "***") if len(self._key) >= 8 else text


def _public(url: object) -> str:
    """One from the environment may hold a password, or a key in its query."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", str(url))
