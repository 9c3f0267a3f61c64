"""LoRA on weights in 4 or 8 bits. The oracle is a plain model that holds the values of their codes."""

import json
import shutil
import sys
import weakref
from functools import cache
from pathlib import Path

import families
import jobs
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

import burnish
from burnish import InputError
from burnish.config.from_trl import translate
from burnish.config.schema import EngineConfig, LoraConfig
from burnish.core.sequences import TokenSequence
from burnish.model.engines.plain import PlainEngine
from burnish.model.kernels.quantized import QuantizedWeight
from burnish.model.loading.lora import add_lora
from burnish.model.loading.models import load_model, load_trained
from burnish.model.loading.quantized_layers import quantized_layers
from burnish.model.loading.source import open_source
from burnish.model.policy import Policy

bitsandbytes = pytest.importorskip("bitsandbytes")

IDS = torch.arange(10, 22)[None]
SEQUENCES = [TokenSequence((*range(10, 16), *range(start, start + 5)), range(6, 11)) for start in (30, 60)]
FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}


def load(folder, kind, **options):
    """As a user would."""
    settings = BitsAndBytesConfig(**FORMATS[kind])
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=settings, device_map="cpu", **options
    )


def values(layer):
    """What a layer's codes stand for, worked out without bitsandbytes' kernels."""
    codes, state = layer.weight.data, getattr(layer.weight, "quant_state", None)
    if state is None:
        return codes * layer.state_dict()["SCB"][:, None] / 127
    scales = state.absmax
    if state.nested:
        outer = state.state2.absmax.repeat_interleave(256)[: len(scales)]
        scales = state.state2.code[scales.long()] * outer + state.offset
    codes = codes.view(torch.uint8).view(-1, 1).long()
    levels = state.code[torch.cat([codes >> 4, codes & 15], 1).flatten()]
    return (levels * scales.repeat_interleave(state.blocksize)[: len(levels)]).view(state.shape)


@torch.no_grad()
def plain_twin(folder, model, rounded_to=torch.float32):
    """The model of `folder`, with the values that the quantised `model` has."""
    twin, layers = AutoModelForCausalLM.from_pretrained(folder), list(quantized_layers(model))
    assert layers
    for weight in twin.parameters():
        weight.copy_(weight.to(rounded_to))
    for name, layer in layers:
        own = twin.get_submodule(name.removeprefix("base_model.model.").removesuffix(".base_layer"))
        own.weight.copy_(values(layer).T if isinstance(own, Conv1D) else values(layer))
    return twin


@torch.no_grad()
def assert_same_model(actual, expected):
    assert tiny.relative_error(actual.eval()(IDS).logits, expected.eval()(IDS).logits) < 1e-5


def policy(folder, kind, dtype=torch.float32, **engine):
    model = load_model(open_source(folder, quantize=kind), LoraConfig(rank=4), dtype, seed=0)
    result = Policy(model, torch.device("cpu"), dtype, EngineConfig(**{"matmul": "torch"} | engine))
    tiny.jolt(result.weights.parameters.values(), 0.05)
    return result


def job(method, model, output, **changes):
    return jobs.job(method, model, output, display="none", engine={"matmul": "torch"}) | changes


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())


@pytest.fixture(scope="module")
def published(model_folder, tmp_path_factory):
    """Gives the folder of a checkpoint that is quantised already."""

    def save(kind):
        folder = tmp_path_factory.mktemp(kind)
        load(model_folder(), kind, dtype=torch.bfloat16).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return str(folder)

    return cache(save)


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    settings = job("grpo", model_folder(), tmp_path_factory.mktemp("run") / "nf4", quantize="nf4")
    burnish.train(settings)
    return settings


