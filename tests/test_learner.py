"""`burnish.Learner`, against the model's own forward pass and against `burnish.train`."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from plugin_runs import learned, plain_scores

import burnish
from burnish import InputError, TokenSequence

PROMPTS = ["How many apples?", [{"role": "user", "content": "Who has more?"}]]


def reinforce(logprobs, advantage):
    return -advantage * logprobs


def cross_entropy(logprobs):
    return -logprobs


def trained(learner):
    return [parameter for parameter in learner.model.parameters() if parameter.requires_grad]


def gradient(learner):
    return tiny.take_gradient(trained(learner))


def sampled(learner, **options):
    return [t for group in learner.sample(PROMPTS, n=3, max_new_tokens=10, **options) for t in group]


def examples(learner):
    return [learner.encode("How many?", "Three."), learner.encode("Who?", "It is Ann, of course.")]


def take_step(learner):
    learner.forward_backward(examples(learner), cross_entropy)
    return learner.step()


@pytest.fixture
def make(chatty_folder):
    def make(**settings):
        defaults = {"lora": {"rank": 4}, "optimizer": {"lr": 1e-2}, "device": "cpu"}
        return burnish.Learner(chatty_folder(), **defaults | settings)

    return make


@pytest.fixture(scope="module")
def moved(chatty_folder):
    with burnish.Learner(chatty_folder(), lora={"rank": 4}, optimizer={"lr": 1e-2}, device="cpu") as learner:
        take_step(learner)
        yield learner


@pytest.fixture
def learner(moved):
    """One step away from its reference. The tests share it, and take no step."""
    yield moved
    gradient(moved)


def test_a_loop_saves_an_adapter_that_plain_peft_loads(chatty_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with burnish.Learner(chatty_folder(), lora={"rank": 16}, optimizer={"lr": 1e-4}) as learner:
        for prompts in (PROMPTS, PROMPTS[:1]):
            groups = learner.sample(prompts, n=8, max_new_tokens=64)
            trajectories = [t for group in groups for t in group]
            learner.forward_backward(trajectories, reinforce, advantage=[len(t.text) for t in trajectories])
            learner.step()
        learner.save("my-adapter")
        (now,), (start,) = (learner.logprobs(trajectories[:1], reference=side) for side in (False, True))

    base = transformers.AutoModelForCausalLM.from_pretrained(chatty_folder())
    loaded = peft.PeftModel.from_pretrained(base, "my-adapter")
    assert (now - start).abs().max() > 1e-3
    for model in (loaded, learner.model.cpu()):
        torch.testing.assert_close(plain_scores(model, trajectories[0].sequence)[0], now, atol=2e-5, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained("my-adapter").chat_template == tiny.CHATML
    assert learner.version == 2


def test_trajectories_hold_what_the_model_drew(learner):
    groups = learner.sample(PROMPTS, n=4, max_new_tokens=10, temperature=0.7)
    trajectories = [t for group in groups for t in group]
    assert list(map(len, groups)) == [4, 4]
    assert {t.finished for t in trajectories} == {True, False}
    assert "Who has more?<|end|>" in learner.tokenizer.decode(groups[1][0].prompt_tokens)
    for t, scored in zip(trajectories, learner.logprobs(iter(trajectories)), strict=True):
        expected = plain_scores(learner.model, t.sequence, 0.7)[0].detach()
        torch.testing.assert_close(torch.tensor(t.logprobs), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(scored, expected, atol=1e-4, rtol=0)
        assert t.version == 1 and (t.finished or len(t.tokens) == 10)
        words = t.tokens[: len(t.tokens) - t.finished]
        assert t.text == learner.tokenizer.decode(words, skip_special_tokens=True)


def test_each_call_draws_afresh_and_the_seed_repeats_them(make):
    def draws(learner):
        with learner:
            return [[t.tokens for t in sampled(learner)] for _ in range(2)]

    first, second = draws(make())
    assert first != second
    assert draws(make()) == [first, second] != draws(make(seed=1))


def test_temperature_0_takes_the_likeliest_token(learner):
    ((t,),) = learner.sample(PROMPTS[:1], max_new_tokens=6, temperature=0)
    logits = learner.model(torch.tensor([t.sequence.ids])).logits[0, len(t.prompt_tokens) - 1 : -1]
    assert t.tokens == logits.argmax(-1).tolist()


def test_under_top_k_a_token_is_scored_among_those_it_was_drawn_from(learner):
    metrics = learner.forward_backward(sampled(learner, top_k=5), reinforce, advantage=1.0)
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("tokens_per_pass", [None, 8])
def test_the_gradient_is_that_of_the_mean_over_all_tokens(make, tokens_per_pass):
    def loss(logprobs, entropy, advantage, weight):
        return -advantage * weight * logprobs - 0.3 * entropy

    with make(engine={"tokens_per_pass": tokens_per_pass}) as learner:
        take_step(learner)
        batch = sampled(learner, temperature=0.8)
        advantage, weight = np.linspace(-1, 2, 6), [torch.arange(len(t.tokens)) / 4 for t in batch]
        metrics = learner.forward_backward(batch, loss=loss, advantage=advantage, weight=weight)
        actual = gradient(learner)
        scores = [plain_scores(learner.model, t.sequence, 0.8) for t in batch]
        rows = zip(scores, advantage.tolist(), weight, strict=True)
        expected = torch.cat([loss(*score, a, w) for score, a, w in rows]).mean()
        expected.backward()
        assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
        assert tiny.relative_error(actual, gradient(learner)) < 1e-4


def test_each_argument_of_a_token_loss_has_its_value(make):
    seen = {}

    def spy(logprobs, old_logprobs, sampler_logprobs, ref_logprobs, entropy, advantage, sequence_ids, scale):
        seen.update(locals())
        return -logprobs

    def plain(model, which=0):
        return torch.cat([plain_scores(model, t.sequence)[which] for t in batch]).detach()

    with make() as learner:
        take_step(learner)
        batch = sampled(learner)
        batch[0].logprobs[0] -= 1  # so that the sampler's can be told from the learner's
        old, lengths = plain(learner.model), torch.tensor([len(t.tokens) for t in batch])
        for _ in range(2):  # the second time, the policy has moved on
            now, entropy = plain(learner.model), plain(learner.model, 1)
            learner.forward_backward(batch, spy, advantage=range(10, 16), scale="any constant")
            learner.step()
        with learner.model.disable_adapter():
            reference = plain(learner.model)
    expected = {
        "logprobs": now,
        "old_logprobs": old,
        "sampler_logprobs": torch.tensor([value for t in batch for value in t.logprobs]),
        "ref_logprobs": reference,
        "entropy": entropy,
        "advantage": torch.arange(10.0, 16).repeat_interleave(lengths),
        "sequence_ids": torch.arange(6).repeat_interleave(lengths),
    }
    assert min((now - old).abs().max(), (old - reference).abs().max()) > 0.01
    order = seen["sequence_ids"].argsort(stable=True)
    for name, value in expected.items():
        torch.testing.assert_close(seen[name][order], value, atol=1e-4, rtol=0, msg=name)
        assert seen[name].requires_grad == (name in ("logprobs", "entropy"))
    assert seen["scale"] == "any constant"


def test_a_trajectory_from_elsewhere_has_the_samplers_old_logprobs_whatever_its_version(learner):
    own = sampled(learner)[0]
    other = replace(own, logprobs=[value - 1 for value in own.logprobs])
    metrics = learner.forward_backward([other], lambda logprobs, old_logprobs: logprobs - old_logprobs)
    assert metrics["loss"] == pytest.approx(1, abs=1e-4)


def test_a_pair_of_trajectories_keeps_its_temperature(learner):
    pair = tuple(sampled(learner, temperature=0.5)[:2])
    metrics = learner.forward_backward([pair], lambda chosen: chosen)
    assert metrics["loss"] == pytest.approx(sum(pair[0].logprobs), abs=1e-3)


def test_a_pair_loss_has_the_values_and_the_gradient_of_the_plain_one(learner):
    def loss(chosen, rejected, ref_chosen, ref_rejected, chosen_length, rejected_length, beta):
        gap = (chosen - ref_chosen) / chosen_length - 2 * (rejected - ref_rejected) / rejected_length
        return -F.logsigmoid(beta * gap)

    def sums(side):
        return torch.stack([plain_scores(learner.model, pair[side])[0].sum() for pair in pairs])

    pairs = [(learner.encode(p, "Three."), learner.encode(p, "I would rather not say.")) for p in PROMPTS]
    metrics, actual = learner.forward_backward(pairs, loss, beta=0.5), gradient(learner)
    with torch.no_grad(), learner.model.disable_adapter():
        reference = sums(0), sums(1)
    expected = loss(sums(0), sums(1), *reference, *(len(side.trained) for side in pairs[0]), 0.5).mean()
    expected.backward()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert tiny.relative_error(actual, gradient(learner)) < 1e-4


def test_gradients_add_up_over_calls_and_one_that_fails_adds_nothing(learner):
    def weighted(logprobs, weight):
        return -weight * logprobs

    batch = examples(learner)
    learner.forward_backward(batch, cross_entropy)
    whole, tokens = gradient(learner), sum(len(sequence.trained) for sequence in batch)
    for sequence in batch:
        learner.forward_backward([sequence], weighted, weight=len(sequence.trained) / tokens)
        with pytest.raises(InputError):
            learner.forward_backward(batch, lambda logprobs: logprobs.mean())
    assert tiny.relative_error(gradient(learner), whole) < 1e-5


def test_sft_by_hand_gives_the_weights_of_train(supervised, tmp_path):
    rows, optimizer = supervised["data"]["train"][:4], {"lr": 1e-2, "eps": 1e-4}
    result = burnish.train(supervised, data={"train": rows}, optimizer=optimizer, steps=3)
    with burnish.Learner(
        supervised["model"], lora={"rank": 4}, optimizer=optimizer, steps=3, device="cpu"
    ) as own:
        batch = [own.encode(row["prompt"], row["chosen"]) for row in rows]
        for _ in range(3):
            own.forward_backward(batch, cross_entropy)
            own.step()
        assert tiny.relative_error(learned(own.save(tmp_path / "own")), learned(result.final)) < 1e-4
        own.forward_backward(batch, cross_entropy)
        with pytest.raises(InputError, match="The schedule has ended, after steps=3"):
            own.step()
        assert own.step(lr=0.5)["learning_rate"] == 0.5


def test_without_steps_the_rate_is_constant(make):
    with make() as learner:
        assert [take_step(learner)["learning_rate"] for _ in range(3)] == [1e-2] * 3


def test_a_step_needs_a_gradient_which_may_come_from_the_models_own_forward(make):
    with make() as learner:
        for version in (0, 1):  # after a step, momentum alone would move the weights
            with pytest.raises(InputError, match="Call forward_backward before each step"):
                learner.step()
            assert learner.version == version
            take_step(learner)
        plain_scores(learner.model, examples(learner)[0])[0].sum().backward()
        assert learner.step()["grad_norm"] > 0


def test_all_weights_can_train_and_keep_a_reference_only_if_asked(make, tmp_path):
    with make(lora=None) as learner:
        start = learner.model.get_input_embeddings().weight.clone()
        take_step(learner)
        with pytest.raises(InputError, match="keep_reference=True"):
            learner.logprobs(examples(learner), reference=True)
        saved = transformers.AutoModelForCausalLM.from_pretrained(learner.save(tmp_path / "model"))
    assert saved.get_input_embeddings().weight.equal(learner.model.get_input_embeddings().weight)
    assert not saved.get_input_embeddings().weight.equal(start)
    with make(lora=None, keep_reference=True) as learner:
        before = learner.logprobs(examples(learner))[0]
        take_step(learner)
        assert learner.logprobs(examples(learner), reference=True)[0].equal(before)


def test_a_saved_adapter_can_be_trained_on(learner, tmp_path):
    learner.save(tmp_path / "adapter")
    with burnish.Learner(model=learner.save(tmp_path / "adapter"), device="cpu") as again:
        torch.testing.assert_close(again.logprobs(examples(again)), learner.logprobs(examples(learner)))
        assert take_step(again)["grad_norm"] > 0


def test_save_spoils_no_model_and_no_file(learner, chatty_folder, tmp_path):
    with pytest.raises(InputError, match="holds a model"):
        learner.save(chatty_folder())
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(burnish.BurnishError, match="notes"):
        learner.save(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_closed_learner_says_so(make, tmp_path):
    learner = make()
    batch = examples(learner)
    learner.close()
    learner.close()
    for use in (
        lambda: learner.sample(PROMPTS),
        lambda: learner.encode("a", "b"),
        lambda: learner.logprobs(batch),
        lambda: learner.forward_backward(batch, cross_entropy),
        learner.step,
        lambda: learner.save(tmp_path),
    ):
        with pytest.raises(InputError, match="This Learner is closed"):
            use()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"advantage": [1, 2]}, "'advantage' has 2 values for 6 sequences"),
        ({"advantage": [1, 2, 3, float("nan"), 5, 6]}, "'advantage' is nan for sequence 3"),
        ({"advantage": [1, None, 3, 4, 5, 6]}, "'advantage' is None for sequence 1"),
        ({"advantage": [[1] * 50] * 6}, r"for sequence 0\. .* one for each of its \d+ trained tokens"),
        ({}, "'reinforce' takes 'advantage', which it is not given"),
        ({"advantages": [1] * 6}, "'reinforce' has no argument 'advantages'"),
        ({"advantage": 1, "logprobs": [0] * 6}, "'logprobs' is computed by the learner"),
    ],
)
def test_a_bad_input_is_named(learner, inputs, message):
    with pytest.raises(InputError, match=message):
        learner.forward_backward(sampled(learner), reinforce, **inputs)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (lambda t: [], "The batch is empty"),
        (lambda t: [[t, t], [t, t]], "Give a flat list"),
        (lambda t: ["some text"], "The batch holds 'some text'"),
        (lambda t: [t, (t, t)], "mixes pairs with single sequences"),
        (lambda t: [t, replace(t, temperature=0.5)], "different temperatures"),
        (lambda t: [replace(t, tokens=[7, 8], logprobs=[-1.0])], "Trajectory 0 has 2 tokens and 1 logprobs"),
        (lambda t: [t, TokenSequence((7, 8, 9), [0, 1, 1])], "Sequence 1 trains .* not a mask"),
        (lambda t: [TokenSequence((7, 8, 9), [2, 3])], "from 1 to 2"),
        (lambda t: [TokenSequence((7, 8, 320), [2])], "a tuple of ints below 320"),
        (lambda t: [TokenSequence([7, 8, 9], [2])], "a tuple of ints below 320"),
    ],
)
def test_a_bad_batch_is_named(learner, batch, message):
    ((trajectory,),) = learner.sample(PROMPTS[:1], max_new_tokens=2)
    for use in (learner.logprobs, lambda sequences: learner.forward_backward(sequences, cross_entropy)):
        with pytest.raises(InputError, match=message):
            use(batch(trajectory))


def test_sequences_can_be_made_by_hand_and_may_train_nothing(learner):
    made, empty = TokenSequence((7, 8, 9, 10), [1, 3]), TokenSequence((7, 8), [])
    none, some = learner.logprobs([empty, made])
    torch.testing.assert_close(some, plain_scores(learner.model, made)[0], atol=1e-4, rtol=0)
    assert len(none) == len(learner.logprobs([empty])[0]) == 0
    assert learner.forward_backward([empty, made], cross_entropy)["loss"] == pytest.approx(
        -some.mean().item()
    )
    assert learner.forward_backward([empty], cross_entropy)["loss"] == 0
    with pytest.raises(InputError, match="each side of a pair"):
        learner.logprobs([(made, made)])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("One prompt", {}, "Make it a list of prompts"),
        (PROMPTS[1], {}, "Prompt 1 is .* a list of messages"),
        (["Fine", ""], {}, "Prompt 2 is ''"),
        (PROMPTS, {"n": 0}, "'n' is 0"),
        (PROMPTS, {"temperature": -1}, "'temperature' is -1"),
        (PROMPTS, {"max_new_tokens": 2048}, "Prompt 1 cannot be used: .* no room for max_new_tokens"),
    ],
)
def test_a_bad_prompt_is_named(learner, prompts, options, message):
    with pytest.raises(InputError, match=message):
        learner.sample(prompts, **options)


def test_no_prompts_give_no_groups(learner):
    assert learner.sample([], n=2) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimiser": {}}, "no setting 'optimiser'. Did you mean 'optimizer'"),
        ({"lora": {"rank": 0}}, "lora.rank"),
        ({"optimizer": {"schedule": "cosine"}}, "Give 'steps'"),
    ],
)
def test_a_bad_setting_is_named(make, settings, message):
    with pytest.raises(InputError, match=message):
        make(**settings)
