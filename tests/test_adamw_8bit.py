"""`optimizer.name: adamw_8bit`, beside torch's AdamW."""

import jobs
import pytest
import tiny
import torch
from safetensors.torch import load_file

import burnish
from burnish import InputError
from burnish.config.load import load_learner_config, split_stages
from burnish.config.schema import OptimizerConfig
from burnish.learner.optimizer import Optimizer
from burnish.ranks import Ranks
from burnish.training.build import build

pytest.importorskip("bitsandbytes")


def moved(name):
    """How far 20 steps take a matrix, an embedding whose rows seldom get a gradient, and a norm."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"matrix": (96, 100), "embedding": (128, 64), "norm": (64,)}
    weights = {key: torch.ones(shape, requires_grad=True) for key, shape in shapes.items()}
    settings = OptimizerConfig(name=name, weight_decay=0.1, betas=(0.8, 0.99))
    optimizer = Optimizer(weights, settings, embeddings=[weights["embedding"]])
    for _ in range(20):
        for weight in weights.values():
            weight.grad = torch.randn(weight.shape, generator=generator) + 0.3
        weights["embedding"].grad *= torch.rand(128, 1, generator=generator) < 0.1
        optimizer.step(1e-2)
    return {key: weight.detach() - 1 for key, weight in weights.items()}


def test_it_follows_adamw_and_rounds_only_large_matrices():
    expected, actual = moved("adamw"), moved("adamw_8bit")
    assert 1e-4 < tiny.relative_error(actual["matrix"], expected["matrix"]) < 0.03
    assert tiny.relative_error(actual["embedding"], expected["embedding"]) < 1e-4
    assert tiny.relative_error(actual["norm"], expected["norm"]) < 1e-4


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama", intermediate_size=128)
    optimizer = {"name": "adamw_8bit", "lr": 1e-3, "schedule": "constant"}
    settings = jobs.job("sft", model, "", lora=None, optimizer=optimizer, display="none")
    burnish.train(settings, output=tmp_path / "whole")
    burnish.train(settings, output=tmp_path / "parts", steps=2)
    state = load_file(tmp_path / "parts/checkpoint-2/optimizer.safetensors")
    assert state["model.layers.0.mlp.up_proj.weight/state2"].dtype == torch.uint8
    assert state["model.embed_tokens.weight/state2"].dtype == torch.float32
    with pytest.raises(InputError, match=r"optimizer\.name was 'adamw_8bit'"):
        burnish.train(settings, output=tmp_path / "parts", optimizer={"name": "adamw"})
    burnish.train(settings, output=tmp_path / "parts")
    assert jobs.outcome(tmp_path / "parts")["weights"] == jobs.outcome(tmp_path / "whole")["weights"]


def test_sharded_ranks_are_refused_before_weights_load():
    config = load_learner_config({"lora": None, "optimizer": {"name": "adamw_8bit"}})
    with pytest.raises(InputError, match="cannot train all weights on several ranks"):
        build(config, pytest.fail, pytest.fail, ranks=type("Two", (Ranks,), {"size": 2})())


def test_a_first_stage_takes_the_runs_optimizer_and_quantisation():
    stage = {"optimizer": {"lr": 0.5}}
    first, _ = split_stages(tiny.config(sft_first=stage, optimizer={"name": "adamw_8bit"}, quantize="NF4"))
    assert (first.optimizer.name, first.optimizer.lr, first.quantize) == ("adamw_8bit", 0.5, "nf4")
