"""Translates the YAML of TRL's scripts, or of open-r1's, into our settings. docs/trl.md has the same map."""

import re
from dataclasses import dataclass, field
from typing import Any

from burnish.config.methods import METHODS, foreign_keys
from burnish.config.trl_data import take_sources

_RENAMED = {
    "model_name_or_path": "model",
    "output_dir": "output",
    "seed": "seed",
    "system_prompt": "data.system_prompt",
    "chat_template_kwargs": "chat_template_kwargs",
    "dataset_prompt_column": "data.columns.prompt",
    "dataset_text_field": "data.columns.text",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "adam_epsilon": "optimizer.eps",
    "max_grad_norm": "optimizer.max_grad_norm",
    "beta": "beta",
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "importance_sampling_level": "ratio",
    "num_iterations": "updates_per_rollout",
    "mask_truncated_completions": "mask_truncated",
    "max_seq_length": "max_length",
    "max_length": "max_length",
    "label_smoothing": "label_smoothing",
    "rpo_alpha": "sft_weight",
    "save_total_limit": "keep_checkpoints",
}
# Keys that change nothing about what is learned, or ask for what Burnish always does.
_NOT_NEEDED = re.compile(
    r"bf16|fp16|tf32|(torch_)?dtype|attn_implementation|gradient_checkpointing.*|use_vllm|vllm_.*|deepspeed"
    r"|fsdp.*|ddp_.*|use_liger.*|dataloader_.*|dataset_num_proc|per_device_eval_batch_size|log_level|do_train"
    r"|logging_(first_step|strategy)|log_completions|overwrite_output_dir|remove_unused_columns|packing.*"
    r"|padding_free|disable_dropout|precompute_ref_.*|lora_task_type|bnb_4bit_quant_storage"
)
# Keys for which "off" is not what Burnish does.
_ALWAYS_ON = re.compile(r"(assistant|completion)_only_loss|shuffle_dataset|use_bias_correction_kl")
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


@dataclass
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)
    left: list[str] = field(default_factory=list)  # not carried over. Never a value, which may be secret
    notes: list[str] = field(default_factory=list)
    not_needed: list[str] = field(default_factory=list)

    def set(self, key: str, value: Any) -> None:
        *sections, name = key.split(".")
        node = self.settings
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value


def translate(trl: dict[str, Any], name: str, method: str | None = None) -> Translation:
    """Where the file is silent and TRL's default is not ours, TRL's is written out."""
    rest = {str(key): value for key, value in trl.items() if value is not None}
    result = Translation()
    if method is None:
        method = _method(rest, name)
        result.notes.append(f"The method was taken to be {method}. If it is not, use --method.")
    result.set("method", method)
    rest = {"learning_rate": 2e-5 if method == "sft" else 1e-6} | rest
    for theirs, ours in _RENAMED.items():
        if theirs in rest and ours not in foreign_keys(method):
            result.set(ours, rest.pop(theirs))
    for part in (_data, _lora, _quantize, _optimizer, _batch, _duration, _loss, _rewards):
        part(rest, result)
    for key, value in rest.items():
        is_idle = _NOT_NEEDED.fullmatch(key) or (value in (False, 0, [])) != bool(_ALWAYS_ON.fullmatch(key))
        (result.not_needed if is_idle else result.left).append(key)
    if trl.get("max_length", 0) is None and method != "grpo":
        result.left.append("max_length: null (rows are now cut at 1,024 tokens, so set a larger max_length)")
    return result


def _method(trl: dict[str, Any], name: str) -> str:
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


def _optimizer(trl: dict[str, Any], result: Translation) -> None:
    kind = trl.get("lr_scheduler_type", "linear")
    warmup, share = trl.pop("warmup_steps", 0), trl.pop("warmup_ratio", 0)
    if match := re.fullmatch(r"(linear|cosine|constant)(_with_warmup|_with_min_lr)?", kind):
        trl.pop("lr_scheduler_type", None)
        result.set("optimizer.schedule", match[1])
    if (warmup or share) and kind != "constant":  # which has none in TRL
        result.set("optimizer.warmup", warmup or share)
    if kind == "cosine_with_min_lr":
        floor = trl.pop("lr_scheduler_kwargs", {})
        peak = result.settings["optimizer"]["lr"]
        result.set("optimizer.min_lr_ratio", floor.get("min_lr_rate", floor.get("min_lr", 0) / peak))
    if trl.keys() & {"adam_beta1", "adam_beta2"}:
        result.set("optimizer.betas", [trl.pop("adam_beta1", 0.9), trl.pop("adam_beta2", 0.999)])
    if result.settings["optimizer"].get("max_grad_norm") == 0:
        result.set("optimizer.max_grad_norm", None)
    if trl.get("optim") in ("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused"):
        del trl["optim"]
    elif re.fullmatch(r"(paged_)?adamw_(bnb_|torch_)?8bit", str(trl.get("optim"))):
        result.set("optimizer.name", "adamw_8bit")
        if trl.pop("optim").startswith("paged"):
            result.notes.append("The optimizer's state stays on the device. It is not paged.")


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


def _loss(trl: dict[str, Any], result: Translation) -> None:
    method, kinds = result.settings["method"], trl.get("loss_type", [])
    weights = dict(
        zip([kinds] if isinstance(kinds, str) else kinds, trl.get("loss_weights", [1] * 9), strict=False)
    )
    sft = weights.pop("sft", 0)
    if len(weights) == 1 and weights.keys() <= set(METHODS[method].losses) and set(weights.values()) == {1}:
        result.set("loss", *weights)
        if sft:
            result.set("sft_weight", sft)
        del trl["loss_type"]
        trl.pop("loss_weights", None)
    if method == "grpo":
        scale = trl.pop("scale_rewards", "group")
        result.set("scale_rewards", {True: "group", False: "none"}.get(scale, scale))
        if result.settings.get("top_k") == -1:
            result.set("top_k", 0)
        if "beta" not in result.settings:
            result.notes.append("beta is 0, as in TRL today. Up to TRL 0.16, and so in open-r1, it was 0.04.")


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
