"""Advantages and losses, on values that can be worked by hand."""

import inspect
import math
from contextlib import ExitStack

import pytest
import tiny
import torch

import burnish
from burnish.config import methods
from burnish.config.loss_options import DPO_LOSSES, OPTIONS
from burnish.core.rollouts import Request, Sampling
from burnish.core.sequences import Trajectory
from burnish.data.prompts import Prompt
from burnish.data.row import Row
from burnish.losses import advantages, dpo, grpo, kto, reward, sft
from burnish.methods import grpo as grpo_method
from burnish.methods import kto as kto_method
from burnish.methods import sft as sft_method
from burnish.methods.grpo import ADVANTAGES
from burnish.model.loading.source import open_source
from burnish.plugins.calls import Plugin
from burnish.rewards.base import TrainerState
from burnish.rollout import builtin
from burnish.training.build import Setup
from burnish.training.inputs import UserCode, checked_rewards

# Two groups of two, whose last token is a real target although it is also the pad id.
PROMPTS = [(9, 8, 7), (20, 21)]
ANSWERS = [[30, 31, tiny.PAD], [40, 41, tiny.PAD], [50, tiny.PAD], [60, 61, 62, 63, 64, 65, tiny.PAD]]


def public_functions(module):
    return {
        function
        for name, function in vars(module).items()
        if inspect.isfunction(function) and function.__module__ == module.__name__ and name[0] != "_"
    }


@pytest.mark.parametrize("method", methods.METHODS)
def test_the_losses_that_a_config_may_name_are_those_that_exist(method):
    """The registry cannot import torch, so it lists their names a second time."""
    entry = methods.METHODS[method]
    provided = {
        "grpo": grpo_method.LOSSES,
        "dpo": {name: getattr(dpo, name) for name in DPO_LOSSES},
        "sft": sft_method.LOSSES,
        "kto": kto_method.LOSSES,
        "distill": grpo_method.LOSSES,
        "reward": {"bradley_terry": reward.bradley_terry},
    }[method]
    assert (*provided, *["mix"] * (method == "dpo")) == entry.losses
    assert entry.losses[0] == entry.model_fields["loss"].default
    extra_terms_and_helpers = {
        grpo.kl_penalty, grpo.entropy_term, grpo.log_ratio, grpo.bounded_exp, dpo.sft, dpo.rivals,
        grpo.importance_ratio,
    }  # fmt: skip
    module = {"grpo": grpo, "dpo": dpo, "sft": sft, "kto": kto, "distill": grpo, "reward": reward}[method]
    assert set(provided.values()) == public_functions(module) - extra_terms_and_helpers
    for name, function in provided.items():  # but for aot, each could be a user's own
        plugin = Plugin("loss", function)
        assert plugin.defaults.keys() == set(OPTIONS.get(name, ())) - {"chunk"}
        offered = {*entry.loss_arguments, *entry.loss_settings, *plugin.defaults}
        assert plugin.parameters <= offered or name.startswith("aot")


def test_the_advantages_that_a_config_may_name_are_those_that_exist():
    assert {name: getattr(advantages, name) for name in methods.ADVANTAGES} == ADVANTAGES


def advantages_of(rewards, group_size, name="grpo", scale="group"):
    function, lengths = Plugin("advantage", ADVANTAGES[name], is_built_in=True), [1] * len(rewards)
    return advantages.compute_advantages(function, rewards, lengths, group_size, {"scale_rewards": scale})


def test_an_unscored_completion_stays_out_of_the_mean_and_spread():
    assert advantages_of([-1, -1, None, -1], 4) == [0, 0, 0, 0]
    rewards, scaled = [0, None, 2, None, None, 5], 1 / (2**0.5 + 1e-4)
    assert advantages_of(rewards, 3) == pytest.approx([-scaled, 0, scaled, 0, 0, 0])
    assert advantages.mean_spread(rewards, 3) == pytest.approx(2**0.5)
    assert advantages.tied_share(rewards, 3) == 0.5


def test_rloo_compares_each_reward_with_the_mean_of_the_others():
    assert advantages_of([1, 2, None, 6], 4, "rloo") == [1 - 4, 2 - 3.5, 0, 6 - 1.5]


def test_reward_std_is_the_mean_spread_within_groups():
    assert advantages.mean_spread([0.54, 0.54, 0.54, -1, 9, 9, 9, 9], 4) == pytest.approx(0.77 / 2)


