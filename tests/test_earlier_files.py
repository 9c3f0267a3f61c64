"""A run of the first release keeps the files that it read from a folder, though the rules have changed."""

import shutil
from pathlib import Path

import pytest
import tiny

import burnish
from burnish import InputError
from burnish.config.load import load_config
from burnish.data.rows import load_rows
from burnish.training.inputs import row_use


@pytest.fixture(params=["data", "data/*.jsonl"])
def run(request, tmp_path):
    """The stored run's rows are spread over two files, both of which that release trained on."""
    project = shutil.copytree(Path(__file__).parent / "formats/1", tmp_path / "project")
    lines = (project / "rows.jsonl").read_text().splitlines(keepends=True)
    (project / "data").mkdir()
    (project / "data/testset.jsonl").write_text("".join(lines[:3]))
    (project / "data/trainset.jsonl").write_text("".join(lines[3:]))
    file = project / "runs/dpo/config.yaml"
    file.write_text(
        file.read_text().replace("/tmp/project", str(project)).replace("rows.jsonl", request.param)
    )
    return file


def test_it_resumes_twice_and_evaluates_with_a_warning(run, capsys):
    assert [burnish.train(run, steps=steps).steps for steps in (3, 4)] == [3, 4]
    assert "began with testset.jsonl, trainset.jsonl" in " ".join("".join(capsys.readouterr()).split())
    assert "on 2" in burnish.evaluate(run.parent).summary


def test_a_new_run_leaves_the_held_out_file(run, tmp_path):
    config = load_config(run, {"output": str(tmp_path / "new")})
    assert len(load_rows(config.data, row_use(config), "train", tiny.Reporter())) == 5


def test_changed_rows_are_still_refused(run):
    file = run.parents[2] / "data/testset.jsonl"
    file.write_text(file.read_text() * 2)
    with pytest.raises(InputError, match="the training rows are different"):
        burnish.train(run, steps=3)
