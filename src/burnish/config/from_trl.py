"""Translates the YAML of TRL's scripts, or of open-r1's, into our settings."""

import re
from typing import Any

from burnish.config.methods import METHODS
from burnish.config.trl_arguments import arguments
from burnish.config.trl_data import take_sources
from burnish.config.trl_settings import Translation, take_settings
from burnish.errors import InputError

# Those scripts' own keys, beside the arguments of the trainers.
_RENAMED = {
    "model_name_or_path": "model",
    "system_prompt": "data.system_prompt",
    "dataset_prompt_column": "data.columns.prompt",
}
_NOT_NEEDED = re.compile(r"(torch_)?dtype|attn_implementation|lora_task_type|bnb_4bit_quant_storage")
# A script honours these. In a config, `auto` and Burnish's own logs do as well.
_AUTOMATIC = re.compile(r"bf16|fp16|per_device_eval_batch_size|do_train|logging_(first_step|strategy)")
# Keys for which "off" is not what Burnish does.
_ALWAYS_ON = re.compile(r"(assistant|completion)_only_loss|shuffle_dataset")
_GRPO_KEYS = {"reward_funcs", "num_generations", "max_completion_length", "reward_model_name_or_path"}
_REWARDS: dict[str, tuple[str, dict[str, str]]] = {  # theirs: ours, and their keys for its options
    "accuracy": ("math", {}),
    "reasoning_accuracy": ("math", {}),
    "format": ("think_format", {}),
    "think_format": ("think_format", {}),
    "cosine": (
        "cosine",
        {
            f"cosine_{end}_value_{kind}": f"{end}_{kind}"
            for end in ("min", "max")
            for kind in ("wrong", "correct")
        },
    ),
    "repetition_penalty": (
        "repetition",
        {"repetition_n_grams": "ngram_size", "repetition_max_penalty": "max_penalty"},
    ),
    "soft_overlong_punishment": (
        "overlong",
        {"max_completion_len": "max_length", "soft_punish_cache": "buffer"},
    ),
}


def translate(trl: dict[str, Any], name: str, method: str | None = None) -> Translation:
    """Where the file is silent and TRL's default is not ours, TRL's is written out."""
    rest = {str(key): value for key, value in trl.items() if value is not None}
    result = Translation()
    if method is None:
        method = _method(rest, name)
        result.notes.append(f"The method was taken to be {method}. If it is not, use --method.")
    take_settings(rest, method, result)
    for theirs, ours in _RENAMED.items():
        if theirs in rest:
            result.set(ours, rest.pop(theirs))
    for part in (_data, _lora, _quantize, _batch, _duration, _rewards):
        part(rest, result)
    for key, value in rest.items():
        entry, is_off = arguments(method).get(key), value in (False, 0, [])
        if entry and entry.kind == "refused" and entry.is_set(key, value):
            result.left.append(f"{key} ({entry.note})")
        elif (entry and entry.kind != "honoured") or _NOT_NEEDED.fullmatch(key) or _AUTOMATIC.fullmatch(key):
            result.not_needed.append(key)
        else:
            (result.not_needed if is_off != bool(_ALWAYS_ON.fullmatch(key)) else result.left).append(key)
    if method == "grpo" and "beta" not in trl:
        result.notes.append("beta is 0, as in TRL today. Up to TRL 0.16, and so in open-r1, it was 0.04.")
    if trl.get("max_length", 0) is None and method != "grpo":
        result.left.append("max_length: null (rows are now cut at 1,024 tokens, so set a larger max_length)")
    return result


def _method(trl: dict[str, Any], name: str) -> str:
    if others := trl.keys() & {"desirable_weight", "undesirable_weight", "center_rewards_coefficient"} or (
        re.findall(r"(?<![a-z])(?:kto|gkd)(?![a-z])", name.rpartition("/")[2].lower())
    ):
        raise InputError(
            f"This config has '{min(others)}', so it is not for GRPO, DPO or SFT, and only those are "
            "translated. Start from a recipe that `burnish init` lists, or give --method."
        )
    if trl.keys() & _GRPO_KEYS:
        return "grpo"
    if trl.get("loss_type") in METHODS["dpo"].losses:
        return "dpo"
    names = f"{name} {trl.get('output_dir', '')}".lower()
    named = [
        method
        for method in ("grpo", "dpo", "sft")
        if method in names and (method != "sft" or "beta" not in trl)
    ]
    return named[0] if named else "dpo" if "beta" in trl else "sft"


def _data(trl: dict[str, Any], result: Translation) -> None:
    sources, strategy = take_sources(trl), trl.pop("eval_strategy", "no")
    trl.pop("do_eval", None)
    evaluates = strategy not in ("no", False) and bool(sources.eval or sources.eval_split)
    for key, entries in (("data.train", sources.train), ("data.eval", sources.eval if evaluates else [])):
        if entries:
            is_one = len(entries) == 1 and "hub" in entries[0] and "weight" not in entries[0]
            result.set(key, entries[0] if is_one else entries)
    if sources.eval_split:
        result.set("data.eval_split", sources.eval_split)
    result.left += sources.left
    result.notes += sources.notes
    if evaluates:
        if strategy == "steps" and trl.get("eval_steps", 0) >= 1:
            result.set("eval_every", trl.pop("eval_steps"))
        else:
            result.left.append(
                "eval_strategy (it now evaluates before and after, so set eval_every for more)"
            )
    elif not sources.eval_split:
        result.notes.append("Nothing is held out. Add data.eval_split: 200 to learn whether the run worked.")


