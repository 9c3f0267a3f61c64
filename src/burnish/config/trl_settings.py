"""The arguments that mean the same in TRL's YAML files and in its scripts, as our settings."""

import re
from dataclasses import dataclass, field
from typing import Any

from burnish.config.loss_options import DPO_LOSSES, OPTIONS, SMOOTHED
from burnish.config.methods import METHODS
from burnish.config.trl_arguments import arguments

_ADAMW = re.compile(
    r"(paged_)?adamw_(hf|32bit|torch|torch_(fused|xla|npu_fused)|apex_fused|(bnb_|torch_)?8bit)"
)
# Each schedule as ours, and the options that it must have for that.
_SCHEDULES: dict[str, tuple[str, dict[str, float]]] = {
    "linear": ("linear", {}),
    "polynomial": ("linear", {"power": 1}),
    "cosine": ("cosine", {"num_cycles": 0.5}),
    "cosine_with_min_lr": ("cosine", {"num_cycles": 0.5}),
    "cosine_with_restarts": ("cosine", {"num_cycles": 1}),
    "constant": ("constant", {}),
    "constant_with_warmup": ("constant", {}),
}
_SAMPLING = ("temperature", "top_p", "top_k", "max_new_tokens")
_LOSS_OPTIONS = {  # theirs: ours
    "delta": "max_ratio",
    "discopop_tau": "tau",
    **{f"{loss}_{option}": option for loss in ("sapo", "vespo") for option in OPTIONS[loss]},
}
_ALIASES = {"nll": "cross_entropy", "chunked_nll": "cross_entropy", "aot_pair": "aot_unpaired"}
_UNSMOOTHED = {"sigmoid", "sigmoid_norm"}  # in TRL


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


def take_settings(trl: dict[str, Any], method: str, result: Translation) -> None:
    """Removes the keys that it reads. Those whose values Burnish cannot follow go to `result.left`."""
    table = arguments(method)
    result.set("method", method)
    trl.setdefault("learning_rate", table["learning_rate"].default("learning_rate"))
    for name, entry in table.items():
        if entry.renamed and name in trl:
            trl[entry.renamed] = trl.pop(name)
    for name, entry in table.items():
        if entry.setting and name in trl:
            result.set(entry.setting, trl.pop(name))
    _optimizer(trl, result)
    _schedule(trl, result)
    _loss(trl, result)
    if method == "grpo":
        _sampling(trl, result)


def _optimizer(trl: dict[str, Any], result: Translation) -> None:
    if trl.keys() & {"adam_beta1", "adam_beta2"}:
        result.set("optimizer.betas", [trl.pop("adam_beta1", 0.9), trl.pop("adam_beta2", 0.999)])
    if result.settings["optimizer"].get("max_grad_norm", 1) <= 0:
        result.set("optimizer.max_grad_norm", None)
    if not _ADAMW.fullmatch(name := str(trl.pop("optim", "adamw_torch"))):
        result.left.append("optim")
    elif name.endswith("8bit"):
        result.set("optimizer.name", "adamw_8bit")


def _schedule(trl: dict[str, Any], result: Translation) -> None:
    kind, options = trl.pop("lr_scheduler_type", "linear"), dict(trl.pop("lr_scheduler_kwargs", {}))
    warmup, share = trl.pop("warmup_steps", 0), trl.pop("warmup_ratio", 0)
    if (warmup or share) and kind != "constant":  # which has none in TRL
        result.set("optimizer.warmup", warmup or min(share, 1 - 1e-9))
    if kind not in _SCHEDULES:
        return result.left.append("lr_scheduler_type")
    schedule, fixed = _SCHEDULES[kind]
    result.set("optimizer.schedule", schedule)
    peak = result.settings["optimizer"]["lr"]
    if kind == "cosine_with_min_lr":
        result.set("optimizer.min_lr_ratio", options.pop("min_lr_rate", options.pop("min_lr", 0) / peak))
    elif kind == "polynomial":
        result.set("optimizer.min_lr_ratio", options.pop("lr_end", 1e-7) / peak)
    if options | fixed != fixed | options or options.keys() - fixed.keys():
        result.left.append("lr_scheduler_kwargs")


def _loss(trl: dict[str, Any], result: Translation) -> None:
    """Where TRL's loss depends on its micro-batch, ours is given that as `chunk`."""
    method = result.settings["method"]
    kinds = trl.pop("loss_type", METHODS[method].losses[0])
    names = [_ALIASES.get(kind, kind) for kind in ([kinds] if isinstance(kinds, str) else kinds)]
    shares = trl.pop("loss_weights", [1] * len(names))
    if len(shares) != len(names):
        raise ValueError("loss_weights should have one weight for each loss")
    weights = {name: weight for name, weight in zip(names, shares, strict=True) if weight}
    options = {ours: trl.pop(theirs) for theirs, ours in _LOSS_OPTIONS.items() if theirs in trl}
    known = {*DPO_LOSSES, "sft"} if method == "dpo" else set(METHODS[method].losses)
    if not weights or weights.keys() - known:
        return result.left.append("loss_type")
    if method == "dpo":
        _smoothing(trl, set(weights), result)
    if len(weights) > 1 and "sft" in weights and "sft_weight" not in result.settings:
        result.set("sft_weight", weights.pop("sft"))
    name = next(iter(weights)) if list(weights.values()) == [1] and "sft" not in weights else "mix"
    options |= {"weights": weights}
    if trl.get("gradient_accumulation_steps", 1) > 1 or trl.get("world_size", 1) > 1:
        options["chunk"] = trl.get("per_device_train_batch_size", 8)
    own = {key: value for key, value in options.items() if key in OPTIONS.get(name, ())}
    result.set("loss", {"use": name, **own} if own else name)
    if bonus := trl.pop("entropy_coef", 0):
        result.set("entropy_bonus", bonus)
        result.left += ["entropy_coef"] * (name not in ("dapo", "bnpo", "cispo", "vespo"))


def _smoothing(trl: dict[str, Any], losses: set[str], result: Translation) -> None:
    if not (smoothing := trl.pop("label_smoothing", 0)):
        return
    if not losses & set(SMOOTHED) - _UNSMOOTHED:
        result.notes.append(
            f"label_smoothing has no effect on {', '.join(sorted(losses))} in today's TRL, and so has none "
            "here. The loss 'robust' allows for wrong labels."
        )
    elif losses & _UNSMOOTHED:
        result.left.append("label_smoothing")
    else:
        result.set("label_smoothing", smoothing)


def _sampling(trl: dict[str, Any], result: Translation) -> None:
    scale = trl.pop("scale_rewards", "group")
    result.set("scale_rewards", {"true": "group", "false": "none"}.get(str(scale).lower(), scale))
    options = dict(trl.pop("generation_kwargs", {}))
    result.settings |= {key: options.pop(key) for key in _SAMPLING if key in options}
    if result.settings.get("top_k", 0) in (-1, None):
        result.set("top_k", 0)
    if options.keys() - {"do_sample", "pad_token_id", "use_cache"} or not options.get("do_sample", True):
        result.left.append("generation_kwargs")
