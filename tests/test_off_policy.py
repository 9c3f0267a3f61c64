"""Sampling ahead of training with the built-in engine, and the importance weights that go with it."""

import itertools
import json
import threading

import jobs
import pytest
import tiny
import torch
from processes import torchrun

import burnish
from burnish.config.schema import OptimizerConfig
from burnish.core.sequences import TokenSequence, Trajectory
from burnish.learner.objective import Loss
from burnish.learner.optimizer import Optimizer
from burnish.learner.token_learner import TokenLearner
from burnish.losses import grpo
from burnish.methods.base import term
from burnish.methods.importance import Importance

PROMPT, ALPHABET = (7, 8, 9), (20, 21, 22)


def gradient(learner):
    found = torch.cat([weight.grad.flatten() for weight in learner.policy.weights.parameters.values()])
    learner.optimizer.skip()
    return found


@pytest.fixture(scope="module")
def errors(model_folder):
    """Gives how far the expected gradient is from the true one, over every completion of three letters."""
    policy, sampler = tiny.policy(model_folder()), tiny.policy(model_folder())
    tiny.jolt(sampler.weights.parameters.values(), 0.15, seed=3)
    learner = TokenLearner(policy, Optimizer(policy.weights.parameters, OptimizerConfig()), lambda _: 0)

    def error(length, importance):
        texts = list(itertools.product(ALPHABET, repeat=length))
        letters = [torch.tensor(ALPHABET, dtype=torch.int32).numpy()] * length
        sequences = [TokenSequence(PROMPT + text, range(3, 3 + length), letters) for text in texts]
        rewards = torch.randn(len(texts), generator=torch.Generator().manual_seed(0))
        chances = policy.score(sequences, 1.0).logprobs.view(-1, length).sum(1).exp()
        assert chances.sum().item() == pytest.approx(1)
        (-(chances * rewards).sum()).backward()
        true = gradient(learner)

        drawn = sampler.score(sequences, 1.0).logprobs.detach().view(-1, length)
        trajectories = [
            Trajectory(PROMPT, list(text), logprobs.tolist(), candidates=letters)
            for text, logprobs in zip(texts, drawn, strict=True)
        ]
        learner.adopt(trajectories)
        settings = {"ratio": "token", "clip_low": 0.2, "clip_high": 0.2}
        expectation = drawn.sum(1).exp().tolist()  # each completion counts as often as the sampler draws it
        loss = Loss([term(grpo.clipped)], settings, lambda _: expectation, importance=importance)
        learner.forward_backward(trajectories, loss, advantage=rewards)
        return tiny.relative_error(gradient(learner), true)

    return error


def test_weights_without_truncation_give_the_true_gradient(errors):
    assert errors(1, Importance("token", None)) < 1e-4
    assert errors(3, Importance("sequence", None)) < 1e-4


def test_without_weights_or_with_truncation_the_gradient_is_biased(errors):
    assert errors(1, None) > 0.05
    assert errors(3, None) > 0.05
    assert errors(3, Importance("sequence", 1.0)) > 0.01


def test_token_weights_leave_the_bias_of_the_other_tokens(errors):
    assert 1e-3 < errors(3, Importance("token", None)) < errors(3, None)


@pytest.fixture
def job(model_folder, tmp_path):
    return jobs.job("grpo", model_folder(), tmp_path / "run", rollouts={"max_staleness": 2}, steps=6)


def test_each_step_is_drawn_by_a_fixed_version(job, tmp_path, read_log):
    burnish.train(
        job,
        minibatches=2,
        steps=10,
        optimizer={"lr": 3e-2},
        rollouts={"max_staleness": 2, "max_importance": 1.1},
    )
    samples, records = read_log("samples.jsonl"), read_log()
    assert {(s["step"], s["version"]) for s in samples} == {(1, 0), (3, 0), (5, 0), (7, 2), (9, 4)}
    assert records[0]["sampling/importance_sampling_ratio/max"] == pytest.approx(1, abs=1e-4)
    for record in records[4:]:  # both minibatches are weighted
        assert record["sampling/importance_sampling_ratio/max"] == pytest.approx(1.1)
        assert 0 < record["sampling/frac_modified_importance_sampling_ratio"] < 1
    burnish.train(job, minibatches=2, steps=10, rollouts={"max_staleness": 0}, output=tmp_path / "fresh")
    assert [s["prompt"] for s in samples] == [s["prompt"] for s in read_log("samples.jsonl", "fresh")]


