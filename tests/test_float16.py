"""float16: loss scaling, overflow, resuming, and when `auto` chooses it."""

import math

import jobs
import peft
import pytest
import tiny
import torch
import transformers
import yaml

import burnish
from burnish.learner import loss_scale
from burnish.model import devices
from burnish.model.engines.base import Wanted
from burnish.model.head import Head, Targets
from burnish.model.kernels.matmul import MATMULS
from burnish.ranks import Ranks


def weighted(logprobs, weight):
    return -weight * logprobs


def gradient(model, dtype, lora, weights):
    """Of a call for each weight. The sequences share a prefix, which several micro-batches read."""
    with burnish.Learner(
        model, dtype=dtype, device="cpu", lora=lora, engine={"tokens_per_pass": 48}
    ) as learner:
        trained = [parameter for parameter in learner.model.parameters() if parameter.requires_grad]
        tiny.jolt(trained, 0.05)
        sequences = [
            burnish.TokenSequence((*range(10, 34), *range(40 + 20 * n, 60 + 20 * n)), range(30, 44))
            for n in range(4)
        ]
        for weight in weights:
            learner.forward_backward(sequences, weighted, weight=weight)
        found = torch.cat([parameter.grad.flatten() for parameter in trained])
        return found, learner.step(lr=0)


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "all-weights"])
@pytest.mark.parametrize("weights", [[1e-6], [1.0, 1e4]], ids=["would underflow", "overflows"])
def test_the_gradient_is_that_of_float32(model_folder, lora, weights):
    expected, _ = gradient(model_folder(), "float32", lora, weights)
    found, metrics = gradient(model_folder(), "float16", lora, weights)
    assert tiny.relative_error(found, expected) < 0.01
    assert metrics["loss_scale"] == 2**16 / 4 ** metrics["overflow_retries"]
    assert (metrics["overflow_retries"] > 0) == (len(weights) > 1) and not metrics["skipped_update"]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("temperature", "lead"), [(1.0, 17.5), (1e-5, 0.0)], ids=["faint", "cold"])
def test_the_heads_slope_neither_underflows_nor_overflows(trains, temperature, lead):
    """With a lead, each other token's probability rounds to 0 in fp16, and the gradient is their sum."""
    layer = torch.nn.Linear(2, 4000, bias=False).requires_grad_(trains)
    layer.weight.data = torch.tensor([[lead, 0.0]] + [[0.0, 1.0]] * 3999)

    def slope(dtype):
        hidden = torch.tensor([[1.0, 0.0]], requires_grad=True)
        targets = Targets(torch.tensor([0]), temperature, None, Wanted())
        scores = Head(layer, None, dtype, MATMULS["torch"]).score(hidden, targets)
        (scores.logprobs.sum() * (1e4 if lead else 0.1)).backward()
        return hidden.grad[0, 1].item()

    assert slope(torch.float16) == pytest.approx(slope(torch.float32), rel=0.01)


