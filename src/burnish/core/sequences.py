"""Token sequences, written or sampled. A group, a pair, an example and an episode are all made of these."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

Ids = tuple[int, ...]


@dataclass(frozen=True)
class TokenSequence:
    """Token ids, and which of them are trained on."""

    ids: Ids
    trained: Sequence[int]
    """Rising positions in `ids`, from 1. These tokens get a log-probability."""
    candidates: Sequence[NDArray[np.int32]] | None = None
    """Under top-k or top-p, the ids that each trained token was drawn from. It is scored among the same."""
    top_ids: Sequence[int] | None = None
    """A teacher's likeliest token in the place of each trained one. It can be scored too."""

    @property
    def context(self) -> Ids:
        """What the model must read, and the key by which sequences share a prefix.

        The last trained token is only predicted. Media would have to enter this key: two pictures have the
        same placeholder ids.
        """
        return self.ids[: self.trained[-1]]

    def after(self, count: int) -> "TokenSequence":
        """Without its first tokens."""
        return replace(self, ids=self.ids[count:], trained=[place - count for place in self.trained])


@dataclass(frozen=True)
class Replies:
    """One written reply, or the chosen and the rejected one.

    Each is one sequence, or several where a chat template rewrites earlier turns.
    """

    replies: tuple[tuple[TokenSequence, ...], ...]

    @property
    def tokens(self) -> int:
        return sum(len(sequence.ids) for reply in self.replies for sequence in reply)

    def length(self, reply: int) -> int:
        """Its trained tokens."""
        return sum(len(sequence.trained) for sequence in self.replies[reply])


@dataclass(eq=False)
class Trajectory:
    """What a policy wrote after a prompt: one completion, or all its turns in an episode."""

    prompt_tokens: Ids
    tokens: list[int] = field(default_factory=list)
    """The sampled ids, with the stop token if it finished."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's, for each token, under the distribution that it was drawn from."""
    finished: bool = False
    """Whether it ended by itself, and not at the token limit."""
    text: str = ""
    version: int = 0
    """How many optimizer steps the weights that drew it had taken."""
    temperature: float = 1.0
    candidates: list[NDArray[np.int32]] = field(default_factory=list, repr=False)
    """For each token, the ids that top-k and top-p left. Empty without them."""
    entropy: float = 0.0
    """Over the whole vocabulary, summed over the tokens."""
    observations: dict[int, Ids] = field(default_factory=dict)
    """What an environment said, by how many sampled tokens came before."""
    top_ids: list[int] = field(default_factory=list, repr=False)
    """In distillation, the teacher's likeliest token in the place of each sampled one."""

    @property
    def length(self) -> int:
        """With the observations, and without the prompt."""
        return len(self.tokens) + sum(map(len, self.observations.values()))

    @property
    def sequence(self) -> TokenSequence:
        """The prompt and the observations are read, and only the sampled tokens are trained."""
        ids, trained = list(self.prompt_tokens), []
        for count, token in enumerate(self.tokens):
            ids += self.observations.get(count, ())
            trained.append(len(ids))
            ids.append(token)
        return TokenSequence(tuple(ids), trained, self.candidates or None, self.top_ids or None)


def shared_length(a: Ids, b: Ids) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
