"""Attention over packed trees, supplied to any model through the attention interface of `transformers`.

The model computes queries, keys and values as always. Which keys a query sees is up to the `Layout`
that is passed to its forward call.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from burnish.model.devices import UNFUSED_ATTENTION
from burnish.model.engines.base import Unsupported
from burnish.model.mixers.tree_kernel import TreeKernel
from burnish.model.tree import Tree

IMPLEMENTATION = "burnish"
# Not cuDNN's, which torch prefers on recent GPUs: it makes a plan for each new shape, and ours seldom repeat.
_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_TAKES_SHARED_HEADS = {"cpu"}  # elsewhere, no kernel takes grouped-query attention with a mask

# What layers pass along that has no bearing on attention. Anything else would be silently ignored.
_HARMLESS = {
    "position_ids", "use_cache", "cache_position", "dropout", "sliding_window", "output_attentions",
    "output_hidden_states", "output_router_logits", "return_dict",
}  # fmt: skip


@dataclass(frozen=True)
class Scoring:
    """How one layer turns query-key products into weights."""

    layer: torch.nn.Module
    scale: float | None
    softcap: float | None
    window: int | None  # a query sees this many positions, its own included
    sinks: Tensor | None = None  # each head's score for a further key, whose value is zero


class States(NamedTuple):
    """A layer's keys and values, [kv heads, tokens, dim] each."""

    layer: torch.nn.Module
    key: Tensor
    value: Tensor


def owners(states: Sequence[States]) -> list[int]:
    """For each layer, the first one that has its keys and values. Some layers reuse an earlier one's."""

    def is_same(one: States, other: States) -> bool:
        return one.value.is_set_to(other.value) and torch.equal(one.key, other.key)

    return [
        next((index for index in range(layer) if is_same(states[index], own)), layer)
        for layer, own in enumerate(states)
    ]


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """[heads or kv heads, tokens, dim] each, to [tokens, heads, dim]. Called once per layer, in order."""


def block_size(device: torch.device) -> int:
    return 96 if device.type == "cpu" else 1024


