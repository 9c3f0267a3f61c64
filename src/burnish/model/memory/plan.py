"""Chooses the budget of a policy, and decides which micro-batches recompute their layers."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from burnish.config.schema import EngineConfig
from burnish.model.memory.budget import Budget, fitted, free_bytes, most, widened
from burnish.model.memory.recompute import recomputed
from burnish.model.mixers.attention import block_size
from burnish.ranks import Ranks


@dataclass(frozen=True)
class Footprint:
    """What a model needs beside its weights, in bytes."""

    activations: float  # kept for the backward pass, per token
    cache: int  # keys and values, per token
    attended: int  # the copies of those that a block of queries makes
    prefix: float  # a token of a shared prefix, with fp32 copies and gradients
    trained: int  # this rank's part of the weights that train
    sampler_copy: int  # 0 if there can be none
    kept_copy: float  # the share of that which stays packed while training
    gathered_to_sample: int  # sharded weights, whole
    gathered_to_train: int  # the same with their gradient, on the plain path
    merged_experts: int = 0  # one layer's experts with their adapter added, where peft makes such a copy
    state: int = 0  # of the recurrent layers, per row of a decode batch and per segment of a tree

    def row(self, tokens: int) -> int:
        """A sequence that is being decoded. Up to half of the states' rows are spare."""
        return self.cache * tokens + 2 * self.state


class MemoryPlan:
    def __init__(
        self, footprint: Footprint, layers: list[nn.Module], device: torch.device, settings: EngineConfig
    ) -> None:
        self.footprint, self._layers, self._device, self._settings = footprint, layers, device, settings
        self.can_recompute = bool(layers) and settings.checkpointing is not False
        self.budget = self._as_set(most(device))

    def fit(self, sampled_tokens: int, recorded: Mapping[str, Any], ranks: Ranks) -> None:
        """Choose the budget. A resumed run keeps its `recorded` one, since another would round otherwise."""
        device = self._device
        self.fit_within(min(ranks.gather(lambda: free_bytes(device, ranks.local_size))), sampled_tokens)
        if "tokens_per_pass" in recorded and recorded["device"].startswith(device.type):
            sizes = {key: recorded[key] for key in self.budget.sizes if key in recorded}
            self.budget = self._as_set(replace(self.budget, **sizes))

    def fit_within(self, free: float, sampled_tokens: int) -> None:
        """`free` is the memory that the weights leave. A row of a decode batch caches `sampled_tokens`."""
        needs, device = self.footprint, self._device
        to_come = 4 * needs.trained  # a gradient, AdamW's two moments and a reference
        to_come += 2 * needs.merged_experts  # and its gradient
        free -= to_come
        to_train, to_sample = free - needs.gathered_to_train, free - needs.gathered_to_sample
        sizes = needs.activations, needs.row(sampled_tokens)
        copy_fits = needs.sampler_copy <= to_sample / 3
        copy = needs.sampler_copy * self._as_set(replace(self.budget, sampler_copy=copy_fits)).sampler_copy
        budget = replace(
            fitted(device, to_train - copy * needs.kept_copy, *sizes),
            decode_rows=fitted(device, to_sample - copy, *sizes).decode_rows,
            sampler_copy=copy_fits,
        )
        if needs.merged_experts:  # or a copy would be kept for each layer and each sequence
            budget.kept_tokens = 0
        self.budget = self._as_set(budget)

    def widen(self, sampled_tokens: int) -> None:
        """After `fit`, if nothing will be trained."""
        free = free_bytes(self._device, 1) - self.footprint.sampler_copy * self.budget.sampler_copy
        if not self._settings.decode_rows:
            self.budget = self._as_set(widened(self.budget, free, self.footprint.row(sampled_tokens)))

    @property
    def longest_prefix(self) -> int:
        """A shared prefix may take as much memory as half a micro-batch.

        A model that does not train, such as a judge, keeps no activations. It has the sampler's room.
        """
        needs, budget = self.footprint, self.budget
        room = budget.tokens_per_pass / 2 * needs.activations
        room = room if needs.trained else budget.paged_tokens * needs.cache
        return int(room / max(needs.prefix, 1))  # a model may have no attention

    def holding(self, tokens: int, depth: int, sequences: int = 1) -> AbstractContextManager[None]:
        """A forward pass over so many tokens fits in here. `depth` is its longest sequence."""
        is_large = self.recomputes(tokens, depth, sequences)
        return recomputed(self._layers) if is_large and torch.is_grad_enabled() else nullcontext()

    def recomputes(self, tokens: int, depth: int, sequences: int = 1) -> bool:
        per_token = max(self.footprint.activations, 1)
        return self.kept_bytes(tokens, depth, sequences) > self.budget.kept_tokens * per_token

    def kept_bytes(self, tokens: int, depth: int, sequences: int = 1) -> float:
        """What such a forward pass keeps for the backward one, if it does not recompute."""
        needs = self.footprint
        # Each block of queries keeps a copy of the keys that it sees, which tells in a long sequence.
        keys = needs.attended * depth / (2 * block_size(self._device))
        states = needs.state * (2 * sequences - 1)  # a tree has at most so many segments
        return tokens * (max(needs.activations, 1) + keys) + states

    def _as_set(self, budget: Budget) -> Budget:
        """With the user's own settings in place of the automatic ones."""
        settings = self._settings
        wants_copy = budget.sampler_copy if settings.sampler_copy == "auto" else settings.sampler_copy
        return Budget(
            settings.tokens_per_pass or budget.tokens_per_pass,
            settings.decode_rows or budget.decode_rows,
            {True: 0, False: math.inf, "auto": budget.kept_tokens}[settings.checkpointing],
            bool(self.footprint.sampler_copy) and wants_copy,
        )
