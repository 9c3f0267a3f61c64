"""Every rule, and running them on a log. docs/doctor.md gives each one's thresholds."""

import numpy as np

from burnish.doctor import optimizer_rules, policy_rules, progress_rules, signal_rules
from burnish.doctor.advice import advised
from burnish.doctor.findings import SEVERITIES, Finding
from burnish.doctor.run_log import NotChecked, Rule, RunLog

_GRPO, _DPO, _SFT, _KTO = ("grpo",), ("dpo",), ("sft",), ("kto",)
_REWARD, _SAMPLING = ("reward",), ("grpo", "distill")

# Within a severity, causes come before their symptoms.
RULES = [
    Rule("no-measure", (), progress_rules.no_measure),
    Rule("non-finite", (), optimizer_rules.non_finite),
    Rule("code-changed", (), progress_rules.code_changed),
    Rule("reward-collapse", _GRPO, progress_rules.reward_collapse),
    Rule("truncation", _SAMPLING, signal_rules.truncation),
    Rule("dead-reward", _GRPO, signal_rules.dead_reward),
    Rule("no-signal", _GRPO, signal_rules.no_signal),
    Rule("no-targets", _SFT, progress_rules.no_targets),
    Rule("zero-gradient", (), optimizer_rules.zero_gradient),
    Rule("reference-mismatch", _GRPO + _DPO + _KTO, policy_rules.reference_mismatch),
    Rule("reward-outage", _GRPO, signal_rules.reward_outage),
    Rule("loss-blowup", _DPO + _SFT + _REWARD + ("distill",), progress_rules.loss_blowup),
    Rule("kl-blowup", _GRPO, policy_rules.kl_blowup),
    Rule("entropy-collapse", _SAMPLING, policy_rules.entropy_collapse),
    Rule("entropy-blowup", _SAMPLING, policy_rules.entropy_blowup),
    Rule("reward-hacking", _GRPO, signal_rules.reward_hacking),
    Rule("format-only", _GRPO, signal_rules.format_only),
    Rule("length-blowup", _GRPO, signal_rules.length_blowup),
    Rule("sampler-mismatch", _SAMPLING, policy_rules.sampler_mismatch),
    Rule("off-policy", _SAMPLING, policy_rules.off_policy),
    Rule("overfitting", (), progress_rules.overfitting),
    Rule("epoch-memorisation", _DPO + _SFT + _KTO + _REWARD, progress_rules.epoch_memorisation),
    Rule("chosen-falling", _DPO + _KTO, policy_rules.chosen_falling),
    Rule("dpo-saturated", _DPO, policy_rules.dpo_saturated),
    Rule("length-baseline", _REWARD, progress_rules.length_baseline),
    Rule("loss-scale", _SFT, progress_rules.loss_scale),
    Rule("lr-restart", (), optimizer_rules.lr_restart),
    Rule("gradient-spikes", (), optimizer_rules.gradient_spikes),
    Rule("no-progress", (), progress_rules.no_progress),
]


def apply_rules(run: RunLog) -> tuple[list[Finding], dict[str, str]]:
    """The findings, gravest first, and the reason for each code that could not be checked."""
    findings: list[Finding] = []
    skipped = {}
    for rule in RULES:
        if not rule.methods or run.method in rule.methods:
            try:
                with np.errstate(all="ignore"):
                    findings += list(rule.check(run))
            except NotChecked as reason:
                skipped[rule.code] = str(reason)
    findings = advised(findings, run)
    return sorted(findings, key=lambda finding: -SEVERITIES.index(finding.severity)), skipped
