"""Every argument of TRL is honoured, named as not needed, or refused before any weights load."""

import copy
import dataclasses
import inspect
import re
from pathlib import Path

import processes
import pytest
import transformers
import trl
from peft import PromptTuningConfig
from scripts import ROWS, TEXTS, base, loaded, logged, lora, trained, trainer  # noqa: F401

import burnish.trl
from burnish import InputError
from burnish.config.trl_arguments import TABLE, TRAINER_METHODS, arguments

METHODS = ("GRPO", "DPO", "SFT")
PAGE = Path(__file__).parents[1] / "docs/trl-arguments.md"
HEADINGS = {"honoured": "Here", "not needed": "Why", "refused": "What to do"}


def table(kind):
    rows = [
        f"| {', '.join(f'`{name}`' for name in entry.defaults)} "
        f"| {'all' if len(entry.methods) == 3 else ', '.join(entry.methods).upper()} | {entry.note} |\n"
        for entry in TABLE
        if entry.kind == kind
    ]
    return f"| Argument | Trainer | {HEADINGS[kind]} |\n|---|---|---|\n{''.join(rows)}"


@pytest.mark.parametrize("kind", HEADINGS)
def test_the_docs_hold_the_table(kind):
    """`python tests/test_trl_arguments.py` writes it there."""
    assert table(kind) in PAGE.read_text()


@pytest.mark.parametrize("method", METHODS)
def test_every_argument_of_the_installed_trl_is_in_one_row_with_its_default(method):
    rows, theirs = arguments(method.lower()), getattr(trl, f"{method}Trainer")
    assert len(rows) == sum(len(entry.defaults) for entry in TABLE if method.lower() in entry.methods)
    ours = {field.name: field for field in dataclasses.fields(getattr(burnish.trl, f"{method}Config"))}
    for field in dataclasses.fields(getattr(trl, f"{method}Config")):
        default, own = (
            f.default_factory() if f.default is dataclasses.MISSING else f.default
            for f in (field, ours[field.name])
        )
        assert own == default and (rows[field.name].default(field.name) or None) == (default or None), (
            field.name
        )
    taken = list(inspect.signature(theirs).parameters)
    assert [name for name in taken if name not in rows] == []
    by_place = [
        p.name
        for p in inspect.signature(getattr(burnish.trl, f"{method}Trainer")).parameters.values()
        if p.kind < p.KEYWORD_ONLY
    ]
    assert by_place == taken[: len(by_place)]
    functions = {name for name, _ in inspect.getmembers(theirs, inspect.isfunction)}
    assert functions - set(dir(transformers.Trainer)) - TRAINER_METHODS == set()


@pytest.mark.parametrize("method", METHODS)
def test_each_refused_argument_is_refused_before_any_weights_load(method, tmp_path):
    for name, entry in arguments(method.lower()).items():
        if entry.kind == "refused":
            value = not entry.default(name) if isinstance(entry.default(name), bool) else 0.5
            settings = {name: value} if entry.is_field else {"given": {name: object()}}
            with pytest.raises(InputError, match=f"does not support {name}.*{re.escape(entry.note)}"):
                trainer(method, "/no/such/model", tmp_path, **settings)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("SFT", {"optim": "adafactor"}, "optim='adafactor'.*any form of AdamW"),
        ("SFT", {"lr_scheduler_type": "inverse_sqrt"}, "lr_scheduler_type"),
        (
            "SFT",
            {"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"num_cycles": 2}},
            "lr_scheduler_kwargs",
        ),
        ("SFT", {"chat_template_path": "org/model"}, "clone_chat_template"),
        ("SFT", {"eval_strategy": "epoch"}, "no 'eval_dataset'"),
        ("SFT", {"given": {"max_seq_len": 5}}, "Did you mean 'max_seq_length'"),
        ("SFT", {"given": {"neftune_noise_alpha": 5}}, "neftune_noise_alpha=5"),
        ("SFT", {"given": {"train_dataset": iter(TEXTS)}, "max_steps": -1}, "Set max_steps"),
        ("SFT", {"given": {"peft_config": PromptTuningConfig()}}, "give a LoraConfig"),
        ("DPO", {"loss_type": "kto_pair"}, "loss_type='kto_pair'"),
        ("DPO", {"loss_type": "exo_pair"}, "needs a 'label_smoothing'"),
        ("GRPO", {"generation_kwargs": {"num_beams": 2}}, "generation_kwargs"),
        ("GRPO", {"reward_weights": [1, 2]}, "2 reward_weights for 1"),
        (
            "GRPO",
            {"steps_per_generation": 3, "gradient_accumulation_steps": 2},
            "whole number of optimizer steps",
        ),
        ("GRPO", {"entropy_coef": 0.1, "loss_type": "dr_grpo"}, "entropy_coef"),
        ("GRPO", {"temperature": 0}, "temperature"),
    ],
)
def test_a_value_that_cannot_be_followed_is_refused_as_early(tmp_path, method, settings, message):
    with pytest.raises(InputError, match=message):
        trainer(method, "/no/such/model", tmp_path, **settings)


