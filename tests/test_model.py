"""The fast path against the model's own forward pass."""

import gc
import itertools
import random
import weakref
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import transformers

from burnish.core.sequences import TokenSequence
from burnish.model.engines.base import LOGPROBS_ONLY, Wanted
from burnish.model.engines.fast import FastEngine
from burnish.model.engines.plain import PlainEngine
from burnish.model.head import Head
from burnish.model.kernels import matmul
from burnish.model.kernels.native.library import library
from burnish.model.micro_batches import in_micro_batches
from burnish.model.mixers import attention
from burnish.model.splitting import split_sequences
from burnish.model.tree import pack

DEVICES = [
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")),
    pytest.param(
        "mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")
    ),
]


def forest(seed=0, prompts=3, group=4):
    """Groups behind a shared prefix, with completions that overlap, repeat and contain one another."""
    rng = random.Random(seed)

    def ids(low, high, top=tiny.VOCABULARY):
        return tuple(rng.randrange(5, top) for _ in range(rng.randint(low, high)))

    prefix, sequences = ids(9, 9), []
    for _ in range(prompts):
        prompt = prefix + ids(1, 30)
        answers = [ids(0, 3, top=7) + ids(1, 25) for _ in range(group)]
        answers += [answers[0], answers[1][:1], answers[2] + ids(2, 2)]
        sequences += [TokenSequence(prompt + a, range(len(prompt), len(prompt) + len(a))) for a in answers]
    return sequences


def scores_and_gradient(policy, sequences, temperature=0.7):
    scores = policy.engine.score(sequences, temperature).logprobs
    (scores @ torch.linspace(-1, 2, len(scores), device=scores.device)).backward()
    return scores.detach().cpu(), tiny.take_gradient(policy.weights.parameters.values())


def by_prompt(policy, sequences, work):
    return in_micro_batches(policy, [[sequence] for sequence in sequences], work, by_prompt=True)


def micro_batched_gradient(policy, sequences):
    def work(indices):
        logprobs = policy.score([sequences[index] for index in indices], 0.7).logprobs
        weights = [index - 3.5 for index in indices for _ in sequences[index].trained]
        (logprobs @ torch.tensor(weights)).backward()

    return by_prompt(policy, sequences, work), tiny.take_gradient(policy.weights.parameters.values())


def assert_same(policy, oracle, sequences, tolerance=1e-4):
    (scores, gradient), (expected, expected_gradient) = (
        scores_and_gradient(p, sequences) for p in (policy, oracle)
    )
    assert (scores - expected).abs().max() < tolerance
    assert tiny.relative_error(gradient, expected_gradient) < tolerance


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("kind", tiny.FAST)
@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "torch"])
def test_fast_scores_and_gradients_match_the_plain_path(monkeypatch, model_folder, kind, lora, kernels):
    product = "native" if kernels and library() else "onednn" if matmul.has_onednn() else "torch"
    fast = tiny.policy(model_folder(kind), lora, matmul=product, kernels=kernels)
    assert bool(fast.engine.kernels) == (product == "native")
    assert isinstance(fast.engine, FastEngine), fast.fallback_reason
    monkeypatch.setattr(Head, "chunk_rows", 37)
    assert_same(fast, tiny.policy(model_folder(kind), lora, fast=False), forest())


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("kind", tiny.FAST)
def test_micro_batches_read_their_shared_prefix_once_and_give_the_plain_gradient(
    model_folder, kind, lora, checkpointing
):
    fast = tiny.policy(model_folder(kind), lora, tokens_per_pass=40, checkpointing=checkpointing)
    sequences, read = forest(), []
    assert fast.longest_prefix > 9
    fast.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: read.append(ids[0][0].tolist())
    )
    assert len(micro_batched_gradient(fast, sequences)[0]) > 3
    assert read[0] == list(sequences[0].ids[:9]) and all(ids[:9] != read[0] for ids in read[1:])
    oracle = tiny.policy(model_folder(kind), lora, fast=False)
    assert tiny.relative_error(*(micro_batched_gradient(p, sequences)[1] for p in (fast, oracle))) < 1e-4


