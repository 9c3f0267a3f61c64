"""Multimodal checkpoints train on text, and come back whole. transformers and peft are the oracles."""

import json
import shutil
from pathlib import Path

import families
import peft
import pytest
import tiny
import torch
import transformers
import yaml
from safetensors.torch import load_file

import burnish
from burnish.config.schema import DataConfig, EngineConfig, LoraConfig
from burnish.core.sequences import TokenSequence
from burnish.data.template import Template
from burnish.model.loading import lora
from burnish.model.loading.models import load_model
from burnish.model.loading.source import open_source
from burnish.model.policy import Policy
from burnish.results.generation_files import read_prompts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(20, 40)[None]
PARTS_ONLY = tiny.CHATML.replace(
    "{{ m['content'] }}",
    "{% for part in m['content'] %}{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% elif part['type'] == 'image' %}<image>{% endif %}{% endfor %}",
)
TALK = [{"role": role, "content": f"from the {role}"} for role in ("system", "user", "assistant", "tool")]


def is_language(name):
    return any(part in name for part in ("language_model.", "text_model.", "lm_head."))


def changed(model, original):
    theirs = original.state_dict()
    return {name for name, weight in model.state_dict().items() if not torch.equal(weight, theirs[name])}


def with_processor(folder, tmp_path, file="chat_template.json"):
    """A copy whose only chat template is the processor's, and takes no strings."""
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "chat_template.jinja").unlink()
    (copy / file).write_text(json.dumps({"chat_template": PARTS_ONLY}))
    (copy / "preprocessor_config.json").write_text('{"do_resize": false}')
    return str(copy)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "mistral3", "gemma3", "idefics3", "llava_next"])
def test_only_the_language_model_is_adapted_and_it_takes_the_fast_path(family_folder, tmp_path, name):
    folder, settings = family_folder(name), LoraConfig(rank=2, targets=["q_proj", "up_proj"])
    model = load_model(open_source(folder), settings, torch.float32, seed=0)
    policy = Policy(model, torch.device("cpu"), torch.float32, EngineConfig(matmul="torch"))
    assert policy.fallback_reason is None
    tiny.jolt(policy.weights.parameters.values(), 0.1)
    policy.weights.save(tmp_path)
    assert all(map(is_language, load_file(tmp_path / "adapter_model.safetensors")))

    plain = peft.PeftModel.from_pretrained(
        families.load(folder, name), tmp_path, strict_adapter_check="error"
    )
    expected = plain(input_ids=IDS).logits[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0]
    actual = policy.score([TokenSequence(tuple(IDS[0].tolist()), range(1, 20))], 1.0).logprobs
    assert tiny.relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("name", ["gemma4", "llava_next"])
def test_towers_do_not_train_or_move_and_are_still_saved(family_folder, name):
    policy = tiny.policy(family_folder(name), lora=False, fast=False)
    assert all(map(is_language, policy.weights.parameters))
    devices = {key: weight.device.type for key, weight in policy.model.to("meta").state_dict().items()}
    assert devices.keys() == families.load(family_folder(name), name).state_dict().keys()
    assert {device for key, device in devices.items() if "tower." in key} == {"cpu"}
    assert {device for key, device in devices.items() if is_language(key)} == {"meta"}


