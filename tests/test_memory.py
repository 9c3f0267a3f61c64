"""The budget of a micro-batch, running out of memory, and activation checkpointing."""

import jobs
import pytest
import tiny
import torch
import yaml

import burnish
from burnish.core.sequences import TokenSequence
from burnish.model.engines.fast import FastEngine
from burnish.model.engines.fast_decoder import FastDecoder
from burnish.model.memory import plan
from burnish.model.memory.budget import container_free_bytes, fitted
from burnish.model.tree import tree_size

GB = 2**30


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": 900,
                "job/memory.current": 500,
                "job/memory.stat": "anon 1\ninactive_file 200",
            },
            [600],
        ),
        (
            "5:cpu:/\n4:memory:/docker/hidden",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 500,
                "memory/memory.stat": "rss 1",
            },
            [400],
        ),
        ("0::/", {}, []),
    ],
)
def test_a_containers_limit_is_found(tmp_path, groups, files, free):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(container_free_bytes(tmp_path)) == free


def test_the_budget_follows_the_free_memory():
    budgets = [fitted(torch.device("cpu"), free * GB, 2**20, 2**25) for free in (64, 1.5, 0.25, -1)]
    assert [(b.tokens_per_pass, b.decode_rows, b.kept_tokens) for b in budgets] == [
        (1024, 64, 32768), (512, 16, 768), (256, 4, 128), (256, 1, 1),
    ]  # fmt: skip


def kept_bytes(policy, sequences):
    kept = []
    with policy.engine.active():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            loss = policy.score(sequences, 1.0).logprobs.sum()
        loss.backward()
    return sum(tensor.nbytes for tensor in kept), tiny.take_gradient(policy.weights.parameters.values())


@pytest.mark.parametrize(
    ("kind", "lora"), [("llama", True), ("gemma2", True), ("gpt2", False), ("lfm2", True)]
)
def test_checkpointing_turns_on_when_a_micro_batch_would_not_fit_and_changes_no_bit(
    model_folder, monkeypatch, kind, lora
):
    policy = tiny.policy(model_folder(kind), lora)
    sequences = [TokenSequence(tuple(range(300)), range(290, 300))]
    policy.memory.fit(100, {}, policy.ranks)
    plenty, expected = kept_bytes(policy, sequences)
    monkeypatch.setattr(plan, "free_bytes", lambda *_: plenty / 8)
    policy.memory.fit(100, {}, policy.ranks)
    little, gradient = kept_bytes(policy, sequences)
    assert little < plenty / 3 and torch.equal(gradient, expected)


def test_a_resumed_run_keeps_its_budget(supervised, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(plan, "free_bytes", lambda *_: 0)
        burnish.train(supervised, steps=1)
    run = burnish.train(supervised).output
    assert yaml.safe_load((run / "config.yaml").read_text())["run"]["tokens_per_pass"] == 256


@pytest.mark.parametrize("method", ["grpo", "dpo", "sft"])
def test_what_runs_out_of_memory_is_done_again_smaller_with_the_same_result(
    model_folder, tmp_path, monkeypatch, capsys, method
):
    config = jobs.job(method, model_folder(), tmp_path / "tight", steps=2, eval_every=None)
    config["data"].pop("eval")
    expected = jobs.outcome(burnish.train(config, output=tmp_path / "ample").output)
    score, decode = FastEngine.score, FastDecoder.decode

    def tight_score(self, sequences, *options, **named):
        """It fails in the backward pass, once part of the gradient has been added."""
        scores = score(self, sequences, *options, **named)
        is_recomputed = "forward" in vars(self._model.model.layers[0])
        if scores.logprobs.requires_grad and tree_size(sequences) > (300 if is_recomputed else 20):
            scores.logprobs.sum().backward()
            torch.empty(2**58)
        return scores

    def tight_decode(self, parents, runs):
        return torch.empty(2**58) if len(parents) > 4 else decode(self, parents, runs)

    monkeypatch.setattr(FastEngine, "score", tight_score)
    monkeypatch.setattr(FastDecoder, "decode", tight_decode)
    found, shown = jobs.outcome(burnish.train(config).output), capsys.readouterr().out
    assert found["samples"] == expected["samples"]
    assert found["metrics"] == [pytest.approx(record, rel=1e-4, abs=1e-5) for record in expected["metrics"]]
    assert "again with engine.tokens_per_pass=" in shown and "again with activation checkpointing" in shown
    burnish.train(config, steps=3)
    assert "Memory ran out while sampling" not in capsys.readouterr().out  # the smaller budget was saved
    assert ("decode_rows=3" in shown) == (method == "grpo")
