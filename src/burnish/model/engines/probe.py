"""Chooses an engine at start-up, by checking each against the model's own forward pass."""

import ctypes
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from burnish.core.sequences import TokenSequence, shared_length
from burnish.errors import InputError, describe, is_out_of_memory
from burnish.model.devices import check_range
from burnish.model.engines.base import Engine, TokenScores, Unsupported
from burnish.model.engines.fast import FastEngine
from burnish.model.engines.plain import PlainEngine
from burnish.ranks import Ranks

# The mean gap in log-probability that rounding explains. In bf16, SmolLM2-135M's comes to 0.05.
_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.2, torch.float16: 0.04}
_PROMPT, _ANSWER = 6, 4
_TILE = 64  # queries that an attention kernel takes at once, or a multiple of that


@torch.no_grad()
def choose_engine(
    model: Any, dtype: torch.dtype, matmul: str, fast: bool, kernels: ctypes.CDLL | None
) -> tuple[Engine, str | None]:
    """The engine to use. If it is plain though `fast` was wanted, or lacks the `kernels`, also the reason."""
    sequences = _sequences(model.config.get_text_config().vocab_size)
    plain = PlainEngine(model, dtype)
    try:
        expected = plain.score(sequences, 1.0).logprobs.view(-1, _ANSWER)
        ragged = _ragged(model.config.get_text_config(), plain) if fast else None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The model's own forward pass fails ({describe(error)}). Check the model."
        ) from error
    check_range(dtype, expected, *(ragged[1:] if ragged else ()))
    if not expected.isfinite().all():
        raise InputError("The model gives non-finite outputs. Check its weights, or try dtype=float32.")

    reason, attempts = None, [(matmul, kernels), ("torch", None)] if kernels else [(matmul, None)]
    for products, own in attempts if fast else ():
        try:
            engine = FastEngine(model, dtype, products, own)
        except Unsupported as error:
            reason = str(error)
            break
        with engine.active():
            fault = _leak(model, partial(engine.score, temperature=1.0), sequences)
            fault = fault or _disagreement(engine, sequences, expected, _TOLERANCE[dtype])
            fault = fault or (ragged and _ragged_fault(engine, *ragged, _TOLERANCE[dtype]))
        if fault is None:
            return engine, reason
        reason = fault
    paddings = (False,) if _sees_padding(model, plain, sequences[0]) else (True, False)
    for plain.use_cache, plain.pads in product((True, False), paddings):  # the first that is right
        if _disagreement(plain, sequences, expected, _TOLERANCE[dtype]) is None:
            break
    return plain, reason


@torch.no_grad()
def unchecked_engine(model: Any, dtype: torch.dtype, fast: bool) -> tuple[Engine, str | None]:
    """The same for a hollow model, which shows only whether the fast path runs. See `sharded_fault`."""
    if not fast:
        return PlainEngine(model, dtype), None
    try:
        engine = FastEngine(model, dtype, "torch")
        engine.score(_sequences(model.config.get_text_config().vocab_size), 1.0)
    except Exception as error:
        return PlainEngine(model, dtype), _failure(error)
    return engine, None


@torch.no_grad()
def sharded_fault(
    model: Any,
    engine: FastEngine,
    dtype: torch.dtype,
    run: Callable[[Callable[[], TokenScores]], TokenScores],
    ranks: Ranks,
) -> str | None:
    """How scoring departs from the model's own forward pass, if it does. `run` gathers the weights."""

    def score(sequences: list[TokenSequence], using: Engine = engine) -> TokenScores:
        return run(partial(using.score, sequences, 1.0))

    sequences = _sequences(model.config.get_text_config().vocab_size)
    expected = score(sequences, PlainEngine(model, dtype)).logprobs
    with engine.active():
        gap = (score(sequences).logprobs - expected).abs().mean().item()
        fault = _leak(model, score, sequences)
    if not gap <= _TOLERANCE[dtype]:
        fault = fault or f"its log-probabilities differ there by {gap:.2g}"
    return next(filter(None, ranks.gather(lambda: fault)), None)


@torch.no_grad()
def decoding_fault(
    engine: FastEngine, dtype: torch.dtype, changes: Callable[[], AbstractContextManager[None]]
) -> str | None:
    """How decoding under these `changes` departs from scoring without them, if it does."""
    sequences = _sequences(len(engine.head.linear.weight))
    expected = engine.score(sequences, 1.0).logprobs.view(-1, _ANSWER)
    with engine.active(), changes():
        return _disagreement(engine, sequences, expected, _TOLERANCE[dtype])


