"""Reads a stored LoRA adapter, from a folder or the hub, and says what model it needs."""

import copy
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers.utils import cached_file, find_adapter_config_file

from burnish.errors import InputError
from burnish.model.loading.published import (
    causal_class,
    embedding_paths,
    published_class,
    published_paths,
    skeleton,
)

WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"
# What peft, torch.compile, DDP and FSDP add to a weight's name. None of it says where the weight belongs.
_WRAPPERS = re.compile(
    r"^(base_model\.model\.|module\.|_orig_mod\.)+"
    r"|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|modules_to_save)\."
    r"|\.default\b"
)


@dataclass(frozen=True)
class Adapter:
    name: str  # as the user gave it
    folder: Path
    settings: Any  # peft's LoraConfig
    tensors: dict[str, Tensor] = field(repr=False)  # by their names in the base model

    def model_class(self, config: Any) -> Any:
        """The published class if the adapter was made on that, and otherwise the causal one."""
        causal = causal_class(config)
        paths = published_paths(skeleton(causal, config), config)
        moved = tuple(f"{new}." for old, new in paths.items() if new != old)
        return published_class(config) if any(key.startswith(moved) for key in self.tensors) else causal

    def vocabulary(self, config: Any) -> int:
        """The number of embeddings that it was trained with. `config` is its base model's."""
        layers = tuple(f"{path}." for path in embedding_paths(skeleton(self.model_class(config), config)))
        for key, tensor in self.tensors.items():
            if key.startswith(layers) and key.endswith(".weight") and ".lora_" not in key:
                return len(tensor)
        last = max(trainable_tokens(self.settings), default=0)
        return int(max(config.get_text_config().vocab_size, last + 1))

    def trainable_settings(self) -> Any:
        settings = copy.deepcopy(self.settings)  # peft changes the ones that it is given
        settings.inference_mode = False
        return settings


def trainable_tokens(settings: Any) -> set[int]:
    """The ids whose rows an adapter trains, in any layer."""
    ids = settings.trainable_token_indices or []
    return set().union(*ids.values()) if isinstance(ids, dict) else set(ids)


def find_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """A file of a model folder or a hub repository, if it has one of that name."""
    found = cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def open_adapter(name: str, has_weights: bool = True) -> Adapter | None:
    """None if `name` is not an adapter. Without `has_weights`, only its settings are read."""
    if not (path := find_adapter_config_file(name)):
        return None
    if (kind := json.loads(Path(path).read_bytes())["peft_type"]) != "LORA":
        raise InputError(f"{name} is a {kind} adapter. Merge it first, or use a LoRA one.")
    folder = Path(path).parent
    settings = peft.LoraConfig.from_pretrained(str(folder))
    if settings.alora_invocation_tokens:
        raise InputError(
            f"{name} is an activated LoRA, which applies only after its alora_invocation_tokens. "
            "Use an adapter that applies to every token."
        )
    if not has_weights:
        return Adapter(name, folder, settings, {})
    if not any(find_file(name, file) for file in WEIGHT_FILES):
        raise InputError(f"{name} has an adapter_config.json but no {' or '.join(WEIGHT_FILES)}. Restore it.")
    return Adapter(name, folder, settings, read_tensors(folder))


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """peft reads a .bin file with `weights_only`, so nothing in it runs."""
    tensors: dict[str, Tensor] = {}
    for stored, tensor in peft.load_peft_weights(str(folder), device="cpu").items():
        key = _WRAPPERS.sub("", stored)
        if key in tensors and not torch.equal(tensors[key], tensor):
            raise InputError(f"The adapter in {folder} holds two values for {key}. Save it again with peft.")
        tensors[key] = tensor.clone()  # or it keeps the file mapped, which Windows then cannot replace
    return tensors
