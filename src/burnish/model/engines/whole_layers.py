"""On a CPU, a decode step takes one call for each layer that is built like Llama's, Mistral's or Qwen's.

Between products that stream the weights through the caches, a layer's Python runs cold, and takes a
quarter of the step. The call runs the same kernels in the same order, so in fp32 no bit changes.
"""

import ctypes
import inspect
from collections.abc import Collection
from ctypes import c_float, c_long, c_void_p
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer

from burnish.model.kernels.native.layers import has_code_of, is_llamas_mlp
from burnish.model.kernels.native.library import readable
from burnish.model.kernels.native.packed_copy import Forwards
from burnish.model.kernels.rotary import rotates_as_llama
from burnish.model.mixers.attention import Scoring
from burnish.model.mixers.paged_cache import PagedLayout

_FURTHER_NAMES = {"q_norm", "k_norm", "sliding_window", "getattr"}  # that an attention layer's code may use


class _Norm(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class _Layer(ctypes.Structure):
    _fields_ = (
        ("linears", c_void_p * 7),
        ("norms", _Norm * 4),
        *((name, c_long) for name in ("hidden", "heads", "kv_heads", "dim", "inner")),
    )


class WholeLayers:
    def __init__(self, model: nn.Module, plain_norms: Collection[nn.Module], kernels: ctypes.CDLL) -> None:
        self._kernels = kernels
        self._layers = [layer for layer in model.modules() if _is_like_llamas(layer, plain_norms)]

    def __call__(self, packed: Forwards) -> Forwards:
        """`packed` has a `PackedLinear` for each linear layer of the sampler's copy."""
        return {
            layer: _WholeLayer(layer, [packed[linear] for linear in _linears(layer)], self._kernels)
            for layer in self._layers
            if all(linear in packed for linear in _linears(layer))
        }


def _linears(layer: Any) -> list[nn.Module]:
    own, mlp = layer.self_attn, layer.mlp
    return [own.q_proj, own.k_proj, own.v_proj, own.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def _norms(layer: Any) -> list[Any]:
    of_heads = (getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm"))
    return [layer.input_layernorm, layer.post_attention_layernorm, *of_heads]


def _is_like_llamas(layer: Any, plain_norms: Collection[nn.Module]) -> bool:
    if not has_code_of(layer, LlamaDecoderLayer) or not is_llamas_mlp(layer.mlp):
        return False
    own, known = (inspect.unwrap(kind.forward) for kind in (type(layer.self_attn), LlamaAttention))
    return (
        rotates_as_llama(own)
        and {*own.__code__.co_names} - _FURTHER_NAMES == {*known.__code__.co_names}
        and all(norm is None or norm in plain_norms for norm in _norms(layer))
        and all(norm is None or len(norm.weight) == layer.self_attn.head_dim for norm in _norms(layer)[2:])
    )


class _WholeLayer:
    def __init__(self, layer: Any, linears: list[Any], kernels: ctypes.CDLL) -> None:
        self._layer, self._kernel, self._own = layer, kernels.decoder_layer, layer.forward
        self._linears, self._fields = linears, _Layer()
        self._weights = {norm: readable(norm.weight) for norm in _norms(layer) if norm is not None}
        for index, linear in enumerate(linears):
            self._fields.linears[index] = ctypes.addressof(linear.layer)
        for index, norm in enumerate(_norms(layer)):
            if norm is not None:
                self._fields.norms[index] = self._weights[norm].data_ptr(), norm.variance_epsilon
        queries, keys, _, hidden, inner, *_ = sizes = [linear.layer.outputs for linear in linears]
        dim, fields = layer.self_attn.head_dim, self._fields
        fields.hidden, fields.heads, fields.kv_heads = hidden, queries // dim, keys // dim
        fields.dim, fields.inner, self._widest = dim, inner, max(sizes)

    def __call__(self, x: Tensor, *rest: Any, **options: Any) -> Any:
        layout, fields, tokens = options.get("layout"), self._fields, x.shape[1]
        if rest or not isinstance(layout, PagedLayout):
            return self._own(x, *rest, **options)
        cos, sin = map(readable, options["position_embeddings"])
        if not cos.shape == sin.shape == (1, tokens, fields.dim):  # only part of each head is rotated
            return self._own(x, **options)
        x, dtype = readable(x), x.dtype
        assert x.shape == (1, len(layout.positions), fields.hidden)
        part, mask, attention = tokens * self._widest, options.get("attention_mask"), self._layer.self_attn
        y, work = torch.empty_like(x), x.new_empty(5 * part)
        heads = [
            (work.data_ptr() + index * part * work.itemsize, fields.dim, count * fields.dim)
            for index, count in enumerate((fields.heads, fields.kv_heads, fields.kv_heads))
        ]
        scoring = Scoring(attention, attention.scaling, None, mask.size if mask else None)
        step = layout.next_layer(heads, (fields.heads, fields.kv_heads, fields.dim, fields.dim), scoring)
        addresses = (tensor.data_ptr() for tensor in (layout.scratch, x, cos, sin, y, work))
        self._kernel(
            ctypes.addressof(fields), ctypes.addressof(step), *addresses, part, tokens, layout.threads
        )
        return y.to(dtype)
