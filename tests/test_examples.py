"""The scripts in examples/ and the code in docs/extending.md, as they are, on a tiny model."""

import json
import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import tiny
import transformers
from plugin_runs import learned

import burnish

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(chatty_folder, tmp_path, monkeypatch):
    def run(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, chatty_folder()])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def test_grpo_by_hand_is_short_and_gives_the_weights_of_train(run, chatty_folder, tmp_path):
    def brevity(completion):
        return -len(completion)

    script = run("grpo_by_hand.py")
    result = burnish.train(
        {"model": chatty_folder(), "data": {"train": [{"prompt": prompt} for prompt in script["PROMPTS"]]}},
        rewards=[brevity],
        steps=8,
        prompts_per_step=2,
        group_size=4,
        max_new_tokens=24,
        optimizer={"lr": 1e-3},
    )
    assert tiny.relative_error(learned(tmp_path / "runs/grpo-by-hand"), learned(result.final)) < 1e-4
    assert len((EXAMPLES / "grpo_by_hand.py").read_text().splitlines()) < 40


def test_the_custom_loss_falls_on_held_out_pairs(run):
    result = run("custom_loss.py")["result"]
    assert result.after["loss"] < result.before["loss"]


def test_the_callback_stops_at_the_first_step_that_is_low_enough(run):
    result = run("callback.py")["result"]
    lines = (result.output / "metrics.jsonl").read_text().splitlines()
    smoothed = [json.loads(line)["smoothed_loss"] for line in lines]
    assert len(smoothed) == result.steps < 100
    assert smoothed[-1] < 0.75 * smoothed[0] <= min(smoothed[:-1])


def test_the_code_in_the_manual_runs(settings, chatty_folder, tmp_path, monkeypatch):
    """Its recipe is replaced by a tiny run, on a model that is already loaded."""
    page = (EXAMPLES.parent / "docs/extending.md").read_text()
    *plugins, loop, sft = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    model = transformers.AutoModelForCausalLM.from_pretrained(chatty_folder())
    train, results = partial(burnish.train, settings, steps=2), []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        burnish,
        "train",
        lambda _, **own: results.append(train(model=model, tokenizer=tiny.tokenizer(), **own)),
    )
    names = {"model": chatty_folder(), "batches": [["How many?", "Who?"]]}
    exec("\n".join([*plugins, loop]), names)
    for name, advantage in (("shortest_wins", {"bonus": 0.1}), ("RunningBaseline", {})):
        own = {"loss": names["sequence_level"], "advantage": {"use": names[name], **advantage}}
        results.append(train(output=name, **own))
    assert all(learned(folder).any() for folder in (tmp_path / "my-adapter", *(r.final for r in results)))
    with burnish.Learner(chatty_folder()) as learner:
        exec(sft, {"learner": learner})
    assert (len(results), learner.version) == (3, 1)


def test_the_tutorials_rows_are_made_from_the_benchmarks_files(tmp_path, monkeypatch):
    def request(*parts):
        return {"data": [{"text": text} | ({"entity": slot} if slot else {}) for text, slot in parts]}

    held_out, other = request(("Play  ", None), ("Toyan ", "artist")), request(("Play \ud83c\udf55", None))
    twice = request(("A", "artist"), (" or ", None), ("B", "artist"))
    (folder := tmp_path / "2017-06-custom-intent-engines/Play").mkdir(parents=True)
    for name, requests in (
        ("validate_Play", [held_out]),
        ("train_Play_full", [held_out, other, other, twice]),
    ):
        text = json.dumps({"Play": requests}, ensure_ascii=False)
        (folder / f"{name}.json").write_bytes(text.encode(errors="surrogatepass"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["snips_rows.py", "."])
    runpy.run_path(str(EXAMPLES / "snips_rows.py"), run_name="__main__")
    assert [json.loads((tmp_path / name).read_text()) for name in ("train.jsonl", "test.jsonl")] == [
        {"text": "Play \U0001f355", "intent": "Play", "slots": {}},
        {"text": "Play Toyan", "intent": "Play", "slots": {"artist": "Toyan"}},
    ]


def test_the_tutorials_config_trains_both_stages(chatty_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("snips.yaml").write_text(
        re.search("```yaml(.*?)```", (EXAMPLES.parent / "docs/tutorial.md").read_text(), re.S)[1]
    )
    rows = [{"text": f"Play {n}", "intent": "Play", "slots": {"track": str(n)}} for n in range(9)]
    Path("train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    small = {
        "data.eval_split": 2,
        "sft_first.steps": 11,
        "steps": 1,
        "prompts_per_step": 1,
        "max_new_tokens": 4,
    }
    result = burnish.train("snips.yaml", model=chatty_folder(), **small)
    answers = [
        json.loads(line)
        for line in burnish.evaluate(result.output, samples=0).answers.read_text().splitlines()
    ]
    assert [json.loads(row["reference"])["slots"]["track"] for row in answers] == [
        row["prompt"][-1] for row in answers
    ]
    assert len(answers) == 2 and "rewards/json/slots_f1" in result.after
