"""AdamW with clipping, which never lets a non-finite gradient reach the weights."""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from burnish.config.schema import OptimizerConfig


class Optimizer:
    def __init__(self, parameters: dict[str, Tensor], settings: OptimizerConfig) -> None:
        self._parameters, self._max_norm = parameters, settings.max_grad_norm
        matrices = [p for p in parameters.values() if p.ndim > 1]
        vectors = [p for p in parameters.values() if p.ndim <= 1]  # norms and biases do not decay
        self._adamw = torch.optim.AdamW(
            [
                {"params": matrices, "weight_decay": settings.weight_decay},
                {"params": vectors, "weight_decay": 0},
            ],
            betas=settings.betas,
            eps=settings.eps,
            fused=True,
        )

    def step(self, rate: float) -> float:
        """Apply the gradient and clear it. Returns its norm before clipping; if not finite, nothing moved."""
        parameters = list(self._parameters.values())
        for parameter in parameters:
            if parameter.grad is None:  # a skipped backward pass is a gradient of 0: momentum carries on
                parameter.grad = torch.zeros_like(parameter)
        norm = torch.nn.utils.clip_grad_norm_(parameters, self._max_norm or math.inf).item()
        if math.isfinite(norm):
            for group in self._adamw.param_groups:
                group["lr"] = rate
            self._adamw.step()
        self._adamw.zero_grad()
        return norm

    def save(self, path: Path) -> None:
        state = {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._adamw.state.get(parameter, {}).items()
        }
        save_file(state, path)

    def load(self, path: Path) -> None:
        for key, value in load_file(path).items():
            name, _, part = key.rpartition("/")
            parameter = self._parameters[name]
            self._adamw.state[parameter][part] = value.to(parameter.device, copy=True)