def test_the_reference_remembers_its_prefix_and_the_policy_does_not(model_folder):
    policy, sequences, read = tiny.policy(model_folder(), tokens_per_pass=40), forest(), []

    @torch.no_grad()
    def scores():
        results = by_prompt(policy, sequences, lambda own: policy.score([sequences[i] for i in own], 1.0))
        return torch.cat([result.logprobs for result in results])

    start = scores()
    policy.weights.freeze_reference()
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: read.append(ids[0][0].tolist())
    )
    for seed in (1, 2):
        tiny.jolt(policy.weights.parameters.values(), 0.05, seed)
        with policy.weights.as_reference():
            assert torch.equal(scores(), start)
        assert not torch.allclose(scores(), start)
    assert read.count(list(sequences[0].ids[:9])) == 1 + 2


@pytest.mark.parametrize("looped", [False, True])
def test_a_prefix_stops_short_of_what_is_scored_and_of_a_layer_that_runs_twice(model_folder, looped):
    sequences = [TokenSequence((*range(10, 40), n, n), range(4, 32)) for n in range(50, 54)]
    policies = [tiny.policy(model_folder(), False, tokens_per_pass=8, fast=fast) for fast in (True, False)]
    for policy in policies * looped:
        layers = policy.model.get_decoder().layers
        layers[1] = layers[0]
    assert (policies[0].longest_prefix > 4) != looped
    assert tiny.relative_error(*(micro_batched_gradient(p, sequences)[1] for p in policies)) < 1e-4


def test_a_recomputed_prefix_gives_the_same_bits_and_is_freed_without_a_backward_pass(model_folder):
    kept, recomputed = (
        tiny.policy(model_folder(), tokens_per_pass=40, checkpointing=c) for c in (False, True)
    )
    assert torch.equal(*(micro_batched_gradient(p, forest())[1] for p in (kept, recomputed)))
    with recomputed.memory.holding(1, 1):
        key = weakref.ref(recomputed.engine.read((5, 6, 7)).attended[-1].key)
    gc.collect()
    assert key() is None


def among_candidates(sequences):
    """As if drawn under top-k: each trained token with a few others."""
    return [
        replace(
            s, candidates=[np.unique(np.int32([s.ids[place], 5, 6, 7, 90 + place])) for place in s.trained]
        )
        for s in sequences
    ]


def entropy_and_gradient(policy, sequences, with_logprobs):
    scores = policy.engine.score(sequences, 0.7, Wanted(entropy_gradient=True))
    weights = torch.linspace(-1, 2, len(scores.entropy))
    loss = scores.entropy @ weights
    (loss + 0.1 * scores.logprobs @ weights.flip(0) if with_logprobs else loss).backward()
    return scores.entropy.detach(), tiny.take_gradient(policy.weights.parameters.values())


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"),
    [
        *((kind, torch.float32, 1e-4) for kind in ("llama", "gemma2", "granite", "phi")),  # each kind of head
        ("llama", torch.bfloat16, 0.15),
    ],
)
def test_the_entropy_and_its_gradient_match_the_plain_path(
    model_folder, monkeypatch, kind, dtype, tolerance, lora
):
    policies = tiny.policy(model_folder(kind), lora, dtype), tiny.policy(model_folder(kind), lora, fast=False)
    assert isinstance(policies[0].engine, FastEngine), policies[0].fallback_reason
    monkeypatch.setattr(Head, "chunk_rows", 37)
    whole = forest(prompts=1)
    for sequences, with_logprobs in ((whole, False), (whole, True), (among_candidates(whole), False)):
        (entropy, gradient), (expected, expected_gradient) = (
            entropy_and_gradient(policy, sequences, with_logprobs) for policy in policies
        )
        assert (entropy - expected).abs().max() < tolerance
        assert tiny.relative_error(gradient, expected_gradient) < tolerance


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])
def test_the_statistics_are_those_of_the_models_own_logits_and_come_only_when_asked_for(model_folder, fast):
    policy, ids = tiny.policy(model_folder(), fast=fast), forest()[0].ids
    likeliest = policy.model(torch.tensor([ids])).logits[0, -1].argmax().item()
    sequences = [TokenSequence((*ids, likeliest), range(1, len(ids) + 1))]
    logits = policy.model(torch.tensor([ids])).logits[0]
    entropy = torch.distributions.Categorical(logits=logits / 0.7).entropy()

    assert policy.score(sequences, 0.7, LOGPROBS_ONLY)[1:] == (None,) * 5
    scores = policy.score(sequences, 0.7, Wanted(stats=True))
    assert not any(field.requires_grad for field in scores[1:4])
    torch.testing.assert_close(scores.entropy, entropy)
    torch.testing.assert_close(scores.mean_logit, logits.mean(-1))
    assert scores.is_likeliest.tolist() == (logits.argmax(-1) == torch.tensor(sequences[0].ids[1:])).tolist()

    gradients = []
    for values in (policy.score(sequences, 0.7, Wanted(entropy_gradient=True)).entropy, entropy):
        values.sum().backward()
        gradients.append(tiny.take_gradient(policy.weights.parameters.values()))
    assert tiny.relative_error(*gradients) < 1e-4


