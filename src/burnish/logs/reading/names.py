"""The one vocabulary, which is TRL's, and what other trainers call the same things."""

import re
from functools import lru_cache

# In order of trust: where a log has a trainer's step and a tracker's, the tracker's only counts calls.
STEP_NAMES = (
    "global_step", "global_step/max_steps", "current_steps", "step", "steps", "_step", "iteration", "iter",
)  # fmt: skip
RUN_NAMES = ("run_id", "run_name", "run")

_ALIASES = {
    "loss": "training_loss train_loss train_loss_step actor/pg_loss policy_loss gpt_loss loss_mean",
    "learning_rate": "lr actor/lr actor_lr optim/lr",
    "grad_norm": "actor/grad_norm gradient_norm optim/grad_norm",
    "epoch": "",
    "reward": "critic/score/mean critic/rewards/mean objective/scores reward_mean reward/mean "
    "mean_reward avg_reward",
    "reward_std": "reward/std",
    "reward_max": "critic/score/max",
    "advantage_max": "critic/advantages/max",
    "frac_reward_zero_std": "",
    "kl": "actor/kl_loss actor/reward_kl_penalty kl_div kl_divergence",
    "beta": "actor/kl_coef",
    "entropy": "actor/entropy actor/entropy_loss",
    "completions/mean_length": "completion_length mean_length response_length/mean response_length",
    "completions/min_length": "min_length response_length/min",
    "completions/max_length": "max_length response_length/max",
    "completions/mean_terminated_length": "mean_terminated_length",
    "completions/min_terminated_length": "min_terminated_length",
    "completions/max_terminated_length": "max_terminated_length",
    "completions/clipped_ratio": "clipped_ratio response_length/clip_ratio response_clip_ratio",
    "clip_ratio/region_mean": "clip_ratio actor/pg_clipfrac",
    "mean_token_accuracy": "token_acc",
    "rewards/chosen": "chosen_reward",
    "rewards/rejected": "reject_reward",
    "rewards/margins": "",
    "rewards/accuracies": "",
    "num_tokens": "",
    "step_time": "step_time_sec perf/time_per_step timing_s/step",
    "timestamp": "_timestamp wall_time",
    "gpu_mem_alloc_mb": "gpu/0/allocated_memory",
    "gpu_mem_peak_mb": "perf/max_memory_allocated_gb memory(gib)",
    "gpu_mem_share": "gpu/0/memory_usage",
    "max_steps": "total_steps",
}
_OURS = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases.split())}
_NOT_MEASURES = ("learning_rate", "epoch", "beta", "timestamp", "max_steps", "step_time", "num_tokens")
_IN_GIB = ("gpu/0/allocated_memory", "perf/max_memory_allocated_gb", "memory(gib)")
_HELD_OUT = re.compile(r"(?:eval|val|valid|validation|test)[/_](.+)", re.I)
_VERL_HELD_OUT = re.compile(r"val-core/.+/(acc|reward)/mean@\d+|val/test_(score)/.+")
_REWARD = re.compile(r"rewards/(.+?)(?:/(mean|std))?|(\w*reward\w*?)_(mean|std)", re.I)


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """Without the case, the spacing and the prefix that trackers and notebooks add."""
    return _bare(name).lower().replace(" ", "_")


@lru_cache(maxsize=4096)
def our_name(name: str) -> str:
    """A name that is not known stays as it is."""
    bare, key = _bare(name), plain(name)
    if key in _OURS:
        return _OURS[key]
    if match := _VERL_HELD_OUT.fullmatch(key):
        return "eval_accuracy" if match[1] == "acc" else "eval_reward"
    if match := _HELD_OUT.fullmatch(re.sub(r"^(Validation|Eval) ", "eval_", bare)):
        return "eval_" + {"acc": "accuracy"}.get(match[1].lower(), our_name(match[1]))
    match = _REWARD.fullmatch(bare)
    if match and (match[2] or "/" not in (match[1] or "")):
        return f"rewards/{match[1] or match[3]}/{(match[2] or match[4] or 'mean').lower()}"
    return bare


def unit(name: str) -> float:
    """What its values are multiplied by, to be in the unit of our name for it."""
    return 1024 if plain(name) in _IN_GIB else 1


@lru_cache(maxsize=4096)
def is_metric(name: str) -> bool:
    """Whether it is a measure of learning. A clock is not, and nor is what may be a setting."""
    ours = our_name(name).removeprefix("eval_")
    if (
        ours in _NOT_MEASURES
        or ours.startswith("gpu_mem")
        or plain(name) in ("max_length", "min_length", "response_length")
    ):
        return False
    return (
        ours in _ALIASES
        or ours.startswith("rewards/")
        or ours == "accuracy"
        or bool(re.fullmatch(r"eval_\w+_loss", name))
    )


def is_trained_metric(name: str) -> bool:
    return is_metric(name) and not our_name(name).startswith("eval_")


def _bare(name: str) -> str:
    name = re.sub(r" ?/ ?", "/", " ".join(name.split()).lstrip("\ufeff"))
    return re.sub(r"^(train|training)/", "", name, flags=re.I)
