"""Makes the rules' advice agree, and puts it in the words of the trainer that wrote the log."""

import re
from dataclasses import replace

from burnish.doctor.findings import Finding
from burnish.doctor.plateau import find_plateau
from burnish.doctor.run_log import RunLog

_TRL = {
    "optimizer.lr": "learning_rate",
    "optimizer.max_grad_norm": "max_grad_norm",
    "max_new_tokens": "max_completion_length",
    "max_length": "max_length",
    "group_size": "num_generations",
    "beta": "beta",
    "updates_per_rollout": "num_iterations",
    "data.eval_split": "eval_dataset",
    "set sft_weight=1": "add 'sft' to loss_type",
    "the reward 'overlong'": "get_soft_overlong_punishment",
    "the loss dr_grpo": "loss_type='dr_grpo'",
}
_ACTOR = "actor_rollout_ref.actor."
# Rules advise in Burnish's words. None has the plain ones, for what a trainer lacks or calls otherwise.
_WORDS: dict[str | None, dict[str, str]] = {
    None: {
        "optimizer.lr": "the learning rate",
        "optimizer.max_grad_norm": "gradient clipping",
        "max_new_tokens": "the limit on a completion's length",
        "max_length": "the limit on a row's length",
        "group_size": "group",
        "beta": "the KL coefficient",
        "updates_per_rollout": "the number of updates per rollout",
        "data.eval_split": "a validation set",
        "set sft_weight=1": "add an SFT loss on the chosen replies",
        "the reward 'overlong'": "a penalty for length",
        "the loss dr_grpo": "Dr. GRPO's loss",
    },
    "trl": _TRL,
    "ms-swift": _TRL
    | {"data.eval_split": "split_dataset_ratio", "set sft_weight=1": "set rpo_alpha=1"}
    | {"the reward 'overlong'": "the reward soft_overlong"},
    "axolotl": _TRL
    | {key: f"trl.{_TRL[key]}" for key in ("max_new_tokens", "group_size", "updates_per_rollout")}
    | {"max_length": "sequence_len", "data.eval_split": "val_set_size", "beta": "trl.beta"}
    | {"the loss dr_grpo": "trl.loss_type: dr_grpo"},
    "llama-factory": {
        "optimizer.lr": "learning_rate",
        "optimizer.max_grad_norm": "max_grad_norm",
        "max_length": "cutoff_len",
        "beta": "pref_beta",
        "data.eval_split": "val_size",
        "set sft_weight=1": "set pref_ftx=1",
    },
    "verl": {
        "optimizer.lr": f"{_ACTOR}optim.lr",
        "optimizer.max_grad_norm": f"{_ACTOR}grad_clip",
        "max_new_tokens": "data.max_response_length",
        "group_size": "actor_rollout_ref.rollout.n",
        "beta": f"{_ACTOR}kl_loss_coef (with use_kl_loss)",
        "updates_per_rollout": f"{_ACTOR}ppo_epochs",
        "data.eval_split": "data.val_files",
    },
    "tinker": {
        "optimizer.lr": "learning_rate",
        "max_new_tokens": "max_tokens",
        "max_length": "max_length",
        "group_size": "group_size",
        "beta": "kl_penalty_coef or dpo_beta",
        "updates_per_rollout": "num_substeps",
    },
    "prime-rl": {
        "optimizer.lr": "optim.lr",
        "optimizer.max_grad_norm": "optim.max_norm",
        "max_new_tokens": "max_completion_tokens",
        "group_size": "group_size",
    },
    "mlx-lm": {"optimizer.lr": "--learning-rate", "max_length": "--max-seq-length"},
    "torchtune": {
        "optimizer.lr": "optimizer.lr",
        "optimizer.max_grad_norm": "clip_grad_norm",
        "max_length": "tokenizer.max_seq_len",
    },
}
_SETTING = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, _TRL))})(?!\w)")
_HOLDS_BACK = re.compile(r"lower optimizer\.lr|far too high|fewer epochs|stop at one|stop here", re.I)
_PUSHES_ON = re.compile(r"raise optimizer\.lr|train for longer|more steps", re.I)
_OF_A_COLLAPSE = ("no-signal", "truncation", "dead-reward", "reward-outage", "format-only", "length-blowup")


def advised(findings: list[Finding], run: RunLog) -> list[Finding]:
    grave = {finding.code: finding for finding in findings if finding.severity != "info"}
    plateau = find_plateau(run)
    is_solved = bool(plateau and plateau.is_solved)
    dropped = {"no-progress"} if is_solved or grave.keys() & {"reward-collapse", "loss-blowup"} else set()
    dropped |= {"entropy-collapse"} if is_solved else set()
    kept = [finding for finding in findings if finding.code not in dropped]
    trainer = "burnish" if "settings" in run.log.facts else run.log.facts.get("trainer")
    words = {} if trainer == "burnish" else _WORDS[None] | _WORDS.get(trainer, {})

    def advice(finding: Finding) -> str:
        others = [other for other in kept if other is not finding]
        text = _agreed(finding, others, grave)
        return _SETTING.sub(lambda match: words.get(match[0], match[0]), text)

    return [replace(finding, advice=advice(finding)) for finding in kept]


def _agreed(finding: Finding, others: list[Finding], grave: dict[str, Finding]) -> str:
    """A symptom gives way to its cause, and advice to push on gives way to advice to hold back."""
    fall = grave.get("reward-collapse")
    if fall and finding.code in _OF_A_COLLAPSE and finding.steps[0] >= fall.steps[0] * 0.8:
        return "It came with the collapse, so see to that first."
    if finding.code == "truncation" and finding.severity != "info" and "length-blowup" in grave:
        return "The completions grew to the cap, so see to length-blowup first."
    if finding.code == "length-blowup" and finding.severity == "info" and "truncation" in grave:
        return "Read some long samples, to see whether the length is of use."
    is_opposed = any(_HOLDS_BACK.search(other.advice) for other in others if other.severity != "info")
    if _PUSHES_ON.search(finding.advice) and finding.code != "lr-restart":
        causes = [code for code in grave if code != finding.code]
        if is_opposed or (causes and finding.code == "no-progress"):
            return f"See to {' and '.join(causes)} first."
    if finding.severity == "info" and _HOLDS_BACK.search(finding.advice):
        is_pushed = any(_PUSHES_ON.search(other.advice) for other in others if other.code in grave)
        return "Keep an eye on it." if is_pushed else finding.advice
    return finding.advice
