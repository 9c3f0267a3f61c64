"""A GPU against the CPU. These download nothing, and skip without a GPU.

BURNISH_TEST_DEVICE=cpu tries the tests themselves, and =mps an Apple GPU.
"""

import json
import os

import jobs
import pytest
import tiny
import torch
from processes import torchrun
from test_model import forest
from test_ranks import lines, weights
from test_sampling import STOPS, drawn, requests, rescored, sample

import burnish
from burnish.core.rollouts import Sampling
from burnish.core.sequences import TokenSequence
from burnish.model.engines.base import Wanted
from burnish.model.engines.kernel_probe import Heads, errors, has_triton
from burnish.model.mixers import kv_cache, pooled_cache
from burnish.model.mixers.attention import Scoring
from burnish.rollout import builtin
from burnish.rollout.builtin import BuiltInEngine

DEVICE = os.environ.get("BURNISH_TEST_DEVICE", "cuda")
HAS_TRITON = torch.cuda.is_available() and has_triton(torch.device(DEVICE))

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and not torch.cuda.is_available(), reason="there is no CUDA device"
)


@pytest.mark.skipif(not HAS_TRITON, reason="the Triton kernels are not used on this device")
@pytest.mark.parametrize(
    ("heads", "settings"),
    [
        (Heads(14, 2, 64, 64, torch.bfloat16), (None, None, None)),
        (Heads(12, 2, 128, 128, torch.float16), (None, None, None)),
        (Heads(4, 1, 192, 128, torch.bfloat16), (0.1, 1.5, 128, torch.zeros(1))),
    ],
)
def test_the_triton_kernels_match_the_cpus_attention(heads, settings):
    found = errors(heads, Scoring(torch.nn.Identity(), *settings), torch.device(DEVICE))
    assert all(error < 4 * torch.finfo(heads.dtype).eps for error in found.values()), found


@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "torch"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize(
    ("kind", "lora"), [("llama", True), ("qwen2", False), ("gemma2", True), ("gpt2", True)]
)
def test_packed_trees_give_the_cpus_plain_gradient(model_folder, kind, lora, dtype, tolerance, kernels):
    policies = (
        tiny.policy(model_folder(kind), lora, dtype, DEVICE, kernels=kernels),
        tiny.policy(model_folder(kind), lora, fast=False),
    )
    assert policies[0].engine.shares_prefixes, policies[0].fallback_reason
    assert policies[0].engine.uses_triton == (kernels and HAS_TRITON)
    for field, wanted in (("logprobs", Wanted()), ("entropy", Wanted(entropy_gradient=True))):
        for policy in policies:
            getattr(policy.score(forest(), 1.0, wanted), field).sum().backward()
        gradients = (tiny.take_gradient(policy.weights.parameters.values()) for policy in policies)
        assert tiny.relative_error(*gradients) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("length", [33, 65, 129, 257, 1025, 1089])
@torch.no_grad()
def test_the_last_row_is_right_when_it_is_alone_in_its_tile(chatty_folder, length, dtype, tolerance):
    """Without gradients, as the reference is scored. See pytorch issue 191937."""
    policy = tiny.policy(chatty_folder(), dtype=dtype, device=DEVICE, kernels=False)
    assert policy.engine.shares_prefixes, policy.fallback_reason
    context = tuple(5 + 7 * n % 300 for n in range(length))
    sequences = [TokenSequence((*context, target), (length,)) for target in range(5, 21)]
    found, expected = (
        each.score(sequences, 1.0).logprobs.cpu()
        for each in (policy, tiny.policy(chatty_folder(), fast=False))
    )
    assert (found - expected).abs().mean() < tolerance


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize(
    ("kind", "kernels"),
    [*((kind, True) for kind in (*tiny.FAST, "lfm2")), ("llama", False), ("gemma2", False)],
)
def test_decoding_with_cuda_graphs_gives_the_cpus_plain_scores(
    model_folder, monkeypatch, kind, kernels, dtype, tolerance, lora
):
    # So that it records many graphs, and goes back to earlier ones.
    monkeypatch.setattr(kv_cache, "_REPACK_STEADY", (4, 0.25))
    monkeypatch.setattr(pooled_cache, "_LEAST_ROWS", 2)
    monkeypatch.setattr(builtin, "_RESERVED_TOKENS", 0)
    policy = tiny.policy(
        model_folder(kind), lora, dtype, DEVICE, sampler_copy=True, kernels=kernels, decode_rows=12
    )
    oracle = tiny.policy(model_folder(kind), lora, fast=False)
    policy.warn = pytest.fail  # which would say that graphs or the copy are not used
    engine = BuiltInEngine(policy)
    engine.prepare()
    assert policy.facts()["graphs"] == (DEVICE == "cuda")
    assert policy.engine.uses_triton == (kernels and HAS_TRITON)
    for seed in (1, 2):  # a graph must not outlive the weights that it was recorded with
        trajectories = engine.submit(requests(), Sampling(40, STOPS))
        assert (drawn(trajectories) - rescored(oracle, trajectories)).abs().mean() < tolerance
        for each in (policy, oracle):
            tiny.jolt(each.weights.parameters.values(), 0.03, seed)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("mixtral", {"num_local_experts": 4}),
    ],
)
def test_a_model_that_waits_for_the_host_still_decodes(tmp_path, kind, changes):
    folder = tiny.save_model(tmp_path, kind, **changes)
    policy, oracle = tiny.policy(folder, False, device=DEVICE), tiny.policy(folder, False, fast=False)
    trajectories = sample(policy, requests(), Sampling(20, STOPS))
    assert (drawn(trajectories) - rescored(oracle, trajectories)).abs().max() < 1e-3
    assert torch.randn(2, device=DEVICE).isfinite().all()  # a failed recording can leave this broken


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "full"])
@pytest.mark.parametrize("method", ["grpo", "dpo", "sft"])
def test_a_run_in_bf16_resumes_and_logs_its_memory(model_folder, tmp_path, method, lora):
    config = jobs.job(method, model_folder(), tmp_path / "run", device=DEVICE, dtype="bfloat16", lora=lora)
    burnish.train(config, steps=2)
    run = burnish.train(config).output
    assert weights(run).dtype == torch.float32
    for record in lines(run / "metrics.jsonl"):
        assert record["grad_norm"] > 0 and record.get("sampling/sampling_logp_difference/mean", 0) < 0.03
        if DEVICE == "cuda":
            assert (
                0 < record["gpu_mem_alloc_mb"] <= record["gpu_mem_peak_mb"]
                and 0 < record["gpu_mem_share"] < 1
            )


@pytest.mark.skipif(DEVICE != "cpu" and torch.cuda.device_count() < 2, reason="it needs two CUDA devices")
def test_two_devices_match_one(model_folder, tmp_path):
    configs = [
        jobs.job("dpo", model_folder(), tmp_path / name, device=DEVICE, dtype="float32", lora=lora)
        for name, lora in (("lora", {}), ("full", None))
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(configs))
    torchrun(2, jobs.__file__, tmp_path / "jobs.json", forked=False)  # CUDA does not survive a fork
    for name, config in zip(("lora", "full"), configs, strict=True):
        alone = burnish.train(config, output=tmp_path / f"{name}-alone").output
        assert tiny.relative_error(weights(tmp_path / name), weights(alone)) < 1e-3
