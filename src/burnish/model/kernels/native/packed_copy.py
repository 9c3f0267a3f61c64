"""The sampler's copy of the linear layers and experts, laid out for linear.c."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from ctypes import c_int, c_long, c_void_p
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.model.kernels.experts import Experts, Routes
from burnish.model.kernels.linears import Linear, forwarding
from burnish.model.kernels.native.library import empty, readable


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weight", "bias", "down", "up")),
        *((name, c_long) for name in ("inputs", "outputs", "rank", "is_bf16")),
    )


@dataclass(frozen=True)
class PackedLinear:
    kernel: Any
    layer: _Layer
    held: object  # keeps the tensors alive whose addresses are in `layer`
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        x, (*rows, inputs) = readable(x), x.shape
        assert inputs == self.layer.inputs
        y, count = empty((*rows, self.layer.outputs)), x.numel() // inputs
        self.kernel(ctypes.addressof(self.layer), x.data_ptr(), y.data_ptr(), count, torch.get_num_threads())
        return y.to(self.dtype)


Forwards = Mapping[nn.Module, Callable[..., Any]]


class PackedCopy:
    """Frozen weights that were published in bf16 are packed once, in bf16, with LoRA beside them. Into
    others it is merged. Whatever trains is copied anew for each round of sampling, so nothing can be stale.
    """

    @torch.no_grad()
    def __init__(
        self,
        linears: Sequence[Linear],
        kernels: ctypes.CDLL,
        experts: Sequence[Experts] = (),
        joined: Callable[[Forwards], Forwards] = lambda _: {},
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`joined` makes forward functions for whole layers out of those of their linear ones. Products are
        computed in fp32, and given to the model in its `dtype`.
        """
        self._kernels, self._joined, self._dtype = kernels, joined, dtype
        self._lanes = c_int.in_dll(kernels, "lanes").value
        self._columns = c_int.in_dll(kernels, "panel_columns").value
        self._kept = [(linear, self._in_bf16(linear.weight)) for linear in linears]
        self._experts = [(layer, list(map(self._in_bf16, layer.matrices()))) for layer in experts]

    @torch.no_grad()
    def applied(self) -> AbstractContextManager[None]:
        """In here the layers compute with the weights as they are now, and without gradients."""
        forwards = {linear.layer: self._product(linear, kept) for linear, kept in self._kept}
        experts = {layer.layer: self._expert_products(layer, kept) for layer, kept in self._experts}
        return forwarding({**forwards, **experts, **self._joined(forwards)})

    def _in_bf16(self, weight: Tensor) -> Tensor | None:
        if weight.requires_grad or not torch.equal(weight, (narrow := weight.bfloat16()).to(weight.dtype)):
            return None
        panels = _panels(narrow, self._columns)
        return torch.unflatten(panels, -1, (-1, 2, self._lanes)).mT.contiguous()

    def _product(self, linear: Linear, kept: Tensor | None) -> Callable[[Tensor], Tensor]:
        (outputs, inputs), bias = linear.weight.shape, linear.base.bias
        weight = readable(_panels(linear.merged(), self._columns)) if kept is None else kept
        bias = None if bias is None else readable(bias)
        down, up, rank = None, None, 0
        if kept is not None and (adapter := linear.adapter):
            down = readable(_panels(adapter[0] * adapter[2], self._lanes))
            rank = len(down) * self._lanes
            up = readable(_panels(F.pad(adapter[1], (0, rank - len(adapter[0]))), self._columns))
        tensors = weight, bias, down, up
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        layer = _Layer(*addresses, inputs, outputs, rank, int(kept is not None))
        return PackedLinear(self._kernels.linear, layer, tensors, self._dtype)

    def _expert_products(self, experts: Experts, kept: list[Tensor | None]) -> Callable[..., Tensor]:
        """Their LoRA is never merged, which would take a product for each expert."""
        projections = []
        for projection, matrices, panels in zip(experts.projections(), experts.matrices(), kept, strict=True):
            weight = readable(_panels(matrices, self._columns)) if panels is None else panels
            _, outputs, inputs = matrices.shape
            layer = _Layer(weight.data_ptr(), None, None, None, inputs, outputs, 0, int(panels is not None))
            product = partial(_grouped_linear, self._kernels.grouped_linear, layer, weight, self._dtype)
            projections.append(replace(projection, product=product))
        return partial(experts.compute, projections)


def _panels(weight: Tensor, columns: int) -> Tensor:
    """[..., outputs, inputs] as [..., panels, inputs, columns]."""
    if padding := -weight.shape[-2] % columns:
        weight = F.pad(weight, (0, 0, 0, padding))
    return torch.unflatten(weight, -2, (-1, columns)).mT


def _grouped_linear(
    kernel: Any, layer: _Layer, panels: Tensor, dtype: torch.dtype, x: Tensor, routes: Routes
) -> Tensor:
    x = readable(x)
    assert x.shape == (len(routes.order), layer.inputs) and len(routes.ends) == len(panels)
    y = empty((len(x), layer.outputs))
    addresses = ctypes.addressof(layer), x.data_ptr(), y.data_ptr(), routes.ends.data_ptr()
    kernel(*addresses, len(panels), torch.get_num_threads())
    return y.to(dtype)
