"""Runs a step's passes: shared among the ranks by tokens, cut to fit, and cut smaller if they do not."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

import torch

from burnish.model.engine import is_out_of_memory
from burnish.model.policy import Policy
from burnish.model.tree import (
    SMALLEST,
    Example,
    Ids,
    common_opening,
    share_examples,
    share_groups,
    split_groups,
    split_passes,
    tree_size,
)

R = TypeVar("R")
Part = list[int]  # the indices that one pass holds
Cut = tuple[Ids, list[Part]]  # the opening that the passes share, if any, and the passes


def in_passes(policy: Policy, examples: Sequence[Example], work: Callable[[Part], R]) -> list[tuple[Part, R]]:
    """Call `work` on each pass, and return the results of all ranks.

    It must call `policy.score` once and, if gradients are on, go backward once. It may be called again.
    """
    shared, ranks = policy.engine.shares_prefixes, policy.ranks
    own = share_examples(examples, ranks.size, shared)[ranks.rank]

    def split(skipped: int, budget: int) -> list[Part]:
        parts = split_passes([examples[index].after(skipped) for index in own], budget, shared)
        return [[own[place] for place in part] for part in parts]

    plan = partial(_plan, policy, [examples[index] for index in own], split)
    return _run(policy, plan, lambda part: tree_size([examples[index] for index in part], shared), work)


def in_whole_passes(
    policy: Policy, groups: Sequence[Sequence[Example]], work: Callable[[Part], R]
) -> list[tuple[Part, R]]:
    """The same for groups of examples that must be computed together."""
    shared, ranks = policy.engine.shares_prefixes, policy.ranks
    own = share_groups(groups, ranks.size, shared)[ranks.rank]

    def split(skipped: int, budget: int) -> list[Part]:
        parts = split_groups(
            [[each.after(skipped) for each in groups[index]] for index in own], budget, shared
        )
        return [[own[place] for place in part] for part in parts]

    plan = partial(_plan, policy, [example for index in own for example in groups[index]], split)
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


def _plan(policy: Policy, examples: list[Example], split: Callable[[int, int], list[Part]]) -> Cut:
    """What all the passes would begin with, such as a system prompt, is read once if that is worth a pass."""
    budget = policy.budget.tokens_per_pass
    parts, opening = split(0, budget), common_opening(examples)[: policy.longest_opening]
    if len(opening) * (len(parts) - 1) < budget / 8:
        return (), parts
    return opening, split(len(opening), max(budget - len(opening), budget // 2))


def _run(
    policy: Policy, plan: Callable[[], Cut], size: Callable[[Part], int], work: Callable[[Part], R]
) -> list[tuple[Part, R]]:
    if not policy.is_sharded:
        return list(chain(*policy.ranks.gather(lambda: _retrying(policy, plan, size, work))))
    # Sharded ranks compute each layer together, so one that has fewer passes makes up the number.
    _, parts = plan()
    count = max(policy.ranks.gather(lambda: len(parts)))
    results = [(part, work(part)) for part in parts]
    for _ in range(count - len(parts)):
        (score,) = policy.score([SMALLEST], 1.0)
        if torch.is_grad_enabled():
            (0 * score.sum()).backward()
    return list(chain(*policy.ranks.gather(lambda: results)))


def _retrying(
    policy: Policy, plan: Callable[[], Cut], size: Callable[[Part], int], work: Callable[[Part], R]
) -> list[tuple[Part, R]]:
    """A backward pass that fails leaves part of a gradient, so all the passes start again."""
    budget = policy.budget
    while True:
        results, (opening, parts) = [], plan()
        part = max(parts, key=len, default=[])  # which takes the blame if the opening does not fit
        try:
            with policy.opening(opening):
                for part in parts:
                    results.append((part, work(part)))
            return results
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if (len(part) > 1 or opening) and budget.tokens_per_pass > 1:
                budget.tokens_per_pass = max(1, min(budget.tokens_per_pass, size(part)) // 2)
                change = f"engine.tokens_per_pass={budget.tokens_per_pass}"
            elif torch.is_grad_enabled() and policy.could_recompute and size(part) <= budget.kept_tokens:
                budget.kept_tokens, change = size(part) // 2, "activation checkpointing"
            else:
                raise
        for parameter in policy.parameters.values():
            parameter.grad = None
        policy.note(f"Memory ran out in a pass of {size(part):,} tokens. Trying again with {change}.")
