"""The recipes, `burnish init`, and the translation of TRL's configs."""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

import burnish
from burnish import InputError
from burnish.api import _check
from burnish.config import from_trl
from burnish.config.load import load_config, split_stages
from burnish.doctor.findings import Finding
from burnish.recipes import recipe_files
from burnish.rewards.suite import RewardSuite


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", recipe_files())
def test_a_recipe_is_the_same_once_written_out(name):
    path = burnish.init(name)
    config = load_config(path, warn=pytest.fail)
    assert config == load_config(name) and config.output.endswith(f"runs/{name}")
    RewardSuite(split_stages(config)[1].rewards, config.environment).close()
    with pytest.raises(InputError, match="exists already"):
        burnish.init(name)


@pytest.mark.parametrize("name", ["dpo-trackio", "grpo-rlvr", "grpo-judge", "grpo-cosine", "grpo-env"])
def test_a_small_recipe_writes_every_column_of_its_reference_log(name, shared, chatty_folder):
    overrides = {"model": chatty_folder(), "steps": 1, "data.max_eval_rows": 2, "device": "cpu"}
    config = load_config(f"{name}-small")
    overrides |= {"sft_first.steps": 1} if config.sft_first else {}
    if name == "grpo-judge":  # test_judge.py has the server
        reward = {"use": lambda completion: len(completion), "name": config.rewards[0].name}
        overrides |= {"rewards": [reward], "task_reward": None}
    run = burnish.train(f"{name}-small", **overrides).output
    ours = json.loads((run / "metrics.jsonl").read_text())

    (log,) = (shared / "logs/reference").glob(f"{name}.*")
    if name == "grpo-cosine":
        ours = next(csv.DictReader((run / "step_metrics.csv").open()))
    if log.suffix == ".csv":
        theirs = [key.removeprefix("train/") for key in next(csv.reader(log.open()))]
    else:
        history = json.loads(log.read_text())
        theirs = history[0] if isinstance(history, list) else history["log_history"][0]
    if name == "grpo-rlvr":
        ours = {
            re.sub("^(completions|rewards)/", "", key).replace("/", "_"): value for key, value in ours.items()
        }
        ours["training_loss"] = ours["loss"]
    bookkeeping = ("id", "timestamp", "run_name", "global_step")
    assert [k for k in theirs if k not in bookkeeping and k[:3] != "gpu" and ours.get(k) in (None, "")] == []


def test_sft_first_runs_once_and_is_the_reference(settings, supervised, read_log, tmp_path, capsys):
    settings |= {
        "sft_first": {"data": supervised["data"], "steps": 2, "optimizer": {"lr": 0.01}},
        "beta": 0.1,
    }
    with pytest.raises(InputError, match="sft_first: unknown key 'step'"):
        burnish.train(settings, sft_first={"step": 1})
    with pytest.raises(InputError, match="no built-in reward"):
        burnish.train(settings, rewards=["typo"])
    assert not list(tmp_path.iterdir())
    burnish.train(settings, steps=1)
    burnish.train(settings, steps=2)
    assert "already finished its 2 steps" in capsys.readouterr().out
    assert (len(read_log(run="run-sft")), len(read_log()), read_log()[0]["kl"]) == (2, 2, 0)
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["model"] == str(
        tmp_path / "run-sft/final"
    )


def test_a_check_also_returns_what_it_finds_in_the_warm_up(settings, supervised):
    settings["sft_first"] = {"data": supervised["data"], "steps": 2}
    with patch("burnish.api._check") as check:
        fault = Finding("no-targets", "critical", (1, 1), "loss", "Nothing is trained on.", "Look.")
        check.side_effect = lambda *arguments: replace(
            _check(*arguments), findings=[fault][check.call_count - 1 :]
        )
        assert [f.evidence for f in burnish.check(settings).findings] == [
            "In sft_first: Nothing is trained on."
        ]