def test_torch_products_match_too(model_folder):
    assert_same(
        tiny.policy(model_folder(), matmul="torch"), tiny.policy(model_folder(), fast=False), forest(1)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_an_accelerator_matches_the_cpu(model_folder, kind, device):
    fast = tiny.policy(model_folder(kind), device=device)
    assert isinstance(fast.engine, FastEngine), fast.fallback_reason
    assert_same(fast, tiny.policy(model_folder(kind), fast=False), forest(), tolerance=1e-3)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_bf16_is_close_and_trains_fp32_weights(model_folder, lora):
    policy = tiny.policy(model_folder(), lora, torch.bfloat16)
    assert isinstance(policy.engine, FastEngine), policy.fallback_reason
    assert {parameter.dtype for parameter in policy.weights.parameters.values()} == {torch.float32}
    assert_same(policy, tiny.policy(model_folder(), lora, fast=False), forest(), tolerance=0.15)


@pytest.mark.parametrize("kind", ["gemma2", "lfm2"])
def test_the_plain_path_is_the_models_own_eager_forward(model_folder, kind):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder(kind), attn_implementation="eager")
    ids = forest()[0].ids
    trained = [3, 4, 9, len(ids) - 2]
    expected = (
        model(torch.tensor([ids]))
        .logits[0]
        .log_softmax(-1)[[p - 1 for p in trained], [ids[p] for p in trained]]
    )
    for fast in (False, True):
        engine = tiny.policy(model_folder(kind), lora=False, fast=fast).engine
        torch.testing.assert_close(engine.score([TokenSequence(ids, trained)], 1.0).logprobs, expected)


def test_a_row_scores_the_same_alone_and_beside_others(model_folder):
    engine, sequences = tiny.policy(model_folder()).engine, forest(2)
    alone = [engine.score([sequence], 1.0).logprobs for sequence in sequences]
    torch.testing.assert_close(torch.cat(alone), engine.score(sequences, 1.0).logprobs)


def test_a_prompt_is_read_once_and_nothing_is_padded(model_folder):
    policy, read = tiny.policy(model_folder()), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: read.append(ids[0].numel()))
    prompt = tuple(range(10, 60))
    policy.engine.score([TokenSequence((*prompt, *[n] * n), range(50, 50 + n)) for n in (5, 9, 20)], 1.0)
    assert read == [50 + 4 + 8 + 19]


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_the_head_never_holds_more_than_a_chunk(model_folder, monkeypatch, lora):
    policy, rows, chunk = tiny.policy(model_folder(), lora), [], Head.chunk
    monkeypatch.setattr(Head, "chunk_rows", 16)
    monkeypatch.setattr(
        Head, "chunk", lambda self, raw, *rest: rows.append(len(raw)) or chunk(self, raw, *rest)
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape[-1:]) or t, lambda t: t):
        scores_and_gradient(policy, forest(prompts=1, group=3))
    assert max(rows) == 16
    assert (tiny.VOCABULARY,) not in saved


def test_a_model_with_other_recurrent_layers_falls_back_and_says_why(model_folder):
    policy = tiny.policy(model_folder("mamba"))
    assert isinstance(policy.engine, PlainEngine)
    assert policy.engine.use_cache
    assert policy.fallback_reason == "its recurrent layers cannot be replaced"