@pytest.mark.parametrize(
    ("name", "method", "adapter", "file"),
    [
        ("qwen2_5_vl", "sft", {"rank": 2}, "chat_template.json"),
        ("idefics3", "dpo", None, "processor_config.json"),
        ("qwen3_5", "sft", None, "chat_template.json"),  # only its language model is loaded
    ],
)
def test_a_run_resumes_and_exports_the_published_class(
    supervised, family_folder, tmp_path, name, method, adapter, file
):
    model = with_processor(family_folder(name), tmp_path, file)
    supervised |= {"model": model, "method": method, "lora": adapter, "batch_size": 1}
    supervised["optimizer"]["weight_decay"] = 0.1
    burnish.train(supervised, steps=1)
    folder = burnish.export(burnish.train(supervised, steps=2).output, tmp_path / "export")

    exported = families.load(folder, name)
    assert exported.config.architectures == [families.FAMILIES[name].published_as]
    trained = changed(exported, families.load(model, name))
    assert trained and all(map(is_language, trained))
    assert (folder / "preprocessor_config.json").read_text() == '{"do_resize": false}'
    template = transformers.ProcessorMixin.get_processor_dict(folder)[0]["chat_template"]
    for content, shown in (("Hi", "Hi"), ([{"type": "image"}, {"type": "text", "text": "Hi"}], "<image>Hi")):
        messages = [{"role": "user", "content": content}]
        text = tiny.tokenizer(template).apply_chat_template(messages, tokenize=False)
        assert text == f"<|start|>user\n{shown}<|end|>\n"


def test_layers_that_attend_to_pictures_are_skipped_on_the_fast_path_too(supervised, tmp_path):
    """As in Llama 3.2 Vision, of which only the language model is loaded."""
    text = families.FAMILIES["qwen2"].language | {"num_hidden_layers": 3, "cross_attention_layers": [1]}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_global_layers": 1}
    tower |= {"attention_heads": 2, "image_size": 28, "vision_output_dim": 16}
    config = transformers.MllamaConfig(text_config=text | {"tie_word_embeddings": False}, vision_config=tower)
    original = transformers.MllamaForConditionalGeneration(config)
    for part in (original, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "model")
    run = burnish.train(supervised, model=tmp_path / "model", steps=1, batch_size=1).output
    assert yaml.safe_load((run / "config.yaml").read_text())["run"]["path"] == "fast"
    trained = changed(type(original).from_pretrained(burnish.export(run, tmp_path / "export")), original)
    assert {name.split(".")[3] for name in trained} == {"0", "2"} and all(map(is_language, trained))


@pytest.mark.parametrize("kind", ["paligemma", "t5", "clip"])
def test_a_model_that_is_not_causal_is_refused_by_its_config(tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(burnish.InputError, match=f"not a causal language model: its type is {kind}"):
        open_source(str(tmp_path))


def test_a_later_stage_exports_the_towers_of_the_first(supervised, family_folder, tmp_path):
    supervised |= {"steps": 1, "batch_size": 1}
    first = burnish.train(supervised, model=with_processor(family_folder("qwen3_5"), tmp_path), lora=None)
    second = burnish.train(supervised, model=first.final, output=tmp_path / "second")
    folder = burnish.export(second.output, tmp_path / "export")
    original = families.load(family_folder("qwen3_5"), "qwen3_5")
    assert all(map(is_language, changed(families.load(folder, "qwen3_5"), original)))
    assert (folder / "preprocessor_config.json").is_file()


def test_a_loaded_model_is_handed_back_with_its_towers(settings, family_folder):
    """Gemma 4's audio tower cannot take the attention that the rest of the model has."""
    load = families.FAMILIES["gemma4"].kind.from_pretrained
    model, original = (load(family_folder("gemma4")) for _ in range(2))
    burnish.train(settings, model=model, lora=None, steps=1)
    for part in model.config.sub_configs:
        ours, theirs = (getattr(each.config, part)._attn_implementation for each in (model, original))
        assert ours == theirs
    assert [name for name, _ in model.named_modules()] == [name for name, _ in original.named_modules()]
    assert (trained := changed(model, original)) and all(map(is_language, trained))


def test_a_loaded_language_model_resumes_from_the_files_of_the_whole(supervised, family_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(family_folder("qwen3_5"))
    supervised |= {"model": model, "lora": None, "batch_size": 1}
    assert [burnish.train(supervised, steps=steps).steps for steps in (1, 2)] == [1, 2]


def test_a_loaded_model_that_differs_from_its_files_keeps_their_processor(
    supervised, family_folder, tmp_path
):
    model = families.load(with_processor(family_folder("idefics3"), tmp_path), "idefics3")
    tiny.jolt(model.lm_head.parameters(), 0.1)
    run = burnish.train(supervised, model=model, steps=1, batch_size=1).output
    assert (run / "start").is_dir()
    assert (burnish.export(run, tmp_path / "export") / "preprocessor_config.json").is_file()


def test_a_run_whose_adapter_covered_the_towers_still_resumes(supervised, family_folder, monkeypatch):
    supervised |= {"model": family_folder("gemma3"), "batch_size": 1}
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(lora, "_layers", lambda *_: {"target_modules": "all-linear"})
        earlier_version.setattr("burnish.model.policy.set_towers_aside", lambda _: None)
        before = load_file(burnish.train(supervised, steps=1).final / "adapter_model.safetensors")
    after = load_file(burnish.train(supervised, steps=2).final / "adapter_model.safetensors")
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key], after[key]) != is_language(key) for key in before)
    assert not all(map(is_language, before))


