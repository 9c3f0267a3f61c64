"""A run's folder when it is copied, damaged, evaluated again, or the start of another run."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import burnish
from burnish.config.load import load_config
from burnish.config.stored import earlier_run, stored_settings
from burnish.config.yaml_files import from_yaml, read_yaml, to_yaml
from burnish.logs.comparisons import keep_comparison, read_comparison
from burnish.logs.display import Display
from burnish.logs.run_folder import RunFolder
from burnish.results.saved_run import open_run

STORED = Path(__file__).parent / "formats/1"
AWKWARD = ["26e2464460338920", "1e5", "-.5E-3", "010", "no", "null", "1:30", "a\x85b", "a\u2028 b\r\n", "é #"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path):
    """Runs of the first release, as if they had been trained here."""
    folder = shutil.copytree(STORED, tmp_path / "project")
    for file in folder.glob("runs/*/config.yaml"):
        file.write_text(file.read_text().replace("/tmp/project", str(folder)))
    return folder


def test_a_copy_trains_on_with_its_own_files_and_leaves_the_original_alone(project, tmp_path):
    (project / "runs/grpo/wandb").mkdir()
    (project / "runs/grpo/wandb/id").write_text("original")
    copy, before = shutil.copytree(project, tmp_path / "deeper/copy"), contents(project)
    (copy / "rewards.py").write_text("def vowels(completion):\n    return 100 + len(completion)\n")
    result = burnish.train(copy / "runs/grpo/config.yaml", steps=3, task_reward="vowels", reward_timeout=60)
    assert (result.output, result.steps) == (copy / "runs/grpo", 3) and result.after["reward"] >= 100
    assert str(project) not in (result.output / "config.yaml").read_text()
    assert contents(project) == before and not (result.output / "wandb/id").exists()


def test_what_was_not_copied_along_is_found_where_it_was(project, tmp_path):
    run = shutil.copytree(project / "runs/grpo", tmp_path / "copy/runs/renamed")
    shutil.copy(project / "rows.jsonl", tmp_path / "copy")
    file = run / "config.yaml"
    file.write_text(file.read_text().replace("rows.jsonl", "*.jsonl").replace("prompt: null", "prompt: /"))
    for config in (load_config(file), open_run(run, False, {}, pytest.fail).config):
        assert (config.output, config.model) == (str(run), str(project / "model"))
        assert (config.data.train, config.data.system_prompt) == (str(tmp_path / "copy/*.jsonl"), "/")


def test_a_config_that_is_copied_out_of_its_run_keeps_its_output(project):
    file = shutil.copy(project / "runs/grpo/config.yaml", project)
    assert load_config(file).output == str(project / "runs/grpo")


@pytest.mark.parametrize("text", AWKWARD)
def test_a_string_that_is_written_reads_back(tmp_path, text):
    assert from_yaml(to_yaml({text: [text]})) == yaml.safe_load(to_yaml({text: [text]})) == {text: [text]}
    trl = {"model_name_or_path": "a/b", "system_prompt": text, "chat_template_kwargs": {"effort": text}}
    (tmp_path / "trl.yaml").write_text(to_yaml(trl), encoding="utf-8")
    settings = read_yaml(burnish.init(from_trl=tmp_path / "trl.yaml", method="SFT", output=tmp_path / "new"))
    assert (settings["data"]["system_prompt"], settings["chat_template_kwargs"]) == (text, {"effort": text})


def test_strings_that_the_first_release_left_unquoted_read_back(project):
    file = project / "runs/grpo/config.yaml"
    text = file.read_text().replace("85f96a790a300217", "26e2464460338920")
    file.write_text(text.replace("system_prompt: null", "system_prompt: 1e5"))
    run = open_run(file.parent, False, {}, pytest.fail)
    assert (run.recorded["weights"], run.config.data.system_prompt) == ("26e2464460338920", "1e5")


def test_template_options_may_not_change_on_a_resume(project):
    config = load_config(project / "grpo.yaml", {"chat_template_kwargs.enable_thinking": False})
    with pytest.raises(burnish.InputError, match=r"chat_template_kwargs\.enable_thinking was None"):
        RunFolder(config, stored_settings(project / "runs/grpo")["run"]["data"]).check()


def test_a_damaged_or_missing_final_is_named(project):
    run, warnings = project / "runs/dpo", []
    (run / "final/adapter_model.safetensors").write_bytes(b"")
    assert open_run(run, False, {}, warnings.append).weights.name == "checkpoint-2"
    assert "adapter_model.safetensors is damaged" in warnings[0] and "final is damaged" in warnings[1]
    shutil.rmtree(run / "final")
    open_run(run, False, {}, warnings.append)
    assert "final is missing" in warnings[2]


def test_a_damaged_only_checkpoint_is_named(project):
    run = project / "runs/dpo"
    shutil.rmtree(run / "final")
    (run / "checkpoint-2/optimizer.safetensors").unlink()
    for use in (lambda: burnish.train(project / "dpo.yaml"), lambda: burnish.evaluate(run)):
        with pytest.raises(
            burnish.InputError, match=r"checkpoint-2.*optimizer.safetensors is missing"
        ) as error:
            use()
        assert "final" not in str(error.value)
    (run / "config.yaml").unlink()
    for use in (lambda: burnish.train(project / "dpo.yaml"), lambda: burnish.evaluate(run)):
        with pytest.raises(burnish.InputError, match=r"config\.yaml is missing or damaged"):
            use()


def test_deleted_logs_are_named_and_the_metrics_restored(project, capsys, read_log):
    run = project / "runs/dpo"
    losses = [record["loss"] for record in read_log(run=run)]
    for name in ("metrics.jsonl", "samples.jsonl"):
        (run / name).unlink()
    burnish.train(project / "dpo.yaml", steps=3, display="none")
    shown = capsys.readouterr()
    assert "metrics.jsonl was missing" in shown.err and "samples.jsonl is missing" in shown.err
    assert not shown.out
    assert [record["loss"] for record in read_log(run=run)][:-1] == losses


def test_only_the_first_rank_warns(capsys):
    Display("silent").warn("unheard")
    assert capsys.readouterr() == ("", "")


def test_an_unclear_comparison_is_shown_and_a_smaller_one_does_not_replace_it(project, capsys):
    run, rows = project / "runs/grpo", [{"prompt": f"Count to {number}."} for number in range(3)]
    larger = burnish.evaluate(run, samples=0, data={"eval": rows})
    assert burnish.evaluate(run, samples=0).rows == 2
    assert "keeps its larger one, on 3" in capsys.readouterr().out
    (diagnosis,) = burnish.diagnose(run)
    assert larger.verdict == "unclear" and f"on 3 rows. {larger.summary}" in diagnosis.summary
    assert json.dumps(diagnosis.summary) in (run / "report.html").read_text()

    assert not keep_comparison(run, larger.as_dict() | {"step": 1, "rows": 2}, [], lambda _: None)[1]
    assert keep_comparison(run, larger.as_dict() | {"step": 3, "rows": 2}, [], pytest.fail)[1]
    assert read_comparison(run)["step"] == 3
    assert "compared step 3 on 2 rows" in burnish.diagnose(run)[0].notes[0]


def test_a_run_that_loses_the_prompting_of_the_one_before_is_told(supervised, tmp_path, capsys):
    supervised |= {"steps": 1, "display": "none"}
    kept = {"data.system_prompt": "Be brief.", "chat_template_kwargs": {"enable_thinking": False}}
    first = burnish.train(supervised, **kept)
    assert earlier_run(str(first.final))["data"]["system_prompt"] == "Be brief."
    assert earlier_run(str(supervised["model"])) is None
    exported, moved = burnish.export(first.output, tmp_path / "export"), tmp_path / "moved"
    shutil.copytree(first.final, moved)
    (first.final / "burnish_prompting.json").unlink()  # as the first release left it

    def warnings(**changes):
        (tmp_path / "taken").touch()  # so that it stops before a model is loaded
        with pytest.raises(burnish.InputError, match="cannot hold a run"):
            burnish.train(supervised, output=tmp_path / "taken", **changes)
        return [line for line in capsys.readouterr().err.splitlines() if "To keep it" in line]

    for model in (first.final, exported, moved):
        system, options = warnings(model=model)
        assert 'data.system_prompt "Be brief.", and this run does not set it' in system
        assert "chat_template_kwargs.enable_thinking false" in options
        assert warnings(model=model, **kept) == []
    (changed,) = warnings(model=moved, **kept | {"data.system_prompt": "Be long."})
    assert 'this run has "Be long."' in changed
    rows = [row | {"system": "Be brief."} for row in supervised["data"]["train"]]
    assert len(warnings(model=moved, data={"train": rows})) == 1
    stage = {"data": supervised["data"] | {"system_prompt": "Be kind."}}
    (lost,) = warnings(method="dpo", sft_first=stage)
    assert 'sft_first has data.system_prompt "Be kind."' in lost
