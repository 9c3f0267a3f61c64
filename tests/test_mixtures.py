"""Several sources in one run: their shares, their order, what is held out, and TRL's ways to list them."""

import json
from collections import Counter

import pytest
import tiny

import burnish
from burnish import InputError
from burnish.config.from_trl import translate
from burnish.config.load import load_config, split_stages
from burnish.data.held_out import load_data
from burnish.data.order import Batches
from burnish.data.tally import Dropped
from burnish.training.inputs import row_use


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [json.dumps({"prompt": f"a{n}", "completion": "A"}) for n in range(90)]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    (tmp_path / "b.csv").write_text("prompt,completion\n" + "".join(f"b{n},B\n" for n in range(10)))
    (tmp_path / "c.csv").write_text("text,kind\nc0,x\nc1,y\n")
    return tmp_path


def weighted(a, b):
    return [{"path": "a.jsonl", "weight": a}, {"path": "b.csv", "weight": b}]


def batches(train, seed=0, encode=lambda row, tally: row.prompt, **data):
    config = tiny.config(method="sft", data={"train": train, **data})
    rows, held_out = load_data(config.data, row_use(config), tiny.Reporter())
    return Batches(rows, encode, seed, None, tiny.Reporter()), [row.prompt for row in held_out]


def test_a_weight_is_a_share_of_every_batch_and_a_small_source_repeats_evenly(files):
    mixed, _ = batches(weighted(3, 1))
    steps = [mixed.take(step, 8) for step in range(15)]
    assert all(Counter(prompt[0] for prompt in step) == {"a": 6, "b": 2} for step in steps)
    counts = Counter(prompt for step in steps for prompt in step)
    assert counts == {f"a{n}": 1 for n in range(90)} | {f"b{n}": 3 for n in range(10)}
    assert mixed.size == 100
    assert list(mixed.until_all_are_seen(8, 1000)) == steps
    assert mixed.describe(120) == [
        f"{files / 'a.jsonl'}: 75% of the rows drawn, which is 1 pass over its 90 rows in this run.",
        f"{files / 'b.csv'}: 25% of the rows drawn, which is 3 passes over its 10 rows in this run.",
    ]


def test_shares_hold_for_three_sources_and_after_rows_are_dropped(files):
    def encode(row, tally):
        if row.prompt.endswith("1"):
            raise Dropped("it is too long")
        return row.prompt

    third = {"path": "c.csv", "weight": 0.2, "completion_template": "{kind}"}
    drawn = batches([*weighted(0.1, 0.7), third], encode=encode)[0].take(0, 1000)
    assert Counter(prompt[0] for prompt in drawn) == {"a": 100, "b": 700, "c": 200}


def test_the_order_depends_only_on_the_seed_and_the_step(files):
    whole = batches(weighted(2, 1))[0].take(0, 300)
    assert batches(weighted(2, 1))[0].take(41, 7) == whole[287:294]
    assert batches(weighted(2, 1), seed=1)[0].take(0, 300) != whole


def test_plain_paths_are_joined_and_a_weight_of_0_leaves_a_source_out(files):
    joined, _ = batches(["a.jsonl", files / "b.csv"])
    assert len(set(joined.take(0, 100))) == 100
    assert "10% of the rows drawn, which is 2 passes" in joined.describe(200)[1]
    assert set(batches(weighted(0, 1))[0].take(0, 50)) == {f"b{n}" for n in range(10)}


def test_no_held_out_prompt_is_trained_on_though_sources_repeat_and_overlap(files):
    mixed, held_out = batches([*weighted(1, 5), "b.csv"], eval_split=0.4)
    trained = set(mixed.take(0, 1000))
    assert (len(set(held_out)), len(trained), trained & set(held_out)) == (40, 60, set())
    assert set(held_out) == set(batches(["a.jsonl", "b.csv"], eval_split=0.4)[1])


