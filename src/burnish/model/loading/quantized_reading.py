"""Has transformers quantise a model's linear layers as it reads them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import nn
from transformers import BitsAndBytesConfig, modeling_utils
from transformers.pytorch_utils import Conv1D

from burnish.errors import InputError
from burnish.model.kernels.quantized import is_packed
from burnish.model.loading.adapter_files import find_file
from burnish.model.loading.published import language_model, skeleton
from burnish.model.loading.quantization import Quantization, dequantizing_config
from burnish.model.loading.targets import has_experts, router_modules
from burnish.model.memory.allocator import returning_freed_memory


def reading_options(
    config: Any, kind: Any, dtype: torch.dtype, quantization: Quantization | None
) -> dict[str, Any]:
    """Arguments of `kind.from_pretrained`, which then quantises each tensor before it reads the next."""
    if not quantization:
        dequantizing = dequantizing_config(config)
        return {"dtype": dtype} | ({"quantization_config": dequantizing} if dequantizing else {})
    # On the CPU even if there is a GPU, so that an export finds the very codes that training had.
    options = {"dtype": dtype, "device_map": {"": "cpu"}}
    if Quantization.of(config):
        return options
    kept = _kept_layers(skeleton(kind, config))
    settings = BitsAndBytesConfig(**quantization.settings, llm_int8_skip_modules=kept)
    return options | {"dtype": _reading_dtype(config, dtype), "quantization_config": settings}


def check_experts(name: str, revision: str | None, config: Any, kind: Any) -> None:
    """transformers stacks the codes of quantised experts as if they were values, and drops their scales."""
    if not Quantization.of(config) or not has_experts(skeleton(kind, config)):
        return
    keys = []
    if index := find_file(name, "model.safetensors.index.json", revision):
        keys = json.loads(index.read_bytes())["weight_map"]
    elif path := find_file(name, "model.safetensors", revision):
        with safe_open(path, "pt") as file:
            keys = file.keys()
    if any(re.search(r"\.experts\..*\.(absmax|SCB)$", key) for key in keys):
        raise InputError(
            f"The experts of {name} are quantised one by one, which transformers cannot read now that it "
            "fuses them. Use the 16-bit model that it was made from."
        )


@contextmanager
def one_tensor_at_a_time() -> Iterator[None]:
    """In here, nothing stays in memory of a weight that has been read and quantised.

    transformers maps its files, and has no option not to. All of their pages would stay until it is done.
    """

    def unmapped(*args: Any, **options: Any) -> Any:
        return safe_open(*args, **options | {"backend": "pread"})

    with patch.object(modeling_utils, "safe_open", unmapped, create=True), returning_freed_memory():
        yield


def layers_to_quantize(model: Any) -> list[nn.Module]:
    """Only the language model's, and the same ones in whichever class holds it.

    A router's rounding would change which experts are chosen, and Mamba reads the weight of dt_proj directly.
    """
    inner = set(language_model(model).modules()) - {model.get_output_embeddings(), *router_modules(model)}
    kept = {"dt_proj", *(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    return [
        layer
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and layer in inner and kept.isdisjoint(name.split("."))
    ]


def _kept_layers(model: Any) -> list[str]:
    chosen = set(layers_to_quantize(model))
    linear = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D))
    return [name for name, layer in linear if layer not in chosen]


def _reading_dtype(config: Any, dtype: torch.dtype) -> torch.dtype:
    """Weights are quantised from the values in their files, so that no code depends on the run's precision.

    Of a bf16 weight, fp16 rounds only values that are too small to have a code.
    """
    stored: torch.dtype = config.dtype or config.get_text_config().dtype or torch.float32
    return dtype if dtype == torch.float32 or stored == torch.bfloat16 else stored


def cast_plain_weights(model: Any, dtype: torch.dtype) -> None:
    """As if the model had been read in `dtype`. From a 4-bit checkpoint, transformers casts no weight."""
    in_fp32 = model._get_dtype_plan(dtype)
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not is_packed(weight):
            is_kept = any(re.search(pattern, name) for pattern in in_fp32)
            weight.data = weight.data.to(torch.float32 if is_kept else dtype)
