"""Tells whether a model in memory has the same weights as before, or as its files."""

import hashlib
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import cached_file

_CHUNK = 2**24
# What users and trainers set on a config, with no bearing on what the model computes.
_INCIDENTAL = re.compile(r"_.*|.*dtype|.*_token_id|use_cache|architectures|transformers_version|output_.*")


def is_adapter_weight(name: str) -> bool:
    return "default" in name.split(".")


def base_name(name: str) -> str:
    """A weight's name before peft wrapped its layer."""
    return re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.)", "", name)


def is_untrained(model: Any) -> bool:
    """Whether its LoRA adapter still adds nothing."""
    return not any(
        p.any() for name, p in model.named_parameters() if ".lora_B." in name or "embedding_A" in name
    )


def fingerprint(model: Any) -> str:
    """The same in any precision that holds the weights, and for any new adapter of one shape."""
    is_new = is_untrained(model)
    parts = [
        (base_name(name), p.numel(), 0 if is_new and ".lora_" in name else _checksum(p))
        for name, p in model.named_parameters()
    ]
    return hashlib.sha256(repr(sorted(parts)).encode()).hexdigest()[:16]


def published_config(name: str) -> Any:
    """The config in the files that a model was loaded from, if they are at hand."""
    try:
        return AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError, TypeError):
        return None


def matches_its_files(model: Any) -> str | None:
    """The name that the model was loaded by, if loading that again would give the same base model."""
    name = model.name_or_path
    published = published_config(name)
    if published is None or _settings(published) != _settings(model.config):
        return None
    folder = Path(cached_file(name, "config.json", local_files_only=True)).parent
    own = [p for key, p in model.named_parameters() if not is_adapter_weight(key)]
    stored = set()  # without names, which transformers changes as it loads
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for tensor in map(file.get_tensor, file.keys()):
                stored |= {(tensor.numel(), _checksum(tensor.to(dtype))) for dtype in {p.dtype for p in own}}
    if not all((parameter.numel(), _checksum(parameter)) in stored for parameter in own):
        return None
    return str(folder.resolve()) if Path(name).is_dir() else str(name)


def _settings(config: Any) -> dict[str, Any]:
    return {k: v for k, v in config.get_text_config().to_dict().items() if not _INCIDENTAL.fullmatch(k)}


def _checksum(tensor: Tensor) -> int:
    """The sum of the bit patterns, which is exact on any device."""
    chunks = tensor.detach().flatten().split(_CHUNK)
    return sum(int(chunk.float().view(torch.int32).sum(dtype=torch.int64)) for chunk in chunks)
