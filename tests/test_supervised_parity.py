"""SFT and DPO: every step's gradient and metrics against TRL's, and against the plain path's."""

import json

import pytest
import tiny
import torch
import transformers
import trl
from datasets import Dataset
from peft import PeftModel
from test_trl_parity import EPS, LR, STEPS, adapter, flat, trl_settings  # noqa: F401

import burnish
from burnish.learner.optimizer import Optimizer

PAIRS = [
    {"prompt": "How many apples?", "chosen": " There are 7 apples in total.", "rejected": " 9"},
    {"prompt": "How many apples? How many books?", "chosen": " 3", "rejected": " 3 books and 4 coins"},
    {
        "prompt": "Ben has 3 coins.",
        "chosen": " He gives away 2.",
        "rejected": " He gets 2 more stickers on Monday.",
    },
]
TALKS = [
    {
        "messages": [
            {"role": role, "content": text}
            for role, text in zip(["user", "assistant"] * 2, turns, strict=False)
        ]
    }
    for turns in (
        ["How many?", "7"],
        ["Ana has 3 books.", "And then?", "She buys 4.", "That is 7 books in total."],
    )
]
MARKED = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{% if m['role'] == 'assistant' %}{% generation %}"
    "{{ m['content'] }}<|end|>{% endgeneration %}{% else %}{{ m['content'] }}<|end|>{% endif %}"
    "{{ '\n' }}{% endfor %}"
)
DPO_METRICS = [
    *(f"{kind}/{side}" for kind in ("rewards", "logps", "logits") for side in ("chosen", "rejected")),
    "rewards/margins", "num_tokens",
]  # fmt: skip
SHARED_METRICS = ["loss", "grad_norm", "learning_rate", "entropy", "mean_token_accuracy"]


def run_burnish(model, rows, output, settings, engine):
    gradients, step = [], Optimizer.step

    def spy(self, rate):
        gradients.append(flat(self._parameters.items()))
        return step(self, rate)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Optimizer, "step", spy)
        run = {
            "model": model,
            "data": {"train": rows, "chat": False},
            "output": output,
            "device": "cpu",
            "display": "none",
            "steps": STEPS,
            "optimizer": {"lr": LR, "eps": EPS, "max_grad_norm": None},
            "batch_size": len(rows),
            "engine": engine,
        }
        burnish.train(run, **settings)
    return gradients, [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def run_trl(kinds, base, start, rows, output, **options):
    gradients = []

    class Spy(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            gradients.append(flat(model.named_parameters()))

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    trainer = kinds[0](
        model=PeftModel.from_pretrained(model, start, is_trainable=True) if start else model,
        processing_class=tiny.tokenizer(MARKED),
        train_dataset=Dataset.from_list(rows),
        callbacks=[Spy()],
        args=kinds[1](
            **trl_settings(output),
            per_device_train_batch_size=len(rows),
            **options,
        ),
    )
    trainer.train()
    return gradients, trainer.state.log_history[:STEPS]


def compare(expected, model, rows, tmp_path, settings, keys):
    for index, engine in enumerate([{}, {"tokens_per_pass": 1}, {"fast": False}]):
        gradients, log = run_burnish(model, rows, tmp_path / str(index), settings, engine)
        for ours, theirs in zip(gradients, expected[0], strict=True):
            assert tiny.relative_error(ours, theirs) < 1e-4
        for ours, theirs in zip(log, expected[1], strict=True):
            assert {key: ours[key] for key in keys} == pytest.approx(
                {key: theirs[key] for key in keys}, rel=1e-4, abs=1e-5
            )


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), "llama", attention_dropout=0.0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"lora": None, "beta": 0.02}, {"beta": 0.02}),
        ({"loss": "robust", "label_smoothing": 0.2}, {"loss_type": ["robust"], "label_smoothing": 0.2}),
        ({"loss": "hinge", "beta": 0.02}, {"loss_type": ["hinge"], "beta": 0.02}),
        ({"loss": "ipo"}, {"loss_type": ["ipo"]}),
        ({"loss": "sigmoid_norm", "beta": 2}, {"loss_type": ["sigmoid_norm"], "beta": 2}),
        ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        # TRL's sigmoid loss ignores smoothing. Its robust loss at this value is the same function.
        ({"label_smoothing": 0.2}, None),
    ],
    ids=["sigmoid", "all-weights", "robust", "hinge", "ipo", "sigmoid_norm", "sft-term", "smoothed"],
)
def test_dpo_matches_trl_however_the_batch_is_split(base, adapter, tmp_path, ours, theirs):  # noqa: F811
    start = None if "lora" in ours else adapter

    def config(**options):
        result = trl.DPOConfig(**options)
        if theirs is None:
            result.loss_type, result.label_smoothing = ["robust"], -0.2 / (1 - 2 * 0.2)
        return result

    expected = run_trl((trl.DPOTrainer, config), base, start, PAIRS, tmp_path / "trl", **theirs or {})
    compare(expected, start or base, PAIRS, tmp_path, ours | {"method": "dpo"}, SHARED_METRICS + DPO_METRICS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all-weights"])
@pytest.mark.parametrize("is_chat", [False, True], ids=["completion", "chat"])
def test_sft_matches_trl_however_the_batch_is_split(base, adapter, tmp_path, is_chat, lora):  # noqa: F811
    start = None if lora is None else adapter
    rows = TALKS if is_chat else [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    expected = run_trl(
        (trl.SFTTrainer, trl.SFTConfig), base, start, rows, tmp_path / "trl", assistant_only_loss=is_chat
    )
    assert not torch.equal(expected[0][0], expected[0][1])
    compare(expected, start or base, rows, tmp_path, {"method": "sft", "lora": lora}, SHARED_METRICS)
