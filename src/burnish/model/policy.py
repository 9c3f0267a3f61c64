"""The model under training: its weights, its reference, and the engine that computes with them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import GenerationConfig

from burnish.config.schema import EngineConfig
from burnish.errors import InputError
from burnish.model.adapters import load_adapter, save_adapter
from burnish.model.attention import States, block_size, key_copies
from burnish.model.budget import Budget, activation_bytes, cache_bytes, fitted, free_bytes, most
from burnish.model.fast import FastEngine
from burnish.model.layers import find_layers, recomputed
from burnish.model.loading import context_length, saved_weights
from burnish.model.matmul import fastest_matmul, has_onednn
from burnish.model.probe import choose_engine
from burnish.model.shards import Shards, local, own_rows
from burnish.model.shortcuts import Shortcuts
from burnish.model.tree import SMALLEST, Example, Ids, tree_size
from burnish.ranks import ALONE, Ranks


class Policy:
    """Sampling and training read the same tensors, so there is nothing to keep in step."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        settings: EngineConfig,
        ranks: Ranks = ALONE,
        last_matmul: str | None = None,
    ) -> None:
        """A resumed run gives `last_matmul`: a new measurement might choose one that rounds otherwise."""
        self.model, self.device, self.dtype, self.ranks = model, device, dtype, ranks
        self.note: Callable[[str], None] = lambda _: None
        self.has_lora = isinstance(model, peft.PeftModel)
        self.is_sharded = ranks.size > 1 and not self.has_lora
        if not self.is_sharded:  # or it is probed on the CPU, since it may not fit on one device
            model.to(device)
        is_cpu_fp32 = device.type == "cpu" and dtype == torch.float32
        self.matmul = ranks.on_main(
            partial(_choose_matmul, settings, is_cpu_fp32 and not self.is_sharded, last_matmul)
        )
        causal_lm = model.get_base_model() if self.has_lora else model
        self.engine, self.fallback_reason = choose_engine(causal_lm, dtype, self.matmul, settings.fast)
        self.context_length = context_length(causal_lm.config)
        self._settings, self._layers = settings, find_layers(causal_lm)
        self._cache_bytes = cache_bytes(causal_lm.config, dtype)
        self._key_copies = key_copies(causal_lm.config, device)
        self._activation_bytes = activation_bytes(partial(self.engine.score, temperature=1.0))
        self.could_recompute = bool(self._layers) and settings.checkpointing is not False
        self._fast = self.engine if isinstance(self.engine, FastEngine) and not self.is_sharded else None
        self._shortcuts = self._fast and Shortcuts(self._fast, dtype, settings.graphs)
        self._copy_bytes = self._fast.copy_bytes() if self._fast else 0
        self.budget = self._as_set(most(device))
        self._shards = None
        if self.is_sharded:
            # The plain path calls the layers once per example, and ranks have different numbers of those.
            self._shards = Shards(model, self._layers * self.engine.shares_prefixes, device, dtype, ranks)
            with torch.no_grad():
                self.score([SMALLEST], 1.0)  # FSDP settles its tensors in its first pass
        self.parameters: dict[str, Tensor] = {
            name: p for name, p in model.named_parameters() if p.requires_grad
        }
        self._reference: list[Tensor] | None = None
        self._is_reference, self._reference_opening = False, dict[Ids, list[States]]()
        self._trained = [parameter.data for parameter in self.parameters.values()]
        # Kept aside and written by us: save_pretrained refuses many published ones, and peft writes none.
        self._generation, causal_lm.generation_config = causal_lm.generation_config, GenerationConfig()

    @property
    def stop_ids(self) -> list[int]:
        """The stop tokens of the generation config that is saved with the weights."""
        ids = self._generation.eos_token_id
        return [ids] if isinstance(ids, int) else list(ids or ())

    def add_stop_ids(self, ids: Iterable[int]) -> None:
        """So that the saved model stops wherever it stopped in training."""
        if added := sorted(set(ids) - set(self.stop_ids)):
            self._generation.eos_token_id = self.stop_ids + added

    def facts(self) -> dict[str, Any]:
        """What the automatic settings came to."""
        return {
            "device": str(self.device),
            "ranks": self.ranks.size,
            "dtype": str(self.dtype).removeprefix("torch."),
            "path": "fast" if self.engine.shares_prefixes else "plain",
            "matmul": self.matmul,
            "graphs": bool(self._fast and self._fast.replay),
            **self.budget.sizes,
        }

    def fit_memory(self, sampled_tokens: int, recorded: Mapping[str, Any]) -> None:
        """Choose the budget. A resumed run keeps its `recorded` one, since another would round otherwise."""
        trained = sum(local(parameter).nbytes for parameter in self.parameters.values())
        to_come = 4 * trained  # a gradient, AdamW's two moments and a reference
        free = min(self.ranks.gather(lambda: free_bytes(self.device, self.ranks.local_size) - to_come))
        # Sharded weights are gathered to sample. The plain path gathers them to train, with their gradient.
        whole = self.is_sharded * self.dtype.itemsize * sum(p.numel() for p in self.parameters.values())
        to_train, to_sample = free - 3 * whole * (not self.engine.shares_prefixes), free - whole
        sizes = self._activation_bytes, self._cache_bytes * sampled_tokens
        has_room = self._copy_bytes <= to_sample / 3
        copy = self._copy_bytes * self._as_set(replace(self.budget, sampler_copy=has_room)).sampler_copy
        budget = replace(
            fitted(self.device, to_train - copy / 2 * self.has_lora, *sizes),  # frozen weights stay packed
            decode_rows=fitted(self.device, to_sample - copy, *sizes).decode_rows,
            sampler_copy=has_room,
        )
        if "tokens_per_pass" in recorded and recorded["device"].startswith(self.device.type):
            budget = replace(budget, **{key: recorded[key] for key in budget.sizes if key in recorded})
        self.budget = self._as_set(budget)

    def score(
        self, examples: Sequence[Example], temperature: float, stats: list[Tensor] | None = None
    ) -> list[Tensor]:
        """One pass of the engine, on weights that may be sharded, and within the budget."""
        work = partial(self.engine.score, examples, temperature, stats)
        size = tree_size(examples, self.engine.shares_prefixes)
        with self._within_budget(size, max(example.scored[-1] for example in examples)):
            return self._shards.run(work) if self._shards else work()

    @property
    def longest_opening(self) -> int:
        """Its keys and values, with fp32 copies and gradients, may take as much memory as half a pass."""
        if not self._fast or not self._fast.shares_openings:
            return 0
        token = self._cache_bytes * (1 + 8 / self.dtype.itemsize)
        return int(self.budget.tokens_per_pass / 2 * self._activation_bytes / token)

    @contextmanager
    def opening(self, ids: Ids) -> Iterator[None]:
        """Read these ids once for all the passes in here. Every example must begin with them."""
        if not ids or not self._fast:
            yield
            return
        states = self._reference_opening.get(ids) if self._is_reference else None
        if not states:
            with self._within_budget(len(ids) + self.budget.tokens_per_pass // 2, len(ids)):
                states = self._fast.read(ids)
        if self._is_reference:  # its weights never change, and from step to step the opening seldom does
            self._reference_opening = {ids: states}
        with self._fast.opened_with(states):
            yield

    def prepare_to_sample(self) -> None:
        if self._shortcuts:
            self._shortcuts.prepare(self.budget, self.note)

    def sampling(self) -> AbstractContextManager[None]:
        """Decoding is quicker in here. The weights must not change meanwhile."""
        self.prepare_to_sample()
        return self._shortcuts.applied() if self._shortcuts else nullcontext()

    def whole(self) -> AbstractContextManager[None]:
        """In here, each rank may use the engine by itself, without gradients."""
        return self._shards.whole() if self._shards else nullcontext()

    def synchronize(self) -> None:
        """Wait for the device, so that a clock shows where the time went."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def freeze_reference(self) -> None:
        """Keep the weights as they are now. Under LoRA that is a copy of the adapter alone."""
        self._reference = [local(parameter).detach().clone() for parameter in self.parameters.values()]
        self._reference_opening = {}

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Compute with the frozen weights, and without gradients."""
        assert self._reference is not None, "freeze_reference comes first"
        if self.is_sharded:  # FSDP reads the memory that it was given, so the contents change places
            enter = leave = partial(_exchange, list(map(local, self.parameters.values())), self._reference)
        else:
            enter, leave = partial(self._use, self._reference), partial(self._use, self._trained)
        with torch.no_grad():
            enter()
            try:
                self._is_reference = True
                yield
            finally:
                self._is_reference = False
                leave()

    def collect(self) -> dict[str, Tensor] | None:
        """What `save` needs from the other ranks. All must call it first."""
        if self._shards:
            return self._shards.collect()
        self._use(self._trained)  # a signal may have broken into `as_reference` just as it put them back
        return None

    def save(self, folder: Path, collected: dict[str, Tensor] | None = None) -> None:
        """Write an adapter that `peft` loads, or a model that `transformers` loads."""
        if self.has_lora:
            save_adapter(self.model, folder)
        else:
            self.model.save_pretrained(folder, state_dict=collected)
        self._generation.to_json_file(folder / "generation_config.json")

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Take the trained weights from a folder that `save` wrote, on any number of ranks."""
        if self.has_lora:
            load_adapter(self.model, folder)
            return
        state = saved_weights(folder)
        if not self.is_sharded:
            self.model.load_state_dict(state)
        for name, parameter in self.parameters.items() if self.is_sharded else ():
            local(parameter).copy_(state[name][own_rows(len(parameter), self.ranks)])

    def _within_budget(self, tokens: int, depth: int) -> AbstractContextManager[None]:
        # Each block of queries keeps a copy of the keys that it sees, which tells in a long sequence.
        keys = self._cache_bytes * self._key_copies * depth / (2 * block_size(self.device))
        is_large = tokens * (1 + keys / max(self._activation_bytes, 1)) > self.budget.kept_tokens
        return recomputed(self._layers if is_large and torch.is_grad_enabled() else ())

    def _use(self, weights: list[Tensor]) -> None:
        for parameter, tensor in zip(self.parameters.values(), weights, strict=True):
            parameter.data = tensor

    def _as_set(self, budget: Budget) -> Budget:
        settings = self._settings
        kept = {True: 0, False: math.inf, "auto": budget.kept_tokens}[settings.checkpointing]
        return Budget(
            settings.tokens_per_pass or budget.tokens_per_pass,
            settings.decode_rows or budget.decode_rows,
            kept,
            bool(self._copy_bytes)
            and (budget.sampler_copy if settings.sampler_copy == "auto" else settings.sampler_copy),
        )


def _exchange(first: list[Tensor], second: list[Tensor]) -> None:
    for one, other in zip(first, second, strict=True):
        held = one.clone()
        one.copy_(other)
        other.copy_(held)


def _choose_matmul(settings: EngineConfig, applies: bool, last: str | None) -> str:
    if not applies or not settings.fast:
        return "torch"
    if settings.matmul == "onednn" and not has_onednn():
        raise InputError("This build of torch has no oneDNN. Set engine.matmul=auto.")
    if settings.matmul != "auto":
        return settings.matmul
    return last if last in ("onednn", "torch") and has_onednn() else fastest_matmul()
