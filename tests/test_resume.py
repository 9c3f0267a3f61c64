"""The same command again carries a run on, and nothing else touches its folder."""

import errno
import json
import shutil
import signal
from pathlib import Path

import jobs
import processes
import pytest
import tiny
from jobs import outcome

import burnish
from burnish.learner.objective import Objective
from burnish.learner.optimizer import Optimizer
from burnish.learner.token_learner import TokenLearner
from burnish.methods.sft import Sft
from burnish.model import policy
from burnish.model.weights import Weights


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt(settings, after, monkeypatch):
    """Press Ctrl-C in the step that follows `after`, before its gradient is computed."""
    forward_backward = TokenLearner.forward_backward

    def until(self, *batch, **inputs):
        if self.version == after:
            signal.raise_signal(signal.SIGINT)
        return forward_backward(self, *batch, **inputs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TokenLearner, "forward_backward", until)
        burnish.train(settings)


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A shell has its background jobs ignore SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    "changes", [{}, {"lora": None, "log_every": 3}, {"updates_per_rollout": 2}], ids=["lora", "full", "reuse"]
)
def test_stopping_at_every_step_changes_nothing(settings, tmp_path, monkeypatch, changes):
    settings |= {"steps": 8, "beta": 0.1, "save_every": 3, "prompts_per_step": 4, **changes}
    settings["optimizer"]["warmup"] = 3
    unbroken = burnish.train(settings, output=tmp_path / "unbroken")
    for step in range(1, 8):
        interrupt(settings, step, monkeypatch)
    assert outcome(burnish.train(settings).output) == outcome(unbroken.output)


@pytest.mark.parametrize(
    "changes",
    [{"method": "sft"}, {"method": "dpo"}, {"method": "dpo", "lora": None}],
    ids=["sft", "dpo", "full"],
)
def test_sft_and_dpo_resume_exactly_too(supervised, tmp_path, monkeypatch, changes):
    supervised |= {"steps": 8, "eval_every": 2, "keep_checkpoints": 1, **changes}
    supervised["data"]["eval_split"] = 2
    unbroken = burnish.train(supervised, output=tmp_path / "unbroken")
    for step in range(1, 8):
        interrupt(supervised, step, monkeypatch)
    result = burnish.train(supervised)
    assert outcome(result.output) == outcome(unbroken.output)
    assert (result.best.name, result.after) == (unbroken.best.name, unbroken.after)


def test_a_run_keeps_to_torch_if_it_began_so_and_says_if_it_loses_the_c_kernels(
    settings, tmp_path, monkeypatch, capsys
):
    if not policy.library():
        pytest.skip("the kernels need Linux and gcc")
    settings["steps"] = 2
    with monkeypatch.context() as no_compiler:
        no_compiler.setattr(policy, "library", lambda: None)
        unbroken = burnish.train(settings, output=tmp_path / "unbroken")
        interrupt(settings, 1, monkeypatch)
    assert outcome(burnish.train(settings).output) == outcome(unbroken.output)
    burnish.train(settings, steps=3, engine={"graphs": False})
    assert "C kernels" not in capsys.readouterr().out
    monkeypatch.setattr(policy, "library", lambda: None)
    burnish.train(settings, steps=4, engine={"graphs": False})
    assert "had Burnish's C kernels" in capsys.readouterr().out


def test_a_starting_model_that_has_changed_is_refused(settings, tmp_path):
    settings["model"] = tiny.save_model(tmp_path / "model", "llama")
    folder = burnish.train(settings).output
    tiny.save_model(tmp_path / "model", "llama", initializer_range=0.03)
    with pytest.raises(burnish.InputError, match="have changed since this run started"):
        burnish.train(settings, steps=5)
    with pytest.raises(burnish.InputError, match="have changed since this run started"):
        burnish.export(folder, tmp_path / "export")


@pytest.mark.parametrize("victim", ["adapter_model.safetensors", "optimizer.safetensors", "burnish.json"])
def test_a_damaged_checkpoint_is_passed_over(settings, capsys, victim):
    settings["save_every"] = 2
    folder = burnish.train(settings).output
    expected = outcome(folder)
    shutil.rmtree(folder / "final")
    path = folder / "checkpoint-4" / victim
    path.write_bytes(path.read_bytes()[:-9])
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "rew')
    (folder / ".partial-checkpoint-4").mkdir()
    assert outcome(burnish.train(settings).output) == expected
    shown = capsys.readouterr().out
    assert "checkpoint-4 is passed over" in shown
    assert "Resuming after step 2" in shown


