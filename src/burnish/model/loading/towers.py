"""The vision and audio towers of a multimodal model. Text never reaches them, so they wait on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from burnish.model.loading.published import is_multimodal


class _Placeholder(nn.Module):
    """Takes a tower's place among the model's modules, so that nothing moves, shards or trains the tower.

    Its weights stay in the `state_dict`, so the model is still saved whole.
    """

    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        vars(self)["tower"] = tower

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["tower"].state_dict(*args, **kwargs)


def set_towers_aside(model: Any) -> None:
    """`model` is the transformers model. Its `modules` and `parameters` then leave the towers out."""
    for parent, name in find_towers(model):
        _hide(parent, name).cpu()
    for wrapper in _wrappers(model):  # such as the embedding that ends a row of an image
        for parameter in wrapper.parameters(recurse=False):
            parameter.requires_grad_(False)


def put_towers_back(model: Any) -> None:
    """For good, and on the device that the rest of the model is on."""
    device = model.device
    for parent, name in _hidden(model):
        _show(parent, name).to(device)


@contextmanager
def with_towers(model: Any) -> Iterator[None]:
    """In here the model has all its modules, for saving and loading. It cannot compute."""
    places = _hidden(model)
    try:
        for place in places:
            _show(*place)
        yield
    finally:
        for place in places:
            _hide(*place)


def tower_prefixes(model: nn.Module) -> tuple[str, ...]:
    """How the names of the weights that are set aside begin."""
    return tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, _Placeholder))


def find_towers(model: Any) -> list[tuple[nn.Module, str]]:
    """The modules beside the language model that text does not pass through, each by parent and name."""
    wrappers = _wrappers(model)
    if not wrappers:
        return []
    needed = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}
    needed |= _called_before_decoder(model)
    return [
        (parent, name)
        for parent in wrappers
        for name, child in parent.named_children()
        if needed.isdisjoint(child.modules()) and list(child.parameters())
    ]


def _wrappers(model: Any) -> list[nn.Module]:
    """The modules that a multimodal model's decoder is nested in."""
    if not is_multimodal(model.config):
        return []
    decoder = model.get_decoder()
    return [module for module in model.modules() if module is not decoder and decoder in module.modules()]


@torch.no_grad()
def _called_before_decoder(model: Any) -> set[nn.Module]:
    """Some models embed text with the help of modules outside the decoder."""
    called: set[nn.Module] = set()

    def note(module: nn.Module, _: Any) -> None:
        if module is model.get_decoder():
            raise StopIteration
        called.add(module)

    hooks = [module.register_forward_pre_hook(note) for module in model.modules()]
    try:
        with suppress(Exception):  # the probe reports a forward pass that really fails
            device = model.get_input_embeddings().weight.device
            model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    return called


def _hidden(model: nn.Module) -> list[tuple[nn.Module, str]]:
    return [
        (parent, name)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, _Placeholder)
    ]


def _hide(parent: nn.Module, name: str) -> nn.Module:
    tower: nn.Module = getattr(parent, name)
    setattr(parent, name, _Placeholder(tower))
    vars(parent)[name] = tower  # the model's own code still finds it, as a plain attribute
    return tower


def _show(parent: nn.Module, name: str) -> nn.Module:
    tower: nn.Module = getattr(parent, name)
    setattr(parent, name, tower)
    return tower
