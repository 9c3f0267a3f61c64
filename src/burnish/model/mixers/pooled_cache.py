"""The keys and values of sequences that are being decoded on a GPU, for kernels/gpu/paged.py.

Each layer has a pool of pages, and a page has the same number in all of them. A CUDA graph knows the pools by
their addresses, so room is reserved at the start, and they move only if that runs out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from burnish.model.mixers.attention import Scoring, States, owners
from burnish.model.mixers.pages import PageTable
from burnish.model.tree import Tree

Pools = tuple[Tensor, Tensor]  # keys and values, [pages, kv heads, page size, dim]

_GROWTH = 1.5
# A steady step is padded to powers of two from these on. Fewer rows would hardly be quicker, since the time
# goes on reading the weights, and each new shape must be recorded.
_LEAST_ROWS, _LEAST_WIDTH = 64, 256


class Places(NamedTuple):
    """Where a step's new tokens belong. All are contiguous."""

    tables: Tensor  # [branches, width] the pages of each branch, in order
    branches: Tensor  # [tokens] -1 for padding, which stores nothing and whose output is zero
    positions: Tensor  # [tokens]


class PooledCache:
    def __init__(self, tree: Tree, states: list[States], spare_pages: int, steady: bool) -> None:
        """One branch for each path of a tree. `states` are the tree's keys and values.

        If `steady`, steps of one token a branch are padded so that their shapes seldom change.
        """
        self._table, self._steady = PageTable([path.tolist() for path in tree.paths]), steady
        self._device, self._owners = states[0].key.device, owners(states)
        nodes = torch.tensor(self._table.nodes, device=self._device)
        self._size = len(nodes) + spare_pages
        self.states: list[Pools] = []
        for layer, owner in enumerate(self._owners):
            pages = (each[:, nodes].transpose(0, 1) for each in states[layer][1:])
            self.states.append(self._enlarged(*pages) if owner == layer else self.states[owner])
        self.scope = object()  # stands for these tensors

    def extend(self, parents: Sequence[int], counts: Sequence[int]) -> Places:
        """As `PageTable.extend`. The places are on the host, and list the new tokens child after child."""
        table = self._table
        copies = table.extend(parents, counts)
        if table.size > self._size:
            self._size, self.scope = int(_GROWTH * table.size), object()
            for layer, owner in enumerate(self._owners):  # in turn, so only one layer is held twice
                self.states[layer] = (
                    self._enlarged(*self.states[layer]) if owner == layer else self.states[owner]
                )
        if copies:
            sources, targets = torch.tensor(copies).to(self._device, non_blocking=True).T
            for pool in (pool for owner in set(self._owners) for pool in self.states[owner]):
                pool.index_copy_(0, targets, pool.index_select(0, sources))

        growing = [branch for branch, count in enumerate(counts) if count]
        rows, width, padding = len(growing), max(len(table.branches[branch]) for branch in growing), 0
        if self._steady and max(counts) == 1:
            rows, width = _padded(rows, _LEAST_ROWS), _padded(width, _LEAST_WIDTH)
            padding = rows - len(growing)
        tables, branches, positions = np.zeros((rows, width), np.int64), list[int](), list[int]()
        for row, branch in enumerate(growing):
            tables[row, : len(table.branches[branch])] = table.branches[branch]
            branches += [row] * counts[branch]
            positions += range(table.lengths[branch] - counts[branch], table.lengths[branch])
        return Places(
            torch.from_numpy(tables),
            torch.tensor(branches + [-1] * padding),
            torch.tensor(positions + [0] * padding),
        )

    def _enlarged(self, keys: Tensor, values: Tensor) -> Pools:
        """The rest is left as it comes. The kernel reads no slot that has not been written."""
        pools = keys.new_empty(self._size, *keys.shape[1:]), values.new_empty(self._size, *values.shape[1:])
        pools[0][: len(keys)], pools[1][: len(values)] = keys, values
        return pools


class PooledLayout:
    """A `Layout` for the tokens of these places, which are on the device. It stores their keys and values."""

    def __init__(self, states: list[Pools], places: Places) -> None:
        self._layers, self._places = iter(states), places

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        from burnish.model.kernels.gpu import paged

        pools = next(self._layers)
        paged.store_states(key, value, *pools, self._places)
        return paged.attend(query, *pools, self._places, scoring)


def _padded(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())
