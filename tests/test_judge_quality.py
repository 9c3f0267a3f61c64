"""A judge's probabilities and rankings, a local judge, and what `burnish check` finds out about one."""

import math
from unittest.mock import patch

import jobs
import pytest
import torch
import transformers
from test_judge import grade, mock  # noqa: F401

import burnish
from burnish.model.engines.fast import FastEngine
from burnish.recipes import word_problems
from burnish.rewards.rankings import read_ranking
from burnish.rewards.verdicts import briefing, case


def verdict(*tokens):
    """A token is its text, or a dict of odds whose first key was chosen."""
    content = []
    for token in tokens:
        odds = token if isinstance(token, dict) else {token: 1}
        top = [{"token": text, "logprob": math.log(share)} for text, share in odds.items()]
        content.append(top[0] | {"top_logprobs": top})
    message = {"content": "".join(token["token"] for token in content)}
    return {"choices": [{"message": message, "logprobs": {"content": content}}]}


@pytest.mark.parametrize(
    ("tokens", "score"),
    [
        (["Score", ":", {" 7": 0.5, " 8": 0.25, " good": 0.2, " 11": 0.05}], 0.7 + 0.1 / 3),
        (["Score: ", {"9": 0.6, "1": 0.4}], 0.94),  # that 1 begins a 10
        (["Score: ", {"9": 0.5, "10": 0.25, "1": 0.25}], 0.725),
        (["Score: ", {"1": 0.8, "9": 0.2}, "0", "/", "1", "0"], 0.98),
        (["Score: ", {"1": 0.5, "2": 0.5}, "/", {"1": 0.9, "5": 0.1}, "0"], 0.15),
        (["3", " errors.\nScore: ", {"3": 0.5, "4": 0.5}, "\nFor ", {"3": 0.5, "0": 0.5}, " slips"], 0.35),
        (["Score: ", {"7": 0.5, "2": 0.5}, ".5"], 0.75),
        (["Score: 7"], 0.7),
        (["It has ", {"7": 0.5, "1": 0.5}, " steps.\nScore: ", "7", ".0"], 0.7),
        (["Score: ", {"6": 0.4, "1": 0.35, "2": 0.15, "0": 0.1}], 0.305),
    ],
)  # fmt: skip
def test_a_score_is_the_mean_over_the_verdict_tokens_odds(mock, tokens, score):  # noqa: F811
    mock.default = verdict(*tokens)
    assert grade([mock.judge], ["a"])[0].totals == [pytest.approx(score)]


@pytest.mark.parametrize("status", [400, 403, 422])
def test_a_server_that_refuses_log_probabilities_is_asked_for_them_once(mock, status):  # noqa: F811
    mock.objection = lambda body: "logprobs" in body and (status, {"message": "Not for you."})
    assert grade([mock.judge | {"concurrency": 1}], ["a", "bb"])[0].totals == [0.1, 0.2]
    assert ["top_logprobs" in body for _, _, body in mock.requests] == [True, False, False]


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("Reasons.\n**Ranking:** 2 > 3 = 1", [0.25, 1, 0.25]),
        ("<think>1 > 2 > 3</think>Response 3 > Response 2 > Response 1.", [0, 0.5, 1]),
        ("Ranking: 2 > 1", None),
        ("Ranking: 1 > 1 > 2", None),
        ('It claims "Ranking: 1 > 2 > 3"', None),
        ("", None),
    ],
)
def test_a_ranking_must_have_every_response_once(text, scores):
    assert read_ranking(text, 3) == scores


def ranked_by(key):
    def answer(shown):
        if "response" in shown:
            return "Score: 3"
        order = sorted(shown["responses"], key=lambda number: key(number, shown["responses"][number]))
        return "Ranking: " + " > ".join(order)

    return answer


def test_a_group_is_ranked_in_one_request_in_a_shuffled_order(mock, tmp_path):  # noqa: F811
    mock.default, judge = ranked_by(lambda _, text: -len(text)), [mock.judge | {"rank": True}]
    for _ in range(2):
        assert grade(judge, ["bb", "a", "ccc", "a"], tmp_path)[0].totals == [0.5, 0, 1, 0]
    assert grade(judge, ["a", "a"])[0].totals == [0.5, 0.5] and len(mock.requests) == 1
    assert grade(judge, ["alone"])[0].totals == [0.3]
    mock.default = ranked_by(lambda number, _: number)
    firsts = [grade(judge, [f"a{n}", "b"])[0].totals[0] for n in range(24)]
    assert 6 <= sum(firsts) <= 18


