"""What the trainer and the sampler need from a model. `fast` and `plain` each provide it."""

import re
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from burnish.model.tree import Example, Ids


class Decoder(Protocol):
    """Sequences that grow. Logits are [branches, vocabulary], in fp32."""

    def start(self, prompts: Sequence[Ids]) -> Tensor:
        """Begin one branch per prompt, and return its next-token logits."""

    def advance(self, parents: Sequence[int], runs: Sequence[Ids]) -> Tensor:
        """Replace the branches by these children: each a parent with a run of tokens added. A parent may
        fork, or end by being left out. Children whose run is empty only wait. They come last, and get no
        logits.
        """


class Engine(Protocol):
    shares_prefixes: bool

    def score(
        self, examples: Sequence[Example], temperature: float, stats: list[Tensor] | None = None
    ) -> list[Tensor]:
        """Each example's log-probabilities at its scored positions, in fp32. Differentiable.

        If `stats` is given, each example's `token_stats` are appended to it.
        """

    def decoder(self) -> Decoder: ...


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception of its own for this."""
    is_worded_so = isinstance(error, RuntimeError) and re.search(
        "can't allocate memory|out of memory", str(error)
    )
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(is_worded_so)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Compute in `dtype`, whatever the weights are kept in."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
