"""The Triton kernels without a GPU. `make test-triton` runs this file twice.

With TRITON_INTERPRET=1 the kernels run on the CPU, in numpy, which has no bf16. Without it they are compiled
for real GPUs, and not run.
"""

import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import families
import pytest
import tiny
import torch
import walks
from test_model import assert_same, forest, micro_batched_gradient
from test_sampling import drawn, requests, rescored, sample
from torch.utils._python_dispatch import TorchDispatchMode

from burnish.core.rollouts import Sampling
from burnish.model import policy as policies
from burnish.model.engines.kernel_probe import Heads, errors
from burnish.model.mixers import pooled_cache
from burnish.model.mixers.attention import Scoring
from burnish.model.tree import pack

triton = pytest.importorskip("triton")

from burnish.model.kernels.gpu import paged, rotary, tree  # noqa: E402

CPU = torch.device("cpu")
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
interpreted = pytest.mark.skipif(not IS_INTERPRETED, reason="it needs TRITON_INTERPRET=1")
compiled = pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter compiles nothing")
pytestmark = pytest.mark.triton

KERNELS = (
    tree._forward,
    tree._backward_queries,
    tree._backward_keys,
    paged._store,
    paged._attend,
    rotary._rotate,
)
PLAIN = Scoring(torch.nn.Identity(), None, None, None)
EVERYTHING = Scoring(PLAIN.layer, 0.3, 1.5, 128, torch.zeros(1))


@pytest.fixture
def with_triton(monkeypatch):
    """Makes a tiny policy that takes the kernels, as it would on a GPU."""

    def make(*arguments, is_probed=False, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(policies, "has_triton", lambda _: True)
            patch.setattr(policies, "library", lambda: None)
            if not is_probed:  # which is slow in the interpreter
                patch.setattr(policies, "triton_fault", lambda *_: None)
            return tiny.policy(*arguments, **settings)

    return make


@pytest.fixture
def launches(monkeypatch):
    """Counts each kernel's launches."""
    counts = Counter()

    def counted(kernel, run, *arguments, **options):
        counts[kernel] += 1
        if not any(getattr(each, "is_meta", False) for each in arguments):
            run(*arguments, **options)

    for kernel in KERNELS:
        monkeypatch.setattr(kernel, "run", partial(counted, kernel, kernel.run))
    return counts


def on_meta(policy, monkeypatch):
    """Tensors on the meta device have no values, so a read by the host raises. Nor does it have autocast."""
    policy.model.to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    # Before the first layer, transformers reads whether the positions restart, unless it is being recorded.
    monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda _: True)


@interpreted
@pytest.mark.parametrize(
    ("heads", "scoring"),
    [
        (Heads(2, 2, 16, 16, torch.float32), PLAIN),
        (Heads(6, 2, 24, 8, torch.float32), EVERYTHING),
        (Heads(2, 1, 192, 128, torch.float16), EVERYTHING),
    ],
)
def test_the_kernels_match_torchs_attention(heads, scoring):
    found = errors(heads, scoring, CPU)
    assert len(found) == 6 + (scoring.sinks is not None)
    assert all(error < max(2 * torch.finfo(heads.dtype).eps, 1e-5) for error in found.values()), found


