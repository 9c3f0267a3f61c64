"""The keys and values of sequences that are being decoded.

A lane holds one prompt and the branches that grow from it. Its slots are filled in the order that
tokens arrive, whichever branch they belong to, and each branch remembers which slots it sees. A fork
therefore copies no keys, and a lane's branches read their prompt together in one matrix product.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.model.attention import Scoring, additive, weigh
from burnish.model.tree import Tree

_SPARE_SLOTS = 192  # room to grow between two repacks


class LaneCache:
    """A `Layout` for new tokens on the live branches. Call `extend` before each forward pass."""

    def __init__(self, tree: Tree, states: list[tuple[Tensor, Tensor]]) -> None:
        """One lane, with one branch, for each path of a tree. `states` are the tree's keys and values."""
        self._device = states[0][0].device
        self._states = [(key[None], value[None]) for key, value in states]  # [lanes, kv heads, slots, dim]
        self._positions = tree.positions[None]  # [lanes, slots]
        self._lanes = list(range(len(tree.paths)))  # of each branch
        self._depth = torch.tensor([len(path) - 1 for path in tree.paths])  # of each branch's last token
        self._gather([0] * len(tree.paths), tree.paths, 0)
        self._sees = torch.arange(self._positions.shape[1]) <= self._depth[:, None]  # [branches, slots]

    def extend(self, parents: Sequence[int], counts: Sequence[int]) -> Tensor:
        """Replace the branches by a child of each of `parents`, which may repeat or leave some out.

        Each child gains its count of tokens. Returns their positions, child after child.
        """
        self._lanes = [self._lanes[parent] for parent in parents]
        self._sees, self._depth = self._sees[list(parents)], self._depth[list(parents)]
        branches = [branch for branch, count in enumerate(counts) for _ in range(count)]  # of each new token
        needed = Counter(self._lanes[branch] for branch in branches)
        is_full = any(self._used[lane] + count > self._sees.shape[1] for lane, count in needed.items())
        if is_full or len(set(self._lanes)) <= 0.75 * len(self._used):
            self._repack(max(needed.values()))

        taken: Counter[int] = Counter()
        lanes = [self._lanes[branch] for branch in branches]
        ranks, slots = [], []  # each token's number within its lane, and its slot
        for lane in lanes:
            ranks.append(taken[lane])
            slots.append(self._used[lane])
            taken[lane] += 1
            self._used[lane] += 1
        positions = self._depth[branches] + torch.tensor([n + 1 for count in counts for n in range(count)])
        self._depth += torch.tensor(counts)
        self._sees[branches, slots] = True
        self._positions[lanes, slots] = positions
        # [new tokens, slots]: how far back each slot lies, or below 0 if the token does not see it.
        self._distance = torch.where(self._sees[branches], positions[:, None] - self._positions[lanes], -1)
        self._lane, self._rank, self._slot = torch.tensor([lanes, ranks, slots], device=self._device)
        self._width, self._length = max(ranks) + 1, max(self._used)
        self._masks: dict[tuple[int | None, int], Tensor] = {}
        self._layer = 0
        return positions

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        keys, values = self._states[self._layer]
        self._layer += 1
        keys[self._lane, :, self._slot] = key.transpose(0, 1)
        values[self._lane, :, self._slot] = value.transpose(0, 1)
        # Heads that share keys become extra query rows: [lanes, kv heads, tokens, sharers, dim].
        sharers = len(query) // len(key)
        queries = query.new_zeros(len(keys), len(key), self._width, sharers, query.shape[-1])
        queries[self._lane, :, self._rank] = query.transpose(0, 1).unflatten(1, (-1, sharers))
        mask = self._mask(scoring.window, sharers, query.dtype)
        keys, values = keys[:, :, : self._length], values[:, :, : self._length]
        output = weigh(queries.flatten(2, 3), keys, values, mask, scoring)
        return output.reshape(*queries.shape[:-1], -1)[self._lane, :, self._rank].flatten(1, 2)

    def _mask(self, window: int | None, sharers: int, dtype: torch.dtype) -> Tensor:
        if (window, sharers) not in self._masks:
            sees = self._distance >= 0
            if window:
                sees &= self._distance < window
            # Rows that no branch fills see everything, so that no softmax is over nothing.
            shape = (len(self._used), self._width, self._length)
            visible = torch.ones(shape, dtype=torch.bool, device=self._device)
            visible[self._lane, self._rank] = sees[:, : self._length].to(self._device)
            self._masks[window, sharers] = additive(visible, dtype).repeat_interleave(sharers, 1)[:, None]
        return self._masks[window, sharers]

    def _repack(self, room: int) -> None:
        """Drop the lanes and slots that no live branch sees, and make room."""
        live = sorted(set(self._lanes))
        lanes = torch.tensor(self._lanes)
        seen = [self._sees[lanes == lane].any(0).nonzero()[:, 0] for lane in live]
        source = self._gather(live, seen, room)
        self._lanes = [live.index(lane) for lane in self._lanes]
        is_used = torch.arange(source.shape[1]) < torch.tensor(self._used)[:, None]
        self._sees = self._sees.gather(1, source[self._lanes]) & is_used[self._lanes]

    def _gather(self, lanes: list[int], slots: list[Tensor], room: int) -> Tensor:
        """Build new lanes from the given slots of the old ones. Returns the old slot behind each new one."""
        self._used = [len(kept) for kept in slots]
        source = torch.nn.functional.pad(pad_sequence(slots, batch_first=True), (0, room + _SPARE_SLOTS))
        old = torch.tensor(lanes)[:, None]
        self._positions = self._positions[old, source]
        lane, slot = old[:, None].to(self._device), source[:, None].to(self._device)
        for layer, (keys, values) in enumerate(self._states):  # in turn, so only one layer is held twice
            head = torch.arange(keys.shape[1], device=self._device)[:, None]
            self._states[layer] = keys[lane, head, slot], values[lane, head, slot]
        return source
