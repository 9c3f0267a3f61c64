"""Gives a model a new LoRA adapter, or checks the settings against the one that it has."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import peft
from transformers.pytorch_utils import Conv1D

from burnish.config.schema import LoraConfig
from burnish.errors import InputError, describe
from burnish.model.loading.adapter_files import trainable_tokens
from burnish.model.loading.adapters import own_paths, with_adapter
from burnish.model.loading.published import renamed
from burnish.model.loading.score_head import has_score
from burnish.model.loading.targets import find_targets, has_experts, unmatched


def add_lora(model: Any, lora: LoraConfig, tokenizer: Any, resumed: Path | None = None) -> Any:
    """A run that is `resumed` from a checkpoint keeps its layers, whichever version chose them."""
    rank, alpha = lora.new_shape
    settings = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        trainable_token_indices=_token_rows(model, lora.tokens, tokenizer) if lora.tokens else None,
        task_type="SEQ_CLS" if has_score(model) else "CAUSAL_LM",  # peft then trains and saves `score`
        **(_layers_of(resumed, model) if resumed else _layers(model, lora.targets)),
    )
    try:
        return with_adapter(model, settings)
    except ValueError as error:
        raise InputError(
            f"peft cannot adapt these layers ({describe(error)}). Change lora.targets."
        ) from error


def _layers(model: Any, names: list[str] | None) -> dict[str, Any]:
    """By their short names if those say the same, as other programs are used to."""
    modules, parameters = find_targets(model, names)
    short = _short(modules)
    is_same = modules == [name for name, _ in model.named_modules() if name.split(".")[-1] in short]
    return {
        "target_modules": short if is_same and not has_experts(model) else modules,
        "target_parameters": parameters or None,
    }


def _layers_of(checkpoint: Path, model: Any) -> dict[str, Any]:
    stored, own = peft.LoraConfig.from_pretrained(str(checkpoint)), own_paths(model)
    lists = "target_modules", "target_parameters", "exclude_modules"
    return {"rank_pattern": stored.rank_pattern, "alpha_pattern": stored.alpha_pattern} | {
        key: [renamed(name, own) for name in names]
        for key in lists
        if (names := getattr(stored, key)) is not None
    }


def _short(names: Iterable[str]) -> list[str]:
    return sorted({name.split(".")[-1] for name in names})


def lacking_targets(model: Any, lora: LoraConfig | None) -> list[str]:
    """Those of `lora.targets` that a model with its adapter has no layer for."""
    if not (lora and lora.targets):
        return []
    return unmatched(lora.targets, chain(*find_targets(model.get_base_model(), lora.targets)))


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


def check_adapter(model: Any, lora: LoraConfig, tokenizer: Any, folder: str) -> None:
    """An adapter trains on in its own shape. A setting that asks for another must not pass unnoticed."""
    adapter = model.active_peft_config
    if not set(tokenizer.convert_tokens_to_ids(lora.tokens or [])) <= trainable_tokens(adapter):
        raise InputError(
            f"lora.tokens cannot be added to the adapter in {folder}. Merge it with `burnish export`, and "
            "start from the result."
        )
    adapted = [*model.targeted_module_names, *model.targeted_parameter_names]  # its config may hold a pattern
    wanted = lora.targets and _short(chain(*find_targets(model.get_base_model(), lora.targets)))
    for key, asked, found in (
        ("rank", lora.rank, adapter.r),
        ("alpha", lora.alpha, adapter.lora_alpha),
        ("targets", wanted, _short(adapted)),
    ):
        if asked not in (None, found):
            raise InputError(
                f"lora.{key} is {asked}, but the adapter in {folder} has {found}. Remove the setting."
            )
