"""Whole runs on fixed completions: every step's gradient and metrics against TRL's and the plain path's."""

import json
import random
from functools import cache
from itertools import count, product

import pytest
import tiny
import torch
import transformers
import trl
from datasets import Dataset
from peft import PeftModel

import burnish
from burnish.config.components import built_in_name, options_of
from burnish.core.sequences import Trajectory
from burnish.learner.optimizer import Optimizer
from burnish.rollout import builtin

QUESTIONS = ["How many apples?", "How many books does Ana have now?", "Ben has 3 coins."]
GROUP, CAP, STEPS, LR, EPS = 4, 12, 4, 0.02, 1e-2  # a large eps keeps Adam from magnifying rounding
COMPARED = [
    "loss", "grad_norm", "learning_rate", "kl", "reward", "num_tokens", "frac_reward_zero_std",
    "clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean",
    "rewards/digits/mean", "rewards/digits/std", "rewards/sometimes/mean", "rewards/sometimes/std",
    *(f"completions/{stat}_{kind}length" for stat in ("mean", "min", "max") for kind in ("", "terminated_")),
    "completions/clipped_ratio",
]  # fmt: skip


@cache
def fixed_group(prompt_ids):
    """One completion is cut off and the others finish; two start alike."""
    rng = random.Random(sum(prompt_ids))
    bodies = [[rng.randrange(5, tiny.VOCABULARY) for _ in range(length)] for length in (CAP, 1, 5, 6)]
    return [bodies[0], *([*body, tiny.EOS] for body in (bodies[1], bodies[2], bodies[2][:3] + bodies[3]))]


def digits(completion_ids, tied, **_):
    """One group is tied, and one completion in each other group is scored by neither reward."""
    return [
        1.0 if tie else None if len(ids) == 2 else sum(ids) % 7 / 3
        for ids, tie in zip(completion_ids, tied, strict=True)
    ]


def sometimes(completion_ids, tied, **_):
    return [
        None if tie or len(ids) < 7 else len(ids) / 4 for ids, tie in zip(completion_ids, tied, strict=True)
    ]


ROWS = [{"prompt": question, "tied": index == 1} for index, question in enumerate(QUESTIONS)]


