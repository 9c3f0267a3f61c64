"""The verdict on a whole curve, and the advice that goes with it."""

import re

import numpy as np
import pytest
import simulated_runs
from test_doctor import GRPO, LATE, ONE, SFT, WOBBLE, T, codes, diagnose

RISE, TIED = np.minimum(4 * T, 1), T > 0.25


@pytest.mark.parametrize(
    ("columns", "verdict", "outcome", "opening"),
    [
        (
            {"reward": 0.2 + 0.8 * RISE, "reward_std": 0.3 * ~TIED},
            "learned",
            "solved",
            "It learned, and solved",
        ),
        ({"reward": 0.2 + 0.8 * RISE}, "learned", "solved", "It learned, and solved"),
        ({"reward": ONE, "reward_std": 0 * T}, "unclear", "solved", "The task was solved from the start"),
        ({"reward": 0 * T}, "unclear", "stuck", "It is stuck"),
        ({"reward": -1.3 + 0.3 * RISE, "reward_std": 0.3 * ~TIED}, "unclear", "stuck", "It is stuck"),
        ({"reward": 0.1 + 0.3 * RISE, "reward_std": 0.3 * ~TIED}, "unclear", "stuck", "It is stuck"),
        (
            {"reward": 0.1 + 0.6 * RISE, "reward_std": 0.3 * ~TIED},
            "learned",
            "stuck",
            "It learned, and then got",
        ),
        (
            {"reward": 2 * RISE, "format_reward": 2 * RISE, "correctness_reward": 0 * T},
            "unclear",
            "format-only",
            "It gained",
        ),
        (
            {"reward": (0.1 + 0.8 * RISE) * ~LATE + WOBBLE},
            "worse",
            "collapsed",
            "It learned, and then collapsed.*step 70 ",
        ),
        ({"reward": 0.9 * ~LATE + WOBBLE}, "worse", "collapsed", "It collapsed.*step 70 "),
        ({"loss": SFT["loss"] + 6 * LATE}, "worse", "collapsed", "It broke down"),
        ({"loss": [2.0, 1.5, 1.4]}, "learned", "learned", "It learned.*only 3 records"),
        ({"reward": [0.2, 0.3, 0.25]}, "unknown", "unknown", "Whether.*from 0.2 to 0.25"),
    ],
)
def test_the_headline_tells_the_shapes_apart(columns, verdict, outcome, opening):
    found = diagnose(columns)
    assert (found.verdict, found.outcome) == (verdict, outcome) and re.match(opening, found.summary)


def test_ppo_has_no_groups_to_tie():
    found = diagnose({"critic/score/mean": GRPO["reward"], "critic/vf_loss": 1 - T, "reward_std": 0 * T})
    assert (found.method, found.verdict, codes(found), found.no_signal_share) == (
        "ppo",
        "learned",
        set(),
        None,
    )


@pytest.mark.parametrize(
    ("column", "words"),
    [
        ("completions/clipped_ratio", "Raise max_completion_length"),
        ("response_length/clip_ratio", "Raise data.max_response_length"),
        ("truncated", "Raise the limit on a completion's length"),
    ],
)
def test_advice_is_in_the_words_of_the_logs_trainer(column, words):
    reward = "critic/score/mean" if "response" in column else "reward"
    (finding,) = diagnose({reward: GRPO["reward"], column: 0.4 * ONE}).findings
    assert finding.advice.startswith(words)


def test_advice_never_pulls_both_ways():
    rng = np.random.default_rng(0)
    plants = [plant for method, plant in simulated_runs.FAULTS.values() if method == "grpo"]
    for _ in range(150):
        chosen = rng.choice(plants, 3)
        found = simulated_runs.diagnosis("grpo", lambda run, chosen=chosen: [p(run) for p in chosen], rng)
        advice = " ".join(finding.advice for finding in found.findings).lower()
        for one, other in (("raise learning_rate", "lower learning_rate"), ("stop here", "train for longer")):
            assert not (one in advice and other in advice), found.findings
        assert not re.search(r"optimizer\.|max_new_tokens|group_size", advice)


def test_most_planted_faults_are_found_and_healthy_runs_are_left_alone():
    found, false = simulated_runs.measure(10, seed=0)
    assert [code for code, share in found.items() if share < 0.5] == [] and false.get("any", 0) < 0.05


@pytest.mark.parametrize(
    ("columns", "outcome"),
    [
        ({"reward": [0.5, 0.7, 0.9, 0.91, 0.9, 0.02, 0.01]}, "collapsed"),
        ({"reward": (0.2 + 0.6 * T + WOBBLE) * (T < 0.975)}, "collapsed"),
        (
            {"reward": GRPO["reward"], "eval_accuracy": np.where(np.arange(100) % 25, np.nan, 0.6 - 0.6 * T)},
            "worse",
        ),
        ({"loss": 0.1 - T + WOBBLE}, "unknown"),
        ({"loss": SFT["loss"], "kl": 0.1 * T}, "unknown"),
        ({"reward": RISE, "format_reward": RISE, "countdown_reward": 0 * T}, "format-only"),
        ({"accuracy": 12.5 * ONE}, "stuck"),
        ({"reward": np.arange(100) % 13 == 0}, "stuck"),
    ],
)
def test_it_is_not_wrongly_reassuring(columns, outcome):
    found = diagnose(columns)
    assert found.outcome == outcome and codes(found)
