"""Faster fp32 linear layers on a CPU: oneDNN's products on weights that are packed once.

torch sends fp32 products to a BLAS that, on some processors, reaches half of oneDNN's rate at the few
rows of a decode step. Which is faster is measured, not assumed.
"""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class Product:
    """Products with one weight matrix [outputs, inputs], by torch."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, self.weight, bias)

    def backward(self, grad: Tensor) -> Tensor:
        return grad @ self.weight


class OneDnnProduct(Product):
    """A frozen weight is packed into a copy. One that trains is read in place, so it is never stale."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        is_frozen = not weight.requires_grad
        self._packed = (
            torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32) if is_frozen else weight
        )

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _onednn_linear(x, self._packed, bias)

    def backward(self, grad: Tensor) -> Tensor:
        return _onednn_linear(grad, self.weight.T, None)


PRODUCTS: dict[str, type[Product]] = {"torch": Product, "onednn": OneDnnProduct}


@cache
def has_onednn() -> bool:
    """Whether this build of torch has the operators, which are not part of its public API."""
    try:
        product = OneDnnProduct(torch.ones(2, 3))
        return bool(product.backward(product.forward(torch.ones(1, 3))).eq(6).all())
    except (AttributeError, RuntimeError):
        return False


@cache
def fastest_product() -> str:
    """Time a decode step's products both ways, on more weights than a core's cache holds."""
    if not has_onednn():
        return "torch"
    x = torch.ones(8, 768)
    products = {name: [kind(torch.ones(1024, 768)) for _ in range(24)] for name, kind in PRODUCTS.items()}

    def seconds(name: str) -> float:
        start = time.perf_counter()
        for layer in products[name]:
            layer.forward(x)
        return time.perf_counter() - start

    # Side by side and by the median, so that a busy moment does not decide a whole run.
    ratio = statistics.median(seconds("onednn") / seconds("torch") for _ in range(15))
    return "onednn" if ratio < 0.9 else "torch"  # it must pay for its memory


def speed_up_linears(model: Any, product: type[Product]) -> Callable[[], None]:
    """Give linear and LoRA layers a faster forward. Returns the function that takes it away again."""
    adapters = {
        id(part) for layer in model.modules() if isinstance(layer, lora.Linear) for part in _factors(layer)
    }
    changed = []
    for layer in model.modules():
        kind: type = type(layer)
        if kind is lora.Linear and not layer.lora_variant and not any(layer.lora_bias.values()):
            layer.forward = partial(_lora_forward, layer)
        elif product is Product or id(layer) in adapters:
            continue
        elif kind is nn.Linear:
            layer.forward = partial(_linear_forward, product(layer.weight), layer.bias)
        elif kind is Conv1D and not layer.weight.requires_grad:  # GPT-2's transposed linear layer
            layer.forward = partial(_linear_forward, product(layer.weight.T), layer.bias)
        else:
            continue
        changed.append(layer)

    def undo() -> None:
        for layer in changed:
            del layer.forward

    return undo


def _factors(layer: Any) -> tuple[nn.Linear, nn.Linear]:
    return layer.lora_A["default"], layer.lora_B["default"]


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    """peft's sum, with the scaling and the addition folded into the second product."""
    rows = x.reshape(-1, x.shape[-1])
    y: Tensor = layer.base_layer.forward(rows)
    if not layer.disable_adapters:
        down, up = _factors(layer)
        y.addmm_(F.linear(rows, down.weight), up.weight.T, alpha=layer.scaling["default"])
    return y.view(*x.shape[:-1], -1)


def _linear_forward(product: Product, bias: Tensor | None, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return product.forward(x, bias)
    y: Tensor = _Linear.apply(x, product.weight, bias, product)
    return y


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return y


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        ctx.product = product
        ctx.save_for_backward(x if weight.requires_grad else None)
        return product.forward(x, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            ctx.product.backward(grad) if wants_x else None,
            rows.T @ x.reshape(len(rows), -1) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
            None,
        )