def test_a_source_has_its_own_templates_and_marks(files):
    (files / "d.csv").write_text("prompt,completion,skip\nd0,D,true\nd1,D,false\n")
    sources = ["c.csv", {"path": "d.csv", "completion_template": None}]
    rows = tiny.rows(sources, "sft", completion_template="{kind}")
    assert [(row.prompt, *row.replies) for row in rows] == [("c0", "x"), ("c1", "y"), ("d1", "D")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            {"train": ["a.jsonl", "c.csv"], "prompt_template": "{prompt}"},
            "c.csv, line 2 has no column 'prompt'",
        ),
        ({"train": ["a.jsonl", "gone.csv"]}, "gone.csv does not exist"),
        ({"train": weighted(1, -1)}, "'data.train.1.weight' is -1"),
        ({"train": weighted(0, 0)}, "weight of 0 for every source"),
        ({"train": [{"path": "a.jsonl", "wieght": 2}]}, "'data.train.0.wieght'. Did you mean 'weight'"),
        ({"train": "a.jsonl", "eval": weighted(1, 1)}, "'data.eval' cannot have weights"),
        ({"train": weighted(1, 1), "eval_split": 99}, "holds out every row of"),
        ({"train": ["What is 2+2?"]}, "row 1 is a str"),
    ],
)
def test_errors_name_the_source(files, data, message):
    with pytest.raises(InputError, match=message):
        batches(**data)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([{"path": "a.jsonl", "weight": 1, "prompt": "Q"}], {}),
        ([{"path": "a.jsonl"}], {"data.prompt_template": "Read {path}."}),
        ([{"path": "a.jsonl"}], {"environment": "sysadmin"}),
    ],
)
def test_rows_with_a_path_are_still_rows(rows, settings):
    assert tiny.config(data={"train": rows}, **settings).data.train == rows


def test_paths_are_relative_to_the_file_and_an_entry_can_be_overridden(files, monkeypatch):
    (files / "run.yaml").write_text(
        "{model: m, rewards: [exact], sft_first: {}, data: {train: [a.jsonl, {path: org/name, split: s}]}}"
    )
    monkeypatch.chdir(files.parent)
    for stage in split_stages(load_config(files / "run.yaml", {"data.train.0.weight": 2})):
        assert list(map(dict, stage.data.train)) == [
            {"path": str(files / "a.jsonl"), "weight": 2},
            {"hub": "org/name", "split": "s"},
        ]


def test_dpo_on_all_weights_has_a_reference_for_rows_that_first_come_after_an_epoch(
    supervised, read_log, tmp_path
):
    pairs = supervised["data"]["train"]
    for name, rows in (("small", pairs[:1]), ("large", pairs[1:4])):
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    train = [{"path": tmp_path / "small.json", "weight": 3}, tmp_path / "large.json"]
    burnish.train(supervised, method="dpo", lora=None, steps=3, data={"train": train})
    assert [record["step"] for record in read_log() if "loss" in record] == [1, 2, 3]


def test_a_mixture_resumes_exactly_and_only_with_its_weights(files, supervised, read_log, capsys):
    supervised |= {"data": {"train": weighted(1, 3)}, "optimizer": {"lr": 1e-2, "schedule": "constant"}}
    burnish.train(supervised, output=files / "whole")
    assert "b.csv: 75% of the rows drawn, which is 1.2 passes over its 10 rows" in "".join(
        capsys.readouterr()
    )
    burnish.train(supervised, steps=2)
    with pytest.raises(InputError, match="the training rows are different"):
        burnish.train(supervised, **{"data.train.0.weight": 2})
    burnish.train(files / "run/config.yaml", steps=4)
    losses = [
        [record["loss"] for record in read_log(run=run) if "loss" in record] for run in ("run", "whole")
    ]
    assert len(losses[0]) == 4
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("trl", "data"),
    [
        (
            {
                "datasets": [
                    {"path": "a/b", "name": "en", "fraction": 0.8},
                    {"path": "json", "data_files": {"train": "own.jsonl"}, "fraction": 0.2},
                ],
                "test_split_size": 0.1,
            },
            {
                "train": [
                    {"hub": "a/b", "config": "en", "split": "train", "weight": 0.8},
                    {"path": "own.jsonl", "weight": 0.2},
                ],
                "eval_split": 0.1,
            },
        ),
        (
            {
                "dataset_mixture": {
                    "datasets": [{"id": "a/b", "weight": 0.25}, {"id": "c/d"}],
                    "test_split_size": 9,
                }
            },
            {
                "train": [{"hub": "a/b", "split": "train[:25%]"}, {"hub": "c/d", "split": "train"}],
                "eval_split": 9,
            },
        ),
        (
            {"dataset_mixer": {"a/b": 1.0, "c/d": 0.5}, "dataset_splits": ["train_sft", "test_sft"]},
            {
                "train": [{"hub": "a/b", "split": "train_sft"}, {"hub": "c/d", "split": "train_sft[:50%]"}],
                "eval": [{"hub": "a/b", "split": "test_sft"}, {"hub": "c/d", "split": "test_sft"}],
            },
        ),
    ],
)
def test_mixtures_are_carried_over_from_trl(trl, data):
    result = translate({"model_name_or_path": "m", "eval_strategy": "steps", "eval_steps": 5, **trl}, "sft")
    assert (result.settings["data"], result.left) == (data, [])
    assert len(load_config(result.settings).data.train) == 2
