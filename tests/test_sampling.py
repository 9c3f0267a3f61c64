import math
from collections import Counter

import numpy as np
import pytest
import tiny
import torch

from burnish.config.schema import EngineConfig, LoraConfig, OptimizerConfig
from burnish.core.rollouts import Request, Sampling
from burnish.errors import RunFailed
from burnish.learner.optimizer import Optimizer
from burnish.learner.token_learner import TokenLearner
from burnish.model.head import log_distribution
from burnish.model.kernels.linears import Linear, find_linears
from burnish.model.kernels.matmul import MATMULS, Matmul, fits_half, has_onednn
from burnish.model.loading.models import load_model
from burnish.model.loading.source import open_source
from burnish.model.mixers import kv_cache
from burnish.model.policy import Policy
from burnish.rollout.builtin import BuiltInEngine
from burnish.rollout.draw import candidate_ids, draw

PROMPTS = [(9, 8, 7, 20, 21, 22, 23), (9, 8, 7, 30), (40,), (9, 8, 7, 31)]
STOPS = frozenset(range(100, 115))


def requests(group=5):
    return [Request(prompt, (0, row, n)) for row, prompt in enumerate(PROMPTS) for n in range(group)]


def sample(policy, asked, sampling):
    return BuiltInEngine(policy).submit(asked, sampling)


def rescored(policy, trajectories):
    sequences = [trajectory.sequence for trajectory in trajectories]
    return policy.engine.score(sequences, trajectories[0].temperature).logprobs.detach()


def drawn(trajectories):
    return torch.tensor([logprob for trajectory in trajectories for logprob in trajectory.logprobs])


@pytest.mark.parametrize(
    ("copy", "kernels"), [(True, True), (True, False), (False, False)], ids=["kernels", "copy", "no-copy"]
)
@pytest.mark.parametrize("kind", [*tiny.FAST, *tiny.HYBRID])
def test_the_sampler_agrees_with_the_trainer_and_with_an_uncached_model(
    model_folder, monkeypatch, kind, copy, kernels
):
    monkeypatch.setattr(kv_cache, "_REPACK", (1, 0.75))  # so that it repacks often
    policy, plain = (
        tiny.policy(model_folder(kind), sampler_copy=copy, kernels=kernels),
        tiny.policy(model_folder(kind), fast=False),
    )
    plain.engine.use_cache, policy.warn = False, pytest.fail
    settings = Sampling(24, STOPS, temperature=0.6)
    trajectories = sample(policy, requests(), settings)
    assert {(t.prompt_tokens, t.temperature) for t in trajectories} == {(prompt, 0.6) for prompt in PROMPTS}
    assert {trajectory.finished for trajectory in trajectories} == {True, False}
    assert [t.tokens for t in trajectories] == [t.tokens for t in sample(plain, requests(), settings)]
    for scorer in (policy, plain):
        assert (drawn(trajectories) - rescored(scorer, trajectories)).abs().max() < 1e-4


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(("top_k", "top_p"), [(2, 1), (0, 0.5), (20, 0.8), (10_000, 1)])
def test_truncated_sampling_is_scored_on_the_same_tokens(model_folder, top_k, top_p, fast):
    policy = tiny.policy(model_folder(), fast=fast)
    trajectories = sample(policy, requests(), Sampling(10, STOPS, 0.8, top_k, top_p))
    assert all(token in ids for t in trajectories for token, ids in zip(t.tokens, t.candidates, strict=True))
    assert (drawn(trajectories) - rescored(policy, trajectories)).abs().max() < 1e-4


