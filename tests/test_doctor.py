"""The rules: on the reference logs, on made-up ones, and on real runs with a planted fault."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny

import burnish
from burnish.doctor.diagnosis import diagnose_log
from burnish.doctor.rules import RULES
from burnish.doctor.run_log import RunLog
from burnish.logs.log import Log, Series
from burnish.logs.reading.table import Table
from burnish.logs.reading.tidy import tidy
from burnish.model.weights import Weights
from burnish.recipes import word_problems

REFERENCE = {
    "dpo-trackio": ("learned", {"epoch-memorisation", "chosen-falling"}, {}),
    "grpo-rlvr": ("unclear", {"no-progress", "reference-mismatch"}, {"beta": 0.05}),
    "grpo-judge": ("learned", {"truncation", "no-signal", "lr-restart"}, {"beta": 0.01}),
    "grpo-cosine": (
        "unclear",
        {"dead-reward", "no-progress"},
        {"reward_weights": {"cosine_scaled_reward": 2}},
    ),
    "grpo-env": ("unclear", {"dead-reward", "no-progress"}, {"beta": 0.04}),
}
SCHEDULES = {  # kind, rate, warm-up, steps, floor and the first step that follows it
    "grpo-judge": [("linear", 5e-5, 0, 70, 0, 1), ("linear", 5e-5, 0, 700, 0, 72)],
    "grpo-cosine": [("cosine", 2e-6, 2, 20, 0.1, 1)],
    "grpo-env": [("cosine", 5e-6, 10, 100, 0, 1)],
}


def codes(result, *severities):
    return {f.code for f in result.findings if f.severity in (severities or ("warning", "critical"))}


@pytest.mark.parametrize("folder", ["reference", "as-pasted"])
@pytest.mark.parametrize("name", REFERENCE)
def test_the_five_runs(shared, folder, name):
    (diagnosis,) = burnish.diagnose(*(shared / "logs" / folder).glob(f"{name}.*"))
    verdict, expected, inferred = REFERENCE[name]
    assert (diagnosis.verdict, {finding.code for finding in diagnosis.findings}) == (verdict, expected)
    assert inferred.items() <= diagnosis.inferred.items()
    assert [tuple(part.values()) for part in diagnosis.inferred.get("schedule", ())] == SCHEDULES.get(
        name, []
    )
    assert any("no grad_norm" in gap for gap in diagnosis.not_checked) == (
        name in ("grpo-cosine", "grpo-rlvr")
    )


@pytest.mark.parametrize(
    ("name", "verdict", "warnings", "critical"),
    [
        ("dpo-03", "unclear", {"no-progress"}, {"zero-gradient"}),
        ("dpo-06", "unclear", {"reference-mismatch"}, set()),
        ("grpo-01", "learned", {"dead-reward"}, set()),
        ("grpo-02", "learned", {"dead-reward"}, set()),
        ("grpo-07", "unclear", {"no-progress"}, set()),
        ("sft-02", "learned", set(), set()),
        ("verl-03", "learned", set(), set()),
        ("verl-04", "unclear", {"entropy-collapse"}, {"no-signal"}),
        ("wandb-01", "unknown", {"entropy-blowup"}, {"no-measure"}),
        ("wandb-02", "learned", {"reward-collapse"}, set()),
        ("wandb-03", "learned", set(), set()),
    ],
)
def test_public_logs(shared, name, verdict, warnings, critical):
    found = burnish.diagnose(*(shared / "logs/public").glob(f"{name}.*"))
    assert {d.verdict for d in found} == {verdict} and len(found) == 1 + (name == "wandb-03")
    assert all((codes(d, "warning"), codes(d, "critical")) == (warnings, critical) for d in found)


def diagnose(columns):
    count = len(next(iter(columns.values())))
    table = Table({"step": list(range(1, count + 1))} | {k: list(map(float, v)) for k, v in columns.items()})
    return diagnose_log(*tidy(table, "made up"))


def noise(rng, count, rho=0.0, draw=None):
    values = (draw or rng.standard_normal)(count + 50).astype(float)
    for index in range(1, len(values)):
        values[index] += rho * values[index - 1]
    return values[50:]


@pytest.mark.parametrize("kind", ["plain", "heavy tails", "rare successes", "correlated"])
def test_flat_noise_is_seldom_called_learning_or_collapse(kind):
    rng = np.random.default_rng(0)
    draws = {"heavy tails": lambda n: rng.standard_t(3, n), "rare successes": lambda n: rng.random(n) < 0.1}
    called = 0
    for _ in range(200):
        rho = rng.uniform(0.3, 0.8) if kind == "correlated" else 0
        result = diagnose(
            {"reward": noise(rng, int(rng.choice([10, 25, 50, 100, 300])), rho, draws.get(kind))}
        )
        called += result.verdict != "unclear" or "reward-collapse" in codes(result)
    assert called <= 10


def test_a_rise_of_twice_the_noise_is_mostly_seen():
    rng = np.random.default_rng(0)
    seen = [diagnose({"reward": np.linspace(0, 2, 100) + noise(rng, 100)}).verdict for _ in range(50)]
    assert seen.count("learned") >= 45


T = np.linspace(0, 1, 100)
LATE, ONE = T > 0.7, np.ones(100)
WOBBLE = 0.02 * noise(np.random.default_rng(1), 100)
COMMON = {"grad_norm": 1 + WOBBLE, "learning_rate": 1e-5 * (1.01 - T), "epoch": T}
GRPO = COMMON | {
    "reward": 0.2 + 0.6 * T + WOBBLE,
    "rewards/correct/mean": 0.2 + 0.6 * T + WOBBLE,
    "rewards/style/mean": 0.5 + WOBBLE,
    "frac_reward_zero_std": 0.2 * ONE,
    "completions/mean_length": 200 + 100 * WOBBLE,
    "completions/clipped_ratio": 0.05 * ONE,
    "kl": 0.05 * T,
    "entropy": 1 - 0.5 * T,
}
SFT = COMMON | {"loss": 1 + np.exp(-5 * T) + WOBBLE}
DPO = COMMON | {"loss": 0.693 - 0.3 * T + WOBBLE * T, "rewards/chosen": 0.1 * T, "rewards/margins": T}
FAULTS = [
    ("code-changed", SFT, {"code_changed": np.where(np.arange(len(T)) == 9, 1, np.nan)}),
    ("no-measure", COMMON, {}),
    ("format-only", GRPO, {"rewards/style/mean": T + WOBBLE, "rewards/correct/mean": 0.1 + WOBBLE}),
    (
        "length-baseline",
        SFT,
        {"margin": T, "accuracy": T, "eval_accuracy": 0.6 * T, "eval_length_baseline": 0.7 * ONE},
    ),
    ("truncation", GRPO, {"completions/clipped_ratio": T}),
    ("no-signal", GRPO, {"frac_reward_zero_std": LATE}),
    ("dead-reward", GRPO, {"rewards/style/mean": 0 * T}),
    ("reward-outage", GRPO, {"rewards/style/mean": (0.5 + WOBBLE) * ~LATE}),
    ("reward-collapse", GRPO, {"reward": (0.2 + T) * ~LATE + WOBBLE}),
    ("reward-collapse", GRPO, {"reward": 1 - T + WOBBLE}),
    (
        "reward-hacking format-only",
        GRPO,
        {"rewards/style/mean": T + WOBBLE, "rewards/correct/mean": 0.5 - 0.3 * T + WOBBLE},
    ),
    ("length-blowup no-progress", GRPO, {"completions/mean_length": 100 + 900 * T**3, "reward": WOBBLE}),
    ("entropy-collapse no-progress", GRPO, {"entropy": np.exp(-9 * T), "reward": WOBBLE}),
    ("entropy-blowup no-progress", GRPO, {"entropy": 0.5 + 5 * LATE, "reward": WOBBLE}),
    ("kl-blowup", GRPO, {"kl": 0.05 * T + 30 * LATE}),
    ("reference-mismatch", GRPO, {"kl": 0.3 + 0.05 * T}),
    ("reference-mismatch", GRPO, {"kl": 0.3 * (T % 0.6)}),
    ("sampler-mismatch", GRPO, {"sampling/sampling_logp_difference/mean": 0.2 * T}),
    ("off-policy", GRPO, {"clip_ratio/region_mean": 0.3 * ONE}),
    ("overfitting", GRPO, {"eval_accuracy": 0.8 - abs(T - 0.4) + WOBBLE}),
    ("non-finite", SFT, {"grad_norm": np.where(LATE, np.nan, 1)}),
    ("zero-gradient", SFT, {"grad_norm": ~LATE}),
    ("gradient-spikes", SFT, {"grad_norm": 1 + 500 * (np.arange(100) == 60)}),
    ("lr-restart", SFT, {"learning_rate": 1e-5 * (1 - T + 0.5 * LATE)}),
    ("lr-restart", SFT, {"learning_rate": 1e-5 * np.maximum(0.8 - T, 0)}),
    ("loss-blowup", SFT, {"loss": SFT["loss"] + 6 * LATE}),
    ("overfitting", SFT, {"eval_loss": 1.2 + 2 * (T - 0.6) ** 2}),
    ("epoch-memorisation", SFT, {"epoch": 2 * T, "loss": SFT["loss"] - 0.3 * (T > 0.5)}),
    ("no-targets no-progress", SFT, {"loss": 0 * T}),
    ("loss-scale", SFT, {"eval_loss": SFT["loss"] / 4}),
    ("chosen-falling", DPO, {"rewards/chosen": -2 * T}),
    ("dpo-saturated", DPO, {"loss": 0.693 * np.exp(-9 * T)}),
    ("reference-mismatch", DPO, {"rewards/chosen": 0.4 + T}),
    ("reward-collapse", GRPO, {"reward": (0.6 + 0.8 * T) * ~LATE + 0.5 * LATE + 8 * WOBBLE}),
    ("kl-blowup", GRPO, {"kl": np.minimum(0.001 + 200 * T, 8)}),
    ("no-targets", SFT, {"loss": SFT["loss"] * ~LATE}),
    ("overfitting", SFT, {"eval_mine_loss": 1 + T}),
    ("", GRPO, {"rewards/style/mean": T > 0.2, "rewards/style/std": abs(T - 0.2) < 0.02}),  # mastered late
    ("", DPO, {"rewards/chosen": 0.1 * (T - 6), "logps/chosen": T - 6}),  # ORPO
    ("", GRPO, {}),
    ("", GRPO, {"rewards/style/mean": np.minimum(20 * T, 1), "rewards/style/std": T < 0.04}),  # mastered
    ("", SFT, {"epoch": 3 * T}),
    ("", SFT, {"learning_rate": np.round(3e-6 * (1 - T), 6)}),
    ("", DPO, {}),
]


@pytest.mark.parametrize(("expected", "healthy", "changes"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_each_fault_is_named_and_nothing_else(expected, healthy, changes):
    assert codes(diagnose(healthy | changes)) == set(expected.split())


def test_a_falling_training_loss_is_not_called_learning_when_the_run_broke_or_overfits():
    for changes in (
        {"loss": SFT["loss"] * ~LATE},
        {"grad_norm": np.where(LATE, np.nan, 1)},
        {"eval_loss": 1 + T},
    ):
        assert diagnose(SFT | changes).verdict == "worse"
    assert diagnose({"loss": [0.69, 0.54, 0.38, 0.27, 0.2, 0.16, 0.14]}).verdict == "learned"


def test_a_policy_that_breaks_in_its_first_steps_is_blamed_on_the_rate():
    """The numbers of the quickstart at optimizer.lr=2e-2."""
    entropy = [1.4, 2.8, 1.3, 4.7, 4.0, 3.7, 4.0, 4.2, 4.2, 4.1]
    result = diagnose(
        {"reward": [0.28, 0.11, 0.2, 0.1] + [0] * 6, "entropy": entropy, "learning_rate": [0.02] * 10}
    )
    assert (result.verdict, codes(result)) == ("worse", {"reward-collapse", "entropy-blowup", "no-signal"})
    assert "the rate of 0.02 is far too high" in result.findings[0].advice


def test_entropy_that_falls_while_a_short_run_still_gains_is_no_warning():
    time = np.linspace(0, 1, 20)
    result = diagnose({"reward": 0.2 + time + 6 * WOBBLE[:20], "entropy": 1.4 * np.exp(-2.5 * time)})
    assert (codes(result), codes(result, "info") >= {"entropy-collapse"}) == (set(), True)


def test_a_runs_own_held_out_result_is_in_its_verdict(supervised):
    result = burnish.train(supervised, steps=8, data={"eval_split": 2})
    words = f"held-out loss went from {result.before['loss']:.3g} to {result.after['loss']:.3g}"
    assert (
        words in burnish.diagnose(result.output)[0].summary
        and words in (result.output / "report.html").read_text()
    )


def test_every_rule_is_tested_and_documented():
    page = (Path(__file__).parents[1] / "docs/doctor.md").read_text()
    tested = {code for fault in FAULTS for code in fault[0].split()}
    assert [rule.code for rule in RULES if rule.code not in tested or f"`{rule.code}`" not in page] == []


def test_no_values_crash_a_rule():
    rng = np.random.default_rng(0)
    odd = [0, 1, -1, 1e-30, 1e30, np.nan, np.inf]
    for _ in range(200):
        count, base = (
            rng.integers(1, 40),
            [GRPO, SFT, DPO][rng.integers(3)] | {"eval_loss": T, "eval_reward": T},
        )
        columns = {
            key: np.where(
                rng.random(count) < rng.choice([0, 0.2, 1]),
                rng.choice(odd[: rng.integers(1, 8)], count),
                values[:count],
            )
            for key, values in base.items()
            if rng.random() < 0.8
        }
        assert json.dumps(diagnose(columns).as_dict(), allow_nan=False)


def needs_forty(completion_ids, completion):
    return len(completion_ids) >= 40


def test_check_names_a_low_cap_and_a_dead_reward_and_writes_nothing(settings, tmp_path, capsys):
    settings |= {"rewards": [*settings["rewards"], needs_forty], "max_new_tokens": 4, "steps": 12}
    result = burnish.check(settings)
    assert codes(result) == {"truncation", "dead-reward"} and not list(tmp_path.iterdir())
    assert result.cut_off_share > 0.9 and result.rewards["needs_forty"] == 0 and result.peak_memory_mb > 100
    assert result.example.endswith("]]") and "assistant\n[[" in result.example
    assert result.total_seconds == pytest.approx(12 * result.step_seconds)
    assert "would be wasted" in capsys.readouterr().out

    (diagnosis,) = burnish.diagnose(burnish.train(settings).output)
    assert codes(diagnosis) >= {"truncation", "dead-reward"}
    shown = capsys.readouterr().out
    assert shown.count("dead-reward: The reward 'needs_forty' is 0") == 1 and "Step 1, truncation" in shown


def test_check_passes_a_sound_run_and_reads_every_row(settings, chatty_folder, supervised):
    assert codes(burnish.check(settings, model=chatty_folder(), max_new_tokens=60, beta=0.1)) == set()
    result = burnish.check(supervised, method="dpo", lora=None)
    assert (result.findings, result.tied_share) == ([], None) and "[[How many?<|end|>]]" in result.example
    rows = [
        *tiny.pairs(word_problems.train()[:1]) * 10_500,
        {"prompt": "a " * 600, "chosen": "a", "rejected": "b"},
    ]
    assert burnish.check(supervised, data={"train": rows}).rows == 10_500


def test_a_rate_that_is_far_too_high_is_named(settings, supervised, chatty_folder, tmp_path):
    grpo = burnish.train(
        settings, model=chatty_folder(), steps=10, beta=0.01, optimizer={"lr": 3}, max_new_tokens=30
    )
    assert "kl-blowup" in codes(*burnish.diagnose(grpo.output))
    sft = burnish.train(supervised, steps=10, lora=None, optimizer={"lr": 3}, output=tmp_path / "sft")
    assert "loss-blowup" in codes(*burnish.diagnose(sft.output), "critical")


def test_a_wrong_reference_is_named(settings, monkeypatch, capsys):
    freeze = Weights.freeze_reference
    monkeypatch.setattr(
        Weights, "freeze_reference", lambda self: (freeze(self), tiny.jolt(self._reference, 0.1))
    )
    assert "reference-mismatch" in codes(*burnish.diagnose(burnish.train(settings, beta=0.1, steps=2).output))
    assert capsys.readouterr().out.count("reference-mismatch") == 1


def test_tied_rewards_are_no_fault_where_the_users_own_loss_learns_without_them(settings, chatty_folder):
    settings |= {"model": chatty_folder(), "max_new_tokens": 60, "rewards": [lambda completion: 1]}
    unaided = burnish.check(settings, loss=lambda logprobs, advantage: -advantage * logprobs)
    assert codes(unaided, "critical") == {"no-signal", "dead-reward"}
    for own in ({"loss": lambda entropy: entropy}, {"advantage": lambda lengths: [-n for n in lengths]}):
        found = burnish.check(settings, **own)
        assert (codes(found), codes(found, "critical")) == ({"dead-reward"}, set())


@pytest.mark.parametrize(
    ("method", "loss", "unchecked"),
    [
        ("sft", lambda logprobs: -5 * logprobs, "loss-scale"),
        ("sft", lambda logprobs: logprobs.detach() - logprobs, "no-targets"),
        ("dpo", lambda chosen, rejected: 1e-3 * (rejected - chosen).mul(0.01).sigmoid(), "dpo-saturated"),
    ],
)
def test_the_users_own_loss_is_not_held_to_the_scale_of_ours(supervised, capsys, method, loss, unchecked):
    run = burnish.train(supervised, method=method, loss=loss, steps=5, eval_every=2, data={"eval_split": 2})
    (diagnosis,) = burnish.diagnose(run.output)
    shown = capsys.readouterr().out
    for code in (unchecked, "reference-mismatch"):
        assert code not in codes(diagnosis) and f", {code}:" not in shown
    assert any(unchecked in line and "a loss of its own" in line for line in diagnosis.not_checked)


def test_nothing_but_cut_off_completions_stops_a_run_unless_that_is_turned_off(settings):
    settings |= {
        "max_new_tokens": 1,
        "rewards": [lambda completion_ids, completion: completion_ids[0]],
        "steps": 5,
    }
    with pytest.raises(
        burnish.RunFailed, match="Every completion was cut off at max_new_tokens=1 for 3 steps"
    ):
        burnish.train(settings, max_wasted_steps=3)
    assert (settings["output"] / "checkpoint-3").is_dir() and (settings["output"] / "report.html").is_file()
    assert burnish.train(settings, max_wasted_steps=None).steps == 5


@pytest.mark.parametrize(("metric", "sign"), [("reward", 1), ("loss", -1)])
def test_a_new_method_is_judged_by_what_its_log_holds(metric, sign):
    series = Series(np.arange(1, 4), np.ones(3))
    run = RunLog(Log("", "new", series.steps, {"loss": series, metric: series}))
    assert (run.lead, run.sign) == (metric, sign)
