"""What OpenAI-compatible servers differ in: their URLs, the fields they reject, and how they decline."""

import asyncio
import importlib.util
import math
import os
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from burnish.errors import InputError
from burnish.local_server import LocalServer
from burnish.rewards.base import Failure

_MODERATED = re.compile(
    r"content[_ ]?(?:filter|policy|management)|moderation|flagged|invalid_prompt|policy_?violation"
    r"|(?:bio|cyber)_policy|usage polic|data_?inspection|prohibited_content",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(r"unsupported|not support|deprecated", re.IGNORECASE)


class TokenOdds(NamedTuple):
    """A token of a verdict, and the probabilities of the likeliest ones in its place."""

    text: str
    others: dict[str, float]


class Declined(Failure):
    """The judge would not grade this completion. It is not broken, so that is no reason to stop a run."""


def local_judge(model: str) -> LocalServer:
    """`transformers serve`, for a judge that has no server of its own."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise InputError("A judge with 'serve' needs a web server. Install Burnish with its extra 'serve'.")
    # Most CPUs compute 16-bit products slowly.
    dtype = "auto" if os.path.exists("/dev/nvidiactl") else "float32"  # noqa: PTH110
    return LocalServer(
        ["transformers.cli.transformers", "serve", model, "--dtype", dtype],
        os.environ,
        f"The judge '{model}' could not be served ({{}}). Check its 'model'.",
    )


def connect(url: str, key: str, timeout: float, retries: int) -> Any:
    """A client whose retries back off and honour Retry-After, and whose `timeout` is each try's deadline."""
    import httpx2
    import openai  # slow to import

    class WithDeadline(openai.DefaultAsyncHttpxClient):
        async def send(self, request: Any, **options: Any) -> Any:
            """The client's own timeout starts again with each byte that arrives."""
            try:
                async with asyncio.timeout(timeout):
                    return await super().send(request, **options)
            except TimeoutError:
                raise httpx2.ReadTimeout("the deadline passed", request=request) from None

    base_url, _, query = url.partition("?")  # the client would put its path after the query
    parameters = dict(parse_qsl(query, keep_blank_values=True))
    return openai.AsyncOpenAI(
        base_url=base_url.rstrip("/").removesuffix("/chat/completions"),
        api_key=key or "none",
        default_query=parameters,
        default_headers={"api-key": key} if key and "api-version" in parameters else None,  # Azure's header
        timeout=timeout,
        max_retries=retries,
        http_client=WithDeadline(),
    )


def is_moderated(error: object) -> bool:
    return bool(_MODERATED.search(_described(error)))


def rejected_field(error: Exception, fields: dict[str, Any]) -> str | None:
    """The field of a request that the model does not support, if that is what the error says."""
    if getattr(error, "status_code", None) not in (400, 422) or not _UNSUPPORTED.search(_described(error)):
        return None
    named = [getattr(error, "param", None), *re.findall(r"\w+", str(error))]
    return next((name for name in named if isinstance(name, str) and name in fields), None)


def _described(error: object) -> str:
    """The client's message for an error leaves out its code."""
    return f"{error} {getattr(error, 'body', '')}"


def token_odds(choice: Any) -> list[TokenOdds]:
    """Nothing, unless the server gave log-probabilities in OpenAI's form."""
    try:
        return [
            TokenOdds(
                str(token.token),
                {str(each.token): math.exp(each.logprob) for each in (*(token.top_logprobs or ()), token)},
            )
            for token in choice.logprobs.content
        ]
    except (AttributeError, TypeError, OverflowError):
        return []


def message_text(message: Any) -> tuple[str, str]:
    """What a reply says, and its refusal. Content is a string or a list of parts, some of them reasoning."""
    content, refusal = message.content or "", getattr(message, "refusal", None) or ""
    if isinstance(content, str):
        return content, str(refusal)
    parts = [{"type": "text", "text": part} if isinstance(part, str) else dict(part) for part in content]
    return (
        "".join(part["text"] for part in parts if part.get("type") in ("text", "output_text")),
        str(refusal) + "".join(part["refusal"] for part in parts if part.get("type") == "refusal"),
    )
