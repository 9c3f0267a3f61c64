"""Reads a model's weights, with or without an adapter, and writes them."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoConfig, GenerationConfig

from burnish.config.schema import LoraConfig
from burnish.errors import InputError
from burnish.model.kernels.linears import replace_quantized_forwards
from burnish.model.loading.adapters import apply_adapter, merge_adapter, save_adapter
from burnish.model.loading.lora import add_lora, check_adapter
from burnish.model.loading.own_rows import keeping_own_rows
from burnish.model.loading.published import auto_class, causal_class, embedding_paths, published_class
from burnish.model.loading.quantization import Quantization, require_lora
from burnish.model.loading.quantized_layers import dequantize_model, restore_skipped_layers
from burnish.model.loading.quantized_reading import (
    cast_plain_weights,
    check_experts,
    one_tensor_at_a_time,
    reading_options,
)
from burnish.model.loading.score_head import (
    SCORE_WEIGHT,
    add_score,
    has_score,
    is_reward_model,
    mark_as_classifier,
    read_score,
)
from burnish.model.loading.source import Source, loading
from burnish.ranks import Ranks


def load_model(
    source: Source, lora: LoraConfig | None, dtype: torch.dtype, seed: int, ranks: Ranks | None = None
) -> Any:
    """The model to train, on the CPU and without dropout. Only frozen weights are kept in `dtype`.

    Weights that train stay in fp32, because bf16 rounds a typical update to nothing. With `ranks`, each keeps
    only its own rows of the base weights, and the model cannot compute until it is sharded.
    """
    require_lora(source.adapter or source.base, source.quantization, lora)
    with loading(source.adapter or source.base), torch.random.fork_rng(devices=[]):
        with keeping_own_rows(ranks) if ranks else nullcontext():
            model = load_base(source, dtype if lora else torch.float32)
        torch.default_generator.manual_seed(seed)
        if source.stored:
            model = apply_adapter(model, source.stored, source.vocabulary)
            if lora is None:
                model = merge_adapter(model).requires_grad_()
            else:
                check_adapter(model, lora, source.tokenizer, source.stored.name)
        elif lora:
            model = add_lora(model, lora, source.tokenizer, source.resumed)
    return model.eval()


def load_trained(source: Source, dtype: torch.dtype, dequantize: bool = False) -> Any:
    """A model to run and not to train. With `dequantize`, plain layers hold the quantised ones' values."""
    with loading(source.adapter or source.base):
        model = load_base(source, dtype)
        if dequantize:
            dequantize_model(model, dtype)
        if source.stored:
            model = apply_adapter(model, source.stored, source.vocabulary)
    return model.requires_grad_(False).eval()


def load_base(source: Source, dtype: torch.dtype) -> Any:
    """The model without its adapter, in the class that the adapter was made on."""
    has_head = SCORE_WEIGHT in source.stored.tensors if source.stored else is_reward_model(source.config)
    if has_head and not source.has_score:
        raise InputError(
            f"{source.adapter or source.base} is a reward model, which scores text and writes none. Name a "
            "language model."
        )
    kind = source.stored.model_class(source.config) if source.stored else None
    is_other = kind not in (None, causal_class(source.config))
    kind = kind if is_other else None
    return load_weights(source.base, dtype, kind, source.revision, source.quantization, source.has_score)


def load_weights(
    name: str,
    dtype: torch.dtype,
    kind: Any = None,
    revision: str | None = None,
    quantization: Quantization | None = None,
    with_score: bool = False,
) -> Any:
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    config = AutoConfig.from_pretrained(name, **options)
    # The default attention silently leaves soft-capping out.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    check_experts(name, revision, config, kind or causal_class(config))
    quantization = Quantization.of(config) or quantization
    options |= reading_options(config, kind or causal_class(config), dtype, quantization)
    with one_tensor_at_a_time() if quantization else nullcontext():
        model, report = (kind or auto_class(config)).from_pretrained(
            name, attn_implementation=attention, output_loading_info=True, **options
        )
    is_classifier = with_score and is_reward_model(config)  # which needs no head for the next token
    spare = {f"{embedding_paths(model)[1]}.weight"} if is_classifier else set()
    if missing := sorted({*report["missing_keys"]} - spare):
        raise InputError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would start at random. "
            "Use a checkpoint of a whole causal language model."
        )
    if quantization:
        restore_skipped_layers(model)
        cast_plain_weights(model, dtype)
        replace_quantized_forwards(model)
    if with_score:
        add_score(model, read_score(name, revision) if is_classifier else None)
    model.published_config = config  # for saving an adapter
    return model


def add_stop_ids(model: Any, ids: Iterable[int]) -> None:
    generation = model.generation_config
    own = generation.eos_token_id
    own = [own] if isinstance(own, int) else list(own or ())
    if added := sorted(set(ids) - set(own)):
        generation.eos_token_id = own + added


def saved_weights(folder: Path | str, model: Any) -> dict[str, torch.Tensor]:
    """A folder's weights under their names in `model`, which may be only its language model."""
    kind = published_class(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    kind = kind if isinstance(model, kind) else None
    saved = load_weights(str(folder), torch.float32, kind, with_score=has_score(model))
    return dict(saved.state_dict(keep_vars=True))


def save_model(model: Any, folder: Path, state: dict[str, torch.Tensor] | None = None) -> None:
    """Write an adapter that `peft` loads, or a model that `transformers` loads."""
    causal_lm = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    # Written by us: save_pretrained refuses many published ones, and peft writes none.
    generation, causal_lm.generation_config = causal_lm.generation_config, GenerationConfig()
    try:
        if model is causal_lm:
            model.save_pretrained(folder, state_dict=state)
            if has_score(model):
                mark_as_classifier(folder)
        else:
            save_adapter(model, folder)
            if quantization := Quantization.of(causal_lm.config):
                quantization.save(folder)
    finally:
        causal_lm.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
