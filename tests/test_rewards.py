import asyncio
import json
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import tiny
import torch

from burnish import InputError
from burnish.data.row import Row
from burnish.recipes import word_problems
from burnish.rewards.base import Batch, Completion, Failure, TrainerState
from burnish.rewards.math_reward import Math
from burnish.rewards.suite import RewardSuite

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]


def row(prompt="2+2?", **columns):
    return Row("data.jsonl, line 3", prompt, {"prompt": prompt, **columns})


def score(rewards, texts, on=None, **fields):
    on = on or row(answer="4")
    with closing(RewardSuite(tiny.config(rewards=rewards).rewards)) as suite:
        suite.check([on])
        return suite.score(
            Batch([Completion(on, text, **fields) for text in texts], TrainerState(global_step=7))
        )


@pytest.mark.parametrize("prompt", ["2+2?", CHAT], ids=["plain", "chat"])
def test_a_function_gets_only_what_it_declares(prompt):
    seen = {}

    def single(completion, prompt, finished, answer, level="easy"):
        seen["single"] = completion, prompt, finished, answer, level
        return 1

    def batch(completions, answer):
        seen["batch"] = completions, answer
        return [1]

    def like_trl(prompts, **kwargs):
        seen["trl"] = prompts, kwargs["trainer_state"].global_step, set(kwargs)
        return [1]

    score([single, batch, like_trl], ["four"], row(prompt, answer="4", topic="sums"), finished=False)
    assert seen["single"] == ("four", "2+2?", False, "4", "easy")
    assert seen["batch"] == (
        ["four"] if prompt != CHAT else [[{"role": "assistant", "content": "four"}]],
        ["4"],
    )
    offered = {"completions", "completion_ids", "answer", "topic", "trainer_state", "log_metric", "log_extra"}
    assert seen["trl"] == ([prompt], 7, offered)


def test_the_total_is_the_weighted_sum_and_names_never_merge():
    def longer(completion, than):
        return len(completion) > than

    rewards = [{"use": longer, "than": 1, "weight": 2}, {"use": partial(longer, than=3), "weight": -0.5}]
    scores = score(rewards, ["a", "abc", "abcde"])
    assert scores.by_reward == {"longer": [0, 1, 1], "longer_2": [0, 0, 1]}
    assert scores.totals == [0, 2, 1.5]
    assert scores.metrics()["reward"] == pytest.approx(3.5 / 3)


def test_none_and_an_exception_are_never_zero():
    def picky(completion):
        return None if completion == "skip" else 1 / len(completion)

    def always(completion):
        return -1

    alone = score([picky], ["ab", "skip", ""])
    assert alone.totals == [0.5, None, None]
    assert "ZeroDivisionError" in alone.failures("picky")[0].reason
    assert "test_rewards.py, line" in alone.failures("picky")[0].reason
    assert alone.metrics() == {
        "reward": 0.5,
        "frac_unscored": pytest.approx(2 / 3),
        "rewards/picky/mean": 0.5,
        "rewards/picky/std": None,
        "rewards/picky/failures": 1,
    }
    assert score([picky, always], ["ab", "skip", ""]).totals == [-0.5, -1, None]
    assert score([picky, {"use": always, "weight": 0}], ["skip"]).totals == [None]
    assert score([{"use": picky, "weight": 0}, always], [""]).totals == [-1]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (1.0, r"returned 1 value \(1.0\) for 4 completions"),
        ([1, 2, 3], "returned 3 values for 4 completions"),
        (None, r"returned 1 value \(None\) for 4"),
        ("good", r"returned 1 value \('good'\) for 4"),
        ([1, 2, 3, math.inf], "returned inf for a completion of data.jsonl, line 3"),
        ([1, 2, 3, math.nan], "returned nan"),
        ([1, 2, 3, "1"], "returned '1'"),
        ([[1, 2]] * 4, r"returned \[1, 2\]"),
        ([np.ones(2)] * 4, "returned array"),
    ],
)
def test_nonsense_is_an_error_that_names_the_function(result, message):
    def judge(completions):
        return result

    with pytest.raises(InputError, match=f"The reward 'judge' {message}"):
        score([judge], list("abcd"))


