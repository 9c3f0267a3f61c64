"""One vLLM server: giving it a version of the weights, and making sure that each reply came from those."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from burnish.config.rollouts import RolloutsConfig
from burnish.core.sequences import Ids
from burnish.errors import InputError, RunFailed, describe
from burnish.local_server import LocalServer
from burnish.rollout.vllm.agreement import Draws, Trial

# A server fills in what a request leaves out from its own defaults, and from the model's generation config.
_NEUTRAL = {
    "n": 1, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "min_tokens": 0, "ignore_eos": True,
    "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "watermarking": False,
    "logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True,
}  # fmt: skip
_DEV_MODE = "To train all weights, use vLLM 0.32 or newer, and start it with VLLM_SERVER_DEV_MODE=1."
_NOT_FOUND = {
    "/v1/models": "Check rollouts.base_url.",
    "/v1/load_lora_adapter": "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, on a host "
    "that sees the run's output folder at the same path.",
    **dict.fromkeys(("/weight_info", "/collective_rpc", "/update_weight_version"), _DEV_MODE),
}
_QUICK_SECONDS, _QUIET_SECONDS = 60, 60  # for a question that takes no computing; between warnings
_DRAWS = 16  # in each trial


class Unavailable(Exception):
    """This try failed. Another may succeed, here or on another server."""


@dataclass(frozen=True)
class Published:
    """A version of the weights, in a folder that the servers can read."""

    version: int
    name: str  # no other weights have ever had it
    folder: Path
    is_adapter: bool
    probe: Ids
    fault: Callable[[str, list[float]], str | None]  # from a server's URL and its log-probabilities of that
    temperature: float  # at which they will be sampled
    trials: list[Trial]
    sampling_fault: Callable[[list[Draws]], str | None]
    least_context: int  # the tokens that a server must take, whatever the prompts


@dataclass(frozen=True)
class Turn:
    tokens: list[int]
    logprobs: list[float]


class Server:
    """After a fault it is left out for twice the time that the fault cost, and for twice that after the next.

    Only one version of the weights may be in use at a time.
    """

    def __init__(
        self,
        url: str,
        key: str,
        settings: RolloutsConfig,
        warn: Callable[[str], None],
        process: LocalServer | None = None,
    ) -> None:
        self.url, self._key, self._settings, self._warn, self._process = url, key, settings, warn, process
        self.back_at, self.fault = 0.0, ""
        self._client = httpx2.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(None, connect=10),
            # A server may close an idle connection just as it is used again.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy is for the way out of the cluster
        )
        self._slots, self._loading = asyncio.Semaphore(settings.concurrency), asyncio.Lock()
        self._verified: Published | None = None
        self._adapters: list[str] = []
        self._tried_with: str | None = None  # its last weights, if its sampling was tried since it started
        self._model, self._loads, self._has_worked = "", 0, False
        self._strikes, self._struck_at, self._warned_at = 0, 0.0, -float("inf")

    @property
    def is_out(self) -> bool:
        return time.monotonic() < self.back_at

    async def sample(self, weights: Published, options: dict[str, Any]) -> Turn:
        async with self._slots:
            await self._prepare(weights)
            with self._noting_faults():
                loads, (choice,) = self._loads, await self._complete(weights, options)
                await self._require_held(weights, loads)
                turn = self._turn(choice, options)
        self._strikes = 0
        return turn

    async def close(self) -> None:
        await self._unload(keep=None)
        await self._client.aclose()

    async def _prepare(self, weights: Published) -> None:
        async with self._loading:
            if self.is_out:
                raise Unavailable(self.fault)
            if self._verified is weights:
                return
            if self._process and not self._process.is_running:
                await asyncio.to_thread(self._process.start)
            with self._noting_faults():
                await self._load(weights)
                await self._verify(weights)
                if not self._tried_with:
                    await self._try_sampling(weights)
            self._verified, self._tried_with, self._has_worked = weights, weights.name, True
            await self._unload(keep=weights.name)

    async def _load(self, weights: Published) -> None:
        cards = (await self._call("/v1/models"))["data"]
        if (longest := cards[0].get("max_model_len")) and longest < weights.least_context:
            raise InputError(
                f"The server {self.url} takes at most {longest:,} tokens, and this run needs "
                f"{weights.least_context:,} or more. Raise its --max-model-len, or lower max_new_tokens or "
                "environment.max_tokens."
            )
        self._model = weights.name if weights.is_adapter else cards[0]["id"]
        held = [card["id"] for card in cards] if weights.is_adapter else [await self._label()]
        if self._tried_with not in held:  # it was started again, perhaps with other flags
            self._tried_with = None
        if weights.name in held:
            return
        if weights.is_adapter:
            self._adapters.append(weights.name)
            await self._call("/v1/load_lora_adapter", lora_name=weights.name, lora_path=str(weights.folder))
        else:
            self._loads += 1
            path = {"weights_path": str(weights.folder)}
            await self._call("/collective_rpc", method="reload_weights", kwargs=path)
            await self._call("/update_weight_version", new_version=weights.name)

    async def _verify(self, weights: Published) -> None:
        """The one token that top-k leaves has the log-probability 0, unless those are reported raw."""
        options = {"max_tokens": 1, "temperature": 1.0, "top_k": 1, "prompt_logprobs": 0}
        (choice,) = await self._complete(weights, {"prompt": weights.probe, **options})
        pairs = zip(weights.probe[1:], choice["prompt_logprobs"][1:], strict=True)
        found = [given[str(token)]["logprob"] for token, given in pairs]
        await self._end_if(weights.fault(self.url, found), weights)
        if weights.temperature != 1 and choice["logprobs"]["token_logprobs"][0] < -1e-4:
            raise InputError(
                f"The server {self.url} reports log-probabilities without the temperature. Start it with "
                "--logprobs-mode processed_logprobs, or set temperature=1."
            )

    async def _try_sampling(self, weights: Published) -> None:
        """vLLM gives each of `n` draws the next seed."""
        options, found = {"max_tokens": 1, "temperature": weights.temperature, "n": _DRAWS, "logprobs": 1}, []
        for index, trial in enumerate(weights.trials):
            choices = await self._complete(
                weights, {"prompt": trial.prompt, "seed": index * _DRAWS, **options}
            )
            given = [choice["logprobs"] for choice in choices]
            top = max(given[0]["top_logprobs"][0].values())
            found.append(Draws(top, [each["token_logprobs"][0] for each in given]))
        await self._end_if(weights.sampling_fault(found), weights)

    async def _end_if(self, fault: str | None, weights: Published) -> None:
        if fault:
            await self._require_held(weights, self._loads)
            raise RunFailed(f"The server {self.url} {fault}")

    async def _require_held(self, weights: Published, loads: int) -> None:
        """An adapter is asked for by name. Other weights are lost without a word in a restart."""
        if not weights.is_adapter and (await self._label() != weights.name or loads != self._loads):
            raise Unavailable("it has lost the run's weights")

    async def _unload(self, keep: str | None) -> None:
        for name in {*self._adapters} - {keep}:
            with suppress(httpx2.HTTPError):  # one that stays behind only takes a line in the server's list
                await self._client.post("/v1/unload_lora_adapter", json={"lora_name": name}, timeout=5)
        self._adapters = [keep] if keep in self._adapters else []

    async def _label(self) -> Any:
        return (await self._call("/weight_info"))["weight_version"]

    async def _complete(self, weights: Published, options: dict[str, Any]) -> Any:
        """The salt keeps the server from reusing keys and values that other weights computed."""
        own = {"model": self._model, "cache_salt": f"{weights.name}-{self._loads}"}
        return (await self._call("/v1/completions", **_NEUTRAL | own | options))["choices"]

    def _turn(self, choice: Any, options: dict[str, Any]) -> Turn:
        tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        if (ending := choice["finish_reason"]) not in ("stop", "length"):
            raise Unavailable(f"it ended a completion with {self._quoted(ending)}")
        if not 0 < len(tokens) == len(logprobs) or not all(-9999 < value <= 1e-4 for value in logprobs):
            raise Unavailable("its tokens or log-probabilities are missing or not finite")
        stops, wanted = set(options["stop_token_ids"]), options["max_tokens"]
        is_whole = len(tokens) == wanted or (len(tokens) < wanted and tokens[-1] in stops)
        if not is_whole or not stops.isdisjoint(tokens[:-1]):
            raise InputError(
                f"The server {self.url} ended a completion after {len(tokens)} of {wanted} tokens, by a "
                "limit or a stop token of its own. Start it with --generation-config vllm, no "
                "--override-generation-config, and a --max-model-len that is long enough."
            )
        return Turn(tokens, logprobs)

    async def _call(self, path: str, **body: Any) -> Any:
        seconds = self._settings.timeout if body else min(self._settings.timeout, _QUICK_SECONDS)
        try:
            async with asyncio.timeout(seconds):
                reply = await self._client.request("POST" if body else "GET", path, json=body or None)
        except TimeoutError:
            if self._process and self._has_worked:  # it may hang, so it is started again
                self._process.close()
            raise Unavailable(f"it did not answer within {seconds:g} s") from None
        except httpx2.HTTPError as error:
            raise Unavailable(self._quoted(describe(error))) from None
        if reply.is_success:
            return reply.json() if "json" in reply.headers.get("content-type", "") else None
        status = reply.status_code
        said = f"{path} answered {status}: {self._quoted(reply.text)}"
        is_gone = status == 404 and (path not in _NOT_FOUND or self._has_worked)  # as behind a proxy
        if status >= 500 or status in (408, 429) or is_gone:
            raise Unavailable(said)
        advice = _NOT_FOUND[path] if status == 404 else "If a prompt is too long, raise its --max-model-len."
        if status in (401, 403):
            advice = f"Put a key that it accepts in {self._settings.api_key_env}."
        raise InputError(f"The server {self.url} refused a request ({said}). {advice}")

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            try:
                yield
            except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
                raise Unavailable(f"its reply is not one of vLLM's ({describe(error)})") from None
        except Unavailable as fault:
            if began > self._struck_at:  # requests that fail together count once
                self._strike(str(fault), began)
            raise

    def _strike(self, fault: str, began: float) -> None:
        now = self._struck_at = time.monotonic()
        self.fault, self._verified, self._strikes = fault, None, min(self._strikes + 1, 8)
        self.back_at = now + max(now - began, 0.1) * 2**self._strikes
        if self._strikes == 1 and now > self._warned_at + _QUIET_SECONDS:
            self._warned_at = now
            self._warn(f"The server {self.url} failed: {fault}. Its requests are sent again.")

    def _quoted(self, text: object) -> str:
        """A server may quote the key back."""
        words = " ".join(str(text).split())
        return (words.replace(self._key, "***") if self._key else words)[:400]
