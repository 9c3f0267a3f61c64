"""A model on its device, ready to score token sequences on the fast path or, failing that, the plain one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import peft
import torch

from burnish.config.schema import EngineConfig
from burnish.core.sequences import Ids, TokenSequence
from burnish.model.devices import UNFUSED_ATTENTION, check_range
from burnish.model.engines.base import LOGPROBS_ONLY, TokenScores, Wanted
from burnish.model.engines.fast import FastEngine, Past
from burnish.model.engines.kernel_probe import has_triton, triton_fault
from burnish.model.engines.plain import PlainEngine
from burnish.model.engines.probe import choose_engine, sharded_fault, unchecked_engine
from burnish.model.kernels.matmul import choose_matmul
from burnish.model.kernels.native.library import library
from burnish.model.loading.score_head import has_score
from burnish.model.loading.towers import set_towers_aside
from burnish.model.memory.footprint import measure_footprint
from burnish.model.memory.hollow import is_hollow, shapes_only
from burnish.model.memory.plan import Footprint, MemoryPlan
from burnish.model.memory.recompute import find_layers
from burnish.model.memory.shards import Shards
from burnish.model.routing import Routing
from burnish.model.tree import SMALLEST, tree_size
from burnish.model.weights import Weights
from burnish.ranks import ALONE, Ranks


class Policy:
    """`engine` computes, `memory` says how much at once, and `weights` holds what trains."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        settings: EngineConfig,
        ranks: Ranks = ALONE,
        last_matmul: str | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.model, self.device, self.dtype, self.ranks, self.warn = model, device, dtype, ranks, warn
        has_lora = isinstance(model, peft.PeftModel)
        causal_lm = model.get_base_model() if has_lora else model
        self._has_score = has_score(causal_lm)
        is_in_rows = any(map(is_hollow, model.parameters()))  # it computes no numbers until it is sharded
        outlining = shapes_only if is_in_rows else nullcontext
        with outlining():
            set_towers_aside(causal_lm)
        self.is_sharded = ranks.size > 1 and (is_in_rows or not has_lora)
        if not self.is_sharded:  # or it is probed on the CPU, since it may not fit on one device
            model.to(device)
        if device.type in UNFUSED_ATTENTION:
            causal_lm.set_attn_implementation("eager")
        is_on_cpu = settings.fast and device.type == "cpu" and not self.is_sharded
        has_kernels = is_on_cpu and settings.kernels and all(ranks.gather(lambda: bool(library())))
        self._matmul, kernels = "torch", library() if has_kernels else None
        if is_on_cpu and dtype == torch.float32:
            self._matmul = ranks.on_main(partial(choose_matmul, settings.matmul, has_kernels, last_matmul))
        with outlining():
            self.engine, self.fallback_reason = (
                unchecked_engine(causal_lm, dtype, settings.fast)
                if is_in_rows
                else choose_engine(causal_lm, dtype, self._matmul, settings.fast, kernels)
            )
        if isinstance(self.engine, FastEngine) and self.fallback_reason:
            warn(f"This model does without Burnish's C kernels: {self.fallback_reason}.")
            self._matmul, self.fallback_reason = "torch", None
        # What keeps tensors from one forward pass to the next cannot be used on sharded weights.
        self.fast = self.engine if isinstance(self.engine, FastEngine) and not self.is_sharded else None
        layers = find_layers(causal_lm)
        with outlining():
            footprint = self._footprint(settings)
        self._shards = None
        if self.is_sharded:
            # The plain path calls the layers once per sequence, and ranks have different numbers of those.
            units = layers * (self.engine.shares_prefixes or is_in_rows)
            self._shards = Shards(model, units, device, dtype, ranks, has_lora)
            with torch.no_grad():
                # FSDP settles its tensors in its first forward pass. Unlike autocast, it narrows them all.
                check_range(dtype, self._shards.run(partial(self.engine.score, [SMALLEST], 1.0)).logprobs)
        if self._shards and is_in_rows and isinstance(self.engine, FastEngine):
            self.fallback_reason = sharded_fault(causal_lm, self.engine, dtype, self._shards.run, ranks)
            self.engine = PlainEngine(causal_lm, dtype) if self.fallback_reason else self.engine
        self.takes_one_sequence = is_in_rows and not self.engine.shares_prefixes  # in a micro-batch
        self.routing = Routing(causal_lm, self.engine.shares_prefixes)
        self.memory = MemoryPlan(footprint, layers, device, settings)
        self.weights = Weights(model, ranks, None if has_lora else self._shards, is_in_rows)
        self._reference_prefix: dict[Ids, Past] = {}

    def _footprint(self, settings: EngineConfig) -> Footprint:
        """It also turns on the Triton kernels, which change it."""
        engine, shards = self.engine, self.ranks.size if self.is_sharded else 1
        footprint = measure_footprint(self.model, engine, self.device, self.dtype, shards)
        if not (settings.kernels and isinstance(engine, FastEngine) and has_triton(self.device)):
            return footprint
        if reason := triton_fault(engine, self.device):
            self.warn(f"Attention does without Burnish's Triton kernels: {reason}.")
            return footprint
        engine.use_triton()
        return replace(footprint, attended=0)

    def facts(self) -> dict[str, Any]:
        """What the automatic settings came to."""
        return {
            "device": str(self.device),
            "ranks": self.ranks.size,
            "dtype": str(self.dtype).removeprefix("torch."),
            "path": "fast" if self.engine.shares_prefixes else "plain",
            "matmul": self._matmul,
            "c_kernels": bool(self.fast and self.fast.kernels),
            "graphs": bool(self.fast and self.fast.graphs),
            **self.memory.budget.sizes,
        }

    def score(
        self, sequences: Sequence[TokenSequence], temperature: float, wanted: Wanted = LOGPROBS_ONLY
    ) -> TokenScores:
        """One forward pass, on weights that may be sharded, and within the budget.

        A reward model gives each sequence's reward, in the place of a log-probability.
        """
        work = partial(self.engine.score, sequences, temperature, wanted)
        work = partial(self.engine.rewards, sequences) if self._has_score else work
        size = tree_size(sequences, self.engine.shares_prefixes)
        depth = max(sequence.trained[-1] for sequence in sequences)
        with self.memory.holding(size, depth, len(sequences)), self.routing.watching(sequences):
            return self._shards.run(work) if self._shards else work()

    @property
    def longest_prefix(self) -> int:
        """The most that `after_prefix` can take."""
        return self.memory.longest_prefix if self.fast and self.fast.can_reuse_prefix else 0

    @contextmanager
    def after_prefix(self, ids: Ids) -> Iterator[None]:
        """Read these ids once for all the micro-batches in here. Every sequence must begin with them."""
        if not ids or not self.fast:
            yield
            return
        past = self._reference_prefix.get(ids) if self.weights.is_reference else None
        if not past:
            with self.memory.holding(len(ids) + self.memory.budget.tokens_per_pass // 2, len(ids)):
                past = self.fast.read(ids)
        if self.weights.is_reference:  # its weights never change, and the prefix seldom does
            self._reference_prefix = {ids: past}
        with self.fast.after_prefix(past):
            yield

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
