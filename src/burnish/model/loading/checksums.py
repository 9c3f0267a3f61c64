"""Tells whether a model in memory has the same weights as before, or as its files."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import cached_file

from burnish.model.kernels.quantized import QuantizedWeight, is_packed
from burnish.model.loading.quantization import Quantization
from burnish.model.loading.quantized_layers import quantize_like, quantized_layers, stored_shape
from burnish.ranks import Ranks

_CHUNK = 2**20
# What users and trainers set on a config, with no bearing on what the model computes.
_INCIDENTAL = re.compile(
    r"_.*|.*dtype|.*_token_id|use_cache|architectures|transformers_version|output_.*"
    r"|quantization_config"  # it has one, but the weights show that
)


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


def fingerprint(model: Any, with_new_adapter: bool = True) -> str:
    """The same in any precision that holds the weights, and for any new adapter of one shape."""
    is_new = is_untrained(model)
    parts = [
        (base_name(name), p.numel(), 0 if is_new and ".lora_" in name else _checksum(p))
        for name, p in (*model.named_parameters(), *_scales(model).items())
        if with_new_adapter or not (is_new and ".lora_" in name)
    ]
    return hashlib.sha256(repr(sorted(parts)).encode()).hexdigest()[:16]


@torch.no_grad()
def take_first_ranks_weights(model: Any, ranks: Ranks, is_wanted: Callable[[str], bool]) -> None:
    """For weights that each process has drawn at random, such as those of a new adapter."""
    own = {name: p for name, p in model.named_parameters() if ranks.size > 1 and is_wanted(name)}
    first, *others = ranks.gather(lambda: {name: _checksum(p) for name, p in own.items()})
    if any(sums.keys() != first.keys() for sums in others):
        return  # the fingerprints will tell
    differing = [name for name in first if any(sums[name] != first[name] for sums in others)]
    values = ranks.on_main(lambda: {name: own[name].detach().cpu() for name in differing})
    for name, value in values.items():
        own[name].copy_(value)


def published_config(name: str) -> Any:
    """The config in the files that a model was loaded from, if they are at hand."""
    try:
        return AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError, TypeError):
        return None


def matches_its_files(
    model: Any, may_be_rounded: bool, may_be_resized: bool = False, may_be_quantized: bool = False
) -> str | None:
    """The name that the model was loaded by, if loading that again would give the same base model.

    With `may_be_rounded`, it is enough that loading it in the model's precision would.
    With `may_be_quantized`, it is enough that quantising it as the model was would.
    With `may_be_resized`, embeddings of another size are passed over, since a saved adapter brings them.
    """
    name = model.name_or_path
    published = published_config(name)
    if published is None:
        return None
    theirs, ours, resized = _settings(published), _settings(model.config), set[int]()
    if may_be_resized and theirs.pop("vocab_size", None) != ours.pop("vocab_size", None):
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        resized = {id(parameter) for layer in layers for parameter in layer.parameters()}
    if theirs != ours:
        return None
    folder = Path(cached_file(name, "config.json", local_files_only=True)).parent
    own = {base_name(key): p for key, p in model.named_parameters() if not is_adapter_weight(key)}
    dtypes = {p.dtype for p in own.values() if not is_packed(p)} if may_be_rounded else {torch.float32}
    layers_by_shape = {stored_shape(layer): layer for _, layer in quantized_layers(model)}
    if Quantization.of(published):
        own |= {base_name(key): scales for key, scales in _scales(model).items()}
        dtypes.add(torch.float32)
    elif layers_by_shape and not may_be_quantized:
        return None
    stored: dict[str, set[int]] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                forms = [file.get_tensor(key).to(dtype) for dtype in dtypes]
                if layer := layers_by_shape.get(tuple(forms[0].shape)):
                    forms += [quantize_like(layer, form) for form in forms if may_be_quantized]
                stored[key] = set(map(_checksum, forms))
    renamed = set().union(*(sums for key, sums in stored.items() if key not in own))  # by transformers
    for key, weight in own.items():
        if id(weight) not in resized and not _is_among(weight, stored.get(key, renamed)):
            return None
    return str(folder.resolve()) if Path(name).is_dir() else str(name)


def _is_among(weight: Tensor, sums: set[int]) -> bool:
    """transformers stacks the experts' matrices as it reads them, and joins each one's gate to its up."""
    if _checksum(weight) in sums:
        return True
    return weight.ndim == 3 and any(
        all(_checksum(part) in sums for expert in weight for part in expert.chunk(parts)) for parts in (1, 2)
    )


def _scales(model: Any) -> dict[str, Tensor]:
    """Those of quantised layers are no parameters."""
    return {f"{name}.scales": QuantizedWeight(layer).scales for name, layer in quantized_layers(model)}


def _settings(config: Any) -> dict[str, Any]:
    return {k: v for k, v in config.get_text_config().to_dict().items() if not _INCIDENTAL.fullmatch(k)}


def _checksum(tensor: Tensor) -> int:
    """The bit patterns, weighted by their places and summed as integers, which is exact on any device."""
    places = torch.arange(1, min(tensor.numel(), _CHUNK) + 1, device=tensor.device)
    chunks = tensor.detach().flatten().split(_CHUNK)
    sums = [(chunk.float().view(torch.int32) * places[: len(chunk)]).sum() for chunk in chunks]
    return hash((tensor.numel(), *torch.stack(sums).tolist()))
