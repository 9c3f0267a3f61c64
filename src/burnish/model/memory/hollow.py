"""Runs a model whose matrices take no memory, to learn the sizes of what it computes.

The meta device will not do, since trees, routers and autocast need real tensors. So a matrix here is one zero
with strides of 0. Whatever is computed from one has the right shape and dtype, and costs no arithmetic.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model.private_torch import grouped_product, intercepted

_ZERO = torch.zeros(8, dtype=torch.uint8, device="cpu")


def hollow_out(model: nn.Module) -> None:
    """Move it from the meta device to the CPU. Vectors become ones, and tied weights stay tied."""

    @cache
    def stand_in(old: Tensor) -> Tensor:
        new = hollow(old) if old.ndim > 1 else torch.ones_like(old, device="cpu")
        return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new

    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, stand_in(tensor))


def shapes_only() -> AbstractContextManager[Any]:
    """A hollow model computes only in here."""
    return intercepted(_compute)


def _compute(operator: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    are_hollow = list(map(is_hollow, _tensors([*arguments, *options.values()])))
    if operator.is_view or not any(are_hollow):
        return operator(*arguments, **options)
    if operator is grouped_product():  # on the meta device it takes only bf16
        return arguments[0].new_zeros(len(arguments[0]), arguments[1].shape[-1])
    outlined = _on_meta(arguments)
    result = operator(*outlined, **{name: _on_meta(value) for name, value in options.items()})
    if result is outlined[0]:  # it works in place
        return arguments[0]

    def stand_in(output: Tensor) -> Tensor:
        # The C kernels read the memory of a contiguous copy, so that must have some.
        stays_hollow = all(are_hollow) and not operator.name().startswith("aten::clone")
        return hollow(output) if stays_hollow else torch.zeros_like(output, device="cpu")

    return stand_in(result) if isinstance(result, Tensor) else tuple(map(stand_in, result))


def hollow(like: Tensor) -> Tensor:
    return _ZERO.view(like.dtype)[0].expand(like.shape)


def is_hollow(tensor: Tensor) -> bool:
    return tensor.data_ptr() == _ZERO.data_ptr()


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _on_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_on_meta, value))
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
