"""The built-in rewards for form and length, the reward model, and rewards that were written for TRL."""

import asyncio
import json
import random
from contextlib import closing

import pytest
import tiny
import torch
import transformers
from trl import rewards as trl_rewards

import burnish
from burnish import InputError
from burnish.config.schema import DataConfig
from burnish.data.row import Row
from burnish.data.template import Template
from burnish.rewards.base import Batch, Completion, Failure, RewardContext
from burnish.rewards.suite import RewardSuite

ROW = Row("data.jsonl, line 3", "2+2?", {"answer": "4"})


def score(reward, *completions, warnings=None):
    config, context = tiny.config(rewards=[reward]), RewardContext(max_new_tokens=100, device="cpu")
    completions = [
        Completion(ROW, completion) if isinstance(completion, str) else completion
        for completion in completions
    ]
    with closing(RewardSuite(config.rewards)) as suite:
        said = suite.check([completion.row for completion in completions]) + suite.start(context)
        assert len(said) == bool(warnings) and all(warnings in warning for warning in said)
        (scores,) = suite.score(Batch(completions)).by_reward.values()
        return scores


def test_think_format():
    good = [
        "<think>a</think>b",
        "\n<think>\na\n</think>\n\nb\n",
        Completion(ROW, "a</think>b", prefill="<think>\n"),
    ]
    bad = ["a</think>b", "<think>a", "<think>a</think> ", "<think> </think>b", "x<think>a</think>b"]
    bad += ["<think>a</think>b</think>c", Completion(ROW, "<think>a</think>b", prefill="<think>")]
    assert score("think_format", *good, *bad) == [1] * len(good) + [0] * len(bad)
    tagged = [f"<think>a</think>\n{rest}" for rest in ("<answer>b</answer>\n", "b", "<answer>b</answer>c")]
    assert score({"use": "think_format", "answer_tag": "answer"}, *tagged) == [1, 0, 0]


def test_tags_reach_rewards_even_where_they_are_special_tokens():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    ids = tokenizer.encode("<think>a</think>b<|end|>")
    assert Template(tokenizer, DataConfig(train="x")).text(ids) == "<think>a</think>b"


def test_cosine_counts_tokens_and_is_capped():
    def lengths(text):
        return [Completion(ROW, text, [0] * length) for length in (0, 50, 100, 200)]

    assert score("cosine", *lengths("\\boxed{4}")) == pytest.approx([1, 0.75, 0.5, 0.5])
    assert score("cosine", *lengths("\\boxed{5}")) == pytest.approx([-1, -0.75, -0.5, -0.5])
    prose = Completion(Row("line 4", "?", {"answer": "see above"}), "7", [0])
    assert score("cosine", prose, Completion(ROW, "4"), warnings="1 of 2 rows") == [None, 1]
    assert score({"use": "cosine", "min_wrong": 0}, "5", warnings="giving up early pays") == [0]


def test_repetition_and_overlong_match_trl():
    rng = random.Random(0)
    ids = [rng.choices(range(4), k=length) for length in (0, 2, 3, 30, 80, 81, 90, 100, 130)]
    completions = [Completion(ROW, "", row) for row in ids]
    assert score("repetition", *completions) == pytest.approx(
        trl_rewards.get_repetition_penalty_reward()(ids)
    )
    assert score("overlong", *completions) == pytest.approx(
        trl_rewards.get_soft_overlong_punishment(100, 20)(ids)
    )
    with pytest.raises(InputError, match="would begin at token 900"):
        score({"use": "overlong", "max_length": 1000, "buffer": 100}, "")


SCHEMA = {"type": "object", "required": ["n"], "properties": {"n": {"type": "number"}}}


def test_json_schema(tmp_path):
    texts = ['{"n": 1}', '<think>{</think> {"n": 2.5}', '{"n": 1, "a": "</think>"}', '```json\n{"n": 1}\n```']
    texts += ['{"n": "1"}', '{"n": NaN}', 'Here: {"n": 1}', "[" * 100_000, ""]
    assert score({"use": "json_schema", "schema": SCHEMA}, *texts) == [1, 1, 1] + [0] * 6
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    assert score({"use": "json_schema", "schema": str(tmp_path / "s.json"), "fenced": True}, texts[3]) == [1]
    assert score("json_schema", "null", "nul") == [1, 0]

    rows = [Row("line 5", "?", {"shape": shape}) for shape in (SCHEMA, '{"type": "array"}', None)]
    assert score({"use": "json_schema", "column": "shape"}, *(Completion(row, "[]") for row in rows)) == [
        0,
        1,
        None,
    ]
    with pytest.raises(InputError, match="line 5: 'shape' has no valid JSON Schema"):
        score(
            {"use": "json_schema", "column": "shape"},
            Completion(Row("line 5", "?", {"shape": {"type": 1}}), ""),
        )
    (failure,) = score({"use": "json_schema", "schema": {"$ref": (tmp_path / "s.json").as_uri()}}, "1")
    assert isinstance(failure, Failure)  # no reference is ever fetched


def classifier(folder, labels):
    config = transformers.AutoConfig.from_pretrained(folder, num_labels=labels)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def test_a_reward_model_scores_the_conversation_in_its_own_template(model_folder, tmp_path):
    text = "<|start|>user\n2+2?<|end|>\n<|start|>assistant\nIt is 4.<|end|>\n"
    for labels in (1, 2):
        model, folder = classifier(model_folder(), labels), str(tmp_path / str(labels))
        model.save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        with torch.no_grad():
            logits = model(torch.tensor([tiny.tokenizer().encode(text)])).logits[0]
        reward = {"use": "reward_model", "model": folder} | ({"label": "LABEL_1"} if labels == 2 else {})
        own, too_long = score(reward, "It is 4.", "~" * 600)
        assert own == pytest.approx((logits[0] if labels == 1 else logits.softmax(0)[1]).item(), abs=1e-6)
        assert "512 tokens" in too_long.reason
    with pytest.raises(InputError, match="needs the 'label'"):
        score({"use": "reward_model", "model": folder}, "")
    with pytest.raises(InputError, match="its scores would be random"):
        score({"use": "reward_model", "model": model_folder()}, "")


def test_rewards_that_were_written_for_trl_run_unchanged(settings, read_log):
    async def remote(prompts, completions, **kwargs):
        await asyncio.sleep(0)
        return [float(len(completion[0]["content"])) for completion in completions]

    chat = [{"prompt": [{"role": "user", "content": "2+2?"}], "solution": "$4$"}]
    theirs = [trl_rewards.accuracy_reward, trl_rewards.think_format_reward, remote]
    theirs += [trl_rewards.get_soft_overlong_punishment(8, 4), trl_rewards.get_repetition_penalty_reward()]
    burnish.train(settings, data={"train": chat}, rewards=theirs, steps=1)
    sample = read_log("samples.jsonl")[0]
    assert len(sample["rewards"]) == 5 and None not in sample["rewards"].values()
    assert sample["rewards"]["remote"] == len(sample["completion"])


def test_with_data_chat_a_batch_reward_gets_messages_as_in_open_r1(settings, read_log):
    def tag_count(prompts, completions, **kwargs):
        return [
            len(prompt) + 0 * len(turns[0]["content"])
            for prompt, turns in zip(prompts, completions, strict=True)
        ]

    burnish.train(settings, rewards=[tag_count], data={"chat": True, "system_prompt": "Think."}, steps=1)
    assert read_log()[0]["reward"] == 2
