"""A model's linear layers, with or without LoRA, computed with fewer trips through memory than peft makes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.model.kernels.matmul import MATMULS, Matmul
from burnish.model.kernels.quantized import QuantizedWeight, is_quantized
from burnish.model.private_torch import times_written


class Recipe(NamedTuple):
    """Makes a tensor again, cheaply, from others that the backward pass keeps anyway.

    A linear layer whose input has one as its `recipe` keeps those in the input's place.
    """

    make: Callable[..., Tensor]
    ingredients: tuple[Tensor, ...]


@dataclass(frozen=True)
class Linear:
    """Reads a layer's tensors whenever they are wanted, since the reference puts others in their place."""

    layer: Any
    base: Any
    matmul: Matmul

    @cached_property
    def quantized(self) -> QuantizedWeight | None:
        return QuantizedWeight(self.base) if is_quantized(self.base) else None

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], unless it is `quantized`. GPT-2 keeps it transposed."""
        weight: Tensor = self.base.weight
        return weight.T if type(self.base) is Conv1D else weight

    @property
    def adapter(self) -> tuple[Tensor, Tensor, float] | None:
        """LoRA's two factors, and what their product is scaled by."""
        layer = self.layer
        if layer is self.base or layer.disable_adapters:
            return None
        return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]

    def merged(self) -> Tensor:
        if not (adapter := self.adapter):
            return self.weight
        down, up, scale = adapter
        return torch.addmm(self.weight, up, down, alpha=scale)

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self.quantized or self.weight, self.base.bias
        dtype = weight.dtype if isinstance(weight, Tensor) else _compute_dtype(x)
        down, up, scale = self.adapter or (None, None, 0.0)
        if down is not None and up is not None:
            down, up = down.to(dtype), up.to(dtype)
        rows, bias = x.reshape(-1, x.shape[-1]).to(dtype), None if bias is None else bias.to(dtype)
        recipe = vars(x).get("recipe")
        recipe = None if recipe and times_written(x) else recipe  # the model has changed it since
        y: Tensor = _Product.apply(rows, weight, bias, down, up, scale, self.matmul, recipe)
        return y.view(*x.shape[:-1], y.shape[-1])


def find_linears(model: nn.Module, matmul: Matmul) -> list[Linear]:
    """The layers that are known to be plain products. Others, such as DoRA's, are left as they are."""
    layer: Any = model
    if not isinstance(layer, lora.LoraLayer):
        if _is_product(layer):
            return [Linear(layer, layer, matmul)]
        return [linear for child in model.children() for linear in find_linears(child, matmul)]
    is_lora = type(layer) is lora.Linear or type(layer).__module__ == "peft.tuners.lora.bnb"
    is_plain = is_lora and not layer.lora_variant and not any(layer.lora_bias.values())
    return [Linear(layer, layer.base_layer, matmul)] if is_plain and _is_product(layer.base_layer) else []


def replace_quantized_forwards(model: nn.Module) -> None:
    """From now on these layers multiply by their dequantised weights, on the plain path as on the fast."""
    for layer in filter(is_quantized, model.modules()):
        layer.forward = partial(_quantized_forward, layer)


def _quantized_forward(layer: nn.Module, x: Tensor) -> Tensor:
    return Linear(layer, layer, MATMULS["torch"])(x)


def _is_product(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, Conv1D) or is_quantized(layer)


def _compute_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


@contextmanager
def forwarding(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """In here, each of these modules computes with the function that is given for it."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            module.forward = forward
        yield
    finally:
        for module, own in earlier.items():
            vars(module).pop("forward", None)
            if own:
                module.forward = own


class _Product(torch.autograd.Function):
    """x @ weight.T + bias + scale * x @ down.T @ up.T. The adapter's part is added in place, both ways.

    A quantised weight is dequantised again for the backward pass, so that its values are never kept.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
        matmul: Matmul,
        recipe: Recipe | None,
    ) -> Tensor:
        narrow = None if down is None else matmul.narrow(x, down)
        kept, ctx.quantized = (weight, None) if isinstance(weight, Tensor) else (None, weight)
        if narrow is None or up is None:
            y = (
                matmul.linear(x, weight, bias)
                if isinstance(weight, Tensor)
                else weight.linear(x, bias, matmul)
            )
        elif isinstance(weight, Tensor):
            y = matmul.adapted(x, weight, bias, narrow, up, scale)
        else:
            y = weight.linear(x, bias, matmul).addmm_(narrow, up.T, alpha=scale)
        recipe = recipe or Recipe(lambda x: x, (x,))
        ctx.scale, ctx.matmul, ctx.make = scale, matmul, recipe.make
        ctx.save_for_backward(kept, down, up, narrow, *recipe.ingredients * any(ctx.needs_input_grad[1:]))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, down, up, narrow, *ingredients = ctx.saved_tensors
        x: Any = ctx.make(*ingredients).flatten(0, -2) if ingredients else None
        wants_x, wants_weight, wants_bias, *wants_adapter = ctx.needs_input_grad
        if wants_x and ctx.quantized:
            weight = ctx.quantized.dequantize(grad.dtype)
        matmul, grad_x, grad_down, grad_up = ctx.matmul, None, None, None
        if down is not None:
            grad_narrow = matmul.narrow(grad, up.T).mul_(ctx.scale)
            if wants_x:
                grad_x = matmul.adapted(grad, weight.T, None, grad_narrow, down.T, 1)
            if any(wants_adapter):
                grad_down = matmul.narrow(grad_narrow.T, x.T)
                grad_up = matmul.narrow(narrow.T, grad.T).mul_(ctx.scale).T
        elif wants_x:
            grad_x = matmul.linear(grad, weight.T, None)
        grad_weight, grad_bias = grad.T @ x if wants_weight else None, grad.sum(0) if wants_bias else None
        return grad_x, grad_weight, grad_bias, grad_down, grad_up, None, None, None
