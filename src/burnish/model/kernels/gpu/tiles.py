"""What the kernels do with a tile: some rows of queries, keys or values.

A softmax is taken over one tile of keys after another. For each query it keeps `top`, the largest score so
far, `total`, the sum of exp(score - top), and `weighted`, the values summed with those weights.
"""

import triton
import triton.language as tl
from torch import Tensor

NO_WINDOW = 2**30


@triton.constexpr_function
def padded(size: int) -> int:
    """A tile's sides are powers of two, and a product needs at least 16."""
    return max(16, 1 << (size - 1).bit_length())


def tile_rows(dim: int, itemsize: int) -> int:
    """Wide heads take fewer rows, so that a kernel's tiles fit in shared memory."""
    return max(16, min(64, 16384 // (padded(dim) * itemsize)))


def strided(states: Tensor) -> tuple[Tensor, int, int]:
    """[heads, tokens, dim] as a kernel's arguments: the tensor, and the strides of a head and of a token."""
    states = states if states.stride(2) == 1 else states.contiguous()
    return states, states.stride(0), states.stride(1)


@triton.jit
def load(starts, is_row, DIM: tl.constexpr):
    """[rows, padded DIM] from the address of each row. The padding is zero."""
    columns = tl.arange(0, padded(DIM))[None, :]
    return tl.load(starts[:, None] + columns, is_row[:, None] & (columns < DIM), other=0.0)


@triton.jit
def store(starts, is_row, DIM: tl.constexpr, tile):
    columns = tl.arange(0, padded(DIM))[None, :]
    tl.store(starts[:, None] + columns, tile, is_row[:, None] & (columns < DIM))


@triton.jit
def product(left, right):
    """Summed in fp32. Triton would otherwise round fp32 factors to TF32."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def score(left, right, scale, SOFTCAP: tl.constexpr):
    scores = product(left, tl.trans(right)) * scale
    if SOFTCAP is not None:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
    return scores


@triton.jit
def begin(sinks, heads, DIM: tl.constexpr):
    """The softmax of each row's sink alone. If there are none, one that any key outweighs stands in."""
    top = tl.full(heads.shape, -1e30, tl.float32)
    if sinks is not None:
        top = tl.load(sinks + heads).to(tl.float32)
    return top, tl.full(heads.shape, 1, tl.float32), tl.zeros((heads.shape[0], padded(DIM)), tl.float32)


@triton.jit
def absorb(top, total, weighted, scores, values):
    higher = tl.maximum(top, tl.max(scores, 1))
    decay, weights = tl.exp(top - higher), tl.exp(scores - higher[:, None])
    return higher, total * decay + tl.sum(weights, 1), weighted * decay[:, None] + product(weights, values)
