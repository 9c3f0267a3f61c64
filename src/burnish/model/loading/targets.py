"""Which layers a new LoRA adapter goes on: by default, or by the names in `lora.targets`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from burnish.errors import InputError
from burnish.model.loading.checksums import base_name, is_adapter_weight
from burnish.model.loading.published import language_model
from burnish.model.loading.score_head import has_score

# The names that people give for any model, and the layers that some models fuse them into.
_USUAL = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **{name: name for name in ("o_proj", "down_proj")},
}
# What some checkpoints call an expert's matrices, which transformers renames as it stacks them.
_PUBLISHED = {"w1": "gate_up_proj", "w3": "gate_up_proj", "w2": "down_proj"}


class Targets(NamedTuple):
    """Full names, as peft takes them."""

    modules: list[str]
    parameters: list[str]  # matrices that are no layer of their own, such as those of all experts, stacked


def find_targets(model: Any, names: Sequence[str] | None) -> Targets:
    """`model` is the transformers model. It may have an adapter already."""
    layers = _language_layers(model)
    linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear | Conv1D)]
    if not names:
        head, skipped = model.get_output_embeddings(), (*_routers(layers), *_read_directly(layers))
        skipped += _tied({name: layers[name] for name in linear})
        return Targets([n for n in linear if layers[n] is not head and not _is_within(n, skipped)], [])

    stacks = [f"{name}.{own}" for name, layer in layers.items() for own in _stacked_weights(layer)]
    routers = [f"{name}.weight" for name in _routers(layers) if _is_bare_matrix(layers[name])]
    modules = [name for name, layer in layers.items() if _is_layer(layer) and f"{name}.weight" not in routers]
    missed = unmatched(names, [*modules, *stacks, *routers])
    if unknown := missed if len(missed) == len(names) else [name for name in missed if name not in _USUAL]:
        known = {_leaf(name) for name in linear} | {".".join(name.split(".")[-2:]) for name in stacks}
        raise InputError(
            f"lora.targets: the model has no layer '{unknown[0]}'. It has {', '.join(sorted(known))}. Leave "
            "the setting out to adapt the usual ones."
        )
    return Targets(
        *([p for p in paths if any(_reaches(n, p) for n in names)] for paths in (modules, stacks + routers))
    )


def unmatched(names: Sequence[str], paths: Iterable[str]) -> list[str]:
    """Those of `lora.targets` that reach none of these layers."""
    paths = list(paths)
    return [name for name in names if not any(_reaches(name, path) for path in paths)]


def has_experts(model: nn.Module) -> bool:
    return any(map(_stacked_weights, model.modules()))


def router_modules(model: Any) -> list[nn.Module]:
    layers = _language_layers(model)
    return [module for name in _routers(layers) for module in layers[name].modules()]


def _stacked_weights(module: nn.Module) -> list[str]:
    """The names of the module's own weights that hold a matrix for each expert."""
    if not type(module).__name__.endswith("Experts") and not hasattr(module, "num_experts"):
        return []
    return [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]


def _reaches(name: str, path: str) -> bool:
    parent, dot, leaf = name.rpartition(".")
    holder = path.rpartition(".")[0]
    is_expert = _leaf(holder) == "experts"
    fused = (_USUAL | _PUBLISHED if is_expert else _USUAL).get(leaf, leaf)
    is_held = (is_expert or _leaf(path) == "weight") and f".{holder}".endswith(f".{name}")
    return is_held or f".{path}".endswith((f".{name}", f".{parent}{dot}{fused}"))


def _language_layers(model: Any) -> dict[str, nn.Module]:
    """Every module but those of a vision or audio tower, as it would be without an adapter."""
    inner = set(language_model(model).modules())
    inner.update(model.get_output_embeddings().modules())
    inner.difference_update(model.score.modules() if has_score(model) else ())
    return {
        base_name(f"{name}.").removesuffix("."): module
        for name, module in model.named_modules()
        if module in inner and ".lora_" not in name and not is_adapter_weight(name)
    }


def _routers(layers: dict[str, Any]) -> list[str]:
    """What chooses experts or weighs them. Training it on a narrow task would move tokens between experts.

    It sits beside the experts, and has one output for each, or a single one for a shared expert.
    """
    found = [name for name, layer in layers.items() if type(layer).__name__.endswith("Router")]
    for name, layer in layers.items():
        stacks = _stacked_weights(layer)
        if not stacks and not (_leaf(name) == "experts" and isinstance(layer, nn.ModuleList | nn.ModuleDict)):
            continue
        count, block = len(getattr(layer, stacks[0]) if stacks else layer), name.rpartition(".")[0]
        for sibling in (other for other in layers if other.rpartition(".")[0] == block and other != name):
            outputs = {_outputs(each) for path, each in layers.items() if _is_within(path, [sibling])} - {0}
            if _leaf(sibling) in ("gate", "router") or (outputs and outputs <= {1, count}):
                found.append(sibling)
    return list(dict.fromkeys(found))


def _read_directly(layers: dict[str, nn.Module]) -> list[str]:
    """Mamba's kernels read the weights of these projections, and so would not see an adapter."""
    mambas = [name for name, layer in layers.items() if hasattr(layer, "A_log") and hasattr(layer, "D")]
    return [f"{name}.{part}" for name in mambas for part in ("out_proj", "dt_proj")]


def _tied(linears: dict[str, nn.Module]) -> tuple[str, ...]:
    """Layers that share a weight. Each would get its own adapter, and those could not be merged into it."""
    uses = Counter(id(layer.weight) for layer in linears.values())
    return tuple(name for name, layer in linears.items() if uses[id(layer.weight)] > 1)


def _outputs(module: nn.Module) -> int:
    """How many numbers a matrix gives, or 0 for any other module."""
    if isinstance(module, nn.Linear):
        return module.out_features
    weight = getattr(module, "weight", None)
    return len(weight) if weight is not None and weight.ndim == 2 else 0


def _is_bare_matrix(router: nn.Module) -> bool:
    """It returns more than a product, so LoRA can only go on its weight."""
    return bool(_outputs(router)) and not type(router).__name__.startswith("Linear")


def _is_layer(module: nn.Module) -> bool:
    """Not a short convolution, whose weight the model reads directly."""
    if isinstance(module, nn.Conv1d):
        return module.groups == 1
    return isinstance(module, nn.Linear | Conv1D | nn.Embedding)


def _is_within(path: str, modules: Iterable[str]) -> bool:
    return f"{path}.".startswith(tuple(f"{module}." for module in modules))


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
