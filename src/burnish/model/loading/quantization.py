"""What a model's base weights are quantised to, and what can be refused or foreseen before they are read."""

import inspect
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from burnish.config.schema import LoraConfig
from burnish.errors import InputError, brief, require_bitsandbytes
from burnish.model.loading.adapter_files import Adapter, find_file
from burnish.model.loading.published import causal_class, skeleton

QUANTIZATION_FILE = "quantization.json"  # beside an adapter: what its base was quantised to in training


@dataclass(frozen=True)
class Quantization:
    """One of bitsandbytes' formats."""

    kind: str  # nf4, fp4 or int8
    is_nested: bool = False  # the scales of 4-bit blocks are quantised too

    @classmethod
    def read(cls, settings: dict[str, Any]) -> "Quantization | None":
        """From the arguments of a `BitsAndBytesConfig`. None if they are another library's."""
        if settings.get("load_in_4bit"):
            kind = str(settings.get("bnb_4bit_quant_type", "fp4"))
            return cls(kind, bool(settings.get("bnb_4bit_use_double_quant")))
        is_int8 = settings.get("load_in_8bit") and not settings.get("llm_int8_has_fp16_weight")
        return cls("int8") if is_int8 else None

    @classmethod
    def of(cls, config: Any) -> "Quantization | None":
        """That of a model's config, whether it is in its files or in memory."""
        return cls.read(stored_format(config))

    @property
    def settings(self) -> dict[str, Any]:
        if self.kind == "int8":
            return {"load_in_8bit": True}
        return {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": self.kind,
            "bnb_4bit_use_double_quant": self.is_nested,
        }

    def save(self, folder: Path) -> None:
        (folder / QUANTIZATION_FILE).write_text(json.dumps(self.settings, indent=2) + "\n")


def stored_format(config: Any) -> dict[str, Any]:
    """The config's `quantization_config`, which is empty for plain weights."""
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    settings: Any = next(filter(None, found), {})
    return settings if isinstance(settings, dict) else dict(settings.to_dict())


def dequantizing_config(config: Any) -> Any:
    """The `quantization_config` with which transformers dequantises this checkpoint, if it can."""
    settings = stored_format(config)
    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(settings.get("quant_method"))
    if kind and "dequantize" in inspect.signature(kind).parameters:
        return kind.from_dict(settings | {"dequantize": True})
    return None


def choose_quantization(
    name: str, config: Any, asked: str | None, adapter: Adapter | None = None
) -> Quantization | None:
    """A checkpoint's own format comes first, then the setting, and then what the adapter was trained on."""
    if not (settings := stored_format(config)):
        chosen = trained_on(adapter) if adapter else None
        if asked and not (chosen and chosen.kind == asked):
            chosen = Quantization(asked)
    else:
        chosen = Quantization.read(settings)
        if not chosen and not dequantizing_config(config):
            raise InputError(
                f"{name} is quantised as {_format_name(settings)}, which can be neither trained nor "
                "dequantised. Use the 16-bit model that it was made from, with quantize=nf4 to save memory."
            )
        if asked and not (chosen and chosen.kind == asked):
            raise InputError(
                f"'quantize' is {asked}, but {name} is already quantised as "
                f"{chosen.kind if chosen else _format_name(settings)}. Remove the setting, or use the "
                "16-bit model that it was made from."
            )
    if chosen:
        require_bitsandbytes(f"A model in {chosen.kind}")
    return chosen


def require_lora(name: str, quantization: Quantization | None, lora: LoraConfig | None) -> None:
    if quantization and not lora:
        raise InputError(
            f"'lora' is null, but the weights of {name} are in {quantization.kind}, which cannot be trained. "
            "Remove that setting, or start from a 16-bit model. `burnish export` makes one from a run."
        )


def trained_on(adapter: Adapter) -> Quantization | None:
    if not (path := find_file(adapter.name, QUANTIZATION_FILE)):
        return None
    try:
        found = Quantization.read(json.loads(path.read_bytes()))
    except (ValueError, AttributeError):
        found = None
    if not found or found.kind not in ("nf4", "fp4", "int8"):
        raise InputError(
            f"{path} does not say how the adapter's base model was quantised. Restore it, or delete it and "
            "set 'quantize'."
        )
    return found


def caveats(config: Any, chosen: Quantization | None, adapter: Adapter | None) -> Iterator[str]:
    """Where the weights will be larger, or other, than their format suggests."""
    if not chosen:
        if settings := stored_format(config):
            yield (
                f"The model is published in {_format_name(settings)}, which cannot be trained, so it is "
                "dequantised as it loads. It takes as much memory as a model that was never quantised."
            )
        return
    if adapter and (before := trained_on(adapter)) and before.kind != chosen.kind:
        yield f"The adapter was trained on {before.kind} weights. Its results on {chosen.kind} will differ."
    if kind := causal_class(config):
        model = skeleton(kind, config)
        fused = sum(
            weight.numel()
            for module in model.get_decoder().modules()
            for weight in module.parameters(recurse=False)
            if weight.ndim == 3 and not isinstance(module, nn.Conv1d)
        )
        if (share := fused / model.num_parameters()) >= 0.01:
            yield (
                f"bitsandbytes does not quantise fused expert weights, so {fused:,} parameters, {share:.0%} "
                f"of this model, are not in {chosen.kind}. In 16 bits they take {2 * fused / 2**30:.1f} GB."
            )


def _format_name(settings: dict[str, Any]) -> str:
    method = settings.get("quant_method")
    return brief(str(getattr(method, "value", method))) if method else "a format that it does not name"
