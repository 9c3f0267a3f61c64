"""Finds a model's quantised layers, and turns them back into plain ones."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.model.kernels.quantized import QuantizedWeight, is_quantized


def quantized_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, layer) for name, layer in model.named_modules() if is_quantized(layer))


def stored_shape(layer: Any) -> tuple[int, int]:
    """That of a quantised layer's weight before it was quantised."""
    shape = layer.out_features, layer.in_features
    return shape[::-1] if _is_transposed(layer) else shape


def quantize_like(layer: Any, weight: Tensor) -> Tensor:
    """The codes that `layer` would hold, if it had been loaded from `weight`."""
    own, values = layer.weight, weight.T if _is_transposed(layer) else weight
    settings = {
        key: vars(own)[key] for key in vars(own).keys() & {"blocksize", "quant_type", "quant_storage"}
    }
    codes: Tensor = type(own)(values, requires_grad=False, **settings).to(own.device).data
    return codes


def dequantize_model(model: Any, dtype: torch.dtype) -> None:
    """In place. transformers' own method rounds to the precision of loading, and keeps no Conv1D."""
    if not (quantizer := getattr(model, "hf_quantizer", None)):
        return
    for name, layer in list(quantized_layers(model)):
        weight = QuantizedWeight(layer).dequantize(dtype)
        model.set_submodule(name, _plain(layer, weight.T.contiguous() if _is_transposed(layer) else weight))
    quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False


def restore_skipped_layers(model: nn.Module) -> None:
    """A checkpoint lists the layers that it leaves in 16 bits, by names that may be another class's or an
    earlier version's. transformers then puts their plain weights in layers that expect codes.
    """
    for name, layer in list(model.named_modules()):
        is_for_codes = type(layer).__module__.startswith("bitsandbytes.")
        if is_for_codes and isinstance(layer, nn.Linear) and not is_quantized(layer):
            model.set_submodule(name, _plain(layer, layer.weight.data))


def _plain(layer: Any, weight: Tensor) -> nn.Module:
    with torch.device("meta"):
        plain: Any = (Conv1D if _is_transposed(layer) else nn.Linear)(*weight.T.shape)
    plain.weight, plain.bias = nn.Parameter(weight), layer.bias
    return plain  # type: ignore[no-any-return]


def _is_transposed(layer: Any) -> bool:
    """GPT-2's layers hold [inputs, outputs]."""
    return getattr(layer, "source_cls", None) is Conv1D
