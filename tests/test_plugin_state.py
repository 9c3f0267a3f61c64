"""Resuming a run whose plug-ins keep state, or were Python objects that its folder cannot hold."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from jobs import outcome
from plugin_runs import weights

import burnish
from burnish import InputError
from burnish.training.callbacks.monitor import Monitor
from burnish.training.plugin_state import PluginState


class Stateful:
    def __init__(self, state=0.0):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def method(self, option): ...


class Baseline(Stateful):
    def __call__(self, rewards):
        self.state = 0.7 * self.state + 0.3 * sum(rewards) / len(rewards)
        return [reward - self.state for reward in rewards]


class Reward(Stateful):
    def __call__(self, completions):
        self.state += 1
        return [len(text) % (self.state + 2) for text in completions]


class Total(Stateful):
    def on_step(self, record):
        record["total"] = self.state = self.state + record["loss"]


class Annealed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, logprobs, advantage, entropy):
        self.calls += 1
        return -advantage * logprobs - entropy / self.calls


def test_every_plugins_state_survives_a_step_that_is_broken_off(settings, tmp_path, monkeypatch):
    def interrupt(self, run, batch, metrics):
        if run.step == 2:  # the reward, the advantage and the loss have already seen the third batch
            raise KeyboardInterrupt

    def train(name):
        plugins = {"loss": Annealed(), "advantage": Baseline(), "rewards": [Reward()]}
        callbacks = [Total(), Total(100.0)]
        result = burnish.train(settings, output=tmp_path / name, callbacks=callbacks, **plugins)
        return outcome(result.output), [callback.state for callback in callbacks]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Monitor, "before_update", interrupt)
        train("broken")
    assert (tmp_path / "broken/checkpoint-2").is_dir()
    assert train("broken") == train("unbroken")


def test_a_state_comes_back_with_its_types(tmp_path):
    plain = {3: (1, "a"), (1, 2): {None, True}, "list": [0.1, float("inf"), 2**100], "dict": {"tensor": "0"}}
    arrays = [np.arange(6).reshape(2, 3).T[::-1], np.array(0.5), np.float32(0.1), np.True_]
    tensors = [torch.eye(2, dtype=torch.bfloat16).T, torch.Generator().get_state()]
    PluginState({"it": Stateful([plain, arrays, tensors])}).snapshot().save(tmp_path, 0)
    for reach in (lambda it: it, lambda it: it.method, lambda it: partial(it.method, option=1)):
        PluginState({"it": reach(fresh := Stateful())}).load(tmp_path, 0)
        assert fresh.state[0] == plain
        assert list(map(repr, fresh.state[1])) == list(map(repr, arrays))
        torch.testing.assert_close(fresh.state[2], tensors, atol=0, rtol=0)


def test_a_state_that_cannot_be_saved_is_named_and_costs_no_weights(supervised):
    class Keeper(Stateful):
        def on_step(self, run):
            self.state = run.output if run.step == 2 else run.step

    with pytest.raises(InputError, match=r"The callback 'Keeper' has a state that cannot be saved.*object"):
        burnish.train(supervised, callbacks=[Keeper(object())])
    with pytest.raises(InputError, match=r"Path.*their state from before this step"):
        burnish.train(supervised, callbacks=[Keeper()])
    assert burnish.train(supervised, steps=2, callbacks=[keeper := Keeper()]).steps == 2
    assert keeper.state == 1


def test_check_and_held_out_evaluation_leave_a_state_as_it_was(supervised):
    class Counting(Stateful):
        def __call__(self, chosen, rejected):
            self.state["calls"] += 1
            self.state["last"] = chosen.mean()  # it has a gradient function
            return rejected - chosen

    supervised |= {"method": "dpo", "steps": 2, "eval_every": 1, "loss": (loss := Counting(Counter()))}
    supervised["data"]["eval_split"] = 2
    burnish.check(supervised)
    assert loss.state == {}
    burnish.train(supervised, batch_size=1)
    assert loss.state["calls"] == 2 and isinstance(loss.state, Counter)


@pytest.mark.filterwarnings("ignore")
def test_a_modules_buffers_are_saved_and_no_weights_of_any_kind(model_folder, tmp_path):
    module = Annealed()
    module.head = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(2, 1)))
    module.judge = transformers.AutoModelForCausalLM.from_pretrained(model_folder())
    module.judge.register_buffer("qweight", torch.zeros(9))
    snapshot = (state := PluginState({"it": module.forward})).snapshot()
    assert len(snapshot.tensors) == 1
    snapshot.save(tmp_path, 0)
    module.calls += 1
    state.load(tmp_path, 0)
    assert module.calls == 0


def test_half_of_the_pair_of_methods_is_refused():
    for has, lacks in (("state_dict", "load_state_dict"), ("load_state_dict", "state_dict")):
        with pytest.raises(InputError, match=f"It has {has}, but no {lacks}"):
            PluginState({"It": type("Half", (), {has: dict})()})


def test_a_state_that_cannot_be_loaded_is_named(tmp_path):
    PluginState({"The loss": Stateful({"other": 1})}).snapshot().save(tmp_path, 0)
    with pytest.raises(InputError, match="The loss could not take up its saved state"):
        PluginState({"The loss": Annealed()}).load(tmp_path, 0)


@pytest.mark.parametrize("method", ["grpo", "dpo", "sft"])
def test_a_run_with_python_objects_is_resumed_evaluated_and_exported(settings, supervised, tmp_path, method):
    config = settings if method == "grpo" else supervised | {"method": method}
    rows = config["data"]["train"]
    given = {"data": {"train": rows[:8], "eval": rows[8:]}}
    given |= {"rewards": settings["rewards"]} if method == "grpo" else {}
    plugins = {
        "loss": (lambda chosen: -chosen) if method == "dpo" else (lambda logprobs: -logprobs),
        **({"advantage": Baseline()} if method == "grpo" else {}),
        "callbacks": [Total()],
    }
    run = burnish.train(config, steps=1, **given, **plugins).output
    first = weights(run / "final")

    assert burnish.evaluate(run, samples=0, **given).step == 1
    assert transformers.AutoModelForCausalLM.from_pretrained(burnish.export(run, tmp_path / "model"))
    for key in plugins:
        others = {name: value for name, value in plugins.items() if name != key}
        with pytest.raises(InputError, match=f"The run's {key}? <.* was not stored. Give it again"):
            burnish.train(run / "config.yaml", steps=2, **given, **others)
    with pytest.raises(InputError, match="loss was '<lambda from Python>' and is now"):
        burnish.train(config, steps=2, **given)
    result = burnish.train(run / "config.yaml", steps=2, **given, **plugins)
    assert result.steps == 2 and not weights(result.final).equal(first)
