"""Splits a batch into micro-batches, and shares it among ranks, so that little is computed twice."""

from collections.abc import Sequence
from itertools import groupby

from burnish.core.sequences import TokenSequence, shared_length
from burnish.model.tree import sorted_sizes, tree_size


def split_sequences(sequences: Sequence[TokenSequence], budget: int, shared: bool = True) -> list[list[int]]:
    """Split sequences into micro-batches of at most `budget` tokens, as lists of their indices.

    Sequences with one prompt stay together if they fit. One that is over the budget by itself is alone.
    With `shared`, a common prefix counts once, as it does in a tree, and a long prompt counts for at most
    half the budget: it must be held anyway, and should not be read again for each sequence.
    """
    contexts = [sequence.context for sequence in sequences]

    def size(indices: list[int], after: list[int]) -> int:
        """The tokens that these sequences add to a micro-batch that holds `after`."""
        before = [contexts[after[-1]] if after else (), *(contexts[index] for index in indices)]
        return sum(
            len(contexts[index]) - shared * shared_length(previous, contexts[index])
            for previous, index in zip(before, indices, strict=False)
        )

    micro_batches: list[list[int]] = []
    spare = 0
    order = sorted(range(len(sequences)), key=contexts.__getitem__)
    for prompt, members in groupby(
        order, key=lambda index: sequences[index].ids[: sequences[index].trained[0]]
    ):
        group = list(members)
        limit = limit_with_prompt(budget, len(prompt)) if shared else budget
        for piece in [group] if size(group, []) <= limit else [[index] for index in group]:
            if not micro_batches or size(piece, micro_batches[-1]) > spare:
                micro_batches.append([])
                spare = limit
            spare -= size(piece, micro_batches[-1])
            micro_batches[-1] += piece
    return micro_batches


def limit_with_prompt(budget: int, prompt: int) -> int:
    """The most tokens in a micro-batch of completions that share a prompt of this length."""
    return max(budget, prompt + budget // 2)


def split_groups(
    groups: Sequence[Sequence[TokenSequence]], budget: int, shared: bool = True
) -> list[list[int]]:
    """Split groups of sequences into micro-batches, as lists of their indices. A group is never divided.

    Each goes into the first micro-batch that can hold it, the largest first, so that few are small.
    """
    sizes = [tree_size(group, shared) for group in groups]
    micro_batches: list[list[int]] = []
    spare: list[int] = []
    for index in sorted(range(len(groups)), key=lambda index: -sizes[index]):
        place = next((place for place, spare in enumerate(spare) if sizes[index] <= spare), len(spare))
        if place == len(spare):
            micro_batches.append([])
            spare.append(budget)
        micro_batches[place].append(index)
        spare[place] -= sizes[index]
    return micro_batches


def share_sequences(sequences: Sequence[TokenSequence], ranks: int, shared: bool = True) -> list[list[int]]:
    """Each rank's sequences, in about as many tokens. Those that begin alike mostly stay together."""
    order, sizes = sorted_sizes(sequences, shared)
    shares: list[list[int]] = [[] for _ in range(ranks)]
    total, end = sum(sizes), 0
    for index, size in zip(order, sizes, strict=True):
        end += size
        shares[min(int((end - size / 2) * ranks / total), ranks - 1)].append(index)
    return shares


def share_groups(
    groups: Sequence[Sequence[TokenSequence]], ranks: int, shared: bool = True
) -> list[list[int]]:
    """The same for groups that are never divided: the largest first, to the rank that has least."""
    sizes, loads = [tree_size(group, shared) for group in groups], [0] * ranks
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for index in sorted(range(len(groups)), key=lambda index: -sizes[index]):
        rank = loads.index(min(loads))
        shares[rank].append(index)
        loads[rank] += sizes[index]
    return shares