def test_a_completion_depends_on_its_seed_and_not_on_the_batch(model_folder):
    settings, asked = Sampling(12, STOPS), requests(group=11)
    together = [t.tokens for t in sample(tiny.policy(model_folder()), asked, settings)]
    assert len(set(map(tuple, together))) > 40
    for engine in ({"decode_rows": 1}, {"decode_rows": 7}, {"tokens_per_pass": 2}, {"fast": False}):
        assert [
            t.tokens for t in sample(tiny.policy(model_folder(), **engine), asked[::-1], settings)
        ] == together[::-1]


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("matmul", ["auto", "torch", *["onednn"] * has_onednn()])
def test_sampling_follows_an_update_at_once(model_folder, matmul, lora):
    policy = tiny.policy(
        model_folder("qwen2"), lora, matmul=matmul, sampler_copy=True, kernels=matmul == "auto"
    )
    policy.warn = pytest.fail  # which would say that the copy is not used
    engine = BuiltInEngine(policy)
    before = engine.submit(requests(), Sampling(6, STOPS))
    tiny.jolt(policy.weights.parameters.values(), 0.5, seed=3)
    after = engine.submit(requests(), Sampling(6, STOPS))
    assert [t.tokens for t in after] != [t.tokens for t in before]
    assert (drawn(after) - rescored(policy, after)).abs().max() < 1e-4


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])
def test_a_trajectory_carries_the_samplers_logprobs_and_the_version_of_its_weights(model_folder, fast):
    policy = tiny.policy(model_folder(), fast=fast)
    learner = TokenLearner(policy, Optimizer(policy.weights.parameters, OptimizerConfig()), lambda _: 0.02)
    engine, earlier = BuiltInEngine(policy), []
    for version in range(3):
        trajectories = engine.submit(requests(group=2), Sampling(6, STOPS, temperature=0.8))
        assert {trajectory.version for trajectory in trajectories} == {version}
        assert all(len(trajectory.logprobs) == len(trajectory.tokens) for trajectory in trajectories)
        assert (drawn(trajectories) - rescored(policy, trajectories)).abs().max() < 1e-4
        earlier.append(trajectories)
        policy.score([trajectory.sequence for trajectory in trajectories], 0.8).logprobs.mean().backward()
        learner.step()
        engine.update_weights(learner)
    for version, trajectories in enumerate(earlier):  # each still describes the weights that drew it
        assert {trajectory.version for trajectory in trajectories} == {version}
        assert (drawn(trajectories) - rescored(policy, trajectories)).abs().mean() > 0.01


@pytest.mark.parametrize("targets", [None, ["v_proj"]], ids=["all", "some"])
def test_weights_that_were_published_in_bf16_are_read_in_half_the_bytes(model_folder, monkeypatch, targets):
    if not fits_half(torch.ones(1)):
        pytest.skip("this build of torch has no FBGEMM")
    packed, half = [], MATMULS["half"]
    monkeypatch.setitem(MATMULS, "half", Matmul(half.linear, lambda w: packed.append(len(w)) or half.pack(w)))
    model = load_model(
        open_source(model_folder("qwen2")), LoraConfig(targets=targets), torch.bfloat16, 0
    ).float()
    model.get_output_embeddings().weight.data += 1e-6  # fp16 would lose this, so the head is left out
    policy = Policy(model, torch.device("cpu"), torch.float32, EngineConfig(sampler_copy=True, kernels=False))
    policy.warn, engine = pytest.fail, BuiltInEngine(policy)
    for seed in (1, 2):
        tiny.jolt(policy.weights.parameters.values(), 0.05, seed)
        trajectories = engine.submit(requests(), Sampling(12, STOPS))
        assert (drawn(trajectories) - rescored(policy, trajectories)).abs().max() < 2e-5
    assert packed == [64, 32, 96, 32] * 2


def test_a_copy_that_decodes_otherwise_is_not_used(model_folder, monkeypatch):
    monkeypatch.setattr(Linear, "merged", lambda linear: linear.weight)
    policy, notes = tiny.policy(model_folder(), sampler_copy=True), []
    policy.warn = notes.append
    trajectories = sample(policy, requests(), Sampling(6, STOPS))
    assert (drawn(trajectories) - rescored(policy, trajectories)).abs().max() < 1e-4
    assert len(notes) == 1 and "without its copy" in notes[0]


def test_the_samplers_copy_joins_products_and_leaves_nothing_behind(model_folder, monkeypatch):
    outputs = []

    def linear(x, weight, bias):
        outputs.append(len(weight))
        return torch.nn.functional.linear(x, weight, bias)

    monkeypatch.setitem(MATMULS, "torch", Matmul(linear, MATMULS["torch"].pack))
    policy = tiny.policy(model_folder(), matmul="torch", sampler_copy=True, kernels=False)
    before = {name: vars(module).get("forward") for name, module in policy.model.named_modules()}
    sample(policy, requests(), Sampling(2, STOPS))
    assert outputs[-9:] == [32 + 16 + 16, 32, 48 + 48, 32] * 2 + [tiny.VOCABULARY]
    assert before == {name: vars(module).get("forward") for name, module in policy.model.named_modules()}


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_in_bf16_without_the_kernels_the_copy_changes_no_number(model_folder, lora):
    """With LoRA, no copy is made."""
    with_copy, without = (
        sample(
            tiny.policy(model_folder(), lora, torch.bfloat16, sampler_copy=copy, kernels=False),
            requests(),
            Sampling(1, STOPS),
        )
        for copy in (True, False)
    )
    torch.testing.assert_close(drawn(with_copy), drawn(without), atol=0 if lora else 0.02, rtol=0)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss", "qwen3_5_text"])
