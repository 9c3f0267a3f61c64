"""The one vocabulary, which is TRL's, and what other trainers call the same things."""

import re
from functools import lru_cache

from burnish.logs.log import Numbers

# In order of trust: where a log has a trainer's step and a tracker's, the tracker's only counts calls.
STEP_NAMES = (
    "global_step", "global_step/max_steps", "current_steps", "step", "steps", "_step", "iteration", "iter",
    "train_step", "progress/step", "progress/batch", "update",
)  # fmt: skip
RUN_NAMES = ("run_id", "run_name", "run")

_ALIASES = {
    "loss": "training_loss train_loss train_loss_step actor/pg_loss policy_loss gpt_loss loss_mean",
    "learning_rate": "lr actor/lr actor_lr optim/lr",
    "grad_norm": "actor/grad_norm gradient_norm optim/grad_norm",
    "epoch": "",
    "reward": "critic/score/mean critic/rewards/mean objective/scores reward_mean reward/mean "
    "mean_reward avg_reward env/all/reward/total reward/all/mean",
    "reward_std": "reward/std",
    "reward_max": "critic/score/max reward/max reward/all/max",
    "advantage_max": "critic/advantages/max",
    "frac_reward_zero_std": "env/all/by_group/frac_mixed batch/effective_batch_size effective_batch_size/all",
    "frac_groups_solved": "env/all/by_group/frac_all_good batch/solve_all solve_all/all",
    "accuracy": "",
    "teacher_kl": "",
    "value_loss": "critic/vf_loss loss/value_avg ppo/loss/value critic_loss vf_loss",
    "logps/chosen": "",
    "kl": "actor/kl_loss actor/reward_kl_penalty critic/kl kl_div kl_divergence",
    "beta": "actor/kl_coef",
    "entropy": "actor/entropy actor/entropy_loss policy/entropy_avg",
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
    "step_time": "step_time_sec perf/time_per_step timing_s/step time/total time/step",
    "timestamp": "_timestamp wall_time",
    "gpu_mem_alloc_mb": "gpu/0/allocated_memory",
    "gpu_mem_peak_mb": "perf/max_memory_allocated_gb memory(gib)",
    "gpu_mem_share": "gpu/0/memory_usage",
    "max_steps": "total_steps",
}
_OURS = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases.split())}
# Any other name is known by its words, in any order, once those that say nothing are left out.
_BY_WORDS = {
    frozenset(words.split()): name
    for name, forms in {
        "loss": "loss, nll, cross entropy, ce loss, lm loss, nll loss, sft loss, dpo loss, grpo loss, "
        "policy loss, pg loss, actor loss",
        "learning_rate": "lr, learning rate",
        "grad_norm": "grad norm, gradient norm, gnorm, gradnorm",
        "reward": "reward, rew, score",
        "reward_std": "reward std, reward std group, reward std grouped",
        "reward_max": "reward max",
        "frac_reward_zero_std": "frac zero std, zero std ratio, frac zero variance, frac tied",
        "kl": "kl, kl div, kl divergence, kl ref, kl loss, kl policy base",
        "entropy": "entropy, policy entropy",
        "accuracy": "acc, accuracy, correct, success rate, solve rate, pass rate, pass@1, exact match",
        "completions/mean_length": "len, length, completion len, completion length, completion tokens, "
        "response len, response length, resp len, gen len, decode len, ac tokens per turn",
        "completions/clipped_ratio": "is truncated, truncated, frac truncated, truncation, truncation rate",
        "rewards/chosen": "reward chosen",
        "rewards/rejected": "reward rejected",
        "rewards/margins": "reward margin, reward margins, reward gap",
        "rewards/accuracies": "reward accuracies, reward accuracy dpo",
    }.items()
    for words in forms.split(", ")
}
_FILLERS = {
    *[
        "train",
        "training",
        "mean",
        "avg",
        "average",
        "all",
        "env",
        "batch",
        "step",
        "total",
        "rollout",
        "optim",
        "metrics",
    ],
    "",
}
_HELD_OUT_WORDS = {"eval", "val", "valid", "validation", "test", "dev"}
# With one of these, a name is some figure about the reward, and not one of its parts.
_NO_PART = {
    *[
        "max",
        "min",
        "best",
        "ema",
        "std",
        "var",
        "median",
        "cumulative",
        "loss",
        "time",
        "weight",
        "non",
        "rlhf",
        "raw",
        "normalized",
        "baseline",
    ],
    *[
        "smoothed",
        "moving",
        "running",
        "last",
        "sum",
        "count",
        "final",
        "chosen",
        "rejected",
        "margin",
        "gap",
        "model",
        "zero",
        "range",
    ],
    *["critic", "objective", "delta", "diff", "num", "per"],
}
_NOT_MEASURES = ("learning_rate", "epoch", "beta", "timestamp", "max_steps", "step_time", "num_tokens")
_IN_GIB = ("gpu/0/allocated_memory", "perf/max_memory_allocated_gb", "memory(gib)")
_OF_MIXED_GROUPS = _ALIASES["frac_reward_zero_std"].split()
_HELD_OUT = re.compile(r"(?:eval|val|valid|validation|test)[/_ ](.+)", re.I)
_HELD_OUT_SCORE = re.compile(
    r"val-core/.+/(acc|reward)/mean@\d+|val/test_(score)/.+|eval/.+/(avg|pass)@1?\d*|eval/.+/(reward)/total"
)
_REWARD = re.compile(r"rewards/(.+?)(?:/(mean|std))?|(\w*reward\w*?)_(mean|std)", re.I)
_PART = re.compile(r"env/all/(format)|reward/([\w-]+)(?:/mean)?|(format)(?:_ok|_rate|_acc|_score)?")
_ENDINGS = {
    "reward/mean": "reward",
    "is_truncated/mean": "completions/clipped_ratio",
    "solved_all": "frac_groups_solved",
}
_NESTED = re.compile(
    rf"(?!rewards/|time)[^/]+/.+/({'|'.join(_ENDINGS)})"
)  # below a group, an agent or a task
_ALSO_READ = (
    "skipped_update", "code_changed", "length_baseline", "logratio_per_token/chosen", "episodes/mean_turns",
    "sampling/sampling_logp_difference/mean", "sampling/importance_sampling_ratio/mean",
)  # fmt: skip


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
    if match := _HELD_OUT_SCORE.fullmatch(key):
        return "eval_accuracy" if match[1] == "acc" or match[3] else "eval_reward"
    if match := _HELD_OUT.fullmatch(bare):
        return "eval_" + our_name(match[1])
    words = (
        set(re.split(r"[/_. -]", re.sub(r"\(.{1,4}\)", "", key[:200]).replace("rewards", "reward")))
        - _FILLERS
    )
    if nested := _NESTED.fullmatch(key):
        return _ENDINGS[nested[1]]
    match, is_listed = _REWARD.fullmatch(bare), key.startswith("rewards/")
    if not is_listed and (known := _BY_WORDS.get(frozenset(words - _HELD_OUT_WORDS))):
        return "eval_" * bool(words & _HELD_OUT_WORDS) + known
    if match and (match[2] or "/" not in (match[1] or "")) and (is_listed or not words & _NO_PART - {"std"}):
        return f"rewards/{match[1] or match[3]}/{(match[2] or match[4] or 'mean').lower()}"
    part = _PART.fullmatch(key)
    if (part or ("reward" in words and "/" not in key)) and not words & (_NO_PART | _HELD_OUT_WORDS):
        return f"rewards/{part[part.lastindex or 0] if part else key}/mean"
    return bare


