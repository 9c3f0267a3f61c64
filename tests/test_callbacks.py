"""A user's callbacks: when they are called, what they can do, and that none can cost a run its work."""

import json
from functools import partial

import pytest
import torch
from jobs import outcome
from plugin_runs import weights

import burnish
from burnish import InputError, RunFailed
from burnish.plugins.hooks import Hooks
from burnish.training import loop


class Recorder:
    def __init__(self, events, name=""):
        self.events, self.name = events, name

    def on_start(self, run):
        self.events.append(f"{self.name}start {run.step}")

    def on_step(self, run, record):
        self.events.append(f"{self.name}step {record['step']}")

    def on_eval(self, run, metrics):
        assert metrics["eval_loss"] > 0
        self.events.append(f"{self.name}eval {metrics['step']}")

    def on_save(self, run, path):
        assert (path / "burnish.json").is_file()
        self.events.append(f"{self.name}save {path.name}")

    def on_end(self, run):
        assert (run.output / "final").is_dir()
        self.events.append(f"{self.name}end {run.step}")


def at(hook, step, action):
    """A callback that acts once, in this hook."""
    return type("At", (), {hook: lambda self, run: run.step == step and action(run)})()


def stop(run):
    run.stop()


def steps(records):
    return [record["step"] for record in records]


def checkpoints(result):
    return sorted(path.name for path in result.output.glob("checkpoint-*"))


@pytest.fixture
def evaluated(supervised):
    rows = supervised["data"]["train"]
    return supervised | {"data": {"train": rows[:10], "eval": rows[10:]}}


def test_hooks_come_in_order_and_callbacks_as_they_are_listed(evaluated):
    events = []
    callbacks = [Recorder(events, "a "), Recorder(events, "b ")]
    burnish.train(evaluated, steps=3, eval_every=2, save_every=2, callbacks=callbacks)
    order = ["start 0", "step 1", "eval 2", "step 2", "save checkpoint-2"]
    order += ["eval 3", "step 3", "save checkpoint-3", "end 3"]
    assert events == [f"{name} {event}" for event in order for name in "ab"]


def test_without_eval_every_the_last_evaluation_is_told_and_a_resume_starts_again(evaluated):
    events = []
    for total in (1, 2):
        burnish.train(evaluated, steps=total, callbacks=[Recorder(events)])
    assert events == [
        *("start 0", "step 1", "save checkpoint-1", "eval 1", "end 1"),
        *("start 1", "step 2", "save checkpoint-2", "eval 2", "end 2"),
    ]


def test_a_callback_sees_the_run_and_logs_numbers_of_its_own(settings, read_log):
    seen = []

    def watch(run, record):
        seen.append((run.step, run.total_steps, run.is_main, steps(run.history), record["reward"]))
        assert record["reward"] == pytest.approx(sum(sample["reward"] for sample in run.samples) / 8)
        record["z"], record["a"], record["reward"] = torch.tensor(2.0), run.step, "is not for changing"

    burnish.train(settings, steps=2, callbacks=[watch])
    first, second = read_log()
    assert seen == [(1, 2, True, [], first["reward"]), (2, 2, True, [1], second["reward"])]
    assert [item for item in second.items() if item[0] in "az"] == [("z", 2), ("a", 2)]


def test_a_callback_that_generates_changes_nothing(settings, tmp_path):
    def generate(run):
        ids = run.tokenizer("How many?", return_tensors="pt").input_ids
        assert run.model.generate(ids, min_new_tokens=2, max_new_tokens=2, do_sample=True).shape[1] > 2
        run.model.train()  # the model has dropout

    plain = burnish.train(settings, steps=2)
    watched = burnish.train(settings, steps=2, output=tmp_path / "watched", callbacks=[generate])
    assert outcome(watched.output) == outcome(plain.output)


def test_stop_saves_and_ends_as_a_finished_run(settings, read_log, tmp_path):
    class StopWhenGood:
        def on_step(self, run, record):
            if record["step"] == 2:
                run.stop()

    rows = settings["data"]["train"]
    settings |= {"data": {"train": rows[:8], "eval": rows[8:]}}
    train = partial(burnish.train, settings, optimizer={"schedule": "constant"})
    result = train(callbacks=[StopWhenGood()], log_every=3)
    assert (result.steps, checkpoints(result), steps(read_log())) == (2, ["checkpoint-2"], [2])
    assert result.after is not None and (result.output / "report.html").is_file()
    assert weights(result.final).equal(weights(train(steps=2, output=tmp_path / "two").final))

    assert train(callbacks=[StopWhenGood()], log_every=3) == result
    given = {key: settings[key] for key in ("data", "rewards")}
    assert burnish.evaluate(result.output, samples=0, **given).step == 2
    assert weights(train().final).equal(weights(train(output=tmp_path / "four").final))


@pytest.mark.parametrize(("hook", "step"), [("on_start", 0), ("on_eval", 2), ("on_save", 2)])
def test_any_hook_can_stop_the_run(evaluated, read_log, hook, step):
    changes = {"eval_every": 2 if hook == "on_eval" else None, "save_every": 2, "log_every": 3}
    for _ in range(2):
        result = burnish.train(evaluated, callbacks=[at(hook, step, stop)], **changes)
        assert result.steps == step and result.after is not None
        assert json.loads((result.final / "burnish.json").read_text())["progress"]["step"] == step
        assert steps(read_log()) == [step] * bool(step)
    assert burnish.train(evaluated, **changes).steps == 4
    assert steps(read_log()) == [step] * bool(step) + [3, 4]