@pytest.mark.parametrize("name", ADVANTAGES)
def test_rewards_that_differ_by_rounding_are_tied(name):
    rewards = [0.1 + 0.2, 0.3]
    assert (advantages_of(rewards, 2, name), advantages.tied_share(rewards, 2)) == ([0, 0], 1)


class Step:
    """The real method and learner, on `ANSWERS` in place of what the model would sample."""

    def __init__(self, method):
        self.method, self.learner = method, method.parts.learner
        self.parameters = self.learner.policy.weights.parameters.values()
        tiny.jolt(self.parameters, 0.05)  # so the policy is not its reference

    def collect(self, rewards, finished=True):
        def decode(make_decoder, requests, sampling, version, *_):
            trajectories = [
                Trajectory(request.prompt, ids, [0.0] * len(ids), finished, version=version)
                for request, ids in zip(requests, ANSWERS, strict=False)
            ]
            requests[0].on_end(trajectories[0])  # the others are only returned
            return trajectories

        prompts = [
            Prompt(Row("row", "", {"scores": rewards}), ids, "") for ids in PROMPTS[: len(rewards) // 2]
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(builtin, "decode", decode)
            batch = self.method.collect(prompts, TrainerState())
        assert batch.rollouts.scores.totals == rewards
        return batch

    def backward(self, batch):
        """The metrics but for the times, and the gradient."""
        metrics = self.learner.forward_backward(batch.sequences, self.method.loss, **batch.inputs)
        return {k: v for k, v in metrics.items() if "time/" not in k}, tiny.take_gradient(self.parameters)


def listed(completion_ids, scores):
    return [values[ANSWERS.index(ids)] for ids, values in zip(completion_ids, scores, strict=True)]


@pytest.fixture
def make_step(model_folder):
    def make(**settings):
        fixed = {"device": "cpu", "lora": {"rank": 4}, "group_size": 2, "scale_rewards": "none"}
        config, reporter = (
            tiny.config(rewards=[listed], max_new_tokens=10, **fixed, **settings),
            tiny.Reporter(),
        )
        code = UserCode(
            stack.enter_context(checked_rewards(config, reporter, [Row("row", "", {"scores": []})]))
        )
        return Step(Setup(config, open_source(model_folder()), reporter).method(code, None))

    with ExitStack() as stack:
        yield make


@pytest.mark.parametrize(
    ("loss", "expected"), [("dapo", 1.1), ("cispo", 1.1), ("grpo", 1.5), ("dr_grpo", 0.55)]
)
def test_normalisers(make_step, loss, expected):
    weights = make_step(loss=loss).method.loss.average([1, 9])
    assert weights[0] * 2 + weights[1] * 9 == pytest.approx(expected)


@pytest.mark.parametrize("ratio", ["token", "sequence"])
@pytest.mark.parametrize("loss", ["dapo", "cispo"])
def test_a_huge_log_ratio_is_bounded_and_counted_and_changes_no_other_sequence(make_step, loss, ratio):
    step = make_step(beta=0.1, loss=loss, ratio=ratio)

    def run(old, reference):
        logprobs = torch.tensor([-1.0, -101.0, -2.0], requires_grad=True)
        given = step.method.loss.settings | {
            "logprobs": logprobs,
            "old_logprobs": torch.tensor(old),
            "ref_logprobs": torch.tensor(reference),
            "advantage": -torch.ones(3),
            "sequence_ids": torch.tensor([0, 0, 3]),
        }
        values = sum(term(given) for term in step.method.loss.terms)
        return torch.stack([values.detach(), *torch.autograd.grad(values.sum(), logprobs)])

    huge, mild = (
        run([-1.0, -201.0, -2.1], [-1.0, -1.0, -3.0]),
        run([-1.0, -101.0, -2.1], [-1.0, -101.0, -3.0]),
    )
    assert huge.isfinite().all() and torch.equal(huge[:, 2], mild[:, 2])

    batch = step.collect([0, 1])
    assert step.backward(batch)[0]["bounded_tokens"] == 0
    stale = Trajectory(PROMPTS[0], ANSWERS[0], [-5.0, -5.0, -200.0], version=-1)
    metrics = step.learner.forward_backward([stale], step.method.loss, advantage=[-1.0])
    assert metrics["bounded_tokens"] == (1 if ratio == "token" else 3)
    assert math.isfinite(metrics["loss"]) and tiny.take_gradient(step.parameters).isfinite().all()


def test_a_loss_of_zero_can_have_a_gradient_and_a_tie_has_none(make_step):
    step = make_step()
    for rewards, has_signal in (([0, 1], True), ([1, 1], False)):
        metrics, gradient = step.backward(batch := step.collect(rewards))
        assert (metrics["loss"], batch.has_signal, bool(gradient.any())) == (0, has_signal, has_signal)


@pytest.mark.parametrize(("loss", "share"), [("dapo", 6 / 15), ("grpo", 1 / 2), ("dr_grpo", 1 / 2)])
def test_a_tied_group_is_never_computed_but_counts_in_the_normaliser(make_step, loss, share):
    step, read = make_step(loss=loss), []
    _, alone = step.backward(step.collect([0, 1]))
    step.learner.policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: read.extend(ids[0][0].tolist())
    )
    _, gradient = step.backward(step.collect([0, 1, 1, 1]))
    assert read == [9, 8, 7, 30, 31, 40, 41]
    assert tiny.relative_error(gradient, share * alone) < 1e-6


def test_with_kl_a_tied_group_still_pulls_towards_the_reference(make_step):
    step = make_step(beta=0.5)
    metrics, gradient = step.backward(step.collect([1, 1]))
    assert metrics["loss"] == pytest.approx(0.5 * metrics["kl"])
    assert gradient.norm() > 0


def test_with_an_entropy_bonus_a_tied_group_is_pushed_to_more_entropy(make_step):
    step = make_step(entropy_bonus=0.5)
    metrics, gradient = step.backward(step.collect([1, 1]))
    logits = step.learner.policy.model(torch.tensor([[*PROMPTS[0], *ids[:-1]] for ids in ANSWERS[:2]])).logits
    expected = -0.5 * torch.distributions.Categorical(logits=logits[:, 2:]).entropy().mean()
    expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert tiny.relative_error(gradient, tiny.take_gradient(step.parameters)) < 1e-4


def test_a_batch_that_is_all_masked_has_no_kl_and_no_nan(make_step):
    step = make_step(mask_truncated=True, beta=0.1)
    metrics, gradient = step.backward(batch := step.collect([0, 1], finished=False))
    assert metrics.pop("kl") is None
    assert set(metrics.values()) == {0}
    assert not batch.has_signal and not gradient.any()


def test_the_gap_between_sampler_and_trainer_is_logged_per_token(make_step):
    step, requests = make_step(), [Request((9, 8), (n,)) for n in range(2)]
    trajectories = step.method.parts.rollouts.submit(requests, Sampling(10, frozenset()))
    step.learner.adopt(trajectories)
    for trajectory in trajectories:
        trajectory.logprobs = [logprob + 0.002 for logprob in trajectory.logprobs]
    metrics = step.learner.forward_backward(trajectories, step.method.loss, advantage=[1.0, -1.0])
    assert metrics["sampling/sampling_logp_difference/mean"] == pytest.approx(0.002, abs=1e-5)
    assert metrics["loss"] == 0  # the ratio is still exactly 1


def test_minibatches_take_a_rollouts_completions_in_turn(settings, read_log):
    seen = []

    def loss(logprobs, advantage, sequence_ids):
        seen.append(dict(zip(sequence_ids.tolist(), advantage.tolist(), strict=True)).values())
        return -advantage * logprobs

    burnish.train(
        settings, loss=loss, minibatches=2, updates_per_rollout=2, steps=8, engine={"tokens_per_pass": 999}
    )
    samples = read_log("samples.jsonl")
    assert [sample["step"] for sample in samples] == [1] * 8 + [5] * 8
    halves = [sorted(sample["advantage"] for sample in samples[start : start + 4]) for start in (0, 4, 8, 12)]
    expected = [*halves[:2] * 2, *halves[2:] * 2]
    assert list(map(sorted, seen)) == [pytest.approx(half) for half in expected]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"minibatches": 3, "steps": 3}, "should divide the 32 completions"),
        ({"minibatches": 2, "steps": 3}, "multiple of 'updates_per_rollout' x 'minibatches'"),
        ({"loss": {"use": "sapo", "tau": 1}}, "has the options temperature_pos, temperature_neg"),
        ({"loss": {"use": "bnpo", "chunk": 1.5}}, "a whole number above 0"),
        ({"method": "dpo", "loss": "mix"}, "needs 'weights'"),
        ({"method": "dpo", "loss": {"use": "mix", "weights": {"sigmod": 1}}}, "Did you mean 'sigmoid'"),
    ],
)
def test_minibatches_and_the_options_of_a_loss_are_checked(changes, message):
    with pytest.raises(burnish.InputError, match=message):
        tiny.config(**changes)
