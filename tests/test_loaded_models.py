"""`model=` as an object: it trains as the same model by name does, and still works afterwards."""

import asyncio
import json
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import processes
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import burnish
from burnish import InputError
from burnish.recipes import word_problems

PROBLEMS = word_problems.train()[:6]
IDS = torch.arange(10, 22)[None]
LORA = {"rank": 4}


def digits(completion_ids):
    return [sum(ids) % 7 / 6 for ids in completion_ids]


METHODS = {
    "grpo": {"rewards": [digits], "beta": 0.1, "prompts_per_step": 1, "group_size": 4},
    "dpo": {"batch_size": 2},
    "sft": {"batch_size": 2},
}


def settings_for(method, output, **changes):
    rows = PROBLEMS if method == "grpo" else tiny.pairs(PROBLEMS)
    common = {"device": "cpu", "display": "none", "steps": 2, "lora": LORA, "optimizer": {"lr": 1e-2}}
    common |= {"method": method, "output": output, "data": {"train": rows}, "engine": {"matmul": "torch"}}
    return common | {"max_new_tokens": 3} | METHODS[method] | changes


@pytest.fixture
def train(tmp_path):
    def run(model, method="sft", output="run", **changes):
        return burnish.train(settings_for(method, tmp_path / output, **changes), model=model)

    return run


@pytest.fixture
def load(model_folder):
    return lambda kind="llama", **options: AutoModelForCausalLM.from_pretrained(model_folder(kind), **options)


def with_adapter(model, **options):
    """One that is not zero."""
    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]} | options
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    tiny.jolt([p for p in model.parameters() if p.requires_grad], 0.05)
    return model


def reload(folder, dtype=torch.float32):
    """As anyone would, without Burnish."""
    if not (folder / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=dtype), folder)


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def generated(model):
    return model.generate(input_ids=IDS, max_new_tokens=3, do_sample=False).tolist()


