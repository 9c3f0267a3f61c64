"""AdamW with clipping, over all ranks, which never lets a non-finite gradient reach the weights."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.config.schema import OptimizerConfig
from burnish.errors import InputError
from burnish.model.memory.shards import is_sharded, local, own_rows
from burnish.ranks import ALONE, Ranks


class Optimizer:
    """Where the weights are sharded, each rank updates its own rows and keeps the state of those alone."""

    def __init__(
        self,
        parameters: dict[str, Tensor],
        settings: OptimizerConfig,
        ranks: Ranks = ALONE,
        embeddings: Iterable[Tensor] = (),
    ) -> None:
        self._parameters, self._max_norm, self._ranks = parameters, settings.max_grad_norm, ranks
        self._own = {name: local(parameter) for name, parameter in parameters.items()}
        self._is_sharded = any(map(is_sharded, parameters.values()))
        matrices = [p for p in self._own.values() if p.ndim > 1]
        vectors = [p for p in self._own.values() if p.ndim <= 1]  # norms and biases do not decay
        kind: Callable[..., torch.optim.Optimizer] = partial(torch.optim.AdamW, fused=True)
        if settings.name == "adamw_8bit":
            from burnish.learner.adamw_8bit import AdamW8bit  # it needs an extra

            kind = partial(AdamW8bit, embeddings=embeddings)
        self.adamw = kind(
            [
                {"params": matrices, "weight_decay": settings.weight_decay},
                {"params": vectors, "weight_decay": 0},
            ],
            betas=settings.betas,
            eps=settings.eps,
        )

    def step(self, rate: float) -> float:
        """Apply the gradient and clear it. Returns its norm before clipping; if not finite, nothing moved."""
        norm = torch.nn.utils.get_total_norm(self._summed_gradients())
        if self._is_sharded:
            self._ranks.add_up(norm.square_())
            norm.sqrt_()
        if math.isfinite(norm):
            torch.nn.utils.clip_grads_with_norm_(self._own.values(), self._max_norm or math.inf, norm)
            for group in self.adamw.param_groups:
                group["lr"] = rate
            self.adamw.step()
        return self.skip(norm.item())

    def skip(self, norm: float = math.nan) -> float:
        """Clear the gradient."""
        for parameter in (*self._parameters.values(), *self._own.values()):
            parameter.grad = None
        return norm

    def save(self, folder: Path) -> None:
        """All ranks call it. Not in torch's own distributed format, which is unpickled on loading."""
        rank, size = self._ranks.rank, self._ranks.size
        state = {
            f"{name}/{key}": torch.as_tensor(value)
            for name, tensor in self._own.items()
            for key, value in self.adamw.state.get(tensor, {}).items()
        }
        if self._is_sharded or not rank:
            save_file(state, folder / f"optimizer{f'-{rank:05}-of-{size:05}' * self._is_sharded}.safetensors")

    def load(self, folder: Path, ignored: tuple[str, ...] = ()) -> None:
        """Take this rank's rows, from however many ranks wrote them. Names that begin with one of `ignored`
        are passed over.
        """
        with ExitStack() as stack:
            files = [
                stack.enter_context(safe_open(path, "pt", backend="pread"))
                for path in sorted(folder.glob("optimizer*.safetensors"))
            ]
            keys = [key for key in files[0].keys() if not key.startswith(ignored)]  # noqa: SIM118
            stored = {key.rpartition("/")[0] for key in keys}
            for name in sorted(stored ^ self._own.keys()) if stored else ():
                raise InputError(
                    f"{folder} trained other weights than are to train now, such as {name}. Freeze the same "
                    "weights as when the run began, or set a new output."
                )
            for key in keys:
                name, _, part = key.rpartition("/")
                tensor, rows = self._own[name], slice(None)
                if self._is_sharded and self._parameters[name].ndim:
                    rows = own_rows(len(self._parameters[name]), self._ranks)
                value = _read_rows(files, key, rows)
                self.adamw.state[tensor][part] = value.to(tensor.device, copy=True)

    def _summed_gradients(self) -> list[Tensor]:
        """A skipped backward pass is a gradient of 0: momentum carries on."""
        gradients = []
        for name, tensor in self._own.items():
            gradient = self._parameters[name].grad
            tensor.grad = torch.zeros_like(tensor) if gradient is None else local(gradient)
            gradients.append(tensor.grad)
        if self._is_sharded:
            for gradient in gradients:
                gradient.mul_(self._ranks.size)  # FSDP has taken their mean
        elif self._ranks.size > 1:
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            self._ranks.add_up(flat)
            for gradient, total in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(total.view_as(gradient))
        return gradients


def _read_rows(files: list[Any], key: str, rows: slice) -> Tensor:
    """Of a tensor that is cut among the files. Only those that hold some of the rows are read."""
    if len(files) == 1 or not files[0].get_slice(key).get_shape():
        value: Tensor = files[0].get_tensor(key)
        return value[rows] if value.ndim else value
    ends = list(accumulate(file.get_slice(key).get_shape()[0] for file in files))
    start, stop, _ = rows.indices(ends[-1])
    pieces = [
        file.get_tensor(key)[max(start - begin, 0) : stop - begin]
        for file, (begin, end) in zip(files, pairwise([0, *ends]), strict=True)
        if begin < stop and start < end
    ]
    return torch.cat(pieces) if pieces else files[0].get_tensor(key)[:0]
