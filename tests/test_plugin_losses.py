"""A user's own loss and advantage in `burnish.train`, and the built-in RLOO and entropy bonus."""

import json
import statistics
from functools import partial

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
import yaml
from plugin_runs import learned, plain_scores

import burnish
from burnish import InputError
from burnish.learner.token_learner import TokenLearner
from burnish.model.weights import Weights

# With so large an eps, a gradient that is all but 0 cannot turn rounding into a whole step.
STEADY = {"steps": 2, "optimizer": {"lr": 1e-2, "eps": 1e-4, "schedule": "constant"}}


def reinforce(logprobs, advantage):
    return -advantage * logprobs


def above_median(rewards):
    return [float(r > statistics.median(rewards)) for r in rewards]


def ppo(logprobs, old_logprobs, advantage, clip_low, clip_high):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_low, 1 + clip_high) * advantage)


def scaled(logprobs, scale):
    return -scale * logprobs


def dpo(chosen, rejected, ref_chosen, ref_rejected, beta):
    return -F.logsigmoid(beta * (chosen - ref_chosen - rejected + ref_rejected))


def tied(completion):
    return 1.0


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, logprobs):
        return -self.scale * logprobs


class Module(torch.nn.Module):
    def forward(self, logprobs):
        return -logprobs


@pytest.fixture
def config(settings, supervised, chatty_folder):
    """For each method. In GRPO the completions differ in length."""
    runs = {
        "grpo": settings | {"model": chatty_folder()},
        "sft": supervised,
        "dpo": supervised | {"method": "dpo"},
    }
    return lambda method: runs[method] | STEADY


@pytest.fixture
def train(config, tmp_path):
    """Each call is a new run. It gives the folder."""

    def train(method, **changes):
        output = tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}"
        return burnish.train(config(method), output=output, **changes).output

    return train


def log(run, name="metrics.jsonl"):
    return [json.loads(line) for line in (run / name).read_text().splitlines()]


def distance(one, other):
    return tiny.relative_error(learned(one / "final"), learned(other / "final"))


def groups(run):
    samples = log(run, "samples.jsonl")
    return [samples[start : start + 4] for start in range(0, len(samples), 4)]


def test_reinforce_is_grpo_on_policy(train):
    built_in = train("grpo")
    for loss in (reinforce, f"{__file__}:reinforce"):
        assert distance(train("grpo", loss=loss), built_in) < 1e-4


def test_ppo_is_grpo_off_policy_and_gets_the_kl_penalty_added(train):
    off_policy = {"updates_per_rollout": 2, "clip_low": 0.02, "clip_high": 0.03, "beta": 0.5}
    built_in, own = train("grpo", **off_policy), train("grpo", loss=ppo, **off_policy)
    assert log(built_in)[1]["clip_ratio/region_mean"] > 0 and log(built_in)[1]["kl"] > 0
    assert distance(own, built_in) < 1e-5
    for key in ("loss", "kl"):
        assert log(own)[1][key] == pytest.approx(log(built_in)[1][key], rel=1e-4)


def test_a_loss_that_declares_the_reference_gets_no_second_penalty(train):
    def unpenalised(logprobs, advantage, ref_logprobs, beta):
        assert beta == 0.5
        return -advantage * logprobs

    run = train("grpo", loss=unpenalised, beta=0.5)
    assert log(run)[1]["kl"] > 0
    assert distance(run, train("grpo", loss=reinforce)) < 1e-5


def test_every_form_of_a_loss_gives_the_weights_of_sft(train):
    built_in = train("sft")
    for loss in (
        lambda logprobs: -logprobs,
        lambda **given: -given["logprobs"],
        lambda logprobs: logprobs.neg_(),
        partial(scaled, scale=1.0),
        Scaled(1.0),
        Module(),
        {"use": f"{__file__}:scaled", "scale": 1.0},
        {"use": f"{__file__}:Scaled", "scale": 1.0},
    ):
        assert learned(train("sft", loss=loss) / "final").equal(learned(built_in / "final")), loss


def test_an_own_loss_gives_the_weights_of_dpo_and_a_partial_keeps_its_keywords(train):
    built_in = train("dpo", beta=0.4)
    assert distance(train("dpo", loss=f"{__file__}:dpo", beta=0.4), built_in) < 1e-5
    assert distance(train("dpo", loss=partial(dpo, beta=0.4)), built_in) < 1e-5
    assert distance(train("dpo", loss=dpo), built_in) > 1e-3


