"""An export is prompted as it was trained, and appears whole or not at all."""

import json
import shutil
import signal
import subprocess
import sys

import exports
import peft
import pytest
import tiny
import torch
import transformers
from exports import FORM, HARDER_SYSTEM, chat, in_form

import burnish
from burnish.config.prompting import DEFAULTS_END, prompting, prompting_of, without_defaults
from burnish.export import write
from burnish.results.subjects import open_to_generate

SYSTEM = f"{HARDER_SYSTEM}\n{DEFAULTS_END}\n"


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    return exports.train(
        model_folder(), tmp_path_factory.mktemp("run"), system_prompt=SYSTEM, prompt_template=FORM
    )


def prompt(folder, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def ids(folder, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("kind", ["merged", "adapter"])
def test_a_bare_input_gets_the_prompt_of_training(run, tmp_path, kind):
    folder = burnish.export(run, tmp_path / "export", format=kind)
    trained = f"<|start|>system\n{SYSTEM}<|end|>\n<|start|>user\n{in_form('a')}<|end|>\n<|start|>assistant\n"
    for sent in ("a", in_form("a"), in_form("a").strip(), [{"type": "text", "text": "a"}]):
        assert prompt(folder, chat(sent)) == trained
    assert prompt(folder, chat("a", system="Mine.")) == trained.replace(SYSTEM, "Mine.")
    assert [ids(folder, chat("a", "b", "c"))] == exports.trained_ids(
        run, [chat(in_form("a"), "b", in_form("c"))]
    )

    assert (folder / "adapter_model.safetensors").exists() == (kind == "adapter")
    assert not (folder / "burnish.json").exists()
    tokens, loaded = torch.arange(5, 40)[None], transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(run / "final")(tokens).logits
    assert tiny.relative_error(loaded(tokens).logits, expected) < 1e-5


@pytest.mark.parametrize(("last", "system"), [("Be kind.", "Be kind."), ("Be curt.", "Unused.")])
def test_what_every_training_row_carries_is_exported(supervised, tmp_path, last, system):
    supervised["model"] = shutil.copytree(supervised["model"], tmp_path / "model")
    tiny.tokenizer("{{ tone }}" + tiny.CHATML).save_pretrained(supervised["model"])
    rows = [
        {"messages": chat("Q", "A", system="Be kind.")},
        {"prompt": "R", "completion": "B", "system": last},
    ]
    rows = [row | {"chat_template_kwargs": {"tone": "Soft"}} for row in rows]
    run = burnish.train(supervised, steps=1, data={"train": rows, "system_prompt": "Unused."}).output
    folder = burnish.export(run, tmp_path / "export")
    expected = f"Soft<|start|>system\n{system}<|end|>\n<|start|>user\na<|end|>\n<|start|>assistant\n"
    assert prompt(folder, chat("a")) == expected and f"    {system}\n" in (folder / "README.md").read_text()
    settings = {"data.system_prompt": system, "chat_template_kwargs.tone": "Soft"}
    assert prompting_of(str(folder)) == prompting_of(str(run / "final")) == settings
    assert prompting(dict(open_to_generate(run, [], False, {}, print).config)) == settings
    for given in (None, "Mine."):
        ids = burnish.chat(run, system_prompt=given)._prompt(*chat("a")).ids
        assert tiny.tokenizer().decode(ids) == expected.replace(system, given or system)


def test_a_template_with_no_system_turn_has_it_in_the_users_as_in_training(tmp_path):
    run = exports.train(exports.save_model(tmp_path / "model", "gemma"), tmp_path / "run", system_prompt="S")
    folder = burnish.export(run, tmp_path / "export")
    assert (
        prompt(folder, chat("a")) == "<bos><start_of_turn>user\nS\n\na<end_of_turn>\n<start_of_turn>model\n"
    )
    conversations = [chat("a", "b", "c"), chat("a", system="Mine.")]
    assert [ids(folder, each) for each in conversations] == exports.trained_ids(run, conversations)


def test_a_prompt_template_of_two_columns_is_shown_to_the_user(model_folder, tmp_path, capsys):
    run = exports.train(model_folder(), tmp_path / "run", prompt_template="{topic}: {question}")
    folder = burnish.export(run, tmp_path / "export")
    assert "with the braces filled in:\n{topic}: {question}" in capsys.readouterr().out
    assert "with the braces filled in:\n\n    {topic}: {question}" in (folder / "README.md").read_text()
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHATML


@pytest.mark.parametrize(
    ("family", "data"),
    [
        ("llama2", {"chat": False, "system_prompt": "S", "prompt_template": "{question} or {question}:"}),
        ("qwen2", {"prompt_template": "<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"}),
    ],
)
def test_a_message_becomes_the_raw_text_of_training(tmp_path, family, data):
    model = exports.save_model(tmp_path / "model", family)
    run = exports.train(model, tmp_path / "run", **data)
    folder = burnish.export(run, tmp_path / "export")
    (trained,) = exports.trained_ids(run, [data["prompt_template"].format(question="a")])
    assert ids(folder, chat("a")) == ids(folder, chat("b", "c", "a")) == trained
    own, exported = (transformers.AutoTokenizer.from_pretrained(f).chat_template for f in (model, folder))
    assert without_defaults(exported) == own


def test_a_run_that_starts_from_an_export_is_prompted_by_its_own_settings(run, tmp_path):
    first = burnish.export(run, tmp_path / "first")
    second = exports.train(first, tmp_path / "run", prompt_template="Q: {question}")
    assert (second / "final/chat_template.jinja").read_text() == tiny.CHATML
    folder = burnish.export(second, tmp_path / "second")
    assert prompt(folder, chat("a")) == "<|start|>user\nQ: a<|end|>\n<|start|>assistant\n"


def test_a_published_repetition_penalty_is_left_out(model_folder, tmp_path):
    model = shutil.copytree(model_folder(), tmp_path / "model")
    transformers.GenerationConfig(eos_token_id=tiny.EOS, repetition_penalty=1.1).save_pretrained(model)
    folder = burnish.export(exports.train(model, tmp_path / "run"), tmp_path / "export")
    generation = json.loads((folder / "generation_config.json").read_text())
    assert (generation["eos_token_id"], generation.get("repetition_penalty")) == ([tiny.EOS, tiny.END], None)


@pytest.mark.parametrize("kind", ["merged", "gguf"])
@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (OSError(28, "No space left on device"), burnish.RunFailed),
        (signal.SIGINT, KeyboardInterrupt),
        (signal.SIGTERM, SystemExit),
    ],
    ids=["full disk", "Ctrl-C", "SIGTERM"],
)
def test_an_export_that_breaks_off_leaves_nothing(run, tmp_path, monkeypatch, kind, fault, raised):
    def break_off(*_):
        assert len(list(tmp_path.glob(".partial-*/*"))) > 1
        if isinstance(fault, OSError):
            raise fault
        signal.raise_signal(fault)

    monkeypatch.setattr(write, "model_card", break_off)
    (tmp_path / "export").mkdir()
    with pytest.raises(raised):
        burnish.export(run, tmp_path / "export", format=kind)
    assert list(tmp_path.rglob("*")) == [tmp_path / "export"]


