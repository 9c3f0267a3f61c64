"""A model's repeated layers: the unit that is recomputed to save memory, and that ranks shard."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer


def find_layers(model: Any) -> list[nn.Module]:
    return [layer for layer in model.get_decoder().modules() if isinstance(layer, GradientCheckpointingLayer)]


@contextmanager
def recomputed(layers: Sequence[nn.Module]) -> Iterator[None]:
    """A forward pass in here keeps only these layers' inputs. The gradient is the same, bit for bit.

    `transformers` does this only in training mode, which would turn dropout on.
    """
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
