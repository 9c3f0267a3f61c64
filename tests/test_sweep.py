"""`burnish sweep`: its arguments, its intervals, and real runs."""

import json

import numpy as np
import pytest
import tiny

import burnish
from burnish.config.load import parse_grid
from burnish.data import rows as loading
from burnish.learner.token_learner import TokenLearner
from burnish.methods.intervals import mean_of
from burnish.recipes import word_problems
from burnish.results.sweep import folder_name, pooled


def test_commas_list_values_except_in_a_list_or_a_prompt():
    arguments = ["optimizer.lr=1e-4,3e-4", "seed=0", "rewards=[a,b]", "lora.targets=[q],[q,v]", "model=a/b,c"]
    grid, fixed = parse_grid([*arguments, "data.system_prompt=Be brief, please", "steps=3"])
    assert grid == {
        "optimizer.lr": [1e-4, 3e-4],
        "seed": [0],
        "lora.targets": [["q"], ["q", "v"]],
        "model": ["a/b", "c"],
    }
    assert fixed == {"rewards": ["a", "b"], "data.system_prompt": "Be brief, please", "steps": 3}
    names = [folder_name({"model": value, "seed": 0}) for value in ("a/b", "a_b", "A_b", "a b", "../..")]
    assert (len({name.lower() for name in names}), any("/" in name for name in names)) == (5, False)


def test_a_pooled_interval_covers_the_truth_for_new_rows_and_new_seeds():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        rows = rng.normal(0.1, 0.3, 40)
        seeds = [rows + rng.normal(0, 0.1) + rng.normal(0, 0.1, 40) for _ in range(3)]
        measure = pooled([mean_of(range(40), [0.0] * 40, seed.tolist()) for seed in seeds])
        covered.append(measure.low < 0.1 < measure.high)
    assert 0.92 < np.mean(covered) < 0.995


def test_a_sweep_ranks_its_settings_and_resumes(supervised, tmp_path, monkeypatch, capsys):
    supervised["data"]["eval"] = tiny.pairs(word_problems.held_out()[:12])
    supervised |= {"steps": 2, "max_new_tokens": 2}
    grid, steps, step = {"optimizer.lr": [1e-6, 1e-2], "seed": [0, 1]}, [], TokenLearner.step

    def counted_step(learner):
        steps.append(learner.version)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return step(learner)

    monkeypatch.setattr(TokenLearner, "step", counted_step)
    with pytest.raises(KeyboardInterrupt):
        burnish.sweep(supervised, grid)
    result = burnish.sweep(supervised, grid)
    best, other = result.rows
    assert (len(steps), result.output, result.measure) == (9, tmp_path / "run-sweep", "loss")
    assert (best.settings, best.from_best, best.runs[1].name) == (
        {"optimizer.lr": 1e-2},
        None,
        "optimizer.lr=0.01,seed=1",
    )
    assert best.scores[1] == pytest.approx(burnish.train(supervised, seed=1).after["loss"], rel=1e-4)
    assert other.from_best.change == pytest.approx(np.mean(other.scores) - np.mean(best.scores))
    assert (best.from_start.direction, other.from_best.direction) == (-1, 1)
    assert result.summary in capsys.readouterr().out
    assert result.summary in (result.output / "report.html").read_text()
    assert json.loads((result.output / "sweep.json").read_text())["rows"][0]["scores"] == best.scores


def test_runs_share_a_first_stage_and_one_that_fails_stops_no_other(settings, supervised):
    def vowels(completion, scale):
        return scale * sum(letter in "aeiou" for letter in completion)

    settings |= {"steps": 2, "max_wasted_steps": 1, "rewards": [{"use": vowels, "scale": 1}]}
    settings |= {"sft_first": {"data": supervised["data"], "steps": 1}}
    settings["data"]["eval"] = word_problems.held_out()[:3]
    result = burnish.sweep(settings, {"rewards.0.scale": [1, 0, 8]})
    assert len(list(result.output.glob("sft-*"))) == 1
    assert [(row.settings["rewards.0.scale"], len(row.failures)) for row in result.rows][-1] == (0, 1)
    assert (
        result.rows[0].scores == result.rows[1].scores
    )  # advantages are scaled, and both are measured alike


def test_a_sweep_is_checked_before_it_trains(supervised, tmp_path):
    for grid, message in (
        ({"seed": [0]}, "That is 1 run,"),
        ({"seed": range(999)}, "999 runs"),
        ({"seed": [1, 1]}, "a value twice"),
        ({"seed": 3}, "a list of values"),
        ({"seed": [0, 1]}, "held-out rows"),
        ({"data.eval_split": [2, 3]}, "holds out other rows"),
        ({"data.eval": ["rows.jsonl"], "optimizer.lr": [1e-4, -1]}, "optimizer.lr"),
    ):
        with pytest.raises(burnish.InputError, match=message):
            burnish.sweep(supervised, grid)
    assert not list(tmp_path.iterdir())


def test_each_run_reads_its_rows_once_and_so_do_all_the_comparisons(supervised, tmp_path, monkeypatch):
    (path := tmp_path / "rows.json").write_text(
        json.dumps([{"prompt": f"{n}?", "answer": n % 2} for n in range(9)])
    )
    supervised |= {
        "data": {"train": path, "eval_split": 3},
        "steps": 1,
        "max_new_tokens": 1,
        "rewards": ["choice"],
    }
    reads, read = [], loading.read_source
    monkeypatch.setattr(loading, "read_source", lambda *request: reads.append(request) or read(*request))
    burnish.sweep(supervised, {"optimizer.lr": [1e-3, 1e-2]})
    assert len(reads) == 3
