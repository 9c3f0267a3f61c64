"""Runs a step's passes: shared among the ranks by tokens, cut to fit, and cut smaller if they do not."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

import torch

from burnish.model.engine import is_out_of_memory
from burnish.model.policy import Policy
from burnish.model.tree import (
    SMALLEST,
    Example,
    share_examples,
    share_groups,
    split_groups,
    split_passes,
    tree_size,
)

R = TypeVar("R")
Part = list[int]  # the indices that one pass holds


def in_passes(policy: Policy, examples: Sequence[Example], work: Callable[[Part], R]) -> list[tuple[Part, R]]:
    """Call `work` on each pass, and return the results of all ranks.

    It must call `policy.score` once and, if gradients are on, go backward once. It may be called again.
    """
    shared, ranks = policy.engine.shares_prefixes, policy.ranks
    own = share_examples(examples, ranks.size, shared)[ranks.rank]

    def plan() -> list[Part]:
        parts = split_passes([examples[index] for index in own], policy.budget.tokens_per_pass, shared)
        return [[own[place] for place in part] for part in parts]

    return _run(policy, plan, lambda part: tree_size([examples[index] for index in part], shared), work)


def in_whole_passes(
    policy: Policy, groups: Sequence[Sequence[Example]], work: Callable[[Part], R]
) -> list[tuple[Part, R]]:
    """The same for groups of examples that must be computed together."""
    shared, ranks = policy.engine.shares_prefixes, policy.ranks
    own = share_groups(groups, ranks.size, shared)[ranks.rank]

    def plan() -> list[Part]:
        parts = split_groups([groups[index] for index in own], policy.budget.tokens_per_pass, shared)
        return [[own[place] for place in part] for part in parts]

    return _run(policy, plan, lambda part: sum(tree_size(groups[index], shared) for index in part), work)


def with_room_to_sample(policy: Policy, rows: int, work: Callable[[], R]) -> R:
    """Each completion has its own random stream, so a smaller batch gives the same ones."""
    budget = policy.budget
    while True:
        try:
            return work()
        except Exception as error:
            if not is_out_of_memory(error) or (
                min(budget.decode_rows, rows) <= 1 and not budget.sampler_copy
            ):
                raise
        if budget.sampler_copy:
            budget.sampler_copy, change = False, "sampler_copy=false"
        else:
            budget.decode_rows = min(budget.decode_rows, rows) // 2
            change = f"decode_rows={budget.decode_rows}"
        policy.note(f"Memory ran out while sampling. Trying again with engine.{change}.")


def _run(
    policy: Policy, plan: Callable[[], list[Part]], size: Callable[[Part], int], work: Callable[[Part], R]
) -> list[tuple[Part, R]]:
    if not policy.is_sharded:
        return list(chain(*policy.ranks.gather(lambda: _retrying(policy, plan, size, work))))
    # Sharded ranks compute each layer together, so one that has fewer passes makes up the number.
    parts = plan()
    count = max(policy.ranks.gather(lambda: len(parts)))
    results = [(part, work(part)) for part in parts]
    for _ in range(count - len(parts)):
        (score,) = policy.score([SMALLEST], 1.0)
        if torch.is_grad_enabled():
            (0 * score.sum()).backward()
    return list(chain(*policy.ranks.gather(lambda: results)))


def _retrying(
    policy: Policy, plan: Callable[[], list[Part]], size: Callable[[Part], int], work: Callable[[Part], R]
) -> list[tuple[Part, R]]:
    """A backward pass that fails leaves part of a gradient, so all the passes start again."""
    budget = policy.budget
    while True:
        results = []
        try:
            for part in plan():
                results.append((part, work(part)))
            return results
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if len(part) > 1 and budget.tokens_per_pass > 1:
                budget.tokens_per_pass = max(1, min(budget.tokens_per_pass, size(part)) // 2)
                change = f"engine.tokens_per_pass={budget.tokens_per_pass}"
            elif torch.is_grad_enabled() and policy.could_recompute and size(part) <= budget.kept_tokens:
                budget.kept_tokens, change = size(part) // 2, "activation checkpointing"
            else:
                raise
        for parameter in policy.parameters.values():
            parameter.grad = None
        policy.note(f"Memory ran out in a pass of {size(part):,} tokens. Trying again with {change}.")