def test_the_step_that_on_step_stops_at_can_be_the_best(evaluated, read_log):
    events = []
    result = burnish.train(evaluated, eval_every=2, callbacks=[at("on_step", 1, stop), Recorder(events)])
    assert result.best.name == "checkpoint-1" and read_log()[0]["eval_loss"] == result.after["loss"]
    assert events == ["start 0", "step 1", "eval 1", "save checkpoint-1", "end 1"]


@pytest.mark.parametrize(("total", "last"), [(3, 1), (4, 2)], ids=["other steps", "edited"])
def test_a_reopened_run_stays_open_if_it_fails_before_it_saves(supervised, monkeypatch, total, last):
    burnish.train(supervised, callbacks=[at("on_step", 1, stop)])
    again = partial(burnish.train, supervised, steps=total, callbacks=[at("on_step", last, stop)])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "train", lambda *_: 1 / 0)
        again()
    assert again().steps == (total if last == 1 else last)


def test_stop_and_save_wait_for_the_last_update_on_a_rollout(settings, read_log):
    callbacks, seen = [at("on_step", 1, lambda run: run.save()), at("on_step", 5, stop)], []
    callbacks.append(lambda record: seen.append(record["reward"]))
    result = burnish.train(
        settings, steps=8, updates_per_rollout=2, keep_checkpoints=None, callbacks=callbacks
    )
    assert (result.steps, checkpoints(result)) == (6, ["checkpoint-2", "checkpoint-6"])
    assert seen[::2] == seen[1::2] == [record["reward"] for record in read_log()[::2]]
    assert not any("reward" in record for record in read_log()[1::2])


@pytest.fixture
def unbroken(evaluated, tmp_path):
    evaluated |= {"steps": 3, "eval_every": 2, "save_every": 2}
    return outcome(burnish.train(evaluated, output=tmp_path / "unbroken").output)


@pytest.mark.parametrize(
    ("hook", "step"),
    [("on_start", 0), ("on_step", 1), ("on_step", 3), ("on_eval", 2), ("on_save", 2), ("on_end", 3)],
)
def test_a_callback_that_raises_is_named_and_loses_nothing(evaluated, unbroken, hook, step):
    message = rf"The callback 'At' failed in {hook}: ZeroDivisionError.*test_callbacks.py, line \d+"
    with pytest.raises(RunFailed, match=message) as caught:
        burnish.train(evaluated, callbacks=[at(hook, step, lambda run: 1 / 0)])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert ("Fix it and run again" in str(caught.value)) == (hook != "on_end")
    events = []
    result = burnish.train(evaluated, callbacks=[Recorder(events)])
    assert events[:1] == [f"start {step}"] * (hook != "on_end")
    assert outcome(result.output) == unbroken


def test_a_logged_value_that_is_no_number_is_named(supervised, read_log):
    with pytest.raises(RunFailed, match="The callback 'lambda' logged 'good' as 'mood'"):
        burnish.train(supervised, callbacks=[lambda record: record.update(mood="good")])
    assert steps(read_log()) == [1] and (supervised["output"] / "checkpoint-1").is_dir()


def test_a_class_in_a_file_is_given_its_options(supervised, tmp_path):
    (tmp_path / "mine.py").write_text(
        "class StopAt:\n"
        "    def __init__(self, step):\n        self.step = step\n\n"
        "    def on_step(self, run):\n        if run.step == self.step:\n            run.stop()\n"
    )
    assert burnish.train(supervised, callbacks=[{"use": f"{tmp_path}/mine.py:StopAt", "step": 3}]).steps == 3


def test_a_hook_takes_its_arguments_by_name_or_in_order():
    seen = []
    for function in (
        lambda: seen.append(()),
        lambda record: seen.append((record,)),
        lambda record, run: seen.append((record, run)),
        lambda trainer, logs: seen.append((trainer, logs)),
        lambda run, metrics: seen.append((run, metrics)),
        lambda run, logs=None: seen.append((run, logs)),
        lambda trainer, record=None: seen.append((trainer, record)),
        lambda *values: seen.append(values),
        lambda **values: seen.append(tuple(values.values())),
        lambda run, every=10: seen.append((run, every)),
    ):
        Hooks(function, {}).call("on_step", "run", "record")
    assert seen == [(), ("record",), ("record", "run"), *[("run", "record")] * 6, ("run", 10)]


async def later(run): ...


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (at("on_steps", 1, stop), "'on_steps', which would never be called. Did you mean 'on_step'"),
        (object(), "has no hook. Give it one of on_start, on_step"),
        (lambda args, state, control: None, r"cannot be called as on_step\(run, record\)"),
        (lambda metrics: None, "its 'metrics' would be given the run"),
        ([].append, "its one argument could mean either"),
        (later, "since it is async"),
        ({"use": stop, "step": 3}, "Check its options"),
        ("early_stopping", "Name one of your own as file.py:name"),
    ],
)
def test_a_callback_that_cannot_be_called_is_refused_before_the_model_loads(supervised, callback, message):
    with pytest.raises(InputError, match=message):
        burnish.train(supervised, model="absent", callbacks=[callback])