def test_in_bf16_the_kernels_sample_from_the_model_that_trains(family_folder, name, lora):
    policy = tiny.policy(family_folder(name), lora, torch.bfloat16, sampler_copy=True)
    if not policy.fast.kernels:
        pytest.skip("it needs the C kernels")
    policy.warn, engine = pytest.fail, BuiltInEngine(policy)
    before = engine.submit(requests(), Sampling(8, STOPS))
    tiny.jolt(policy.weights.parameters.values(), 0.1, seed=5)
    after = engine.submit(requests(), Sampling(8, STOPS))
    stale, fresh = ((drawn(each) - rescored(policy, each)).abs().mean() for each in (before, after))
    assert policy.memory.budget.sampler_copy and fresh < 0.05 and stale > 5 * fresh


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_budget_counts_the_pages_as_they_are_held(tmp_path, dtype):
    policy = tiny.policy(tiny.save_model(tmp_path, "llama", head_dim=32), dtype=dtype)
    if not policy.fast.kernels:
        pytest.skip("it needs the C kernels")
    with torch.inference_mode():
        (decoder := policy.fast.decoder()).prefill([tuple(range(5, 37))])
    assert sum(page.nbytes for page in decoder.cache.pages) == 32 * policy.memory.footprint.cache


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_the_copy_for_a_gpu_adds_a_16_bit_adapter_as_the_learner_does(model_folder, kind):
    """The weights cancel, so the output is the adapter's part, which merging would have rounded away."""
    policy = tiny.policy(model_folder(kind), dtype=torch.bfloat16, kernels=False)
    linears = [linear for linear in find_linears(policy.model, MATMULS["torch"]) if linear.adapter]
    copy = policy.fast.sampler_copy()
    with torch.no_grad():
        for linear in linears:
            linear.weight[:, ::2], linear.weight[:, 1::2] = 256, -256
        with copy.applied():
            for linear in linears:
                x = torch.ones(1, 3, linear.weight.shape[1], dtype=torch.bfloat16)
                torch.testing.assert_close(linear.layer(x), linear(x), atol=0.01, rtol=0.01)
                assert (
                    linear(x) - torch.nn.functional.linear(x, linear.weight, linear.base.bias)
                ).abs().max() > 0.05


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_plans_that_are_padded_for_a_gpu_give_the_same_and_seldom_change_shape(model_folder, kind):
    policy, shapes = tiny.policy(model_folder(kind), kernels=False), []
    expected = sample(policy, requests(), Sampling(40, STOPS))

    def graph_runner(work, inputs, scope):
        shapes.append((scope, *(tensor.shape for tensor in inputs)))
        return work(*inputs)

    policy.engine.graphs = graph_runner
    trajectories = sample(policy, requests(), Sampling(40, STOPS))
    assert [t.tokens for t in trajectories] == [t.tokens for t in expected]
    torch.testing.assert_close(drawn(trajectories), drawn(expected))
    assert len(shapes) == 39 and len(set(shapes)) <= 5


def test_greedy_is_what_generate_gives(model_folder):
    policy = tiny.policy(model_folder())
    (trajectory,) = sample(policy, [Request(PROMPTS[0])], Sampling(10, frozenset(), temperature=0))
    model = tiny.policy(model_folder(), fast=False).model
    expected = model.generate(
        torch.tensor([PROMPTS[0]]), do_sample=False, max_new_tokens=10, eos_token_id=None
    )
    assert trajectory.tokens == expected[0, len(PROMPTS[0]) :].tolist()


def test_each_prompt_is_read_once_and_finished_rows_leave(model_folder):
    policy, read = tiny.policy(model_folder()), []
    engine = BuiltInEngine(policy)
    engine.prepare()
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: read.append(ids[0].numel()))
    trajectories = engine.submit(requests(), Sampling(20, STOPS))
    assert read[0] == 7 + 1 + 1 + 1
    for length, rows in enumerate(read[1:], 1):
        live = {
            (r.prompt, *t.tokens[:length])
            for r, t in zip(requests(), trajectories, strict=True)
            if len(t.tokens) > length
        }
        assert rows == len(live)
    assert read[-1] < read[2]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2"])
