"""The weights that train: their frozen reference, and writing and reading them."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

from burnish.model.loading.adapters import load_adapter
from burnish.model.loading.models import add_stop_ids, save_model, saved_weights
from burnish.model.loading.own_rows import keeping_own_rows, save_in_parts
from burnish.model.loading.towers import tower_prefixes, with_towers
from burnish.model.memory.shards import Shards, local, rows_of
from burnish.ranks import ALONE, Ranks


class Weights:
    def __init__(
        self, model: Any, ranks: Ranks = ALONE, shards: Shards | None = None, is_never_whole: bool = False
    ) -> None:
        """`shards` are those of the weights that train."""
        self._model, self._ranks, self._shards, self._is_never_whole = model, ranks, shards, is_never_whole
        self.has_lora = isinstance(model, peft.PeftModel)
        self._causal_lm = model.get_base_model() if self.has_lora else model
        self.parameters: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self.tower_prefixes = tower_prefixes(model)  # earlier versions kept optimizer state for these
        self._trained: list[Tensor] = []  # set aside while the reference is in use
        self._reference: list[Tensor] | None = None
        self.is_reference = False

    def add_stop_ids(self, ids: Iterable[int]) -> None:
        """So that the model, and what is saved of it, stops wherever it stopped in training."""
        add_stop_ids(self._causal_lm, ids)

    @property
    def embeddings(self) -> list[Tensor]:
        return [layer.weight for layer in self._model.modules() if isinstance(layer, torch.nn.Embedding)]

    @property
    def has_reference(self) -> bool:
        return self._reference is not None

    def freeze_reference(self) -> None:
        """Keep the weights as they are now. Under LoRA that is a copy of the adapter alone."""
        self._reference = [local(parameter).detach().clone() for parameter in self.parameters.values()]

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Compute with the frozen weights, and without gradients."""
        assert self._reference is not None, "freeze_reference comes first"
        if self._shards:  # FSDP reads the memory that it was given, so the contents change places
            enter = leave = partial(_exchange, list(map(local, self.parameters.values())), self._reference)
        else:
            self.leave_reference()
            self._trained = [p.data for p in self.parameters.values()]  # a callback may have replaced them
            enter, leave = partial(self._use, self._reference), partial(self._use, self._trained)
        with torch.no_grad():
            enter()
            try:
                self.is_reference = True
                yield
            finally:
                self.is_reference = False
                leave()

    def gathered(self) -> AbstractContextManager[None]:
        """In here each rank has all the weights, and may compute by itself without gradients."""
        return self._shards.whole() if self._shards else nullcontext()

    def collect(self, everywhere: bool = False) -> dict[str, Tensor] | None:
        """Sharded weights, whole, as `save` needs them. All ranks must call it."""
        if self._shards:
            return self._shards.collect(everywhere)
        self.leave_reference()
        return None

    def leave_reference(self) -> None:
        """A signal may have broken into `as_reference` just as it put the trained weights back."""
        pairs = zip(self.parameters.values(), self._reference or (), strict=False)
        if self._trained and any(parameter.data_ptr() == frozen.data_ptr() for parameter, frozen in pairs):
            self._use(self._trained)

    def write(self, folder: Path) -> None:
        """As `save`, for all ranks to call."""
        if self._is_never_whole and not self.has_lora:
            save_in_parts(self._model, folder, self._ranks)
        else:
            self._ranks.on_main(partial(self.save, folder, self.collect()))

    def write_for_servers(self, folder: Path, dtype: torch.dtype) -> None:
        """vLLM on a CPU keeps a packed copy of a tied head, and reloads that only under the head's name. Its
        Gemma 2 has no head, and refuses one.
        """
        if self.has_lora:
            self.write(folder)
        else:
            repeats_tied = self._model.device.type == "cpu" and self._model.config.model_type != "gemma2"
            save_in_parts(self._model, folder, self._ranks, dtype, repeats_tied)

    def save(self, folder: Path, collected: dict[str, Tensor] | None = None) -> None:
        """Write an adapter that `peft` loads, or a model that `transformers` loads."""
        with with_towers(self._model):
            save_model(self._model, folder, collected)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Take the trained weights from a folder that `save` wrote, on any number of ranks."""
        if self.has_lora:
            with with_towers(self._model):
                load_adapter(self._model, folder)
            return
        with keeping_own_rows(self._ranks) if self._is_never_whole else nullcontext():
            state = saved_weights(folder, self._model)
        if not self._shards:
            with with_towers(self._model):
                self._model.load_state_dict(state)
        for name, parameter in self.parameters.items() if self._shards else ():
            local(parameter).copy_(rows_of(state[name], self._ranks))

    def _use(self, weights: list[Tensor]) -> None:
        for parameter, tensor in zip(self.parameters.values(), weights, strict=True):
            parameter.data = tensor


def _exchange(first: list[Tensor], second: list[Tensor]) -> None:
    for one, other in zip(first, second, strict=True):
        held = one.clone()
        one.copy_(other)
        other.copy_(held)
