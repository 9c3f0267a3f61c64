"""Measures a script's model on a data set when no run is going on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from burnish.config.load import load_config
from burnish.data.order import encode_held_out
from burnish.data.row import Row
from burnish.data.rows import ready_rows
from burnish.data.tally import Reporter
from burnish.methods.base import Evaluation
from burnish.model.loading.in_memory import LoadedModel
from burnish.rewards.base import TrainerState
from burnish.training.build import Setup, computing
from burnish.training.inputs import checked_inputs


def evaluate_loaded(
    settings: dict[str, Any],
    loaded: LoadedModel,
    reference: LoadedModel | None,
    start: dict[str, Tensor] | None,
    rows: list[Row],
    state: TrainerState,
    reporter: Reporter,
) -> Evaluation:
    """`start` has the weights from before training, for DPO's reference. Each rank measures by itself."""
    with ExitStack() as stack:
        for model in filter(None, (loaded, reference)):
            stack.callback(model.hand_back)
        config = loaded.adapt(load_config(settings, {"model": "in memory"}), has_ranks=False)
        inputs = stack.enter_context(
            checked_inputs(config, reporter, (table := ready_rows(rows, True), rows))
        )
        stack.enter_context(computing(None))
        setup = Setup(config, loaded.source(), reporter, table)
        encoded = encode_held_out(rows, setup.encoder, reporter)
        with _holding(loaded.model, start or {}):
            method = setup.method(inputs.code, None, loaded=loaded, reference=reference)
            stack.callback(method.parts.rollouts.close)
            method.prepare(encoded, (), None)
        result = method.evaluate(encoded, state)
    for warning in result.warnings:
        reporter.warn(warning)
    return result


def trained_weights(model: Any) -> dict[str, Tensor]:
    """A copy, on the CPU."""
    return {name: p.detach().to("cpu", copy=True) for name, p in model.named_parameters() if p.requires_grad}


@contextmanager
def _holding(model: Any, weights: dict[str, Tensor]) -> Iterator[None]:
    @torch.no_grad()
    def take(weights: dict[str, Tensor]) -> None:
        for name, tensor in weights.items():
            model.get_parameter(name).copy_(tensor)

    own = trained_weights(model) if weights else {}
    try:
        take(weights)
        yield
    finally:
        take(own)
