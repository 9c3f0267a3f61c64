"""Which reward is the task's, which columns go unread, and rewards that take too long."""

import asyncio
import json
import signal
import threading
from contextlib import closing

import pytest
import tiny

from burnish import InputError
from burnish.data.row import Row
from burnish.data.rows import load_rows
from burnish.logs.display import Display
from burnish.recipes.word_problems import correct, finishes
from burnish.rewards import slow
from burnish.rewards.base import Batch, Completion, Failure
from burnish.rewards.suite import RewardSuite
from burnish.training.inputs import row_use

ROW = Row("data.jsonl, line 1", "2+2?", {"prompt": "2+2?", "answer": "4"})
ANYTHING = {"use": "regex", "pattern": "."}


def make(rewards, **options):
    return closing(RewardSuite(tiny.config(rewards=rewards).rewards, **options))


def batch_of(*texts):
    return Batch([Completion(ROW, text) for text in texts])


def valid_json(completions, **kwargs):
    return [1] * len(completions)


def overlap(completion, answer):
    return 0.5


def is_four(completion):
    return completion == "4"


@pytest.mark.parametrize(
    ("rewards", "task", "accuracy", "deciding"),
    [
        ([valid_json, correct, overlap], None, None, None),
        ([valid_json, correct, overlap], "correct", 0.25, "correct"),
        ([valid_json, correct, overlap], "overlap", None, "overlap"),
        ([valid_json, is_four], None, None, None),
        ([valid_json, overlap], None, None, None),
        ([valid_json, {"use": correct, "weight": 0}], None, None, "valid_json"),
        ([valid_json, finishes, correct], None, 0.25, None),
        ([valid_json, ANYTHING, "exact"], None, 0.25, "exact"),
        (["exact", "exact"], None, 0.25, None),
        ([ANYTHING, is_four], None, 0.25, None),
        ([is_four], None, 0.25, "is_four"),
        ([{"use": is_four, "weight": -1}], None, None, None),
        ([ANYTHING], None, None, "regex"),
        (["json_schema", overlap], "json_schema", None, "json_schema"),
    ],
)
def test_only_a_reward_for_right_answers_is_accuracy(rewards, task, accuracy, deciding):
    with make(rewards, task=task) as suite:
        suite.check([ROW])
        metrics = suite.held_out_metrics(suite.score(batch_of("4", "5", "6", "7")))
    assert (metrics.get("accuracy"), suite.deciding) == (accuracy, deciding)


def test_the_tasks_reward_must_exist():
    with pytest.raises(InputError, match=r"task_reward is 'corect'.*Did you mean 'correct'"):
        make([valid_json, correct], task="corect")
    with pytest.raises(InputError, match="weight is negative"):
        make([{"use": valid_json, "weight": -1}, correct], task="valid_json")
    warnings = []
    suite = RewardSuite([], tiny.config(environment="sysadmin").environment, "sucess", warn=warnings.append)
    suite.expect(["success"])
    for _ in range(2):
        suite.combine([], {})
    assert warnings == ["task_reward is 'sucess', which no episode has returned yet. Did you mean 'success'?"]
    with pytest.raises(InputError, match="Did you mean 'success'"):
        suite.require_task()


@pytest.mark.parametrize(
    ("rewards", "template", "unread"),
    [
        (["exact"], None, "passage"),
        (["exact"], "{passage} {prompt}", None),
        ([ANYTHING], None, "answer, passage"),
        ([{"use": "exact", "column": "passage"}], None, "answer"),
        (["exact", {"use": "judge", "model": "m", "rubric": "r", "reference": "passage"}], None, None),
        (["exact", lambda completion, passage=None: 1], None, None),
        (["exact", {"use": lambda completion, passage: 1, "passage": "mine"}], None, "passage"),
        (["exact", valid_json], None, "passage"),
        ([lambda completions, **kwargs: [kwargs.get(key) for key in completions]], None, None),
    ],
)
def test_a_column_that_nothing_reads_is_named(tmp_path, rewards, template, unread):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "2+3?", "answer": "5", "passage": "Add."}))
    config = tiny.config(
        rewards=rewards, data={"train": tmp_path / "rows.jsonl", "prompt_template": template}
    )
    with make(rewards) as suite:
        warnings = suite.check(load_rows(config.data, row_use(config), "train", Display("none")))
    assert [warning.split(".")[0] for warning in warnings] == [f"Not used: {unread}"] * bool(unread)