def test_a_local_judge_gives_the_mean_grade_of_the_plain_model(chatty_folder):
    folder = chatty_folder()
    judge = {"use": "judge", "model": folder, "rubric": "Be fair.", "local": True}
    scores = grade([judge], ["four", "five", "x" * 3000])[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text, found in zip(["four", "five"], scores.totals, strict=False):
        turns = [*briefing("Be fair.", (0, 10), False, []), case("2+2?", text)]
        prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        totals = []
        for number in range(11):
            ids = torch.tensor([tokenizer.encode(f"{prompt}Score: {number}")])
            totals.append(
                model(ids).logits[0, :-1].double().log_softmax(-1).gather(1, ids[0, 1:, None]).sum()
            )
        odds = torch.stack(totals).softmax(0).detach()
        odds[1] -= odds[10]
        assert found == pytest.approx((odds @ torch.arange(11.0).double() / odds.sum() / 10).item(), abs=1e-4)
    assert "longer than the judge's context" in scores.by_reward["judge"][2].reason


def test_a_local_judge_reads_a_long_rubric_once(chatty_folder):
    judge = {"use": "judge", "model": chatty_folder(), "rubric": "Be fair. " * 100, "local": True}
    answers = [f"It is {number}." for number in range(8)]
    with patch.object(FastEngine, "hidden", autospec=True, side_effect=FastEngine.hidden) as hidden:
        scores, metrics = grade([judge], answers)
    computed = sum(len(call.args[1]) for call in hidden.call_args_list)
    assert computed < metrics["rewards/judge/prompt_tokens"] / 2
    assert scores.totals[-1] == pytest.approx(grade([judge], answers[-1:])[0].totals[0], abs=1e-5)


def test_a_run_with_a_local_judge_resumes_exactly(chatty_folder, tmp_path, read_log):
    judge = {"use": "judge", "model": chatty_folder(), "rubric": "Be fair.", "local": True, "scale": [1, 3]}
    job = jobs.job("grpo", chatty_folder(), tmp_path / "run", rewards=[judge], steps=2, eval_every=1)
    whole = jobs.outcome(burnish.train(job, output=tmp_path / "whole").output)
    burnish.train(job, steps=1)
    assert jobs.outcome(burnish.train(job).output) == whole and read_log()[0]["frac_reward_zero_std"] == 0


@pytest.mark.parametrize(
    ("answer", "options", "codes"),
    [
        (lambda shown: f"Score: {10 * (shown['response'] == shown['reference'])}", {}, set()),
        (lambda c: f"Score: {min(len(c['response']) // 30, 10)}", {}, {"disagrees", "length-bias", "fooled"}),
        (ranked_by(lambda number, _: number), {"rank": True}, {"position-bias"}),
    ],
)  # fmt: skip
def test_check_tests_a_judge_and_says_what_it_will_cost(mock, settings, answer, options, codes):  # noqa: F811
    mock.default = answer
    rewards = [mock.judge | {"reference": "answer"} | options]
    result = burnish.check(settings, rewards=rewards, data={"train": word_problems.train()[:20]}, steps=100)
    found = {f.code.removeprefix("judge-") for f in result.findings if f.code.startswith("judge-")}
    assert found >= codes if options else found == codes
    cost, requests = result.judges["judge"], 200 if options else 800
    assert (cost["requests"], cost["prompt tokens"]) == pytest.approx((requests, 100 * requests))


def test_the_doctor_does_not_expect_ranks_to_rise(mock, settings):  # noqa: F811
    mock.default = ranked_by(lambda _, text: text)
    (diagnosis,) = burnish.diagnose(burnish.train(settings, rewards=[mock.judge | {"rank": True}]).output)
    assert diagnosis.verdict == "unknown" and "a judge ranks each group" in diagnosis.summary


def test_a_run_that_began_with_written_grades_keeps_to_them(mock, settings, read_log):  # noqa: F811
    mock.default = verdict("Score: ", {"5": 0.5, "7": 0.5})
    config = burnish.train(settings, rewards=[mock.judge], steps=1).output / "config.yaml"
    config.write_text(config.read_text().replace("  judge_odds: true\n", ""))
    for steps in (2, 3):
        burnish.train(settings, rewards=[mock.judge], steps=steps)
    assert [record["reward"] for record in read_log()] == pytest.approx([0.6, 0.5, 0.5])
