"""KTO, from labelled rows to a verdict."""

import json

import jobs
import pytest
import trl
from datasets import Dataset
from test_supervised_parity import adapter, base, compare, run_trl  # noqa: F401

import burnish
from burnish import InputError
from burnish.config.load import load_config
from burnish.data.order import Batches
from burnish.data.rows import load_rows
from burnish.data.tally import Silent
from burnish.recipes import word_problems
from burnish.training.inputs import row_use

ROWS = [
    {"prompt": "How many apples?", "completion": " There are 7 apples in total.", "label": True},
    {"prompt": "Ana has 3 books.", "completion": " 9", "label": False},
    {"prompt": "And then?", "completion": " She buys 4.", "label": True},
    {"prompt": "Leo buys 7 apples on Monday.", "completion": " How many books?", "label": False},
    {"prompt": "7", "completion": " That is 7.", "label": True},
]
KEYS = ["loss", "grad_norm", "kl", "entropy", "rewards/margins"]
KEYS += [f"{kind}/{side}" for kind in ("rewards", "logps") for side in ("chosen", "rejected")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "lora"),
    [({"desirable_weight": 4.0, "beta": 0.3}, True), ({}, False), ({"loss": "apo_zero_unpaired"}, True)],
)
def test_it_matches_trl_however_the_batch_is_cut(base, adapter, tmp_path, monkeypatch, settings, lora):  # noqa: F811
    monkeypatch.setattr(Batches, "_draw", lambda self, number: self._streams[0]._item(number % len(ROWS)))
    monkeypatch.setattr(Dataset, "shuffle", lambda self, seed: self)  # the KL depends on the rows' order
    theirs = {key.replace("loss", "loss_type"): value for key, value in settings.items()}
    start = adapter if lora else None
    expected = run_trl((trl.KTOTrainer, trl.KTOConfig), base, start, ROWS, tmp_path, **theirs)
    assert "desirable_weight" not in settings or expected[1][-1]["kl"] > 0.01
    settings = settings | {"method": "kto"} | ({} if lora else {"lora": None})
    compare(expected, str(start or base), ROWS, tmp_path, settings, KEYS)


@pytest.fixture
def job(model_folder, tmp_path):
    rows = [
        {"prompt": row["question"], "completion": "Yes." if n % 2 else "How many books?", "label": n % 2 == 1}
        for n, row in enumerate(word_problems.train()[:60])
    ]
    return jobs.job(
        "kto", model_folder(), tmp_path / "run", data={"train": rows, "eval_split": 20}, batch_size=5
    )


def test_it_learns_and_is_checked_evaluated_and_diagnosed(job):
    assert "[[" in burnish.check(job).example
    run = burnish.train(job, steps=12, optimizer={"lr": 1e-2}, rewards=["exact"], eval_every=None).output
    assert {row["reference"] for row in json.loads((run / "eval.json").read_text())["after"]["answers"]} == {
        "Yes."
    }
    result = burnish.evaluate(run, rewards=[], data=job["data"])
    held_out = json.loads((run / "eval.json").read_text())["after"]["metrics"]
    assert result.verdict == "better"
    assert result.measures["margin"].after == pytest.approx(held_out["rewards/margins"], rel=1e-3)
    flipped = [row | {"label": not row["label"]} for row in job["data"]["train"]]
    assert burnish.evaluate(run, rewards=[], data={"eval": flipped, "eval_split": None}).verdict == "worse"
    (diagnosis,) = burnish.diagnose(run)
    assert diagnosis.method == "kto"
    assert "reference-mismatch" not in {finding.code for finding in diagnosis.findings}


def test_a_resume_is_exact(job, tmp_path):
    whole = jobs.outcome(burnish.train(job, output=tmp_path / "whole").output)
    burnish.train(job, steps=2)
    assert jobs.outcome(burnish.train(job).output) == whole


def test_a_loss_of_the_users_own_gives_a_value_a_row(job, tmp_path, read_log):
    def own(completion, ref_completion, desirable, beta, **others):
        assert "kl" not in others  # it was not estimated
        return (beta * (completion - ref_completion) * (1 - 2 * desirable)).sigmoid()

    burnish.train(job, loss=own)
    burnish.train(job, loss="apo_zero_unpaired", output=tmp_path / "built-in")
    assert [r["loss"] for r in read_log()] == pytest.approx([r["loss"] for r in read_log(run="built-in")])
    burnish.train(job, loss=lambda completion, kl, **_: completion - kl, steps=1, output=tmp_path / "both")
    with pytest.raises(InputError, match="one value a row"):
        burnish.train(job, loss=lambda completion: completion.mean(), output=tmp_path / "wrong")


def labels(tmp_path, text, **data):
    (tmp_path / "rows.csv").write_text(text)
    config = load_config({"method": "kto", "model": "m", "data": {"train": tmp_path / "rows.csv", **data}})
    return [row.is_desirable for row in load_rows(config.data, row_use(config), "train", Silent())]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", "TRUE", "false"),
        (" Label ", 1, 0),
        ("label", "1.0", -1),
        ("kto_tag", "yes", "No"),
        ("thumbs_up", "\N{THUMBS UP SIGN}\U0001f3fd", "thumbs_down"),
        ("vote", "Good", "down"),
    ],
)
def test_labels_are_read_as_people_write_them(tmp_path, column, good, bad):
    columns = {"label": "Vote"} if column == "vote" else {}
    assert labels(tmp_path, f"prompt;completion;{column}\na;b;{good}\nc;d;{bad}\n", columns=columns) == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,completion,label\na,b,1\nc,d,4\n", "line 3: 'label' is .?4.*Turn ratings"),
        ("prompt,completion,label\na,b,1\nc,d,\n", "line 3 has no label"),
        ("prompt,chosen,rejected\na,b,c\n", "use method=dpo"),
        ("text,label\na,1\n", "has no prompt"),
    ],
)
def test_a_row_without_a_clear_label_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        labels(tmp_path, text)


def test_a_label_that_dominates_is_named(job, capsys):
    burnish.train(
        job,
        data={"train": [ROWS[0], ROWS[2], ROWS[4], ROWS[1]], "eval_split": None},
        steps=1,
        eval_every=None,
    )
    assert "Set undesirable_weight=3." in capsys.readouterr().out
