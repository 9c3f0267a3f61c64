"""Asks a judge behind an OpenAI-compatible endpoint, and says why if it gives no verdict."""

import asyncio
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from burnish.background import event_loop
from burnish.errors import BurnishError, InputError, brief, require_plain_key
from burnish.rewards.base import Failure
from burnish.rewards.judge_api import (
    Declined,
    TokenOdds,
    connect,
    is_moderated,
    local_judge,
    message_text,
    rejected_field,
    token_odds,
)

_OPENAI = "https://api.openai.com/v1"
_LOGPROBS = {"logprobs": True, "top_logprobs": 5}  # some servers allow no more

Read = Callable[[str, Sequence[TokenOdds]], list[float] | Failure]  # a score for each response of a case


@dataclass(frozen=True)
class Verdict:
    scores: list[float] | Failure
    prompt_tokens: int = 0
    completion_tokens: int = 0


class JudgeClient:
    def __init__(
        self,
        model: str,
        base_url: str | None,
        request: Mapping[str, Any],
        api_key_env: str,
        concurrency: int,
        timeout: float,
        retries: int,
        serve: bool,
    ) -> None:
        options = {"temperature": 0, **request, "model": model}
        self.options = {key: value for key, value in options.items() if value is not None}
        self._may_add_odds = bool(request.get("logprobs", True))
        self._needs_temperature, self._takes_logprobs = bool(request.get("temperature")), False
        self._url = base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI
        self._server = local_judge(model) if serve else None
        self._key_name, self._key = api_key_env, "" if serve else os.environ.get(api_key_env, "").strip()
        self._timeout, self._retries, self._concurrency = timeout, retries, concurrency
        self._client: Any = None
        self._fatal: BurnishError | None = None

    def start(self, name: str, wants_odds: bool) -> None:
        self.name, self.options = (
            name,
            (_LOGPROBS if wants_odds and self._may_add_odds else {}) | self.options,
        )
        self._fields = {key: value for key, value in self.options.items() if key != "model"}  # as sent
        if not self._server and not self._key and self._url == _OPENAI:
            raise InputError(
                f"The reward '{self.name}' has no key for OpenAI. Set {self._key_name} in the environment, "
                "or give it the base_url of another server."
            )
        require_plain_key(self._key, self._key_name)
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

    def close(self) -> None:
        if self._client:
            wait([asyncio.run_coroutine_threadsafe(self._client.close(), event_loop("judges"))], 5)
        if self._server:
            self._server.close()

    def ask(self, messages: list[Any], read: Read) -> Future[Verdict]:
        if self._fatal:
            raise self._fatal
        return asyncio.run_coroutine_threadsafe(self._ask(messages, read), event_loop("judges"))

    async def _ask(self, messages: list[Any], read: Read) -> Verdict:
        async with self._slots:
            if self._fatal:
                raise self._fatal
            try:
                reply = await self._send(messages)
            except Exception as error:  # a broken server can make the client raise anything
                return Verdict(self._failure(error))
        usage = getattr(reply, "usage", None)
        counts = (getattr(usage, name, 0) for name in ("prompt_tokens", "completion_tokens"))
        return Verdict(self._read(reply, read), *(count if isinstance(count, int) else 0 for count in counts))

    async def _send(self, messages: list[Any]) -> Any:
        """Reasoning models take no temperature, and have another name for max_tokens. Their errors say so.

        Servers refuse log-probabilities in all manner of words, so a request is simply tried without them.
        """
        left_out: set[str] = set()
        while True:
            fields = {key: value for key, value in self._fields.items() if key not in left_out}
            try:
                reply = await self._client.chat.completions.create(
                    model=self.options["model"], messages=messages, extra_body=fields
                )
            except Exception as error:
                rejected = rejected_field(error, fields)
                is_refusal = getattr(error, "status_code", None) in (400, 403, 422, 501)
                if rejected == "max_tokens" or (rejected == "temperature" and not self._needs_temperature):
                    if rejected == "max_tokens":
                        self._fields.setdefault("max_completion_tokens", fields[rejected])
                    self._fields.pop(rejected, None)
                elif (
                    is_refusal and "logprobs" in fields and not (self._takes_logprobs or is_moderated(error))
                ):
                    left_out = {*_LOGPROBS}
                else:
                    raise
            else:
                self._takes_logprobs |= "logprobs" in fields
                for key in left_out:
                    self._fields.pop(key, None)
                return reply

    def _failure(self, error: Exception) -> Failure:
        """Raises InputError if every other request would fail too."""
        reason = f"{type(error).__name__}: {self._quoted(error)}"
        if getattr(error, "status_code", None) in (400, 403, 422, 451) and is_moderated(error):
            return Declined(f"the server's moderation blocked the request ({reason})")
        if advice := self._advice(error):
            self._fatal = InputError(f"The reward '{self.name}' was refused ({reason}). {advice}")
            raise self._fatal from None
        return Failure(f"the request to {_public(self._client.base_url)} failed ({reason})")

    def _read(self, reply: Any, read: Read) -> list[float] | Failure:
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
        return read(text, token_odds(choice) if self.options.get("logprobs") else [])

    def _advice(self, error: Exception) -> str | None:
        """For the answers that no retry and no other completion will change."""
        if field := rejected_field(error, self._fields):
            return f"Take '{field}' out of its 'request'."
        status = getattr(error, "status_code", None)
        if status in (401, 403):
            return f"Put a key that {_public(self._url)} accepts in {self._key_name}."
        return "Check its 'model' and its 'base_url', which usually ends with /v1." if status == 404 else None

    def _quoted(self, error: object) -> str:
        return self._without_key(" ".join(str(error).split()))[:300]

    def _without_key(self, text: str) -> str:
        """A server may quote the key back. A placeholder such as "1" is no secret, and may be the score."""
        return text.replace(self._key, "***") if len(self._key) >= 8 else text


def _public(url: object) -> str:
    """One from the environment may hold a password, or a key in its query."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", str(url))
