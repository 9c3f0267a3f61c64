"""Short causal convolutions, which treat each channel apart. The state is the last few inputs."""

from collections.abc import Callable
from ctypes import CDLL
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from burnish.model.mixers.base import OWN_KERNELS, Step
from burnish.model.mixers.segments import Forest


@dataclass(frozen=True)
class Convolution:
    """A `Mixer`. Its states are [rows, width - 1, channels]."""

    inputs: Tensor  # [tokens, channels]
    weight: Tensor  # [channels, width]
    bias: Tensor | None
    activation: str | None
    fused: Callable[..., Tensor]  # `causal_conv1d_fn` of transformers

    def empty(self) -> Tensor:
        channels, width = self.weight.shape
        return self.inputs.new_zeros(1, width - 1, channels, dtype=torch.float32)

    def over(self, forest: Forest, states: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, reach, _ = states.shape
        windows = forest.windows(rows, reach)
        table = torch.cat([states.flatten(0, 1).to(self.inputs.dtype), self.inputs])
        line = table.index_select(0, windows.line)
        if line.device.type in OWN_KERNELS:
            outputs = self._activated(self._slide(line).index_select(0, windows.places))
        else:
            outputs = self.fused(line.T[None], self.weight, self.bias, activation=self.activation)[0].T
            outputs = outputs.index_select(0, windows.places + reach)
        if not forest.ends:
            return outputs, None
        return outputs, table.index_select(0, windows.ends.view(-1)).view(-1, *states.shape[1:]).float()

    def step(self, step: Step, states: Tensor, kernels: CDLL | None = None) -> Tensor:
        window = torch.cat([states, self.inputs.index_select(0, step.tokens).float()[:, None]], 1)
        states.lerp_(window[:, 1:], step.is_active[:, None, None])  # which is exact at 0 and at 1
        outputs = window.mul_(self.weight.T.contiguous()).sum(1).index_select(0, step.rows)
        return self._activated(outputs if self.bias is None else outputs + self.bias)

    def _slide(self, line: Tensor) -> Tensor:
        """Each full window's output. As a picture one pixel wide, channels last, nothing is transposed."""
        picture = line.float()[None, :, None].permute(0, 3, 1, 2)
        kernel, bias = self.weight.float()[:, None, :, None], None if self.bias is None else self.bias.float()
        with torch.autocast(line.device.type, enabled=False):
            return F.conv2d(picture, kernel, bias, groups=len(kernel)).permute(0, 2, 3, 1).flatten(0, 2)

    def _activated(self, outputs: Tensor) -> Tensor:
        return (ACT2FN[self.activation](outputs) if self.activation else outputs).to(self.inputs.dtype)