@pytest.mark.parametrize("writer", ["optimizer", "tokenizer"])
def test_a_failed_save_leaves_the_last_checkpoint_whole(settings, monkeypatch, writer):
    settings |= {"save_every": 1, "keep_checkpoints": 1}
    interrupt(settings, 2, monkeypatch)
    before = contents(settings["output"] / "checkpoint-2")

    def full_disk(self, path):
        if writer == "tokenizer":
            raise Exception("No space left on device (os error 28)")
        raise OSError(errno.ENOSPC, "No space left on device")

    owner, name = (
        (Optimizer, "save") if writer == "optimizer" else (type(tiny.tokenizer()), "save_pretrained")
    )
    monkeypatch.setattr(owner, name, full_disk)
    with pytest.raises(burnish.RunFailed, match="No space left"):
        burnish.train(settings)
    assert [path.name for path in settings["output"].iterdir() if path.is_dir()] == ["checkpoint-2"]
    assert contents(settings["output"] / "checkpoint-2") == before


def test_a_finished_run_is_left_alone_and_can_be_extended(settings, read_log, capsys):
    settings["data"]["eval"] = settings["data"]["train"][:2]
    first = burnish.train(settings)
    before = contents(first.output)
    assert burnish.train(settings) == first
    assert contents(first.output) == before
    assert burnish.train(settings, steps=8).before == first.before
    assert [record["learning_rate"] for record in read_log()[3:5]] == [1e-2 * 1 / 4, 1e-2 * 4 / 8]
    shown = capsys.readouterr().out
    assert "steps was 4 and is now 8" in shown
    assert "a run of 8: it was 0.0025, goes to 0.005 at step 5, and ends at 0.00125" in shown


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1, "group_size": 2}, "seed was 0 and is now 1; group_size was 4 and is now 2"),
        ({"optimizer.lr": 1}, "optimizer.lr was 0.01"),
        ({"lora": None}, "lora was 'on'"),
        ({"rewards.0.weight": 2}, "rewards.0.weight was 1.0"),
        ({"data.train": [{"prompt": "other"}]}, "training rows are different"),
        ({"steps": 2}, "already trained 4 steps"),
    ],
)
def test_a_folder_that_holds_another_run_is_refused_and_untouched(settings, changes, message):
    before = contents(burnish.train(settings).output)
    with pytest.raises(burnish.InputError, match=message):
        burnish.train(settings, **changes)
    assert contents(settings["output"]) == before


def test_trained_weights_are_not_replaced_when_the_checkpoints_are_gone(settings):
    folder = burnish.train(settings).output
    shutil.rmtree(folder / "checkpoint-4")
    before = contents(folder)
    with pytest.raises(burnish.InputError, match="no sound checkpoint"):
        burnish.train(settings, steps=8)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "mine", "not a Burnish run, such as notes.txt"),
        ("config.yaml", "model: mine", "not a Burnish run"),
        ("config.yaml", "run: {format: 99}", "newer Burnish"),
    ],
)
def test_a_folder_with_other_files_is_refused(settings, name, text, message):
    folder = settings["output"]
    folder.mkdir()
    (folder / name).write_text(text)
    with pytest.raises(burnish.InputError, match=message):
        burnish.train(settings)
    with pytest.raises(burnish.InputError, match="cannot hold a run"):
        burnish.train(settings, output=folder / name)
    assert contents(folder) == {folder / name: text.encode()}


def test_a_folder_in_use_is_refused(settings):
    def meddler(completions):
        with pytest.raises(burnish.InputError, match="Another process is training"):
            burnish.train(settings)
        return [0] * len(completions)

    settings |= {"rewards": [meddler], "steps": 1}
    assert burnish.train(settings).steps == 1


def test_ctrl_c_between_a_rollouts_updates_lets_them_finish_and_saves(settings, monkeypatch):
    interrupt(settings | {"steps": 9, "updates_per_rollout": 3}, 4, monkeypatch)
    assert [path.name for path in settings["output"].iterdir() if path.is_dir()] == ["checkpoint-6"]


