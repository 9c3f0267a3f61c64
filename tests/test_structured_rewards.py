"""The rewards `json` and `choice`, and the measures that they log."""

import json
import pickle

import pytest
import tiny

from burnish.config.components import RewardConfig
from burnish.data.rows import load_rows
from burnish.errors import InputError
from burnish.rewards.base import Batch, Completion
from burnish.rewards.suite import RewardSuite
from burnish.training.inputs import checked_inputs, row_use

BOOKING = {"intent": "Book", "slots": {"city": "Oslo", "people": 5}}
PEOPLE = [{"text": "Ann", "type": "PER"}, {"text": "Oslo", "type": "LOC"}]


def scored(use, pairs, **options):
    """Each pair is a reference and an answer."""
    rows = tiny.rows([{"prompt": str(n), "answer": reference} for n, (reference, _) in enumerate(pairs)])
    suite = RewardSuite([RewardConfig(use=use, **options)])
    warnings = suite.check(rows)
    texts = [answer if isinstance(answer, str) else json.dumps(answer) for _, answer in pairs]
    scores = suite.score(Batch([Completion(row, text) for row, text in zip(rows, texts, strict=True)]))
    return scores, suite.held_out_metrics(scores), warnings


@pytest.mark.parametrize(
    ("reference", "answer", "f1", "is_exact"),
    [
        (BOOKING, BOOKING, 1, True),
        (json.dumps(BOOKING), '{"slots":{"people":5.0,"city":"Oslo","day":null},"intent":"Book"}', 1, True),
        (BOOKING, f"<think>Hm.</think>```json\n{json.dumps(BOOKING)}\n```", 1, True),
        (BOOKING, {"intent": "Book", "slots": {"city": "Oslo"}}, 0.8, False),
        (BOOKING, {"intent": "Book", "slots": {"city": "oslo", "people": "5"}}, 1 / 3, False),
        (BOOKING, {"intent": "Book", "city": "Oslo", "people": 5}, 1 / 3, False),
        (BOOKING, {"intent": ["Book", "Play"], "slots": BOOKING["slots"]}, 4 / 7, False),
        (BOOKING, json.dumps(BOOKING)[:-1], 0, False),
        (BOOKING, json.dumps(BOOKING) * 2, 0, False),
        (BOOKING, "[" * 5000 + "]" * 5000, 0, False),
        (BOOKING, "{}", 0, False),
        ({"ok": True}, {"ok": 1}, 0, False),
        (PEOPLE, PEOPLE[::-1], 1, False),
        (PEOPLE, [PEOPLE[0]] * 3, 0.4, False),
        (PEOPLE, [{"text": "Ann", "type": "LOC"}, {"text": "Oslo", "type": "PER"}], 0, False),
        ("[]", "[]", 1, True),
        ("[]", "null", 0, False),
        ("[]", "no idea", 0, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json_scores_fields(reference, answer, f1, is_exact):
    scores, metrics, _ = scored("json", [(reference, answer)])
    assert (scores.totals, metrics["rewards/json/exact_match"]) == ([pytest.approx(f1)], is_exact)
    assert scored("json", [(reference, answer)], score="exact")[0].totals == [is_exact]


def test_json_logs_micro_averages_for_the_whole_and_for_each_key():
    play = {"intent": "Play", "slots": {"artist": "Toyan"}}
    pairs = [(BOOKING, BOOKING), (play, {"intent": "Play", "slots": {"song": "Toyan"}}), (play, "Toyan")]
    scores, metrics, _ = scored("json", pairs)
    assert {key: metrics[f"rewards/json/{key}"] for key in scores.parts("json")} == pytest.approx(
        {"parses": 2 / 3, "exact_match": 1 / 3, "f1": 8 / 12, "intent_accuracy": 2 / 3, "slots_f1": 4 / 7}
    )
    assert pickle.loads(pickle.dumps(scores)).metrics() == scores.metrics()  # as it travels between ranks
    assert "accuracy" not in scored("json", pairs[:1])[1]  # an F1 that happens to be 0 or 1 is no accuracy


def test_the_options_of_json():
    assert scored("json", [({"a": "Oslo"}, {"a": "OSLO"})], ignore_case=True)[0].totals == [1]
    assert scored("json", [(["O", "B", "O"], ["B", "O", "O"])], ordered=True)[0].totals == [1 / 3]
    assert scored("json", [("1", "```\n1\n```")], fenced=False)[0].totals == [0]
    schema = {"type": "object", "required": ["intent", "slots"]}
    scores, metrics, warnings = scored("json", [(BOOKING, {"intent": "Book"}), ({}, {})], schema=schema)
    assert (scores.totals, metrics["rewards/json/parses"], metrics["rewards/json/fits_schema"]) == (
        [0, 0],
        1,
        0,
    )
    assert "in 1 of 2 rows the 'answer' does not fit the schema" in warnings[0]


def test_a_reference_that_is_not_json_is_named():
    scores, _, warnings = scored("json", [(BOOKING, BOOKING), ("{'a': 1}", BOOKING)])
    assert (scores.totals, "row 2" in warnings[0]) == ([1, None], True)
    with pytest.raises(InputError, match=r"row 1: 'Book'. Build it with data\.completion_template"):
        scored("json", [("Book", "")])
    with pytest.raises(InputError, match="no column 'label'"):
        scored("json", [(BOOKING, "")], column="label")


@pytest.mark.parametrize(
    ("labels", "right", "wrong"),
    [
        (
            ["positive", "negative"],
            [
                "positive",
                " Positive.",
                "**positive**",
                "The review is positive.",
                "<think>negative?</think>positive",
            ],
            ["", "positive or negative", "It is not positive.", "It isn't very positive", "positively"],
        ),
        (["spam", "not spam"], ["Spam!", "This is spam."], ["not spam", "This is not spam.", "spammer"]),
        (["not_spam", "spam"], ["not spam", "It is NOT_SPAM."], ["spam"]),
        (["B", "A", "C"], ["B", "(b)", "The answer is B.", "B) a cat"], ["A", "A or B", "a dog"]),
        ([1, 0, 10], ["1", "Label: 1."], ["10", "1.5", "0.1", "-1", "0 or 1"]),
        ([True, False], ["true", "True."], ["false", "not true"]),
        (["C++", "C"], ["c++", "It is C++."], ["C"]),
        (["积极", "消极"], ["积极", "这是积极的"], ["消极"]),
    ],
)
def test_choice_wants_the_label_and_no_other(labels, right, wrong):
    pairs = [(labels[0], answer) for answer in right + wrong] + [(label, "") for label in labels[1:]]
    totals = scored("choice", pairs)[0].totals
    assert dict(zip(right + wrong, totals, strict=False)) == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_choice_logs_each_label_and_checks_the_rows():
    _, metrics, _ = scored("choice", [("cat", "cat"), ("cat", "cat"), ("dog", "cat"), ("dog", "?")])
    names = ("accuracy", "rewards/choice/names_a_label", "rewards/choice/cat_f1", "rewards/choice/dog_f1")
    assert [metrics[name] for name in names] == [0.5, 0.75, 0.8, 0]
    assert scored("choice", [("cat", "cat or dog")], choices=["cat", "dog"])[0].totals == [0]
    with pytest.raises(InputError, match=r"row 1: 'answer' is 'cta'.*'choices'"):
        scored("choice", [("cta", "")], choices=["cat", "dog"])


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_a_template_around_the_answer_is_the_reference_of_json(method):
    data = {"train": [{"prompt": "Q", "answer": 42}], "completion_template": '{{"total": {answer}}}'}
    config = tiny.config(method=method, data=data, rewards=["json", "exact"])
    (row,) = load_rows(config.data, row_use(config), "train", tiny.Reporter())
    row = row.question or row
    suite = RewardSuite(config.rewards)
    scores = suite.score(Batch([Completion(row, '{"total": 42}'), Completion(row, "42")]))
    assert (scores.by_reward, suite.accuracy_reward(scores)) == ({"json": [1, 0], "exact": [0, 1]}, "exact")


def test_choice_knows_the_labels_that_only_training_rows_have():
    rows = [{"text": "Q", "label": "very good"}], [{"text": "R", "label": "good"}]
    data = {"train": rows[0], "eval": rows[1], "completion_template": "{label}"}
    with checked_inputs(tiny.config(method="sft", data=data, rewards=["choice"]), tiny.Reporter()) as inputs:
        assert inputs.code.rewards.score(Batch([Completion(inputs.questions[0], "very good")])).totals == [0]
