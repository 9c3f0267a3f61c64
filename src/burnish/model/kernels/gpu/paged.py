"""Attention for a decode step, over keys and values that stay in their pages.

The host needs only the shapes of its inputs, so a CUDA graph can record it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.model.kernels.gpu.tiles import (
    NO_WINDOW,
    absorb,
    begin,
    load,
    padded,
    score,
    store,
    strided,
    tile_rows,
)
from burnish.model.mixers.attention import Scoring
from burnish.model.mixers.pooled_cache import Places

_STORED_ROWS = 16


def store_states(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, places: Places) -> None:
    """Put [kv heads, tokens, dim] into a layer's pools, which are [pages, kv heads, page size, dim]."""
    with torch.cuda.device_of(key):
        _store[triton.cdiv(key.shape[0] * key.shape[1], _STORED_ROWS),](
            *strided(key), *strided(value), keys, values, *places, places.tables.shape[1], key.shape[1],
            *keys.shape[1:], values.shape[3], _STORED_ROWS,
        )  # fmt: skip


def attend(query: Tensor, keys: Tensor, values: Tensor, places: Places, scoring: Scoring) -> Tensor:
    """[heads, tokens, dim] to [tokens, heads, dim]. A token sees its branch up to its own position."""
    (heads, tokens, dim), value_dim = query.shape, values.shape[3]
    output, rows = query.new_empty(tokens, heads, value_dim), tile_rows(max(dim, value_dim), query.itemsize)
    with torch.cuda.device_of(query):
        _attend[tokens, keys.shape[1]](
            *strided(query), keys, values, scoring.sinks, output, *places, places.tables.shape[1],
            scoring.window or NO_WINDOW, float(scoring.scale or dim**-0.5), scoring.softcap,
            heads // keys.shape[1], *keys.shape[1:], value_dim, rows, num_stages=2,
        )  # fmt: skip
    return output


# fmt: off
@triton.jit(do_not_specialize=["width", "tokens"])
def _store(
    key, key_head, key_token, value, value_head, value_token, keys, values,
    tables, branches, positions, width, tokens,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A row is one kv head of one token."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, head = rows // KV_HEADS, rows % KV_HEADS
    branch = tl.load(branches + token, token < tokens, other=-1)
    is_row = branch >= 0
    position = tl.load(positions + token, is_row, other=0)
    page = tl.load(tables + branch * width + position // PAGE, is_row, other=0)
    slots = (page.to(tl.int64) * KV_HEADS + head) * PAGE + position % PAGE
    k = load(key + token * key_token + head * key_head, is_row, DIM)
    v = load(value + token * value_token + head * value_head, is_row, VALUE_DIM)
    store(keys + slots * DIM, is_row, DIM, k)
    store(values + slots * VALUE_DIM, is_row, VALUE_DIM, v)


@triton.jit(do_not_specialize=["width", "window"])
def _attend(
    query, query_head, query_token, keys, values, sinks, output, tables, branches, positions, width,
    window, scale, SOFTCAP: tl.constexpr, SHARERS: tl.constexpr,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program takes one token and one kv head. The heads that share it are the rows of its queries."""
    token, kv_head, sharers = tl.program_id(0), tl.program_id(1), tl.arange(0, padded(SHARERS))
    heads, is_head = kv_head * SHARERS + tl.minimum(sharers, SHARERS - 1), sharers < SHARERS
    branch = tl.load(branches + token)
    end = tl.where(branch >= 0, tl.load(positions + token) + 1, 0).to(tl.int32)
    q = load(query + token * query_token + heads * query_head, is_head, DIM)
    top, total, weighted = begin(sinks, heads, VALUE_DIM)
    for first in range(tl.maximum(end - window, 0), end, ROWS):
        position = first + tl.arange(0, ROWS)
        sees = position < end
        pages = tl.load(tables + branch * width + position // PAGE, sees, other=0)
        slots = (pages.to(tl.int64) * KV_HEADS + kv_head) * PAGE + position % PAGE
        k, v = load(keys + slots * DIM, sees, DIM), load(values + slots * VALUE_DIM, sees, VALUE_DIM)
        scores = tl.where(sees[None, :], score(q, k, scale, SOFTCAP), -float("inf"))
        top, total, weighted = absorb(top, total, weighted, scores, v)
    rows = token * KV_HEADS * SHARERS + heads
    store(output + rows * VALUE_DIM, is_head, VALUE_DIM, weighted / total[:, None])
# fmt: on