def test_a_loss_without_a_reference_is_not_told_that_its_reference_is_wrong(train, capsys):
    run = train("dpo", loss=lambda chosen, rejected: rejected - chosen, steps=1)
    assert log(run)[0]["rewards/chosen"] < -1
    assert "reference-mismatch" not in "".join(capsys.readouterr())


def test_a_file_in_a_config_is_relative_to_that_config(config, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "mine.py").write_text(
        "def loss(logprobs, advantage):\n    return 0 * logprobs + advantage\n\n"
        "def sevens(rewards):\n    return [7] * len(rewards)\n\n"
        "def note(record):\n    record['noted'] = 1\n"
    )
    plugins = {"loss": "mine.py:loss", "advantage": "mine.py:sevens", "callbacks": ["mine.py:note"]}
    (project / "run.yaml").write_text(yaml.safe_dump(plugins))
    (record,) = log(burnish.train(project / "run.yaml", **config("grpo") | {"steps": 1}).output)
    assert (record["loss"], record["noted"]) == (pytest.approx(7), 1)


def test_grpo_gives_each_argument_its_value(train):
    calls = []

    def spy(logprobs, old_logprobs, sampler_logprobs, ref_logprobs, entropy, advantage, sequence_ids):
        calls.append(locals())
        return -advantage * logprobs

    run = train("grpo", loss=spy, updates_per_rollout=2, temperature=0.8)
    (first, second), samples = calls, log(run, "samples.jsonl")
    for index, sample in enumerate(samples):
        values = first["advantage"][first["sequence_ids"] == index].tolist()
        assert values == pytest.approx([sample["advantage"]] * sample["tokens"])
    assert len(first["logprobs"]) == sum(sample["tokens"] for sample in samples)
    assert first["entropy"].mean().item() == pytest.approx(log(run)[0]["entropy"], rel=1e-4)
    assert (second["logprobs"] - first["logprobs"]).abs().max() > 0.01
    for call in calls:  # at the first update, all three are the policy's own
        assert call["old_logprobs"].equal(first["logprobs"])
        for name in ("sampler_logprobs", "ref_logprobs"):
            torch.testing.assert_close(call[name], first["logprobs"], atol=1e-4, rtol=0)


def test_sft_and_dpo_give_each_argument_its_value(train, supervised):
    seen, row = {}, supervised["data"]["train"][0]

    def of_tokens(logprobs, entropy, sequence_ids):
        seen.update(locals())
        return -logprobs

    def of_pairs(chosen, rejected, ref_chosen, ref_rejected, chosen_length, rejected_length, beta):
        seen.update(locals())
        return rejected - chosen

    train("sft", loss=of_tokens, data={"train": [row]}, batch_size=1, steps=1)
    train("dpo", loss=of_pairs, data={"train": [row]}, batch_size=1, steps=2, beta=0.3)
    model = transformers.AutoModelForCausalLM.from_pretrained(supervised["model"])
    with burnish.Learner(supervised["model"], device="cpu") as learner:
        sides = {side: learner.encode(row["prompt"], row[side]) for side in ("chosen", "rejected")}
    logprobs, entropy = plain_scores(model, sides["chosen"])
    torch.testing.assert_close((seen["logprobs"], seen["entropy"]), (logprobs, entropy), atol=1e-4, rtol=0)
    assert seen["sequence_ids"].tolist() == [0] * len(logprobs)
    for side, sequence in sides.items():
        assert seen[f"ref_{side}"].item() == pytest.approx(
            plain_scores(model, sequence)[0].sum().item(), 1e-5
        )
        assert seen[f"{side}_length"].tolist() == [len(sequence.trained)]
    assert seen["chosen"] - seen["ref_chosen"] > seen["rejected"] - seen["ref_rejected"] + 0.1
    assert seen["beta"] == 0.3


@pytest.mark.parametrize(
    ("method", "loss", "lora", "reference", "entropy"),
    [
        ("grpo", reinforce, None, False, False),
        ("grpo", lambda logprobs, ref_logprobs: logprobs - ref_logprobs, None, True, False),
        ("grpo", lambda entropy: -entropy, {"rank": 4}, False, True),
        ("sft", lambda logprobs, ref_logprobs=None: -logprobs, None, False, False),
        ("dpo", lambda chosen, rejected: rejected - chosen, None, False, False),
        ("dpo", dpo, {"rank": 4}, True, False),
    ],
)
def test_only_what_is_declared_is_computed(train, monkeypatch, method, loss, lora, reference, entropy):
    passes, copies, run, freeze = [], [], TokenLearner._run, Weights.freeze_reference

    def counted_run(self, batch, items, wanted, work):
        passes.append((torch.is_grad_enabled(), wanted.entropy_gradient))
        return run(self, batch, items, wanted, work)

    monkeypatch.setattr(TokenLearner, "_run", counted_run)
    monkeypatch.setattr(Weights, "freeze_reference", lambda self: copies.append(freeze(self)))
    assert log(train(method, loss=loss, lora=lora, steps=1))[0]["grad_norm"] > 0
    assert passes == [(False, False)] * reference + [(True, entropy)]
    assert len(copies) == reference


