"""The C kernels for a CPU, and both KV caches, against torch and the model's own forward pass."""

import random
import shutil
import sys
from contextlib import nullcontext

import families
import numpy as np
import peft
import pytest
import tiny
import torch
from test_sampling import STOPS, requests, sample
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaModel, LlamaRMSNorm

from burnish.config.schema import EngineConfig, LoraConfig
from burnish.core.rollouts import Sampling
from burnish.model import policy as policy_module
from burnish.model.engines import fast_decoder
from burnish.model.engines.fast import FastEngine
from burnish.model.engines.whole_layers import WholeLayers
from burnish.model.kernels.experts import find_experts
from burnish.model.kernels.linears import find_linears, forwarding
from burnish.model.kernels.matmul import MATMULS
from burnish.model.kernels.native import library as native
from burnish.model.kernels.native import product
from burnish.model.kernels.native.layers import fused_layers
from burnish.model.kernels.native.packed_copy import PackedCopy
from burnish.model.kernels.norms import fused_norms
from burnish.model.loading.models import load_model
from burnish.model.loading.source import open_source
from burnish.model.mixers.attention import Scoring, States, TreeLayout
from burnish.model.mixers.base import Step
from burnish.model.mixers.paged_cache import PagedLayout
from burnish.model.mixers.scan import Inputs, Scan
from burnish.model.mixers.tree_kernel import TreeKernel
from burnish.model.policy import Policy
from burnish.model.tree import pack
from burnish.rollout.builtin import BuiltInEngine
from burnish.rollout.decoding import next_tokens
from burnish.rollout.draw import distribution
from burnish.rollout.invariance import is_batch_invariant

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="the kernels need Linux and gcc"
)
_LEVELS = ["AVX512", "AVX2", "DEFAULT"]
_OWN = torch.backends.cpu.get_cpu_capability()


