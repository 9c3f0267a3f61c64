"""GGUF files, read back with the gguf package and with transformers. test_runtimes.py runs them."""

import exports
import gguf
import peft
import pytest
import tiny
import torch
import transformers
from exports import FORM, HARDER_SYSTEM, SYSTEM, chat, in_form
from tokenizers import AddedToken, normalizers, pre_tokenizers

import burnish
from burnish.export.gguf import write
from burnish.export.gguf.architectures import read_architecture


def export(tmp_path, family, model=None, data=None, **options):
    model = exports.save_model(tmp_path / "model", family, **model or {})
    run = exports.train(model, tmp_path / "run", **data or {})
    return run, burnish.export(run, tmp_path / "gguf", format="gguf", **options)


def settings_of(folder):
    return {key: field.contents() for key, field in gguf.GGUFReader(folder / "model.gguf").fields.items()}


@pytest.mark.parametrize(
    ("family", "kind", "error"),
    [("llama2", "f32", 1e-5), ("qwen3", "f16", 2e-3), ("llama3", "q8_0", 0.05), ("gemma2", "bf16", 0.03)],
)
def test_transformers_reads_the_trained_model_from_the_file(tmp_path, family, kind, error):
    run, folder = export(tmp_path, family, quantize=kind)
    assert sorted(path.name for path in folder.iterdir()) == ["Modelfile", "README.md", "model.gguf"]
    stored = {(len(t.shape), t.tensor_type.name) for t in gguf.GGUFReader(folder / "model.gguf").tensors}
    assert stored == {(1, "F32"), (2, kind.upper())}
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)
    trained = peft.PeftModel.from_pretrained(trained, run / "final")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        folder, gguf_file="model.gguf", config=trained.config, **options
    )
    tokens = torch.arange(260, 300)[None]
    assert tiny.relative_error(loaded(tokens).logits, trained(tokens).logits) < error


@pytest.mark.parametrize(
    ("family", "pre_tokenizer", "adds_bos", "stops"),
    [
        ("llama2", "default", False, ["</s>"]),  # its tokenizer adds BOS, and its template writes none
        ("llama3", "llama-bpe", True, ["<|eot_id|>"]),
        ("qwen2", "qwen2", False, ["<|endoftext|>", "<|im_end|>"]),
        ("gemma3", "default", True, ["<eos>", "<end_of_turn>"]),
    ],
)
def test_the_file_has_the_tokenizer_and_the_prompting(tmp_path, family, pre_tokenizer, adds_bos, stops):
    run, folder = export(tmp_path, family, data={"system_prompt": SYSTEM, "prompt_template": FORM})
    found, tokenizer = settings_of(folder), transformers.AutoTokenizer.from_pretrained(run / "final")
    tokens = found["tokenizer.ggml.tokens"]
    assert tokens[:-5] == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    assert (found["tokenizer.ggml.pre"], found["tokenizer.ggml.add_bos_token"]) == (pre_tokenizer, adds_bos)
    assert {tokens[found[f"tokenizer.ggml.{key}_token_id"]] for key in ("eos", "eot", "eom")} == set(stops)
    ids = tokenizer.apply_chat_template(
        chat("a"),
        chat_template=found["tokenizer.chat_template"],
        add_generation_prompt=True,
        date_string="now",
    )["input_ids"]
    assert [ids] == exports.trained_ids(run, [in_form("a")])

    modelfile = (folder / "Modelfile").read_text()
    assert modelfile.startswith('FROM ./model.gguf\nTEMPLATE """')
    assert modelfile.partition(f'\nSYSTEM """{SYSTEM}"""\n')[2].splitlines() == [
        *(f'PARAMETER stop "{stop}"' for stop in stops),
        *(f"PARAMETER {p}" for p in ("temperature 0", "top_k 0", "top_p 1", "min_p 0", "repeat_penalty 1")),
    ]


def test_a_system_prompt_that_a_modelfile_cannot_hold_goes_in_its_template(tmp_path, capsys):
    _, folder = export(tmp_path, "qwen2", data={"system_prompt": HARDER_SYSTEM})
    modelfile = (folder / "Modelfile").read_text()
    assert (
        modelfile.count('"""') == 2 and "\nSYSTEM" not in modelfile and "\nPARAMETER stop a" not in modelfile
    )
    assert modelfile.replace("\n", "").isprintable()
    assert "for text with accents that are typed apart from their letters." in capsys.readouterr().out


