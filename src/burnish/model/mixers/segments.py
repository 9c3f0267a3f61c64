"""Lays the tokens of a forest out for layers that read them in order, and so need them in straight runs.

A node is a token's index or, if it is negative, a state that came before the tokens: -1 is row 0 of the given
states, -2 is row 1, and so on.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.model.tree import Tree


class Windows(NamedTuple):
    """For a convolution. Indices are into a table of the states' rows, followed by the tokens."""

    line: Tensor  # the tokens in order, where each run follows a copy of what precedes it in the forest
    places: Tensor  # [tokens] where each one's window begins in that line
    ends: Tensor  # [ends, reach] the last inputs up to each end


class Batch(NamedTuple):
    """Segments that are scanned side by side."""

    parents: list[int]  # the node before each
    length: int  # to which they are padded
    lasts: list[int]  # each one's last node. Empty if nothing needs their final states


class Batches(NamedTuple):
    """For a scan. A segment's batch comes after its parent's."""

    batches: list[Batch]
    tokens: Tensor  # [cells] the token in each cell of one batch after another
    is_token: Tensor  # [cells] false for padding, which repeats a segment's last token
    places: Tensor  # [tokens] each one's cell


class Forest:
    def __init__(self, parents: list[int], ends: list[int], device: torch.device) -> None:
        """`parents` has the node before each token, depth first. The states at `ends` are wanted."""
        self.ends, self._parents, self._device = ends, parents, device
        self._windows: dict[tuple[int, int], Windows] = {}
        self._batches: dict[tuple[int, int], Batches] = {}

    @classmethod
    def of_tree(cls, tree: Tree, device: torch.device, start: int = 0, to_ends: bool = False) -> "Forest":
        """The nodes from `start` on. Those before it are a chain, and one state stands for them."""
        parents = torch.full_like(tree.tokens, -1)
        for path in tree.paths:
            parents[path[1:]] = path[:-1]
        ends = [int(path[-1]) - start for path in tree.paths] if to_ends else []
        return cls((parents[start:] - start).tolist(), ends, device)

    @classmethod
    def of_runs(cls, rows: Sequence[int], counts: Sequence[int], device: torch.device) -> "Forest":
        """Runs of so many tokens, each after a row of the states. A run may be empty."""
        parents, ends = list[int](), []
        for row, count in zip(rows, counts, strict=True):
            nodes = [-1 - row, *range(len(parents), len(parents) + count)]
            parents += nodes[:-1]
            ends.append(nodes[-1])
        return cls(parents, ends, device)

    def windows(self, rows: int, reach: int) -> Windows:
        """Each token sees the `reach` before it, and so many are held by each of the states' `rows`."""
        if (rows, reach) not in self._windows:
            first = rows * reach

            def up_to(node: int, count: int) -> list[int]:
                if node < 0 or not count:
                    return list(range(-node * reach - count, -node * reach))
                return [*up_to(self._parents[node], count - 1), first + node]

            line, places = list[int](), []
            for node, parent in enumerate(self._parents):
                if parent < 0 or parent != node - 1:
                    line += up_to(parent, reach)
                places.append(len(line) - reach)
                line.append(first + node)
            ends = [up_to(end, reach) for end in self.ends]
            self._windows[rows, reach] = Windows(self._tensor(line), self._tensor(places), self._tensor(ends))
        return self._windows[rows, reach]

    def batches(self, shortest: int, longest: int) -> Batches:
        """Segments of at most `longest` tokens. Padding at most doubles one, or brings it to `shortest`."""
        if (shortest, longest) not in self._batches:
            continued, levels = {*self._parents, *self.ends}, dict[int, int]()
            groups: dict[tuple[bool, int, int], list[range]] = defaultdict(list)
            for segment in self._segments(longest):
                level = levels[segment[-1]] = levels.get(self._parents[segment[0]], 0) + 1
                is_leaf = segment[-1] not in continued  # these wait, so that all levels' share batches
                size = (max(len(segment), shortest) - 1).bit_length()
                groups[is_leaf, 0 if is_leaf else level, size].append(segment)
            batches, tokens, is_token = [], list[int](), list[bool]()
            for (is_leaf, *_), segments in sorted(groups.items()):
                length, lasts = max(map(len, segments)), [segment[-1] for segment in segments]
                parents = [self._parents[segment[0]] for segment in segments]
                batches.append(Batch(parents, length, [] if is_leaf else lasts))
                for segment in segments:
                    tokens += [*segment, *[segment[-1]] * (length - len(segment))]
                    is_token += [place < len(segment) for place in range(length)]
            cells = {token: cell for cell, token in enumerate(tokens) if is_token[cell]}
            places = [cells[token] for token in range(len(cells))]
            self._batches[shortest, longest] = Batches(
                batches, self._tensor(tokens), self._tensor(is_token).bool(), self._tensor(places)
            )
        return self._batches[shortest, longest]

    def _segments(self, longest: int) -> list[range]:
        """The tokens, cut where the forest forks or a state is wanted. What is too long is cut evenly."""
        uses = Counter([*self._parents, *self.ends])
        starts = [
            node
            for node, parent in enumerate(self._parents)
            if parent < 0 or parent != node - 1 or uses[parent] > 1
        ]
        sizes: list[int] = []
        for start, stop in pairwise([*starts, len(self._parents)]):
            parts = -(-(stop - start) // longest)
            sizes += [(stop - start + part) // parts for part in range(parts)]
        return [range(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)
