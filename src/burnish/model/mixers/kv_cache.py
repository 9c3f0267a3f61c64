"""The keys and values of sequences that are being decoded.

A cache block holds one prompt and the branches that grow from it. Its slots are filled in the order that
tokens arrive, whichever branch they belong to, and each branch remembers which slots it sees. A fork
therefore copies no keys, and a block's branches read their prompt together in one matrix product.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.model.mixers.attention import Scoring, States, additive, attend, owners
from burnish.model.tree import Tree

Blocks = list[tuple[Tensor, Tensor]]  # each layer's keys and values, [blocks, kv heads, slots, dim]

# Decode steps that fit between two repacks, and the share of live blocks at which the rest are dropped.
_REPACK = (32, 0.75)
_REPACK_STEADY = (128, 0.25)


class Plan(NamedTuple):
    """Where a decode step's new tokens go, and what they see. Each block has `width` rows of queries."""

    positions: Tensor  # [tokens]
    places: Tensor  # [3, tokens] its block, its row there, and its slot
    sources: Tensor  # [blocks, width] the token of each row. One that is not needed repeats the first
    sees: Tensor  # [tokens, slots] the slots of its branch
    slot_positions: Tensor  # [blocks, slots]


class KVCache:
    def __init__(self, tree: Tree, states: list[States], steady: bool = False) -> None:
        """One block, with one branch, for each path of a tree. `states` are the tree's keys and values.

        If `steady`, plans are padded so that their shapes seldom change.
        """
        self._device, self._steady, self._width = states[0].key.device, steady, 1
        self._spare_steps, self._least_live = _REPACK_STEADY if steady else _REPACK
        self.states: Blocks = [(key[None], value[None]) for _, key, value in states]
        self._owners = owners(states)
        self._positions = tree.positions[None]  # [blocks, slots]
        self._blocks = list(range(len(tree.paths)))  # of each branch
        self._depth = torch.tensor([len(path) - 1 for path in tree.paths])  # of each branch's last token
        self._gather([0] * len(tree.paths), tree.paths, self._spare_steps)
        self._sees = torch.arange(self._positions.shape[1]) <= self._depth[:, None]  # [branches, slots]

    def extend(self, parents: Sequence[int], counts: Sequence[int]) -> Plan:
        """Replace the branches by a child of each of `parents`, which may repeat or leave some out.

        Each child gains its count of tokens, which the plan lists child after child.
        """
        self._blocks = [self._blocks[parent] for parent in parents]
        self._sees, self._depth = self._sees[list(parents)], self._depth[list(parents)]
        branches = [branch for branch, count in enumerate(counts) for _ in range(count)]  # of each new token
        needed = Counter(self._blocks[branch] for branch in branches)
        is_full = any(self._used[block] + count > self._sees.shape[1] for block, count in needed.items())
        if is_full or len(set(self._blocks)) <= self._least_live * len(self._used):
            self._repack(max(needed.values()) + self._spare_steps * max(Counter(self._blocks).values()))

        taken: Counter[int] = Counter()
        blocks = [self._blocks[branch] for branch in branches]
        ranks, slots = [], []  # each token's number within its block, and its slot
        for block in blocks:
            ranks.append(taken[block])
            slots.append(self._used[block])
            taken[block] += 1
            self._used[block] += 1
        positions = self._depth[branches] + torch.tensor([n + 1 for count in counts for n in range(count)])
        self._depth += torch.tensor(counts)
        self._sees[branches, slots] = True
        self._positions[blocks, slots] = positions

        places, width, length = torch.tensor([blocks, ranks, slots]), max(ranks) + 1, max(self._used)
        tokens = torch.arange(len(blocks))
        if self._steady and max(counts) == 1:  # the first token is repeated, to the same effect
            width = self._width = max(self._width, 1 << (width - 1).bit_length())
            tokens = torch.nn.functional.pad(tokens, (0, len(self._used) * width - len(tokens)))
            length = self._sees.shape[1]
        sources = torch.zeros(len(self._used), width, dtype=torch.long)
        sources[places[0], places[1]] = torch.arange(len(blocks))
        sees = self._sees[:, :length].index_select(0, torch.tensor(branches)[tokens])
        return Plan(positions[tokens], places[:, tokens], sources, sees, self._positions[:, :length])

    def _repack(self, spare: int) -> None:
        """Drop the blocks and slots that no live branch sees, and add spare slots."""
        live = sorted(set(self._blocks))
        blocks = torch.tensor(self._blocks)
        seen = [self._sees[blocks == block].any(0).nonzero()[:, 0] for block in live]
        source = self._gather(live, seen, spare)
        self._blocks = [live.index(block) for block in self._blocks]
        is_used = torch.arange(source.shape[1]) < torch.tensor(self._used)[:, None]
        self._sees = self._sees.gather(1, source[self._blocks]) & is_used[self._blocks]

    def _gather(self, blocks: list[int], slots: list[Tensor], spare: int) -> Tensor:
        """Build new blocks from the given slots of the old ones. Returns the old slot behind each new one."""
        self._used = [len(kept) for kept in slots]
        spare += -(max(self._used) + spare) % 16  # a GPU's attention wants the rows of a mask aligned
        source = torch.nn.functional.pad(pad_sequence(slots, batch_first=True), (0, spare))
        old = torch.tensor(blocks)[:, None]
        self._positions = self._positions[old, source]
        block, slot = old[:, None].to(self._device), source[:, None].to(self._device)
        for layer, (keys, values) in enumerate(self.states):  # in turn, so only one layer is held twice
            if self._owners[layer] == layer:
                head = torch.arange(keys.shape[1], device=self._device)[:, None]
                self.states[layer] = keys[block, head, slot], values[block, head, slot]
            else:
                self.states[layer] = self.states[self._owners[layer]]
        self.scope = object()  # stands for these tensors
        return source