def assert_same_weights(first, second):
    first, second = (load_file(next(result.final.glob("*model.safetensors"))) for result in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_holds(model, result):
    """Its own forward, generate and save_pretrained agree with the run's final/."""
    final = reload(result.final, model.dtype)
    model.eval().save_pretrained(saved := result.output.with_name(f"{result.output.name}-saved"))
    assert torch.equal(logits(model), logits(final))
    assert torch.equal(logits(reload(saved, model.dtype)), logits(final))
    assert generated(model) == generated(final)


def described(model):
    """All that can be seen of a model but its weights' values."""
    modules = {
        name: (type(m), m.training, vars(m).get("forward"), [*m._forward_hooks], sorted(vars(m)))
        for name, m in model.named_modules()
        if m is not model
    }
    return {
        "modules": modules,
        "mode": (model.training, model.is_activation_checkpointing),
        "weights": {name: (p.dtype, p.requires_grad, p.grad) for name, p in model.named_parameters()},
        "attention": model.config._attn_implementation,
        "config": model.config.to_json_string(),
        "generation": model.generation_config.to_dict(),
    }


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_a_loaded_model_trains_as_it_does_by_name(train, load, model_folder, method, lora):
    model = load()
    before = logits(model)
    result = train(model, method, lora=lora)
    assert_same_weights(result, train(model_folder(), method, "by-name", lora=lora))
    assert not torch.allclose(logits(model), before)
    assert_holds(model, result)
    assert not (result.output / "start").exists()
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    assert head.weight is embedding.weight


@pytest.mark.parametrize("method", METHODS)
def test_a_peft_model_trains_on_and_is_its_own_reference(train, load, read_log, tmp_path, method):
    model = with_adapter(load(), lora_dropout=0.5).train()
    model.save_pretrained(tmp_path / "adapter")
    result = train(model, method)
    assert_same_weights(result, train(str(tmp_path / "adapter"), method, "by-name"))
    assert all(module.training for module in model.modules())
    assert_holds(model, result)
    first, second = read_log()[:2]
    if key := {"grpo": "kl", "dpo": "rewards/chosen"}.get(method):
        assert first[key] == pytest.approx(0, abs=1e-6)
        assert abs(second[key]) > 1e-4


ADAPTERS = {
    "saved modules": {"modules_to_save": ["norm"]},
    "trainable tokens": {"trainable_token_indices": [3, 4]},
    "pissa": {"init_lora_weights": "pissa"},
    "dora": {"use_dora": True},
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_other_kinds_of_lora_train_resume_and_load_again(train, load, kind):
    model = with_adapter(load(), **ADAPTERS[kind])
    before = logits(model)
    train(model, steps=1)
    result = train(model)
    assert_holds(model, result)
    assert torch.equal(logits(reload(result.output / "start")), before)


@pytest.mark.parametrize("how", ["peft", "transformers"])
def test_an_adapter_that_was_loaded_for_inference_trains(train, load, tmp_path, how):
    with_adapter(load()).save_pretrained(adapter := tmp_path / "adapter")
    model = reload(adapter) if how == "peft" else AutoModelForCausalLM.from_pretrained(adapter)
    trainable = [p.requires_grad for p in model.parameters()]
    result = train(model)
    assert_same_weights(result, train(str(adapter), output="by-name"))
    assert [p.requires_grad for p in model.parameters()] == trainable
    assert_holds(model, result)


def test_weights_that_are_frozen_stay_as_they_are(train, load):
    model = load()
    frozen = model.model.layers[0].requires_grad_(False).mlp.up_proj.weight
    before, start = frozen.clone(), logits(model)
    train(model, lora=None, steps=1)
    result = train(model, lora=None)
    assert torch.equal(frozen, before)
    assert not frozen.requires_grad
    assert not torch.allclose(logits(model), start)
    assert_holds(model, result)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora", [LORA, LORA | {"tokens": ["<|end|>"]}, None], ids=["lora", "tokens", "full"])
def test_a_bf16_model_comes_back_in_a_precision_that_holds_its_training(train, load, tmp_path, lora, dtype):
    load(dtype=torch.bfloat16).save_pretrained(folder := tmp_path / "bf16")
    tiny.tokenizer().save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert model.dtype == torch.bfloat16
    result = train(model, lora=lora, dtype=dtype)
    assert_same_weights(result, train(str(folder), output="by-name", lora=lora, dtype=dtype))
    assert model.dtype == (torch.bfloat16 if lora == LORA else torch.float32)
    assert_holds(model, train(model, lora=lora, dtype=dtype))


def test_a_model_that_was_rounded_on_loading_resumes_from_the_rounded_weights(train, load):
    options = {"lora": None, "optimizer": {"lr": 1e-2, "schedule": "constant"}}
    model = load(dtype=torch.bfloat16)
    train(model, "grpo", steps=1, **options)
    whole = train(load(dtype=torch.bfloat16), "grpo", "whole", **options)
    assert_same_weights(train(model, "grpo", **options), whole)


@pytest.mark.parametrize("kind", ["gpt2", "lfm2", "mamba"])  # the last takes the plain path
def test_other_architectures(train, load, model_folder, kind):
    model = load(kind)
    train(model, steps=1)
    result = train(model)
    train(model_folder(kind), output="by-name", steps=1)
    assert_same_weights(result, train(model_folder(kind), output="by-name"))
    assert_holds(model, result)
    assert not (result.output / "start").exists()


def test_stop_tokens_that_were_set_in_memory_hold_when_the_run_resumes_by_name(train, load, model_folder):
    model = load()
    model.generation_config.eos_token_id = [tiny.EOS, 300]
    train(model, steps=1)
    assert 300 in transformers.GenerationConfig.from_pretrained(train(model_folder()).final).eos_token_id


def customised(model):
    """As a notebook might leave it."""
    model.activation_checkpointing_enable()
    model.config.use_cache = False
    model.generation_config.update(do_sample=True, temperature=0.3, eos_token_id=[tiny.EOS, tiny.END])
    layer = model.model.layers[0]
    layer.mlp.register_forward_hook(lambda *_: None)
    for module in (layer.input_layernorm, layer.mlp.up_proj):
        module.forward = lambda x, forward=module.forward: forward(x)
    model.train().model.layers[1].eval()
    return model


@pytest.mark.parametrize("has_adapter", [False, True])
def test_training_changes_nothing_but_the_weights(train, load, has_adapter):
    def make(prepare):
        model = prepare(load(attn_implementation="eager"))
        model.generation_config.eos_token_id = [tiny.EOS, tiny.END]
        return with_adapter(model) if has_adapter else model

    model, lora, tokenizer = make(customised), LORA if has_adapter else None, tiny.tokenizer()
    before, words = described(model), tokenizer.backend_tokenizer.to_str()
    result = train(model, "grpo", lora=lora, tokenizer=tokenizer)
    assert described(model) == before
    assert (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template) == (words, tiny.CHATML)
    assert_same_weights(result, train(make(lambda model: model), "grpo", "plain", lora=lora))


@pytest.mark.parametrize("lora", [LORA, LORA | {"tokens": ["<|end|>"]}, None], ids=["lora", "tokens", "full"])
def test_check_leaves_the_model_as_it_was(load, tmp_path, lora):
    model, tokenizer = customised(load(dtype=torch.bfloat16)), tiny.tokenizer(template=None)
    before, weights = described(model), {name: p.clone() for name, p in model.state_dict().items()}
    settings = settings_for("grpo", tmp_path / "run", lora=lora, prompts_per_step=6, model=model)
    assert burnish.check(settings, tokenizer=tokenizer, data={"chat": True}).batches == 2
    assert described(model) == before
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
    assert tokenizer.chat_template is None
    assert not (tmp_path / "run").exists()


def test_a_patched_layer_that_changes_the_output_is_not_passed_over(train, load, read_log):
    model = load()
    head = model.get_output_embeddings()
    head.forward = lambda x, forward=head.forward: 0 * forward(x)
    train(model, steps=1)
    assert read_log()[0]["loss"] == pytest.approx(np.log(tiny.VOCABULARY))


def test_the_model_learns_the_template_and_the_stop_token_that_it_was_trained_with(train, load):
    model, tokenizer = load(), tiny.tokenizer(template=None)
    model.generation_config.eos_token_id = None
    result = train(model, tokenizer=tokenizer, data={"train": tiny.pairs(PROBLEMS), "chat": True})
    assert tokenizer.chat_template == (result.final / "chat_template.jinja").read_text()
    assert model.generation_config.eos_token_id == [tiny.EOS]


def from_config(model):
    torch.manual_seed(1)
    config = model.config.to_dict() | {"_name_or_path": ""}
    return AutoModelForCausalLM.from_config(type(model.config)(**config)).eval()


def resized(model):
    torch.manual_seed(1)
    model.resize_token_embeddings(tiny.VOCABULARY + 2, mean_resizing=False)
    return model


@torch.no_grad()
def with_rows_swapped(model):
    weight = model.get_input_embeddings().weight
    weight[[10, 11]] = weight[[11, 10]]
    return model


def with_weights_swapped(model):
    mlp = model.model.layers[0].mlp
    mlp.up_proj, mlp.gate_proj = mlp.gate_proj, mlp.up_proj
    return model


@pytest.mark.parametrize(
    ("change", "lora"),
    [
        (from_config, None),
        (resized, LORA),
        (lambda model: with_adapter(resized(model)), LORA),
        (with_rows_swapped, LORA),
        (with_weights_swapped, LORA),
    ],
    ids=["config", "resized", "resized peft", "rows", "weights"],
)
def test_a_model_that_differs_from_its_files_is_stored_with_the_run(train, load, change, lora):
    options = {"lora": lora, "tokenizer": tiny.tokenizer()}
    model = change(load())
    before = logits(model)
    result = train(model, **options)
    assert torch.equal(logits(reload(result.output / "start")), before)
    assert_holds(model, result)
    fresh = change(load())  # as after a restart of the kernel
    assert_holds(fresh, train(fresh, **options))
    assert torch.equal(logits(fresh), logits(model))
    tiny.jolt([fresh.get_input_embeddings().weight[7, :1]], 0.01)
    for other in (fresh, with_adapter(load()) if isinstance(model, peft.PeftModel) else load()):
        with pytest.raises(InputError, match="began from other weights than this model has"):
            train(other, **options)


def test_a_run_of_a_model_with_no_files_is_used_from_a_new_process(train, load, tmp_path):
    (rows := tmp_path / "rows.json").write_text(json.dumps(tiny.pairs(PROBLEMS)))
    model = with_adapter(from_config(load()))
    result = train(model, tokenizer=tiny.tokenizer(), data={"train": rows, "eval_split": 2})
    script = """if True:
        import burnish, json
        measures = burnish.evaluate("run").as_dict()["measures"]
        reply = burnish.chat("run", max_new_tokens=3).send("Hello")
        burnish.export("run", "exported")
        steps = burnish.train("run/config.yaml", steps=3).steps
        json.dump([measures, reply, steps], open("found.json", "w"))
    """
    processes.output("-c", script, cwd=tmp_path)
    measures, reply, steps = json.loads((tmp_path / "found.json").read_text())
    for side in ("before", "after"):
        assert measures["loss"][side] == pytest.approx(getattr(result, side)["loss"], rel=1e-4)
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert reply == tokenizer.decode(model.generate(**prompt, max_new_tokens=3)[0, -3:])
    torch.testing.assert_close(logits(reload(tmp_path / "exported")), logits(model), rtol=0, atol=1e-4)
    assert steps == 3


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_a_cell_that_runs_twice(train, load, lora):
    model = load()
    first = train(model, lora=lora)
    trained, written = logits(model), (first.output / "metrics.jsonl").read_text()
    assert train(model, lora=lora) == first
    assert torch.equal(logits(model), trained)
    assert (first.output / "metrics.jsonl").read_text() == written

    second = train(model, output="second", lora=lora)  # it trains on, from the weights that the model holds
    assert_same_weights(second, train(str(first.final), output="by-name", lora=lora))
    assert_holds(model, second)
    assert_holds(model, train(model, lora=lora))


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_a_resume_that_fails_as_it_starts_leaves_the_trained_weights(train, load, lora):
    model = load()
    train(model, steps=1, lora=lora)
    trained = logits(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        train(model, lora=lora)
    assert torch.equal(logits(model), trained)
    assert train(model, lora=lora).steps == 2


class CtrlC:
    """Sends a real SIGINT from inside the model, during the second step."""

    def __init__(self, phase):
        self.phase, self.is_armed = phase, False

    def on_step(self, run):
        self.is_armed = run.step == 1

    def hook(self, module, inputs, output):
        if output.requires_grad and self.phase == "backward":
            output.register_hook(self.send)
        elif not output.requires_grad and self.phase == (
            "sampling" if output.is_inference() else "reference"
        ):
            self.send()

    def send(self, *_):
        if self.is_armed:
            self.is_armed = False
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def ctrl_c_works():
    """A process that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c_works")
@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_an_interrupted_model_works_and_its_run_resumes(train, load, model_folder, tmp_path, lora):
    whole = train(model_folder(), "grpo", "whole", lora=lora)
    for phase in ("sampling", "reference", "backward"):
        model, ctrl_c = load(), CtrlC(phase)
        hook = model.model.layers[0].mlp.register_forward_hook(ctrl_c.hook)
        with hook, pytest.raises(KeyboardInterrupt):
            train(model, "grpo", phase, lora=lora, callbacks=[ctrl_c.on_step])
        saved = reload(tmp_path / phase / "checkpoint-1")
        assert torch.equal(logits(model), logits(saved))
        assert generated(model) == generated(saved)
        assert all(p.grad is None for p in model.parameters())
        assert_same_weights(train(model, "grpo", phase, lora=lora), whole)


def test_inside_a_running_event_loop_and_from_another_thread(train, load, model_folder):
    async def digits_later(completion_ids):
        await asyncio.sleep(0)
        return digits(completion_ids)

    async def cell():
        return train(load(), "grpo", "in-loop", rewards=[digits_later])

    expected = train(model_folder(), "grpo")
    assert_same_weights(asyncio.run(cell()), expected)
    with ThreadPoolExecutor(1) as pool:
        assert_same_weights(pool.submit(train, load(), "grpo", "in-thread").result(), expected)


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_sft_first(train, load, model_folder, lora):
    options = {
        "lora": lora,
        "sft_first": {"data": {"train": tiny.pairs(PROBLEMS)}, "steps": 1, "batch_size": 2},
    }
    model = load()
    result = train(model, "grpo", **options)
    assert_same_weights(result, train(model_folder(), "grpo", "by-name", **options))
    assert_holds(model, result)
    assert_holds(model, train(model, "grpo", **options))


def test_the_process_is_left_as_it_was_and_does_not_change_the_result(train, load, model_folder):
    def state():
        return {
            "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
            "random": (torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())),
            "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            "logging": (transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()),
            "environment": (dict(os.environ), os.getcwd(), list(sys.path)),  # noqa: PTH109
        }

    expected, model, other = train(model_folder(), "grpo", "by-name"), load(), resized(load())
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.no_grad():
            before = state()
            result = train(model, "grpo")
            for steps in (1, 2):
                train(other, output="other", lora=None, steps=steps)
            assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_weights(result, expected)


def cross_entropy(logprobs):
    return -logprobs


@pytest.mark.parametrize(
    "change", [lambda model: model, resized, with_adapter], ids=["bare", "resized", "peft"]
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_learner_trains_the_model_in_place(load, tmp_path, change):
    model = change(load()).eval()
    before = logits(model)
    with burnish.Learner(model, lora=LORA, optimizer={"lr": 1e-2}, device="cpu") as learner:
        learner.forward_backward([learner.encode("One and one?", "Two.")], cross_entropy)
        learner.step()
        trained = logits(model)
        learner.save(tmp_path / "adapter")
        model.save_pretrained(tmp_path / "own")
    assert not torch.allclose(trained, before)
    assert torch.equal(logits(model), trained)
    for folder in ("adapter", "own"):
        tiny.tokenizer().save_pretrained(tmp_path / folder)
        with burnish.Learner(tmp_path / folder, device="cpu") as again:
            assert torch.equal(logits(again.model), trained)


def test_a_learners_adapter_names_no_base_that_it_was_not_trained_on(load, tmp_path, capsys):
    with burnish.Learner(with_rows_swapped(load()), lora=LORA, device="cpu") as learner:
        folder = learner.save(tmp_path / "adapter")
    assert "names no base model" in " ".join("".join(capsys.readouterr()).split())
    with pytest.raises(InputError, match="names no base model"):
        burnish.Learner(folder, device="cpu")


def quantised(model):
    model.is_quantized = True  # what transformers sets. The quantisers that cannot train need other packages
    return model


def offloaded(model):
    model.model.layers[1].to("meta")
    return model


def merged(model):
    model = with_adapter(model)
    model.merge_adapter()
    return model


def with_two_adapters(model):
    model = with_adapter(model)
    model.add_adapter("other", peft.LoraConfig())
    return model


def unfrozen(model):
    model = with_adapter(model)
    model.get_input_embeddings().requires_grad_()
    return model


def with_a_layer_less(model):
    del model.model.layers[1]
    return model


def with_a_prompt(model):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (quantised, "quantised.*Load it without quantisation"),
        (offloaded, "several devices.*Load it without device_map"),
        (lambda model: model.model, "'model' is a LlamaModel"),
        (lambda model: model.forward, "'model' is a method"),
        (from_config, "has no tokenizer. Pass tokenizer="),
        (merged, "merged or disabled"),
        (with_two_adapters, "has the adapters .*'other'"),
        (with_a_prompt, "adapter is PROMPT_TUNING"),
        (unfrozen, "model.embed_tokens.weight is trainable but .* would not be saved"),
        (with_a_layer_less, "not those that its config describes, such as model.layers.1"),
    ],
)
def test_refusals(train, load, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train(change(load()))
    assert not (tmp_path / "run").exists()


def test_refusals_of_settings(train, load, tmp_path):
    load().save_pretrained(tmp_path / "alone")
    with pytest.raises(InputError, match=r"No tokenizer can be loaded from .*alone.*tokenizer="):
        train(AutoModelForCausalLM.from_pretrained(tmp_path / "alone"))
    with pytest.raises(InputError, match="'tokenizer' is a list"):
        train(load(), tokenizer=[])
    with pytest.raises(InputError, match="'lora' is null, but the model has an adapter"):
        train(with_adapter(load()), lora=None)
    with pytest.raises(InputError, match=r"lora\.rank is 8, but the adapter in the model has 4"):
        train(with_adapter(load()), lora={"rank": 8})


def test_a_folder_of_the_users_own_is_never_replaced_by_the_starting_weights(train, load, tmp_path):
    (notes := tmp_path / "run" / "start" / "notes.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    with pytest.raises(InputError, match="is not part of a Burnish run"):
        train(resized(load()))
    assert notes.read_text() == "mine"