def lower_case():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def split_at_commas():
    tokenizer = tiny.tokenizer()
    steps = [pre_tokenizers.Split(",", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def strips_behind_a_token():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken("<|user|>", rstrip=True, special=True)])
    return tokenizer


@pytest.mark.parametrize(
    ("family", "tokenizer", "template", "message"),
    [
        ("llama2", lower_case, None, "normalises or splits text in a way of its own"),
        ("llama2", split_at_commas, None, "normalises or splits text in a way of its own"),
        ("llama2", strips_behind_a_token, None, "into other tokens than it was trained on"),
        (
            "llama2",
            tiny.tokenizer,
            tiny.CHATML.replace("m['role']", "loop.index"),
            "cannot be written for Ollama",
        ),
        ("qwen3", tiny.tokenizer, tiny.CHATML, "this one has another tokenizer"),
    ],
)
def test_a_tokenizer_or_template_that_would_differ_is_refused_before_the_weights_load(
    tmp_path, monkeypatch, family, tokenizer, template, message
):
    monkeypatch.setattr(write, "Reference", None)
    with pytest.raises(burnish.InputError, match=message):
        export(tmp_path, family, {"tokenizer": tokenizer(), "template": template})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "run"]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"hidden_act": "relu"}),
        ("qwen3", {"attention_bias": True}),
        ("gemma2", {"query_pre_attn_scalar": 100}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma3_text", {"layer_types": ["full_attention"] * 26}),
        ("qwen2", {"rope_parameters": {"beta_fast": 8.0, "rope_type": "yarn", "factor": 2.0}}),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused(kind, changes):
    assert read_architecture(transformers.AutoConfig.for_model(kind)).name == kind.removesuffix("_text")
    key = next(iter(changes.get("rope_parameters", changes)))
    with pytest.raises(burnish.InputError, match=f"'{key}'"):
        read_architecture(transformers.AutoConfig.for_model(kind, **changes))


def test_a_sliding_window_that_llama_cpp_lacks_limits_the_context(tmp_path, capsys):
    _, folder = export(tmp_path, "mistral")
    assert settings_of(folder)["llama.context_length"] == 1024
    assert "cut to the window's 1,024 tokens" in capsys.readouterr().out


def test_a_scaling_that_ollama_lacks_gets_a_warning(tmp_path, capsys):
    _, folder = export(tmp_path, "qwen3", {"rope_parameters": exports.YARN})
    assert settings_of(folder)["qwen3.rope.scaling.factor"] == 4
    assert "Ollama leaves out YaRN's scaling" in capsys.readouterr().out


def test_another_family_goes_through_the_converter_that_the_user_names(
    model_folder, tmp_path, monkeypatch, capsys
):
    run = exports.train(model_folder("gpt2"), tmp_path / "run", system_prompt="Be brief.")
    with pytest.raises(burnish.InputError, match=r"of the type 'gpt2'\. Give --converter"):
        burnish.export(run, tmp_path / "gguf", format="gguf")
    script = tmp_path / "convert_hf_to_gguf.py"
    script.write_text("raise SystemExit('Model GPT2LMHeadModel is not supported')")
    with pytest.raises(burnish.RunFailed, match="GPT2LMHeadModel is not supported"):
        burnish.export(run, tmp_path / "gguf", format="gguf", converter=script)
    assert sorted(tmp_path.iterdir()) == [script, run]

    script.write_text(
        "import gguf, pathlib, sys\n"
        "_, model, _, output, _, kind = sys.argv\n"
        "assert kind == 'q8_0' and pathlib.Path(model, 'model.safetensors').is_file()\n"
        "writer = gguf.GGUFWriter(output, 'gpt2')\n"
        "writer.add_chat_template(pathlib.Path(model, 'chat_template.jinja').read_text())\n"
        "writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()\n"
    )
    monkeypatch.setenv("PATH", "")
    folder = burnish.export(run, tmp_path / "gguf", format="gguf", quantize="q8_0", converter=tmp_path)
    assert sorted(path.name for path in folder.iterdir()) == ["Modelfile", "README.md", "model.gguf"]
    assert "Be brief." in settings_of(folder)["tokenizer.chat_template"]
    assert 'SYSTEM """Be brief."""' in (folder / "Modelfile").read_text()
    assert "llama-tokenize is not on PATH, so it is unchecked" in capsys.readouterr().out
