"""The model under training: its weights, its reference, and the engine that computes with them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig

from burnish.config.schema import EngineConfig
from burnish.errors import InputError
from burnish.model.loading import context_length, load_weights
from burnish.model.matmul import PRODUCTS, fastest_product, has_onednn
from burnish.model.probe import choose_engine
from burnish.model.tree import Example, split_groups, split_passes


class Policy:
    """Sampling and training read the same tensors, so there is nothing to keep in step."""

    def __init__(
        self, model: Any, dtype: torch.dtype, settings: EngineConfig, last_matmul: str | None = None
    ) -> None:
        """A resumed run gives `last_matmul`: a new measurement might choose one that rounds otherwise."""
        self.model, self.dtype = model, dtype
        self.device: torch.device = model.device
        self.parameters: dict[str, Tensor] = {
            name: p for name, p in model.named_parameters() if p.requires_grad
        }
        self.has_lora = isinstance(model, peft.PeftModel)
        on_cpu = self.device.type == "cpu"
        self.tokens_per_pass = settings.tokens_per_pass or (1024 if on_cpu else 4096)
        self.decode_rows = settings.decode_rows or (64 if on_cpu else 256)
        self.matmul = _choose_matmul(settings, on_cpu and dtype == torch.float32, last_matmul)
        causal_lm = model.get_base_model() if self.has_lora else model
        self.engine, self.fallback_reason = choose_engine(causal_lm, dtype, self.matmul, settings.fast)
        self.context_length = context_length(causal_lm.config)
        self._reference: list[Tensor] | None = None
        # Kept aside and written by us: save_pretrained refuses many published ones, and peft writes none.
        self._generation, causal_lm.generation_config = causal_lm.generation_config, GenerationConfig()

    @property
    def stop_ids(self) -> list[int]:
        """The stop tokens of the generation config that is saved with the weights."""
        ids = self._generation.eos_token_id
        return [ids] if isinstance(ids, int) else list(ids or ())

    def add_stop_ids(self, ids: Iterable[int]) -> None:
        """So that the saved model stops wherever it stopped in training."""
        if added := sorted(set(ids) - set(self.stop_ids)):
            self._generation.eos_token_id = self.stop_ids + added

    def facts(self) -> dict[str, str]:
        """What the automatic settings came to."""
        return {
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            "path": "fast" if self.engine.shares_prefixes else "plain",
            "matmul": self.matmul,
        }

    def passes(self, examples: Sequence[Example]) -> list[list[int]]:
        """The examples' indices, cut into passes that fit in memory."""
        return split_passes(examples, self.tokens_per_pass, self.engine.shares_prefixes)

    def whole_passes(self, groups: Sequence[Sequence[Example]]) -> list[list[int]]:
        """The same for groups of examples that must be computed together."""
        return split_groups(groups, self.tokens_per_pass, self.engine.shares_prefixes)

    def synchronize(self) -> None:
        """Wait for the device, so that a clock shows where the time went."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def freeze_reference(self) -> None:
        """Keep the weights as they are now. Under LoRA that is a copy of the adapter alone."""
        self._reference = [parameter.detach().clone() for parameter in self.parameters.values()]

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Compute with the frozen weights, and without gradients."""
        assert self._reference is not None, "freeze_reference comes first"
        parameters = list(self.parameters.values())
        current = [parameter.data for parameter in parameters]
        try:
            for parameter, frozen in zip(parameters, self._reference, strict=True):
                parameter.data = frozen
            with torch.no_grad():
                yield
        finally:
            for parameter, weights in zip(parameters, current, strict=True):
                parameter.data = weights

    def save(self, folder: Path) -> None:
        """Write an adapter that `peft` loads, or a model that `transformers` loads."""
        if self.has_lora:
            # Left to itself, peft asks the hub whether the vocabulary has changed.
            self.model.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # a model card with nothing filled in
        else:
            self.model.save_pretrained(folder)
        self._generation.to_json_file(folder / "generation_config.json")

    def load(self, folder: Path) -> None:
        """Take the trained weights from a folder that `save` wrote."""
        if self.has_lora:
            peft.set_peft_model_state_dict(self.model, load_file(folder / "adapter_model.safetensors"))
        else:
            self.model.load_state_dict(load_weights(str(folder), torch.float32).state_dict())


def _choose_matmul(settings: EngineConfig, applies: bool, last: str | None) -> str:
    if not applies or not settings.fast:
        return "torch"
    if settings.matmul == "onednn" and not has_onednn():
        raise InputError("This build of torch has no oneDNN. Set engine.matmul=auto.")
    if settings.matmul != "auto":
        return settings.matmul
    return last if last in PRODUCTS and has_onednn() else fastest_product()
