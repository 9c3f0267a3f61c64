"""Scripts under both imports: the same batches, tokens, losses and callback events."""

import runpy
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
import trl
from datasets import Dataset
from scripts import PAIRS, TEXTS, base, chat, loaded, logged, lora, trained, trainer  # noqa: F401
from test_supervised_parity import MARKED

import burnish.trl
from burnish.config.loss_options import DPO_LOSSES

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLES = Path(__file__).parents[1] / "examples/trl"
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
CHATS = [{"messages": chat("How many?", f"{n} books", *["And now?", "None."] * (n % 2))} for n in range(5)]
ANSWERS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]


def assert_alike(ours, theirs, keys=("loss", "grad_norm", "learning_rate", "eval_loss")):
    assert len(logged(ours)) > 1 and logged(ours, "step") == logged(theirs, "step")
    for key in keys:
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-4, abs=1e-5), key


def compare(method, model, tmp_path, rows=None, given=dict, **settings):
    theirs, ours = (
        trained(method, model, tmp_path / library.__name__, rows, library, given(), **settings)
        for library in (trl, burnish.trl)
    )
    assert_alike(ours, theirs)
    return ours, theirs


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_each_example_runs_under_both_imports(base, tmp_path, monkeypatch, name):  # noqa: F811
    model = base
    if name == "grpo_tools":
        model = tiny.save_model(tmp_path / "model", "llama", max_position_embeddings=2048)
        tokenizer = tiny.tokenizer((TEMPLATES / "qwen2_5.jinja").read_text())
        tokenizer.add_special_tokens(
            {"additional_special_tokens": ["<|im_start|>"], "eos_token": "<|im_end|>"}
        )
        tokenizer.save_pretrained(model)
        (wider := loaded(model)).resize_token_embeddings(len(tokenizer))
        wider.save_pretrained(model)
    monkeypatch.setattr(sys, "argv", [name, model])
    trainers = []
    for library in ("burnish.trl", "trl"):
        (folder := tmp_path / library).mkdir()
        monkeypatch.chdir(folder)
        script = folder / "script.py"
        script.write_text(
            (EXAMPLES / f"{name}.py").read_text().replace("from burnish.trl ", f"from {library} ")
        )
        trainers.append(runpy.run_path(str(script), run_name="__main__")["trainer"])
    ours, theirs = trainers
    assert type(ours).__module__.startswith("burnish") and type(theirs).__module__.startswith("trl")
    assert_alike(ours, theirs, *[["learning_rate"]] * name.startswith("grpo"))
    assert ours.state.best_global_step == theirs.state.best_global_step
    if not name.startswith("grpo"):
        weights = [
            torch.cat([p.flatten() for p in each.model.parameters() if p.requires_grad]) for each in trainers
        ]
        assert tiny.relative_error(*weights) < 1e-3


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (TEXTS, {"gradient_accumulation_steps": 2, "max_steps": -1, "num_train_epochs": 1.5, "data_seed": 3}),
        (TEXTS, {"dataloader_drop_last": True, "max_steps": 7, "max_length": 12, "loss_type": "dft"}),
        (TEXTS, {"train_sampling_strategy": "sequential", "shuffle_dataset": True, "weight_decay": 0.1}),
        (TEXTS, {"packing": True, "max_length": 24, "shuffle_dataset": True}),
        (TEXTS, {"packing": True, "max_length": 16, "packing_strategy": "bfd_split"}),
        (TEXTS, {"packing": True, "max_length": 16, "packing_strategy": "wrapped"}),
        (ANSWERS, {"max_length": 12, "truncation_mode": "keep_end", "lr_scheduler_type": "polynomial"}),
        (
            ANSWERS,
            {"completion_only_loss": False, "lr_scheduler_type": "cosine_with_restarts", "warmup_steps": 0.3},
        ),
        (CHATS, {}),
        ([{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHATS], {}),
        ([{"input_ids": [5 + n, 9, 8, 7], "labels": [-100, -100, 8, 7]} for n in range(4)], {}),
    ],
)
def test_sft_has_the_batches_and_tokens_of_trl(base, tmp_path, rows, settings):  # noqa: F811
    compare("SFT", base, tmp_path, rows, **settings)


