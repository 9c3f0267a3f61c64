"""Norms, gated MLPs and rotary embeddings by rows.c: one pass through memory each way, and less to keep.

Only those like Llama's are replaced, as most models' are.
"""

import ctypes
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from burnish.model.kernels.linears import Recipe
from burnish.model.kernels.native.library import empty, readable
from burnish.model.kernels.rotary import rotating_with


def fused_layers(
    model: nn.Module, norms: Iterable[nn.Module], kernels: ctypes.CDLL
) -> dict[nn.Module, Callable[..., Any]]:
    """Forward functions for a model in fp32 on a CPU."""
    forwards: dict[nn.Module, Callable[..., Any]] = {norm: partial(_norm, kernels, norm) for norm in norms}
    for layer in model.modules():
        if is_llamas_mlp(layer):
            forwards[layer] = partial(_mlp, kernels, layer)
    return forwards | rotating_with(partial(_rotary, kernels), model)


def has_code_of(layer: nn.Module, known: type[nn.Module]) -> bool:
    """No probe could tell this, since some layers differ only in how they clamp large values."""
    own, other = (getattr(inspect.unwrap(kind.forward), "__code__", None) for kind in (type(layer), known))
    return bool(own and other and (own.co_code, own.co_names) == (other.co_code, other.co_names))


def is_llamas_mlp(layer: nn.Module) -> bool:
    return has_code_of(layer, LlamaMLP) and type(layer.act_fn) in (SiLUActivation, nn.SiLU)


def _call(kernel: Any, *arguments: Any) -> None:
    kernel(
        *(each.data_ptr() if isinstance(each, Tensor) else each for each in arguments),
        torch.get_num_threads(),
    )


def _apply(function: Any, settings: Any, *tensors: Tensor) -> Tensor:
    """Without gradients, autograd would take longer than a decode step's kernel does."""
    if not torch.is_grad_enabled():
        return function.forward(settings, *tensors)  # type: ignore[no-any-return]
    y: Tensor = function.apply(settings, *tensors)
    vars(y)["recipe"] = Recipe(partial(function.forward, settings), tensors)
    return y


class _Fused(torch.autograd.Function):
    """The backward pass gets the settings and the tensors that the forward pass got."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings = inputs[0]
        ctx.save_for_backward(*inputs[1:])


def _norm(kernels: ctypes.CDLL, norm: Any, x: Tensor) -> Tensor:
    weight, epsilon = norm.weight, float(norm.variance_epsilon)
    assert x.shape[-1:] == weight.shape
    return _apply(_Norm, (kernels, epsilon), readable(x), readable(weight))


class _Norm(_Fused):
    @staticmethod
    def forward(settings: tuple[ctypes.CDLL, float], x: Tensor, weight: Tensor) -> Tensor:
        (kernels, epsilon), y, size = settings, empty(x.shape), x.shape[-1]
        _call(kernels.rms_norm, x, weight, y, x.numel() // size, size, epsilon)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernels, epsilon), (x, weight) = ctx.settings, ctx.saved_tensors
        of_x, size = empty(x.shape), x.shape[-1]
        _call(kernels.rms_norm_backward, x, weight, readable(grad), of_x, x.numel() // size, size, epsilon)
        if not ctx.needs_input_grad[2]:
            return None, of_x, None
        normalised = _Norm.forward(ctx.settings, x, torch.ones_like(weight))
        return None, of_x, normalised.mul_(grad).view(-1, size).sum(0)


def _mlp(kernels: ctypes.CDLL, mlp: Any, x: Tensor) -> Any:
    gate, up = readable(mlp.gate_proj(x)), readable(mlp.up_proj(x))
    assert gate.shape == up.shape
    return mlp.down_proj(_apply(_SwiGLU, kernels, gate, up))


class _SwiGLU(_Fused):
    @staticmethod
    def forward(kernels: ctypes.CDLL, gate: Tensor, up: Tensor) -> Tensor:
        y = empty(gate.shape)
        _call(kernels.swiglu, gate, up, y, y.numel())
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        of_gate, of_up = empty(gate.shape), empty(up.shape)
        _call(ctx.settings.swiglu_backward, gate, up, readable(grad), of_gate, of_up, gate.numel())
        return None, of_gate, of_up


def _rotary(kernels: ctypes.CDLL, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    rotate = _Rotation.apply if torch.is_grad_enabled() else _rotated
    cos, sin = readable(cos), readable(sin)
    return rotate(kernels, q, cos, sin), rotate(kernels, k, cos, sin)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ctypes.CDLL, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.kernels, ctx.cos, ctx.sin = kernels, cos, sin
        return _rotated(kernels, x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, _rotated(ctx.kernels, grad, ctx.cos, ctx.sin, transposed=True), None, None


def _rotated(kernels: ctypes.CDLL, x: Tensor, cos: Tensor, sin: Tensor, transposed: bool = False) -> Tensor:
    """In memory the tokens come first, as the projections wrote them."""
    _, heads, tokens, dim = x.shape
    x, y = readable(x.transpose(1, 2)), empty((1, tokens, heads, dim))
    _call(kernels.rotate, x, cos, sin, y, tokens, heads, dim, transposed)
    return y.transpose(1, 2).detach()  # a model may not write to a view that an autograd function made
