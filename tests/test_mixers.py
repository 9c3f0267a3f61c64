"""Recurrent and convolutional layers on the fast path, and what happens to those that it does not have."""

import random
from contextlib import nullcontext
from functools import partial

import families
import pytest
import tiny
import torch
import walks
from test_model import micro_batched_gradient
from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from burnish.core.sequences import TokenSequence
from burnish.model.engines import probe
from burnish.model.engines.fast import FastEngine
from burnish.model.engines.plain import PlainEngine
from burnish.model.memory import plan
from burnish.model.mixers import convolution, scan
from burnish.model.mixers.base import Step
from burnish.model.mixers.segments import Forest
from burnish.model.tree import pack

MECHANISMS = ["qwen3_5_text", "kimi_linear", "nemotron_h"]  # each has a convolution too
CPU = torch.device("cpu")


@pytest.mark.parametrize("gates", [1, 8], ids=["by-head", "by-channel"])
@pytest.mark.parametrize("strength", [0.01, 50], ids=["lasting", "fleeting"])
def test_chunks_give_the_delta_rule_of_transformers_token_by_token(gates, strength):
    torch.manual_seed(0)
    fields = [torch.randn(70, 2, size, requires_grad=True) for size in (8, 8, 5, gates, 1)]
    before = torch.randn(1, 2, 8, 1, 5, requires_grad=True)
    inputs = scan.Inputs(*fields[:3], -strength * fields[3].square(), 2 * fields[4].sigmoid())
    ours = scan.Scan(inputs, True, None).over(Forest.of_runs([0], [70], CPU), before)
    theirs = (torch_recurrent_gated_delta_rule if gates == 1 else recurrent_kimi_delta_attention)(
        *(field[None].squeeze(3) for field in inputs),
        initial_state=before.squeeze(3),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    results = []
    for outputs in (ours, theirs):
        flat = torch.cat([output.flatten() for output in outputs])
        results.append([flat, *torch.autograd.grad(flat.sin().sum(), [*fields, before], retain_graph=True)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= 2e-4 * expected.norm() + 1e-9


@pytest.mark.parametrize("name", MECHANISMS)
def test_the_functions_of_transformers_serve_the_same_tree_on_a_gpu(family_folder, monkeypatch, name):
    """There they call the fused kernels that are installed."""
    policy = tiny.policy(family_folder(name), lora=False)
    monkeypatch.setattr(scan, "_chunk", None)
    for module in (scan, convolution):
        monkeypatch.setattr(module, "OWN_KERNELS", set())
    walks.assert_scores_and_gradients_match(policy, walks.branching()[1:5])
    walks.assert_decoding_matches(policy.engine, policy.model)


@pytest.mark.parametrize(
    ("name", "checkpointing"), [("qwen3_5_text", True), ("zamba2", True), ("mamba2", False)]
)
def test_micro_batches_start_from_the_state_of_their_prefix_and_send_it_their_gradient(
    family_folder, name, checkpointing
):
    policy = tiny.policy(family_folder(name), lora=False, tokens_per_pass=40, checkpointing=checkpointing)
    sequences, read = walks.branching(longest=70), []
    assert policy.longest_prefix > 9
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: read.append(ids[0][0].tolist())
    )
    results, gradient = micro_batched_gradient(policy, sequences)
    assert len(results) > 1 and read[0] == list(sequences[0].ids[:9])
    assert all(ids[:9] != read[0] for ids in read[1:])
    oracle = tiny.policy(family_folder(name), lora=False, fast=False)
    assert tiny.relative_error(gradient, micro_batched_gradient(oracle, sequences)[1]) < 1e-4


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("name", ["qwen3_5_text", "bamba"])
def test_bf16_is_close(family_folder, name, lora):
    policy = tiny.policy(family_folder(name), lora, torch.bfloat16)
    assert isinstance(policy.engine, FastEngine), policy.fallback_reason
    oracle, sequences = tiny.policy(family_folder(name), lora, fast=False), walks.branching()[2:5]
    (scores, gradients), (expected, expected_gradients) = (
        walks.scores_and_gradients(each, each.engine, sequences) for each in (policy, oracle)
    )
    assert (scores - expected).abs().mean() < 0.1
    flat = [torch.cat([part.flatten() for part in parts]) for parts in (gradients, expected_gradients)]
    assert tiny.relative_error(*flat) < 0.15


def test_steps_that_are_padded_for_a_cuda_graph_read_only_their_inputs_and_their_scope(family_folder):
    policy, recorded, replays = tiny.policy(family_folder("qwen3_5_text"), lora=False, kernels=False), {}, []

    def graph_runner(work, inputs, scope):
        """As a graph does, it runs again on the tensors that it first saw."""
        key = scope, *(tensor.shape for tensor in inputs)
        replays.append(key in recorded)
        blocks, carried = work.args
        return recorded.setdefault(key, partial(work.func, list(blocks), dict(carried)))(*inputs)

    policy.engine.graphs = graph_runner
    walks.assert_decoding_matches(policy.engine, policy.model, [*walks.STEPS, *[([0, 1, 1], [1, 1, 1])] * 4])
    assert sum(replays) >= 4


def test_a_step_never_reads_from_the_device(monkeypatch):
    """Tensors on the meta device have no values to read. Nor does it have autocast."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    with torch.device("meta"):
        step = Step(torch.zeros(4, dtype=torch.long), torch.ones(4), torch.zeros(3, dtype=torch.long))
        inputs = scan.Inputs(*(torch.ones(3, 2, size) for size in (8, 8, 5, 1, 1)))
        mixers = (
            convolution.Convolution(torch.ones(3, 6), torch.ones(6, 4), None, "silu", None),
            scan.Scan(inputs, True, None),
        )
    outputs = [mixer.step(step, torch.cat([mixer.empty()] * 4)) for mixer in mixers]
    assert [output.shape for output in outputs] == [(3, 6), (3, 2, 5)]


def test_many_short_segments_share_a_few_batches_with_little_padding():
    rng = random.Random(0)
    prompts = [walks.text(rng, 40) for _ in range(4)]
    answers = [(*rng.choices((5, 6), k=3), *walks.text(rng, rng.randint(1, 60))) for _ in range(32)]
    tree = pack([prompts[row // 8] + answer for row, answer in enumerate(answers)])
    batches = Forest.of_tree(tree, CPU).batches(8, 64)
    assert sum(len(batch.parents) for batch in batches.batches) > 45
    assert len(batches.batches) <= 8 and len(batches.tokens) < 1.4 * len(tree.tokens)


def test_states_count_in_the_budget_by_row_and_by_segment(tmp_path, monkeypatch):
    folder = families.save(tmp_path, "qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128)
    policy, calls = tiny.policy(folder), []
    state = 2 * 4 * (4 * 128 * 128 + 3 * 8 * 128)  # two layers in fp32: four heads, and three inputs
    assert policy.engine.past_bytes() == (2 * 2 * 24 * 4, state)
    monkeypatch.setattr(plan, "free_bytes", lambda *_: 80 * state)
    policy.memory.fit(10, {}, policy.ranks)
    assert policy.memory.budget.decode_rows == 16
    recomputed = plan.recomputed
    monkeypatch.setattr(plan, "recomputed", lambda layers: calls.append(1) or recomputed(layers))
    policy.score([TokenSequence(tuple(range(5, 70)), (64,))], 1.0)
    assert not calls
    policy.score([TokenSequence((first, 5, 6), (2,)) for first in range(32)], 1.0)  # as many tokens
    assert calls


def test_the_probe_catches_another_mixer_however_little_it_moves_the_scores(tmp_path, monkeypatch):
    """Zamba's convolution is one that Burnish supplies, but its scan is the first Mamba's."""
    folder = tiny.save_model(
        tmp_path, "zamba", num_hidden_layers=3, layers_block_type=["linear_attention", "hybrid", "hybrid"]
    )
    monkeypatch.setitem(probe._TOLERANCE, torch.float32, 100)
    policy = tiny.policy(folder)
    assert isinstance(policy.engine, PlainEngine) and "mixes tokens" in policy.fallback_reason


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("kind", ["gemma2", "gpt2", "lfm2"])
def test_the_plain_path_pads_prompts_of_different_lengths_into_one_batch(model_folder, kind, use_cache):
    policy, shapes = tiny.policy(model_folder(kind), lora=False, fast=False), []
    engine = policy.engine
    assert engine.use_cache and engine.pads
    engine.use_cache = use_cache
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: shapes.append(ids[0].shape))
    walks.assert_decoding_matches(engine, policy.model)
    assert shapes[:2] == [(2, 11), (1, 1)]  # the last would be mostly padding


def test_the_plain_path_does_not_pad_for_a_model_that_sees_its_padding(model_folder, monkeypatch):
    monkeypatch.setitem(probe._TOLERANCE, torch.float32, 100)
    monkeypatch.setattr(PlainEngine, "padding", lambda *_: {})  # as if the model ignored its mask
    policy = tiny.policy(model_folder(), lora=False, fast=False)
    assert policy.engine.use_cache and not policy.engine.pads
    walks.assert_decoding_matches(policy.engine, policy.model)


@pytest.mark.parametrize("name", [*MECHANISMS, "lfm2"])
def test_an_adapter_gets_the_gradient_of_the_models_own_forward_pass(family_folder, name):
    policy = tiny.policy(family_folder(name))
    assert isinstance(policy.engine, FastEngine), policy.fallback_reason
    walks.assert_scores_and_gradients_match(policy, walks.branching()[2:5])
