"""A layer's experts, with or without LoRA. Each expert multiplies only the tokens that were routed to it.

peft adds an adapter to the weights of all experts on every call, keeps that copy for the backward pass, and
takes the gradient of all of it. Here the adapter is two narrow products beside the frozen one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

_ALIGNMENT = 8  # a grouped product wants rows that are a multiple of 16 bytes long


class Routes:
    """The pairs of a token and one of its experts, sorted by expert."""

    def __init__(self, chosen: Tensor, count: int) -> None:
        self.experts, self.order = chosen.flatten().sort(stable=True)
        ids = torch.arange(count, device=chosen.device)
        self.ends = torch.searchsorted(self.experts, ids, right=True, out_int32=True)

    @cached_property
    def sizes(self) -> list[int]:
        """How many rows each expert has. On a GPU, reading them waits for it."""
        ends = self.ends.tolist()
        return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def grouped(matrices: Tensor, rows: Tensor, routes: Routes) -> Tensor:
    """[experts, inputs, outputs] and [pairs, inputs] to [pairs, outputs]."""
    rows = rows.to(matrices.dtype)
    has_kernel = rows.is_cpu or (rows.is_cuda and torch.cuda.get_device_capability(rows.device) >= (8, 0))
    if has_kernel and not any(size % _ALIGNMENT for size in matrices.shape[1:]):
        return F.grouped_mm(rows, matrices, offs=routes.ends)
    parts = zip(rows.split_with_sizes(routes.sizes), matrices.unbind(), strict=True)
    return torch.cat([part @ matrix for part, matrix in parts if len(part)])


@dataclass(frozen=True)
class Projection:
    """One of the two products that an expert makes, for all experts."""

    product: Callable[[Tensor, Routes], Tensor]  # with the experts' own weights
    bias: Tensor | None
    factors: tuple[Tensor, Tensor] | None  # LoRA's, scaled: [experts, inputs, rank], [experts, rank, outputs]

    def __call__(self, rows: Tensor, routes: Routes) -> Tensor:
        y = self.product(rows, routes)
        if self.factors:
            down, up = self.factors
            y = y.add_(grouped(up, grouped(down, rows, routes), routes))
        return y if self.bias is None else y.add_(self.bias.index_select(0, routes.experts))


@dataclass(frozen=True)
class Experts:
    """Reads a layer's tensors whenever they are wanted, since the reference puts others in their place."""

    layer: Any  # peft's wrappers, or else the base itself
    base: Any
    dtype: torch.dtype

    @property
    def weights(self) -> dict[str, Tensor]:
        names = "gate_up_proj" if self.base.has_gate else "up_proj", "down_proj"
        return {name: getattr(self.base, name) for name in names}

    def matrices(self) -> list[Tensor]:
        """The weights as [experts, outputs, inputs]."""
        return [weight.mT if self.base.is_transposed else weight for weight in self.weights.values()]

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`x` is [tokens, hidden]. `chosen` are each token's experts, and `shares` what each counts for."""
        if torch.is_inference_mode_enabled() and self.layer is self.base and not self._is_quicker(x):
            return type(self.base).forward(self.base, x, chosen, shares)  # type: ignore[no-any-return]
        return self.compute(self.projections(), x, chosen, shares)

    def _is_quicker(self, x: Tensor) -> bool:
        """To decode without LoRA, transformers casts no weights, and on a GPU chooses by the batch's size."""
        return x.is_cpu and self.base.down_proj.dtype == self.dtype

    def compute(self, products: Sequence[Projection], x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        base, (up, down) = self.base, products
        routes = Routes(chosen, base.num_experts)
        # Unlike indexing, index_select sums the gradients of repeated rows in a fixed order on a CPU.
        inner = up(x.index_select(0, routes.order // chosen.shape[1]), routes)
        y = down(base._apply_gate(inner) if base.has_gate else base.act_fn(inner), routes)
        if base.has_post_expert_norm:
            y = base._apply_post_expert_norm(y, routes.experts)
        y = y.index_select(0, routes.order.argsort()).unflatten(0, chosen.shape)
        return torch.sum(y * shares[..., None], 1).to(x.dtype)

    def projections(self) -> list[Projection]:
        base, adapters = self.base, {wrapper.parameter_name: wrapper for wrapper in _wrappers(self.layer)}
        return [
            Projection(
                partial(grouped, weight.mT.to(self.dtype)),
                getattr(base, f"{name}_bias").to(self.dtype) if base.has_bias else None,
                self._factors(adapters[name], len(weight)) if name in adapters else None,
            )
            for name, weight in zip(self.weights, self.matrices(), strict=True)
        ]

    def _factors(self, wrapper: Any, count: int) -> tuple[Tensor, Tensor] | None:
        """peft keeps them as [experts * rank, inputs] and [outputs, rank * experts]."""
        if wrapper.disable_adapters:
            return None
        down = wrapper.lora_A["default"].weight.unflatten(0, (count, -1)) * wrapper.scaling["default"]
        up = wrapper.lora_B["default"].weight.unflatten(1, (-1, count)).permute(2, 1, 0)
        zeros = 0, 0, 0, -down.shape[1] % _ALIGNMENT
        down, up = (F.pad(factor.to(self.dtype), zeros).contiguous() for factor in (down, up))
        return down.mT, up


def expert_layers(model: nn.Module) -> list[tuple[Any, Any]]:
    """Each layer of experts that has transformers' common form: the module that is called, and its base."""
    wrappers = _wrappers(model)
    base = wrappers[-1].base_layer if wrappers else model
    if all(hasattr(base, name) for name in ("num_experts", "has_gate", "has_bias", "is_transposed")):
        return [(model, base)]
    return [found for child in base.children() for found in expert_layers(child)]


def find_experts(model: nn.Module, dtype: torch.dtype) -> list[Experts]:
    """Quantised experts are left as they are, and so are any with an adapter on a bias."""
    return [
        experts
        for experts in (Experts(layer, base, dtype) for layer, base in expert_layers(model))
        if all(type(weight) is nn.Parameter and weight.itemsize > 1 for weight in experts.weights.values())
        and all(wrapper.parameter_name in experts.weights for wrapper in _wrappers(experts.layer))
    ]


def merged_bytes(model: nn.Module, replaced: Sequence[Experts]) -> int:
    """The largest copy of a layer's experts that peft makes, in the layers that are not `replaced`."""
    ours = {wrapper for experts in replaced for wrapper in _wrappers(experts.layer)}
    stacks = ([each.get_param() for each in _wrappers(layer)] for layer in set(model.modules()) - ours)
    return max((sum(weight.nbytes for weight in own if weight.ndim == 3) for own in stacks), default=0)


def _wrappers(layer: Any) -> list[Any]:
    """peft nests one for each weight that it adapts."""
    return [layer, *_wrappers(layer.base_layer)] if isinstance(layer, ParamWrapper) else []
