"""Measuring a task: rewards in SFT and DPO, any two models, each row's answers, and a resume."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import tiny
import yaml

import burnish
from burnish.config.load import split_stages
from burnish.data.held_out import load_data
from burnish.logs import progress
from burnish.methods.intervals import ratio_of
from burnish.rollout.builtin import BuiltInEngine
from burnish.training.earlier_stage import warn_of_earlier_overlap
from burnish.training.inputs import checked_inputs, row_use

ROWS = [{"prompt": f"{n} {word}", "completion": json.dumps({"a": word})} for n in range(20) for word in "xy"]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture(scope="module")
def taught(model_folder, tmp_path_factory):
    """An SFT config with a reward, and its run."""
    folder = tmp_path_factory.mktemp("taught")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    settings = {
        "method": "sft",
        "model": model_folder(),
        "data": {"train": "rows.jsonl", "eval_split": 12, "system_prompt": "JSON"},
        "output": "run",
        "rewards": ["json"],
        "max_new_tokens": 12,
        "lora": None,
        "steps": 40,
        "eval_every": 20,
        "batch_size": 8,
        "optimizer": {"lr": 1e-2},
        "device": "cpu",
    }
    (folder / "sft.yaml").write_text(yaml.safe_dump(settings))
    return folder / "sft.yaml", burnish.train(folder / "sft.yaml")


@pytest.fixture
def submitted(monkeypatch):
    """Counts the requests that reach the sampler. With `stop_after`, Ctrl-C comes once so many have ended."""

    class Counter:
        ended, stop_after = 0, None

    def submit(engine, requests, sampling, real=BuiltInEngine.submit):
        if Counter.stop_after is not None:
            real(engine, requests[: Counter.stop_after], sampling)
            raise KeyboardInterrupt
        Counter.ended += len(requests)
        return real(engine, requests, sampling)

    monkeypatch.setattr(BuiltInEngine, "submit", submit)
    return Counter


def test_the_interval_of_an_f1_covers_the_truth():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        wanted = rng.integers(1, 6, 80)
        hits = [rng.binomial(wanted, recall) for recall in (0.5, 0.8)]
        sides = [list(zip(2.0 * hit, 1.0 * hit + wanted, strict=True)) for hit in hits]
        both, alone = ratio_of(range(80), *sides), ratio_of(range(80), sides[1])
        covered.append([both.low < 1.6 / 1.8 - 1 / 1.5 < both.high, alone.low < 1.6 / 1.8 < alone.high])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.03)


def test_sft_is_measured_by_its_reward(taught, capsys):
    _, run = taught
    assert (run.before["rewards/json/parses"], run.after["rewards/json/parses"]) == (0, 1)
    assert lines(run.output / "metrics.jsonl")[-1]["eval_rewards/json/f1"] == run.after["rewards/json/f1"]
    result = burnish.evaluate(run.output)
    assert result.summary.startswith("The trained model is better: held-out reward 'json' went from 0.000")
    assert result.measures["json/exact_match"].after == run.after["rewards/json/exact_match"]
    assert result.measures["loss"].after == pytest.approx(run.after["loss"], rel=1e-4)
    answers = lines(result.answers)
    assert [row["reference"] for row in answers] == [json.dumps({"a": row["prompt"][-1]}) for row in answers]
    right = [row["after"]["completion"] == row["reference"] for row in answers]
    assert (len(answers), np.mean(right)) == (12, result.measures["json/exact_match"].after)
    assert "reference: " in capsys.readouterr().out
    (diagnosis,) = burnish.diagnose(run.output)
    assert (diagnosis.method, diagnosis.verdict) == ("sft", "learned")


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_without_rewards_a_few_answers_are_shown_and_rewards_can_be_added_later(supervised, capsys, method):
    supervised |= {"method": method, "steps": 1, "max_new_tokens": 4}
    supervised["data"]["eval_split"] = 5
    plain = burnish.train(supervised)
    assert (capsys.readouterr().out.count("\n  after: "), "reward" in plain.after) == (3, False)
    scored = burnish.train(supervised, rewards=[lambda completion, answer: float(answer.startswith("It is"))])
    assert (scored.before["reward"], scored.after["reward"], scored.after["loss"]) == (
        1,
        1,
        plain.after["loss"],
    )


def test_rewards_without_held_out_rows_are_not_passed_over_in_silence(supervised, capsys):
    burnish.train(supervised, steps=1, rewards=["exact"])
    assert "'rewards' only score answers to held-out rows, and there are none" in capsys.readouterr().out


def test_a_file_that_is_listed_twice_brings_no_training_row_into_the_evaluation(tmp_path):
    (tmp_path / "rows.json").write_text("".join(map(json.dumps, ROWS)))  # all on one line
    sources = [{"path": tmp_path / "rows.json", "prompt_template": f"{word} {{prompt}}"} for word in "AB"]
    config = tiny.config(method="sft", data={"train": sources, "eval_split": 7}, rewards=["json"])
    with checked_inputs(config, tiny.Reporter()) as inputs:
        assert [row.prompt for row in inputs.questions] == [row.prompt for row in inputs.eval_rows]
        assert len(inputs.questions) == 7


def test_rows_that_an_earlier_stage_trains_on_are_noticed(taught):
    config, run = taught
    rows = str(config.parent / "rows.jsonl")
    for changes, count in (
        ({"sft_first": {}}, None),
        ({"sft_first": {"data": {"train": rows}}}, 20),
        ({"sft_first": {"data": {"train": rows, "prompt_template": "Q: {prompt}"}}}, 20),
        ({"model": run.final}, 8),
    ):
        first, main = split_stages(tiny.config(data={"train": rows, "eval_split": 20}, **changes))
        held_out = load_data(main.data, row_use(main), tiny.Reporter())[1]
        notes = warn_of_earlier_overlap(main, first, held_out, lambda _: None)
        assert [f"trains on {count} of the 20 " in note for note in notes] == [True] * bool(count)


def test_a_model_that_was_never_trained_is_measured_alone(taught, model_folder, tmp_path, monkeypatch):
    config, run = taught
    monkeypatch.chdir(tmp_path)
    alone = burnish.evaluate(config)
    loss = alone.measures["loss"]
    assert (alone.verdict, loss.before, loss.change, alone.rows) == ("measured", None, None, 12)
    assert loss.low < loss.after == pytest.approx(run.before["loss"], rel=1e-4)
    assert (alone.answers.parent / "report.html").is_file()
    rows = [{"prompt": "1", "answer": "7"}]
    bare = burnish.evaluate(model_folder(), data={"eval": rows}, rewards=["exact"], max_new_tokens=3)
    assert (bare.measures["greedy accuracy"].after, bare.answers.parents[1]) == (0, tmp_path / "runs")
    replies = burnish.evaluate(model_folder(), data={"eval": ROWS[:2]}, rewards=["json"], max_new_tokens=3)
    assert [row["reference"] for row in lines(replies.answers)] == [row["completion"] for row in ROWS[:2]]
    with pytest.raises(burnish.InputError, match="not a Burnish run, and as a model it has no held-out rows"):
        burnish.evaluate("no-such-run")


def test_two_runs_meet_on_the_same_rows_and_each_is_prompted_as_it_was_trained(taught, tmp_path):
    config, run = taught
    data = {"system_prompt": None, "prompt_template": "Q: {prompt}", "eval_split": 2}
    other = burnish.train(config, output=tmp_path / "other", steps=1, eval_every=None, data=data).output
    own = burnish.evaluate(run.output)
    kept = (run.output / "comparison.json").read_bytes()
    result = burnish.evaluate(run.output, against=other)
    assert result.summary.startswith(f"{run.output} is better than {other}")
    assert result.measures["loss"].after == own.measures["loss"].after
    assert any(
        re.match(r"For .*other: 1\d of 12 held-out prompts also appear", note) for note in result.notes
    )
    assert (result.answers.parent.name, (run.output / "comparison.json").read_bytes()) == (
        "against-other",
        kept,
    )
    rows = [row for row in ROWS if row["prompt"] in {answer["prompt"] for answer in lines(own.answers)}]
    by_itself = burnish.evaluate(other, data={"eval": rows})
    assert result.measures["loss"].before == pytest.approx(by_itself.measures["loss"].after, rel=1e-5)
    exported = burnish.export(run.output, tmp_path / "export")
    same = burnish.evaluate(exported, against=run.output, output=tmp_path / "same")
    assert (same.verdict, same.measures["loss"].change) == ("unclear", pytest.approx(0, abs=1e-4))
    with pytest.raises(burnish.InputError, match="holds a run"):
        burnish.evaluate(run.output, against=other, output=other)


def test_an_evaluation_that_was_stopped_resumes(taught, submitted, monkeypatch, capsys):
    _, run = taught
    whole = burnish.evaluate(run.output)
    (run.output / "answer_cache.jsonl").unlink()
    submitted.stop_after = 5
    with pytest.raises(KeyboardInterrupt):
        burnish.evaluate(run.output)
    with (run.output / "answer_cache.jsonl").open("a") as file:
        file.write('\n["cut sho')
    submitted.stop_after, submitted.ended = None, 0
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    assert (burnish.evaluate(run.output).measures, submitted.ended) == (whole.measures, 2 * 12 - 5)
    assert re.search(r"Evaluating trained: \d+/48 answers, time left \d+m\d\ds", capsys.readouterr().out)
    rescored = burnish.evaluate(run.output, rewards=[lambda completion: 0.25])
    assert (rescored.measures["greedy reward"].after, submitted.ended) == (0.25, 2 * 12 - 5)


def test_episodes_are_played_again_unless_their_environment_has_changed(settings, chatty_folder, submitted):
    class Echo:
        said = "again"

        def reset(self):
            self.turns = 0
            return "go"

        def step(self, action):
            self.turns += 1
            return Echo.said, float(len(action)), self.turns == 3

    given = {"environment": Echo, "data": {"eval": [{"prompt": str(n)} for n in range(3)]}}
    settings |= {"model": chatty_folder(), "rewards": [], "max_new_tokens": 60, "steps": 1}
    run = burnish.train(settings, environment=Echo).output
    first = burnish.evaluate(run, samples=2, **given)
    submitted.ended = 0
    assert (burnish.evaluate(run, samples=2, **given).measures, submitted.ended) == (first.measures, 0)
    Echo.said = "otherwise"
    changed = burnish.evaluate(run, samples=2, **given)
    (run / "answer_cache.jsonl").unlink()
    assert first.measures != changed.measures == burnish.evaluate(run, samples=2, **given).measures


def test_a_model_in_ollama_is_asked_through_its_api(taught, monkeypatch, tmp_path):
    asked = []

    class Ollama(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply({"models": [{"name": "mine:latest", "digest": "1"}]})

        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            content = json.dumps({"a": asked[-1]["messages"][-1]["content"][-1]})
            self.reply({"message": {"content": content}, "eval_count": 6, "done_reason": "stop"})

        def reply(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_): ...

    config, run = taught
    with HTTPServer(("127.0.0.1", 0), Ollama) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.server_port}")
        result = burnish.evaluate("ollama:mine", against=run.output, output=tmp_path)
        burnish.evaluate(config, model="ollama:mine", output=tmp_path)
        with pytest.raises(burnish.InputError, match="Ollama has no model 'other'"):
            burnish.evaluate(run.output, against="ollama:other")
        server.shutdown()
    assert (result.measures["json/f1"].after, "loss" in result.measures, len(asked)) == (1, False, 12)
    assert (asked[0]["messages"][0]["content"], asked[0]["options"]) == (
        "JSON",
        {"temperature": 0, "num_predict": 12},
    )
    with pytest.raises(burnish.RunFailed, match="ollama serve"):
        burnish.evaluate(run.output, against="ollama:mine")
