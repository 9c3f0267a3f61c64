"""Llama's rotary embedding for a decode step, in one kernel where `transformers` spends ten. No gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.model.kernels.gpu.tiles import load, padded, store, strided


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """A `Rotate`."""
    (_, heads, tokens, dim), kv_heads = query.shape, key.shape[1]
    output = query.new_empty(1, tokens, heads + kv_heads, dim, dtype=torch.result_type(query, cos))
    inputs = *strided(query[0]), *strided(key[0]), cos.contiguous(), sin.contiguous()
    with torch.cuda.device_of(query):
        _rotate[tokens,](*inputs, output, heads, kv_heads, dim // 2)
    output = output.transpose(1, 2)
    return output[:, :heads], output[:, heads:]


# fmt: off
@triton.jit
def _rotate(
    query, query_head, query_token, key, key_head, key_token, cos, sin, output,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
):
    """A program takes one token."""
    token = tl.program_id(0)
    cos, sin = cos + token * 2 * HALF, sin + token * 2 * HALF
    output += token * (HEADS + KV_HEADS) * 2 * HALF
    _rotate_heads(query + token * query_token, query_head, cos, sin, output, HEADS, HALF)
    _rotate_heads(key + token * key_token, key_head, cos, sin, output + HEADS * 2 * HALF, KV_HEADS, HALF)
# fmt: on


@triton.jit
def _rotate_heads(states, stride, cos, sin, output, HEADS: tl.constexpr, HALF: tl.constexpr):
    heads = tl.arange(0, padded(HEADS))
    is_head, rows, cos, sin = heads < HEADS, states + heads * stride, cos + heads * 0, sin + heads * 0
    first, second = load(rows, is_head, HALF).to(tl.float32), load(rows + HALF, is_head, HALF).to(tl.float32)
    output += heads * 2 * HALF
    store(output, is_head, HALF, first * load(cos, is_head, HALF) - second * load(sin, is_head, HALF))
    cos, sin = cos + HALF, sin + HALF
    store(output + HALF, is_head, HALF, second * load(cos, is_head, HALF) + first * load(sin, is_head, HALF))