@pytest.mark.parametrize(
    ("family", "kind", "dtype", "engine"),
    [
        ("qwen2", "nf4", torch.float32, {"matmul": "auto"}),
        ("qwen2", "int8", torch.float32, {"checkpointing": True}),
        ("gpt2", "nf4", torch.float32, {}),
        ("llama", "int8", torch.float32, {"fast": False}),
        ("llama", "nf4", torch.bfloat16, {}),
        ("mamba", "nf4", torch.float32, {}),
        ("qwen3_next", "nf4", torch.float32, {}),
        ("nemotron_h", "int8", torch.float32, {}),
    ],
)
def test_scores_and_gradients_are_those_of_the_dequantised_model(
    model_folder, family_folder, family, kind, dtype, engine
):
    folder = family_folder(family) if family in ("qwen3_next", "nemotron_h") else model_folder(family)
    ours = policy(folder, kind, dtype, **engine)
    assert not any(name.endswith("gate") for name, _ in quantized_layers(ours.model))
    twin = add_lora(plain_twin(folder, ours.model), LoraConfig(rank=4), None).eval()
    twin.load_state_dict(ours.weights.parameters, strict=False)
    expected = PlainEngine(twin.get_base_model(), torch.float32).score(SEQUENCES, 1.0).logprobs
    expected.sum().backward()
    with ours.engine.active():
        (actual := ours.score(SEQUENCES, 1.0).logprobs).sum().backward()
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    assert family == "mamba" or bool(ours.fast) == engine.get("fast", True)
    assert tiny.relative_error(actual, expected) < tolerance
    gradient = tiny.take_gradient(twin.get_parameter(name) for name in ours.weights.parameters)
    assert tiny.relative_error(tiny.take_gradient(ours.weights.parameters.values()), gradient) < tolerance


