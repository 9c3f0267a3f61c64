"""What a script's owner gets beside TRL's behaviour: a run's folder, exact resume, ranks and uploads."""

import hashlib
import json
import re
from pathlib import Path

import processes
import pytest
import tiny
import torch
import transformers
from datasets import Dataset
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from scripts import PAIRS, PROMPTS, TEXTS, base, chat, loaded, logged, lora, trained, trainer, vowels  # noqa: F401
from test_push import TOKEN, hub  # noqa: F401

import burnish
from burnish import InputError


def weights(model):
    return torch.cat([p.detach().flatten() for name, p in model.named_parameters() if "lora_" in name])


def contents(folder):
    return {hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.rglob("*") if path.is_file()}


def samples(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


class Crash(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            raise ZeroDivisionError


class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 3


@pytest.mark.parametrize(
    ("method", "settings"), [("SFT", {}), ("DPO", {}), ("GRPO", {"beta": 0.1, "steps_per_generation": 2})]
)
def test_a_resume_is_exact_from_any_checkpoint(base, tmp_path, method, settings):  # noqa: F811
    def make(name, *callbacks):
        given = {"callbacks": list(callbacks)}
        return trainer(
            method, base, tmp_path / name, given=given, max_steps=6, logging_steps=2, save_steps=2, **settings
        )

    (whole := make("whole")).train()
    with pytest.raises(ZeroDivisionError):
        make("crashed", Crash()).train()
    make("stopped", Stop()).train()
    before = contents(tmp_path / "whole")
    early = str(tmp_path / "whole/checkpoint-2")
    for name, resume in (
        ("crashed", True),
        ("stopped", True),
        ("copy", early),
        ("whole", early),
        ("whole", True),
    ):
        result = (resumed := make(name)).train(resume_from_checkpoint=resume)
        assert torch.equal(weights(resumed.model), weights(whole.model))
        assert (result.global_step, logged(resumed)) == (6, logged(whole))
    assert before <= contents(tmp_path / "whole")


def test_a_resume_that_cannot_be_exact_is_refused(base, tmp_path):  # noqa: F811
    with pytest.raises(InputError, match="no checkpoint to resume from"):
        trainer("SFT", base, tmp_path).train(True)
    trained("SFT", base, tmp_path)
    with pytest.raises(InputError, match="had another data_seed"):
        trainer("SFT", base, tmp_path, data_seed=1).train(True)
    with pytest.raises(InputError, match="training rows are different"):
        trainer("SFT", base, tmp_path, TEXTS[1:]).train(True)
    with pytest.raises(InputError, match="load them as the model"):
        trainer("SFT", base, tmp_path).train(base)
    trained("SFT", base, run := tmp_path / "two", save_steps=2)
    before = sorted(run.rglob("*"))
    with pytest.raises(InputError, match="lr was"):
        trainer("SFT", base, run, learning_rate=1).train(run / "checkpoint-2")
    assert sorted(run.rglob("*")) == before


@pytest.mark.parametrize("start", [".", "checkpoint-4"])
def test_an_adapter_finds_its_base_that_an_earlier_run_left_in_the_same_folder(base, tmp_path, start):  # noqa: F811
    trained("SFT", base, tmp_path, given={"peft_config": None}).save_model()
    (made := trained("DPO", str(tmp_path / start), tmp_path)).save_model()
    named = Path(json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"])
    assert torch.equal(
        load_file(named / "model.safetensors")["model.norm.weight"], made.model.model.model.norm.weight
    )


def test_a_wrapped_model_with_another_peft_config_stays_usable(base, tmp_path):  # noqa: F811
    model = get_peft_model(loaded(base), lora(r=2))
    made = trained("SFT", model, tmp_path / "run")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(
        weights(PeftModel.from_pretrained(loaded(base), tmp_path / "saved")), weights(made.model)
    )


def test_ranks_that_drew_different_adapters_train_the_same_one(base, tmp_path):  # noqa: F811
    (script := tmp_path / "script.py").write_text(
        f"import os, sys, torch; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "from scripts import *; from peft import get_peft_model\n"
        "torch.manual_seed(rank := int(os.environ['RANK']))\n"
        f"model = get_peft_model(loaded({base!r}), lora())\n"
        f"burnish.train({{'method': 'sft', 'data': {{'train': TEXTS}}}}, model=model, steps=1, "
        f"output={str(tmp_path / 'run')!r})\nmodel.save_pretrained({str(tmp_path)!r} + f'/{{rank}}')\n"
    )
    processes.torchrun(2, script)
    assert len({(tmp_path / rank / "adapter_model.safetensors").read_bytes() for rank in "01"}) == 1


def test_a_script_starts_afresh_and_destroys_nothing(base, tmp_path):  # noqa: F811
    (tmp_path / "notes.txt").write_text("mine")
    for rate in (0.02, 0.05):
        before = contents(tmp_path)
        made = trained("SFT", base, tmp_path, learning_rate=rate)
        made.model.save_pretrained(tmp_path)
        for folder in (None, tmp_path / "mine", tmp_path / "final"):
            made.save_model(folder)
        made.save_state()
    assert before <= contents(tmp_path) and (tmp_path / "notes.txt").is_file()
    assert logged(made, "step")[0] == 1 and (tmp_path / "report.html").is_file()
    assert torch.equal(weights(PeftModel.from_pretrained(loaded(base), tmp_path)), weights(made.model))
    for run in (tmp_path, tmp_path / "earlier-runs/1"):
        assert burnish.diagnose(run)[0].rows == 4
        assert burnish.evaluate(run, data={"eval": TEXTS}).step == 4


def test_no_saving_leaves_only_the_final_weights_and_the_best_can_be_loaded(base, tmp_path):  # noqa: F811
    trained("SFT", base, tmp_path / "none", save_strategy="no")
    assert not list(tmp_path.glob("none/checkpoint-*")) and (tmp_path / "none/report.html").is_file()
    assert burnish.evaluate(tmp_path / "none", data={"eval": TEXTS}).step == 4
    made = trained(
        "SFT", base, tmp_path / "best", given={"eval_dataset": TEXTS[:3], "peft_config": None},
        eval_strategy="steps", save_steps=1, save_total_limit=1, load_best_model_at_end=True,
        greater_is_better=True,
    )  # fmt: skip
    assert made.state.best_model_checkpoint == str(tmp_path / "best/checkpoint-1")
    assert made.evaluate()["eval_loss"] == pytest.approx(made.state.best_metric, rel=1e-5)


def test_grpo_prompts_and_rewards_as_trl_does(base, tmp_path, capsys):  # noqa: F811
    calls = []

    def never(prompts, completions, answer, **others):
        calls.append((prompts, completions, answer))
        return [0.0] * len(prompts)

    given = {"reward_funcs": [vowels, never], "eval_dataset": PROMPTS[:2]}
    settings = {"num_generations": 3, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    made = trained(
        "GRPO",
        base,
        tmp_path,
        given=given,
        max_steps=-1,
        num_train_epochs=12,
        max_prompt_length=3,
        **settings,
    )
    prompts, completions, answers = calls[0]
    assert (
        len(prompts) == 12
        and prompts == [f"How many is {n}?" for n in answers]
        and type(completions[0]) is str
    )
    assert made.state.global_step == 12 and len(logged(made, "rewards/vowels/mean")) == 12
    assert made.state.log_history[0]["num_tokens"] <= 12 * (3 + 6) and "eval_reward" in made.evaluate()
    said = capsys.readouterr().out
    assert "as it did in TRL 0.14" in said and "dead-reward" in said and "cut at max_prompt_length=3" in said


def test_reward_models_score_alike_by_name_and_loaded(base, tmp_path):  # noqa: F811
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    scorer.save_pretrained(folder := tmp_path / "scorer")
    tiny.tokenizer().save_pretrained(folder)
    given = {"reward_funcs": [str(folder), scorer], "reward_processing_classes": [None, tiny.tokenizer()]}
    trained("GRPO", base, tmp_path / "run", given=given, max_steps=1)
    scores = [list(sample["rewards"].values()) for sample in samples(tmp_path / "run")]
    assert all(named == pytest.approx(own, abs=1e-6) for named, own in scores)
    assert len({named for named, _ in scores}) > 1


def test_an_environment_factory_has_its_methods_as_tools_beside_the_others(tmp_path):
    made = []

    class Counter:
        def reset(self, answer, **_):
            made.append(self)
            self.answer = answer
            return "Count."

        def step(self, amount: int) -> int:
            return amount

        def get_reward(self):
            return self.answer

    def double(number: int) -> int:
        return 2 * number

    def sees(environments, prompts, **_):
        return [float(each in made) for each in environments]

    model = tiny.save_model(tmp_path / "model", "llama", max_position_embeddings=2048)
    rows = [{"prompt": chat("Go."), "answer": 3, "environment": "counter"}] * 2
    given = {"environment_factory": {"counter": lambda: Counter()}, "tools": [double], "reward_funcs": sees}
    run = trained("GRPO", model, tmp_path / "run", rows, given=given, max_steps=1)
    assert logged(run, "reward") == [4.0] and len(made) == 4
    prompt = json.dumps(samples(tmp_path / "run")[0]["prompt"])
    assert "Go.Count." in prompt and run.state.log_history[0]["num_tokens"] > 4 * 200


def test_a_model_in_4_bits_that_peft_has_wrapped_trains_and_names_its_base(base, tmp_path):  # noqa: F811
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=bits)
    settings = lora()
    made = trained(
        "DPO",
        get_peft_model(model, settings),
        tmp_path,
        given={"peft_config": settings},
        optim="paged_adamw_8bit",
    )
    made.save_model()
    assert made.evaluate(PAIRS)["eval_loss"] < 0.69
    assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] == base


def test_a_stream_is_taken_in_order_and_only_as_far_as_needed(base, tmp_path):  # noqa: F811
    stream = Dataset.from_list(TEXTS).to_iterable_dataset().repeat(None)
    streamed = trained("SFT", base, tmp_path / "a", given={"train_dataset": stream})
    assert logged(streamed) == logged(
        trained("SFT", base, tmp_path / "b", train_sampling_strategy="sequential")
    )


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("SFT", {"body": "a"}, "row 2 has no 'text'.*Set dataset_text_field"),
        ("SFT", {"text": None}, "row 2 holds '' and None"),
        ("SFT", {"text": "a", "image": "a.png"}, "row 2: 'image' holds media"),
        ("SFT", {"input_ids": [1, 9999]}, "row 2 holds a token that the model lacks"),
        ("DPO", {"chosen": "a"}, "row 2 has no 'rejected'"),
        ("DPO", PAIRS[0] | {"prompt": chat("Hi")}, "row 2 holds .* Give text, or else lists of messages"),
        ("GRPO", {"question": "a"}, "row 2 has no 'prompt'"),
    ],
)
def test_a_bad_row_is_named_and_the_earlier_run_stays(base, tmp_path, method, row, message):  # noqa: F811
    (tmp_path / "metrics.jsonl").touch()
    rows = [{"SFT": TEXTS, "DPO": PAIRS, "GRPO": PROMPTS}[method][0], row]
    with pytest.raises(InputError, match=message):
        trained(method, base, tmp_path, given={"train_dataset": rows})
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]


