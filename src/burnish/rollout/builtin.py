"""The built-in `RolloutEngine`. It reads the tensors that are being trained, so no weights are sent."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch

from burnish.core.rollouts import Request, Sampling, WeightSource
from burnish.core.sequences import Trajectory
from burnish.errors import is_out_of_memory
from burnish.model.engines.probe import decoding_fault
from burnish.model.kernels.native.packed_copy import PackedCopy
from burnish.model.kernels.sampler_copy import SamplerCopy
from burnish.model.mixers.pages import PAGE
from burnish.model.policy import Policy
from burnish.rollout.decoding import decode
from burnish.rollout.invariance import is_batch_invariant
from burnish.rollout.scheduler import Limits

# Without pages, a query is multiplied with every key in its cache block, so a large group takes several.
_BLOCK_WIDTH = 8
_SLOW_REFILL = 0.25  # a step that reads prompts has no CUDA graph, and is slower in a hybrid model
_RESERVED_TOKENS = 512  # the most of each row that a GPU's cache makes room for at the start


class BuiltInEngine:
    """Decoding has optimisations of its own: Triton kernels, CUDA graphs and a packed copy of the weights.
    Each is checked against scoring before it is used.
    """

    is_remote = False

    def __init__(self, policy: Policy, cuda_graphs: bool = True) -> None:
        self._policy, self._version = policy, 0
        self._is_to_check_triton = bool(policy.fast and policy.fast.uses_triton)
        self._is_to_try_graphs = cuda_graphs and policy.device.type == "cuda"
        self._copy: SamplerCopy | PackedCopy | None = None
        self._is_invariant: dict[bool, bool] = {}  # with the copy, and without

    def prepare(self) -> None:
        """Make what is missing, and drop the copy if the budget no longer has it."""
        policy, engine, budget = self._policy, self._policy.fast, self._policy.memory.budget
        if engine and self._is_to_check_triton:
            self._is_to_check_triton = False
            if reason := decoding_fault(engine, policy.dtype, nullcontext):
                engine.uses_triton = False
                policy.warn(f"Sampling does without its Triton kernels: {reason}.")
        if engine and self._is_to_try_graphs:
            self._is_to_try_graphs = False
            with engine.active():
                engine.use_graphs()
            if engine.graphs and (reason := decoding_fault(engine, policy.dtype, nullcontext)):
                engine.graphs = None
                policy.warn(f"Sampling does without CUDA graphs: {reason}.")
        if engine and budget.sampler_copy and not self._copy:
            self._copy = engine.sampler_copy()
            if reason := decoding_fault(engine, policy.dtype, self._copy.applied):
                budget.sampler_copy = False
                policy.warn(f"Sampling does without its copy of the weights: {reason}.")
        if not budget.sampler_copy:
            self._copy = None

    def serving(self) -> AbstractContextManager[None]:
        return self._policy.weights.gathered()

    @torch.inference_mode()
    def submit(self, requests: Sequence[Request], sampling: Sampling) -> list[Trajectory]:
        self.prepare()
        engine, fast = self._policy.engine, self._policy.fast
        with engine.active(), self._copy.applied() if self._copy else nullcontext():
            limits = self._limits(sampling, any(request.dialogue for request in requests))
            pages = min(limits.rows, len(requests)) * (
                min(sampling.max_new_tokens, _RESERVED_TOKENS) // PAGE + 2
            )
            decoder = partial(fast.decoder, pages) if fast else engine.decoder
            return decode(decoder, requests, sampling, self._version, limits, fast.kernels if fast else None)

    def _limits(self, sampling: Sampling, has_episodes: bool) -> Limits:
        """On a CPU a run repeats bit for bit. So timing may decide who shares a batch only if that changes
        no number, which is asked of the layers as they compute now.
        """
        policy, fast, budget = self._policy, self._policy.fast, self._policy.memory.budget
        rows, read, held = budget.decode_rows, budget.prefill_tokens, budget.paged_tokens
        if fast and fast.uses_triton:
            return Limits(rows, read, held, _SLOW_REFILL, is_eager=policy.device.type == "cuda")
        if not (fast and fast.kernels):
            return Limits(rows, read, read, siblings=_BLOCK_WIDTH, is_eager=policy.device.type == "cuda")
        has_copy, is_eager = bool(self._copy), False
        if has_episodes and not sampling.truncates:
            if has_copy not in self._is_invariant:
                self._is_invariant[has_copy] = is_batch_invariant(fast.decoder())
            is_eager = self._is_invariant[has_copy]
        return Limits(rows, read, held, _SLOW_REFILL * fast.is_hybrid, is_eager=is_eager)

    def recover(self, error: Exception, requests: int) -> bool:
        budget = self._policy.memory.budget
        rows = min(budget.decode_rows, requests)
        if not is_out_of_memory(error) or (rows <= 1 and not budget.sampler_copy):
            return False
        if budget.sampler_copy:
            budget.sampler_copy, change = False, "sampler_copy=false"
        else:
            budget.decode_rows, change = rows // 2, f"decode_rows={rows // 2}"
        self._policy.warn(f"Memory ran out while sampling. Trying again with engine.{change}.")
        return True

    def update_weights(self, source: WeightSource) -> None:
        self._version = source.version

    def close(self) -> None:
        self._copy = None