def test_what_is_not_needed_is_named_in_one_line(base, tmp_path, capsys):  # noqa: F811
    trainer("GRPO", base, tmp_path)
    assert "Not needed" not in capsys.readouterr().out
    settings = {"use_vllm": True, "gradient_checkpointing": True, "deepspeed": "absent.json", "tf32": True}
    loading = {"attn_implementation": "flash_attention_2", "torch_dtype": "bfloat16"}
    made = trainer(
        "GRPO",
        base,
        tmp_path,
        given={"peft_config": lora(lora_dropout=0.1)},
        bf16=True,
        model_init_kwargs=loading,
        **settings,
    )
    made.train()
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "Not needed" in line)
    assert [
        name for name in (*settings, "attn_implementation", "bf16", "lora_dropout") if name not in line
    ] == []
    assert str(made.model.dtype) == "torch.bfloat16" and made.args.use_vllm


def test_older_spellings_and_plain_training_arguments_train_alike(base, tmp_path):  # noqa: F811
    rows = [{"body": row["text"]} for row in TEXTS]
    usual = {
        "max_steps": 4,
        "learning_rate": 0.02,
        "adam_epsilon": 1e-2,
        "per_device_train_batch_size": 2,
        "logging_steps": 1,
    }
    older = {"dataset_text_field": "body", "max_seq_length": 9, "packing": False}
    today = trained("SFT", base, tmp_path / "a", max_length=9, warmup_steps=2)
    plain = transformers.TrainingArguments(str(tmp_path / "b"), warmup_steps=2, **usual)
    config = burnish.trl.SFTConfig(
        str(tmp_path / "c"), warmup_ratio=0.5, evaluation_strategy="no", optim="adamw_hf", **usual, **older
    )
    for given in ({"args": plain, **older}, {"args": config}):
        made = burnish.trl.SFTTrainer(
            loaded(base), train_dataset=rows, tokenizer=today.tokenizer, peft_config=lora(), **given
        )
        made.train()
        assert logged(made)[:3] == logged(today)[:3] and logged(made, "learning_rate") == logged(
            today, "learning_rate"
        )


def test_a_config_is_read_from_the_command_line_and_can_be_extended():
    @dataclasses.dataclass
    class Own(burnish.trl.GRPOConfig):
        method: str = "mine"

    line = '--use_vllm --reward_weights 1 2 --max_prompt_length 9 --generation_kwargs {"top_k":5} --method x'
    (args,) = transformers.HfArgumentParser(Own).parse_args_into_dataclasses(line.split())
    assert (args.use_vllm, args.reward_weights, args.max_prompt_length, args.method) == (True, [1, 2], 9, "x")
    assert args.translation().settings["top_k"] == 5 and args.to_dict()["hub_token"] == "<HUB_TOKEN>"


def test_a_subclass_may_override_only_what_is_called(base, tmp_path):  # noqa: F811
    class Logging(burnish.trl.SFTTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | self.mine())

        def mine(self):
            return {"mine": 1}

    args = burnish.trl.SFTConfig(str(tmp_path), max_steps=1, logging_steps=1)
    (made := Logging(base, args, train_dataset=TEXTS)).train()
    assert logged(made, "mine") == [1, 1]
    made.compute_loss = lambda *_: 0
    with pytest.raises(InputError, match="overrides 'compute_loss'"):
        made.train()
    for name in ("training_step", "_prepare_dataset"):
        with pytest.raises(InputError, match=f"Own overrides '{name}', which Burnish never calls"):
            type("Own", (Logging,), {name: lambda self: 0})("/no/such/model", args, train_dataset=TEXTS)


def test_what_is_set_later_is_followed_or_refused(base, tmp_path):  # noqa: F811
    made = trainer("DPO", base, tmp_path, max_seq_length=8, max_steps=1)
    made.args.max_length, made.args.report_to = 64, "none"
    made.train()
    assert "max_length: 64" in (tmp_path / "config.yaml").read_text()
    for name, message in (
        ("beta", "Set trainer.args.beta"),
        ("compute_metrics", "not support"),
        ("optimizer", "Set `optim`"),
    ):
        setattr(changed := copy.copy(made), name, 0.5)
        with pytest.raises(InputError, match=message):
            changed.train()
    private = {name for name in dir(made) if re.match("_[a-z]", name)}
    assert not private & {*dir(transformers.Trainer), *TRAINER_METHODS}


def test_trl_is_never_imported():
    assert processes.output("-c", "import sys, burnish.trl; print('trl' in sys.modules)").strip() == "False"


if __name__ == "__main__":
    text = PAGE.read_text()
    for kind, heading in HEADINGS.items():
        text = re.sub(rf"\| Argument \| Trainer \| {heading} \|\n(\|.*\n)*", lambda _, k=kind: table(k), text)
    PAGE.write_text(text)