def test_a_run_that_overflows_skips_nothing_and_resumes_to_the_bit(
    model_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(loss_scale, "_PATIENCE", 2)
    config = jobs.job("sft", model_folder(), tmp_path / "whole", dtype="float16", loss=jobs.steep, steps=9)
    config |= {"data": {"train": config["data"]["train"]}, "eval_every": None}
    expected = jobs.outcome(burnish.train(config).output)
    records = expected["metrics"]
    scales, retried = (
        [r["loss_scale"] for r in records],
        [r["step"] for r in records if r["overflow_retries"]],
    )
    assert retried[0] == 1 and len(retried) > 1 and max(scales) > scales[0]
    assert all(record["grad_norm"] > 0 and not record["skipped_update"] for record in records)
    assert "not finite" not in capsys.readouterr().out
    assert "non-finite" not in [finding.code for finding in burnish.diagnose(tmp_path / "whole")[0].findings]

    # Once while the scale waits to rise, and once after it has fallen in a step that is never taken.
    add_gradient, stops, steps = loss_scale.LossScale.add_gradient, [3, retried[1]], iter(range(1, 20))

    def interrupted(self, backward):
        result, step = add_gradient(self, backward), next(steps) - (2 - len(stops))
        if stops and step == stops[0]:
            stops.pop(0)
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(loss_scale.LossScale, "add_gradient", interrupted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            burnish.train(config, output=tmp_path / "broken")
    assert jobs.outcome(burnish.train(config, output=tmp_path / "broken").output) == expected


@pytest.mark.parametrize("is_forward", [False, True])
def test_what_no_scale_can_mend_is_skipped_and_leaves_the_scale(model_folder, capsys, is_forward):
    with burnish.Learner(model_folder(), dtype="float16", device="cpu") as learner:
        trained = [parameter for parameter in learner.model.parameters() if parameter.requires_grad]
        if is_forward:
            tiny.jolt(trained, 1e4)
        before = torch.cat([parameter.detach().flatten() for parameter in trained])
        learner.forward_backward(
            [learner.encode("One?", "Two.")], weighted, weight=1e-3 if is_forward else 1e12
        )
        metrics = learner.step()
        assert torch.equal(torch.cat([parameter.flatten() for parameter in trained]), before)
    assert metrics["skipped_update"] and math.isnan(metrics["grad_norm"]) and metrics["loss_scale"] == 2**16
    assert (metrics["overflow_retries"] == 0) == is_forward == ("dtype=float32" in capsys.readouterr().err)


@pytest.mark.parametrize(
    ("has_bf16", "last", "expected"),
    [
        ([True], {}, torch.bfloat16),
        ([False], {}, torch.float16),
        ([True, False], {}, torch.float16),
        ([False], {"device": "cuda:0", "dtype": "float32"}, torch.float32),
        ([True], {"device": "cuda", "dtype": "float16"}, torch.float16),
        ([False], {"device": "cuda", "dtype": "bfloat16"}, torch.float16),
        ([True], {"device": "cpu", "dtype": "float32"}, torch.bfloat16),
    ],
)
def test_auto_suits_every_ranks_gpu_and_keeps_a_runs_precision(monkeypatch, has_bf16, last, expected):
    class Several(Ranks):
        def gather(self, work):
            return [work() for _ in has_bf16]

    answers = iter(has_bf16)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: next(answers))
    assert devices.choose_dtype("auto", torch.device("cuda"), last, Several()) == expected
    assert devices.choose_dtype("auto", torch.device("cpu"), last) == torch.float32


@pytest.fixture
def old_gpu(monkeypatch):
    monkeypatch.setattr(devices, "native_dtypes", lambda _: ["float16", "float32"])


def dtype_of(result):
    return yaml.safe_load((result.output / "config.yaml").read_text())["run"]["dtype"]


def test_a_run_keeps_its_precision_until_the_setting_changes(supervised, request):
    assert dtype_of(burnish.train(supervised, steps=1)) == "float32"
    request.getfixturevalue("old_gpu")
    assert dtype_of(burnish.train(supervised, steps=2)) == "float32"
    assert dtype_of(burnish.train(supervised, steps=3, dtype="float32")) == "float32"
    assert dtype_of(burnish.train(supervised, steps=4)) == "float16"


@pytest.fixture
def loud_model(model_folder):
    """Its weights fit in float16, and one layer's output does not."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder())
    for layer in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.down_proj):
        layer.weight.data *= 1e3
    return model


def test_a_model_that_overflows_is_refused_or_falls_back(supervised, loud_model, old_gpu, tmp_path, capsys):
    loud_model.save_pretrained(folder := tmp_path / "loud")
    tiny.tokenizer().save_pretrained(folder)
    config = supervised | {"model": folder, "steps": 1}
    with pytest.raises(burnish.InputError, match=r"not finite in float16.*dtype=float32"):
        burnish.train(config, dtype="float16")
    result = burnish.train(config)
    assert dtype_of(result) == "float32" and "overflows float16" in capsys.readouterr().out
    expected = burnish.train(config, dtype="float32", output=tmp_path / "float32")
    assert jobs.outcome(result.output) == jobs.outcome(expected.output)


def test_falling_back_keeps_a_loaded_models_adapter(loud_model, old_gpu, capsys):
    model = peft.get_peft_model(loud_model, peft.LoraConfig(r=2, init_lora_weights=False))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    with burnish.Learner(model, device="cpu") as learner:
        assert learner.logprobs([learner.encode("One?", "Two.")])[0].isfinite().all()
    assert "overflows float16" in capsys.readouterr().err and model.state_dict().keys() == before.keys()
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())


def test_grpo_samples_and_trains_alike(settings, read_log):
    burnish.train(settings, dtype="float16", lora=None, beta=0.1, steps=2, entropy_bonus=0.01)
    assert all(r["sampling/sampling_logp_difference/mean"] < 0.005 and r["grad_norm"] > 0 for r in read_log())


def test_sampling_that_overflows_names_the_precision(model_folder):
    with burnish.Learner(model_folder(), dtype="float16", device="cpu") as learner:
        tiny.jolt([parameter for parameter in learner.model.parameters() if parameter.requires_grad], 1e4)
        with pytest.raises(burnish.RunFailed, match="dtype=float32"):
            learner.sample(["One?"], n=2, max_new_tokens=2)
