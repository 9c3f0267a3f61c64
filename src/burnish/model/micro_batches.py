"""Runs a batch as micro-batches that fit in memory, shared among the ranks by tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

import torch

from burnish.core.sequences import Ids, TokenSequence
from burnish.errors import is_out_of_memory
from burnish.model.policy import Policy
from burnish.model.splitting import share_groups, share_sequences, split_groups, split_sequences
from burnish.model.tree import SMALLEST, shared_prefix, tree_size

R = TypeVar("R")
MicroBatch = list[int]  # the indices of the groups that it holds
Group = Sequence[TokenSequence]  # sequences that must be computed together, such as a pair


def in_micro_batches(
    policy: Policy, groups: Sequence[Group], work: Callable[[MicroBatch], R], by_prompt: bool = False
) -> list[R]:
    """Call `work` on each micro-batch, and return the results of all ranks.

    It must call `policy.score` once and, if gradients are on, go backward once. It may be called again.
    With `by_prompt`, each group is one sequence, and those with the same prompt stay together.
    """
    shared, ranks = policy.engine.shares_prefixes, policy.ranks
    if by_prompt:
        own = share_sequences(list(chain(*groups)), ranks.size, shared)[ranks.rank]
    else:
        own = share_groups(groups, ranks.size, shared)[ranks.rank]

    def split(skipped: int, budget: int) -> list[MicroBatch]:
        rest = [[sequence.after(skipped) for sequence in groups[index]] for index in own]
        if by_prompt:
            micro_batches = split_sequences(list(chain(*rest)), budget, shared)
        else:
            micro_batches = split_groups(rest, budget, shared)
        return [[own[place] for place in places] for places in micro_batches]

    def size(micro_batch: MicroBatch) -> int:
        if by_prompt:
            return tree_size([groups[index][0] for index in micro_batch], shared)
        return sum(tree_size(groups[index], shared) for index in micro_batch)

    plan = partial(_plan, policy, [sequence for index in own for sequence in groups[index]], split)
    with policy.engine.active():
        if policy.is_sharded:
            results = _in_step(policy, plan()[1], work)
            return list(chain(*ranks.gather(lambda: results)))
        return list(chain(*ranks.gather(lambda: _retrying(policy, plan, size, work))))


def _plan(
    policy: Policy, sequences: list[TokenSequence], split: Callable[[int, int], list[MicroBatch]]
) -> tuple[Ids, list[MicroBatch]]:
    """A prefix that all share, such as a system prompt, is computed once if that saves enough."""
    budget = 1 if policy.takes_one_sequence else policy.memory.budget.tokens_per_pass
    micro_batches, prefix = split(0, budget), shared_prefix(sequences)[: policy.longest_prefix]
    if len(prefix) * (len(micro_batches) - 1) < budget / 8:
        return (), micro_batches
    return prefix, split(len(prefix), max(budget - len(prefix), budget // 2))


def _in_step(policy: Policy, micro_batches: list[MicroBatch], work: Callable[[MicroBatch], R]) -> list[R]:
    """Sharded ranks compute each layer together, so one that has fewer micro-batches adds empty ones."""
    count = max(policy.ranks.gather(lambda: len(micro_batches)))
    results = list(map(work, micro_batches))
    for _ in range(count - len(micro_batches)):
        logprobs = policy.score([SMALLEST], 1.0).logprobs
        if torch.is_grad_enabled():
            (0 * logprobs.sum()).backward()
    return results


def _retrying(
    policy: Policy,
    plan: Callable[[], tuple[Ids, list[MicroBatch]]],
    size: Callable[[MicroBatch], int],
    work: Callable[[MicroBatch], R],
) -> list[R]:
    """A backward pass that fails leaves part of a gradient, so all the micro-batches start again."""
    budget, is_training = policy.memory.budget, torch.is_grad_enabled()
    while True:
        results, (prefix, micro_batches) = [], plan()
        current = max(micro_batches, key=len, default=[])  # which takes the blame if the prefix does not fit
        try:
            with policy.after_prefix(prefix):
                for current in micro_batches:
                    results.append(work(current))
            return results
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if (len(current) > 1 or prefix) and budget.tokens_per_pass > 1:
                budget.tokens_per_pass = max(1, min(budget.tokens_per_pass, size(current)) // 2)
                change = f"engine.tokens_per_pass={budget.tokens_per_pass}"
            elif is_training and policy.memory.can_recompute and size(current) <= budget.kept_tokens:
                budget.kept_tokens, change = size(current) // 2, "activation checkpointing"
            else:
                raise
        for parameter in policy.weights.parameters.values() if is_training else ():
            parameter.grad = None
        policy.warn(
            f"Memory ran out in a micro-batch of {size(current):,} tokens. Trying again with {change}."
        )
