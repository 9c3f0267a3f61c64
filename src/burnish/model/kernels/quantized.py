"""Products with the 4-bit and 8-bit weights of bitsandbytes' layers.

A layer's own forward pass is not one function. In 8 bits it rounds its input too, in a way that depends on
the other rows of the batch. In 4 bits, on some CPUs, it repacks the weight for a kernel that has no gradient.
Here every product is that of the dequantised weight, which exists only while the product is computed.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model.kernels.matmul import MATMULS, Matmul


def is_packed(weight: Tensor) -> bool:
    """Whether it holds codes and not values. Its dtype may be a float's all the same."""
    return type(weight).__module__.startswith("bitsandbytes.")


def is_quantized(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and is_packed(layer.weight)


@dataclass(frozen=True)
class QuantizedWeight:
    layer: Any

    @property
    def scales(self) -> Tensor:
        """One for each block of a 4-bit weight, or for each row of an 8-bit one."""
        layer, weight = self.layer, self.layer.weight
        if self._is_4bit:
            return weight.quant_state.absmax  # type: ignore[no-any-return]
        # They are on the weight, which layers may share, until the layer's own forward pass takes them.
        holder = layer.state if weight.SCB is None else weight
        if holder.SCB.device != weight.device:  # moving a model leaves these behind
            holder.CB, holder.SCB = weight.data, holder.SCB.to(weight.device)
        return holder.SCB  # type: ignore[no-any-return]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs]. It is rounded once, to `dtype`."""
        codes: Tensor = self.layer.weight.data
        if not self._is_4bit:
            return codes.to(dtype).mul_(self.scales[:, None] / 127)
        from bitsandbytes.functional import QuantState, dequantize_4bit

        own = self.layer.weight.quant_state
        state = QuantState(
            own.absmax, own.shape, own.code, own.blocksize, own.quant_type, dtype, own.offset, own.state2
        )
        return dequantize_4bit(codes, state)  # type: ignore[no-any-return]

    def linear(self, x: Tensor, bias: Tensor | None, matmul: Matmul) -> Tensor:
        """As `matmul.linear`, and not differentiable."""
        if self._is_4bit and matmul is MATMULS["torch"]:  # on a GPU this dequantises inside the kernel
            from bitsandbytes import matmul_4bit

            weight = self.layer.weight
            return matmul_4bit(x, weight.data, weight.quant_state, bias=bias)  # type: ignore[no-any-return]
        return matmul.linear(x, self.dequantize(x.dtype), bias)

    @property
    def _is_4bit(self) -> bool:
        return hasattr(self.layer.weight, "quant_state")
