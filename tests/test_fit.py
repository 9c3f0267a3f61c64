"""`burnish check --fit`, and its sizes against those of models that are really loaded."""

import json

import pytest
import tiny
import torch
import transformers
from typer.testing import CliRunner

import burnish
from burnish.cli.main import app
from burnish.config.load import parse_overrides
from burnish.config.schema import EngineConfig, LoraConfig
from burnish.doctor.fit import read_size
from burnish.model.kernels.quantized import QuantizedWeight
from burnish.model.loading.quantized_layers import quantized_layers
from burnish.model.loading.source import open_source
from burnish.model.memory import plan
from burnish.model.memory.estimate import OVERHEAD, Estimate, Workload
from burnish.model.memory.outline import outline
from burnish.recipes import word_problems

GB = 2**30
PARAMETERS, EMBEDDINGS = 8_030_261_248, 2 * 128_256 * 4096  # of Llama 3 8B


@pytest.fixture(scope="module", autouse=True)
def outlined_once():
    """Several tests ask about one large model, and each outline of it takes seconds."""
    known = {}

    def remembered(source, lora, device, dtype, settings):
        if (key := (source.base, source.adapter, bool(lora), device, dtype)) not in known:
            known[key] = outline(source, lora, device, dtype, settings)
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("burnish.training.fit.outline", remembered)
        yield


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """An SFT run of an 8B model, whose folder holds its config and nothing else."""
    folder = tmp_path_factory.mktemp("large")
    shape = {"num_key_value_heads": 8, "intermediate_size": 14_336, "max_position_embeddings": 8192}
    transformers.LlamaConfig(vocab_size=128_256, **shape).save_pretrained(folder)
    data = {"train": tiny.pairs(word_problems.train()[:4])}
    return {
        "method": "sft",
        "model": str(folder),
        "data": data,
        "device": "cuda",
        "output": str(folder / "run"),
    }


@pytest.mark.parametrize("typed", ["16GB", "16 GiB", "16g", "16", 16, 16.0, " 16,0 gb ", "16384MiB", "16Gi"])
def test_a_size_is_read_as_people_type_it(typed):
    assert read_size(typed) == 16 * GB


@pytest.mark.parametrize("typed", ["", "lots", "0GB", -1, True, "16 kB", 16384, "16,384MB", float("nan")])
def test_what_is_no_size_is_refused(large, typed):
    with pytest.raises(burnish.InputError, match="such as 16GB"):
        burnish.check(large, fit=typed)


def test_a_config_alone_gives_the_parts(large, capsys):
    fit = burnish.check(large, fit="80GB")
    assert (fit.fits, fit.overrides, fit.dtype, fit.sampling) == (True, [], "bfloat16", {})
    assert fit.training["frozen weights"] * 2**20 == 2 * PARAMETERS
    assert fit.training["trained weights"] * 2**20 == 4 * 41_943_040 == fit.training["optimizer"] * 2**19
    assert fit.peak_memory_mb == pytest.approx(sum(fit.training.values()))
    shown = capsys.readouterr().out
    assert "It fits" in shown and "no tokenizer files" in shown and "activations" in shown


@pytest.mark.parametrize(
    ("memory", "changes", "keys"),
    [
        (19, {}, ["engine.tokens_per_pass"]),
        (12, {}, ["quantize"]),
        (110, {"lora": None}, ["optimizer.name"]),
        (12, {"lora": None}, ["lora.rank", "quantize"]),
        (24, {"dtype": "float32"}, ["dtype"]),
        (11, {"max_length": 8192}, ["quantize", "max_length"]),
    ],
)
def test_the_overrides_are_the_least_harmful_and_none_is_needless(large, memory, changes, keys):
    fit = burnish.check(large | changes, fit=memory)
    overrides = parse_overrides(fit.overrides)
    assert not fit.fits and list(overrides) == keys
    after = burnish.check(large | changes, fit=memory, **overrides)
    assert after.fits and after.peak_memory_mb == fit.peak_with_overrides_mb


def test_the_command_fails_if_nothing_would_fit(large, tmp_path):
    (path := tmp_path / "job.yaml").write_text(json.dumps(large))
    result = CliRunner().invoke(app, ["check", str(path), "--fit", "4 GB", "--json"])
    answer = json.loads(result.stdout)
    assert result.exit_code == 1 and answer["overrides"] is None and "No setting brings it" in result.stderr
    assert answer["peak_with_overrides_mb"] * 2**20 > 2 * EMBEDDINGS + (PARAMETERS - EMBEDDINGS) / 2
    assert CliRunner().invoke(app, ["check", str(path), "--fit", "1TB"]).exit_code == 0