def test_the_processors_template_comes_before_the_tokenizers(family_folder, tmp_path):
    folder = with_processor(family_folder("idefics3"), tmp_path)
    Path(folder, "chat_template.jinja").write_text(tiny.CHATML)
    assert open_source(folder).tokenizer.chat_template == PARTS_ONLY
    assert open_source(folder, tokenizer=tiny.tokenizer()).tokenizer.chat_template == tiny.CHATML
    assert open_source(folder, tokenizer=tiny.tokenizer(None)).tokenizer.chat_template == PARTS_ONLY


@pytest.mark.parametrize(
    "content",
    [
        "{{ m['content'] }}",
        "{% for part in m['content'] %}{{ part['text'] }}{% endfor %}",
        "{{ m['content'] | selectattr('type', 'equalto', 'text') | map(attribute='text') | join }}",
        "{{ m['content'] + '' if m['role'] == 'system' else m['content'][0]['text'] }}",
    ],
)
def test_a_template_that_wants_parts_is_given_them(content):
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("{{ m['content'] }}", content))
    Template(tokenizer, DataConfig(train=""))
    amended = tokenizer.chat_template
    Template(tokenizer, DataConfig(train=""))
    assert tokenizer.chat_template == amended
    assert (amended == tiny.CHATML) == (content == "{{ m['content'] }}")
    expected = tiny.tokenizer().apply_chat_template(TALK, tokenize=False)
    assert tokenizer.apply_chat_template(TALK, tokenize=False) == expected


@pytest.mark.parametrize("method", ["grpo", "sft", "dpo"])
@pytest.mark.parametrize(
    "media",
    [
        {"image": "a.png"},
        {"prompt": [{"role": "user", "content": "What?", "images": ["a.png"]}]},
        {"images": [{"bytes": b"\x89PNG", "path": None}]},
        {"prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]},
        {"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
    ],
)
def test_a_row_with_a_picture_is_refused(method, media):
    row = {"prompt": "What?", "chosen": "A cat.", "rejected": "No.", "answer": "1"}
    with pytest.raises(burnish.InputError, match=r"row 2.*[oO]nly text"):
        tiny.rows([row, row | media], method)


def test_generate_says_that_it_leaves_pictures_out():
    message = {"role": "user", "content": "What?"}
    rows = [{"prompt": [message]}, {"prompt": [message], "image": "a.png"}]
    rows.append({"prompt": [message | {"images": ["a.png"]}]})
    read_prompts(DataConfig(train="", eval=rows), said := tiny.Reporter())
    assert any("2 of 3 rows have a picture" in sentence for sentence in said)


def test_a_learner_refuses_a_prompt_with_a_picture(model_folder):
    with burnish.Learner(model_folder()) as learner, pytest.raises(burnish.InputError, match="Only text"):
        learner.sample([[{"role": "user", "content": "What?", "images": ["a.png"]}]])
