"""Says why a model that the user has loaded cannot be trained, before anything in it is changed."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel

from burnish.errors import InputError, brief
from burnish.model.loading.checksums import base_name, is_adapter_weight
from burnish.model.loading.processor import processor_template
from burnish.model.loading.published import causal_class, skeleton
from burnish.model.loading.quantization import Quantization
from burnish.model.loading.quantized_layers import quantized_layers, stored_shape


def check_trainable(model: Any) -> None:
    """`model` is the transformers model, which holds the layers of any adapter."""
    if not isinstance(model, PreTrainedModel) or not model.can_generate() or model.config.is_encoder_decoder:
        raise InputError(
            f"'model' is a {type(model).__name__}. Give a name, a folder, or a causal language model from "
            "transformers or peft."
        )
    if getattr(model, "is_quantized", False) and not Quantization.of(model.config):
        raise InputError(
            "The model is quantised in a format that cannot be trained. Load it without quantisation, or in "
            "4 or 8 bits with a BitsAndBytesConfig."
        )
    states = (getattr(layer.weight, "quant_state", None) for _, layer in quantized_layers(model))
    if any(getattr(state, "packing_format_for_cpu", False) for state in states):
        raise InputError(
            "bitsandbytes has repacked the model's 4-bit weights for inference on this CPU, which cannot be "
            "undone exactly. Load the model again, and train it before you run it."
        )
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise InputError(
            "The model is spread over several devices, or offloaded. Load it without device_map."
        )


def check_own_adapter(model: Any, adapters: dict[str, Any]) -> None:
    if list(adapters) != ["default"]:
        raise InputError(f"The model has the adapters {brief(list(adapters))}. Give it one, named 'default'.")
    settings = adapters["default"]
    if settings.peft_type != "LORA" or settings.alora_invocation_tokens:
        kind = "an activated LoRA" if settings.peft_type == "LORA" else settings.peft_type.value
        raise InputError(f"The model's adapter is {kind}. Merge or unload it, or use a plain LoRA one.")
    if any(
        getattr(layer, "merged_adapters", None) or vars(layer).get("_disable_adapters")
        for layer in model.modules()
    ):
        raise InputError("The model's adapter is merged or disabled. Unmerge or enable it, or unload it.")
    for name, parameter in model.named_parameters():
        is_saved = is_adapter_weight(name) or (settings.bias != "none" and name.endswith(".bias"))
        if parameter.requires_grad and not is_saved:
            raise InputError(
                f"{base_name(name)} is trainable but is not part of the adapter, so it would not be saved. "
                "Freeze it, or list its module in the adapter's modules_to_save."
            )


def check_storable(model: Any) -> None:
    """A run's weights are loaded again from files, by the class that the model's config names."""
    kind = causal_class(model.config)
    if kind is None or model.is_remote_code():
        raise InputError(
            f"{type(model).__name__} has code of its own, which Burnish never loads, so a run of it could "
            "not be resumed or evaluated. Train it with burnish.Learner."
        )
    described = _shapes(skeleton(kind if isinstance(model, kind) else type(model), model.config))
    if differences := sorted(described.items() ^ _shapes(model).items()):
        raise InputError(
            f"The model's weights are not those that its config describes, such as {differences[0][0]}, so a "
            "saved copy would not load. Update model.config, or train it with burnish.Learner."
        )


def find_tokenizer(given: Any, model: Any) -> Any:
    """A loaded one, or the one in a folder or on the hub. With none given, the model's own."""
    if not isinstance(given, str | Path | None):
        return given
    name = str(given or model.name_or_path)
    if not name:
        raise InputError("The model was not loaded from files, so it has no tokenizer. Pass tokenizer=...")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1:  # a folder with none gives an empty one
            tokenizer.chat_template = processor_template(model.config, name) or tokenizer.chat_template
            return tokenizer
    except Exception:  # the hub and the file formats share no narrower base
        pass
    raise InputError(f"No tokenizer can be loaded from '{name}'. Pass the model's own, as tokenizer=...")


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    weights = model.named_parameters(remove_duplicate=False)
    shapes = {name: tuple(weight.shape) for name, weight in weights}
    shapes |= {f"{name}.weight": stored_shape(layer) for name, layer in quantized_layers(model)}
    return {base_name(name): shape for name, shape in shapes.items() if not is_adapter_weight(name)}