@pytest.mark.parametrize(
    ("columns", "advice"),
    [
        (["answer"], "To grade against answer, use a reward that reads it."),
        (["answer", "solution"], "To grade against answer or solution, use a reward that reads it."),
        (["passage"], "To show one to the model, put it in data.prompt_template."),
        (["answer", "passage"], "reads it. To show passage to the model, put it in data.prompt_template."),
    ],
)
def test_nobody_is_told_to_put_the_answer_in_the_prompt(columns, advice):
    config = tiny.config(data={"train": [{"prompt": "2+3?"} | dict.fromkeys(columns, "5")]})
    with make([ANYTHING]) as suite:
        (warning,) = suite.check(load_rows(config.data, row_use(config), "train", Display("none")))
    assert warning.endswith(advice)


class Level:
    def reset(self, level): ...

    def step(self, action): ...


@pytest.mark.parametrize(
    "environment", [Level, {"use": "openenv", "url": "http://127.0.0.1", "columns": ["level"]}]
)
def test_a_column_that_an_environment_does_not_take_is_named(environment):
    config = tiny.config(
        environment=environment, data={"train": [{"prompt": "Go.", "level": 2, "hint": "Left."}]}
    )
    (warning,) = RewardSuite([], config.environment).check(
        load_rows(config.data, row_use(config), "train", Display("none"))
    )
    assert warning.startswith("Not used: hint.")


@pytest.fixture
def never():
    """Set when the test ends, so that no thread is left waiting."""
    yield (event := threading.Event())
    event.set()


@pytest.mark.parametrize("kind", ["waits", "loops", "awaits", "blocks", "batch", "async_batch"])
def test_a_call_that_never_returns_is_unscored_and_counted(never, kind):
    def waits(completion):
        return completion != "hang" or never.wait()

    def loops(completion):
        while completion == "hang" and not never.is_set():
            pass
        return 1

    async def awaits(completion):
        return completion != "hang" or await asyncio.Event().wait()

    last_has_begun = threading.Event()

    async def blocks(completion):
        if completion == "b":
            last_has_begun.set()
        while completion == "hang" and not last_has_begun.is_set():
            await asyncio.sleep(0.01)
        return waits(completion)

    def batch(completions):
        return list(map(waits, completions))

    async def async_batch(completions):
        return [await awaits(completion) for completion in completions]

    with make([locals()[kind]], timeout=1.5) as suite:
        scores = suite.score(first := batch_of("a", "hang", "b"))
        assert suite.score(batch_of("a", "b")).totals == [1, 1]
    expected = [None] * 3 if "batch" in kind else [1, None, 1]
    assert (scores.totals, first.counts) == (expected, {f"rewards/{kind}/timeouts": expected.count(None)})
    assert scores.by_reward[kind][1] == Failure("it did not return within reward_timeout=1.5 seconds")


def test_a_function_keeps_its_own_timeout_and_without_ours_its_signals():
    def own(completion, timeout):
        return timeout

    def alarmed(completion):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return 1

    with make([{"use": own, "timeout": 7}], timeout=30) as limited, make([alarmed]) as unlimited:
        assert [suite.score(batch_of("a")).totals for suite in (limited, unlimited)] == [[7], [1]]


def test_a_slow_reward_is_named_while_it_runs(monkeypatch):
    monkeypatch.setattr(slow, "_PATIENCE", 0.05)
    warned, warnings = threading.Event(), []

    def stuck(completion):
        return warned.wait(30)

    with make([stuck], warn=lambda message: (warnings.append(message), warned.set())) as suite:
        assert suite.score(batch_of("a")).totals == [1]
    assert "'stuck' is still scoring" in warnings[0] and "reward_timeout" in warnings[0]


@pytest.mark.parametrize("kind", ["raises", "awaits", "hangs"])
def test_a_batch_function_that_fails_on_one_row_scores_the_others(never, kind):
    def raises(completions, answer, log_metric, log_extra):
        log_metric("size", len(completions))
        if kind == "hangs" and "x" in answer:
            never.wait()
        log_extra("gold", numbers := list(map(int, answer)))
        return numbers

    async def awaits(completions, answer, log_metric, log_extra):
        return raises(completions, answer, log_metric, log_extra)

    rows = [Row(f"line {gold}", "?", {"answer": gold}) for gold in "1x3"]
    with make([awaits if kind == "awaits" else raises], timeout=1.5 if kind == "hangs" else None) as suite:
        suite.check(rows)
        scores = suite.score(batch := Batch([Completion(row, text) for row in rows for text in "ab"]))
    assert scores.totals == batch.extras["gold"] == [1, 1, None, None, 3, 3]
    assert (len(scores.failures(*suite.names)), batch.metrics) == (2, {"size": [2, 2, 2]})
