"""Ways to multiply fp32 matrices on a CPU.

torch sends them to a BLAS that, on some processors, reaches half of oneDNN's rate, and neither can add LoRA
in the same call as our own kernel does. Which is fastest is measured, not assumed.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.errors import InputError
from burnish.model.kernels.native.library import library
from burnish.model.kernels.native.product import product
from burnish.model.private_torch import half_linear, half_pack, onednn_linear, onednn_pack

_ROUNDS = 27  # of timing, at most


@dataclass(frozen=True)
class Matmul:
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]  # as F.linear, but not differentiable
    pack: Callable[[Tensor], Tensor]  # lays a weight out for products with few rows

    def narrow(self, x: Tensor, weight: Tensor) -> Tensor:
        """x @ weight.T, where one of them has as few rows as LoRA's rank."""
        return x @ weight.T

    def adapted(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, narrow: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        """`linear`, plus scale * narrow @ up.T."""
        return self.linear(x, weight, bias).addmm_(narrow, up.T, alpha=scale)


@dataclass(frozen=True)
class _Native(Matmul):
    linear: Callable[..., Tensor]

    def narrow(self, x: Tensor, weight: Tensor) -> Tensor:
        return product(x, weight, None)

    def adapted(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, narrow: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        return self.linear(x, weight, bias, (narrow if scale == 1 else scale * narrow, up))


MATMULS = {
    "torch": Matmul(F.linear, lambda weight: weight.T.contiguous().T if weight.is_cpu else weight),
    "onednn": Matmul(onednn_linear, onednn_pack),
    "native": _Native(product, lambda weight: weight.T.contiguous().T),
    "half": Matmul(half_linear, half_pack),  # it takes only packed weights
}


@cache
def has_onednn() -> bool:
    """Whether this build of torch has the operators, which are not part of its public API."""
    try:
        weight = torch.ones(2, 3)
        y = onednn_linear(torch.ones(1, 3), MATMULS["onednn"].pack(weight), None)
        return bool(onednn_linear(y, weight.T, None).eq(6).all())
    except (AttributeError, RuntimeError):
        return False


def fits_half(weight: Tensor) -> bool:
    """Whether fp16 holds it to within fp32's own rounding, as it does weights published in 16 bits."""
    return weight.is_cpu and _has_half() and (weight.half() - weight).abs_().max().item() <= 2**-25


@cache
def _has_half() -> bool:
    try:
        half = MATMULS["half"]
        return bool(half.linear(torch.ones(1, 3), half.pack(torch.ones(2, 3)), None).eq(3).all())
    except (AttributeError, RuntimeError):
        return False


def choose_matmul(setting: str, kernels: bool, last: str | None) -> str:
    """A resumed run keeps its `last` choice: a new measurement might choose one that rounds otherwise."""
    if setting == "onednn" and not has_onednn():
        raise InputError("This build of torch has no oneDNN. Set engine.matmul=auto.")
    if setting == "native" and not library():
        raise InputError("Burnish's C kernels need Linux and gcc. Set engine.matmul=auto.")
    if setting != "auto":
        return setting
    names = ("native",) * kernels + ("torch",) + ("onednn",) * has_onednn()
    return last if last in names else fastest_matmul(names)


@cache
def fastest_matmul(names: tuple[str, ...]) -> str:
    """The first, unless another is clearly faster on a miniature step.

    That step decodes too, on weights that outgrow a core's cache, unless the C kernels will do the decoding.
    """
    few, many, weight = torch.ones(12, 768), torch.ones(384, 768), torch.ones(1024, 768)
    layers = 0 if "native" in names else 16
    packed = {name: [MATMULS[name].pack(weight) for _ in range(layers)] for name in names}

    def seconds(name: str) -> float:
        start, linear = time.perf_counter(), MATMULS[name].linear
        for layer in packed[name]:
            linear(few, layer, None)
        linear(linear(many, weight, None), weight.T, None)
        return time.perf_counter() - start

    return clearly_fastest(names, seconds)


def clearly_fastest(names: tuple[str, ...], seconds: Callable[[str], float]) -> str:
    """A rival to the first must be a tenth faster in three rounds of four.

    They round differently, so a busy machine should choose as an idle one does. There a median often errs.
    """
    rivals: dict[str, list[float]] = {name: [] for name in names[1:]}
    for _ in range(_ROUNDS):
        first = seconds(names[0])
        for name in list(rivals):
            rivals[name].append(seconds(name) / first)
            if sum(ratio >= 0.9 for ratio in rivals[name]) > _ROUNDS // 4:
                del rivals[name]
        if not rivals:
            return names[0]
    return min(rivals, key=lambda name: statistics.median(rivals[name]))
