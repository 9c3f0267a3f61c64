"""Supplies the token mixing of recurrent and convolutional layers. The rest of each layer is the model's.

`transformers` has no interface for these, as it has for attention. But every model with one of these
mechanisms calls a function of the same name for it, and passes along its keyword arguments. We put a switch
in the function's place: a call that brings our layout comes here, and any other goes where it always did.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.model.engines.base import Unsupported
from burnish.model.mixers.attention import Layout
from burnish.model.mixers.base import Mixer, Mixing
from burnish.model.mixers.convolution import Convolution
from burnish.model.mixers.scan import CHUNK, Inputs, Scan


class HybridLayout:
    """A `Layout` for attention, if the model has any, together with the `Mixing` for the other layers."""

    def __init__(self, attention: Layout | None, mixing: Mixing) -> None:
        self.attend, self.mixing = attention and attention.attend, mixing


class _Site:
    """Takes the layout's place inside a layer, since the functions are not told which layer calls them."""

    def __init__(self, layout: HybridLayout, layer: nn.Module) -> None:
        self.attend, self.mixing, self.layer = layout.attend, layout.mixing, layer

    def mix(self, mixer: Mixer, owner: nn.Module | None = None) -> Tensor:
        return self.mixing.mix(self.layer if owner is None else owner, mixer)

    def function(self, name: str) -> Any:
        return getattr(sys.modules[type(self.layer).__module__], name)


class _Switch:
    def __init__(self, theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
        self._theirs, self._ours = theirs, ours

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(site := options.get("layout"), _Site):
            return self._ours(site, self._theirs, *arguments, **options)
        return self._theirs(*arguments, **options)


def recurrent_layers(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """A forward function for each layer that has a convolution, as all those with a known mechanism do."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for layer in model.modules():
        source = vars(sys.modules[type(layer).__module__]) if _has_convolution(layer) else {}
        for name in _MECHANISMS.keys() & source.keys():
            if not isinstance(source[name], _Switch):
                source[name] = _Switch(source[name], _MECHANISMS[name])
            forwards[layer] = partial(_forward, layer)
    return forwards


def _has_convolution(layer: nn.Module) -> bool:
    """An adapter may have wrapped it."""
    return any(isinstance(getattr(child, "base_layer", child), nn.Conv1d) for child in layer.children())


def _forward(layer: nn.Module, *arguments: Any, layout: HybridLayout | None = None, **options: Any) -> Any:
    if layout is None:
        raise Unsupported("its recurrent layers cannot be replaced")
    return type(layer).forward(layer, *arguments, layout=_Site(layout, layer), **options)


def _convolution(
    site: _Site,
    _theirs: Any,
    conv: nn.Conv1d,
    inputs: Tensor,
    _cache: None,
    _layer_index: int,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """[1, channels, tokens] to the same."""
    weight, fused = conv.weight.squeeze(1), site.function("causal_conv1d_fn")
    return site.mix(Convolution(inputs.squeeze(0).T, weight, conv.bias, activation, fused), conv).T[None]


def _delta_rule(
    site: _Site,
    theirs: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, tokens, heads, ...] each. The gate `g` has a value for each head, or for each of its channels."""
    if not use_qk_l2norm_in_kernel:
        raise Unsupported("its delta rule does not normalise its keys")

    def fused(inputs: Inputs, states: Tensor) -> tuple[Tensor, Tensor]:
        return theirs(
            *inputs[:3],
            g=inputs.decay.squeeze(3),
            beta=inputs.rate.squeeze(3),
            initial_state=states.contiguous(),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )

    fields = query, key, value, g.reshape(*beta.shape, -1), beta[..., None]
    return site.mix(Scan(Inputs(*(field.squeeze(0) for field in fields)), True, fused))[None], None


def _mamba2(
    site: _Site,
    _theirs: Any,
    layer: Any,
    value: Tensor,
    key: Tensor,
    query: Tensor,
    dt: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    """[1, tokens, ...] each. Mamba's papers call the value x, the key B and the query C."""
    log_decay = -layer.A_log.float().exp()  # of each head, in a unit of time
    rate = F.softplus(dt.squeeze(0).float() + layer.dt_bias).clamp(*layer.time_step_limit)[..., None]
    query, key = (field.squeeze(0).unflatten(1, (layer.n_groups, -1)) for field in (query, key))
    value = value.squeeze(0).unflatten(1, (layer.num_heads, -1))

    def fused(inputs: Inputs, states: Tensor) -> tuple[Tensor, Tensor]:
        output, states = site.function("mamba2_chunk_scan")(
            *(inputs.value, inputs.rate.squeeze(3), log_decay, inputs.key, inputs.query),
            chunk_size=CHUNK,
            initial_states=states.mT.contiguous(),
            return_final_states=True,
        )
        return output, states.mT

    output = site.mix(Scan(Inputs(query, key, value, rate * log_decay[:, None], rate), False, fused))
    return torch.addcmul(output, value, layer.D[:, None]).flatten(1)[None]


_MECHANISMS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2,
}
