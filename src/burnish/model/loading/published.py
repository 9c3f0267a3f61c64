"""The class that a checkpoint is published as. Of some multimodal ones, only the language model is loaded."""

import copy
from typing import Any

import torch
import transformers


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def language_model(model: Any) -> Any:
    """What holds the settings of the text layers. A tower has settings of its own, such as its attention."""
    return model.get_decoder() if is_multimodal(model.config) else model


def auto_class(config: Any) -> Any:
    """What loads a checkpoint for text. Many multimodal ones have no class for the language model alone."""
    text = config.get_text_config()
    sees_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")  # as PaliGemma does
    is_decoder = is_multimodal(config) and not config.is_encoder_decoder and not sees_ahead
    if is_decoder and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


def causal_class(config: Any) -> Any:
    """What `auto_class` loads, or None."""
    if auto_class(config) is transformers.AutoModelForMultimodalLM:
        return transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def published_class(config: Any) -> Any:
    """The multimodal class that holds the language model, or else the causal class itself."""
    causal = causal_class(config)
    if causal is None or isinstance(config, causal.config_class):
        return causal
    return getattr(transformers, (config.architectures or [""])[0], causal)


def skeleton(kind: Any, config: Any) -> Any:
    """The model's modules, without weights."""
    own = config if isinstance(config, kind.config_class) else config.get_text_config()
    with torch.device("meta"):
        return kind._from_config(copy.deepcopy(own))


def embedding_paths(model: Any) -> tuple[str, str]:
    """The module names of the embedding and of the head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def published_paths(model: Any, config: Any) -> dict[str, str]:
    """The names that the model's decoder and head have in the published class, if that is another."""
    kind = published_class(config)
    if type(model) is not causal_class(config) or type(model) is kind:
        return {}
    (embedding, head), (its_embedding, its_head) = map(embedding_paths, (model, skeleton(kind, config)))
    return {embedding.rpartition(".")[0]: its_embedding.rpartition(".")[0], head: its_head}


def renamed(name: str, paths: dict[str, str]) -> str:
    """The name of a module or a weight, once the modules in `paths` have moved."""
    for old, new in paths.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name