def test_a_run_that_starts_over_says_so_and_is_evaluated_afresh(settings, capsys):
    points = [0]
    settings["rewards"] = [lambda completion: points[0]]
    settings["data"]["eval"] = settings["data"]["train"][:2]
    folder = burnish.train(settings).output
    for name in ("final", "checkpoint-4"):
        shutil.rmtree(folder / name)
    points[0] = 1
    result = burnish.train(settings)
    assert result.before["reward"] == result.after["reward"] == 1
    assert "start over" in capsys.readouterr().out


def test_an_edited_log_loses_no_history(settings, read_log):
    log = burnish.train(settings).output / "metrics.jsonl"
    first, rest = log.read_text().split("\n", 1)
    log.write_text(f"{first}\noops\n{rest}")
    before = contents(settings["output"])
    with pytest.raises(burnish.InputError, match=r"metrics\.jsonl, line 2 is not a record"):
        burnish.train(settings, steps=5)
    assert contents(settings["output"]) == before
    log.write_text(f"{first}\n\n{rest.rstrip()}")
    burnish.train(settings, steps=5)
    assert [json.loads(line)["step"] for line in log.read_text().splitlines() if line] == [1, 2, 3, 4, 5]


def test_spelling_out_a_default_is_the_same_run(settings):
    burnish.train(settings | {"lora": {}}, steps=1)
    assert burnish.train(settings, lora={"rank": 16, "alpha": 32}, clip_high=0.2, steps=2).steps == 2


def test_kills_at_random_moments_change_nothing():
    assert "No divergence" in processes.output(Path(__file__).with_name("kills.py"), "--kills", 10)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_during_an_evaluation_saves_at_once(supervised, tmp_path, monkeypatch, number, error):
    supervised |= {"eval_every": 2, "keep_checkpoints": 1, "data": supervised["data"] | {"eval_split": 2}}
    unbroken, evaluate = burnish.train(supervised, output=tmp_path / "unbroken"), Sft.evaluate
    for step in (2, 4):

        def signalled(self, rows, state, step=step):
            if state.global_step == step:
                signal.raise_signal(number)
                pytest.fail("the evaluation went on")
            return evaluate(self, rows, state)

        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(Sft, "evaluate", signalled)
            burnish.train(supervised)
        assert (supervised["output"] / f"checkpoint-{step}").is_dir()
    result = burnish.train(supervised)
    assert (outcome(result.output), result.best.name) == (outcome(unbroken.output), unbroken.best.name)


def test_a_loss_that_is_not_finite_skips_the_step_whatever_the_gradient(supervised, read_log, monkeypatch):
    backward, shares = Objective.backward, []

    def poisoned(self, *arguments):
        shares.append(backward(self, *arguments))  # a step has one micro-batch
        return float("inf") if len(shares) == 2 else shares[-1]

    monkeypatch.setattr(Objective, "backward", poisoned)
    run = burnish.train(supervised, steps=3, save_every=1, keep_checkpoints=None).output
    assert [record["skipped_update"] for record in read_log()] == [0, 1, 0]
    first, second, third = (
        (run / f"checkpoint-{n}/adapter_model.safetensors").read_bytes() for n in (1, 2, 3)
    )
    assert first == second != third


def test_a_signal_as_the_reference_is_put_away_never_saves_the_reference(settings, tmp_path, monkeypatch):
    settings["beta"], use, calls = 0.1, Weights._use, []
    unbroken = burnish.train(settings, output=tmp_path / "unbroken")

    def signalled(self, weights):
        calls.append(weights)
        if len(calls) == 6:
            signal.raise_signal(signal.SIGINT)
        use(self, weights)

    monkeypatch.setattr(Weights, "_use", signalled)
    with pytest.raises(KeyboardInterrupt):
        burnish.train(settings)
    assert outcome(burnish.train(settings).output) == outcome(unbroken.output)


def test_rewards_that_an_environment_names_now_and_then_survive_a_resume(
    chatty_folder, tmp_path, monkeypatch
):
    changes = {"environment": {"use": jobs.Echo, "max_turns": 1}, "prompts_per_step": 1, "max_new_tokens": 30}
    config = jobs.job("grpo", chatty_folder(), tmp_path / "run", **changes, eval_every=None, steps=6)
    unbroken = burnish.train(config, output=tmp_path / "unbroken")
    for step in range(1, 6):
        interrupt(config, step, monkeypatch)
    assert outcome(burnish.train(config).output) == outcome(unbroken.output)
