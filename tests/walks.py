"""Puts an engine through trees and decode steps, beside the model's own forward pass."""

import random

import families
import tiny
import torch

from burnish.core.sequences import TokenSequence
from burnish.model.engines.plain import PlainEngine

TEXT_IDS = [token for token in range(5, tiny.VOCABULARY) if token not in families.MEDIA_IDS]


def text(rng, length):
    return tuple(rng.choices(TEXT_IDS, k=length))


def branching(longest=20):
    """Two groups behind a prefix. Forks follow one another closely, and one answer begins another."""
    rng = random.Random(0)
    prefix, start, answer = text(rng, 9), text(rng, 1), text(rng, longest)
    first, second = prefix + text(rng, 2), prefix + text(rng, 12)
    pairs = [(first, start + answer), (first, start + answer[:6]), (first, start + text(rng, 3))]
    pairs += [(first, text(rng, 14)), (second, text(rng, 10)), (second, text(rng, 2))]
    return [TokenSequence(p + a, range(len(p), len(p) + len(a))) for p, a in pairs]


def own_engine(policy):
    """The plain path, on the very same weights."""
    model = policy.model
    return PlainEngine(model.get_base_model() if hasattr(model, "peft_config") else model, policy.dtype)


def scores_and_gradients(policy, engine, sequences):
    scores = engine.score(sequences, 0.7).logprobs
    parameters = list(policy.weights.parameters.values())
    loss = scores @ torch.linspace(-1, 2, len(scores), device=scores.device)
    return scores.detach(), torch.autograd.grad(loss, parameters, materialize_grads=True)


def assert_scores_and_gradients_match(policy, sequences, tolerance=2e-4):
    """Each tensor is compared, since a gate's gradient is too small a part of the whole to show there."""
    (scores, gradients), (expected, expected_gradients) = (
        scores_and_gradients(policy, engine, sequences) for engine in (policy.engine, own_engine(policy))
    )
    assert (scores - expected).abs().max() < tolerance
    whole = torch.stack([gradient.norm() for gradient in expected_gradients]).norm()
    assert whole > 0
    for name, found, wanted in zip(policy.weights.parameters, gradients, expected_gradients, strict=True):
        assert (found - wanted).norm() < tolerance * (wanted.norm() + 0.01 * whole), name


# The parents and the lengths of the runs, step after step: forks, ends, waits, and runs of several tokens.
STEPS = [
    ([0, 1, 0, 2, 0], [1, 1, 1, 1, 1]),
    ([4, 4, 1, 2, 3], [1, 1, 1, 1, 0]),
    ([0, 4, 1, 2, 3], [1, 1, 1, 0, 0]),
    ([3, 0, 0, 4], [35, 2, 1, 0]),
    ([3, 0, 1], [1, 1, 1]),
]


@torch.no_grad()
def assert_decoding_matches(engine, model, steps=STEPS, tolerance=2e-4):
    rng, decoder = random.Random(1), engine.decoder()
    prompt = text(rng, 11)
    texts = [prompt, prompt[:7], text(rng, 1)]
    found = list(zip(texts, decoder.prefill(texts), strict=True))
    for parents, counts in steps:
        runs = [text(rng, count) for count in counts]
        texts = [texts[parent] + run for parent, run in zip(parents, runs, strict=True)]
        found += zip(texts[: len(runs) - counts.count(0)], decoder.decode(parents, runs), strict=True)
    everything = sorted({ids for ids, _ in found}, key=len, reverse=True)
    expected = {}
    for ids in everything:  # the longest first, whose forward pass answers for all that begin it
        if ids not in expected:
            logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0]
            expected |= {ids[: place + 1]: row for place, row in enumerate(logits)}
    for ids, logits in found:
        assert (logits.cpu() - expected[ids].cpu()).abs().max() < tolerance, len(ids)