def test_an_entropy_that_is_not_declared_is_not_handed_over_without_its_gradient(train):
    with pytest.raises(InputError, match="KeyError: 'entropy'"):
        train("sft", loss=lambda **given: -given["logprobs"] - given["entropy"])


def test_kwargs_is_not_given_what_would_add_a_second_kl_penalty(train):
    def loss(**given):
        assert "clip_low" in given and not given.keys() & {"beta", "ref_logprobs"}
        return -given["advantage"] * given["logprobs"]

    assert "kl" in log(train("grpo", loss=loss, beta=0.5, steps=1))[0]


def test_an_own_loss_is_not_skipped_where_the_advantage_is_0(train):
    run = train("grpo", rewards=[tied], loss=lambda logprobs, advantage: advantage + 1 + 0 * logprobs)
    assert [record["loss"] for record in log(run)] == pytest.approx([1, 1])
    run = train("grpo", rewards=[tied], loss=lambda logprobs: -logprobs, max_wasted_steps=1)
    assert all(record["grad_norm"] > 0 for record in log(run))


def per_sequence(logprobs, entropy, sequence_ids):
    """It needs each sequence whole, and its place in the step."""
    means = torch.zeros(8).index_add(0, sequence_ids, logprobs)[sequence_ids]
    return (1 + sequence_ids) * (means / sequence_ids.bincount()[sequence_ids]).square() - entropy


@pytest.mark.parametrize(("method", "loss"), [("grpo", per_sequence), ("sft", per_sequence), ("dpo", dpo)])
def test_the_split_into_micro_batches_changes_nothing(train, method, loss):
    calls = []

    class Counted:
        forward = staticmethod(loss)  # which says what it declares, as a torch module's does

        def __call__(self, **given):
            calls.append(1)
            return loss(**given)

    whole, cut = train(method, loss=loss), train(method, loss=Counted(), engine={"tokens_per_pass": 8})
    assert len(calls) >= 2 * 4
    assert distance(cut, whole) < 1e-4
    assert [r["loss"] for r in log(cut)] == pytest.approx([r["loss"] for r in log(whole)], rel=1e-4)


@pytest.mark.parametrize(
    ("method", "loss", "message"),
    [
        ("sft", lambda logprobs: -logprobs.mean(), r"returned the shape \[\] for \d+ tokens"),
        ("sft", lambda logprobs: logprobs[:, None], r"returned the shape \[\d+, 1\] for"),
        ("sft", lambda logprobs: None, "returned None for"),
        ("dpo", lambda chosen: chosen.sum(), r"returned the shape \[\] for 4 pairs"),
        (
            "grpo",
            lambda old_logprobs, advantage: old_logprobs * advantage,
            "returned values with no gradient",
        ),
        ("sft", lambda logprobs: logprobs.detach().requires_grad_(), "returned values with no gradient"),
        ("sft", lambda logprobs: logprobs.log(), "returned NaN or infinity"),
        ("sft", lambda logprobs: (0 * logprobs).abs().sqrt(), "has a gradient that is not finite"),
        ("sft", lambda logprobs: 1 / 0, r"failed: ZeroDivisionError.*test_plugin_losses.py, line \d+"),
    ],
)
def test_a_faulty_loss_is_named(train, method, loss, message):
    with pytest.raises(InputError, match=f"The loss 'lambda' {message}"):
        train(method, loss=loss)


def test_a_loss_with_no_gradient_is_not_hidden_by_the_kl_penalty(train):
    with pytest.raises(InputError, match="The loss 'lambda' returned values with no gradient"):
        train("grpo", loss=lambda logprobs: logprobs.detach().requires_grad_(), beta=0.1)


