"""Foresees the parts of a run's peak memory, under the budget that the run would choose for itself."""

from dataclasses import dataclass

import torch

from burnish.config.schema import EngineConfig
from burnish.model.head import chunk_rows
from burnish.model.memory.outline import Outline
from burnish.model.memory.plan import MemoryPlan
from burnish.model.splitting import limit_with_prompt

_MIB = 2**20
# Python and the libraries. CUDA's context and workspaces are a guess, and a Mac has both kinds in one memory.
OVERHEAD = {"cpu": 580 * _MIB, "cuda": 700 * _MIB, "mps": 900 * _MIB}
_FRAGMENTATION = 1.2  # the memory that an allocator holds, for each byte of short-lived tensors

Parts = dict[str, float]


@dataclass(frozen=True)
class Workload:
    """The most that a run asks for at once. Lengths are in tokens."""

    sequence: int  # the longest
    undivided: int  # what must go into one micro-batch: a sequence, or a pair
    batch: int  # what a step computes
    prompt: int  # the longest
    completion: int
    groups: int  # of completions that a step samples
    group_size: int
    questions: int  # held-out prompts, which get an answer each
    has_reference: bool
    has_8bit_moments: bool


class Estimate:
    def __init__(
        self,
        model: Outline,
        work: Workload,
        device: torch.device,
        dtype: torch.dtype,
        settings: EngineConfig,
        memory: float,
        sampled_tokens: int,
    ) -> None:
        """`memory` is all that the device has. `sampled_tokens` is as for `MemoryPlan.fit_within`."""
        self._model, self._work, self._device, self._is_narrow = model, work, device, dtype != torch.float32
        self._needs = needs = model.footprint
        self._frozen = model.frozen + model.towers * (device.type != "cuda")
        self.plan = MemoryPlan(needs, model.layers, device, settings)
        self.plan.fit_within(memory - OVERHEAD[device.type] - self._frozen - needs.trained, sampled_tokens)
        self._copy = needs.sampler_copy * bool(work.groups or work.questions) * self.plan.budget.sampler_copy
        self._kept_copy = self._copy * needs.kept_copy

    def training(self) -> Parts:
        model, needs, work = self._model, self._needs, self._work
        limit = limit_with_prompt(self.plan.budget.tokens_per_pass, work.prompt if work.groups else 0)
        tokens, layers = max(min(work.batch, limit), work.undivided), max(len(model.layers), 1)
        shape = tokens, work.sequence, max(tokens // work.sequence, 1)
        kept = self.plan.kept_bytes(*shape)
        one_layer = kept / layers  # the backward pass has its gradients in flight, and may compute it again
        casts = self._is_narrow * (needs.trained - model.trained_tables) / 2  # that autocast makes and keeps
        if model.layers and self.plan.recomputes(*shape):
            kept, casts = tokens * model.hidden * model.itemsize * layers + one_layer, casts / layers
        # A head that trains sums its gradient apart, and in 16 bits it has a copy and a product too.
        head = 4 * model.vocabulary * model.hidden * bool(model.trained_tables) * (1 + self._is_narrow)
        # The head's raw output, its log-probabilities in fp32, and a product of those.
        per_logit = 8 if self._device.type == "cpu" and not self._is_narrow else 12 + 2 * self._is_narrow
        rows = min(tokens, chunk_rows(model.vocabulary, self._device)) if model.is_fast else work.sequence
        return self._resident() | {
            "gradient": needs.trained + head + 2 * needs.merged_experts,
            "activations": _FRAGMENTATION * (kept + one_layer) + casts,
            "logits": rows * model.vocabulary * per_logit,
            "sampler's copy": self._kept_copy,
        }

    def sampling(self) -> Parts:
        """For a step's completions or for the held-out answers, whichever need more."""
        batches = (self._work.groups, self._work.group_size), (self._work.questions, 1)
        phases = [self._decoding(prompts, each) for prompts, each in batches if prompts]
        return max(phases, key=lambda parts: sum(parts.values()), default={})

    def _decoding(self, prompts: int, each: int) -> Parts:
        model, needs, work, budget = self._model, self._needs, self._work, self.plan.budget
        prompts = min(prompts, -(-budget.decode_rows // each), max(budget.paged_tokens // work.prompt, 1))
        rows, held = min(prompts * each, budget.decode_rows), prompts * work.prompt
        read = min(held, max(budget.prefill_tokens, work.prompt))
        # A prompt's keys and values are held twice while they move into the cache.
        cache = held * needs.cache + max(read * needs.cache, rows * needs.row(work.completion))
        return self._resident() | {
            "activations": _FRAGMENTATION * read * needs.activations / max(len(model.layers), 1) / 2,
            "logits": 4 * 4 * rows * model.vocabulary,
            "cache": _FRAGMENTATION * cache,
            "sampler's copy": self._kept_copy or self._copy,
        }

    def _resident(self) -> Parts:
        trained = self._needs.trained
        in_8_bits = (trained - self._model.trained_tables) * self._work.has_8bit_moments
        return {
            "fixed overhead": OVERHEAD[self._device.type],
            "frozen weights": self._frozen,
            "trained weights": trained,
            "optimizer": 2 * (trained - in_8_bits * 3 / 4),
            "reference": trained * self._work.has_reference,
        }