@pytest.mark.parametrize("template", ["qwen2_5", "gemma", None])
def test_assistant_only_loss_has_the_tokens_of_trl(base, tmp_path, template):  # noqa: F811
    text = (TEMPLATES / f"{template}.jinja").read_text() if template else MARKED
    given = lambda: {"processing_class": tiny.tokenizer(text, adds_bos=True)}  # noqa: E731
    compare("SFT", base, tmp_path, CHATS, given, assistant_only_loss=True, max_steps=2)


def test_a_formatting_function_and_a_collator_act_as_in_trl(base, tmp_path):  # noqa: F811
    def given():
        tokenizer = tiny.tokenizer()
        tokenizer.pad_token = tokenizer.eos_token  # so the collator masks each EOS
        return {
            "processing_class": tokenizer,
            "formatting_func": lambda row: f"Q: {row['text']}",
            "data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        }

    one = {"per_device_train_batch_size": 1}  # in TRL this collator cannot pad
    ours, _ = compare("SFT", base, tmp_path, TEXTS, given, **one)
    for function in (
        lambda rows: [f"Q: {text}" for text in rows["text"]],
        lambda rows: [f"Q: {rows['text'][0]}"],
        lambda row: [f"Q: {row['text']}"],
    ):
        older = given() | {"formatting_func": function}
        assert logged(trained("SFT", base, tmp_path / "older", TEXTS, given=older, **one)) == logged(ours)


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": [name]} for name in (*DPO_LOSSES, "sft")),
        {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0], "label_smoothing": 0},
    ],
    ids=lambda settings: "+".join(settings["loss_type"]),
)
def test_every_dpo_loss_matches_trl(base, tmp_path, settings):  # noqa: F811
    """A step's second micro-batch is short, and TRL averages over the two."""
    usual = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "label_smoothing": 0.1}
    start = lambda: {"peft_config": lora(init_lora_weights=False), "ref_model": loaded(base)}  # noqa: E731
    compare("DPO", base, tmp_path, PAIRS, start, **usual | {"max_steps": 2, "discopop_tau": 0.2} | settings)


@pytest.mark.parametrize(
    "rows",
    [
        [{side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")} for pair in PAIRS],
        [{side: chat(pair["prompt"], pair[side]) for side in ("chosen", "rejected")} for pair in PAIRS],
        [*PAIRS[:2], PAIRS[2] | {"rejected": PAIRS[2]["chosen"]}, PAIRS[3] | {"prompt": "Long. " * 9}],
    ],
    ids=["text", "chats", "same-and-long"],
)
def test_dpo_reads_and_evaluates_pairs_as_trl_does(base, tmp_path, rows):  # noqa: F811
    trainers = []
    for library in (burnish.trl, trl):
        trainers.append(trained("DPO", base, tmp_path / library.__name__, rows, library, max_length=30))
        trainers[-1].evaluate(Dataset.from_list(rows[:3]))
    assert_alike(*trainers, ["loss", "eval_loss", "eval_rewards/margins", "eval_logps/chosen"])


def test_callbacks_hear_the_same_events_in_the_same_state(base, tmp_path):  # noqa: F811
    heard = []

    class Listener(transformers.TrainerCallback):
        def __getattribute__(self, event):
            def hear(args, state, control, **_):
                if event not in ("on_prediction_step", "on_save"):
                    heard[-1].append(
                        (event, state.global_step, state.epoch, state.max_steps, state.best_global_step)
                    )
                if event == "on_step_end":
                    control.should_evaluate |= state.global_step == 1
                    control.should_training_stop = state.global_step == 5

            return hear if event.startswith("on_") else super().__getattribute__(event)

    def given():
        heard.append([])
        return {"callbacks": [Listener()], "eval_dataset": {n: Dataset.from_list(TEXTS[8:]) for n in "ab"}}

    settings = {
        "eval_strategy": "steps",
        "eval_steps": 0.25,
        "eval_on_start": True,
        "metric_for_best_model": "b_loss",
    }
    ours, theirs = compare(
        "SFT", base, tmp_path, TEXTS[:8], given, max_steps=8, gradient_accumulation_steps=2, save_steps=2,
        logging_steps=2, logging_first_step=True, **settings,
    )  # fmt: skip
    assert heard[1] == heard[0]
    assert_alike(ours, theirs, ["eval_a_loss", "eval_b_loss", "train_loss"])