def test_prompts_that_join_a_running_batch_get_the_tokens_that_they_would_get_at_its_start(
    model_folder, kind
):
    asked = [
        Request((*range(10, 45), *[row] * (row % 20)), (row, n)) for row in range(60, 78) for n in range(2)
    ]
    expected, found = (
        sample(tiny.policy(model_folder(kind), decode_rows=rows), asked, Sampling(20, STOPS))
        for rows in (64, 9)
    )
    assert [t.tokens for t in found] == [t.tokens for t in expected]
    assert (drawn(found) - drawn(expected)).abs().max() < 1e-4


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text", "lfm2", "mamba2"])
def test_prompts_that_share_nothing_join_a_running_batch(family_folder, monkeypatch, name):
    asked = [
        Request(tuple(range(row, row + 1 + row % 19)), (row, n)) for row in range(57, 69) for n in (0, 1)
    ]
    sampling, policy = Sampling(9, STOPS), tiny.policy(family_folder(name), lora=False, decode_rows=5)
    if not policy.fast.kernels:
        pytest.skip("it needs the C kernels")
    expected = sample(tiny.policy(family_folder(name), lora=False, fast=False), asked, sampling)
    engine, decoders, make = BuiltInEngine(policy), [], policy.fast.decoder
    monkeypatch.setattr(policy.fast, "decoder", lambda *spare: decoders.append(1) or make(*spare))
    engine.prepare()
    decoders.clear()
    found = engine.submit(asked, sampling)
    assert [t.tokens for t in found] == [t.tokens for t in expected] and len(decoders) == 1
    assert (drawn(found) - drawn(expected)).abs().max() < 1e-4


def test_any_id_of_the_stop_set_ends_a_completion_and_is_kept(model_folder):
    policy, asked = tiny.policy(model_folder()), requests(group=1)[:1]
    (free,) = sample(policy, asked, Sampling(3, frozenset()))
    assert not free.finished
    for length in (2, 3):  # a stop token on the last allowed position still counts as finishing
        (stopped,) = sample(policy, asked, Sampling(3, frozenset({1, free.tokens[length - 1]})))
        assert (stopped.tokens, stopped.finished) == (free.tokens[:length], True)


def test_entropy_is_of_the_whole_tempered_distribution(model_folder):
    policy = tiny.policy(model_folder(), fast=False)
    (trajectory,) = sample(policy, [Request(PROMPTS[0])], Sampling(1, STOPS, temperature=0.5, top_k=3))
    logits = policy.model(torch.tensor([PROMPTS[0]])).logits[0, -1] / 0.5
    assert trajectory.entropy == pytest.approx(
        torch.distributions.Categorical(logits=logits).entropy().item(), 1e-4
    )


def test_a_model_that_gives_nan_is_reported(model_folder):
    policy = tiny.policy(model_folder())
    tiny.jolt(policy.weights.parameters.values(), math.nan)
    with pytest.raises(RunFailed, match="no longer finite"):
        sample(policy, requests(), Sampling(3, STOPS))


def test_temperature_divides_the_logits():
    assert log_distribution(torch.tensor([[0, math.log(3)]]), 0.5)[0, 1].item() == pytest.approx(
        math.log(0.9)
    )


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [(2, 1, [1, 2]), (0, 0.6, [1, 2]), (0, 0.4, [1]), (0, 1e-9, [1]), (0, 0.9, [1, 2, 0]), (2, 0.6, [1])],
)
def test_candidates(top_k, top_p, kept):
    logits = torch.tensor([[0.2, 0.5, 0.3]]).log()
    candidates = candidate_ids(logits, top_k, top_p)
    assert candidates[0].tolist() == kept
    assert log_distribution(logits, 1, candidates).exp()[0, kept].sum().item() == pytest.approx(1)


def test_draws_follow_the_distribution():
    expected = {3: 0.4, 200: 0.1, 256: 0.25, 599: 0.2, 598: 0.05}  # over three blocks, the last one short
    probs = torch.zeros(1, 600)
    probs[0, list(expected)] = torch.tensor(list(expected.values()))
    count = 20_000
    streams = [np.random.default_rng((0, n)) for n in range(count)]
    seen = Counter(draw(probs, torch.zeros(count, dtype=torch.long), streams).tolist())
    assert seen.keys() == expected.keys()
    assert all(
        abs(seen[token] / count - p) < 4 * math.sqrt(p * (1 - p) / count) for token, p in expected.items()
    )