@pytest.mark.parametrize(("kind", "fast"), [("nf4", True), ("int8", False)])
def test_no_dequantised_weight_outlives_its_product(model_folder, monkeypatch, kind, fast):
    ours = policy(model_folder(), kind, fast=fast, matmul="auto", sampler_copy=True)
    shapes = {(layer.out_features, layer.in_features) for _, layer in quantized_layers(ours.model)}
    made, saved, dequantize = [], [], QuantizedWeight.dequantize

    def watched(self, dtype):
        assert not any(weight() is not None for weight in made)
        made.append(weakref.ref(weight := dequantize(self, dtype)))
        return weight

    def keep(tensor):
        saved.append(tuple(tensor.shape))
        return tensor.detach()

    monkeypatch.setattr(QuantizedWeight, "dequantize", watched)
    with ours.engine.active(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        ours.score(SEQUENCES[:1], 1.0).logprobs.sum().backward()
    assert made and saved and not shapes & {shape for each in saved for shape in (each, each[::-1])}
    assert not ours.memory.budget.sampler_copy


def test_each_weight_is_quantised_before_the_next_is_read(model_folder, tmp_path, monkeypatch):
    """It is transformers that does so. The files are fp32, and a bf16 run must not round them first."""
    from transformers import core_model_loading

    events, read = [], core_model_loading._materialize_copy
    quantize = bitsandbytes.functional.quantize_4bit

    def reading(tensor, *rest):
        events.append("r" * ((tensor := read(tensor, *rest)).ndim == 2 and len(tensor) != tiny.VOCABULARY))
        return tensor

    def quantizing(*given, **options):
        events.append("q")
        assert sys.platform != "linux" or f"{folder}/" not in Path("/proc/self/maps").read_text()
        return quantize(*given, **options)

    folder = shutil.copytree(model_folder(), tmp_path / "model")
    source = open_source(str(folder), quantize="nf4")
    wide = load_trained(source, torch.float32)
    monkeypatch.setattr(core_model_loading, "_materialize_copy", reading)
    monkeypatch.setattr(bitsandbytes.functional, "quantize_4bit", quantizing)
    narrow = load_trained(source, torch.bfloat16)
    assert "".join(events) == "rq" * 14 and narrow.dtype == torch.bfloat16
    for name, layer in quantized_layers(narrow):
        assert torch.equal(values(layer), values(wide.get_submodule(name)))


def test_the_sampler_and_the_trainer_agree_and_a_resume_is_exact(run, tmp_path):
    burnish.train(run, output=tmp_path / "parts", steps=2)
    burnish.train(run, output=tmp_path / "parts")
    whole, parts = jobs.outcome(tmp_path / run["output"]), jobs.outcome(tmp_path / "parts")
    assert (parts["weights"], parts["samples"]) == (whole["weights"], whole["samples"])
    assert all(0 <= record["sampling/sampling_logp_difference/max"] < 1e-4 for record in whole["metrics"])
    with pytest.raises(InputError, match="quantize was 'nf4' and is now 'int8'"):
        burnish.train(run, quantize="int8")


def test_results_use_the_quantised_base_and_are_cached_apart(model_folder, tmp_path):
    settings = job("sft", model_folder(), tmp_path / "run", quantize="nf4", steps=2)
    burnish.train(settings)
    final = jobs.outcome(tmp_path / "run")["metrics"][-1]["eval_loss"]

    def losses(**overrides):
        overrides |= {"data": settings["data"], "display": "none"}
        measure = burnish.evaluate(tmp_path / "run", **overrides).measures["loss"]
        return measure.before, measure.after

    quantised, plain = losses(), losses(quantize=None)
    assert quantised[1] == pytest.approx(final, rel=1e-5)
    assert all(abs(one - other) > 1e-3 for one, other in zip(quantised, plain, strict=True))


def test_every_export_is_the_model_that_was_trained(run, model_folder, tmp_path, capsys):
    folder = tmp_path / run["output"]
    base = load_trained(open_source(model_folder(), quantize="nf4"), torch.float32)
    expected = peft.PeftModel.from_pretrained(plain_twin(model_folder(), base), folder / "final")
    merged = burnish.export(folder, tmp_path / "merged")
    assert_same_model(AutoModelForCausalLM.from_pretrained(merged), expected)
    assert "quantiz" not in (merged / "config.json").read_text()
    for text in (said(capsys), (merged / "README.md").read_text()):
        assert "quantised to nf4. It is merged into those weights, dequantised" in text

    adapter = burnish.export(folder, tmp_path / "adapter", format="adapter")
    assert "quantised to nf4, as quantization.json records" in said(capsys)
    settings = BitsAndBytesConfig(**json.loads((adapter / "quantization.json").read_text()))
    theirs = AutoModelForCausalLM.from_pretrained(
        model_folder(), quantization_config=settings, device_map="cpu"
    )
    assert_same_model(peft.PeftModel.from_pretrained(plain_twin(model_folder(), theirs), adapter), expected)
    assert_same_model(load_trained(open_source(str(adapter)), torch.float32), expected)

    def answers(subject, name):
        path = burnish.generate(subject, run["data"]["eval"], tmp_path / name, max_new_tokens=8)
        return [json.loads(line)["completion"] for line in path.read_text().splitlines()]

    reply = burnish.chat(folder, temperature=0, max_new_tokens=8).send(run["data"]["eval"][0]["question"])
    assert (found := answers(folder, "run.jsonl")) == answers(merged, "merged.jsonl")
    assert reply.strip() == found[0].strip()


def test_a_model_of_transposed_layers_is_exported(model_folder, tmp_path):
    burnish.train(job("sft", model_folder("gpt2"), tmp_path / "run", quantize="int8", steps=1))
    merged = AutoModelForCausalLM.from_pretrained(burnish.export(tmp_path / "run", tmp_path / "merged"))
    assert_same_model(merged, load_trained(open_source(str(tmp_path / "run/final")), torch.float32))


@pytest.mark.parametrize(("kind", "method"), [("nf4", "dpo"), ("int8", "sft")])
def test_a_checkpoint_that_is_published_quantised(published, model_folder, tmp_path, kind, method):
    settings = job(method, published(kind), tmp_path / "parts", steps=2)
    burnish.train(settings, output=tmp_path / "whole")
    burnish.train(settings, steps=1)
    burnish.train(settings)
    assert jobs.outcome(tmp_path / "parts")["weights"] == jobs.outcome(tmp_path / "whole")["weights"]
    assert burnish.evaluate(tmp_path / "parts", data=settings["data"], display="none").step == 2
    twin = plain_twin(model_folder(), load(model_folder(), kind, dtype=torch.bfloat16), torch.bfloat16)
    merged = AutoModelForCausalLM.from_pretrained(burnish.export(tmp_path / "parts", tmp_path / "merged"))
    assert_same_model(merged, peft.PeftModel.from_pretrained(twin, tmp_path / "parts/final"))


def prepared(model):
    model = peft.prepare_model_for_kbit_training(model)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    )


