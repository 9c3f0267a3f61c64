"""An adapter is applied whole or refused, and what is saved works in plain peft. peft is the oracle."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import burnish
from burnish.config.schema import LoraConfig
from burnish.export import weights
from burnish.model.loading.adapters import load_adapter, save_adapter
from burnish.model.loading.models import load_model
from burnish.model.loading.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(20, 40)[None]
WEIGHTS = "adapter_model.safetensors"
NEW = [tiny.VOCABULARY, tiny.VOCABULARY + 1]
PUBLISHED = transformers.Qwen3_5ForConditionalGeneration
CAUSAL = transformers.AutoModelForCausalLM


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    """A checkpoint of which AutoModelForCausalLM loads only the language model, under other names."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    text = tiny.FAST["qwen3"] | {
        "vocab_size": tiny.VOCABULARY,
        "eos_token_id": tiny.EOS,
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "rope_parameters": rope | {"mrope_section": [2, 1, 1]},
        **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
        **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    }
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    torch.manual_seed(0)
    model = PUBLISHED(transformers.Qwen3_5Config(text_config=text, vision_config=vision))
    tiny.jolt(model.parameters(), 0.15)
    folder = tmp_path_factory.mktemp("multimodal")
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return str(folder)


def make_adapter(base, folder, kind=CAUSAL, rows=None, saving=None, **settings):
    """Saves an adapter as a user of peft would, and returns its model."""
    model = kind.from_pretrained(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(["<fruit>", "</fruit>"])
        tokenizer.save_pretrained(folder)
    settings = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    tiny.jolt(trained(model), 0.2)
    model.save_pretrained(folder, **saving or {})
    return model.eval()


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def load(name, lora=True, dtype=torch.float32):
    return load_model(open_source(str(name)), LoraConfig() if lora else None, dtype, seed=0)


def in_plain_peft(base, folder, kind=CAUSAL, rows=None):
    model = kind.from_pretrained(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, folder, strict_adapter_check="error")


@torch.no_grad()
def gap(actual, expected):
    ids = torch.cat([IDS, torch.tensor([[expected.config.get_text_config().vocab_size - 1, 7]])], 1)
    return tiny.relative_error(actual(input_ids=ids).logits, expected(input_ids=ids).logits)


def rewrite(folder, change):
    save_file(change({k: v.clone() for k, v in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS)


def reconfigure(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


BOTH = ["embed_tokens", "lm_head"]
KINDS = {
    "rslora": {"use_rslora": True, "rank_pattern": {"v_proj": 4}, "alpha_pattern": {"q_proj": 3}},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "biases": {"bias": "all"},
    "pattern": {"target_modules": r".*\.1\..*_proj"},
    "bin": {"saving": {"safe_serialization": False}},
    "saved modules": {"modules_to_save": ["lm_head", "norm"]},
    "on the head": {"target_modules": ["q_proj", "lm_head"]},
    "on the embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "added tokens": {"rows": 322},
    "fewer tokens": {"rows": 300},
    "added, saved": {"rows": 322, "modules_to_save": BOTH},
    "added, adapted": {"rows": 328, "target_modules": ["q_proj", *BOTH]},
    "added, trainable": {"rows": 322, "trainable_token_indices": NEW},
}


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])  # tied, and not
@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_is_loaded_saved_and_merged_whole(model_folder, tmp_path, architecture, kind):
    base, settings = model_folder(architecture), KINDS[kind]
    expected = make_adapter(base, tmp_path / "a", **settings)
    model = load(tmp_path / "a")
    assert gap(model, expected) < 1e-5

    load(tmp_path / "a", lora=False).save_pretrained(tmp_path / "merged")
    assert gap(CAUSAL.from_pretrained(tmp_path / "merged"), expected) < 1e-5

    tiny.jolt(trained(model), 0.1, seed=1)
    save_adapter(model, tmp_path / "b")
    assert gap(in_plain_peft(base, tmp_path / "b", rows=settings.get("rows")), model) < 1e-5
    resumed = load(tmp_path / "a")
    load_adapter(resumed, tmp_path / "b")
    assert gap(resumed, model) < 1e-5


def test_a_model_that_was_resized_elsewhere_is_saved_with_its_embeddings(model_folder, tmp_path):
    model = make_adapter(model_folder(), tmp_path / "a", rows=322)
    save_adapter(model, tmp_path / "b")
    assert gap(load(tmp_path / "b"), model) < 1e-5


def test_settings_are_held_against_the_adapter(model_folder, tmp_path):
    make_adapter(model_folder(), tmp_path, target_modules=".*q_proj", trainable_token_indices=[tiny.END])
    source = open_source(str(tmp_path))
    load_model(source, LoraConfig(targets=["q_proj"], tokens=["<|end|>"]), torch.float32, 0)
    with pytest.raises(burnish.InputError, match=r"lora\.tokens cannot be added"):
        load_model(source, LoraConfig(tokens=["<|start|>"]), torch.float32, 0)


def test_added_tokens_need_their_rows_from_somewhere(model_folder, tmp_path):
    settings = {"rows": 322, "trainable_token_indices": NEW, "saving": {"save_embedding_layers": False}}
    expected = make_adapter(model_folder("llama"), tmp_path / "tied", **settings)
    assert gap(load(tmp_path / "tied"), expected) < 1e-5
    make_adapter(model_folder("qwen2"), tmp_path / "untied", **settings)
    with pytest.raises(burnish.InputError, match=r"lacks the added rows of lm_head\.weight"):
        load(tmp_path / "untied")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        ("base_model.model.", "base_model.model.base_model.model."),
        ("base_model.model.", "_orig_mod.module.base_model.model."),
        (".self_attn", "._fsdp_wrapped_module.self_attn"),
        (".weight", ".default.weight"),
    ],
)
def test_what_wrappers_add_to_names_is_ignored(model_folder, tmp_path, old, new):
    expected = make_adapter(model_folder(), tmp_path)
    rewrite(tmp_path, lambda tensors: {key.replace(old, new): value for key, value in tensors.items()})
    assert gap(load(tmp_path), expected) < 1e-5


