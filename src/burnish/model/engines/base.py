"""What the learner and the sampler need from a model. `fast` and `plain` each provide it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from burnish.core.sequences import Ids, TokenSequence


class Unsupported(Exception):
    """The model does something that the fast path would get wrong."""


class Wanted(NamedTuple):
    """What to compute beside the log-probabilities."""

    stats: bool = False  # the entropy, the mean logit and whether the token is the likeliest
    entropy_gradient: bool = False  # the same, and the entropy is differentiable
    top: bool = False  # the stats, and a second token's score: of `top_ids` if given, or else the likeliest

    @property
    def any(self) -> bool:
        return any(self)

    @property
    def fields(self) -> tuple[str, ...]:
        """Those of `TokenScores` that are filled."""
        return TokenScores._fields[: 6 if self.top else 4 if self.any else 1]

    @property
    def differentiable(self) -> list[str]:
        return ["logprobs", *["entropy"] * self.entropy_gradient, *["top_logprobs"] * self.top]


LOGPROBS_ONLY = Wanted()


class TokenScores(NamedTuple):
    """[tokens] each, in fp32: the trained tokens of one sequence after another."""

    logprobs: Tensor
    entropy: Tensor | None = None
    mean_logit: Tensor | None = None
    is_likeliest: Tensor | None = None
    top_logprobs: Tensor | None = None
    top_ids: Tensor | None = None  # ids are under 2^24, so fp32 holds them


class Decoder(Protocol):
    """Sequences that grow. Logits are [branches, vocabulary], in fp32."""

    def prefill(self, prompts: Sequence[Ids]) -> Tensor:
        """Begin one branch per prompt, and return its next-token logits."""

    def decode(self, parents: Sequence[int], runs: Sequence[Ids]) -> Tensor:
        """Replace the branches by these children: each a parent with a run of tokens added. A parent may
        fork, or end by being left out. Children whose run is empty only wait. They come last, and get no
        logits.
        """


class Engine(Protocol):
    shares_prefixes: bool

    def active(self) -> AbstractContextManager[None]:
        """The engine may change how the model computes in here, and only in here. It can be nested.

        `score` enters it by itself. A backward pass that recomputes layers must be inside it too.
        """

    def score(
        self, sequences: Sequence[TokenSequence], temperature: float, wanted: Wanted = LOGPROBS_ONLY
    ) -> TokenScores:
        """The log-probabilities are differentiable."""

    def rewards(self, sequences: Sequence[TokenSequence]) -> TokenScores:
        """Of a reward model: one differentiable value for each sequence's whole context."""

    def decoder(self) -> Decoder: ...


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Compute in `dtype`, whatever the weights are kept in."""
    is_narrow = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_narrow else None, enabled=is_narrow)