def test_check_tries_the_loss(config):
    with pytest.raises(InputError, match="The loss 'lambda' returned the shape"):
        burnish.check(config("sft"), loss=lambda logprobs: logprobs.sum())


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        (
            "grpo",
            {"loss": lambda logprobs, advantages: 0},
            "'advantages'.*ref_logprobs, entropy, advantage, ",
        ),
        ("sft", {"loss": reinforce}, r"'reinforce' takes 'advantage'.*: logprobs, entropy, sequence_ids\.$"),
        ("dpo", {"loss": reinforce}, "It may take: chosen, rejected, ref_chosen, .*, beta"),
        (
            "grpo",
            {"advantage": lambda scores: 0},
            "The advantage 'lambda' takes 'scores'.*: rewards, lengths",
        ),
        ("sft", {"loss": {"use": scaled, "scal": 1}}, "no option 'scal'. Did you mean 'scale'"),
        ("sft", {"loss": partial(scaled, scal=1)}, "no option 'scal'. Did you mean 'scale'"),
        ("sft", {"loss": Scaled}, "The loss 'Scaled' needs the option 'scale'"),
        ("sft", {"loss": object()}, "The loss 'object' is not a function"),
        ("sft", {"loss": f"{__file__}:reinforse"}, "Did you mean 'reinforce'"),
        ("sft", {"advantage": above_median}, "'advantage' is not a setting of sft"),
        ("grpo", {"advantage": "rlo"}, "Did you mean 'rloo'"),
    ],
)
def test_a_plugin_that_cannot_be_called_is_refused_before_the_model_loads(train, method, changes, message):
    with pytest.raises(InputError, match=message):
        train(method, model="absent", **changes)


def test_a_setting_that_is_passed_over_or_that_replaces_a_default_is_pointed_out(train, capsys):
    def loss(logprobs, advantage, clip_high=0.28):
        return -advantage * logprobs

    train("grpo", loss=loss, ratio="sequence", advantage=above_median, scale_rewards="none", steps=1)
    said = " ".join("".join(capsys.readouterr()).split())
    assert "The loss 'loss' has no argument 'ratio'" in said
    assert "is given the setting clip_high=0.2, and not its own default of 0.28" in said
    assert "The advantage 'above_median' has no argument 'scale_rewards'" in said


def test_an_own_advantage_is_what_is_trained_on(train):
    def standardised(rewards):
        rewards = torch.tensor(rewards, dtype=torch.float64)
        return (rewards - rewards.mean()) / (rewards.std() + 1e-4)

    assert distance(train("grpo", advantage=standardised), train("grpo")) < 1e-5
    for group in groups(train("grpo", advantage=above_median, loss=reinforce)):
        assert [s["advantage"] for s in group] == above_median([s["reward"] for s in group])


def test_an_advantage_sees_only_the_completions_that_have_a_reward(train):
    calls = []

    def all_but_each_first(completions):
        return [None if index % 4 == 0 else index for index in range(len(completions))]

    def spy(rewards, lengths, batch_rewards):
        calls.append((rewards, lengths, batch_rewards))
        return rewards

    run = train("grpo", rewards=[all_but_each_first], advantage=spy, steps=1)
    lengths = [[sample["tokens"] for sample in group[1:]] for group in groups(run)]
    assert calls == [([1, 2, 3], lengths[0], [1, 2, 3, 5, 6, 7]), ([5, 6, 7], lengths[1], [1, 2, 3, 5, 6, 7])]
    assert [sample["advantage"] for sample in log(run, "samples.jsonl")] == [0, 1, 2, 3, 0, 5, 6, 7]


@pytest.mark.parametrize(
    ("advantage", "message"),
    [
        (lambda rewards: rewards[1:], "for a group of 4 rewards. Return 4 finite numbers"),
        (lambda rewards: 0.5, "returned 0.5 for a group"),
        (lambda rewards: [float("nan")] * 4, r"returned \[nan"),
        (lambda rewards: rewards - 1, "failed: TypeError"),
    ],
)
def test_a_faulty_advantage_is_named(train, advantage, message):
    with pytest.raises(InputError, match=f"The advantage 'lambda' .*{message}"):
        train("grpo", advantage=advantage)


def test_rloo_is_each_reward_less_the_mean_of_the_others(train):
    samples = groups(train("grpo", advantage="rloo"))
    assert any(sample["advantage"] for group in samples for sample in group)
    for group in samples:
        for sample in group:
            others = statistics.fmean(other["reward"] for other in group if other is not sample)
            assert sample["advantage"] == pytest.approx(sample["reward"] - others, abs=1e-12)


def test_the_entropy_bonus_takes_the_mean_entropy_off_the_loss(train):
    def with_bonus(logprobs, advantage, entropy):
        return -advantage * logprobs - 0.5 * entropy

    run = train("grpo", entropy_bonus=0.5)
    assert distance(run, train("grpo", loss=with_bonus)) < 1e-4
    assert distance(run, train("grpo")) > 1e-2
    for record in log(train("grpo", entropy_bonus=0.5, rewards=[tied])):
        assert record["loss"] == pytest.approx(-0.5 * record["entropy"], rel=1e-4)
        assert record["grad_norm"] > 0