@pytest.mark.parametrize(
    "result", [np.array([1, 0]), torch.tensor([1.0, 0]), (True, False), [np.True_, torch.tensor(0)]]
)
def test_numbers_of_any_kind_are_accepted(result):
    assert score([lambda completions: result], ["a", "b"]).totals == [1, 0]


def test_async_functions_run_together_even_inside_a_running_loop():
    barrier = asyncio.Barrier(3)

    async def single(completion):
        await asyncio.wait_for(barrier.wait(), 10)
        return 1 / len(completion)

    async def batch(completions):
        return [10] * len(completions)

    async def notebook():
        return score([single, batch], ["a", "ab", ""])

    assert asyncio.run(notebook()).totals == [11, 10.5, None]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completion, answers: 1, "line 3 has no column 'answers'.*Did you mean 'answer'"),
        (lambda text, answer: 1, "never sees the completion"),
        ({"use": lambda completion, limit=1: 1, "limt": 2}, "no option 'limt'. Did you mean 'limit'"),
        ("maths", "no built-in reward 'maths'. Did you mean 'math'"),
        ({"use": "math", "column": "gold"}, "no column 'gold'"),
        ({"use": "math", "timeout": "soon"}, "option 'timeout'"),
        ({"use": "exact", "colum": "a"}, "Did you mean 'column'"),
        ("regex", "option 'pattern'"),
        ({"use": "regex", "pattern": "("}, "bad pattern"),
        ("nowhere.py:brief", "nowhere.py does not exist"),
        ("burnish.recipes.word_problems:corect", "Did you mean 'correct'"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_up_front(reward, message):
    with pytest.raises(InputError, match=message):
        score([reward], [])


def test_a_reward_file_can_import_its_neighbour_and_its_faults_are_located(tmp_path):
    (tmp_path / "neighbour.py").write_text("POINTS = 3\n")
    path = tmp_path / "rewards.py"
    path.write_text("from neighbour import POINTS\ndef brief(completion):\n    return POINTS\n")
    assert score([f"{path}:brief"], ["a"]).totals == [3]
    path.write_text("x = 1\ny = missing\n")
    with pytest.raises(InputError, match=r"NameError.*rewards.py, line 2"):
        score([f"{path}:brief"], ["a"])


def test_a_reward_sees_the_prefilled_start_of_the_turn():
    thinks = {"use": "regex", "pattern": "<think>.+</think>.+", "full": True}
    assert score([thinks], ["hm\n</think>4", "4"], prefill="<think>\n").totals == [1, 0]


def test_async_rewards_can_share_a_semaphore_across_rewards_and_runs():
    limit = asyncio.Semaphore(1)

    async def queued(completion):
        async with limit:
            await asyncio.sleep(0.001)
        return 1

    for _ in range(2):
        assert score([queued, queued], list("abc")).totals == [2, 2, 2]


def test_exact():
    assert score(["exact"], [" 4\n", "14", "4."]).totals == [1, 0, 0]
    assert score(["exact"], ["72"], row(answer="48 + 24\n#### 72")).totals == [1]
    assert score(["exact"], ["72"], row(answer=72.0)).totals == [1]
    tagged = {"use": "exact", "extract": "<a>(.*?)</a>", "ignore_case": True}
    texts = ["<a>Rome</a> no, <a> new  york</a>", "New York"]
    assert score([tagged], texts, row(answer="New York")).totals == [1, 0]


@pytest.fixture(scope="module")
def grader():
    with closing(Math(timeout=30)) as reward:
        reward.name = "math"
        yield reward


def grade(grader, answer, *texts):
    return grader.score(Batch([Completion(row(answer=answer), text) for text in texts]))


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("2", "2", "22"),
        (72, "48 + 24 = 72 clips.", "It is 7."),
        ("48/2 = <<48/2=24>>24\n#### 72", "The answer is 72", "24"),
        ("#### 1,080", "She pays $1080.", "80"),
        ("#### 1,450,000", "1450000", "450"),
        (-0.5, r"$-\frac{1}{2}$", "0.5"),
        (0, "0", ""),
        (r"2\sqrt{3}", r"\boxed{\sqrt{12}}", r"\boxed{2}"),
        (r"3\pi", r"\boxed{3\pi}", "3"),
        ("1<x<2", r"\boxed{(1,2)}", r"\boxed{(1,3)}"),
        ("2", r"\boxed{1} no wait \boxed{2}", r"\boxed{2} no wait \boxed{1}"),
        (
            "2",
            r"The final answer is $\boxed{1}$. I hope it is correct. No, $\boxed{2}$",
            r"The final answer is $\boxed{2}$. I hope it is correct. No, $\boxed{1}$",
        ),
        ("1, 2", r"$\boxed{2}$ and $\boxed{1}$", r"\boxed{2}"),
        (r"So we get $\boxed{5}$ in the end.", "5", "4"),
    ],
)
def test_math(grader, answer, right, wrong):
    assert grade(grader, answer, right, wrong) == [1, 0]


