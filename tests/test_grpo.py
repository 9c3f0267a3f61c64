"""Advantages and losses, on values that can be worked by hand."""

import math

import pytest
import tiny
import torch

from burnish.methods.advantages import compute_advantages
from burnish.methods.grpo_loss import completion_weights, loss_terms
from burnish.methods.grpo_objective import Objective
from burnish.sampling.sampler import Completion, Request, Sampling, sample


def test_an_unscored_completion_stays_out_of_the_mean_and_spread():
    assert compute_advantages([-1, -1, None, -1], 4, "group").values == [0, 0, 0, 0]
    result = compute_advantages([0, None, 2, None, None, 5], 3, "group")
    assert result.values == pytest.approx([-1 / (2**0.5 + 1e-4), 0, 1 / (2**0.5 + 1e-4), 0, 0, 0])
    assert (result.reward_std, result.tied_share) == (pytest.approx(2**0.5), 0.5)


def test_reward_std_is_the_mean_spread_within_groups():
    assert compute_advantages([0.54, 0.54, 0.54, -1, 9, 9, 9, 9], 4, "batch").reward_std == pytest.approx(
        0.77 / 2
    )


def test_rewards_that_differ_by_rounding_are_tied():
    result = compute_advantages([0.1 + 0.2, 0.3], 2, "group")
    assert (result.values, result.tied_share) == ([0, 0], 1)


@pytest.mark.parametrize(
    ("loss", "expected"), [("dapo", 1.1), ("cispo", 1.1), ("grpo", 1.5), ("dr_grpo", 0.55)]
)
def test_normalisers(loss, expected):
    weights = completion_weights([1, 9], tiny.config(loss=loss, max_new_tokens=10))
    assert weights[0] * 2 + weights[1] * 9 == pytest.approx(expected)


@pytest.mark.parametrize("ratio", ["token", "sequence"])
@pytest.mark.parametrize("loss", ["dapo", "cispo"])
def test_a_huge_log_ratio_is_bounded_and_counted_and_padding_changes_nothing(loss, ratio):
    def run(old, reference, mask):
        log_probs = torch.tensor([[-1.0, -101.0]], requires_grad=True)
        config = tiny.config(beta=0.1, loss=loss, ratio=ratio)
        tensors = [torch.tensor([values]) for values in (old, reference, -1.0, mask)]
        terms = loss_terms(log_probs, *tensors, config)
        terms.loss.sum().backward()
        return terms.loss.item(), log_probs.grad.tolist(), terms.bounded.item()

    value, (gradient,), bounded = run([-1.0, -201.0], [-1.0, -1.0], [True, True])
    assert all(map(math.isfinite, [value, *gradient]))
    assert bounded >= 1
    assert run([-1.0, -201.0], [-1.0, -1.0], [True, False]) == run(
        [-1.0, -101.0], [-1.0, -101.0], [True, False]
    )


def objective(policy, rewards, finished=(True,) * 4, **settings):
    """Two groups of two, whose last token is a real target although it is also the pad id."""
    prompts = [(9, 8, 7)] * 2 + [(20, 21)] * 2
    answers = [[30, 31, tiny.PAD], [40, 41, tiny.PAD], [50, tiny.PAD], [60, 61, 62, 63, 64, 65, tiny.PAD]]
    completions = [
        Completion(ids, [0.0] * len(ids), finished=end) for ids, end in zip(answers, finished, strict=True)
    ]
    advantages = compute_advantages(rewards, 2, "none").values
    count = len(rewards)
    return Objective(policy, tiny.config(**settings), prompts[:count], completions[:count], advantages)


def test_a_loss_of_zero_can_have_a_gradient_and_a_tie_has_none(model_folder):
    policy = tiny.policy(model_folder())
    learning, tied = objective(policy, [0, 1]), objective(policy, [1, 1])
    assert (learning.backward()["loss"], learning.has_signal) == (0, True)
    assert tiny.take_gradient(policy.parameters.values()).norm() > 0
    assert (tied.backward()["loss"], tied.has_signal) == (0, False)
    assert tiny.take_gradient(policy.parameters.values()).norm() == 0


@pytest.mark.parametrize(("loss", "share"), [("dapo", 6 / 15), ("grpo", 1 / 2), ("dr_grpo", 1 / 2)])
def test_a_tied_group_is_never_computed_but_counts_in_the_normaliser(model_folder, loss, share):
    policy, read = tiny.policy(model_folder()), []
    objective(policy, [0, 1], loss=loss).backward()
    alone = tiny.take_gradient(policy.parameters.values())
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: read.extend(ids[0][0].tolist())
    )
    objective(policy, [0, 1, 1, 1], loss=loss).backward()
    assert read == [9, 8, 7, 30, 31, 40, 41]
    assert tiny.relative_error(tiny.take_gradient(policy.parameters.values()), share * alone) < 1e-6


def test_with_kl_a_tied_group_still_pulls_towards_the_reference(model_folder):
    policy = tiny.policy(model_folder())
    policy.freeze_reference()
    tiny.jolt(policy.parameters.values(), 0.05, seed=1)
    tied = objective(policy, [1, 1], beta=0.5)
    tied.score_reference()
    metrics = tied.backward()
    assert metrics["loss"] == pytest.approx(0.5 * metrics["kl"])
    assert tiny.take_gradient(policy.parameters.values()).norm() > 0


def test_a_batch_that_is_all_masked_has_no_kl_and_no_nan(model_folder):
    policy = tiny.policy(model_folder())
    policy.freeze_reference()
    masked = objective(policy, [0, 1], finished=[False] * 4, mask_truncated=True, beta=0.1)
    masked.score_reference()
    metrics = masked.backward()
    assert metrics.pop("kl") is None
    assert set(metrics.values()) == {0}
    assert not masked.has_signal


def test_the_gap_between_sampler_and_trainer_is_logged_per_token(model_folder):
    policy = tiny.policy(model_folder())
    completions = sample(policy, [Request((9, 8), (n,)) for n in range(2)], Sampling(10, frozenset()))
    for completion in completions:
        completion.log_probs = [log_prob + 0.002 for log_prob in completion.log_probs]
    metrics = Objective(policy, tiny.config(), [(9, 8)] * 2, completions, [1.0, -1.0]).backward()
    assert metrics["sampling/sampling_logp_difference/mean"] == pytest.approx(0.002, abs=1e-5)
    assert metrics["loss"] == 0  # the ratio is still exactly 1
