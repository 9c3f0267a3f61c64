"""Gives a model a new LoRA adapter, or checks the settings against the one that it has."""

from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from burnish.config.schema import LoraConfig
from burnish.errors import InputError
from burnish.model.loading.adapter_files import trainable_tokens


def add_lora(model: Any, lora: LoraConfig, tokenizer: Any) -> Any:
    names = [name for name, _ in model.named_modules()]
    for target in lora.targets or ():
        if not any(name == target or name.endswith(f".{target}") for name in names):
            linear = {
                n.split(".")[-1] for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)
            }
            raise InputError(
                f"lora.targets: the model has no layer '{target}'. It has {', '.join(sorted(linear))}."
            )
    rank, alpha = lora.new_shape
    settings = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=lora.targets or "all-linear",
        exclude_modules=None if lora.targets else _unadaptable(model) or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        trainable_token_indices=_token_rows(model, lora.tokens, tokenizer) if lora.tokens else None,
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, settings)


def _token_rows(model: Any, tokens: list[str], tokenizer: Any) -> Any:
    """The rows of the embedding and of the head that train. peft keeps tied ones tied."""
    vocabulary = tokenizer.get_vocab()
    for token in tokens:
        if token not in vocabulary:
            raise InputError(
                f"lora.tokens: the tokenizer has no token {token!r}. Write it as its vocabulary does."
            )
    ids = sorted({vocabulary[token] for token in tokens})
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    if layers[0].weight is layers[1].weight:
        return ids
    return {name: ids for name, module in model.named_modules() if module in layers}


def _unadaptable(model: Any) -> list[str]:
    """Linear layers that LoRA would break: routers return more than a product, and Mamba's kernel reads
    its output projection's weight directly."""
    return [
        f"{name}.{child}"
        for name, module in model.named_modules()
        for child, layer in module.named_children()
        if type(layer).__name__.endswith("Router")
        or (child == "out_proj" and "Mixer" in type(module).__name__)
    ]


def check_adapter(model: Any, lora: LoraConfig, tokenizer: Any, folder: str) -> None:
    """An adapter trains on in its own shape. A setting that asks for another must not pass unnoticed."""
    adapter = model.active_peft_config
    if not set(tokenizer.convert_tokens_to_ids(lora.tokens or [])) <= trainable_tokens(adapter):
        raise InputError(
            f"lora.tokens cannot be added to the adapter in {folder}. Merge it with `burnish export`, and "
            "start from the result."
        )
    targets = {name.split(".")[-1] for name in model.targeted_module_names}  # its config may hold a pattern
    for key, asked, found in (
        ("rank", lora.rank, adapter.r),
        ("alpha", lora.alpha, adapter.lora_alpha),
        ("targets", lora.targets and sorted({name.split(".")[-1] for name in lora.targets}), sorted(targets)),
    ):
        if asked not in (None, found):
            raise InputError(
                f"lora.{key} is {asked}, but the adapter in {folder} has {found}. Remove the setting."
            )