OPEN_R1 = """
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
torch_dtype: bfloat16
dataset_name: open-r1/OpenR1-Math-220k
dataset_prompt_column: problem
system_prompt: "Think first."
use_vllm: true
hub_token: hf_secret
push_to_hub: true
learning_rate: 2.0e-05
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
warmup_ratio: 0.1
max_prompt_length: 512
max_completion_length: 1024
max_steps: -1
num_train_epochs: 1
num_generations: 16
per_device_train_batch_size: 16
gradient_accumulation_steps: 4
loss_type: bnpo
scale_rewards: false
reward_funcs: [accuracy, tag_count, format, cosine, my.rewards.brief]
reward_weights: [1.0, 5.0, 0.5, 2.0, 1.0]
cosine_min_value_wrong: -0.9
"""


def translated(text, name="config.yaml", **options):
    source = Path("trl", name)
    source.parent.mkdir(exist_ok=True)
    source.write_text(text)
    path = burnish.init(from_trl=source, **options)
    return load_config(path, warn=pytest.fail), path.read_text()


def test_an_open_r1_config_is_translated_and_the_rest_is_listed(capsys):
    config, text = translated(OPEN_R1)
    assert (config.method, config.lora, config.epochs, config.scale_rewards) == ("grpo", None, 1, "none")
    assert (config.prompts_per_step, config.group_size, config.max_new_tokens) == (4, 16, 1024)
    assert (config.data.train.hub, config.data.columns) == ("open-r1/OpenR1-Math-220k", {"prompt": "problem"})
    optimizer = config.optimizer
    assert (optimizer.lr, optimizer.schedule, optimizer.warmup, optimizer.min_lr_ratio) == (
        2e-5,
        "cosine",
        0.1,
        0.1,
    )
    assert [(reward.use, reward.weight, reward.options) for reward in config.rewards] == [
        ("math", 1, {}),
        ("think_format", 0.5, {"answer_tag": "answer"}),
        ("cosine", 2, {"min_wrong": -0.9}),
        ("my.rewards:brief", 1, {}),
    ]
    for said in (text, capsys.readouterr().out):
        left = said.partition("Not carried over")[2].partition("Check")[0]
        expected = ["reward_funcs", "hub_token", "push_to_hub", "max_prompt_length"]
        assert re.findall(r"- (\w+)", left) == expected and "hf_secret" not in said


def test_dpo_and_sft_configs_keep_the_defaults_of_trl():
    start = "model_name_or_path: m\ndataset_name: a/b\n"
    dpo = "loss_type: [sigmoid, sft]\nloss_weights: [1, 0.3]\nuse_peft: true\nlora_r: 8\n"
    config, _ = translated(start + dpo + "eval_strategy: steps\neval_steps: 50\nmax_steps: 100", method="dpo")
    assert (config.loss, config.sft_weight, config.lora.new_shape, config.peak_lr) == (
        "sigmoid",
        0.3,
        (8, 32),
        1e-6,
    )
    assert (config.steps, config.eval_every, config.data.eval.split) == (100, 50, "test")
    config, _ = translated(start + "eval_strategy: no\nmax_seq_length: 512", "plain.yaml")
    assert (config.method, config.epochs, config.batch_size, config.max_length) == ("sft", 3, 8, 512)
    lost = "beta: 0.1\nmax_length: null\neval_strategy: epoch\nshuffle_dataset: false\n"
    config, text = translated(start + lost, "after-sft.yaml")
    left = re.findall(r"- (\w+)", text.partition("Not carried over")[2].partition("Check")[0])
    assert (config.method, left) == ("dpo", ["eval_strategy", "shuffle_dataset", "max_length"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m", "none of TRL's usual keys"),
        ("learning_rate: 1\nmax_steps: many", "would not take"),
        ("[", "line"),
    ],
)
def test_what_is_no_trl_config_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        translated(text)


def test_the_docs_map_every_option_that_is_translated():
    page = (Path(__file__).parents[1] / "docs/trl.md").read_text()
    assert [name for name in (*from_trl._RENAMED, *from_trl._REWARDS) if f"`{name}`" not in page] == []