@pytest.fixture(scope="module", params=_LEVELS[_LEVELS.index(_OWN) :] if _OWN in _LEVELS else [_OWN])
def kernels(request):
    """Built for each width of vector that this processor has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)
        return native.library.__wrapped__()


@pytest.fixture
def threads():
    count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(count)


@pytest.mark.parametrize("published", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("inputs", "outputs", "rank", "bias"), [(64, 128, 16, False), (801, 77, 21, True), (3, 1, 0, True)]
)
@torch.no_grad()
def test_a_product_is_pefts_and_depends_on_no_other_row_or_thread(
    kernels, threads, published, inputs, outputs, rank, bias
):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(inputs, outputs, bias)).to(published).float()
    model.requires_grad_(False)
    if rank:
        settings = peft.LoraConfig(r=rank, lora_alpha=3, target_modules=["0"], init_lora_weights=False)
        peft.inject_adapter_in_model(settings, model)
    x = torch.randn(1, 310, inputs)
    expected = model(x)
    with PackedCopy(find_linears(model, MATMULS["torch"]), kernels).applied():
        together = model(x)
        threads(3)
        for rows in (slice(0), slice(1), slice(5, 12), slice(3, 14), slice(0, None, 2), slice(None)):
            assert torch.equal(model(x[:, rows]), together[:, rows])
    torch.testing.assert_close(together, expected)


@pytest.mark.parametrize(
    ("name", "published", "targets"),
    [("qwen3_moe", torch.bfloat16, ["experts"]), ("gpt_oss", torch.float32, ["down_proj"])],
)
@torch.no_grad()
def test_packed_experts_compute_what_transformers_and_peft_do(
    kernels, threads, family_folder, name, published, targets
):
    """gpt-oss has biases, and keeps its weights transposed. One expert gets no token."""
    source = open_source(family_folder(name))
    model = load_model(source, LoraConfig(rank=3, targets=targets), published, seed=0).float()
    tiny.jolt([weight for weight in model.parameters() if weight.requires_grad], 0.1)
    experts = find_experts(model, torch.float32)[0]
    chosen = torch.tensor([[0, 3], [3, 1], [1, 0], [3, 0]] * 5)
    inputs = torch.randn(20, families.WIDTH), chosen, torch.rand(20, 2)
    expected = experts.layer(*inputs)
    with PackedCopy([], kernels, [experts]).applied():
        threads(3)
        torch.testing.assert_close(experts.layer(*inputs), expected)
        torch.testing.assert_close(experts.layer(*(tensor[:1] for tensor in inputs)), expected[:1])


@pytest.mark.parametrize(("inputs", "outputs", "rank"), [(64, 128, 16), (1301, 333, 21), (3, 1, 600)])
@pytest.mark.parametrize(
    "layout", [lambda w: w, lambda w: w.T.contiguous().T, lambda w: w.repeat(2, 2)[::2, ::2]]
)
def test_a_training_product_is_torchs_and_depends_on_no_other_row_or_thread(
    kernels, threads, monkeypatch, inputs, outputs, rank, layout
):
    monkeypatch.setattr(product, "library", lambda: kernels)
    torch.manual_seed(0)
    x, narrow, bias = torch.randn(41, inputs), torch.randn(41, rank), torch.randn(outputs)
    weight, up = layout(torch.randn(outputs, inputs) / 30), layout(torch.randn(outputs, rank) / 30)
    together = product.product(x, weight, bias, (narrow, up))
    torch.testing.assert_close(together, x @ weight.T + narrow @ up.T + bias)
    torch.testing.assert_close(product.product(x[None], weight, None), x[None] @ weight.T)
    threads(3)
    for rows in (slice(0), slice(1), slice(5, 12), slice(0, None, 2), slice(None)):
        assert torch.equal(product.product(x[rows], weight, bias, (narrow[rows], up)), together[rows])


def test_a_product_over_a_vocabulary_keeps_the_long_tail():
    probs = torch.full((1, 262_144), 1e-8)
    probs[0, 0] = 1
    assert abs(product.product(probs, torch.ones_like(probs), None).item() - 1.00262) < 5e-5


@torch.no_grad()
def test_a_compiler_that_avoids_chains_of_fma_rounds_a_lone_row_as_the_others(monkeypatch):
    """Recent versions of gcc do so for every x86 processor, and older ones for this."""
    if _OWN not in _LEVELS[:2]:
        pytest.skip("it needs an x86 processor with FMA")
    monkeypatch.setattr(native, "_INSTRUCTIONS", {_OWN: [*native._INSTRUCTIONS["AVX2"], "-mtune=znver3"]})
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 8)).bfloat16().float(), torch.randn(2, 64)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"], init_lora_weights=False), model)
    with PackedCopy(find_linears(model, MATMULS["torch"]), native.library.__wrapped__()).applied():
        assert torch.equal(model(x[:1]), model(x)[:1])


@pytest.mark.parametrize("vocabulary", [5, 150_001])
@pytest.mark.parametrize("temperature", [0, 0.6, 1])
def test_the_distribution_is_torchs(kernels, vocabulary, temperature):
    logits = torch.randn(4, vocabulary, generator=torch.Generator().manual_seed(0))
    logits *= torch.tensor([[0.0], [1], [4], [90]])
    logits[1, 2] = -torch.inf
    sampling = Sampling(1, STOPS, temperature)
    found, expected = distribution(logits.clone(), sampling, kernels), distribution(logits.double(), sampling)
    torch.testing.assert_close(found.probs, expected.probs.float(), rtol=2e-5, atol=1e-30)
    torch.testing.assert_close(found.entropy, expected.entropy.float())
    assert temperature or found.likeliest.tolist() == expected.likeliest.tolist()
    logits[0, 1], logits[1, 1] = torch.nan, torch.inf
    assert distribution(logits, sampling, kernels).probs[:2].isnan().all()


@torch.no_grad()
def assert_decodes_as_its_own_forward_pass(policy):
    """Branches fork, wait, end and gain runs of any length, across the edges of pages."""
    assert isinstance(policy.engine, FastEngine), policy.fallback_reason
    rng, decoder = random.Random(0), policy.engine.decoder()

    def ids(count):
        return tuple(rng.choices(range(5, 150), k=count))

    start = ids(40)
    texts = [start, start, start[:16], start[:20], start[:35] + ids(13), ids(1)]
    logits = decoder.prefill(texts)
    for _ in range(5):
        parents = rng.choices(range(len(texts)), k=5)
        runs = [ids(rng.choice([1, 1, 2, 17, 37])) for _ in range(3)] + [(), ()]
        texts = [texts[parent] + run for parent, run in zip(parents, runs, strict=True)]
        logits = decoder.decode(parents, runs)
        for row, text in zip(logits, texts, strict=False):
            assert (row - policy.model(input_ids=torch.tensor([text])).logits[0, -1]).abs().max() < 2e-4


@pytest.mark.parametrize(
    ("dim", "value_dim", "window", "known"), [(64, 64, None, 0), (24, 40, 19, 13), (8, 8, 1, 0)]
)
def test_attention_over_a_tree_and_its_gradient_are_torchs(kernels, threads, dim, value_dim, window, known):
    rng, layer = random.Random(0), torch.nn.Identity()
    start = tuple(range(70))
    tree = pack(
        [start[: rng.randint(15, 70)] + tuple(rng.choices(range(2), k=rng.randint(1, 30))) for _ in range(9)]
    )
    nodes = len(tree.tokens)
    inputs = [
        torch.randn(shape, requires_grad=True)
        for shape in ((6, nodes, dim), (2, nodes, dim), (2, nodes, value_dim))
    ]
    slope = torch.randn(nodes - known, 6, value_dim)

    def results(kernels):
        prefix = [States(layer, *(each[:, :known] for each in inputs[1:]))] if known else []
        layout = TreeLayout(tree, torch.device("cpu"), known=prefix, kernels=kernels)
        out = layout.attend(*(each[:, known:] for each in inputs), Scoring(layer, 0.3, None, window))
        return out, *torch.autograd.grad(out, inputs, slope)

    found = results(kernels)
    torch.testing.assert_close(found, results(None), rtol=1e-4, atol=2e-5)
    threads(3)
    assert all(map(torch.equal, found, results(kernels)))


def test_attention_keeps_the_small_weights_of_a_long_context():
    key, value = torch.zeros(1, 8192, 1), torch.ones(1, 8192, 1)
    key[0, 0], value[0, 0] = 17, -1
    out = TreeKernel(pack([(0,) * 8192]), native.library())(torch.ones(1, 1, 1), key, value, 1.0, None)
    assert abs(out - key.double().softmax(1).mT @ value.double()) < 2e-5


@pytest.mark.parametrize("width", [64, 44])
def test_fused_layers_give_the_models_own_output_and_gradient(kernels, width):
    sizes = {"hidden_size": width, "intermediate_size": width + 3, "num_attention_heads": 2}
    model = LlamaModel(LlamaConfig(vocab_size=1, num_hidden_layers=1, initializer_range=0.5, **sizes))
    tiny.jolt(list(model.requires_grad_(False).parameters()), 0.1)
    x, slope = torch.randn(1, 9, width, requires_grad=True), torch.randn(1, 9, width)
    forwards = fused_layers(model, fused_norms(model), kernels)
    assert len(forwards) == 3 + 1 + 1

    def results():
        out = model(inputs_embeds=x, use_cache=False).last_hidden_state
        return out, *torch.autograd.grad(out, x, slope)

    with forwarding(forwards):
        found = results()
    for own, expected in zip(found, results(), strict=True):
        assert tiny.relative_error(own, expected) < 1e-4


@pytest.mark.parametrize("scale", [None, 3], ids=["as-made", "changed-in-place"])
def test_a_norms_output_is_made_again_for_the_gradient_unless_the_model_changed_it(scale):
    norm, layer, x = LlamaRMSNorm(8).requires_grad_(False), torch.nn.Linear(8, 5), torch.randn(3, 8)
    (linear,), kept = find_linears(layer, MATMULS["native"]), []
    with forwarding(fused_layers(norm, [norm], native.library())):
        normed = norm(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.data_ptr()) or t, lambda t: t):
        linear(normed.mul_(scale) if scale else normed).sum().backward()
    torch.testing.assert_close(layer.weight.grad[0], norm(x).sum(0) * (scale or 1))
    assert (normed.data_ptr() in kept) == bool(scale)


def test_an_mlp_that_differs_only_for_large_inputs_is_not_fused():
    class Clamped(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    assert not fused_layers(Clamped(LlamaConfig(hidden_size=32, intermediate_size=8)), [], native.library())


def test_each_build_attends_alike(family_folder, kernels, threads):
    policy = tiny.policy(family_folder("gemma2"))
    policy.engine.kernels = kernels
    threads(3)
    assert_decodes_as_its_own_forward_pass(policy)


@pytest.mark.parametrize(
    ("is_delta", "heads", "gates"),
    [(True, 2, 1), (True, 1, 9), (False, 3, 1)],
    ids=["delta", "gated", "mamba2"],
)
def test_a_recurrent_step_is_torchs_and_leaves_other_rows_alone(kernels, threads, is_delta, heads, gates):
    torch.manual_seed(0)
    threads(3)
    by_head = torch.randn(2, 2 * heads, 37), -torch.rand(2, 2 * heads, gates), torch.rand(2, 2 * heads, 1)
    scan = Scan(Inputs(*torch.randn(2, 2, 2, 9), *by_head), is_delta, None)
    step = Step(torch.tensor([1, 0, 0]), torch.tensor([1.0, 0.0, 1.0]), torch.tensor([2, 0]))
    ours = (theirs := torch.randn(3, 2, 9, heads, 37)).clone()
    torch.testing.assert_close(scan.step(step, ours, kernels), scan.step(step, theirs))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("is_paged", [True, False], ids=["pages", "blocks"])
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "deepseek_v3"])
def test_both_caches_take_sinks_shared_keys_and_uneven_heads(family_folder, name, is_paged):
    assert_decodes_as_its_own_forward_pass(tiny.policy(family_folder(name), kernels=is_paged))


@pytest.mark.parametrize("name", ["gemma2", "qwen3_next"])
def test_long_runs_are_read_in_passes_of_bounded_size(family_folder, monkeypatch, name):
    monkeypatch.setitem(fast_decoder._PASS, "cpu", 20)
    monkeypatch.setattr(fast_decoder, "_RUN", 4)
    policy, sizes, read = tiny.policy(family_folder(name)), [], fast_decoder.FastDecoder._read

    def counted(decoder, parents, runs):
        sizes.append(sum(map(len, runs)))
        return read(decoder, parents, runs)

    monkeypatch.setattr(fast_decoder.FastDecoder, "_read", counted)
    assert_decodes_as_its_own_forward_pass(policy)
    assert 20 <= max(sizes) <= 20 + 2 * 4


def test_many_query_heads_can_share_one_wide_key_head(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3", num_attention_heads=7, num_key_value_heads=1, head_dim=80)
    assert_decodes_as_its_own_forward_pass(tiny.policy(folder))


@torch.no_grad()
def test_layers_that_reuse_keys_store_none(family_folder):
    engine = tiny.policy(family_folder("gemma4"), kernels=False).engine
    config = engine._model.config.get_text_config()
    decoder = engine.decoder()
    decoder.prefill([(5, 6, 7)])
    stored = {keys.data_ptr() for keys, _ in decoder.cache.states}
    assert len(stored) == config.num_hidden_layers - config.num_kv_shared_layers < config.num_hidden_layers


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [("llama", {}, True), ("qwen2", {}, True), ("qwen3", {"sampler_copy": False}, True),
     ("gemma2", {}, False), ("llama", {"sampler_copy": False, "matmul": "torch"}, False)],
)  # fmt: skip
@torch.inference_mode()
def test_a_step_that_is_called_batch_invariant_gives_a_row_the_same_bits_in_any_batch(
    model_folder, threads, kind, settings, expected
):
    with torch.inference_mode(False):
        engine = tiny.policy(model_folder(kind), **{"matmul": "native"} | settings).engine

    def first_row(others):
        decoder = engine.decoder()
        decoder.prefill([(5, 6, 7)])
        runs = [(8, 9, 10), *[tuple(range(20, 21 + other)) for other in range(others)]]
        logits = decoder.decode([0] * len(runs), runs)
        return next_tokens(
            logits, [0], [np.random.default_rng(0)], Sampling(1, STOPS), engine.kernels
        ), logits[0]

    with engine.active(), nullcontext() if settings else engine.sampler_copy().applied():
        assert is_batch_invariant(engine.decoder()) == expected
        drawn, probs = first_row(0)
        threads(3)
        for again, own in map(first_row, (1, 6, 50) if expected else ()):
            assert again == drawn and torch.equal(own, probs)


@pytest.mark.parametrize(
    ("name", "is_whole"),
    [("llama", True), ("qwen2", True), ("qwen3", True), ("mistral", True), ("granite", False)],
)
def test_a_layer_in_one_call_gives_the_bits_that_its_parts_give(tmp_path, monkeypatch, name, is_whole):
    sizes = {"hidden_size": 40, "intermediate_size": 28, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        name, vocab_size=tiny.VOCABULARY, num_hidden_layers=2, head_dim=12, sliding_window=7, **sizes
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    tiny.jolt(list(model.parameters()), 0.1)
    policy, calls = (
        Policy(model, torch.device("cpu"), torch.float32, EngineConfig(sampler_copy=True), warn=pytest.fail),
        [],
    )
    model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))

    def sampled():
        engine = BuiltInEngine(policy)
        engine.prepare()
        calls.clear()
        return [(each.tokens, each.logprobs) for each in engine.submit(requests(), Sampling(20, STOPS))]

    found = sampled()
    assert (len(calls) == 1) == is_whole  # only the prefill
    monkeypatch.setattr(WholeLayers, "__call__", lambda *_: {})
    assert sampled() == found


def test_kernels_that_decode_otherwise_are_not_used(model_folder, monkeypatch):
    attend = PagedLayout.attend
    monkeypatch.setattr(PagedLayout, "attend", lambda *arguments: 0.9 * attend(*arguments))
    model, notes = tiny.policy(model_folder(), kernels=False).model, []
    policy = Policy(model, torch.device("cpu"), torch.float32, EngineConfig(), warn=notes.append)
    assert policy.fast and not policy.fast.kernels and not policy.fallback_reason
    assert len(notes) == 1 and "without Burnish's C kernels" in notes[0]


def test_an_earlier_build_serves_without_a_compiler(monkeypatch, tmp_path):
    assert native.library()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert native.library.__wrapped__()


@pytest.mark.parametrize("cause", ["RuntimeError", "FileExistsError"], ids=["no-home", "no-folder"])
def test_a_cache_folder_that_cannot_be_used_is_named_as_the_cause(monkeypatch, caplog, cause):
    monkeypatch.setenv("XDG_CACHE_HOME", __file__ if cause == "FileExistsError" else "")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert not native.library.__wrapped__()
    assert cause in caplog.text and "XDG_CACHE_HOME" in caplog.text


@pytest.mark.parametrize("compiler", [None, "echo error: no omp.h >&2; exit 1"], ids=["missing", "broken"])
def test_without_a_compiler_the_same_tokens_are_drawn(model_folder, monkeypatch, tmp_path, caplog, compiler):
    policy, settings = tiny.policy(model_folder()), Sampling(20, STOPS)
    expected = [trajectory.tokens for trajectory in sample(policy, requests(), settings)]
    assert policy.engine.kernels
    if compiler:
        (tmp_path / "gcc").write_text(f"#!/bin/sh\n{compiler}\n")
        (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(policy_module, "library", native.library.__wrapped__)
    policy = tiny.policy(model_folder())
    assert [trajectory.tokens for trajectory in sample(policy, requests(), settings)] == expected
    assert not policy.engine.kernels
    assert ("no omp.h" in caplog.text) == bool(compiler)


def test_a_kernels_output_is_aligned_and_outlives_its_block():
    outputs = [native.empty((rows, 3)).fill_(rows) for rows in range(40)]
    assert all(each.data_ptr() % 64 == 0 for each in outputs[1:])
    assert [each.sum().item() for each in outputs] == [3 * rows**2 for rows in range(40)]