@pytest.fixture(scope="module")
def adapter(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    tiny.policy(model_folder()).weights.save(folder)
    return folder


def flat(named_parameters):
    return torch.cat([p.grad.flatten() for _, p in sorted(named_parameters) if p.requires_grad])


def trl_settings(output):
    return {
        "output_dir": str(output),
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
        "logging_steps": 1,
        "max_steps": STEPS,
        "learning_rate": LR,
        "adam_epsilon": EPS,
        "max_grad_norm": 1e9,
    }


def run_burnish(model, output, settings, **engine):
    gradients, step, drawn = [], Optimizer.step, count()

    def spy(self, rate):
        gradients.append(flat(self._parameters.items()))
        return step(self, rate)

    def decode(make_decoder, requests, sampling, version, *_):
        trajectories = []
        for request in requests:
            ids = fixed_group(request.prompt)[next(drawn) % GROUP]
            facts = {"finished": ids[-1] == tiny.EOS, "version": version, "temperature": sampling.temperature}
            trajectories.append(Trajectory(request.prompt, ids, [0.0] * len(ids), **facts))
            request.on_end(trajectories[-1])
        return trajectories

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Optimizer, "step", spy)
        patch.setattr(builtin, "decode", decode)
        run = {
            "model": model,
            "data": {"train": ROWS, "chat": False},
            "output": output,
            "device": "cpu",
            "display": "none",
            "steps": STEPS,
            "optimizer": {"lr": LR, "eps": EPS, "max_grad_norm": None, "weight_decay": 0.1},
            "prompts_per_step": len(ROWS),
            "group_size": GROUP,
            "max_new_tokens": CAP,
            "rewards": [digits, {"use": sometimes, "weight": 0.5}],
            "engine": engine,
        }
        burnish.train(run, **settings)
    return gradients, [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def run_trl(base, adapter, output, settings):
    config, gradients = tiny.config(**settings), []
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tokenizer = tiny.tokenizer()

    def rollout(prompts, trainer):
        prompt_ids = tokenizer(prompts)["input_ids"]
        completions = [fixed_group(tuple(ids))[index % GROUP] for index, ids in enumerate(prompt_ids)]
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}

    class Spy(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            gradients.append(flat(model.named_parameters()))

    trainer = trl.GRPOTrainer(
        model=PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model,
        processing_class=tokenizer,
        reward_funcs=[digits, sometimes],
        train_dataset=Dataset.from_list(ROWS),
        rollout_func=rollout,
        callbacks=[Spy()],
        args=trl.GRPOConfig(
            **trl_settings(output),
            disable_dropout=True,
            weight_decay=0.1,
            per_device_train_batch_size=len(ROWS) * GROUP,
            num_generations=GROUP,
            max_completion_length=CAP,
            reward_weights=[1, 0.5],
            loss_type=built_in_name(config.loss),
            delta=options_of(config.loss).get("max_ratio"),
            beta=config.beta,
            temperature=config.temperature,
            epsilon=config.clip_low,
            epsilon_high=config.resolved()["clip_high"],
            num_iterations=config.updates_per_rollout,
            importance_sampling_level=config.ratio,
            scale_rewards=config.scale_rewards,
            mask_truncated_completions=config.mask_truncated,
        ),
    )
    for module in trainer.model.modules():  # TRL's switch does not reach dropout that is only a number
        if hasattr(module, "attention_dropout"):
            module.attention_dropout = 0.0
    trainer.train()
    return gradients, trainer.state.log_history[:STEPS]


VARIANTS = {
    "on-policy": {},
    "off-policy": {"updates_per_rollout": 2, "beta": 0.1, "temperature": 0.7, "scale_rewards": "none"},
    "sequence": {
        "updates_per_rollout": 2,
        "beta": 0.05,
        "ratio": "sequence",
        "mask_truncated": True,
        "scale_rewards": "batch",
    },
    "all-weights": {"updates_per_rollout": 2, "beta": 0.1, "mask_truncated": True, "lora": None},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("loss", "variant"),
    [
        *product(["grpo", "dapo", "dr_grpo", "cispo"], VARIANTS),
        *product(["sapo", "luspo"], ["off-policy", "sequence"]),
        ("vespo", "off-policy"),
        ({"use": "bnpo", "max_ratio": 1.06}, "off-policy"),
    ],
)
def test_every_step_matches_trl_however_the_batch_is_split(model_folder, adapter, tmp_path, loss, variant):
    settings = VARIANTS[variant] | {
        "loss": loss,
        "clip_low": 0.03,
        "clip_high": 1.02 if loss == "cispo" else 0.05,
    }
    start = None if variant == "all-weights" else adapter
    expected_gradients, expected_log = run_trl(model_folder(), start, tmp_path / "trl", settings)

    for index, engine in enumerate([{}, {"tokens_per_pass": 1}, {"tokens_per_pass": 30}, {"fast": False}]):
        gradients, log = run_burnish(start or model_folder(), tmp_path / str(index), settings, **engine)
        for gradient, expected in zip(gradients, expected_gradients, strict=True):
            assert tiny.relative_error(gradient, expected) < 1e-4
        for record, expected in zip(log, expected_log, strict=True):
            keys = {key for key in COMPARED if key in expected}
            if variant == "sequence":  # TRL then counts rows where we count tokens, and ties over the batch
                keys = {key for key in keys if not key.startswith(("clip_ratio", "frac"))}
            assert {key: record[key] for key in keys} == pytest.approx(
                {key: expected[key] for key in keys}, rel=1e-4, abs=1e-6
            )
        if variant != "on-policy" and loss not in ("sapo", "vespo"):
            assert any(record["clip_ratio/region_mean"] for record in log), "the case must reach the clip"
