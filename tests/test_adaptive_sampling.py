"""`adaptive_sampling`, on prompts of which only one in eight can earn anything."""

from collections import Counter
from statistics import fmean

import pytest
from jobs import outcome
from test_resume import interrupt

import burnish


def luck(completion_ids, kind):
    return [float(own == "open" and ids[0] % 2) for ids, own in zip(completion_ids, kind, strict=True)]


@pytest.fixture
def sparse(settings):
    rows = [{"prompt": f"Task {n}", "kind": "shut" if n % 8 else "open"} for n in range(64)]
    return settings | {
        "data": {"train": rows},
        "rewards": [luck],
        "adaptive_sampling": True,
        "steps": 16,
        "prompts_per_step": 8,
        "group_size": 8,
        "max_new_tokens": 2,
        "optimizer": {"lr": 1e-9},
        "max_wasted_steps": None,
    }


def test_more_groups_differ_for_fewer_samples_and_the_logged_reward_does_not_rise(sparse, tmp_path, read_log):
    burnish.train(sparse)
    burnish.train(sparse, adaptive_sampling=False, output=tmp_path / "even")
    differing, samples, reward = (
        {run: measure(run) for run in ("run", "even")}
        for measure in (
            lambda run: fmean(1 - record["frac_reward_zero_std"] for record in read_log(run=run)),
            lambda run: read_log("samples.jsonl", run),
            lambda run: fmean(record["reward"] for record in read_log(run=run)),
        )
    )
    assert differing["run"] > 2.5 * differing["even"]
    assert len(samples["run"]) < 0.9 * len(samples["even"])
    assert {*Counter((each["step"], each["group"]) for each in samples["run"]).values()} == {4, 8}
    assert fmean(each["reward"] for each in samples["run"]) > 2.5 * reward["even"]
    assert reward["run"] == pytest.approx(reward["even"], abs=0.025)


def test_a_lone_prompt_that_can_be_solved_is_not_trained_on_at_every_step(sparse, read_log):
    rows = [{"prompt": f"Task {n}", "kind": "shut" if n else "open"} for n in range(64)]
    burnish.train(sparse, data={"train": rows})
    steps = {each["step"] for each in read_log("samples.jsonl") if each["prompt"] == "Task 0"}
    assert 4 <= len(steps) <= 8  # in each of two epochs, its own turn and up to three more


def test_a_loss_finds_each_group_in_its_usual_place(sparse, read_log):
    seen = []

    def loss(logprobs, advantage, sequence_ids):
        seen.append({*(sequence_ids // 8).tolist()})
        for group in seen[-1]:  # each completion has one token
            assert advantage[sequence_ids // 8 == group].sum().item() == pytest.approx(0, abs=1e-4)
        return -advantage * logprobs

    burnish.train(sparse, loss=loss, max_new_tokens=1)
    assert seen == [{*range(8)}] * 16 and len(read_log("samples.jsonl")) < 16 * 64


def test_where_no_group_ties_it_changes_no_sample(settings, tmp_path):
    def distinct(completions):
        return list(range(len(completions)))

    adaptive = burnish.train(settings, rewards=[distinct], adaptive_sampling=True)
    even = burnish.train(settings, rewards=[distinct], output=tmp_path / "even")
    assert outcome(adaptive.output)["samples"] == outcome(even.output)["samples"]


def test_a_resume_is_exact_even_from_between_sampling_and_the_update(sparse, tmp_path, monkeypatch):
    sparse |= {"steps": 12, "optimizer": {"lr": 1e-2}}
    unbroken = burnish.train(sparse, output=tmp_path / "unbroken")
    for step in (1, 5, 10):
        interrupt(sparse, step, monkeypatch)
    assert outcome(burnish.train(sparse).output) == outcome(unbroken.output)


def test_it_needs_two_prompts_a_step(sparse):
    with pytest.raises(burnish.InputError, match="prompts_per_step=2"):
        burnish.train(sparse, prompts_per_step=1)