def test_each_math_500_reference_passes_against_itself_and_its_solution(shared):
    problems = [json.loads(line) for line in (shared / "data/math/math500.jsonl").read_text().splitlines()]
    with closing(Math(timeout=30)) as reward:
        assert reward.check([row(answer=problem["answer"]) for problem in problems]) == []
        wrong = [
            problem["answer"]
            for problem in problems
            if grade(reward, problem["answer"], f"\\boxed{{{problem['answer']}}}", problem["solution"])
            != [1, 1]
        ]
    assert (len(problems), wrong) == (500, [])


def test_math_works_from_any_thread(grader):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grade, grader, "2", "2").result() == [1]


def test_a_power_tower_is_killed_and_wrong_and_the_rest_are_graded():
    texts = ["4", "5", "so 4", r"\boxed{9^{9^{9^{9}}}}", "4.0", "3", "$4$", "no"]
    batch = Batch([Completion(row(answer="4"), text) for text in texts])
    with closing(Math(timeout=5)) as grader:
        grader.name = "math"
        assert grader.score(batch) == [1, 0, 1, 0, 1, 0, 1, 0]
    assert batch.counts == {"rewards/math/timeouts": 1}


def test_a_grader_that_dies_is_a_failure_and_is_replaced(grader):
    grade(grader, "4", "4")
    os.kill(grader._grader._pool.submit(os.getpid).result(), signal.SIGKILL)
    assert grade(grader, "4", "4", "it is 4") == [Failure("the grading process died"), 1]


def test_math_never_runs_a_completion(grader, tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    assert (
        grade(grader, "4", code, rf"\boxed{{{code}}}", rf"$\text{{{code}}}$", f"The answer is 1+{code}")[0]
        == 0
    )
    assert not (tmp_path / "ran").exists()


def test_a_reference_that_is_not_mathematics_is_reported_and_left_unscored(grader):
    rows = [row(answer=answer) for answer in ("6", "see above", None, r"\text{Evelyn}")]
    (warning,) = grader.check(rows)
    assert "2 of 4 rows" in warning
    assert "see above" in warning
    assert grader.score(Batch([Completion(r, "7") for r in rows])) == [0, None, None, 0]
    with pytest.raises(InputError, match="1 of 1 rows"):
        grader.check(rows[1:2])


def test_every_gsm8k_reference_is_usable_and_accepts_its_own_answer(grader, shared):
    rows = [row(**json.loads(line)) for line in (shared / "data/gsm8k/test.jsonl").read_text().splitlines()]
    assert grader.check(rows) == []
    batch = Batch([Completion(r, f"The answer is {r.columns['answer'].split()[-1]}.") for r in rows])
    assert set(grader.score(batch)) == {1}


def test_the_quickstart_task():
    def sums(rows):
        numbers = [
            sorted(int(w) for w in r["question"].replace(".", " ").split() if w.isdigit()) for r in rows
        ]
        assert all(int(r["answer"]) in (a + b, b - a, a * b) for r, (a, b) in zip(rows, numbers, strict=True))
        return {
            (*pair, r["answer"], "box" in r["question"] or "bag" in r["question"])
            for r, pair in zip(rows, numbers, strict=True)
        }

    assert not sums(word_problems.train()) & sums(word_problems.held_out())
    assert word_problems.correct("3 + 4 = 7.", "7", finished=True)
    assert not word_problems.correct("3 + 4 = 7", "7", finished=False)
    assert not any(word_problems.correct(text, "7", True) for text in ("7 or 8", "17", "7.5", "-7", ""))