def key_copies(config: Any, device: torch.device) -> int:
    """How many times a block of queries holds each key."""
    config = config.get_text_config()
    if device.type in _TAKES_SHARED_HEADS:
        return 1
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    shared = min(getattr(layer, "num_key_value_heads", None) or math.inf for layer in layers)
    return max(int(getattr(layers[0], "num_attention_heads", 1) // shared), 1)


class TreeLayout:
    """Each node attends to its ancestors.

    Queries go in blocks. All that a block sees outside itself are the ancestors of its first node, so
    the work grows with the tree's depth and not with its size.
    """

    def __init__(
        self,
        tree: Tree,
        device: torch.device,
        keep: list[States] | None = None,
        known: Sequence[States] = (),
        kernels: ctypes.CDLL | None = None,
    ) -> None:
        """`keep` collects the layers' states. `known` has those of the first nodes, which are skipped."""
        self.keep, self._known = keep, {states.layer: states for states in known}
        self.start = known[0].key.shape[1] if known else 0
        self._kernel = kernels and TreeKernel(tree, kernels)
        nodes = torch.arange(len(tree.tokens))
        blocks = nodes[self.start :].split(block_size(device))
        seen = [nodes[(nodes <= block[-1]) & (tree.subtree_end > block[0])] for block in blocks]
        self._query_sizes = [len(block) for block in blocks]
        self._key_sizes = [len(keys) for keys in seen]
        self._keys = torch.cat(seen).to(device)

        def masks(window: int | None, dtype: torch.dtype) -> list[Tensor]:
            result = []
            for block, keys in zip(blocks, seen, strict=True):
                visible = (keys <= block[:, None]) & (block[:, None] < tree.subtree_end[keys])
                if window:
                    visible &= tree.positions[block, None] - tree.positions[keys] < window
                result.append(additive(visible.to(device), dtype))
            return result

        self._masks: Callable[[int | None, torch.dtype], list[Tensor]] = cache(masks)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if self.keep is not None:
            self.keep.append(States(scoring.layer, key, value))
        if self._known:
            known = self._known[scoring.layer]
            key, value = (
                torch.cat([known.key.to(key.dtype), key], 1),
                torch.cat([known.value.to(value.dtype), value], 1),
            )
        if self._kernel and scoring.softcap is None and scoring.sinks is None:
            return self._kernel(query, key, value, scoring.scale, scoring.window).to(value.dtype)
        # Tokens first, as the projections wrote them: gathers and splits then move whole rows.
        query = query.transpose(0, 1).unflatten(1, (len(key), -1))  # [tokens, kv heads, sharers, dim]
        key, value = key.transpose(0, 1), value.transpose(0, 1)
        keys, values = (states.index_select(0, self._keys).split(self._key_sizes) for states in (key, value))
        masks = self._masks(scoring.window, query.dtype)
        if scoring.sinks is not None:
            scoring = replace(scoring, sinks=scoring.sinks.view(*query.shape[1:3], 1, 1))
        outputs = []
        for q, k, v, mask in zip(query.split(self._query_sizes), keys, values, masks, strict=True):
            k, v = (states.transpose(0, 1)[:, None] for states in (k, v))
            outputs.append(attend(q.permute(1, 2, 0, 3), k, v, mask, scoring).permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """Masked attention on [batch, heads, tokens, dim]. Keys and values may have one head for all.

    Any sinks must broadcast to [batch, heads, tokens, 1].
    """
    has_no_kernel = scoring.softcap is not None or scoring.sinks is not None
    if has_no_kernel or query.device.type in UNFUSED_ATTENTION:
        if not torch.is_grad_enabled():
            return _unfused(query, key, value, mask, scoring)
        # Kept for the backward pass, the weights would grow with the square of a sequence's length.
        output: Tensor = checkpoint(
            _unfused, query, key, value, mask, scoring, use_reentrant=False, preserve_rng_state=False
        )
        return output
    if query.device.type in _TAKES_SHARED_HEADS:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale, enable_gqa=True)
    # Copies, never `expand`: given keys whose heads share memory, CUDA's memory-efficient kernel
    # reads the wrong mask for a last block of one query (pytorch issue 191937).
    if (sharers := query.shape[1] // key.shape[1]) > 1:
        key, value = (states.repeat(1, sharers, 1, 1) for states in (key, value))
    with sdpa_kernel(_KERNELS):
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale)


def _unfused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    scores = (query @ key.mT).float() * (scoring.scale or query.shape[-1] ** -0.5)
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores + mask
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.float().expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[-2]].to(value.dtype) @ value


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -torch.inf)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    layout: Layout | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    if layout is None or not isinstance(attention_mask, _Window | None):
        raise Unsupported("its layers build their own attention inputs")
    if is_causal is False:
        raise Unsupported("its attention is not causal")
    for name, setting in extras.items():
        if setting is not None and name not in _HARMLESS:
            raise Unsupported(f"its attention uses '{name}'")
    if query.dtype != value.dtype:  # autocast leaves rotated queries and keys in fp32
        query, key = query.to(value.dtype), key.to(value.dtype)
    scoring = Scoring(module, scaling, softcap, attention_mask.size if attention_mask else None, s_aux)
    return layout.attend(query[0], key[0], value[0], scoring)[None], None


@dataclass(frozen=True)
class _Window:
    """Stands in for a mask. The model hands each layer the one it should obey, so windows come out right."""

    size: int

    def __getitem__(self, index: tuple[slice, ...]) -> "_Window":
        """Layers that reuse keys are given only the queries whose logits are wanted, which here is all."""
        if any(part.start or part.stop is not None for part in index):
            raise Unsupported("its layers build their own attention inputs")
        return self


def _window(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Window | None:
    if use_vmap:
        raise Unsupported("its attention mask is not simply causal")
    return _Window(local_size) if local_size else None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
