"""The decode loop. Each completion has its own random stream, so the batch does not change its tokens."""

import ctypes
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from burnish.core.rollouts import Request, Sampling
from burnish.core.sequences import Trajectory
from burnish.errors import RunFailed
from burnish.model.engines.base import Decoder
from burnish.rollout.draw import distribution, draw
from burnish.rollout.scheduler import Drawn, Limits, Scheduler


def decode(
    make_decoder: Callable[[], Decoder],
    requests: Sequence[Request],
    sampling: Sampling,
    version: int,
    limits: Limits,
    kernels: ctypes.CDLL | None,
) -> list[Trajectory]:
    scheduler = Scheduler(requests, sampling, version, limits)
    streams = [np.random.default_rng(request.seed) for request in requests]

    def append(logits: Tensor) -> None:
        live = scheduler.live
        scheduler.append(
            next_tokens(logits, list(live.values()), [streams[row] for row in live], sampling, kernels)
        )

    while prompts := scheduler.begin():
        decoder = make_decoder()
        append(decoder.prefill(prompts))
        while step := scheduler.step():
            append(decoder.decode(*step))
    return scheduler.trajectories


def next_tokens(
    logits: Tensor,
    branches: list[int],
    streams: list[np.random.Generator],
    sampling: Sampling,
    kernels: ctypes.CDLL | None = None,
) -> list[Drawn]:
    """One for each stream, from its branch's logits. Without top-k and top-p, the host waits only once."""
    probs, entropy, candidates, likeliest = distribution(logits, sampling, kernels)
    rows = torch.tensor(branches).to(probs.device, non_blocking=probs.is_cuda)
    tokens = draw(probs, rows, streams) if likeliest is None else likeliest[rows]
    columns = [tokens.float(), probs[rows, tokens], entropy[rows]]  # ids are under 2^24, so fp32 holds them
    found = torch.stack(columns, 1).tolist()
    if not all(prob > 0 for _, prob, _ in found):
        raise RunFailed(
            "The model's outputs are no longer finite. Start a new run with a lower optimizer.lr. In "
            "float16 they may only have overflowed, so first try dtype=float32."
        )
    return [
        Drawn(int(token), math.log(prob), nats, candidates[branch : branch + 1])
        for branch, (token, prob, nats) in zip(branches, found, strict=True)
    ]
