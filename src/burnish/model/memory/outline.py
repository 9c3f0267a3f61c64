"""A model's sizes in bytes, from its config. No weight is loaded."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from burnish.config.schema import EngineConfig, LoraConfig
from burnish.errors import InputError
from burnish.model.engines.base import Unsupported
from burnish.model.engines.fast import FastEngine
from burnish.model.engines.plain import PlainEngine
from burnish.model.kernels.native.library import library
from burnish.model.loading.adapters import with_adapter
from burnish.model.loading.lora import add_lora
from burnish.model.loading.published import causal_class, skeleton
from burnish.model.loading.quantized_reading import layers_to_quantize
from burnish.model.loading.source import Source, loading
from burnish.model.loading.towers import set_towers_aside
from burnish.model.memory.footprint import measure_footprint
from burnish.model.memory.hollow import hollow_out, shapes_only
from burnish.model.memory.plan import Footprint
from burnish.model.memory.recompute import find_layers

# A code, and for 4 bits the fp32 scale of a block of 64.
_CODE_BYTES = {"int8": 1.0, "nf4": 0.5 + 4 / 64, "fp4": 0.5 + 4 / 64}


@dataclass(frozen=True)
class Outline:
    footprint: Footprint
    is_fast: bool  # as far as can be told without the probe
    layers: list[nn.Module]  # those that can be recomputed
    frozen: float
    towers: int  # of a multimodal model. They stay in the host's memory
    trained_tables: int  # the embeddings and the head, if they train
    quantizable: int  # a count of weights
    itemsize: int  # of a base weight, and of the residual stream
    vocabulary: int
    hidden: int

    def quantized(self, kind: str) -> "Outline":
        frozen = self.frozen - self.quantizable * (self.itemsize - _CODE_BYTES[kind])
        return replace(self, frozen=frozen, footprint=replace(self.footprint, sampler_copy=0))


def outline(
    source: Source, lora: LoraConfig | None, device: torch.device, dtype: torch.dtype, settings: EngineConfig
) -> Outline:
    """The `device` need not be in this machine."""
    if not (kind := causal_class(source.config)):
        raise InputError(f"{source.base} is not a causal language model. Check 'model'.")
    stored = dtype if lora else torch.float32
    kernels = library() if settings.fast and settings.kernels and device.type == "cpu" else None
    with loading(source.adapter or source.base):
        causal_lm = skeleton(kind, source.config).to(stored).requires_grad_()
        quantizable = sum(layer.get_parameter("weight").numel() for layer in layers_to_quantize(causal_lm))
        vocabulary, hidden = causal_lm.get_output_embeddings().weight.shape
        model = (_with_lora(causal_lm, source, lora) if lora else causal_lm).eval()
        hollow_out(model)
        whole = sum(weight.nbytes for weight in model.parameters())
        with shapes_only():
            set_towers_aside(causal_lm)
            footprint = None
            with suppress(Unsupported):
                if settings.fast:
                    engine = FastEngine(causal_lm, dtype, "torch", kernels)
                    footprint = measure_footprint(model, engine, device, dtype)
            is_fast = bool(footprint)
            footprint = footprint or measure_footprint(model, PlainEngine(causal_lm, dtype), device, dtype)
    weights = sum(weight.nbytes for weight in model.parameters())
    tables = {causal_lm.get_output_embeddings().weight}
    tables |= {layer.weight for layer in causal_lm.modules() if isinstance(layer, nn.Embedding)}
    return Outline(
        footprint=footprint,
        is_fast=is_fast,
        layers=find_layers(causal_lm),
        frozen=weights - footprint.trained,
        towers=whole - weights,
        trained_tables=sum(weight.nbytes for weight in tables if weight.requires_grad),
        quantizable=quantizable,
        itemsize=stored.itemsize,
        vocabulary=vocabulary,
        hidden=hidden,
    )


def _with_lora(model: Any, source: Source, lora: LoraConfig) -> Any:
    """Trainable tokens are left out. They weigh next to nothing, and peft would read their rows."""
    with torch.device("meta"):
        if not source.stored:
            return add_lora(model, lora.model_copy(update={"tokens": None}), None)
        settings = source.stored.trainable_settings()
        settings.init_lora_weights, settings.trainable_token_indices = True, None
        return with_adapter(model, settings)