@pytest.mark.parametrize(("kind", "change"), [("nf4", prepared), ("int8", prepared), ("fp4", lambda m: m)])
def test_a_loaded_model_trains_in_place_and_its_run_is_exported(model_folder, tmp_path, kind, change):
    model = change(load(model_folder(), kind, dtype=torch.bfloat16))
    before = [values(layer) for _, layer in quantized_layers(model)]
    settings = job("sft", "", tmp_path / "run", steps=1)
    burnish.train(settings, model=model)
    burnish.train(settings, model=model, steps=2)
    layers = [layer for _, layer in quantized_layers(model)]
    assert all(map(torch.equal, before, map(values, layers))) and len(layers) == 14
    assert not any("forward" in vars(layer) for layer in layers)
    stored = load_file(tmp_path / "run/final/adapter_model.safetensors")
    held = [weight for name, weight in sorted(model.named_parameters()) if "lora_B" in name]
    assert all(map(torch.equal, held, (stored[key] for key in sorted(stored) if "lora_B" in key)))
    assert all(weight.any() for weight in held)

    twin = plain_twin(model_folder(), model, torch.bfloat16)
    merged = AutoModelForCausalLM.from_pretrained(burnish.export(tmp_path / "run", tmp_path / "merged"))
    assert_same_model(merged, peft.PeftModel.from_pretrained(twin, tmp_path / "run/final"))


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_loaded_checkpoint_that_was_published_quantised_needs_no_copy(published, tmp_path, kind):
    model = AutoModelForCausalLM.from_pretrained(published(kind), device_map="cpu")
    burnish.train(job("sft", "", tmp_path / "run", steps=1), model=model)
    assert not (tmp_path / "run/start").exists()
    assert open_source(str(tmp_path / "run/final")).base == published(kind)


@pytest.mark.parametrize("kind", ["by name", "nf4", "int8"])
def test_a_learners_adapter_loads_on_the_weights_that_it_was_trained_on(model_folder, tmp_path, kind):
    model, quantize = (model_folder(), "int8") if kind == "by name" else (load(model_folder(), kind), None)
    settings = {"device": "cpu", "engine": {"matmul": "torch"}}
    with burnish.Learner(model, quantize=quantize, optimizer={"lr": 1e-2}, **settings) as learner:
        (group,) = learner.sample(["How many?"], n=3, max_new_tokens=4)
        metrics = learner.forward_backward(group, lambda logprobs: -logprobs)
        assert metrics["sampling/sampling_logp_difference/max"] < 1e-4 < learner.step()["grad_norm"]
        expected, folder = torch.cat(learner.logprobs(group)), learner.save(tmp_path / "adapter")
    with burnish.Learner(folder, **settings) as learner:
        assert tiny.relative_error(torch.cat(learner.logprobs(group)), expected) < 1e-5
    with burnish.Learner(model_folder(), **settings) as learner:
        assert not (learner.save(folder) / "quantization.json").exists()


def test_both_stages_of_a_run_are_quantised(model_folder, tmp_path):
    burnish.train(
        job("dpo", model_folder(), tmp_path / "run", quantize="int8", steps=1, sft_first={"steps": 1})
    )
    for name in ("run-sft", "run"):
        assert open_source(str(tmp_path / name / "final")).quantization.kind == "int8"
    assert "trained on int8 weights" in open_source(str(tmp_path / "run/final"), quantize="nf4").caveats[0]


def test_layers_that_share_an_8_bit_weight_share_its_scales(family_folder):
    ours = policy(family_folder("zamba2"), "int8", torch.float32)
    layers = [layer for _, layer in quantized_layers(ours.model)]
    assert len({layer.weight.data_ptr() for layer in layers}) < len(layers) and ours.fast
    for layer in layers:
        torch.testing.assert_close(QuantizedWeight(layer).dequantize(torch.float32), values(layer))


def test_fused_experts_are_said_to_stay_as_they_are(family_folder, capsys):
    with burnish.Learner(family_folder("qwen3_moe"), quantize="nf4", device="cpu") as learner:
        fused = sum(weight.numel() for weight in learner.model.parameters() if weight.ndim == 3)
    assert f"does not quantise fused expert weights, so {fused:,} parameters" in said(capsys)


