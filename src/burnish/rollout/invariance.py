"""Whether a decode step gives each row the same bits, whatever else is in the batch.

Our C kernels do. Of torch's functions, only those that move values or round each one by itself are sure to.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from burnish.model.engines.base import Decoder
from burnish.model.tree import SMALLEST

_EXACT = {
    "__get__", "__getitem__", "__len__", "data_ptr", "dim", "is_contiguous", "numel", "size", "stride",
    "arange", "empty", "empty_like", "new_empty", "tensor", "zeros", "zero_", "_set_grad_enabled",
    "cat", "chunk", "clone", "contiguous", "copy_", "detach", "embedding", "expand", "float", "index_select",
    "reshape", "split", "squeeze", "stack", "to", "transpose", "unsqueeze", "view",
    "add", "add_", "sub", "mul", "mul_", "div", "div_", "neg", "cos", "sin",
}  # fmt: skip
_OF_POSITIONS = {"diff", "ne", "cumsum", "__eq__", "all", "__bool__"}  # for a mask that we never use


class _Watch(TorchFunctionMode):
    is_exact = True

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        name, first = function.__name__, arguments[0] if arguments else None
        is_exact = name in _EXACT and "alpha" not in (options or {})
        if isinstance(first, Tensor):
            is_exact |= name == "matmul" and first.shape[-1] == 1  # no sum, as in a rotary embedding
            is_exact |= name in _OF_POSITIONS and not first.is_floating_point()
        self.is_exact &= is_exact
        return function(*arguments, **(options or {}))


def is_batch_invariant(decoder: Decoder) -> bool:
    decoder.prefill([SMALLEST.ids])
    watch = _Watch()
    with watch:
        decoder.decode([0, 0], [SMALLEST.ids[:1], SMALLEST.ids])
    return watch.is_exact