@interpreted
@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("start", [0, 9])
def test_the_pairs_of_tiles_with_a_visible_key_are_listed(start, window):
    packed = pack([sequence.ids for sequence in forest()])
    nodes, positions = torch.arange(len(packed.tokens)), packed.positions
    sees = (nodes <= nodes[:, None]) & (nodes[:, None] < packed.subtree_end)
    sees &= positions[:, None] - positions < (window or len(nodes))
    needed = set(map(tuple, (sees[start:].nonzero() // 16).tolist()))

    def pairs(lists):
        return {
            (row, int(column)) for row in range(lists[0] - 1) for column in lists[lists[row] : lists[row + 1]]
        }

    tiling = tree._tiling(packed, start, CPU, window, 16)
    assert pairs(tiling.key_tiles) == {(query, key) for key, query in pairs(tiling.query_tiles)}
    if window:
        assert needed <= pairs(tiling.key_tiles) < pairs(tree._tiling(packed, start, CPU, None, 16).key_tiles)
    else:
        assert needed == pairs(tiling.key_tiles)


@interpreted
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_a_model_gets_the_plain_paths_scores_and_gradient(with_triton, model_folder, family_folder, kind):
    folder = (model_folder if kind in tiny.FAST else family_folder)(kind)
    policy = with_triton(folder, False, is_probed=True)
    assert policy.engine.uses_triton
    assert_same(policy, tiny.policy(folder, False, fast=False), forest(prompts=2, group=3))


@interpreted
def test_a_shared_prefix_and_checkpointing_keep_the_gradient(with_triton, model_folder, launches):
    policy = with_triton(model_folder(), tokens_per_pass=70, checkpointing=True)
    sequences, oracle = forest(prompts=2, group=3), tiny.policy(model_folder(), fast=False)
    launches.clear()
    (results, gradient), (_, expected) = (
        micro_batched_gradient(each, sequences) for each in (policy, oracle)
    )
    assert tiny.relative_error(gradient, expected) < 1e-4
    assert launches[tree._forward] > 2 * 2 * len(results) > 4  # each layer twice, and then the prefix


@interpreted
def test_a_training_pass_is_three_launches_a_layer_and_none_waits_for_the_host(
    with_triton, model_folder, launches, monkeypatch
):
    policy = with_triton(model_folder("qwen2"))
    on_meta(policy, monkeypatch)
    launches.clear()
    policy.score(forest(prompts=40), 1.0).logprobs.sum().backward()
    assert launches == dict.fromkeys(KERNELS[:3], 2)


@interpreted
@pytest.mark.parametrize("fault", ["wrong", "broken"])
def test_kernels_that_fail_the_probe_are_not_used(with_triton, model_folder, monkeypatch, fault):
    def lists(meets, right=tree._lists):
        if fault == "broken":
            raise RuntimeError("Failed to find C compiler")
        return right(meets & (torch.arange(len(meets)) < 2)[:, None])  # without the last row, which is alone

    warnings = []
    monkeypatch.setattr(tree, "_lists", lists)
    monkeypatch.setattr(tiny, "Policy", partial(tiny.Policy, warn=warnings.append))
    policy = with_triton(model_folder(), is_probed=True)
    assert policy.engine.tree_layout is not tree.TiledLayout and not policy.engine.uses_triton
    (warning,) = warnings
    assert ("the output is off by" if fault == "wrong" else "C compiler") in warning


@interpreted
@pytest.mark.parametrize("name", ["gemma2", "gemma4", "lfm2"])
def test_decoding_through_graphs_matches_the_model_while_the_pools_move(
    with_triton, family_folder, monkeypatch, name
):
    """These have soft-capping and windows, layers that reuse keys, and convolutions."""
    monkeypatch.setattr(pooled_cache, "_LEAST_ROWS", 4)
    monkeypatch.setattr(pooled_cache, "_GROWTH", 1)
    policy, recorded, replays = with_triton(family_folder(name), False), {}, []

    def graph_runner(work, inputs, scope):
        """As a graph does, it runs again on the tensors that it first saw."""
        key = scope, *(tensor.shape for tensor in inputs)
        replays.append(key in recorded)
        pools, carried = work.args
        return recorded.setdefault(key, partial(work.func, list(pools), dict(carried)))(*inputs)

    policy.engine.graphs = graph_runner
    steps = [*walks.STEPS, ([0, 1, 1], [1, 1, 1]), ([0, 2], [1, 1])]
    walks.assert_decoding_matches(policy.engine, families.load(family_folder(name), name), steps)
    assert any(replays) and len({key[0][0] for key in recorded}) > 1


@interpreted
@pytest.mark.parametrize("is_shared", [True, False])
def test_the_sampler_refills_its_batch_and_draws_what_torchs_path_does(
    with_triton, model_folder, launches, is_shared
):
    asked = [
        replace(each, prompt=(50 if is_shared else 50 + row // 2, *each.prompt))
        for row, each in enumerate(requests(2))
    ]
    policy, sampling = (
        with_triton(model_folder("qwen2"), decode_rows=4),
        Sampling(6, frozenset(range(100, 170))),
    )
    policy.warn = pytest.fail
    found, expected = (sample(each, asked, sampling) for each in (policy, tiny.policy(model_folder("qwen2"))))
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    torch.testing.assert_close(drawn(found), drawn(expected))
    assert launches[paged._attend] > 2 * 6


@interpreted
def test_a_step_in_bf16_with_lora_is_eight_products_a_layer_and_the_host_reads_nothing(
    model_folder, launches, monkeypatch
):
    policy, operations = tiny.policy(model_folder("qwen2"), dtype=torch.bfloat16, kernels=False), Counter()
    copy, engine = policy.fast.sampler_copy(), policy.fast
    engine.use_triton()
    on_meta(policy, monkeypatch)

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, options=None):
            operations[function.__name__] += 1
            return function(*arguments, **options or {})

    monkeypatch.setattr(pooled_cache, "owners", lambda states: range(len(states)))  # which reads the keys
    engine.graphs = lambda work, inputs, _: work(*(tensor.to("meta") for tensor in inputs))
    with torch.inference_mode(), engine.active(), copy.applied():
        decoder = engine.decoder(spare_pages=9)
        decoder.prefill([(5, 6, 7), (8,)])
        launches.clear()
        with Counting():
            assert decoder.decode([0, 1, 1], [(1,), (2,), (3,)]).shape == (3, tiny.VOCABULARY)
    assert launches == dict.fromkeys(KERNELS[3:], 2)
    products = sum(operations[f"{name}.default"] for name in ("linear", "matmul", "addmm_"))
    assert products == 2 * 8 + 1, +operations


@interpreted
def test_decoding_that_fails_its_check_goes_back_to_torch(with_triton, model_folder, monkeypatch):
    policy, warnings = with_triton(model_folder()), []
    policy.warn = warnings.append
    monkeypatch.setattr(paged, "attend", lambda query, *_: query.transpose(0, 1))
    trajectories = sample(policy, requests(1), Sampling(3, frozenset()))
    assert (drawn(trajectories) - rescored(policy, trajectories)).abs().max() < 1e-4
    assert len(warnings) == 1 and "without its Triton kernels" in warnings[0]


@compiled
@pytest.mark.parametrize(
    ("capability", "heads", "scoring"),
    [
        (90, Heads(14, 2, 64, 64, torch.bfloat16), PLAIN),
        (86, Heads(12, 2, 128, 128, torch.bfloat16), EVERYTHING),
        (86, Heads(4, 1, 512, 512, torch.float16), PLAIN),
        (90, Heads(4, 4, 8, 8, torch.float32), EVERYTHING),
    ],
)
def test_the_kernels_compile_once_for_all_lengths_and_fit_shared_memory(
    monkeypatch, capability, heads, scoring
):
    target, built = triton.backends.compiler.GPUTarget("cuda", capability, 32), {}
    gpu = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)

    def build(run, *arguments, **options):
        kernel = run(*arguments, **options | {"warmup": True})
        built[kernel.hash] = kernel

    for kernel in KERNELS:
        monkeypatch.setattr(kernel, "run", partial(build, kernel.run))
    errors(heads, scoring, CPU)
    assert len(built) == len(KERNELS)
    sinks = None if scoring.sinks is None else torch.zeros(heads.queries)
    for length in (1, 16, 100):
        states = [
            torch.zeros(count, length, heads.dim, dtype=heads.dtype, requires_grad=True)
            for count in (heads.queries, heads.keys, heads.keys)
        ]
        layout = tree.TiledLayout(pack([(0,) * length]), CPU)
        layout.attend(*states, Scoring(scoring.layer, 1, scoring.softcap, length, sinks)).sum().backward()
    assert len(built) == len(KERNELS)
    assert max(kernel.metadata.shared for kernel in built.values()) <= 99 * 1024  # the least, from Ampere on
