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
        with torch.device("meta"):
            plain: Any = Conv1D(*weight.shape) if _is_transposed(layer) else nn.Linear(*weight.T.shape)
        plain.weight = nn.Parameter(weight.T.contiguous() if _is_transposed(layer) else weight)
        plain.bias = layer.bias
        model.set_submodule(name, plain)
    quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False


def _is_transposed(layer: Any) -> bool:
    """GPT-2's layers hold [inputs, outputs]."""
    return getattr(layer, "source_cls", None) is Conv1D