class CacheLayout:
    """A `Layout` for the tokens of a plan, which is on the device. It stores their keys and values."""

    def __init__(self, states: Blocks, plan: Plan) -> None:
        self._layers, self._plan = iter(states), plan
        self._block, self._row, self._slot = plan.places
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        keys, values = next(self._layers)
        keys[self._block, :, self._slot] = key.transpose(0, 1)
        values[self._block, :, self._slot] = value.transpose(0, 1)
        # Heads that share keys become extra query rows: [blocks, kv heads, width * sharers, dim].
        (blocks, width), heads, dim = self._plan.sources.shape, key.shape[0], query.shape[-1]
        queries = query.transpose(0, 1).index_select(0, self._plan.sources.view(-1))
        queries = queries.reshape(blocks, width, heads, -1).transpose(1, 2).reshape(blocks, heads, -1, dim)
        mask = self._mask(scoring.window, query.shape[0] // heads, query.dtype)
        length = mask.shape[-1]
        if scoring.sinks is not None:
            scoring = replace(scoring, sinks=scoring.sinks.view(heads, -1, 1).repeat(1, width, 1))
        output = attend(queries, keys.narrow(2, 0, length), values.narrow(2, 0, length), mask, scoring)
        return torch.unflatten(output, 2, (width, -1))[self._block, :, self._row].flatten(1, 2)

    def _mask(self, window: int | None, sharers: int, dtype: torch.dtype) -> Tensor:
        if (window, sharers) not in self._masks:
            plan = self._plan
            distance = plan.positions[:, None] - plan.slot_positions[self._block]
            visible = plan.sees & (distance >= 0)
            if window:
                visible &= distance < window
            rows = plan.sources[..., None].expand(-1, -1, sharers).flatten(1)
            self._masks[window, sharers] = additive(visible, dtype)[rows][:, None]
        return self._masks[window, sharers]
