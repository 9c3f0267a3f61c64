"""Picks next tokens from logits."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from burnish.core.rollouts import Sampling
from burnish.model.head import log_distribution
from burnish.model.kernels.native.library import readable

_BLOCK = 256


class Distribution(NamedTuple):
    """Of each branch's next token."""

    probs: Tensor  # [branches, vocabulary], among the candidates
    entropy: Tensor  # over all ids
    candidates: list[NDArray[np.int32]]  # none, without top-k and top-p
    likeliest: Tensor | None  # only greedy decoding needs it


def distribution(logits: Tensor, sampling: Sampling, kernels: ctypes.CDLL | None = None) -> Distribution:
    """`logits` may be overwritten."""
    temperature = sampling.temperature or 1.0
    if kernels and not sampling.truncates:
        probs = readable(logits)
        entropy, ids = probs.new_empty(len(probs)), torch.empty(len(probs), dtype=torch.long)
        addresses = probs.data_ptr(), entropy.data_ptr(), ids.data_ptr()
        kernels.softmax(*addresses, *probs.shape, temperature, torch.get_num_threads())
        return Distribution(probs, entropy, [], None if sampling.temperature else ids)
    logprobs = log_distribution(logits, temperature)
    probs = logprobs.exp()
    entropy = -(probs * logprobs).nansum(-1)  # an impossible token gives 0 * -inf
    candidates = candidate_ids(logprobs, sampling.top_k, sampling.top_p) if sampling.truncates else []
    if candidates:
        probs = log_distribution(logits, temperature, candidates).exp()
    return Distribution(probs, entropy, candidates, None if sampling.temperature else logits.argmax(-1))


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
    noise = torch.from_numpy(times).clamp_(min=1e-30).to(probs.device, non_blocking=probs.is_cuda)
    block = (probs.sum(-1)[rows] / noise[:, :blocks]).argmax(-1)
    return block * _BLOCK + (probs[rows, block] / noise[:, blocks:]).argmax(-1)
