"""Puts a stored adapter on a model, whole or not at all, and saves one as plain peft reads it."""

import copy
import re
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils.other import ModulesToSaveWrapper, get_pattern_key
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from burnish.errors import InputError
from burnish.model.engines.base import autocast
from burnish.model.loading.adapter_files import WEIGHT_FILES, Adapter, read_tensors
from burnish.model.loading.published import embedding_paths, published_paths, renamed
from burnish.model.loading.targets import has_experts

_PREFIX = "base_model.model."  # of every weight in a PeftModel


def with_adapter(model: Any, settings: Any) -> Any:
    """The PeftModel around `model`, with settings that give the same layers when they are read again."""
    wrapped = peft.get_peft_model(model, settings)
    if has_experts(model):
        # peft shortens a long list of names, and on loading takes a short one, such as up_proj, for experts.
        wrapped.active_peft_config.target_modules = set(wrapped.targeted_module_names)
    return wrapped


def own_paths(base: Any) -> dict[str, str]:
    """From module names in the published class, as a saved adapter has them, to those in `base`."""
    return {new: old for old, new in published_paths(base, _base_config(base)).items()}


def apply_adapter(model: Any, adapter: Adapter, vocabulary: int) -> Any:
    """The model with the adapter on it, ready to train, and with `vocabulary` embeddings."""
    grown = _resize(model, vocabulary)
    settings = adapter.trainable_settings()
    settings.base_model_name_or_path = model.name_or_path
    model = with_adapter(model, settings)
    for parameter in model.parameters():
        if parameter.requires_grad:  # peft leaves modules_to_save in 16 bits, which would round updates away
            parameter.data = parameter.data.float()
    _fill(model, adapter.tensors, adapter.name)
    _check_new_rows(model.get_base_model(), grown, adapter.name)
    return model


def load_adapter(model: Any, folder: Path) -> None:
    """Give a PeftModel the weights in `folder`, under its own names or those of the published class."""
    own = own_paths(model.get_base_model())
    _fill(model, {renamed(key, own): tensor for key, tensor in read_tensors(folder).items()}, str(folder))


def save_adapter(model: Any, folder: Path) -> None:
    """Write a PeftModel's active adapter, for the class that its base model is published as."""
    name, base = model.active_adapter, model.get_base_model()
    paths = published_paths(base, _base_config(base))
    # Left to itself, peft asks the hub at each save whether the vocabulary has changed.
    tensors = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    state = model.state_dict()
    tensors |= {key: state[key] for key in _replaced_weights(model)}
    tensors = tensors if paths else _safe_from_renaming(model, tensors)
    tensors = {
        # Tied weights share their memory, which safetensors refuses.
        _PREFIX + renamed(key.removeprefix(_PREFIX), paths): tensor.to("cpu", copy=True).contiguous()
        for key, tensor in tensors.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHT_FILES[0], metadata={"format": "pt"})
    settings = _renamed_settings(model, paths) if paths else copy.deepcopy(model.peft_config[name])
    settings.inference_mode = True
    settings.save_pretrained(str(folder))


