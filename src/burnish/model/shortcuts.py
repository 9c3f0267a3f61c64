"""What only decoding uses: a copy of the weights, and CUDA graphs. Each is checked before it is trusted."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from burnish.model.budget import Budget
from burnish.model.fast import FastEngine
from burnish.model.probe import decoding_fault
from burnish.model.sampler_copy import SamplerCopy


class Shortcuts:
    def __init__(self, engine: FastEngine, dtype: torch.dtype, graphs: bool) -> None:
        self._engine, self._dtype = engine, dtype
        self._is_to_try_graphs = graphs and engine.device.type == "cuda"
        self._copy: SamplerCopy | None = None

    def prepare(self, budget: Budget, note: Callable[[str], None]) -> None:
        """Make what is missing, and drop the copy if the budget no longer has it."""
        engine = self._engine
        if self._is_to_try_graphs:
            self._is_to_try_graphs = False
            engine.use_graphs()
            if engine.replay and (reason := decoding_fault(engine, self._dtype, nullcontext)):
                engine.replay = None
                note(f"Sampling does without CUDA graphs: {reason}.")
        if budget.sampler_copy and not self._copy:
            self._copy = engine.sampler_copy()
            if reason := decoding_fault(engine, self._dtype, self._copy.applied):
                budget.sampler_copy = False
                note(f"Sampling does without its copy of the weights: {reason}.")
        if not budget.sampler_copy:
            self._copy = None

    def applied(self) -> AbstractContextManager[None]:
        return self._copy.applied() if self._copy else nullcontext()
