"""Chooses an engine at start-up, by checking each against the model's own forward pass."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from burnish.errors import InputError, describe
from burnish.model.attention import Unsupported
from burnish.model.engine import Engine, is_out_of_memory
from burnish.model.fast import FastEngine
from burnish.model.plain import PlainEngine
from burnish.model.tree import Example

# The mean gap in log-probability that rounding explains. In bf16, SmolLM2-135M's comes to 0.05.
_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.2}
_PROMPT, _ANSWER = 6, 4
_TILE = 64  # queries that an attention kernel takes at once, or a multiple of that


@torch.no_grad()
def choose_engine(model: Any, dtype: torch.dtype, matmul: str, fast: bool) -> tuple[Engine, str | None]:
    """The engine to use and, if the fast one was wanted but cannot be, the reason."""
    examples = _examples(model.config.get_text_config().vocab_size)
    plain = PlainEngine(model, dtype)
    try:
        expected = torch.stack(plain.score(examples, 1.0))
        ragged = _ragged(model.config.get_text_config(), plain) if fast else None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The model's own forward pass fails ({describe(error)}). Check the model."
        ) from error
    if not expected.isfinite().all():
        raise InputError("The model gives non-finite outputs. Check its weights, or try dtype=float32.")

    reason = None
    if fast:
        try:
            engine = FastEngine(model, dtype, matmul)
        except Unsupported as error:
            reason = str(error)
        else:
            reason = _disagreement(engine, examples, expected, _TOLERANCE[dtype])
            reason = reason or (ragged and _ragged_fault(engine, *ragged, _TOLERANCE[dtype]))
            if reason is None:
                return engine, None
            engine.release()
    plain.use_cache = _disagreement(plain, examples, expected, _TOLERANCE[dtype]) is None
    return plain, reason


@torch.no_grad()
def decoding_fault(
    engine: FastEngine, dtype: torch.dtype, changes: Callable[[], AbstractContextManager[None]]
) -> str | None:
    """How decoding under these `changes` departs from scoring without them, if it does."""
    examples = _examples(len(engine.head.linear.weight))
    expected = torch.stack(engine.score(examples, 1.0))
    with changes():
        return _disagreement(engine, examples, expected, _TOLERANCE[dtype])


def _examples(vocabulary: int) -> list[Example]:
    """Two prompts that start alike, one of them with two answers."""
    rng = random.Random(0)

    def ids(count: int) -> tuple[int, ...]:
        return tuple(rng.randrange(vocabulary // 8, vocabulary // 2) for _ in range(count))

    opening = ids(2)
    first, second = opening + ids(_PROMPT - 2), opening + ids(_PROMPT - 2)
    scored = range(_PROMPT, _PROMPT + _ANSWER)
    return [Example(prompt + ids(_ANSWER), scored) for prompt in (first, second, first)]


def _ragged(config: Any, plain: PlainEngine) -> tuple[list[Example], Tensor] | None:
    """Tokens that might follow a context of 64n + 1, with their log-probabilities.

    A kernel treats a last tile of one query as a case of its own, and a mean over all rows would hide it.
    """
    if 0 < (getattr(config, "max_position_embeddings", None) or 0) <= _TILE + 1:
        return None
    ids = tuple(random.Random(1).choices(range(config.vocab_size // 8, config.vocab_size // 2), k=2 * _TILE))
    context, targets = ids[: _TILE + 1], ids[_TILE + 1 :]
    logits = plain.forward(torch.tensor([context], device=plain.device), 1, use_cache=False).logits[0, -1]
    examples = [Example((*context, target), (len(context),)) for target in targets]
    return examples, logits.float().log_softmax(-1)[list(targets)]


def _ragged_fault(engine: Engine, examples: list[Example], expected: Tensor, tolerance: float) -> str | None:
    gap = (torch.cat(engine.score(examples, 1.0)) - expected).abs().mean().item()
    # One row's rounding does not average out as that of many does.
    return None if gap <= 3 * tolerance else f"after {_TILE + 1} tokens it is off there by {gap:.2g}"


def _disagreement(engine: Engine, examples: list[Example], expected: Tensor, tolerance: float) -> str | None:
    """How the engine's scoring or decoding departs from `expected` [examples, tokens], if it does."""
    try:
        scored = torch.stack(engine.score(examples, 1.0))
        answers = torch.tensor([example.ids[_PROMPT:] for example in examples])
        decoder, parents = engine.decoder(), [0, 1, 0]
        logits = [decoder.start([example.ids[:_PROMPT] for example in examples[:2]])[parents]]
        for tokens in answers.T[:-1]:
            logits.append(decoder.advance(parents, [(token,) for token in tokens.tolist()]))
            parents = [0, 1, 2]
        decoded = (
            torch.stack(logits, 1).log_softmax(-1).gather(2, answers[..., None].to(scored.device))[..., 0]
        )
    except Unsupported as error:
        return str(error)
    except Exception as error:  # an architecture that we have never met can fail in any way
        if is_out_of_memory(error):
            raise
        return f"it fails there ({describe(error)})"
    gap = torch.stack([scored - expected, decoded - expected]).abs().mean((1, 2)).max().item()
    return None if gap <= tolerance else f"its log-probabilities differ there by {gap:.2g}"
