"""Scores written replies, pass by pass. SFT and DPO differ only in what they make of the sums."""

from collections.abc import Callable, Sequence
from itertools import islice

import torch
from torch import Tensor

from burnish.data.targets import Written
from burnish.model.passes import Part, in_whole_passes
from burnish.model.policy import Policy
from burnish.model.tree import Example

LOG_PROB, LOGIT, ENTROPY, HITS, TOKENS = range(5)  # what is summed over the tokens of a reply


def sum_replies(
    policy: Policy,
    rows: Sequence[Written],
    stats: bool = True,
    loss: Callable[[Part, Tensor], Tensor] | None = None,
) -> Tensor:
    """The sums [rows, replies, 5], or without `stats` [rows, replies, 1], on the CPU.

    With `loss`, which is given each pass's rows and sums, its gradient is left on the policy. A row's
    replies are in one tree, so they share its prompt.
    """
    groups = [[Example(t.ids, t.scored) for reply in row.replies for t in reply] for row in rows]

    def work(part: Part) -> Tensor:
        extras: list[Tensor] | None = [] if stats else None
        scores = policy.score([example for index in part for example in groups[index]], 1.0, extras)
        columns = [score[:, None] for score in scores]
        if extras:
            columns = [torch.cat([c, e, torch.ones_like(c)], 1) for c, e in zip(columns, extras, strict=True)]
        remaining = iter(columns)
        replies = [torch.cat(list(islice(remaining, len(reply)))) for i in part for reply in rows[i].replies]
        # Summed apart, so that a reply's log-probability rounds alike with and without the statistics.
        totals = [
            torch.cat([r[:, 0].contiguous().sum(0, keepdim=True), r[:, 1:].detach().sum(0)]) for r in replies
        ]
        sums: Tensor = torch.stack(totals).unflatten(0, (len(part), -1))
        if loss:
            loss(part, sums).backward()
        return sums.detach().cpu()

    with torch.set_grad_enabled(loss is not None):
        passes = in_whole_passes(policy, groups, work)
    order = torch.tensor([index for part, _ in passes for index in part]).argsort()
    return torch.cat([sums for _, sums in passes]).index_select(0, order)


def per_token(sums: Tensor, column: int) -> float:
    return (sums[..., column].double().sum() / sums[..., TOKENS].sum()).item()