@pytest.mark.parametrize(("family", "is_published_so"), [("gemma3", False), ("qwen3_5", True)])
def test_a_multimodal_model_is_exported_whole(family_folder, tmp_path, family, is_published_so):
    """Burnish quantises no tower, but a published checkpoint may have."""
    model = families.load(folder := family_folder(family), family)
    if is_published_so:
        settings = BitsAndBytesConfig(**FORMATS["nf4"])
        model = type(model).from_pretrained(folder, quantization_config=settings, device_map="cpu")
        model.save_pretrained(folder := tmp_path / "model")
        tiny.tokenizer().save_pretrained(folder)
    burnish.train(job("sft", str(folder), tmp_path / "run", quantize="nf4", steps=1))
    after = families.load(burnish.export(tmp_path / "run", tmp_path / "merged"), family).state_dict()
    before = model.state_dict() | {f"{name}.weight": values(each) for name, each in quantized_layers(model)}
    towers = [key for key in after if ".vis" in key]
    assert towers and all(torch.allclose(before[key], after[key], atol=1e-7) for key in towers)
    assert "quantiz" not in (tmp_path / "merged/config.json").read_text()


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_layers_that_a_checkpoint_leaves_in_16_bits_are_found_in_any_class(family_folder, tmp_path, kind):
    """The checkpoint names them as in the multimodal class, and only its language model is loaded."""
    skipped = ["lm_head", "model.language_model.layers.1.mlp"]
    settings = BitsAndBytesConfig(**FORMATS[kind], llm_int8_skip_modules=skipped)
    whole = families.FAMILIES["qwen3_5"].kind.from_pretrained(
        family_folder("qwen3_5"), quantization_config=settings, device_map="cpu"
    )
    for part in (whole, tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    model = load_model(open_source(str(tmp_path)), LoraConfig(rank=2), torch.float32, seed=0)
    assert not any("layers.1.mlp" in name for name, _ in quantized_layers(model))
    assert_same_model(model, plain_twin(family_folder("qwen3_5"), model))


def relabelled(source, folder, settings, weights=None):
    """A checkpoint whose config names a format. Without `weights` it has none, so none can be read."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    if weights:
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def in_fp8(weights):
    """As stored, and what that stands for."""
    stored, meant = dict(weights), {}
    for key in (key for key in weights if key.endswith("_proj.weight")):
        stored[key] = (weights[key] * 64).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = torch.full([size // 16 for size in weights[key].shape], 1 / 64)
        meant[key] = stored[key].float() / 64
    return stored, meant, {"quant_method": "fp8", "weight_block_size": [16, 16]}


def in_mxfp4(weights):
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    stored, meant, levels = dict(weights), {}, torch.cat([levels, -levels])
    for key in (key for key in weights if key.endswith(("experts.gate_up_proj", "experts.down_proj"))):
        experts, inputs, outputs = stored.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        stored[f"{key}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        stored[f"{key}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
        meant[key] = (levels[codes.long()] / 16).flatten(2).mT
    return stored, meant, {"quant_method": "mxfp4"}


@pytest.mark.parametrize(("family", "encode"), [("llama", in_fp8), ("gpt_oss", in_mxfp4)])
def test_a_format_that_cannot_train_is_dequantised(tmp_path, capsys, family, encode):
    plain = families.save(tmp_path / "plain", family, intermediate_size=32)
    stored, meant, settings = encode(load_file(f"{plain}/model.safetensors"))
    folder = relabelled(plain, tmp_path / "model", settings, stored)
    with pytest.raises(InputError, match=f"already quantised as '{settings['quant_method']}'"):
        open_source(folder, quantize="nf4")
    burnish.train(job("sft", folder, tmp_path / "run", steps=1, lora={"targets": ["o_proj"]}))
    assert "which cannot be trained, so it is dequantised" in said(capsys)
    merged = AutoModelForCausalLM.from_pretrained(burnish.export(tmp_path / "run", tmp_path / "merged"))
    assert meant and not hasattr(merged.config, "quantization_config")
    assert all(torch.equal(merged.get_parameter(key), meant[key]) for key in meant if "o_proj" not in key)


@pytest.mark.parametrize(
    ("stored", "changes", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, {}, "quantised as 'gptq', which can be neither trained nor"),
        ({"quant_method": "awq"}, {"quantize": "nf4"}, "quantised as 'awq'.*Use the 16-bit model"),
        ({"bits": 4, "group_size": 64}, {}, "a format that it does not name"),
        (FORMATS["int8"], {"quantize": "nf4"}, "'quantize' is nf4, but .* is already quantised as int8"),
        (FORMATS["nf4"], {"lora": None}, "'lora' is null, but the weights of .* are in nf4"),
        (None, {"quantize": "nf4", "lora": None}, "'quantize' needs LoRA"),
        (None, {"quantize": "q4_0"}, "'nf4' or 'int8'"),
        (None, {"load_in_4bit": True}, "Did you mean 'quantize'"),
    ],
)
def test_refusals_come_before_any_weight_is_read(model_folder, tmp_path, stored, changes, message):
    with pytest.raises(InputError, match=message):
        burnish.train(
            job("sft", relabelled(model_folder(), tmp_path / "m", stored), tmp_path / "run", **changes)
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("kind", "scales"), [("nf4", "weight.absmax"), ("int8", "SCB")])
def test_experts_that_were_quantised_one_by_one_are_refused(family_folder, tmp_path, kind, scales):
    """As transformers 4 saved them: in one file, or in several with an index."""
    key, plain = f"model.layers.0.mlp.experts.0.up_proj.{scales}", family_folder("qwen3_moe")
    folder = relabelled(plain, tmp_path / "m", FORMATS[kind], kind == "int8" and {key: torch.ones(1)})
    if kind == "nf4":
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": {key: "absent"}}))
    with pytest.raises(InputError, match=r"^The experts of .* are quantised one by one"):
        burnish.Learner(folder)


def test_refusals_of_loaded_models(model_folder, tmp_path):
    with pytest.raises(InputError, match=r"loaded already.*BitsAndBytesConfig"):
        burnish.Learner(AutoModelForCausalLM.from_pretrained(model_folder()), quantize="nf4")
    model = load(tiny.save_model(tmp_path, "llama", hidden_size=64), "nf4")
    with pytest.raises(InputError, match="'lora' is null, but the weights of the model are in nf4"):
        burnish.Learner(model, lora=None)
    layer = model.model.layers[0].self_attn.q_proj  # as its first product does on a CPU with AVX-512 BF16
    bitsandbytes.functional._convert_weight_packed_for_cpu(layer.weight.data, layer.weight.quant_state)
    with pytest.raises(InputError, match=r"repacked.*Load the model again"):
        burnish.Learner(model)


@pytest.mark.parametrize("text", ["", "[]", '{"load_in_4bit": true, "bnb_4bit_quant_type": "q4"}'])
def test_a_damaged_record_of_the_quantisation_is_named(run, tmp_path, text):
    folder = shutil.copytree(tmp_path / run["output"] / "final", tmp_path / "adapter")
    (folder / "quantization.json").write_text(text)
    with pytest.raises(InputError, match=r"quantization\.json does not say"):
        open_source(str(folder))


@pytest.mark.parametrize("settings", [{"quantize": "nf4"}, {"optimizer": {"name": "adamw_8bit"}}])
def test_the_missing_extra_is_named(model_folder, monkeypatch, settings):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match="pip install bitsandbytes"):
        burnish.Learner(model_folder(), **settings)


@pytest.mark.parametrize(
    ("trl", "quantize", "optimizer", "left"),
    [
        (
            {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "optim": "paged_adamw_8bit"},
            "nf4",
            "adamw_8bit",
            [],
        ),
        ({"load_in_8bit": True, "optim": "adamw_bnb_8bit"}, "int8", "adamw_8bit", []),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, "nf4", None, ["bnb_4bit_quant_type"]),
        (
            {"load_in_4bit": True, "use_peft": False, "optim": "lion_8bit"},
            None,
            None,
            ["load_in_4bit", "optim"],
        ),
    ],
)
def test_settings_are_carried_over_from_trl(trl, quantize, optimizer, left):
    result = translate({"use_peft": True} | trl, "sft.yaml")
    assert (result.settings.get("quantize"), result.settings["optimizer"].get("name")) == (
        quantize,
        optimizer,
    )
    assert sorted(result.left) == left
