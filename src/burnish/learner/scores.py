"""The scores of a batch's items, token by token, and their sums."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from burnish.core.sequences import TokenSequence
from burnish.model.engines.base import TokenScores

Reply = Sequence[TokenSequence]  # one sequence, or several where a chat template rewrites earlier turns
Item = Sequence[Reply]  # one reply, or the chosen and the rejected one


def reply_lengths(item: Item) -> list[int]:
    return [sum(len(sequence.trained) for sequence in reply) for reply in item]


@dataclass(frozen=True)
class Scores:
    items: list[int]  # their places in the batch
    lengths: list[list[int]]  # the trained tokens of each item's replies
    tokens: TokenScores  # item after item, and reply after reply

    def by_item(self, values: Tensor) -> Sequence[Tensor]:
        return torch.split(values, [sum(lengths) for lengths in self.lengths])

    def by_token(self, values: Tensor) -> Tensor:
        """A value for each item, repeated for each of its tokens."""
        counts = torch.tensor(
            [sum(lengths) for lengths in self.lengths], dtype=torch.long, device=values.device
        )
        return values.repeat_interleave(counts, output_size=len(self.tokens.logprobs))

    def sums(self, values: Tensor | None) -> Tensor:
        """[tokens] to [items, replies]. A reply's sum rounds alike whatever else is in the batch."""
        assert values is not None, "it was not asked for"
        replies = values.split(list(chain(*self.lengths)))
        return torch.stack([reply.sum() for reply in replies]).view(len(self.items), -1)

    def detached(self) -> "Scores":
        """On the CPU, so that it can go to other ranks."""
        fields = (field.detach().cpu() for field in self.tokens if field is not None)
        return Scores(self.items, self.lengths, TokenScores(*fields))


def in_batch_order(parts: Sequence[Scores]) -> Scores:
    """The scores of all micro-batches as one."""
    if not parts:
        return Scores([], [], TokenScores(*[torch.zeros(0)] * len(TokenScores._fields)))
    rows = sorted(
        (item, lengths, fields)
        for part in parts
        for item, lengths, *fields in zip(
            part.items, part.lengths, *(part.by_item(f) for f in part.tokens if f is not None), strict=True
        )
    )
    items, lengths, fields = zip(*rows, strict=True)
    return Scores(list(items), list(lengths), TokenScores(*map(torch.cat, zip(*fields, strict=True))))
