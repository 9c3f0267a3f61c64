"""Packs token sequences into a prefix tree, so that what they share is computed once.

Nodes are laid out depth first. A node's descendants then follow it in one run, and "j is i or an
ancestor of i" is just `j <= i < subtree_end[j]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.core.sequences import Ids, TokenSequence, shared_length

SMALLEST = TokenSequence((0, 0), (1,))  # for a forward pass that must happen and has nothing to score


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
        shared, start = shared_length(previous, ids), len(tokens)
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


def shared_prefix(sequences: Sequence[TokenSequence]) -> Ids:
    """What all begin with, short of any token whose output is wanted."""
    prompts = [sequence.ids[: sequence.trained[0] - 1] for sequence in sequences] or [()]
    return min(prompts)[: shared_length(min(prompts), max(prompts))]


def tree_size(sequences: Sequence[TokenSequence], shared: bool = True) -> int:
    """The tokens that a forward pass over these sequences computes."""
    return sum(sorted_sizes(sequences, shared)[1])


def sorted_sizes(sequences: Sequence[TokenSequence], shared: bool) -> tuple[list[int], list[int]]:
    """The sequences in the order of a tree, and the tokens that each adds to those before it."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].context)
    contexts = [sequences[index].context for index in order]
    return order, [
        len(b) - shared * shared_length(a, b) for a, b in zip([(), *contexts], contexts, strict=False)
    ]
