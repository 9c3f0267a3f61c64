"""Picks next tokens from logits."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

_BLOCK = 256


def candidate_ids(logprobs: Tensor, top_k: int, top_p: float) -> list[NDArray[np.int32]]:
    """For each row, the ids that top-k and then top-p leave. The likeliest always stays."""
    vocabulary = logprobs.shape[-1]
    values, ids = logprobs.topk(min(top_k or vocabulary, vocabulary))
    probs = values.softmax(-1)
    kept = probs.cumsum(-1) - probs < top_p if top_p < 1 else probs > 0
    flat = ids[kept].to("cpu", torch.int32)
    return np.split(flat.numpy(), kept.sum(-1).cumsum(0)[:-1].tolist())


def draw(probs: Tensor, rows: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """One token per stream, from that stream's row of `probs` [branches, vocabulary].

    An exponential race picks a block of ids, and a second one an id within it. That takes few random
    numbers, and rounding changes the winner only in a near tie. (Inverting the cumulative sum would
    let a difference in the last bit move any draw in the tail.)
    """
    blocks = math.ceil(probs.shape[-1] / _BLOCK)
    if padding := blocks * _BLOCK - probs.shape[-1]:
        probs = F.pad(probs, (0, padding))
    probs = probs.view(-1, blocks, _BLOCK)
    times = np.stack([stream.standard_exponential(blocks + _BLOCK, dtype=np.float32) for stream in streams])
    noise = torch.from_numpy(times).clamp_(min=1e-30).to(probs.device)
    block = (probs.sum(-1)[rows] / noise[:, :blocks]).argmax(-1)
    return block * _BLOCK + (probs[rows, block] / noise[:, blocks:]).argmax(-1)
