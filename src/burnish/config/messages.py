"""Turns pydantic's report on a config into sentences that name the key and the fix."""

from collections.abc import Iterator
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from burnish.config.methods import METHODS
from burnish.config.mixtures import Source
from burnish.errors import brief, suggest

_EXAMPLES = {
    "model": "model: HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": "data: {train: train.jsonl}",
    "data.train": "data: {train: train.jsonl}",
    "rewards": "rewards: [math]",
    "callbacks": "callbacks: [callbacks.py:StopWhenGood]",
    "trackers": "trackers: [tensorboard]",
    "lora": "lora: {rank: 16}, or lora: null to train all weights",
    "device": "device: cpu, mps, cuda or cuda:1",
}
_REASONS = {
    "temperature": "At 0 every completion of a group is the same, and nothing is learned.",
    "group_size": "GRPO learns by comparing the completions of one prompt.",
}
# Names that people bring from other trainers.
_ELSEWHERE = {
    "learning_rate": "optimizer.lr",
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
    "max_steps": "steps",
    "num_iterations": "updates_per_rollout",
    "output_dir": "output",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "per_device_train_batch_size": "batch_size",
    "loss_type": "loss",
    "rpo_alpha": "sft_weight",
    "eval_steps": "eval_every",
    "max_seq_length": "max_length",
    "r": "lora.rank",
    "load_in_4bit": "quantize",
    "load_in_8bit": "quantize",
    "optim": "optimizer.name",
    "reward_funcs": "rewards",
    "environment_factory": "environment",
    "tools": "environment",
    "report_to": "trackers",
}


def explain(error: ValidationError, label: str) -> str:
    return "\n".join(f"{label}: {_sentence(problem)}" for problem in error.errors())


def setting_keys() -> list[str]:
    """The dotted key of every setting, of any method."""
    return list(dict.fromkeys(key for entry in METHODS.values() for key in _keys(entry, "")))


def _keys(section: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel) and name != "rewards":
                yield from _keys(kind, f"{prefix}{name}.")


def _sentence(problem: ErrorDetails) -> str:
    key = ".".join(map(str, problem["loc"]))
    example = f" For example, {_EXAMPLES[key]}" if key in _EXAMPLES else ""
    if problem["type"] == "extra_forbidden":
        return f"unknown key '{key}'. {_nearest_key(key)}"
    if problem["type"] == "missing":
        return f"'{key}' is missing. Add it.{example}"
    if problem["type"] == "value_error":  # our own wording. It never shows the value, which may be a secret
        reason = problem["msg"].removeprefix("Value error, ")
        return (f"'{key}' {reason}" if key else reason) + "."
    reason = problem["msg"].replace("Input should", "should", 1)
    if problem["type"] == "model_type":
        reason = "should be a section of 'key: value' pairs"
    because = f" {_REASONS[key]}" if key in _REASONS else ""
    return f"'{key}' is {brief(problem['input'])}: {reason[0].lower()}{reason[1:]}.{because}{example}"


def _nearest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    if section.startswith(("data.train.", "data.eval.")):
        return suggest(name, Source.model_fields)
    keys = setting_keys()
    moved = _ELSEWHERE.get(name) or next((known for known in keys if known.split(".")[-1] == name), None)
    if moved:
        return f"Did you mean '{moved}'?"
    return suggest(name, [known.split(".")[-1] for known in keys if known.rpartition(".")[0] == section])