def test_a_file_that_appears_in_the_folder_meanwhile_is_kept(run, tmp_path, monkeypatch):
    mine = tmp_path / "export/notes.txt"
    mine.parent.mkdir()
    monkeypatch.setattr(write, "model_card", lambda *_: str(mine.write_text("mine")))
    with pytest.raises(burnish.InputError, match="in use already"):
        burnish.export(run, mine.parent)
    assert sorted(tmp_path.rglob("*")) == [mine.parent, mine]


def test_options_that_do_not_fit_are_refused_before_any_work(run, supervised, tmp_path, monkeypatch):
    whole = burnish.train(supervised, steps=1, lora=None).output
    with pytest.raises(burnish.InputError, match="has no adapter"):
        burnish.export(whole, tmp_path / "new/export", format="adapter")
    monkeypatch.setenv("PATH", "")
    for options, message in (
        ({"format": "onnx"}, "merged, adapter or gguf"),
        ({"quantize": "q8_0"}, "Add --format gguf"),
        ({"format": "gguf", "dtype": "float16"}, "--quantize f16"),
        ({"format": "gguf", "quantize": "q4km"}, "Did you mean 'q4_k_m'"),
        ({"format": "gguf", "quantize": "Q4_K_M"}, "llama-quantize, which is not on PATH"),
        ({"format": "gguf", "converter": tmp_path}, "convert_hf_to_gguf.py does not exist"),
        ({"public": True}, "Add --push"),
    ):
        with pytest.raises(burnish.InputError, match=message):
            burnish.export(run, tmp_path / "new/export", **options)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(burnish.InputError, match="pip install gguf"):
        burnish.export(run, tmp_path / "new/export", format="gguf")
    assert list(tmp_path.iterdir()) == [whole]


def test_the_package_of_that_name_does_not_hide_the_function():
    code = "import burnish.export.request, burnish, sys; assert callable(burnish.export)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
