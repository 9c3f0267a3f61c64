"""The state of plug-ins that have `state_dict` and `load_state_dict`, in a checkpoint. Nothing is pickled."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from burnish.errors import InputError
from burnish.plugins import locate

_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set}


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

    def snapshot(self) -> Snapshot:
        tensors: dict[str, torch.Tensor] = {}
        states = {}
        for label, owner in self._owners.items():
            try:
                states[label] = _encoded(_state(owner), tensors)
            except Exception as error:
                raise InputError(f"{label} has a state that cannot be saved: {locate(error)}.") from error
        return Snapshot(states, tensors)

    def load(self, folder: Path, rank: int) -> None:
        """Each rank takes its own, and a new rank the first one's."""
        stem = folder / f"plugins-{rank if (folder / f'plugins-{rank}.json').is_file() else 0}"
        if not stem.with_suffix(".json").is_file():
            return
        states, tensors = (
            json.loads(stem.with_suffix(".json").read_bytes()),
            load_file(stem.with_suffix(".safetensors")),
        )
        for label in states.keys() & self._owners.keys():
            owner, state = self._owners[label], _decoded(states[label], tensors)
            try:
                owner.load_state_dict(state, **({"strict": False} if _has_weights(owner) else {}))
            except Exception as error:
                raise InputError(f"{label} could not take up its saved state: {locate(error)}.") from error


def _owner(target: Any) -> Any:
    """A bound method's state is its object's, and a partial's is that of what it wraps."""
    target = target.func if isinstance(target, partial) else target
    return getattr(target, "__self__", target)


def _has_weights(owner: Any) -> bool:
    return isinstance(owner, torch.nn.Module) and any(True for _ in owner.parameters())


def _state(owner: Any) -> Any:
    """Without a torch module's parameters, which are never trained here and may be a whole model's."""
    state = owner.state_dict()
    weights = dict(owner.named_parameters(remove_duplicate=False)) if _has_weights(owner) else {}
    return {key: value for key, value in state.items() if key not in weights} if weights else state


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
