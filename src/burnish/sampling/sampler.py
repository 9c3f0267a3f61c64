"""The decode loop.

Each prompt is read once. Completions that agree so far are one branch, computed once, and a
completion that stops leaves the batch. Each has its own random stream, so it does not depend on what
else is in the batch. In an episode, a completion that stops waits in the cache for its observation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from burnish.errors import RunFailed
from burnish.model.engine import Decoder
from burnish.model.head import log_distribution
from burnish.model.policy import Policy
from burnish.model.tree import Ids
from burnish.sampling.draw import candidate_ids, draw

# A branch's query is multiplied with every key in its lane, so a large group is spread over several.
_LANE_WIDTH = 8


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # with the stop token, if it finished
    log_probs: list[float] = field(default_factory=list)  # under the distribution that it was drawn from
    candidates: list[Tensor] = field(default_factory=list)  # per token; empty without top-k or top-p
    entropy: float = 0.0  # over the whole vocabulary, summed over the tokens
    finished: bool = False
    observations: dict[int, Ids] = field(default_factory=dict)  # by how many sampled tokens came before

    @property
    def length(self) -> int:
        """With the observations."""
        return len(self.ids) + sum(map(len, self.observations.values()))

    def __getstate__(self) -> dict[str, Any]:
        """For other ranks, the candidates are one array: a tensor is slow to pickle."""
        flat = torch.cat(self.candidates).numpy() if self.candidates else None
        return vars(self) | {"candidates": (flat, list(map(len, self.candidates)))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        flat, sizes = state["candidates"]
        vars(self).update(state, candidates=list(torch.tensor(flat).split(sizes)) if sizes else [])


class Dialogue(Protocol):
    def answer(self, completion: Completion) -> None:
        """A turn has ended. This must not wait."""

    def observation(self) -> Ids | None:
        """Wait for what follows that turn. None ends the episode."""


@dataclass(frozen=True)
class Request:
    prompt: Ids
    seed: tuple[int, ...] = (0,)
    dialogue: Dialogue | None = None
    room: int | None = None  # for the sampled tokens and the observations together
    on_end: Callable[[Completion], None] | None = None  # for a single turn, as soon as it has ended


Watcher = Callable[[list[Completion]], None]  # sees the completions after each token


@torch.inference_mode()
def sample(
    policy: Policy, requests: Sequence[Request], settings: Sampling, watch: Watcher | None = None
) -> list[Completion]:
    """One completion per request. Put requests with the same prompt next to each other."""
    completions = []
    with policy.sampling():
        for batch in _batches(requests, policy.budget.decode_rows, 2 * policy.budget.tokens_per_pass):
            completions += _decode(policy.engine.decoder(), batch, settings, watch)
    return completions


def _batches(requests: Sequence[Request], rows: int, prompt_tokens: int) -> list[list[Request]]:
    """Cut the requests so that neither the decode batch nor the prompts read together outgrow memory."""
    batches: list[list[Request]] = []
    room = 0
    for request in requests:
        is_new = not batches or batches[-1][-1].prompt != request.prompt
        if not batches or len(batches[-1]) == rows or (is_new and len(request.prompt) > room):
            batches.append([])
            room, is_new = prompt_tokens, True
        batches[-1].append(request)
        room -= is_new * len(request.prompt)
    return batches


def _decode(
    decoder: Decoder, requests: list[Request], settings: Sampling, watch: Watcher | None
) -> list[Completion]:
    completions = [Completion() for _ in requests]
    streams = [np.random.default_rng(request.seed) for request in requests]
    lanes: list[Ids] = []
    branches: dict[int, int] = {}  # of each completion that has not ended
    for row, request in enumerate(requests):
        if not lanes or lanes[-1] != request.prompt or branches.get(row - _LANE_WIDTH) == len(lanes) - 1:
            lanes.append(request.prompt)
        branches[row] = len(lanes) - 1

    def has_room(row: int, extra: int = 0) -> bool:
        completion, room = completions[row], requests[row].room
        return len(completion.ids) < settings.max_new_tokens and (
            not room or completion.length + extra < room
        )

    logits, live = decoder.start(lanes), list(branches)
    waiting: dict[int, Dialogue] = {}
    while True:
        _append_tokens(
            logits,
            [branches[row] for row in live],
            [completions[row] for row in live],
            [streams[row] for row in live],
            settings,
        )
        if watch:
            watch(completions)
        runs: dict[int, Ids] = {}  # what each completion that goes on must read next
        for row in live:
            completion, request = completions[row], requests[row]
            if not completion.finished and has_room(row):
                runs[row] = (completion.ids[-1],)
            elif completion.finished and request.dialogue:
                request.dialogue.answer(completion)
                waiting[row] = request.dialogue
            elif request.on_end:
                request.on_end(completion)
        if not runs:  # all start their next turn together, so that no timing decides who shares a batch
            for row, dialogue in sorted(waiting.items()):
                completion, ids = completions[row], dialogue.observation()
                completion.finished = ids is None
                if ids is not None and has_room(row, len(ids)):
                    completion.observations[len(completion.ids)] = ids
                    runs[row] = (completion.ids[-1], *ids)
            waiting.clear()
        if not runs:
            return completions
        children: dict[tuple[int, Ids], int] = {}
        live = list(runs)
        branches = {
            row: children.setdefault((branches[row], runs.get(row, ())), len(children))
            for row in (*live, *waiting)
        }
        logits = decoder.advance([parent for parent, _ in children], [run for _, run in children])


def _append_tokens(
    logits: Tensor,
    branches: list[int],
    completions: list[Completion],
    streams: list[np.random.Generator],
    settings: Sampling,
) -> None:
    """Draw a token for each completion from its branch's row of `logits`."""
    rows = torch.tensor(branches, device=logits.device)
    temperature = settings.temperature or 1.0
    log_probs = log_distribution(logits, temperature)
    probs = log_probs.exp()
    entropy = -(probs * log_probs).nansum(-1)  # an impossible token gives 0 * -inf
    candidates = candidate_ids(log_probs, settings.top_k, settings.top_p) if settings.truncates else []
    if candidates:
        log_probs = log_distribution(logits, temperature, candidates)
        probs = log_probs.exp()
    tokens = draw(probs, rows, streams) if settings.temperature else logits.argmax(-1)[rows]
    chosen = log_probs[rows, tokens]
    if not chosen.isfinite().all():
        raise RunFailed(
            "The model's outputs are no longer finite. Start a new run with a lower optimizer.lr."
        )
    drawn = zip(completions, branches, tokens.tolist(), chosen.tolist(), entropy[rows].tolist(), strict=True)
    for completion, branch, token, log_prob, nats in drawn:
        completion.ids.append(token)
        completion.log_probs.append(log_prob)
        completion.candidates += candidates[branch : branch + 1]
        completion.entropy += nats
        completion.finished = token in settings.stop_ids
