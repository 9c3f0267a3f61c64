"""The states of recurrent and convolutional layers: over a forest, and while decoding."""

from collections.abc import Sequence
from ctypes import CDLL

import torch
from torch import Tensor, nn

from burnish.model.engines.base import Unsupported
from burnish.model.mixers.base import Carried, Mixer, Mixing, Step
from burnish.model.mixers.segments import Forest

# The share of rows in use at which the others are dropped. Until then, a step computes them all.
_LEAST_LIVE, _LEAST_LIVE_STEADY = 0.8, 0.25


class ForestMixing:
    def __init__(self, forest: Forest, known: Carried | None = None, keep: Carried | None = None) -> None:
        """`known` has the states that the forest grows from, if any. `keep` collects those at its ends."""
        self.keep, self._forest, self._known = keep, forest, known

    def mix(self, layer: nn.Module, mixer: Mixer) -> Tensor:
        output, ends = mixer.over(self._forest, self._known[layer] if self._known else mixer.empty())
        if self.keep is not None and ends is not None:
            if layer in self.keep and self.keep is not self._known:
                raise Unsupported("it runs a recurrent layer twice")
            self.keep[layer] = ends
        return output


class StepMixing:
    def __init__(self, states: Carried, step: Step, kernels: CDLL | None = None) -> None:
        self._states, self._step, self._kernels = states, step, kernels

    def mix(self, layer: nn.Module, mixer: Mixer) -> Tensor:
        return mixer.step(self._step, self._states[layer], self._kernels)


class StateCache:
    """A branch has a row of each layer's states. Its first child keeps that row, and others get copies."""

    def __init__(self, states: Carried, branches: int, device: torch.device, steady: bool = False) -> None:
        """If `steady`, there are spare rows, so that the tensors seldom move."""
        self.states, self._device, self._steady = states, device, steady
        self._reset(branches, branches)

    def extend(self, parents: Sequence[int], counts: Sequence[int], kernels: CDLL | None) -> Mixing | None:
        """Replace the branches by a child of each of `parents`, which may repeat or leave some out.

        Each child gains its count of tokens in the forward pass that is given the result. A model that
        has no such layers gets None.
        """
        if not self.states:
            return None
        if max(counts) == 1:
            step = self.step(parents, counts, sum(counts))
            return StepMixing(self.states, Step(*(field.to(self._device) for field in step)), kernels)
        forest = Forest.of_runs([self._rows[parent] for parent in parents], counts, self._device)
        self._reset(len(parents), len(parents))
        return ForestMixing(forest, self.states, self.states)

    def step(self, parents: Sequence[int], counts: Sequence[int], padded: int) -> Step:
        """As `extend`, for counts of 0 and 1. The first token is repeated until there are `padded`."""
        self._fork([self._rows[parent] for parent in parents])
        rows = [row for row, count in zip(self._rows, counts, strict=True) if count]
        tokens = {row: token for token, row in enumerate(rows)}
        return Step(
            torch.tensor([tokens.get(row, 0) for row in range(self._size)]),
            torch.tensor([row in tokens for row in range(self._size)], dtype=torch.float32),
            torch.tensor(rows + rows[:1] * (padded - len(rows))),
        )

    def _fork(self, sources: list[int]) -> None:
        count = len(sources)
        if not (_LEAST_LIVE_STEADY if self._steady else _LEAST_LIVE) * self._size < count <= self._size:
            self._reset(count, 1 << (count - 1).bit_length() if self._steady else count)
            index = torch.tensor(sources + sources[:1] * (self._size - count), device=self._device)
            for layer, states in self.states.items():  # in turn, so only one layer is held twice
                self.states[layer] = states.index_select(0, index)
            return
        free, heirs = sorted({*range(self._size)} - {*sources}), dict[int, int]()
        self._rows = [
            row if heirs.setdefault(row, child) == child else free.pop() for child, row in enumerate(sources)
        ]
        if copies := [(old, new) for old, new in zip(sources, self._rows, strict=True) if old != new]:
            old, new = torch.tensor(copies, device=self._device).T
            for states in self.states.values():
                states[new] = states.index_select(0, old)

    def _reset(self, branches: int, size: int) -> None:
        self._rows = list(range(branches))  # of each branch
        self._size: int = size  # the rows of the states, spare ones included
        self.scope = object()  # stands for the tensors
