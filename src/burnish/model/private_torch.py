"""Every use of torch that is not part of its public API. tests/test_private_torch.py checks each one."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As F.linear in fp32 on a CPU, but not differentiable. The weight may be packed."""
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return y


def onednn_pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 32)
    return packed


def half_linear(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """FBGEMM's product, which reads weights in fp16 and computes in fp32."""
    y: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, packed)
    return y if bias is None else y.add_(bias)


def half_pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.quantized.linear_prepack_fp16(weight, None)
    return packed


def times_written(tensor: Tensor) -> int:
    """It rises whenever the tensor is changed in place."""
    return tensor._version


@contextmanager
def without_forward_hooks(modules: Sequence[nn.Module]) -> Iterator[None]:
    hooks = [(module._forward_pre_hooks, module._forward_hooks) for module in modules]
    try:
        for module in modules:
            module._forward_pre_hooks, module._forward_hooks = OrderedDict(), OrderedDict()
        yield
    finally:
        for module, own in zip(modules, hooks, strict=True):
            module._forward_pre_hooks, module._forward_hooks = own


def intercepted(compute: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> AbstractContextManager[Any]:
    """In here `compute` is given each operator and its arguments, once autograd and autocast have acted."""

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return compute(func, args, kwargs or {})

    return Mode()


def grouped_product() -> Any:
    """The operator behind F.grouped_mm."""
    return torch.ops.aten._grouped_mm.default
