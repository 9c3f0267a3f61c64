"""A model's repeated layers: the unit that is recomputed to save memory, and that ranks shard."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from burnish.model.kernels.linears import forwarding


def find_layers(model: Any) -> list[nn.Module]:
    """Only the outermost. One inside another would be recomputed otherwise than it was first computed."""
    found = [each for each in model.get_decoder().modules() if isinstance(each, GradientCheckpointingLayer)]
    inner = {part for layer in found for child in layer.children() for part in child.modules()}
    return [layer for layer in found if layer not in inner]


def recomputed(layers: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """A forward pass in here keeps only these layers' inputs. The gradient is the same, bit for bit.

    `transformers` does this only in training mode, which would turn dropout on.
    """
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    return forwarding({layer: partial(checkpoint, layer.forward, **options) for layer in layers})
