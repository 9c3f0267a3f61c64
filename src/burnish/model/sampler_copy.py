"""A copy of the linear layers that is made for one round of sampling, and dropped after it.

A decode step is many products with few rows, so their number and the weights' layout decide its time. In
the copy LoRA is merged, layers that read the same input are one product, and weights are packed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from burnish.model.linears import Linear, forwarding

Group = list[Linear]


@torch.no_grad()
def find_groups(linears: Sequence[Linear], run: Callable[[], object]) -> list[Group]:
    """Watch a forward pass for layers that are given one tensor in turn, as queries, keys and values are."""
    calls: list[tuple[Linear, Tensor, int]] = []

    def watch(linear: Linear, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        calls.append((linear, x, x._version))
        return forward(x)

    with forwarding({linear.layer: partial(watch, linear, linear.layer.forward) for linear in linears}):
        run()
    groups: list[Group] = []
    for index, (linear, x, version) in enumerate(calls):
        if not index or x is not calls[index - 1][1] or version != calls[index - 1][2]:
            groups.append([])
        groups[-1].append(linear)
    return groups


def copied(groups: Sequence[Group], dtype: torch.dtype) -> AbstractContextManager[None]:
    """In here the layers compute with the copy, and without gradients."""
    forwards: dict[torch.nn.Module, Callable[[Tensor], Tensor]] = {}
    for group in groups:
        joint = _Joint(group, dtype)
        forwards |= {linear.layer: partial(joint.forward, index) for index, linear in enumerate(group)}
    return forwarding(forwards)


class _Joint:
    @torch.no_grad()
    def __init__(self, group: Group, dtype: torch.dtype) -> None:
        self._linear, self._dtype = group[0].matmul.linear, dtype
        self._sizes = [len(linear.weight) for linear in group]
        weights = [linear.merged().to(dtype) for linear in group]
        self._weight = group[0].matmul.pack(torch.cat(weights) if len(group) > 1 else weights[0])
        self._bias = None
        if any(linear.base.bias is not None for linear in group):
            biases = [
                weight.new_zeros(len(weight)) if linear.base.bias is None else linear.base.bias.to(dtype)
                for linear, weight in zip(group, weights, strict=True)
            ]
            self._bias = torch.cat(biases)
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}  # those of `_input` that have not been asked for yet

    def forward(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            y = self._linear(x.to(self._dtype), self._weight, self._bias)
            if len(self._sizes) == 1:
                return y
            self._outputs = dict(enumerate(torch.split_with_sizes_copy(y, self._sizes, -1)))  # type: ignore[arg-type, func-returns-value]
        y = self._outputs.pop(index)
        self._input = x if self._outputs else None
        return y
