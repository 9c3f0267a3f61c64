"""Packs token sequences into a prefix tree, so that what they share is computed once.

Nodes are laid out depth first. A node's descendants then follow it in one run, and "j is i or an
ancestor of i" is just `j <= i < subtree_end[j]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Example:
    """A token sequence, and the tokens in it whose log-probabilities are wanted."""

    ids: Ids
    scored: Sequence[int]  # rising positions in `ids`, from 1
    # Under top-k or top-p, the ids that each scored token was drawn from. It is scored among the same.
    candidates: Sequence[Tensor] | None = None

    @property
    def context(self) -> Ids:
        """What the model must read. The last scored token is only predicted."""
        return self.ids[: self.scored[-1]]

    def after(self, count: int) -> "Example":
        """Without its first tokens."""
        return Example(self.ids[count:], [position - count for position in self.scored], self.candidates)


SMALLEST = Example((0, 0), (1,))  # for a pass that must happen and has nothing to score


@dataclass(frozen=True)
class Tree:
    tokens: Tensor  # [nodes]
    positions: Tensor  # [nodes] depth of each node
    subtree_end: Tensor  # [nodes] one past the node's last descendant
    paths: list[Tensor]  # for each sequence as given, the node of each of its tokens


def pack(sequences: Sequence[Ids]) -> Tree:
    tokens: list[int] = []
    positions: list[int] = []
    paths: dict[Ids, Tensor] = {}
    subtree_end = torch.zeros(sum(map(len, sequences)), dtype=torch.long)
    previous: Ids = ()
    path = torch.zeros(0, dtype=torch.long)
    for ids in sorted(set(sequences)):
        shared, start = _shared_length(previous, ids), len(tokens)
        tokens += ids[shared:]
        positions += range(shared, len(ids))
        path = torch.cat([path[:shared], torch.arange(start, len(tokens))])
        subtree_end[path] = len(tokens)
        paths[ids], previous = path, ids
    return Tree(
        torch.tensor(tokens),
        torch.tensor(positions),
        subtree_end[: len(tokens)],
        [paths[s] for s in sequences],
    )


def split_passes(examples: Sequence[Example], budget: int, shared: bool = True) -> list[list[int]]:
    """Cut examples into passes of at most `budget` tokens, as lists of their indices.

    Examples with one prompt stay together if any pass can hold them. One that is over the budget by
    itself gets its own pass. With `shared`, a common prefix counts once, as it does in a tree, and a long
    prompt counts for at most half the budget: it must be held anyway, and should not be read per example.
    """
    contexts = [example.context for example in examples]

    def size(indices: list[int], after: list[int]) -> int:
        """The tokens that these examples add to a pass that holds `after`."""
        before = [contexts[after[-1]] if after else (), *(contexts[index] for index in indices)]
        return sum(
            len(contexts[index]) - shared * _shared_length(previous, contexts[index])
            for previous, index in zip(before, indices, strict=False)
        )

    passes: list[list[int]] = []
    room = 0
    order = sorted(range(len(examples)), key=contexts.__getitem__)
    for prompt, members in groupby(order, key=lambda index: examples[index].ids[: examples[index].scored[0]]):
        group = list(members)
        limit = max(budget, len(prompt) + budget // 2) if shared else budget
        for piece in [group] if size(group, []) <= limit else [[index] for index in group]:
            if not passes or size(piece, passes[-1]) > room:
                passes.append([])
                room = limit
            room -= size(piece, passes[-1])
            passes[-1] += piece
    return passes


def split_groups(groups: Sequence[Sequence[Example]], budget: int, shared: bool = True) -> list[list[int]]:
    """Cut groups of examples into passes, as lists of their indices. A group is never divided.

    Each goes into the first pass with room for it, the largest first, so that few passes are small.
    """
    sizes = [tree_size(group, shared) for group in groups]
    passes: list[list[int]] = []
    rooms: list[int] = []
    for index in sorted(range(len(groups)), key=lambda index: -sizes[index]):
        place = next((place for place, room in enumerate(rooms) if sizes[index] <= room), len(rooms))
        if place == len(rooms):
            passes.append([])
            rooms.append(budget)
        passes[place].append(index)
        rooms[place] -= sizes[index]
    return passes


def share_examples(examples: Sequence[Example], ranks: int, shared: bool = True) -> list[list[int]]:
    """Each rank's examples, in about as many tokens. Those that begin alike mostly stay together."""
    order, sizes = _sorted_sizes(examples, shared)
    shares: list[list[int]] = [[] for _ in range(ranks)]
    total, end = sum(sizes), 0
    for index, size in zip(order, sizes, strict=True):
        end += size
        shares[min(int((end - size / 2) * ranks / total), ranks - 1)].append(index)
    return shares


def share_groups(groups: Sequence[Sequence[Example]], ranks: int, shared: bool = True) -> list[list[int]]:
    """The same for groups that are never divided: the largest first, to the rank that has least."""
    sizes, loads = [tree_size(group, shared) for group in groups], [0] * ranks
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for index in sorted(range(len(groups)), key=lambda index: -sizes[index]):
        rank = loads.index(min(loads))
        shares[rank].append(index)
        loads[rank] += sizes[index]
    return shares


def common_opening(examples: Sequence[Example]) -> Ids:
    """What all begin with, short of any token whose output is wanted."""
    prompts = [example.ids[: example.scored[0] - 1] for example in examples] or [()]
    return min(prompts)[: _shared_length(min(prompts), max(prompts))]


def tree_size(examples: Sequence[Example], shared: bool = True) -> int:
    """The tokens that a pass over these examples computes."""
    return sum(_sorted_sizes(examples, shared)[1])


def _sorted_sizes(examples: Sequence[Example], shared: bool) -> tuple[list[int], list[int]]:
    """The examples in the order of a tree, and the tokens that each adds to those before it."""
    order = sorted(range(len(examples)), key=lambda index: examples[index].context)
    contexts = [examples[index].context for index in order]
    return order, [
        len(b) - shared * _shared_length(a, b) for a, b in zip([(), *contexts], contexts, strict=False)
    ]


def _shared_length(a: Ids, b: Ids) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
