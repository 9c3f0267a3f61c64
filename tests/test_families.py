"""Each published family on the fast path, against its own forward pass."""

import shutil
from itertools import cycle

import families
import jobs
import pytest
import tiny
import torch
import walks
import yaml

import burnish
from burnish.config.schema import EngineConfig
from burnish.model.engines.fast import FastEngine
from burnish.model.loading.models import load_model, load_trained
from burnish.model.loading.source import open_source
from burnish.model.policy import Policy

# Methods know nothing of families, so the families take them in turn.
RUNS = [*zip(families.FAMILIES, cycle(["grpo", "dpo", "sft"])), ("mamba2", "grpo"), ("zamba2", "sft")]


@pytest.mark.parametrize("name", [*families.FAMILIES, *families.RELATIVES])
def test_all_weights_score_train_and_decode_as_the_published_class_does(family_folder, name):
    folder = family_folder(name)
    model, warned = load_model(open_source(folder), None, torch.float32, seed=0), []
    policy = Policy(model, torch.device("cpu"), torch.float32, EngineConfig(), warn=warned.append)
    assert isinstance(policy.engine, FastEngine), policy.fallback_reason
    assert not warned  # that the C kernels are not used
    published = families.load(folder, name)
    walks.assert_scores_and_gradients_match(policy, walks.branching())
    walks.assert_decoding_matches(policy.engine, published)
    policy.engine.kernels = None  # which leaves the cache and the recurrent step that a GPU uses
    walks.assert_decoding_matches(policy.engine, published)


@pytest.mark.parametrize(("name", "method"), RUNS)
def test_an_adapter_trains_resumes_exactly_and_exports(family_folder, tmp_path, name, method):
    settings = jobs.job(method, family_folder(name), tmp_path / "run", steps=2, eval_every=None, save_every=1)
    settings["data"].pop("eval")
    settings |= {"prompts_per_step": 1} if method == "grpo" else {"batch_size": 1}
    run = burnish.train(settings).output
    expected, first = jobs.outcome(run), (run / "checkpoint-1").stat().st_mtime_ns
    for later in ("checkpoint-2", "final"):
        shutil.rmtree(run / later)
    found = jobs.outcome(burnish.train(settings).output)
    assert (run / "checkpoint-1").stat().st_mtime_ns == first
    assert (found["weights"], found["samples"]) == (expected["weights"], expected["samples"])
    assert yaml.safe_load((run / "config.yaml").read_text())["run"]["path"] == "fast"
    for record in expected["metrics"]:
        assert record["grad_norm"] > 0 and record.get("sampling/sampling_logp_difference/max", 0) < 2e-4

    ids = torch.tensor([walks.TEXT_IDS[:20]])
    start, exported = (
        families.load(folder, name)(input_ids=ids).logits
        for folder in (family_folder(name), burnish.export(run, tmp_path / "export"))
    )
    trained = load_trained(open_source(str(run / "final")), torch.float32)(input_ids=ids).logits
    assert (exported - trained).abs().max() < 1e-3 < (start - trained).abs().max() / 10


def test_llama_4_trains_on_the_plain_path(tmp_path, capsys, read_log):
    shape = {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 8}
    folder = tiny.save_model(tmp_path / "model", "llama4_text", **shape)
    burnish.train(jobs.job("grpo", folder, tmp_path / "run", steps=1, eval_every=None))
    assert "plain, slower path" in " ".join("".join(capsys.readouterr()).split())
    assert read_log()[0]["grad_norm"] > 0