def test_real_rows_count_and_an_adapters_weights_are_not_read(supervised):
    short = burnish.check(supervised, fit=8)
    rows = [*supervised["data"]["train"], {"prompt": "Count.", "chosen": "one two " * 60, "rejected": "No."}]
    assert (
        burnish.check(supervised, fit=8, data={"train": rows}).training["activations"]
        > short.training["activations"]
    )
    final = burnish.train(supervised, steps=1).final
    (final / "adapter_model.safetensors").unlink()
    assert burnish.check(supervised | {"lora": {}}, fit=8, model=final).training == short.training


def test_grpo_samples_and_its_first_stage_counts(settings):
    fit = burnish.check(settings, fit=8, beta=0.1, max_new_tokens=100)
    assert fit.training["reference"] == fit.training["trained weights"]
    assert fit.sampling["cache"] > 2 * burnish.check(settings, fit=8).sampling["cache"]
    first = {"data": {"train": [{"prompt": "Count.", "completion": f"{n} two " * 80} for n in range(4)]}}
    assert "for sft_first" in " ".join(burnish.check(settings, fit=8, sft_first=first).notes)


@pytest.mark.parametrize(
    ("name", "lora", "dtype", "fast"),
    [
        ("llama", False, torch.bfloat16, True),
        ("gpt2", True, torch.float16, True),
        ("deepseek_v3", True, torch.float32, True),
        ("gpt_oss", False, torch.float32, True),
        ("qwen3_5_moe", True, torch.float32, True),
        ("nemotron_h", True, torch.float32, True),
        ("mistral3", False, torch.float32, True),
        ("gemma4", True, torch.float32, True),
        ("lfm2", True, torch.float32, False),
    ],
)
def test_the_outline_is_that_of_the_loaded_model(family_folder, monkeypatch, name, lora, dtype, fast):
    policy, cpu = (
        tiny.policy(family_folder(name), lora, dtype, fast=fast, matmul="torch"),
        torch.device("cpu"),
    )
    source = open_source(family_folder(name), has_weights=False)
    found = outline(source, LoraConfig(rank=4) if lora else None, cpu, dtype, EngineConfig(fast=fast))
    weights = sum(parameter.nbytes for parameter in policy.model.parameters())
    assert found.frozen + found.footprint.trained == weights and found.is_fast == fast
    assert bool(found.towers) == (name in ("mistral3", "gemma4"))
    assert vars(found.footprint) == pytest.approx(vars(policy.memory.footprint), rel=0.02)

    free = 400 * found.footprint.cache + 8 * found.footprint.trained
    memory, work = OVERHEAD["cpu"] + weights + found.towers + free, Workload(*[1] * 8, False, False)
    estimate = Estimate(found, work, cpu, dtype, EngineConfig(), memory, 20)
    monkeypatch.setattr(plan, "free_bytes", lambda *_: free)
    policy.memory.fit(20, {}, policy.ranks)
    assert estimate.plan.budget.sizes == policy.memory.budget.sizes


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_quantised_weights_are_as_large_as_those_that_are_loaded(supervised, kind):
    expected = burnish.check(supervised, fit=8, quantize=kind).training["frozen weights"] * 2**20
    with burnish.Learner(supervised["model"], quantize=kind, device="cpu") as learner:
        frozen = sum(weight.nbytes for weight in learner.model.parameters() if not weight.requires_grad)
        scales = sum(QuantizedWeight(layer).scales.nbytes for _, layer in quantized_layers(learner.model))
    assert frozen + scales == pytest.approx(expected, rel=0.04)  # the scales of int8 are left out


def test_a_large_model_of_experts_is_never_held(large, tmp_path):
    """Its 120B parameters could not be. Fused experts are not quantised, so that is no way out."""
    transformers.GptOssConfig().save_pretrained(tmp_path)
    fit = burnish.check(large, fit=80, model=tmp_path, method="grpo", rewards=["math"])
    assert fit.sampling["frozen weights"] * 2**20 == pytest.approx(2 * 116.8e9, rel=0.01)
    assert fit.overrides is None and fit.peak_with_overrides_mb * 2**20 > 2 * 114e9
