"""Reads and checks what a learner is given: sequences, trajectories or pairs, and a value for each."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from burnish.core.sequences import Replies, TokenSequence, Trajectory
from burnish.errors import InputError, brief
from burnish.learner.scores import Item, Reply, reply_lengths

Trainable = TokenSequence | Trajectory | Replies | Sequence[TokenSequence | Trajectory]


@dataclass(frozen=True)
class TokenBatch:
    items: list[Item]
    lengths: list[list[int]]
    trajectories: list[Trajectory]  # if every item is one, and otherwise empty
    temperature: float

    @property
    def is_pairs(self) -> bool:
        return len(self.items[0]) == 2


def read_batch(given: Iterable[Trainable]) -> TokenBatch:
    given = list(given)
    items = [_item(each) for each in given]
    if not items:
        raise InputError("The batch is empty. Give at least one sequence.")
    if len({len(item) for item in items}) > 1:
        raise InputError("The batch mixes pairs with single sequences. Give each kind a call of its own.")
    trajectories = [each for each in given if isinstance(each, Trajectory)]
    temperatures = {
        side.temperature if isinstance(side, Trajectory) else 1.0
        for each, item in zip(given, items, strict=True)
        if any(item)
        for side in (each if isinstance(each, tuple) else (each,))
    }
    truncated = {not sequence.candidates for item in items for reply in item for sequence in reply}
    if len(temperatures) > 1 or len(truncated) > 1:
        raise InputError(
            "The batch mixes sequences that were drawn with different temperatures, or with and without "
            "top_k or top_p. Give each kind a call of its own. A trajectory's .sequence has temperature 1."
        )
    lengths = [reply_lengths(item) for item in items]
    sampled = trajectories if len(trajectories) == len(given) else []
    return TokenBatch(items, lengths, sampled, next(iter(temperatures), 1.0))


def check_tokens(batch: TokenBatch, vocabulary: int) -> None:
    """For sequences that a user may have made or edited."""
    for place, trajectory in enumerate(batch.trajectories):
        if len(trajectory.logprobs) != len(trajectory.tokens):
            raise InputError(
                f"Trajectory {place} has {len(trajectory.tokens)} tokens and {len(trajectory.logprobs)} "
                "logprobs. Cut both alike, or give its .sequence."
            )
    for place, item in enumerate(batch.items):
        for sequence in chain(*item):
            ids, trained = sequence.ids, sequence.trained
            if not isinstance(ids, tuple) or not all(isinstance(i, int) and 0 <= i < vocabulary for i in ids):
                raise InputError(
                    f"Sequence {place} has the ids {brief(ids)}. Give a tuple of ints below {vocabulary:,}."
                )
            if not all(before < after for before, after in pairwise([0, *trained, len(ids)])):
                raise InputError(
                    f"Sequence {place} trains {brief(trained)}. Give rising positions in its ids, from 1 to "
                    f"{len(ids) - 1}, and not a mask."
                )
            if sequence.candidates and len(sequence.candidates) != len(trained):
                raise InputError(f"Sequence {place} needs 'candidates' for each trained token, and no more.")


def offered_arguments(batch: TokenBatch) -> list[str]:
    """What a loss may declare for such a batch, beside its caller's inputs."""
    if batch.is_pairs:
        return ["chosen", "rejected", "ref_chosen", "ref_rejected", "chosen_length", "rejected_length"]
    sampled = ["old_logprobs", "sampler_logprobs"] if batch.trajectories else []
    return ["logprobs", "ref_logprobs", "entropy", "sequence_ids", *sampled]


def read_input(name: str, value: Any, batch: TokenBatch) -> Any:
    """A list with a float or a tensor [tokens] for each item. What is no list or array is a constant."""
    if not isinstance(value, Iterable) or isinstance(value, str | Mapping) or not getattr(value, "ndim", 1):
        return value
    value, unit = list(value), "pair" if batch.is_pairs else "sequence"
    if len(value) != len(batch.items):
        raise InputError(
            f"'{name}' has {len(value)} values for {len(batch.items)} {unit}s. Give one for each."
        )
    values: list[float | Tensor] = []
    for place, (each, lengths) in enumerate(zip(value, batch.lengths, strict=True)):
        try:
            numbers = torch.as_tensor(each, dtype=torch.float32, device="cpu").detach()
        except (TypeError, ValueError, RuntimeError):
            numbers = torch.tensor(math.nan)
        is_per_token = not batch.is_pairs and numbers.shape == (lengths[0],)
        if not numbers.isfinite().all() or not (is_per_token or numbers.ndim == 0):
            per_token = "" if batch.is_pairs else f", or one for each of its {lengths[0]} trained tokens"
            raise InputError(
                f"'{name}' is {brief(each)} for {unit} {place}. Give a finite number{per_token}."
            )
        values.append(numbers if is_per_token else numbers.item())
    return values


def _item(given: Trainable) -> Item:
    if isinstance(given, Replies):
        return given.replies
    if isinstance(given, tuple) and len(given) == 2:
        return _reply(given[0]), _reply(given[1])
    return (_reply(given),)


def _reply(given: Any) -> Reply:
    sequence = given.sequence if isinstance(given, Trajectory) else given
    if not isinstance(sequence, TokenSequence):
        raise InputError(
            f"The batch holds {brief(given)}. Give a flat list of what Learner.sample or Learner.encode "
            "returns, or of (chosen, rejected) tuples of those."
        )
    return (sequence,) if len(sequence.trained) else ()
