"""The state of plug-ins that have `state_dict` and `load_state_dict`, in a checkpoint. Nothing is pickled."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save_file
from transformers import PreTrainedModel

from burnish.errors import InputError
from burnish.plugins import locate

_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
_EXTRA = "_extra_state"  # torch's key for what a module's get_extra_state gives


@dataclass(frozen=True)
class Snapshot:
    """A copy, so that a step which is broken off cannot leave its mark on the checkpoint before it."""

    states: dict[str, Any]  # as JSON holds them
    tensors: dict[str, torch.Tensor]

    def save(self, folder: Path, rank: int) -> None:
        if self.states:
            (folder / f"plugins-{rank}.json").write_text(json.dumps(self.states))
            save_file(self.tensors, folder / f"plugins-{rank}.safetensors")


class PluginState:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        owners = {label: _owner(target) for label, target in objects.items()}
        for label, owner in owners.items():
            for has, lacks in permutations(("state_dict", "load_state_dict")):
                if hasattr(owner, has) and not hasattr(owner, lacks):
                    raise InputError(f"{label} has {has}, but no {lacks}. A resume needs both, so add it.")
        self._owners = {label: owner for label, owner in owners.items() if hasattr(owner, "state_dict")}

    @property
    def is_empty(self) -> bool:
        return not self._owners

    def snapshot(self) -> Snapshot:
        tensors: dict[str, torch.Tensor] = {}
        states = {}
        for label, owner in self._owners.items():
            with _saving(label):
                states[label] = _encoded(_state(owner), tensors)
        return Snapshot(states, tensors)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """For work that is not training. Unlike a snapshot, these copies keep their types and devices."""
        states = {}
        for label, owner in self._owners.items():
            with _saving(label):
                state = _state(owner)
                # deepcopy refuses a tensor that has a gradient function.
                states[label] = copy.deepcopy(state, {id(t): t.detach().clone() for t in _tensors(state)})
        try:
            yield
        finally:
            for label, state in states.items():
                self._restore(label, state)

    def load(self, folder: Path, rank: int) -> None:
        """Each rank takes its own, and a new rank the first one's."""
        stem = folder / f"plugins-{rank if (folder / f'plugins-{rank}.json').is_file() else 0}"
        if not stem.with_suffix(".json").is_file():
            return
        states, tensors = (
            json.loads(stem.with_suffix(".json").read_bytes()),
            load(stem.with_suffix(".safetensors").read_bytes()),  # Windows cannot delete a mapped file
        )
        for label in states.keys() & self._owners.keys():
            self._restore(label, _decoded(states[label], tensors))

    def _restore(self, label: str, state: Any) -> None:
        try:
            _set_state(self._owners[label], state)
        except Exception as error:
            raise InputError(f"{label} could not take up its saved state: {locate(error)}.") from error


@contextmanager
def _saving(label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{label} has a state that cannot be saved: {locate(error)}.") from error


def _owner(target: Any) -> Any:
    """A bound method's state is its object's, and a partial's is that of what it wraps."""
    target = target.func if isinstance(target, partial) else target
    return getattr(target, "__self__", target)


def _is_plain_module(owner: Any) -> bool:
    """Whether both of its methods are torch's own."""
    return isinstance(owner, torch.nn.Module) and all(
        getattr(type(owner), name) is getattr(torch.nn.Module, name)
        for name in ("state_dict", "load_state_dict")
    )


def _weight_keys(owner: Any, state: Any) -> set[str]:
    """The keys of a torch module's parameters, which are never trained here and may be a whole model's."""
    if not isinstance(owner, torch.nn.Module) or not isinstance(state, Mapping):
        return set()
    return {name for name, _ in owner.named_parameters(remove_duplicate=False) if name in state}


def _state(owner: Any) -> Any:
    state = owner.state_dict()
    if not _is_plain_module(owner):
        weights = _weight_keys(owner, state)
        return {key: value for key, value in state.items() if key not in weights} if weights else state
    # Quantised weights are not parameters. They are packed objects, or the buffers of a whole model.
    buffers = dict(owner.named_buffers(remove_duplicate=False))
    models = tuple(
        f"{path}." if path else ""
        for path, module in owner.named_modules()
        if isinstance(module, PreTrainedModel)
    )
    return {
        key: value
        for key, value in state.items()
        if (key in buffers or key.endswith(_EXTRA)) and not key.startswith(models)
    }


def _set_state(owner: Any, state: Any) -> None:
    if not _is_plain_module(owner):
        owner.load_state_dict(state, **({"strict": False} if _weight_keys(owner, owner.state_dict()) else {}))
        return
    buffers = dict(owner.named_buffers(remove_duplicate=False))
    for key, value in state.items():  # a quantised layer's load_state_dict insists on its weights
        if key.endswith(_EXTRA):
            owner.get_submodule(key.rpartition(".")[0]).set_extra_state(value)
        else:
            with torch.inference_mode(buffers[key].is_inference()), torch.no_grad():
                buffers[key].copy_(value)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _encoded(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """JSON alone would turn a tuple into a list, and a number that is a key into text."""
    key = str(len(tensors))
    if isinstance(value, torch.Tensor):
        tensors[key] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": key}
    if isinstance(value, np.ndarray | np.number | np.bool_):  # as a Python float, a float32 rounds otherwise
        tensors[key] = torch.from_numpy(np.array(value, order="C"))
        return {"array" if isinstance(value, np.ndarray) else "scalar": key}
    if isinstance(value, Mapping):
        return {"dict": [[_encoded(part, tensors) for part in item] for item in value.items()]}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: [_encoded(item, tensors) for item in value]}  # type: ignore[attr-defined]
    if isinstance(value, str | int | float | None):
        return value
    raise TypeError(
        f"it holds a {type(value).__name__}. Use numbers, text, tensors and arrays, in lists or dicts"
    )


def _decoded(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind in ("array", "scalar"):
        return tensors[content].numpy()[() if kind == "scalar" else ...]
    if kind == "dict":
        return {_decoded(key, tensors): _decoded(item, tensors) for key, item in content}
    return _COLLECTIONS[kind](_decoded(item, tensors) for item in content)
