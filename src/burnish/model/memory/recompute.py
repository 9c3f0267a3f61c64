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
    return [layer for layer in model.get_decoder().modules() if isinstance(layer, GradientCheckpointingLayer)]


def recomputed(layers: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """A forward pass in here keeps only these layers' inputs. The gradient is the same, bit for bit.

    `transformers` does this only in training mode, which would turn dropout on.
    """
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    return forwarding({layer: partial(checkpoint, layer.forward, **options) for layer in layers})
