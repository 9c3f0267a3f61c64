"""A second copy of the linear layers, laid out for sampling.

A decode step is many products with few rows, so its time goes on calls and on reading weights. In the copy,
layers that take the same input are one product, and the weights are packed. Whatever trains is copied anew
for each round of sampling, so nothing can be stale.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.model.kernels.linears import Linear, forwarding
from burnish.model.kernels.matmul import MATMULS, fits_half
from burnish.model.private_torch import times_written

Group = list[Linear]


@torch.no_grad()
def find_groups(linears: Sequence[Linear], run: Callable[[], object]) -> list[Group]:
    """Trace a forward pass for layers that are given one tensor in turn, as queries, keys and values are."""
    calls: list[tuple[Linear, Tensor, int]] = []

    def record(linear: Linear, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        calls.append((linear, x, times_written(x)))
        return forward(x)

    with forwarding({linear.layer: partial(record, linear, linear.layer.forward) for linear in linears}):
        run()
    groups: list[Group] = []
    for index, (linear, x, version) in enumerate(calls):
        if not index or x is not calls[index - 1][1] or version != calls[index - 1][2]:
            groups.append([])
        groups[-1].append(linear)
    return groups


class SamplerCopy:
    """With fp32 compute, frozen weights that fit fp16 are packed once, with LoRA beside them, and into others
    it is merged. In 16 bits it is never merged, since that would round a small adapter away.
    """

    @torch.no_grad()
    def __init__(self, groups: Sequence[Group], dtype: torch.dtype) -> None:
        self._groups, self._dtype = groups, dtype
        self._halves = [
            MATMULS["half"].pack(torch.cat([linear.weight for linear in group]))
            if all(not linear.weight.requires_grad and fits_half(linear.weight) for linear in group)
            and dtype == torch.float32
            else None
            for group in groups
        ]

    @torch.no_grad()
    def applied(self) -> AbstractContextManager[None]:
        """In here the layers compute with the weights as they are now, and without gradients."""
        forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
        for group, half in zip(self._groups, self._halves, strict=True):
            if self._dtype != torch.float32 and any(linear.adapter for linear in group):
                product = _stacked(group, self._dtype)
            else:
                product = _merged(group, self._dtype) if half is None else _beside(group, half)
            if len(group) == 1:
                forwards[group[0].layer] = product
            else:
                joint = _Joint(product, [len(linear.weight) for linear in group])
                forwards |= {linear.layer: partial(joint.part, index) for index, linear in enumerate(group)}
        return forwarding(forwards)


def _merged(group: Group, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    matmul, bias = group[0].matmul, _bias(group, dtype)
    weight = matmul.pack(torch.cat([linear.merged().to(dtype) for linear in group]))
    return lambda x: matmul.linear(x.to(dtype), weight, bias)


def _beside(group: Group, half: Tensor) -> Callable[[Tensor], Tensor]:
    product, bias = MATMULS["half"].linear, _bias(group, torch.float32)
    if not any(linear.adapter for linear in group):
        return lambda x: product(x, half, bias)
    adapters = _adapters(group)
    down = torch.cat([scale * down for down, _, scale in adapters]).T.contiguous()
    up = torch.block_diag(*(up.T for _, up, _ in adapters))

    def forward(x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        return product(rows, half, bias).addmm_(rows.mm(down), up).view(*x.shape[:-1], -1)

    return forward


def _stacked(group: Group, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Two kernels for the whole group: LoRA's first factors are further rows of the weight."""
    adapters, outputs = _adapters(group), sum(len(linear.weight) for linear in group)
    up = torch.block_diag(*(scale * up.T for _, up, scale in adapters)).to(dtype)
    parts = [*(linear.weight for linear in group), *(down for down, _, _ in adapters)]
    padding = parts[0].new_zeros(-len(up) % 8, parts[0].shape[1])  # tensor cores want rows aligned
    weight, up = torch.cat([part.to(dtype) for part in (*parts, padding)]), F.pad(up, (0, 0, 0, len(padding)))
    bias = None if (own := _bias(group, dtype)) is None else F.pad(own, (0, len(up)))

    def forward(x: Tensor) -> Tensor:
        y = F.linear(x.flatten(0, -2).to(dtype), weight, bias)
        return y[:, :outputs].addmm_(y[:, outputs:], up).view(*x.shape[:-1], -1)

    return forward


def _adapters(group: Group) -> list[tuple[Tensor, Tensor, float]]:
    """One of rank 0 stands in where a layer has none."""
    return [linear.adapter or (linear.weight[:0], linear.weight[:, :0], 0.0) for linear in group]


def _bias(group: Group, dtype: torch.dtype) -> Tensor | None:
    if all(linear.base.bias is None for linear in group):
        return None
    biases = [
        linear.weight.new_zeros(len(linear.weight)) if linear.base.bias is None else linear.base.bias
        for linear in group
    ]
    return torch.cat(biases).to(dtype)


class _Joint:
    """One product that answers for several layers."""

    def __init__(self, product: Callable[[Tensor], Tensor], sizes: list[int]) -> None:
        self._product, self._sizes = product, sizes
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}  # those of `_input` that have not been asked for yet

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(self._product(x).split_with_sizes(self._sizes, -1)))
        y = self._outputs.pop(index)
        self._input = x if self._outputs else None
        return y.contiguous() if y.dtype == torch.float32 else y  # on a GPU the copy would be a kernel
