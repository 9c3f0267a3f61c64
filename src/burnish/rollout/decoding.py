"""The decode loop.

Each prompt is read once. Completions that agree so far are one branch, computed once, and a
completion that stops leaves the batch. Each has its own random stream, so it does not depend on what
else is in the batch. In an episode, a completion that stops waits in the cache for its observation.
"""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch

from burnish.core.rollouts import Dialogue, Request, Sampling
from burnish.core.sequences import Ids, Trajectory
from burnish.errors import RunFailed
from burnish.model.engines.base import Decoder
from burnish.model.tree import shared_length
from burnish.rollout.draw import Distribution, distribution, draw

# A branch's query is multiplied with every key in its cache block, so a large group is spread over several.
_BLOCK_WIDTH = 8


def schedule(
    requests: Sequence[Request], rows: int, prompt_tokens: int, shares_prefixes: bool
) -> list[list[Request]]:
    """Split the requests into batches whose prefill and decode steps both fit in memory.

    `shares_prefixes` says that the cache holds once what different prompts begin with.
    """
    batches: list[list[Request]] = []
    budget = 0
    previous: Ids = ()
    for request in requests:
        prompt = request.prompt
        is_shared = shares_prefixes or prompt == previous
        added = len(prompt) - (shared_length(previous, prompt) if is_shared else 0)
        if not batches or len(batches[-1]) == rows or added > max(budget, 0):
            batches.append([])
            budget, added = prompt_tokens, len(prompt)
        batches[-1].append(request)
        budget, previous = budget - added, prompt
    return batches


def decode_batch(
    decoder: Decoder, requests: list[Request], sampling: Sampling, version: int, kernels: ctypes.CDLL | None
) -> list[Trajectory]:
    temperature = sampling.temperature or 1.0
    trajectories = [Trajectory(r.prompt, version=version, temperature=temperature) for r in requests]
    streams = [np.random.default_rng(request.seed) for request in requests]
    blocks: list[Ids] = []
    branches: dict[int, int] = {}  # of each trajectory that has not ended
    for row, request in enumerate(requests):
        if not blocks or blocks[-1] != request.prompt or branches.get(row - _BLOCK_WIDTH) == len(blocks) - 1:
            blocks.append(request.prompt)
        branches[row] = len(blocks) - 1

    def may_grow(row: int, extra: int = 0) -> bool:
        trajectory, budget = trajectories[row], requests[row].token_budget
        return len(trajectory.tokens) < sampling.max_new_tokens and (
            not budget or trajectory.length + extra < budget
        )

    logits, live = decoder.prefill(blocks), list(branches)
    waiting: dict[int, Dialogue] = {}
    while True:
        _append_tokens(
            distribution(logits, sampling, kernels),
            [branches[row] for row in live],
            [trajectories[row] for row in live],
            [streams[row] for row in live],
            sampling,
        )
        runs: dict[int, Ids] = {}  # what each trajectory that goes on must read next
        for row in live:
            trajectory, request = trajectories[row], requests[row]
            if request.on_token:
                request.on_token(trajectory)
            if not trajectory.finished and may_grow(row):
                runs[row] = (trajectory.tokens[-1],)
            elif trajectory.finished and request.dialogue:
                request.dialogue.answer(trajectory)
                waiting[row] = request.dialogue
            elif request.on_end:
                request.on_end(trajectory)
        if not runs:  # all start their next turn together, so that no timing decides who shares a batch
            for row, dialogue in sorted(waiting.items()):
                trajectory, ids = trajectories[row], dialogue.observation()
                trajectory.finished = ids is None
                if ids is not None and may_grow(row, len(ids)):
                    trajectory.observations[len(trajectory.tokens)] = ids
                    runs[row] = (trajectory.tokens[-1], *ids)
            waiting.clear()
        if not runs:
            return trajectories
        children: dict[tuple[int, Ids], int] = {}
        live = list(runs)
        branches = {
            row: children.setdefault((branches[row], runs.get(row, ())), len(children))
            for row in (*live, *waiting)
        }
        logits = decoder.decode([parent for parent, _ in children], [run for _, run in children])


def _append_tokens(
    following: Distribution,
    branches: list[int],
    trajectories: list[Trajectory],
    streams: list[np.random.Generator],
    sampling: Sampling,
) -> None:
    """Draw a token for each trajectory from its branch's row of the distribution."""
    probs, entropy, candidates, likeliest = following
    rows = torch.tensor(branches, device=probs.device)
    tokens = draw(probs, rows, streams) if likeliest is None else likeliest[rows]
    chosen = probs[rows, tokens].log()
    if not chosen.isfinite().all():
        raise RunFailed(
            "The model's outputs are no longer finite. Start a new run with a lower optimizer.lr. In "
            "float16 they may only have overflowed, so first try dtype=float32."
        )
    drawn = zip(trajectories, branches, tokens.tolist(), chosen.tolist(), entropy[rows].tolist(), strict=True)
    for trajectory, branch, token, logprob, nats in drawn:
        trajectory.tokens.append(token)
        trajectory.logprobs.append(logprob)
        trajectory.candidates += candidates[branch : branch + 1]
        trajectory.entropy += nats
        trajectory.finished = token in sampling.stop_ids