def trust(name: str) -> int:
    """Of columns that mean the same, the lowest is taken: our own name, a listed one, or one by its words."""
    key = plain(name)
    if key == our_name(name).lower():
        return 0
    return 1 + (key == "critic/rewards/mean") if key in _OURS else 3 + bool(re.search("score|effective", key))


def in_our_unit(name: str, values: Numbers) -> Numbers:
    if plain(name) in _OF_MIXED_GROUPS:
        return 1 - values
    return values * 1024 if plain(name) in _IN_GIB else values


def is_read(ours: str) -> bool:
    """Whether the doctor has a use for a metric with this name."""
    bare = ours.removeprefix("eval_")
    return bare in _ALIASES or bare in _ALSO_READ or ours.startswith("rewards/") or is_metric(ours)


def known_names() -> list[str]:
    return ["step", *_ALIASES, "eval_loss", "eval_reward", "eval_accuracy"]


@lru_cache(maxsize=4096)
def is_metric(name: str) -> bool:
    """Whether it is a measure of learning. A clock is not, and nor is what may be a setting."""
    ours = our_name(name).removeprefix("eval_")
    if (
        ours in _NOT_MEASURES
        or ours.startswith("gpu_mem")
        or plain(name) == "score"  # any classifier prints one
        or plain(name) in ("max_length", "min_length", "response_length")
    ):
        return False
    return ours in _ALIASES or ours.startswith("rewards/") or bool(re.fullmatch(r"eval_\w+_loss", name))


def is_trained_metric(name: str) -> bool:
    return is_metric(name) and not our_name(name).startswith("eval_")


def _bare(name: str) -> str:
    name = re.sub(r" ?/ ?", "/", " ".join(name.split()).lstrip("\ufeff"))
    return re.sub(r"^(train|training)/", "", name, flags=re.I)
