"""The keys and values of sequences that are being decoded on a CPU, for kernels/native/paged_attention.c.

A page holds its tokens' keys and values of all layers. Each is a tensor of its own, so that pages fit into
the memory that training has freed.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_long, c_void_p
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.model.kernels.native.library import empty, readable
from burnish.model.mixers.attention import Scoring, States, owners
from burnish.model.mixers.pages import PAGE, PageTable
from burnish.model.tree import Tree

_PADDED, _ROWS = 32, 4  # as in the kernel
_PAGES_AT_ONCE = 32


class _Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("head", c_long), ("token", c_long))


class _Step(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("pages", "branches", "positions")),
        *((name, c_long) for name in ("tokens", "width", "offset", "heads", "kv_heads")),
        *((name, c_long) for name in ("key_dim", "value_dim", "window")),
        *((name, _Heads) for name in ("query", "key", "value")),
        ("sinks", c_void_p),
        ("scale", c_float),
        ("softcap", c_float),
    )


class PagedCache:
    def __init__(self, tree: Tree, states: list[States], kernels: ctypes.CDLL) -> None:
        """One branch for each path of a tree. `states` are the tree's keys and values."""
        self._kernels, firsts = kernels, owners(states)
        stored = [own for layer, own in enumerate(states) if firsts[layer] == layer]
        sizes = [
            (firsts[layer] == layer) * PAGE * len(key) * (key.shape[-1] + _padded(value.shape[-1]))
            for layer, (_, key, value) in enumerate(states)
        ]
        *offsets, self._page_size = accumulate(sizes, initial=0)
        self._layers = [(offsets[first], first == layer) for layer, first in enumerate(firsts)]

        self._table = PageTable([path.tolist() for path in tree.paths])
        batches = torch.tensor(self._table.nodes).split(_PAGES_AT_ONCE)
        self.pages = [empty(page.shape).copy_(page) for batch in batches for page in _filled(stored, batch)]

    def extend(self, parents: Sequence[int], counts: Sequence[int]) -> "PagedLayout":
        """As `PageTable.extend`. The layout takes the new tokens child after child."""
        table, pages = self._table, self.pages
        copies = table.extend(parents, counts)
        # Zeros, since arithmetic on stray bits can be slow.
        pages += [empty([self._page_size]).zero_() for _ in range(table.size - len(pages))]
        for source, copy in copies:
            pages[copy].copy_(pages[source])
        new = [range(length - count, length) for length, count in zip(table.lengths, counts, strict=True)]
        return PagedLayout(pages, table.branches, new, self._layers, self._kernels)


class PagedLayout:
    """A `Layout` for the new tokens of a decode step. It stores their keys and values."""

    def __init__(
        self,
        pages: list[Tensor],
        branches: list[list[int]],
        new: list[range],
        layers: list[tuple[int, bool]],
        kernels: ctypes.CDLL,
    ) -> None:
        """`new` has each branch's new positions. A layer has an offset in a page, and may write there."""
        self._pages, self._layers, self._kernel = pages, iter(layers), kernels.paged_attention
        self.positions = torch.tensor([position for positions in new for position in positions])
        self._branches = torch.tensor([branch for branch, positions in enumerate(new) for _ in positions])
        table = np.zeros((len(branches), max(map(len, branches))), np.intp)
        for row, own in zip(table, branches, strict=True):
            row[: len(own)] = own
        self._addresses = np.array([page.data_ptr() for page in pages], np.uintp)[table]
        self.threads, width = torch.get_num_threads(), self._addresses.shape[1]
        self.scratch = torch.empty(self.threads * _ROWS * width * PAGE, dtype=torch.float32)
        self._common = self._addresses.ctypes.data, self._branches.data_ptr(), self.positions.data_ptr()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        dtype, (heads, tokens, dim) = value.dtype, query.shape
        assert tokens == key.shape[1] == value.shape[1] == len(self.positions)
        states = list(map(_in_rows, (query, key, value)))
        places = [(each.data_ptr(), *each.stride()[:2]) for each in states]
        step = self.next_layer(places, (heads, key.shape[0], dim, value.shape[2]), scoring)
        sinks = None if scoring.sinks is None else readable(scoring.sinks)
        step.sinks = None if sinks is None else sinks.data_ptr()
        output = states[0].new_empty(tokens, heads, value.shape[2])
        self._kernel(ctypes.addressof(step), output.data_ptr(), self.scratch.data_ptr(), self.threads)
        return output if dtype == output.dtype else output.to(dtype)

    def next_layer(
        self, places: Sequence[tuple[int, ...]], sizes: tuple[int, int, int, int], scoring: Scoring
    ) -> _Step:
        """The kernel's argument, without sinks. `places` are the address and strides of the queries, the keys
        and the values. `sizes` are the numbers of query and key heads, and the dims of keys and values.
        """
        (offset, stores), (query, key, value) = next(self._layers), places
        return _Step(
            *self._common,
            *(len(self.positions), self._addresses.shape[1], offset, *sizes, scoring.window or 0),
            *(query, key if stores else (None, 0, 0), value, None),
            scoring.scale or sizes[2] ** -0.5,
            scoring.softcap or 0,
        )


def _filled(states: list[States], nodes: Tensor) -> Tensor:
    """The pages [pages, floats] of these nodes [pages, 16]."""
    parts = []
    for _, key, value in states:
        values = F.pad(value[:, nodes], (0, -value.shape[-1] % _PADDED))
        parts += [key[:, nodes].permute(1, 0, 3, 2).flatten(1), values.transpose(0, 1).flatten(1)]
    return torch.cat(parts, 1).float()


def _padded(dim: int) -> int:
    return dim + -dim % _PADDED


def _in_rows(states: Tensor) -> Tensor:
    return states if states.dtype == torch.float32 and states.stride(-1) == 1 else readable(states)
