"""Scores written replies, pass by pass. SFT and DPO differ only in what they make of the sums."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from burnish.data.targets import Written
from burnish.model.policy import Policy
from burnish.model.tree import Example

LOG_PROB, LOGIT, ENTROPY, HITS, TOKENS = range(5)  # what is summed over the tokens of a reply


def score_replies(
    policy: Policy, rows: Sequence[Written], stats: bool = True
) -> Iterator[tuple[list[int], Tensor]]:
    """For each pass, its rows and their sums [rows, replies, 5], or without `stats` [rows, replies, 1].

    The sum of log-probabilities is differentiable. A row's replies are in one tree, so they share its prompt.
    """
    groups = [[Example(t.ids, t.scored) for reply in row.replies for t in reply] for row in rows]
    for part in policy.whole_passes(groups):
        extras: list[Tensor] | None = [] if stats else None
        scores = policy.engine.score([example for index in part for example in groups[index]], 1.0, extras)
        columns = [score[:, None] for score in scores]
        if extras:
            columns = [torch.cat([c, e, torch.ones_like(c)], 1) for c, e in zip(columns, extras, strict=True)]
        remaining = iter(columns)
        sums = [torch.cat(list(islice(remaining, len(reply)))) for i in part for reply in rows[i].replies]
        # Summed apart, so that a reply's log-probability rounds alike with and without the statistics.
        totals = [
            torch.cat([s[:, 0].contiguous().sum(0, keepdim=True), s[:, 1:].detach().sum(0)]) for s in sums
        ]
        yield part, torch.stack(totals).unflatten(0, (len(part), -1))


@torch.no_grad()
def sum_replies(policy: Policy, rows: Sequence[Written], stats: bool = True) -> Tensor:
    """The same for all rows, in their order and on the CPU."""
    return in_order(list(score_replies(policy, rows, stats)))


def in_order(passes: Sequence[tuple[list[int], Tensor]]) -> Tensor:
    order = torch.tensor([index for part, _ in passes for index in part]).argsort()
    return torch.cat([sums.detach().cpu() for _, sums in passes])[order]


def per_token(sums: Tensor, column: int) -> float:
    return (sums[..., column].double().sum() / sums[..., TOKENS].sum()).item()
