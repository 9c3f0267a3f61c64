"""The decode loop.

Each prompt is read once. Completions that agree so far are one branch, computed once, and a
completion that stops leaves the batch. Each has its own random stream, so it does not depend on what
else is in the batch. In an episode, a completion that stops waits in the cache for its observation.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from burnish.core.rollouts import Dialogue, Request, Sampling
from burnish.core.sequences import Ids, Trajectory
from burnish.errors import RunFailed
from burnish.model.engines.base import Decoder
from burnish.model.head import log_distribution
from burnish.rollout.draw import candidate_ids, draw

# A branch's query is multiplied with every key in its cache block, so a large group is spread over several.
_BLOCK_WIDTH = 8


def schedule(requests: Sequence[Request], rows: int, prompt_tokens: int) -> list[list[Request]]:
    """Split the requests into batches whose prefill and decode steps both fit in memory."""
    batches: list[list[Request]] = []
    budget = 0
    for request in requests:
        is_new = not batches or batches[-1][-1].prompt != request.prompt
        if not batches or len(batches[-1]) == rows or (is_new and len(request.prompt) > budget):
            batches.append([])
            budget, is_new = prompt_tokens, True
        batches[-1].append(request)
        budget -= is_new * len(request.prompt)
    return batches


def decode_batch(
    decoder: Decoder, requests: list[Request], sampling: Sampling, version: int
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
            logits,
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
    logits: Tensor,
    branches: list[int],
    trajectories: list[Trajectory],
    streams: list[np.random.Generator],
    sampling: Sampling,
) -> None:
    """Draw a token for each trajectory from its branch's row of `logits`."""
    rows = torch.tensor(branches, device=logits.device)
    temperature = sampling.temperature or 1.0
    logprobs = log_distribution(logits, temperature)
    probs = logprobs.exp()
    entropy = -(probs * logprobs).nansum(-1)  # an impossible token gives 0 * -inf
    candidates = candidate_ids(logprobs, sampling.top_k, sampling.top_p) if sampling.truncates else []
    if candidates:
        logprobs = log_distribution(logits, temperature, candidates)
        probs = logprobs.exp()
    tokens = draw(probs, rows, streams) if sampling.temperature else logits.argmax(-1)[rows]
    chosen = logprobs[rows, tokens]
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