def stored_too(name, value):
    return lambda tensors: tensors | {f"base_model.model.{name}": value}


UNTIED = {"model.embed_tokens.weight": torch.ones(320, 32), "lm_head.weight": torch.zeros(320, 32)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k.replace("layers", "blocks"): v for k, v in t.items()}, r"no place .* model\.blocks\.0"),
        (stored_too("value.weight", torch.ones(1, 32)), r"no place .* value\.weight"),
        (stored_too("score.weight", torch.ones(1, 32)), "is a reward model"),
        (lambda t: {k: v for k, v in t.items() if ".1." not in k}, r"lacks 4 .*layers\.1\.self_attn"),
        (lambda t: {}, "lacks 8 "),
        (lambda t: t | UNTIED, "differs from the weight that the model ties"),
        ({"r": 3}, r"q_proj\.lora_A.* shape \[2, 32\], and the model's has \[3, 32\]"),
        ({"target_modules": ["q_proj"]}, "no place .*v_proj"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, r"lacks lm_head\.weight"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(model_folder, tmp_path, change, message):
    make_adapter(model_folder(), tmp_path)
    if isinstance(change, dict):
        reconfigure(tmp_path, **change)
    else:
        rewrite(tmp_path, change)
    with pytest.raises(burnish.InputError, match=message):
        load(tmp_path)


def test_an_adapter_on_an_adapter_is_refused(model_folder, tmp_path):
    for name in "ab":
        make_adapter(model_folder(), tmp_path / name)
    reconfigure(tmp_path / "b", base_model_name_or_path=str(tmp_path / "a"))
    with pytest.raises(burnish.InputError, match="names another adapter"):
        load(tmp_path / "b")


def test_an_adapter_may_be_stored_in_its_base_models_folder(model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    expected = make_adapter(str(folder), folder)
    assert gap(load(folder), expected) < 1e-5


@pytest.fixture
def hub_folder(tmp_path, monkeypatch):
    """Where the files of `owner/name` go, in a hub cache that is used offline."""
    repository, commit = tmp_path / "hub/models--owner--name", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return repository / "snapshots" / commit


@pytest.mark.parametrize("has_config", [False, True])
def test_a_hub_adapter_loads_as_its_folder_does(model_folder, hub_folder, has_config):
    expected = make_adapter(model_folder(), hub_folder, rows=322)
    if has_config:
        shutil.copy(Path(model_folder(), "config.json"), hub_folder)
    assert gap(load("owner/name"), expected) < 1e-5
    assert len(open_source("owner/name").tokenizer) == 322


def test_a_run_from_a_hub_adapter_keeps_its_rank(supervised, hub_folder, read_log, tmp_path):
    make_adapter(supervised["model"], hub_folder)
    supervised |= {"lora": {}, "steps": 1}
    burnish.train(supervised, model=hub_folder, output=tmp_path / "local")
    result = burnish.train(supervised, model="owner/name")
    assert read_log()[0]["loss"] == read_log(run="local")[0]["loss"]
    assert burnish.evaluate(result.output, data={"eval": supervised["data"]["train"]}).summary


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_trains_on_from_added_tokens(supervised, read_log, tmp_path, dtype):
    expected = make_adapter(supervised["model"], tmp_path / "a", rows=322, modules_to_save=BOTH)
    rows = [{"prompt": "Name a fruit.", "completion": " <fruit>pear</fruit>"}]
    supervised |= {
        "model": tmp_path / "a",
        "data": {"train": rows, "chat": False},
        "lora": {},
        "batch_size": 1,
    }
    result = burnish.train(supervised, steps=1, dtype=dtype)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "a")
    prompt, reply = (tokenizer.encode(text) for text in rows[0].values())
    ids, labels = ([*start, *reply, tiny.EOS] for start in (prompt, [-100] * len(prompt)))
    loss = expected(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
    assert read_log()[0]["loss"] == pytest.approx(loss, rel=1e-5 if dtype == "float32" else 0.02)
    exported = CAUSAL.from_pretrained(burnish.export(result.output, tmp_path / "export"))
    assert gap(exported, peft.AutoPeftModelForCausalLM.from_pretrained(result.final)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (PUBLISHED, {"target_modules": "all-linear"}),
        (
            CAUSAL,
            {"target_modules": r"model\.layers.*_proj", "rank_pattern": {"^model.layers.0.mlp.up_proj": 3}},
        ),
        (
            CAUSAL,
            {"modules_to_save": ["model.norm"], "trainable_token_indices": {"model.embed_tokens": [21]}},
        ),
    ],
)
def test_an_adapter_of_either_class_is_saved_for_the_published_one(multimodal, tmp_path, kind, settings):
    expected = make_adapter(multimodal, tmp_path / "a", kind, **settings)
    model = load(tmp_path / "a")
    assert gap(model, expected) < 1e-5
    for name, saved in (("ours", model), ("theirs", expected)):
        save_adapter(saved, tmp_path / name)
        assert gap(in_plain_peft(multimodal, tmp_path / name, PUBLISHED), expected) < 1e-5

    tiny.jolt(trained(model), 0.1, seed=1)
    load_adapter(model, tmp_path / "a")  # as a checkpoint of an earlier version is
    assert gap(model, expected) < 1e-5


def test_a_run_on_a_multimodal_checkpoint_resumes_and_exports(supervised, multimodal, tmp_path):
    burnish.train(supervised, model=multimodal, steps=1)
    result = burnish.train(supervised, model=multimodal, steps=2)
    stored = in_plain_peft(multimodal, result.final, PUBLISHED)
    assert gap(stored, PUBLISHED.from_pretrained(multimodal)) > 0.01
    folder = burnish.export(result.output, tmp_path / "export")
    assert gap(PUBLISHED.from_pretrained(folder), stored) < 1e-5
    assert (folder / "preprocessor_config.json").is_file()


def test_all_weights_train_on_from_an_adapter_of_the_published_class(supervised, multimodal, tmp_path):
    make_adapter(multimodal, tmp_path / "a", PUBLISHED)
    supervised |= {"model": tmp_path / "a", "lora": None}
    burnish.train(supervised, steps=1)
    assert burnish.train(supervised, steps=2).steps == 2


def test_a_run_stored_without_its_starting_embeddings_is_exported_with_them(
    supervised, tmp_path, monkeypatch
):
    make_adapter(supervised["model"], tmp_path / "a")
    embeddings = torch.randn(tiny.VOCABULARY, 32)
    rewrite(tmp_path / "a", stored_too("model.embed_tokens.weight", embeddings))
    # As earlier versions saved it.
    monkeypatch.setattr("burnish.model.loading.adapters._replaced_weights", lambda _: ())
    run = burnish.train(supervised | {"lora": {}}, model=tmp_path / "a", steps=1).output
    exported = CAUSAL.from_pretrained(burnish.export(run, tmp_path / "export"))
    assert torch.equal(exported.get_input_embeddings().weight, embeddings)


def test_exports_check_does_not_trust_burnishs_loading(supervised, tmp_path, monkeypatch):
    run = burnish.train(supervised, steps=2).output
    monkeypatch.setattr("burnish.model.loading.adapters._fill", lambda *_: None)
    with pytest.raises(burnish.RunFailed, match="Nothing was exported"):
        burnish.export(run, tmp_path / "export")


def test_an_export_keeps_the_template_options_as_defaults(supervised, tmp_path, monkeypatch):
    model = shutil.copytree(supervised["model"], tmp_path / "model")
    switch = "{% if add_generation_prompt and think is false %}{{ note['text'] }}{% endif %}"
    tiny.tokenizer("\n" + tiny.CHATML + switch).save_pretrained(model)
    options = {"think": False, "note": {"text": 'it\'s "é" 🍐 %}\\\n', "more": [None, 1e-9]}}
    run = burnish.train(supervised, model=model, steps=1, chat_template_kwargs=options).output

    def prompt(folder, **given):
        tokenizer, chat = (
            transformers.AutoTokenizer.from_pretrained(folder),
            [{"role": "user", "content": "a"}],
        )
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **given)

    folder = burnish.export(run, tmp_path / "export")
    assert prompt(folder) == prompt(model, **options) != prompt(model) == prompt(folder, think=True)
    monkeypatch.setattr(weights, "with_defaults", lambda template, *_: template)
    with pytest.raises(burnish.RunFailed, match="template gives other tokens"):
        burnish.export(run, tmp_path / "lost")


@pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX's")
def test_saved_files_follow_the_umask(supervised, tmp_path):
    before = os.umask(0o027)
    try:
        burnish.export(burnish.train(supervised, steps=1).output, tmp_path / "export")
    finally:
        os.umask(before)
    files = [
        path for name in ("export", "run/final", "run/checkpoint-1") for path in (tmp_path / name).iterdir()
    ]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}
