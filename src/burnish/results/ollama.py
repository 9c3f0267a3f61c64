"""A model that Ollama serves, as `burnish eval` asks it. The server applies the Modelfile's template."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx2

from burnish.config.schema import Config
from burnish.core.rollouts import Sampling
from burnish.core.sequences import Trajectory
from burnish.data.prompts import Prompt
from burnish.data.row import Row
from burnish.errors import InputError, RunFailed, describe, shortened, suggest
from burnish.logs.progress import Progress
from burnish.methods.rollouts import ScoredRollouts
from burnish.results.answer_cache import AnswerCache
from burnish.results.subjects import OLLAMA
from burnish.rewards.base import Batch, Completion, TrainerState
from burnish.rewards.suite import RewardSuite

_AT_ONCE, _TIMEOUT = 4, 900  # requests, and the seconds that one may wait and take


class OllamaModel:
    def __init__(self, config: Config, rewards: RewardSuite, folder: Path, progress: Progress) -> None:
        if config.environment or not config.rewards:
            raise InputError(
                f"{config.model} gives only text, so it is measured by 'rewards' on single answers. Set "
                "rewards, such as rewards=[exact], and no environment."
            )
        self._config, self._name, self._progress = config, config.model.removeprefix(OLLAMA), progress
        self.rewards, self.answerer = rewards, self
        self.sampling = Sampling(config.max_new_tokens, frozenset(), *config.sampling)
        digests = {model["name"].lower(): model["digest"] for model in _call("tags")["models"]}
        digest = digests.get(self._name.lower()) or digests.get(f"{self._name.lower()}:latest")
        if digest is None:
            raise InputError(f"Ollama has no model '{self._name}'. {suggest(self._name, digests)}")
        self._cache = AnswerCache(folder, digest)

    def prompts(self, rows: list[Row]) -> list[Prompt]:
        return [Prompt(row, (), "") for row in rows]

    def greedy(
        self, prompts: Sequence[Prompt], state: TrainerState, max_new_tokens: int | None = None
    ) -> ScoredRollouts:
        options = {"temperature": 0, "num_predict": max_new_tokens or self.sampling.max_new_tokens}
        return self._collect([(prompt.row, options) for prompt in prompts], 1, state)

    def sampled(
        self, prompts: Sequence[Prompt], count: int, seed: int, state: TrainerState
    ) -> ScoredRollouts:
        options = {key: getattr(self.sampling, key) for key in ("temperature", "top_k", "top_p")}
        options["num_predict"] = self.sampling.max_new_tokens
        rows = [prompt.row for prompt in prompts for _ in range(count)]
        return self._collect(
            [(row, options | {"seed": (seed + i) % 2**31}) for i, row in enumerate(rows)], count, state
        )

    def release(self) -> None: ...

    def _collect(
        self, asked: list[tuple[Row, dict[str, Any]]], size: int, state: TrainerState
    ) -> ScoredRollouts:
        requests = [self._request(*each) for each in asked]
        replies = [self._cache.get(request) for request in requests]
        missing = [index for index, reply in enumerate(replies) if reply is None]
        self._progress.advance(len(replies) - len(missing), is_stored=True)
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            for index, reply in zip(
                missing, pool.map(partial(_call, "chat"), [requests[i] for i in missing]), strict=True
            ):
                thinking, text = reply["message"].get("thinking"), reply["message"]["content"]
                text = f"<think>{thinking}</think>{text}" if thinking else text
                replies[index] = [text, reply.get("eval_count", 0), reply.get("done_reason") != "length"]
                self._cache.put(requests[index], replies[index])
                self._progress.advance()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        # The server tells how many tokens there were, and not which.
        completions = [
            Completion(row, text, [0] * count, finished)
            for (row, _), (text, count, finished) in zip(asked, replies, strict=True)
        ]
        trajectories = [Trajectory((), list(c.ids), finished=c.finished) for c in completions]
        return ScoredRollouts(
            trajectories,
            batch := Batch(completions, state),
            self.rewards.score(batch),
            size,
            {},
        )

    def _request(self, row: Row, options: dict[str, Any]) -> dict[str, Any]:
        request = {
            "model": self._name,
            "messages": row.conversation(self._config.data.system_prompt),
            "options": options,
            "stream": False,
        }
        think = {**self._config.chat_template_kwargs, **(row.template_options or {})}.get("enable_thinking")
        return (
            request
            | ({"tools": row.tools} if row.tools else {})
            | ({"think": False} if think is False else {})
        )


def _call(endpoint: str, request: dict[str, Any] | None = None) -> Any:
    host = os.environ.get("OLLAMA_HOST") or "127.0.0.1"
    try:
        url = httpx2.URL(host if "://" in host else f"http://{host}")
        url = url.copy_with(
            port=url.port or (None if "://" in host else 11434), path=f"{url.path.rstrip('/')}/api/{endpoint}"
        )
        response = httpx2.request(
            "POST" if request else "GET", url, json=request, timeout=_TIMEOUT, trust_env=False
        )
        if response.is_error:
            raise RunFailed(f"Ollama answered {response.status_code}: {shortened(response.text, 300)}")
        return response.json()
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise RunFailed(
            f"Ollama does not answer ({describe(error)}). Start it with `ollama serve`, or set OLLAMA_HOST."
        ) from None
