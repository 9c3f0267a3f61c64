"""Dynamic loss scaling, which keeps a gradient within float16's narrow range on its way through the model.

A batch whose gradient overflows is computed again at a lower scale, so no update is skipped for it.
"""

import json
import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from burnish.core.metrics import Metrics
from burnish.model.memory.shards import local
from burnish.ranks import Ranks

T = TypeVar("T")

_FILE = "loss_scale.json"
# Powers of two, so that scaling rounds nothing.
_FIRST, _LEAST, _MOST = 2.0**16, 2.0**-8, 2.0**24
_FALL, _RISE = 4, 2
_PATIENCE = 100  # steps without an overflow, after which the scale rises


class LossScale:
    """All ranks make the same calls, and have the same scale."""

    def __init__(self, parameters: Iterable[Tensor], ranks: Ranks) -> None:
        self._parameters, self._ranks = list(parameters), ranks
        self._scale, self._retries = _FIRST, 0
        # As the last step left it. A checkpoint may be written once the next one has lowered the scale.
        self._settled = {"scale": _FIRST, "calm_steps": 0}

    def add_gradient(self, backward: Callable[[float], tuple[float, T]]) -> tuple[float, T]:
        """`backward` gives the weights a loss's gradient times a scale. It returns the loss, and more.

        The weights are left with the true gradient. If no scale makes it finite, the scale was not at fault
        and stays as it was.
        """
        scale = self._scale
        while True:
            loss, rest = backward(scale)
            if all(self._ranks.gather(partial(self._unscale, scale))):
                self._scale = scale
                return loss, rest
            if scale <= _LEAST or not math.isfinite(loss):
                return loss, rest
            scale, self._retries = scale / _FALL, self._retries + 1
            for parameter in self._parameters:
                parameter.grad = None

    def step(self) -> Metrics:
        metrics: Metrics = {"loss_scale": self._scale, "overflow_retries": self._retries}
        calm = 0 if self._retries else self._settled["calm_steps"] + 1
        if calm >= _PATIENCE:
            self._scale, calm = min(self._scale * _RISE, _MOST), 0
        self._settled, self._retries = {"scale": self._scale, "calm_steps": calm}, 0
        return metrics

    def save(self, folder: Path) -> None:
        if not self._ranks.rank:
            (folder / _FILE).write_bytes(json.dumps(self._settled).encode())

    def load(self, folder: Path) -> None:
        if (folder / _FILE).is_file():  # or the run was in another precision
            self._settled = json.loads((folder / _FILE).read_bytes())
            self._scale = self._settled["scale"]

    def _unscale(self, scale: float) -> bool:
        """Returns whether this rank's gradient is finite."""
        gradients = [local(p.grad).div_(scale) for p in self._parameters if p.grad is not None]
        return math.isfinite(torch.nn.utils.get_total_norm(gradients))
