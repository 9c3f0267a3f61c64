"""Spreads all of a model's weights over the ranks, with FSDP2. Each rank owns some rows of each tensor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model.engines.base import TokenScores
from burnish.model.memory.allocator import return_freed_memory
from burnish.model.memory.hollow import is_hollow
from burnish.model.private_torch import without_forward_hooks
from burnish.ranks import Ranks


def local(tensor: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def own_rows(count: int, ranks: Ranks) -> slice:
    size = -(-count // ranks.size)
    return slice(min(size * ranks.rank, count), min(size * (ranks.rank + 1), count))


def rows_of(tensor: Tensor, ranks: Ranks) -> Tensor:
    """This rank's part of a tensor that was loaded whole, or in rows."""
    return vars(tensor)["own_rows"] if is_hollow(tensor) else tensor[own_rows(len(tensor), ranks)]


class _Root(nn.Module):
    """An engine calls the model's body and its head apart. FSDP wants one call around both."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], TokenScores]) -> list[Tensor]:
        return [field.clone() for field in work() if field is not None]  # FSDP does not trust a view


class Shards:
    def __init__(
        self,
        model: Any,
        layers: Sequence[nn.Module],
        device: torch.device,
        dtype: torch.dtype,
        ranks: Ranks,
        has_lora: bool,
    ) -> None:
        """Each of `layers` is gathered only while it computes, in `dtype`. The rest is gathered once.

        Under LoRA only the hollow weights are sharded, so each rank has the whole adapter.
        """
        from torch.distributed.device_mesh import init_device_mesh  # slow to import
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(device.type, (ranks.size,))
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        self._model, self._ranks = model, ranks
        self._modules: list[Any] = [*layers, _Root(model)]
        replicated = {weight for weight in model.parameters() if has_lora and not is_hollow(weight)}
        for weight in replicated:
            weight.data = weight.data.to(device)
        return_freed_memory()  # or the holes that gathered layers leave add up to the whole model
        for module in self._modules:
            for weight in module.parameters():
                if not is_sharded(weight) and is_hollow(weight):  # FSDP takes the rows from a whole tensor
                    weight.data = torch.empty(weight.shape, dtype=weight.dtype)
                    weight.data[own_rows(len(weight), ranks)] = vars(weight).pop("own_rows")
            fully_shard(module, mesh=mesh, mp_policy=precision, ignored_params=replicated)

    def run(self, work: Callable[[], TokenScores]) -> TokenScores:
        """One forward pass. All ranks must make one at once, and then all or none go backward."""
        scores = TokenScores(*self._modules[-1](work))
        if not torch.is_grad_enabled():
            self._modules[-1].reshard()
        return scores

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Every rank holds all weights and FSDP's hooks are off, so each can sample at its own pace."""
        try:
            for module in self._modules:
                module.unshard()
            with without_forward_hooks(self._modules):
                yield
        finally:
            for module in self._modules:
                module.reshard()

    def collect(self, everywhere: bool = False) -> dict[str, Tensor]:
        """All weights, on the CPU of the first rank or of each. Tied ones stay tied."""
        state = self._model.state_dict(keep_vars=True)
        collected: dict[int, Tensor] = {}
        for key, tensor in {id(tensor): tensor.detach() for tensor in state.values()}.items():
            full = tensor.full_tensor() if is_sharded(tensor) else tensor
            collected[key] = torch.zeros(0) if self._ranks.rank and not everywhere else full.cpu()
        return {name: collected[id(tensor)] for name, tensor in state.items()}