def test_a_resume_with_a_lower_limit_trains_on_nothing_older(job, read_log):
    burnish.train(job, steps=3, rollouts={"max_staleness": 3})
    burnish.train(job, steps=6, rollouts={"max_staleness": 1})
    assert [record["sampling/staleness"] for record in read_log()] == [0, 1, 2, 0, 1, 1]


def test_a_batch_is_scored_while_an_earlier_one_is_trained_on(job):
    trained, seen = [threading.Event() for _ in range(4)], []

    def patient(completions, trainer_state):
        """It would wait for ever if the step before it waited for it."""
        if step := trainer_state.global_step:
            assert trained[step].wait(60)
        seen.append(step)
        return list(map(len, completions))

    class Tell:
        def on_step(self, run, record):
            trained[run.step].set()

    data = {"train": job["data"]["train"]}
    burnish.train(job | {"data": data}, rewards=[patient], callbacks=[Tell()], steps=3, eval_every=None)
    assert seen == [0, 1, 2]


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, completions):
        self.calls += 1
        return [len(text) % (self.calls + 1) for text in completions]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("kind", ["longer", "reward", "evaluation", "episodes", "state"])
def test_a_resumed_run_is_the_same_bit_for_bit(job, chatty_folder, tmp_path, kind):
    stops = []

    def reward(completions, trainer_state):
        is_evaluation = len(completions) == 2
        if stops and trainer_state.global_step == 4 and is_evaluation == (kind == "evaluation"):
            raise stops.pop()
        return list(map(len, completions))

    def train(**changes):
        rewards = [Counting() if kind == "state" else reward, {"use": "repetition", "weight": 0.1}]
        return burnish.train(job, rewards=rewards, top_k=50, **changes).output

    if kind == "episodes":
        environment = {"use": f"{jobs.__file__}:Echo", "max_turns": 2}
        job |= {"model": chatty_folder(), "environment": environment, "max_new_tokens": 30}
    whole = jobs.outcome(train(output=tmp_path / "whole"))

    class Interrupt:
        def on_save(self, run, path):
            raise KeyboardInterrupt

    if kind == "longer":
        train(steps=2)
    else:
        stops += [KeyboardInterrupt] * (kind in ("reward", "evaluation"))
        with pytest.raises(KeyboardInterrupt):
            train(**{} if stops else {"save_every": 3, "callbacks": [Interrupt()]})
    assert jobs.outcome(train()) == whole


def test_a_batch_that_a_broken_reward_failed_is_scored_again(job, read_log):
    state = {"is_down": True}

    def reward(completions, trainer_state):
        assert not (state["is_down"] and trainer_state.global_step)
        return list(map(len, completions))

    with pytest.raises(burnish.RunFailed, match="3 batches in a row"):
        burnish.train(job, rewards=[reward], eval_every=None)
    state["is_down"] = False
    burnish.train(job, rewards=[reward], eval_every=None)
    assert [record["frac_unscored"] for record in read_log()] == [0, 1, 1, 0, 0, 0]


def test_ranks_match_one_process_across_a_change_in_their_number(job, tmp_path, read_log):
    for ranks, steps in ((2, 2), (3, 4)):
        (tmp_path / "jobs.json").write_text(json.dumps([job | {"steps": steps}]))
        torchrun(ranks, jobs.__file__, tmp_path / "jobs.json")
    burnish.train(job)
    burnish.train(job, output=tmp_path / "alone")
    assert read_log("samples.jsonl") == read_log("samples.jsonl", "alone")
