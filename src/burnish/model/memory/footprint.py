"""Measures what a model needs beside its weights, by running it on a few tokens."""

from functools import partial
from typing import Any

import peft
import torch

from burnish.model.engines.base import Engine
from burnish.model.engines.fast import FastEngine
from burnish.model.kernels.experts import merged_bytes
from burnish.model.memory.budget import activation_bytes, cache_bytes
from burnish.model.memory.plan import Footprint
from burnish.model.mixers.attention import key_copies
from burnish.model.mixers.scan import CHUNK


def measure_footprint(
    model: Any, engine: Engine, device: torch.device, dtype: torch.dtype, shards: int = 1
) -> Footprint:
    """Before the weights are divided into so many `shards`. The model need not be on the `device` yet."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    has_lora = isinstance(model, peft.PeftModel)
    fast = engine if isinstance(engine, FastEngine) else None
    cache, state = fast.past_bytes() if fast else (cache_bytes(model.config, dtype), 0)
    is_paged = fast and fast.kernels
    has_kernel = is_paged and not _needs_torch_attention(model)
    fast = fast if shards == 1 else None
    whole = (shards > 1) * dtype.itemsize * sum(parameter.numel() for parameter in trained)
    with engine.active():
        activations = activation_bytes(partial(engine.score, temperature=1.0))
    return Footprint(
        activations=activations + state / CHUNK,
        cache=cache * 4 // dtype.itemsize if is_paged else cache,  # the C kernel's pages are in fp32
        attended=0 if has_kernel else cache * key_copies(model.config, device),
        prefix=cache * (1 + 8 / dtype.itemsize),
        trained=sum(parameter.nbytes for parameter in trained) // (1 if has_lora else shards),
        sampler_copy=fast.copy_bytes(device) if fast else 0,
        kept_copy=2 / dtype.itemsize * (has_lora and device.type == "cpu"),
        merged_experts=merged_bytes(model, fast.experts if fast else ()),
        gathered_to_sample=whole,
        gathered_to_train=3 * whole * (not engine.shares_prefixes),
        state=state,
    )


def _needs_torch_attention(model: Any) -> bool:
    """The C kernel, which copies no keys, takes neither sinks nor soft-capping."""
    names = "sinks", "attn_logit_softcapping"
    return any(getattr(layer, name, None) is not None for layer in model.modules() for name in names)
