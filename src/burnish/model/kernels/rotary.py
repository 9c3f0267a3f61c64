"""Finds the attention layers whose rotary embedding is Llama's, and gives them a kernel for it."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

_NAME = "apply_rotary_pos_emb"

# Takes queries and keys [1, heads, tokens, dim], and cosines and sines [1, tokens, dim].
Rotate = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def rotating_with(rotate: Rotate, model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """A forward function for each such layer. It has the same code, but one of its names stands for ours."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for layer in model.modules():
        if rotates_as_llama(forward := inspect.unwrap(type(layer).forward)):
            names = forward.__globals__ | {_NAME: partial(_rotary, rotate, forward.__globals__[_NAME])}
            own = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
            own.__kwdefaults__ = forward.__kwdefaults__
            forwards[layer] = partial(own, layer)
    return forwards


def rotates_as_llama(forward: Any) -> bool:
    if not inspect.isfunction(forward) or _NAME not in forward.__code__.co_names:
        return False
    x, cos, sin = torch.arange(72, dtype=torch.float32, device="cpu").sin().view(3, 1, 3, 8)
    inputs = x[None], -x[None], cos, sin
    try:
        theirs = torch.cat(forward.__globals__[_NAME](*inputs))
        return torch.allclose(theirs, torch.cat(apply_rotary_pos_emb(*inputs)), atol=1e-6)
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError):  # it takes other arguments
        return False


def _rotary(
    rotate: Rotate, theirs: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any, **options: Any
) -> Any:
    is_plain = cos.shape == sin.shape == (1, *q.shape[2:]) == (len(k), *k.shape[2:])
    if rest or options or cos.requires_grad or not is_plain:
        return theirs(q, k, cos, sin, *rest, **options)
    return rotate(q, k, cos, sin)
