"""How evenly a mixture of experts spreads a batch's tokens over its experts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.core.metrics import Metrics
from burnish.core.sequences import TokenSequence
from burnish.model.kernels.experts import expert_layers
from burnish.model.tree import pack

Load = list[Tensor]  # for each layer, the number of tokens that went to each expert


class Routing:
    """Counts the experts that were chosen to predict each trained token.

    A token counts once for each sequence that trains it, however many share its computation, so the counts
    of micro-batches and of ranks add up to the same for any split.
    """

    def __init__(self, model: nn.Module, shares_prefixes: bool) -> None:
        self._sizes = {layer: base.num_experts for layer, base in expert_layers(model)}
        self._shares_prefixes = shares_prefixes
        self._sequences: Sequence[TokenSequence] = ()
        self._chosen: dict[nn.Module, list[Tensor]] = {}  # [tokens, top k], for each call of the layer

    @contextmanager
    def watching(self, sequences: Sequence[TokenSequence]) -> Iterator[None]:
        """Around one forward pass. A layer that is recomputed later, for its gradient, is not seen again."""
        self._sequences, self._chosen = sequences, {}
        hooks = [layer.register_forward_pre_hook(self._note, with_kwargs=True) for layer in self._sizes]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def load(self) -> Load:
        """Of the last pass that was watched. It is on the CPU, so that it can go to other ranks."""
        rows, load = self._rows() if self._chosen else [], []
        for layer, calls in self._chosen.items():
            repeats = len(calls) // len(rows)  # a model may go through a layer several times
            chosen = torch.cat([ids.cpu()[rows[call // repeats]] for call, ids in enumerate(calls)])
            load.append(chosen.flatten().bincount(minlength=self._sizes[layer]))
        return load

    def _note(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._chosen.setdefault(layer, []).append([*args, *kwargs.values()][1])

    def _rows(self) -> list[Tensor]:
        """For each call of the model, the rows that predict trained tokens. They count back from the last
        row, since a prefix that was computed earlier is left out of a call.
        """
        before = [np.asarray(sequence.trained) - 1 for sequence in self._sequences]
        contexts = [sequence.context for sequence in self._sequences]
        if not self._shares_prefixes:
            return [torch.tensor(places) - len(ids) for places, ids in zip(before, contexts, strict=True)]
        tree = pack(contexts)
        nodes = [torch.as_tensor(path[places]) for path, places in zip(tree.paths, before, strict=True)]
        return [torch.cat(nodes) - len(tree.tokens)]


def balance_metrics(loads: Sequence[Load]) -> Metrics:
    """From the loads of all of a batch's micro-batches. Each is a mean over the layers."""
    layers = [torch.stack(counts).sum(0).double() for counts in zip(*loads, strict=True)]
    if not layers:
        return {}
    shares = [counts / counts.sum() for counts in layers]
    measures = {
        "load_balance": [torch.special.entr(share).sum().exp() / len(share) for share in shares],
        "max_load": [share.max() * len(share) for share in shares],
        "frac_unused": [share.eq(0).double().mean() for share in shares],
    }
    return {f"experts/{name}": torch.stack(values).mean().item() for name, values in measures.items()}