def _lora(trl: dict[str, Any], result: Translation) -> None:
    rank, alpha, targets = (
        trl.pop("lora_r", 16),
        trl.pop("lora_alpha", 32),
        trl.pop("lora_target_modules", None),
    )
    if not trl.pop("use_peft", False):
        return result.set("lora", None)
    result.set("lora", {"rank": rank, "alpha": alpha})
    if targets is None:
        result.notes.append("LoRA now adapts every linear layer. For peft's usual two, set lora.targets.")
    elif targets not in ("all-linear", ["all-linear"]):
        result.set("lora.targets", targets.split() if isinstance(targets, str) else targets)


def _quantize(trl: dict[str, Any], result: Translation) -> None:
    if trl.get("bnb_4bit_quant_type") == "nf4":
        del trl["bnb_4bit_quant_type"]
    if not result.settings["lora"]:  # TRL cannot train that either
        return
    if trl.pop("load_in_4bit", False):
        result.set("quantize", "nf4")
    elif trl.pop("load_in_8bit", False):
        result.set("quantize", "int8")


def _batch(trl: dict[str, Any], result: Translation) -> None:
    size = trl.pop("per_device_train_batch_size", 8) * trl.pop("gradient_accumulation_steps", 1)
    key, group = "batch_size", 1
    if result.settings["method"] == "grpo":
        key, group = "prompts_per_step", result.settings.get("group_size", 8)
    result.set(key, -(-size // group))
    rounded = ", rounded up to whole groups" if size % group else ""
    result.notes.append(
        f"{key} is the batch of one device{rounded}. Multiply it by the devices that TRL used."
    )


def _duration(trl: dict[str, Any], result: Translation) -> None:
    steps, epochs = trl.pop("max_steps", -1), trl.pop("num_train_epochs", 3)
    result.set(*(("steps", steps) if steps > 0 else ("epochs", epochs)))
    if trl.get("save_strategy") == "steps":
        del trl["save_strategy"]
    trackers = [trl["report_to"]] if isinstance(trl.get("report_to"), str) else trl.get("report_to", [])
    if trackers and set(trackers) <= {"trackio", "tensorboard", "wandb", "none"}:
        del trl["report_to"]
        result.set("trackers", [name for name in trackers if name != "none"])
    for theirs, ours in (("logging_steps", "log_every"), ("save_steps", "save_every")):
        if trl.get(theirs, 0) >= 1:  # a share of the run has no equal
            result.set(ours, trl.pop(theirs))


def _rewards(trl: dict[str, Any], result: Translation) -> None:
    if result.settings["method"] != "grpo":
        return
    model = trl.pop("reward_model_name_or_path", None)
    entries: list[dict[str, Any] | None] = [{"use": "reward_model", "model": model}] if model else []
    names = trl.pop("reward_funcs", [] if model else ["accuracy", "format"])
    if result.settings.get("data", {}).keys() & {"system_prompt", "columns"}:
        result.set("data.chat", True)  # open-r1 makes chats of its rows, and its rewards expect them
    for name in [names] if isinstance(names, str) else names:
        if name == "get_soft_overlong_punishment":
            entries.append({"use": "overlong", "max_length": 1280, "buffer": 256})
        elif known := _REWARDS.get(name.removesuffix("_reward")):
            options = {ours: trl.pop(theirs) for theirs, ours in known[1].items() if theirs in trl}
            entries.append(
                {"use": known[0], **options} | ({"answer_tag": "answer"} if name == "format" else {})
            )
        elif re.fullmatch(r"\w+(\.\w+)+", name):
            entries.append({"use": ":".join(name.rsplit(".", 1))})
        else:
            entries.append(None)
            result.left.append(f"reward_funcs: {name} (name it as file.py:function, and it runs unchanged)")
    weights = trl.pop("reward_weights", [1] * len(entries))
    if len(weights) != len(entries):
        raise ValueError("reward_weights should have one weight for each reward")
    result.set(
        "rewards", [e | ({} if w == 1 else {"weight": w}) for e, w in zip(entries, weights, strict=True) if e]
    )
    used = {entry["use"] for entry in entries if entry}
    if used & {"math", "cosine"}:
        result.notes.append(
            "Answers are read from the column 'answer'. If yours is TRL's, set data.columns.answer: solution."
        )
    if "format" in names:
        result.notes.append(
            "think_format wants <answer> tags, as in open-r1. If you do not, drop answer_tag."
        )
    if "cosine" in used:
        result.notes.append("cosine counts tokens up to max_new_tokens, where open-r1 counts characters.")