def test_the_probe_catches_a_difference_that_no_config_declares(model_folder, monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def sharpened(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        output.logits = output.logits * 1.01
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", sharpened)
    policy = tiny.policy(model_folder())
    assert isinstance(policy.engine, PlainEngine)
    assert "differ" in policy.fallback_reason
    assert_same(policy, tiny.policy(model_folder(), fast=False), forest(), tolerance=1e-9)


def test_a_gpus_attention_is_never_given_heads_that_share_memory(model_folder, monkeypatch):
    strides, kernel = [], torch.nn.functional.scaled_dot_product_attention

    def watched(query, key, value, *rest, **options):
        strides.extend([key.stride(1), value.stride(1)])
        return kernel(query, key, value, *rest, **options)

    monkeypatch.setattr(attention, "_TAKES_SHARED_HEADS", set())
    policy, oracle = tiny.policy(model_folder(), kernels=False), tiny.policy(model_folder(), fast=False)
    assert_same(policy, oracle, forest())
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    policy.engine.score(forest(), 1.0)
    decoder = policy.engine.decoder()
    decoder.prefill([(5, 6, 7)])
    decoder.decode([0, 0], [(8,), (9,)])
    assert policy.fallback_reason is None and strides and 0 not in strides


def test_the_probe_catches_a_kernel_whose_last_row_is_wrong_at_64n_plus_1(model_folder, monkeypatch):
    right = attention.attend

    def faulty(query, key, value, mask, scoring):
        if query.shape[2] % 64 == 1 < query.shape[2] and not torch.is_grad_enabled():
            mask = torch.cat([mask[:-1], mask[:1]])
        return right(query, key, value, mask, scoring)

    monkeypatch.setattr(attention, "attend", faulty)
    assert "after 65 tokens" in tiny.policy(model_folder(), kernels=False).fallback_reason


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_the_reference_stays_the_starting_policy(model_folder, lora):
    policy, sequences = tiny.policy(model_folder(), lora), forest(prompts=1)
    start = policy.engine.score(sequences, 1.0).logprobs
    policy.weights.freeze_reference()
    for parameter in policy.weights.parameters.values():
        parameter.data = parameter.data.clone()  # as a callback may replace them
    tiny.jolt(policy.weights.parameters.values(), 0.05, seed=1)
    with policy.weights.as_reference():
        assert torch.equal(policy.engine.score(sequences, 1.0).logprobs, start)
    assert (policy.engine.score(sequences, 1.0).logprobs - start).abs().mean() > 0.01


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_prefix_once_and_knows_its_ancestors(seed):
    rng = random.Random(seed)
    sequences = [tuple(rng.choices(range(3), k=rng.randint(1, 6))) for _ in range(12)]
    tree = pack(sequences)
    assert len(tree.tokens) == len({ids[:end] for ids in sequences for end in range(1, len(ids) + 1)})
    for ids, path in zip(sequences, tree.paths, strict=True):
        assert tuple(tree.tokens[path].tolist()) == ids
        assert tree.positions[path].tolist() == list(range(len(ids)))
        assert [j for j in range(path[-1] + 1) if path[-1] < tree.subtree_end[j]] == path.tolist()


@pytest.mark.parametrize("budget", [1, 60, 150, 250, 10_000])
@pytest.mark.parametrize("seed", range(4))
def test_micro_batches_cover_everything_within_the_budget_and_keep_groups_whole(seed, budget):
    sequences = forest(seed)
    micro_batches = split_sequences(sequences, budget)

    def size(indices):
        return len(pack([sequences[index].context for index in indices]).tokens)

    assert sorted(index for indices in micro_batches for index in indices) == list(range(len(sequences)))
    for indices in micro_batches:
        longest_prompt = max(sequences[index].trained[0] for index in indices)
        assert len(indices) == 1 or size(indices) <= max(budget, longest_prompt + budget // 2)
    for group in (range(start, start + 7) for start in range(0, len(sequences), 7)):
        assert size(group) > budget or any(set(group) <= set(indices) for indices in micro_batches)


def test_a_prompt_over_the_budget_is_still_shared():
    prompt = (5,) * 1100
    assert (
        len(split_sequences([TokenSequence(prompt + (n,) * 20, range(1100, 1120)) for n in range(8)], 1024))
        == 1
    )


@pytest.mark.parametrize(
    ("rivals", "expected"),
    [({"even": [1.0]}, "first"), ({"lucky": [0.6, 0.6, 1.4]}, "first"), ({"fast": [0.5] * 5 + [3]}, "fast"),
     ({"fast": [0.8], "faster": [0.5], "slow": [2]}, "faster"), ({}, "first")],
)  # fmt: skip
def test_another_product_is_chosen_only_if_it_is_faster_in_most_rounds(rivals, expected):
    times = {name: itertools.cycle(each) for name, each in ({"first": [1.0]} | rivals).items()}
    assert matmul.clearly_fastest(tuple(times), lambda name: next(times[name])) == expected
