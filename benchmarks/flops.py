"""Counts the operations in Burnish's products with the model's weights."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch

from burnish.core.metrics import Stopwatch
from burnish.model.engines.fast import FastEngine
from burnish.model.head import Head
from burnish.model.kernels.matmul import MATMULS


@contextmanager
def counting() -> Iterator[list[dict[str, float]]]:
    """The operations of each step, by phase. Attention, experts and LoRA's small products are left out."""
    steps: list[dict[str, float]] = [{}]
    total, timed, hidden, logits = Counter[str](), Stopwatch.phase, FastEngine.hidden, Head.logits

    def counted(linear: Any, x: Any, *operands: Any) -> Any:
        y = linear(x, *operands)
        total["flops"] += 2 * x.numel() * y.shape[-1] * (not torch.is_inference_mode_enabled())
        return y

    # Sampling has products of its own, so it is counted by its tokens.
    def counted_body(engine: FastEngine, tokens: Any, *rest: Any) -> Any:
        if torch.is_inference_mode_enabled():
            total["flops"] += 2 * len(tokens) * weights(engine)
        return hidden(engine, tokens, *rest)

    def counted_head(head: Head, rows: Any) -> Any:
        total["flops"] += 2 * len(rows) * head.linear.weight.numel()
        return logits(head, rows)

    weights = cache(lambda engine: sum(linear.weight.numel() for linear in engine._linears))

    @contextmanager
    def phase(clock: Stopwatch, name: str) -> Iterator[None]:
        total.clear()
        with timed(clock, name):
            yield
        steps[-1][name] = total["flops"]
        if name == "gradient":
            steps.append({})

    matmuls = {name: replace(each, linear=partial(counted, each.linear)) for name, each in MATMULS.items()}
    with (
        patch.dict(MATMULS, matmuls),
        patch.object(FastEngine, "hidden", counted_body),
        patch.object(Head, "logits", counted_head),
        patch.object(Stopwatch, "phase", phase),
    ):
        yield steps