def _sequences(vocabulary: int) -> list[TokenSequence]:
    """Two prompts that start alike, one of them with two answers."""
    rng = random.Random(0)

    def ids(count: int) -> tuple[int, ...]:
        return tuple(rng.randrange(vocabulary // 8, vocabulary // 2) for _ in range(count))

    prefix = ids(2)
    first, second = prefix + ids(_PROMPT - 2), prefix + ids(_PROMPT - 2)
    trained = range(_PROMPT, _PROMPT + _ANSWER)
    return [TokenSequence(prompt + ids(_ANSWER), trained) for prompt in (first, second, first)]


def _leak(
    model: Any, score: Callable[[list[TokenSequence]], TokenScores], sequences: list[TokenSequence]
) -> str | None:
    """Whether a layer mixes tokens by itself, and so lets one branch of a tree see another."""
    first, second = sorted(sequences[:2], key=lambda sequence: sequence.ids)  # as the tree has them
    others = slice(shared_length(first.ids, second.ids), len(first.context))
    try:
        leaks = _depends(model, lambda: score([first, second]).logprobs[_ANSWER:], others)
    except Exception as error:
        return _failure(error)
    return "it has a layer that mixes tokens in a way that Burnish does not implement" if leaks else None


def _sees_padding(model: Any, plain: PlainEngine, sequence: TokenSequence) -> bool:
    ids = torch.tensor([sequence.ids], device=plain.device)
    options = plain.padding([_ANSWER], len(sequence.ids), len(sequence.ids))
    try:
        return _depends(
            model, lambda: plain.forward(ids, 1, use_cache=False, **options).logits[0, -1, :1], slice(_PROMPT)
        )
    except Exception as error:
        return bool(_failure(error))


def _depends(model: Any, compute: Callable[[], Tensor], tokens: slice) -> bool:
    """Whether a result has any gradient by these tokens' embeddings. Rounding cannot hide that."""
    embedded: list[Tensor] = []

    def watch(_layer: Any, _ids: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # which the model may change in place

    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
        result = compute().sum()
    if not result.requires_grad:  # in inference mode
        return False
    # Not `!= 0`: in fp16, a gradient that overflows is NaN everywhere.
    return bool((torch.autograd.grad(result, embedded[0])[0][0, tokens].abs() > 0).any())


def _ragged(config: Any, plain: PlainEngine) -> tuple[list[TokenSequence], Tensor] | None:
    """Tokens that might follow a context of 64n + 1, with their log-probabilities.

    A kernel treats a last tile of one query as a case of its own, and a mean over all rows would hide it.
    """
    if 0 < (getattr(config, "max_position_embeddings", None) or 0) <= _TILE + 1:
        return None
    ids = tuple(random.Random(1).choices(range(config.vocab_size // 8, config.vocab_size // 2), k=2 * _TILE))
    context, targets = ids[: _TILE + 1], ids[_TILE + 1 :]
    logits = plain.forward(torch.tensor([context], device=plain.device), 1, use_cache=False).logits[0, -1]
    sequences = [TokenSequence((*context, target), (len(context),)) for target in targets]
    return sequences, logits.float().log_softmax(-1)[list(targets)]


def _ragged_fault(
    engine: Engine, sequences: list[TokenSequence], expected: Tensor, tolerance: float
) -> str | None:
    gap = (engine.score(sequences, 1.0).logprobs - expected).abs().mean().item()
    # One row's rounding does not average out as that of many does.
    return None if gap <= 3 * tolerance else f"after {_TILE + 1} tokens it is off there by {gap:.2g}"


def _disagreement(
    engine: Engine, sequences: list[TokenSequence], expected: Tensor, tolerance: float
) -> str | None:
    """How the engine's scoring or decoding departs from `expected` [sequences, tokens], if it does."""
    try:
        scored = engine.score(sequences, 1.0).logprobs.view(-1, _ANSWER)
        answers = torch.tensor([sequence.ids[_PROMPT:] for sequence in sequences])
        decoder, parents = engine.decoder(), [0, 1, 0]
        prompts = [sequence.ids[:_PROMPT] for sequence in sequences[:2]]
        logits = [decoder.prefill([*prompts, prompts[0] * 2])[parents]]  # any padding shows beside the last
        for tokens in answers.T[:-1]:
            logits.append(decoder.decode(parents, [(token,) for token in tokens.tolist()]))
            parents = [0, 1, 2]
        decoded = (
            torch.stack(logits, 1).log_softmax(-1).gather(2, answers[..., None].to(scored.device))[..., 0]
        )
    except Exception as error:
        return _failure(error)
    gap = torch.stack([scored - expected, decoded - expected]).abs().mean((1, 2)).max().item()
    return None if gap <= tolerance else f"its log-probabilities differ there by {gap:.2g}"


def _failure(error: Exception) -> str:
    """An architecture that we have never met can fail in any way."""
    if is_out_of_memory(error):
        raise error
    return str(error) if isinstance(error, Unsupported) else f"it fails there ({describe(error)})"
