"""Attention over a packed tree: one kernel forward and two backward, after FlashAttention.

A program takes one tile of one head, and visits only the tiles that `Tiling` lists for it. Lengths are
arguments, so a kernel is compiled once for a model. No sum is atomic, so a result is the same every time.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.model.kernels.gpu.tiles import NO_WINDOW, absorb, begin, load, product, score, store, tile_rows
from burnish.model.mixers.attention import Scoring, States
from burnish.model.tree import Tree

_kernel = triton.jit(do_not_specialize=["start", "nodes", "window"])


class Tiling(NamedTuple):
    """Which tiles meet. Queries are the nodes from `start` on, and keys are all of them."""

    subtree_end: Tensor
    positions: Tensor
    key_tiles: Tensor  # for each tile of queries, as `_lists` has them
    query_tiles: Tensor  # for each tile of keys
    start: int
    window: int
    rows: int  # of a tile


class TiledLayout:
    """As `TreeLayout`, in one call for each layer. It builds no mask, and copies no keys for a block."""

    def __init__(
        self, tree: Tree, device: torch.device, keep: list[States] | None = None, known: Sequence[States] = ()
    ) -> None:
        self.keep, self._known = keep, {states.layer: states for states in known}
        self._tilings = cache(partial(_tiling, tree, known[0].key.shape[1] if known else 0, device))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if self.keep is not None:
            self.keep.append(States(scoring.layer, key, value))
        # Tokens first, as the projections wrote them, so that `contiguous` seldom copies.
        query, key, value = (states.transpose(0, 1) for states in (query, key, value))
        if self._known:
            known = self._known[scoring.layer]
            key = torch.cat([known.key.transpose(0, 1).to(key.dtype), key])
            value = torch.cat([known.value.transpose(0, 1).to(value.dtype), value])
        tiles = self._tilings(scoring.window, tile_rows(max(key.shape[2], value.shape[2]), key.itemsize))
        inputs = query.contiguous(), key.contiguous(), value.contiguous(), scoring.sinks
        scale = float(scoring.scale or key.shape[2] ** -0.5)
        output: Tensor = _Attention.apply(*inputs, tiles, scale, scoring.softcap)
        return output


def _tiling(tree: Tree, start: int, device: torch.device, window: int | None, rows: int) -> Tiling:
    def tiled(values: Tensor) -> Tensor:
        return torch.cat([values, values[-1:].expand(-len(values) % rows)]).view(-1, rows)

    nodes, window = torch.arange(len(tree.tokens)), window or NO_WINDOW
    queries = tiled(nodes[start:])
    meets = (
        (nodes[::rows] <= queries[:, -1:])
        & (queries[:, :1] < tiled(tree.subtree_end).amax(1))
        & (tree.positions[queries].amin(1, keepdim=True) - tiled(tree.positions).amax(1) < window)
    )
    fields = tree.subtree_end, tree.positions, _lists(meets), _lists(meets.T)
    subtree_end, positions, key_tiles, query_tiles = (field.int().to(device) for field in fields)
    return Tiling(subtree_end, positions, key_tiles, query_tiles, start, window, rows)


def _lists(meets: Tensor) -> Tensor:
    """The true columns of row i are `lists[lists[i] : lists[i + 1]]`."""
    ends = torch.cat([torch.tensor([len(meets) + 1]), meets.sum(1)]).cumsum(0)
    return torch.cat([ends, meets.nonzero()[:, 1]])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tiles: Tiling,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        (tokens, heads, dim), (nodes, kv_heads, value_dim) = query.shape, value.shape
        ctx.tiles, ctx.common = tiles, (tiles.subtree_end, tiles.positions, tiles.start, nodes, tiles.window)
        ctx.common += scale, softcap, tiles.rows, heads, kv_heads, dim, value_dim
        output = query.new_empty(tokens, heads, value_dim)
        log_totals = query.new_empty(heads, tokens, dtype=torch.float32)
        _launch(_forward, ctx, query, query, key, value, sinks, output, log_totals, tiles.key_tiles)
        ctx.save_for_backward(query, key, value, sinks, output, log_totals)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_totals = ctx.saved_tensors
        # A query's `means` is the mean of the gradients by its weights, under those weights.
        grad_query, means = torch.empty_like(query), torch.empty_like(log_totals)
        inputs = query, key, value, grad.contiguous(), log_totals, means
        _launch(_backward_queries, ctx, query, *inputs, output, grad_query, ctx.tiles.key_tiles)
        # Each head that shares a key has programs of its own, since a prompt's keys have many queries.
        sharers = query.shape[1] // key.shape[1]
        parts = [
            states.new_empty(*states.shape[:2], sharers, states.shape[2], dtype=torch.float32)
            for states in (key, value)
        ]
        _launch(_backward_keys, ctx, key, *inputs, *parts, ctx.tiles.query_tiles)
        grad_key, grad_value = (part.sum(2).to(key.dtype) for part in parts)
        grad_sinks = (
            -((sinks[:, None] - log_totals).exp() * means).sum(1) if ctx.needs_input_grad[3] else None
        )
        return grad_query, grad_key, grad_value, grad_sinks, None, None, None


def _launch(kernel: Any, ctx: Any, tiled: Tensor, query: Tensor, *tensors: Tensor | None) -> None:
    with torch.cuda.device_of(query):
        grid = triton.cdiv(len(tiled), ctx.tiles.rows), query.shape[1]
        kernel[grid](query, *tensors, *ctx.common, num_stages=2)


# fmt: off
@_kernel
def _forward(
    query, key, value, sinks, output, log_totals, lists,
    subtree_end, positions, start, nodes, window, scale, SOFTCAP: tl.constexpr, ROWS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):
    tile, head = tl.program_id(0), tl.program_id(1)
    i, is_query, row = _tile(tile, nodes - start, head, HEADS, ROWS)
    q = load(query + row * DIM, is_query, DIM)
    top, total, weighted = begin(sinks, tl.full((ROWS,), 0, tl.int32) + head, VALUE_DIM)
    for entry in range(tl.load(lists + tile), tl.load(lists + tile + 1)):
        j, is_key, key_row = _tile(tl.load(lists + entry), nodes, head // (HEADS // KV_HEADS), KV_HEADS, ROWS)
        k, v = load(key + key_row * DIM, is_key, DIM), load(value + key_row * VALUE_DIM, is_key, VALUE_DIM)
        sees = _sees(start + i[:, None], j[None, :], subtree_end, positions, nodes, window)
        scores = tl.where(sees, score(q, k, scale, SOFTCAP), -float("inf"))
        top, total, weighted = absorb(top, total, weighted, scores, v)
    store(output + row * VALUE_DIM, is_query, VALUE_DIM, weighted / total[:, None])
    tl.store(log_totals + head * (nodes - start) + i, top + tl.log(total), is_query)


@_kernel
def _backward_queries(
    query, key, value, grad, log_totals, means, output, grad_query, lists,
    subtree_end, positions, start, nodes, window, scale, SOFTCAP: tl.constexpr, ROWS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):
    tile, head = tl.program_id(0), tl.program_id(1)
    i, is_query, row = _tile(tile, nodes - start, head, HEADS, ROWS)
    q, g = load(query + row * DIM, is_query, DIM), load(grad + row * VALUE_DIM, is_query, VALUE_DIM)
    mean = tl.sum(g.to(tl.float32) * load(output + row * VALUE_DIM, is_query, VALUE_DIM).to(tl.float32), 1)
    tl.store(means + head * (nodes - start) + i, mean, is_query)
    log_total = tl.load(log_totals + head * (nodes - start) + i, is_query, other=0.0)
    grad_q = tl.zeros(q.shape, tl.float32)
    for entry in range(tl.load(lists + tile), tl.load(lists + tile + 1)):
        j, is_key, key_row = _tile(tl.load(lists + entry), nodes, head // (HEADS // KV_HEADS), KV_HEADS, ROWS)
        k, v = load(key + key_row * DIM, is_key, DIM), load(value + key_row * VALUE_DIM, is_key, VALUE_DIM)
        sees = _sees(start + i[:, None], j[None, :], subtree_end, positions, nodes, window)
        excess = product(g, tl.trans(v)) - mean[:, None]
        _, slopes = _weights(score(q, k, scale, SOFTCAP), sees, log_total[:, None], excess, SOFTCAP)
        grad_q += product(slopes, k)
    store(grad_query + row * DIM, is_query, DIM, grad_q * scale)


@_kernel
def _backward_keys(
    query, key, value, grad, log_totals, means, grad_key, grad_value, lists,
    subtree_end, positions, start, nodes, window, scale, SOFTCAP: tl.constexpr, ROWS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
):
    """Scores are transposed here: [keys, queries]."""
    tile, head = tl.program_id(0), tl.program_id(1)
    j, is_key, key_row = _tile(tile, nodes, head // (HEADS // KV_HEADS), KV_HEADS, ROWS)
    k, v = load(key + key_row * DIM, is_key, DIM), load(value + key_row * VALUE_DIM, is_key, VALUE_DIM)
    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for entry in range(tl.load(lists + tile), tl.load(lists + tile + 1)):
        i, is_query, row = _tile(tl.load(lists + entry), nodes - start, head, HEADS, ROWS)
        q, g = load(query + row * DIM, is_query, DIM), load(grad + row * VALUE_DIM, is_query, VALUE_DIM)
        log_total = tl.load(log_totals + head * (nodes - start) + i, is_query, other=0.0)
        mean = tl.load(means + head * (nodes - start) + i, is_query, other=0.0)
        sees = _sees(start + i[None, :], j[:, None], subtree_end, positions, nodes, window)
        excess = product(v, tl.trans(g)) - mean[None, :]
        weights, slopes = _weights(score(k, q, scale, SOFTCAP), sees, log_total[None, :], excess, SOFTCAP)
        grad_v += product(weights, g)
        grad_k += product(slopes, q)
    own_row = j.to(tl.int64) * HEADS + head
    store(grad_key + own_row * DIM, is_key, DIM, grad_k * scale)
    store(grad_value + own_row * VALUE_DIM, is_key, VALUE_DIM, grad_v)
# fmt: on


@triton.jit
def _tile(tile, tokens, head, HEADS: tl.constexpr, ROWS: tl.constexpr):
    """A tile's tokens, which of them exist, and their rows among [tokens * HEADS]."""
    index = tile * ROWS + tl.arange(0, ROWS)
    return index, index < tokens, index.to(tl.int64) * HEADS + head


@triton.jit
def _sees(i, j, subtree_end, positions, nodes, window):
    """Whether node i attends to node j. Neither does if it is past the last."""
    distance = tl.load(positions + i, i < nodes, other=0) - tl.load(positions + j, j < nodes, other=0)
    return (j <= i) & (i < tl.load(subtree_end + j, j < nodes, other=0)) & (distance < window)


@triton.jit
def _weights(scores, sees, log_total, excess, SOFTCAP: tl.constexpr):
    """The softmax's weights, and the gradient by the scores before their cap."""
    weights = tl.exp(tl.where(sees, scores - log_total, -float("inf")))
    slopes = weights * excess
    if SOFTCAP is not None:
        slopes *= 1 - (scores / SOFTCAP) * (scores / SOFTCAP)
    return weights, slopes