def merge_adapter(model: Any) -> Any:
    """A plain model that computes what the PeftModel does."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if isinstance(embedding, LoraLayer) or isinstance(head, LoraLayer):
        # If the two are tied, what is merged into one must not reach the other.
        layer = (head if isinstance(head, LoraLayer) else embedding).get_base_layer()
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
        model.config.tie_word_embeddings = False
    model = model.merge_and_unload()
    if model.get_input_embeddings().weight.data_ptr() != model.get_output_embeddings().weight.data_ptr():
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _fill(model: Any, tensors: dict[str, Tensor], origin: str) -> None:
    """Every tensor must find its place, and every weight of the adapter must get a tensor."""
    name, stored = model.active_adapter, {_PREFIX + key: tensor for key, tensor in tensors.items()}
    try:
        report = peft.set_peft_model_state_dict(model, stored, adapter_name=name)
    except KeyError as error:  # one of modules_to_save, or the rows of trainable tokens
        raise _refusal(origin, f"it lacks {error.args[0]}") from None
    except RuntimeError as error:
        if not (found := re.search(r"size mismatch for (\S+): .*?(\[.*?\]).*?(\[.*?\])", str(error))):
            raise
        raise _refusal(
            origin, "its {} has the shape {}, and the model's has {}".format(*found.groups())
        ) from None
    state, missing = model.state_dict(keep_vars=True), set(report.missing_keys)
    # Trainable tokens that are tied are stored under both names, and read under one.
    twins = {key: state[f"{key}.{name}"] for key in report.unexpected_keys if f"{key}.{name}" in state}
    if extra := sorted(set(report.unexpected_keys) - twins.keys()):
        raise _refusal(origin, f"the model has no place for {len(extra)} of its tensors, such as {extra[0]}")

    filled = {id(weight) for key, weight in state.items() if key not in missing}  # a tied one has two names
    own = [key for key, weight in state.items() if weight.requires_grad or name in key.split(".")]
    if empty := [key for key in own if id(state[key]) not in filled]:
        raise _refusal(
            origin, f"it lacks {len(empty)} of the weights that its config asks for, such as {empty[0]}"
        )

    # Weights of the base model that the adapter brings along, such as embeddings. They are saved with it.
    replaced = (state.keys() & stored.keys()) - set(own)
    for key, weight in ({key: state[key] for key in sorted(replaced)} | twins).items():
        if not torch.equal(weight, stored[key].to(weight)):
            raise _refusal(origin, f"its {key} differs from the weight that the model ties it to")
    model.replaced_weights = replaced | vars(model).get("replaced_weights", set())


def _refusal(origin: str, cause: str) -> InputError:
    return InputError(
        f"The adapter {origin} cannot be applied whole: {cause.replace(_PREFIX, '')}. Check that its "
        "adapter_config.json belongs with its weights, and names the model that it was trained on."
    )


@torch.no_grad()
def _resize(model: Any, vocabulary: int) -> dict[str, Any]:
    """Returns the layers that grew. Their new rows are NaN, so that any that stay unfilled can be found."""
    before = model.config.get_text_config().vocab_size
    if vocabulary == before:
        return {}
    shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    grown = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.shape > shapes[name]:
            weight[before:] = torch.nan
            path = name.rpartition(".")[0]
            grown[path] = model.get_submodule(path)
    return grown


@torch.no_grad()
def _check_new_rows(model: Any, grown: dict[str, Any], origin: str) -> None:
    for path, layer in grown.items():
        rows, width = layer.weight.shape
        is_table = isinstance(layer, torch.nn.Embedding)
        adapted = model.get_submodule(path)
        with autocast(layer.weight.device, layer.weight.dtype):
            output = adapted(layer.weight[:, 0].isnan().nonzero() if is_table else torch.ones(1, width))
        if output.isnan().any():
            raise InputError(
                f"The adapter {origin} was trained with {rows:,} tokens, but lacks the added rows of "
                f"{path}.weight. Save it again with save_embedding_layers=True."
            )
    for layer in grown.values():
        for weight in layer.parameters():
            weight.nan_to_num_()  # rows that the adapter's own stand in for


def _replaced_weights(model: Any) -> set[str]:
    """Frozen weights that are not the base model's own. In a model made elsewhere, only a resize shows."""
    if "replaced_weights" in vars(model):
        return set(model.replaced_weights)
    base = model.get_base_model()
    if base.config.get_text_config().vocab_size == _base_config(base).get_text_config().vocab_size:
        return set()
    layers = tuple(f"{_PREFIX}{path}." for path in embedding_paths(base))
    names = [key for key in model.state_dict() if key.startswith(layers)]
    return {key for key in names if model.active_adapter not in key.split(".")}


def _safe_from_renaming(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """peft renames an adapter's weights by the rules for the model's checkpoints. If a rule would spoil a
    name that is right already, the weight is given the name that those checkpoints have.
    """
    read = convert_peft_adapter_state_dict_for_transformers(model, model.active_peft_config, dict(tensors))
    names = {key: key for key in tensors.keys() - read.keys()}
    for rule in reversed(get_model_conversion_mapping(model.get_base_model()) if names else ()):
        if isinstance(rule, WeightRenaming):
            back = rule.reverse_transform()
            names = {key: back.rename_source_key(name)[0] for key, name in names.items()}
    return {names.get(key, key): tensor for key, tensor in tensors.items()}


def _base_config(base: Any) -> Any:
    """The config as published. `load_weights` notes it; for a model loaded elsewhere it is read once."""
    if not hasattr(base, "published_config"):
        name = base.name_or_path
        base.published_config = (
            AutoConfig.from_pretrained(name, trust_remote_code=False) if name else base.config
        )
    return base.published_config


def _renamed_settings(model: Any, paths: dict[str, str]) -> Any:
    """Every layer is named in full, since a short name or a pattern might match a vision tower's too."""
    settings = copy.deepcopy(model.peft_config[model.active_adapter])
    modules = dict(model.get_base_model().named_modules())
    layers, weights = model.targeted_module_names, model.targeted_parameter_names
    saved = [name for name, module in modules.items() if isinstance(module, ModulesToSaveWrapper)]
    settings.target_modules = [renamed(name, paths) for name in layers]
    settings.target_parameters = [renamed(name, paths) for name in weights] or None
    settings.modules_to_save = [renamed(name, paths) for name in saved] or None
    settings.exclude_modules = settings.layers_to_transform = settings.layers_pattern = None
    for pattern in (settings.rank_pattern, settings.alpha_pattern):
        keys = {name: get_pattern_key(pattern, name) for name in (*layers, *weights)}
        exact = {renamed(name, paths): pattern[key] for name, key in keys.items() if key in pattern}
        pattern.clear()
        pattern.update(exact)
    if isinstance(tokens := settings.trainable_token_indices, dict):
        settings.trainable_token_indices = {renamed(name, paths): ids for name, ids in tokens.items()}
    return settings