def test_trackers_get_the_logs_and_a_broken_one_ends_nothing(base, tmp_path, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "")
    trained(
        "SFT",
        base,
        tmp_path / "run",
        report_to=["tensorboard", "clearml"],
        logging_dir=str(tmp_path / "board"),
    )
    assert re.findall("The tracker (.*?) failed", capsys.readouterr().out) == ["'clearml'"]
    assert burnish.diagnose(tmp_path / "board")[0].rows == 4


def test_only_the_model_is_uploaded(base, tmp_path, hub):  # noqa: F811
    trained(
        "SFT",
        base,
        tmp_path / "run",
        push_to_hub=True,
        hub_model_id="ana/mine",
        hub_private_repo=True,
        hub_token=TOKEN,
    )
    repository = hub.repositories["ana/mine"]
    assert repository["private"] and set(repository["files"]) == {
        "README.md", "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja",
        "tokenizer.json", "tokenizer_config.json",
    }  # fmt: skip
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_two_ranks_train_as_one_with_twice_the_batch(base, tmp_path):  # noqa: F811
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "from scripts import *\n"
        "given = {'peft_config': None, 'eval_dataset': TEXTS[:3]}\n"
        f"made = trained('SFT', {base!r}, {str(tmp_path / 'two')!r}, given=given, use_cpu=False, "
        "eval_strategy='epoch')\nmade.save_metrics('eval', made.evaluate())\n"
        "made.save_model()\n"
        "assert made.accelerator.is_main_process == made.is_world_process_zero()\n"
    )
    processes.torchrun(2, script)
    one = trained("SFT", base, tmp_path / "one", given={"peft_config": None}, per_device_train_batch_size=4)
    found = json.loads((tmp_path / "two/eval_results.json").read_text())["eval_loss"]
    assert found == pytest.approx(one.evaluate(TEXTS[:3])["eval_loss"], rel=1e-4)
    assert tiny.relative_error(loaded(tmp_path / "two").lm_head.weight, one.model.lm_head.weight) < 1e-4
