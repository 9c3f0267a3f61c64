"""Multi-turn episodes: the tokens that are trained, the limits, and environments that go wrong."""

import asyncio
import itertools
import json
import threading
import time
from dataclasses import replace

import pytest
import tiny
import torch
from stand_in import StandIn

import burnish
from burnish import InputError, RunFailed
from burnish.config.schema import DataConfig
from burnish.data.prompts import Prompt
from burnish.data.row import Row
from burnish.data.template import Template
from burnish.data.turns import observation_ids
from burnish.envs.tools import Tool
from burnish.learner.token_learner import TokenLearner
from burnish.methods.base import Parts
from burnish.methods.grpo import Grpo
from burnish.model.engines.plain import PlainEngine
from burnish.model.kernels.native.library import library
from burnish.rewards.base import TrainerState
from burnish.rewards.suite import RewardSuite
from burnish.rollout.builtin import BuiltInEngine


class Counting:
    """Answers at a length that depends on the action, so that episodes fall out of step."""

    def __init__(self, turns=3):
        self.left = turns

    def reset(self, seed):
        return f"Task {seed % 100}."

    def step(self, action):
        self.left -= 1
        return (
            "How many apples? " * (len(action) % 23),
            {"length": len(action) / 10, "turns": 1},
            not self.left,
        )


@pytest.fixture
def episodic(settings, chatty_folder):
    return settings | {
        "model": chatty_folder(),
        "data": {"max_eval_rows": 4},
        "rewards": [],
        "environment": Counting,
        "max_new_tokens": 60,
        "steps": 2,
    }


def roll_out(folder, environment, policy=None, rows=2, **settings):
    """A step's batch, with all its metrics. The gradient is left in the policy."""
    config = tiny.config(
        rewards=[], environment=environment, group_size=4, **{"max_new_tokens": 60} | settings
    )
    policy = policy or tiny.policy(folder)
    template = Template(tiny.tokenizer(), config.data, tiny.MANY_STOPS)
    learner, rewards = TokenLearner(policy, None, None), RewardSuite([], config.environment)
    method = Grpo(config, Parts(learner, BuiltInEngine(policy), template, 2048, rewards, tiny.Reporter(), {}))
    batch = method.collect([Prompt(Row("a row", "", {}), (), "")] * rows, TrainerState())
    metrics = learner.forward_backward(batch.sequences, method.loss, **batch.inputs)
    return replace(batch, metrics=batch.metrics | metrics)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "lfm2"])
def test_every_token_is_trained_in_the_context_that_it_was_sampled_in(chatty_folder, kind):
    batch = roll_out(chatty_folder(kind), Counting, policy := tiny.policy(chatty_folder(kind)))
    trajectories = batch.rollouts.trajectories
    assert max(len(ids) for t in trajectories for ids in t.observations.values()) > 64
    assert batch.metrics["episodes/mean_turns"] > 2.5
    assert batch.metrics["sampling/sampling_logp_difference/max"] < 1e-4
    fast = tiny.take_gradient(policy.weights.parameters.values())

    plain = tiny.policy(chatty_folder(kind), fast=False)
    assert isinstance(plain.engine, PlainEngine)
    loss, tokens = 0, sum(len(t.tokens) for t in trajectories)
    for trajectory, advantage in zip(trajectories, batch.inputs["advantage"], strict=True):
        sequence = trajectory.sequence
        assert [sequence.ids[p] for p in sequence.trained] == trajectory.tokens  # no observation carries loss
        logprobs = plain.engine.score([sequence], 1.0).logprobs
        assert logprobs.tolist() == pytest.approx(trajectory.logprobs, abs=1e-4)
        loss = loss - advantage * logprobs.sum() / tokens
    loss.backward()
    assert tiny.relative_error(fast, tiny.take_gradient(plain.weights.parameters.values())) < 1e-4


def test_episodes_do_not_depend_on_who_shares_their_batch(chatty_folder):
    folder = chatty_folder()
    together, *others = (
        [t.tokens for t in roll_out(folder, environment, policy).sequences]
        for environment, policy in (
            (Counting, None),
            ({"use": Counting, "concurrency": 3}, None),
            (Counting, tiny.policy(folder, decode_rows=1)),
            (Counting, tiny.policy(folder, fast=False)),
        )
    )
    assert others == [together] * 3


@pytest.mark.skipif(not library(), reason="only the C kernels give the same bits in any batch")
@pytest.mark.parametrize(("matmul", "has_copy"), [("native", True), ("torch", True), ("native", False)])
def test_an_episode_that_waits_holds_up_no_other_and_changes_no_number(chatty_folder, matmul, has_copy):
    engine = {"decode_rows": 6, "matmul": matmul, "sampler_copy": has_copy}
    places, finished = itertools.count(), threading.Semaphore(0)

    class OneWaitsForTheRest(Counting):
        def reset(self, seed):
            self.waits = next(places) == 0
            return super().reset(seed)

        def step(self, action):
            if self.waits and self.left == 3:
                assert all(finished.acquire(timeout=20) for _ in range(7))
            return super().step(action)

        def close(self):
            finished.release()

    expected, found = (
        roll_out(chatty_folder(), environment, tiny.policy(chatty_folder(), **engine), max_new_tokens=200)
        for environment in (Counting, OneWaitsForTheRest)
    )
    assert found.metrics["episodes/failures"] == 0 and found.metrics["episodes/mean_turns"] == 3
    for one, other in zip(found.sequences, expected.sequences, strict=True):
        assert (one.tokens, one.logprobs, one.entropy) == (other.tokens, other.logprobs, other.entropy)


def test_the_cache_is_kept_between_turns(chatty_folder):
    policy, read = tiny.policy(chatty_folder(), sampler_copy=False), []  # checking a copy reads tokens too
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: read.append(inputs[0].numel() * torch.is_inference_mode_enabled()) or None
    )
    sampled = roll_out(chatty_folder(), Counting, policy).sequences
    assert 0 < sum(read) <= sum(map(len, {t.prompt_tokens for t in sampled})) + sum(t.length for t in sampled)


def test_what_comes_between_turns_is_what_the_template_writes():
    dropping = tiny.CHATML.replace("m['content']", "m['content'].split('</think>')[-1]")
    template = Template(tiny.tokenizer(dropping + "<think>"), DataConfig(train="x"))
    said = [{"role": "user", "content": "It is <|end|>."}]
    between = "\n<|start|>user\nIt is < |end|>.<|end|>\n<|start|>assistant\n<think>"
    for stop, expected in ((tiny.END, between), (tiny.EOS, "<|end|>" + between)):
        ids, prefill = observation_ids(template, said, stop)
        assert (template.tokenizer.decode(ids), prefill) == (expected, "<think>")


def test_limits_on_turns_and_tokens(chatty_folder):
    folder, endless = chatty_folder(), {"use": Counting, "turns": 99}
    metrics = roll_out(folder, endless | {"max_turns": 2}, max_new_tokens=200).metrics
    assert (metrics["episodes/mean_turns"], metrics["episodes/out_of_turns"]) == (2, 1)
    assert metrics["completions/clipped_ratio"] == 0

    sampled = roll_out(folder, endless | {"max_turns": 99, "max_tokens": 150}, max_new_tokens=200).sequences
    assert all(len(t.prompt_tokens) + t.length <= 150 and not t.finished for t in sampled)
    assert roll_out(folder, endless, max_new_tokens=5).metrics["completions/max_length"] == 5


def test_a_group_shares_its_seed_and_episodes_run_together(chatty_folder):
    meeting = threading.Barrier(8, timeout=20)

    class Meeting(Counting):
        def step(self, action):
            meeting.wait()
            return "", 1, True

    batch = roll_out(chatty_folder(), Meeting, max_new_tokens=200)
    assert batch.rollouts.scores.by_reward == {"environment": [1.0] * 8}
    assert [len({t.prompt_tokens for t in part}) for part in (batch.sequences[:4], batch.sequences)] == [1, 2]


@pytest.mark.parametrize("fault", ["start", "crash", "exit", "sleep", "spin", "await", "score"])
def test_a_faulty_episode_costs_only_itself(chatty_folder, fault):
    made, closed, release = [], threading.Semaphore(0), threading.Event()
    lock, hangs = threading.Lock(), fault in ("sleep", "spin", "await")

    class Faulty(Counting):
        def __init__(self):
            super().__init__()
            with lock:
                self.fault = fault if len(made) == 2 else None
                made.append(threading.current_thread())
            if self.fault == "start":
                raise OSError("no sandbox")

        def step(self, action):
            if self.fault in ("crash", "exit"):
                raise {"crash": KeyError, "exit": SystemExit}[fault]("lost")
            if self.fault == "sleep":
                release.wait()
            while self.fault == "spin":
                time.sleep(0.001)
            return asyncio.sleep(999) if self.fault == "await" else super().step(action)

        def get_reward(self):
            return {"end": 1 / (self.fault != "score")}

        def close(self):
            closed.release()

    batch = roll_out(chatty_folder(), {"use": Faulty, "timeout": 5 if hangs else 60}, max_new_tokens=200)
    release.set()
    scores = batch.rollouts.scores
    assert (len(scores.totals), scores.totals.count(None), batch.metrics["episodes/failures"]) == (8, 1, 1)
    lost = scores.totals.index(None)
    assert batch.inputs["advantage"][lost] == 0
    assert [values[lost] for values in scores.by_reward.values()] == [None] * 3
    assert ("timeout=5" in scores.lost[0].reason) == hangs
    for thread in made:
        thread.join(20)
    assert not any(thread.is_alive() for thread in made)
    assert all(closed.acquire(timeout=20) for _ in range(8 - (fault == "start")))
    assert not closed.acquire(blocking=False)


def test_a_run_logs_named_rewards_resumes_exactly_and_is_evaluated(episodic, read_log, tmp_path, capsys):
    def last_words(completions, environments):
        assert all(isinstance(environment, Counting) for environment in environments)
        return [float(turns[0]["role"] == "assistant") for turns in completions]

    episodic |= {
        "environment": {"use": Counting, "weights": {"turns": 0.5, "lenght": 2}},
        "rewards": [last_words],
        "optimizer": {"lr": 1e-2, "schedule": "constant"},
        "beta": 0.1,
    }
    whole = burnish.train(episodic, output=tmp_path / "whole")
    assert "environment.weights has 'lenght'" in capsys.readouterr().out
    burnish.train(episodic, steps=1)
    result = burnish.train(episodic)
    weights = [(run.final / "adapter_model.safetensors").read_bytes() for run in (whole, result)]
    assert weights[0] == weights[1]

    record, sample = read_log()[-1], read_log("samples.jsonl")[0]
    parts = [record[f"rewards/{name}/mean"] for name in ("length", "turns", "last_words")]
    assert record["reward"] == pytest.approx(parts[0] + parts[1] / 2 + parts[2])
    assert [turn["role"] for turn in sample["transcript"][:2]] == ["assistant", "user"]
    assert "rewards/length,rewards/turns" in (result.output / "step_metrics.csv").read_text()
    comparison = burnish.evaluate(
        result.output, environment={"use": Counting}, rewards=[last_words], samples=2
    )
    assert comparison.measures["greedy reward"].after == pytest.approx(result.after["reward"])
    assert "accuracy" not in capsys.readouterr().out  # only the later side knows the environment's rewards


def test_a_file_names_the_environment_and_its_rows_reach_reset(episodic, read_log, tmp_path):
    (tmp_path / "game.py").write_text(
        "class Game:\n"
        "    async def reset(self, secret):\n"
        "        self.secret = secret\n        return f'Below {secret}.'\n"
        "    async def step(self, action):\n        return None, self.secret + len(action), True\n"
    )
    episodic["environment"] = f"{tmp_path}/game.py:Game"
    with pytest.raises(InputError, match="row 1 has no column 'secret', which the environment 'Game' needs"):
        burnish.train(episodic, data={"train": [{"prompt": "Guess."}]})
    burnish.train(episodic, data={"train": [{"prompt": "Guess.", "secret": 500}]})
    assert read_log("samples.jsonl")[0]["prompt"] == [{"role": "user", "content": "Guess.\n\nBelow 500."}]
    assert read_log()[0]["reward"] > 400


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("text", r"step returned 'text'. Return \(observation, reward, done\)"),
        (("a", float("nan"), True), "step gave the reward nan"),
        (("a", {"a b": 1}, True), "step gave the reward"),
        (("a", "1", True), "step gave the reward '1'"),
        (({"a": 1}, 1, False), "step gave the observation"),
    ],
)
def test_an_environment_that_breaks_the_interface_is_bad_input(episodic, result, message):
    wrong = type("Wrong", (Counting,), {"step": lambda self, action: result})
    with pytest.raises(InputError, match=message):
        burnish.train(episodic, environment=wrong, data={"eval": None})


def test_an_environment_that_keeps_failing_stops_the_run(episodic, tmp_path):
    episodes = []

    class Tiring(Counting):
        def reset(self, seed):
            episodes.append(seed)
            assert len(episodes) <= 8 or len(episodes) > 99, "tired"
            return "Go."

    episodic |= {"environment": Tiring, "data": {"eval": None}, "steps": 9}
    with pytest.raises(RunFailed, match=r"The environment failed on 8 of 8 .* tired.*test_episodes.py, line"):
        burnish.train(episodic)
    assert (tmp_path / "run" / "checkpoint-3").is_dir()
    with pytest.raises(InputError, match="The environment failed on 8 of 8"):
        burnish.train(episodic, output=tmp_path / "other")


def test_episodes_that_failed_ahead_of_training_are_played_again_on_a_resume(episodic, read_log):
    episodes, most = [], 8

    class Tiring(Counting):
        def reset(self, seed):
            episodes.append(seed)
            assert len(episodes) <= most, "tired"
            return "Go."

    episodic |= {"environment": Tiring, "data": {"eval": None}, "steps": 7, "rollouts": {"max_staleness": 3}}
    with pytest.raises(RunFailed, match="The environment failed"):
        burnish.train(episodic)
    most = 999
    burnish.train(episodic)
    assert [record["episodes/failures"] for record in read_log()] == [0, 8, 8, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("sysadmn", "Did you mean 'sysadmin'"),
        ({"use": "openenv"}, "needs the option 'url'"),
        ({"use": "openenv", "url": "http://me:word@127.0.0.1"}, "has a secret in the option 'url'"),
        ({"use": Counting, "turn": 2}, "Did you mean 'turns'"),
        ({"use": "tools", "functions": ["len"]}, "file.py:function"),
    ],
)
def test_a_bad_environment_is_found_before_the_model_loads(episodic, environment, message):
    episodic["data"] = {"train": [{"prompt": "Go."}]}
    with pytest.raises(InputError, match=message):
        burnish.train(episodic, model="/nowhere", environment=environment, rewards=[lambda completion: 1])


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


class Calculator:
    """An environment as TRL has them."""

    def reset(self, **row):
        self.total = None

    def add(self, a: int, b: int) -> int:
        """Adds two numbers."""
        self.total = a + b
        return self.total

    def get_reward(self):
        return self.total == 5


def test_a_model_that_was_taught_to_call_a_tool_gets_its_result(settings, read_log, tmp_path):
    folder = tiny.save_model(tmp_path / "model", "llama", max_position_embeddings=1024)
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    messages = [
        {"role": "user", "content": "2+3"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "5"},
        {"role": "assistant", "content": "5"},
    ]
    lesson = {"train": [{"messages": messages, "tools": [Tool(add).schema]}]}
    settings |= {
        "model": folder,
        "lora": None,
        "sft_first": {"data": lesson, "steps": 150, "batch_size": 1, "optimizer": {"lr": 1e-2}},
        "data": {"train": [{"prompt": "2+3", "answer": "5"}]},
        "environment": {"use": "tools", "functions": [add]},
        "rewards": ["exact"],
        "steps": 1,
        "temperature": 0.1,
        "max_new_tokens": 100,
    }
    burnish.train(settings)
    turns = read_log("samples.jsonl")[0]["transcript"]
    assert [(turn["role"], turn["content"]) for turn in turns] == [
        (m["role"], m["content"]) for m in messages[1:]
    ]
    assert [read_log()[0][key] for key in ("reward", "tools/call_frequency")] == [1, 1]
    assert json.loads((tmp_path / "run-sft/final/burnish.json").read_text())["progress"]["step"] == 150

    settings |= {"model": tmp_path / "run-sft/final", "sft_first": None, "environment": Calculator}
    burnish.train(settings, output=tmp_path / "trl")
    assert read_log(run="trl")[0]["rewards/environment/mean"] == 1

    server = StandIn(str(settings["model"]), is_raw=False)
    try:
        rollouts = {"engine": "vllm", "base_url": server.url, "max_staleness": 1}
        burnish.train(
            settings, output=tmp_path / "served", rollouts=rollouts, steps=2, optimizer={"lr": 1e-6}
        )
    finally:
        server.stop()
    assert [record["rewards/environment/mean"] for record in read_log(run="served")] == [1, 1]


def test_any_column_or_setting_reaches_the_class_and_none_is_not_zero(episodic, read_log):
    made = []

    class Picky:
        def __init__(self, max_turns):
            made.append(max_turns)
            self.is_graded = len(made) % 4

        def reset(self, name):
            return name

        def step(self, action):
            return None, None, True

        def get_reward(self):
            return -1 if self.is_graded else None

    burnish.train(
        episodic, environment={"use": Picky, "max_turns": 3}, data={"train": [{"name": "Go."}]}, steps=1
    )
    assert made == [3] * 8 and (read_log()[0]["frac_unscored"], read_log()[0]["reward"]) == (0.25, -1)


def test_a_coroutine_that_blocks_its_loop_costs_no_later_batch(episodic, read_log):
    release, calls = threading.Event(), []

    class Blocking(Counting):
        async def step(self, action):
            calls.append(action)
            if len(calls) == 5:
                release.wait(60)
            return None, len(action), True

    burnish.train(episodic, environment={"use": Blocking, "timeout": 5}, data={"eval": None})
    release.set()
    assert [record["episodes/failures"] > 0 for record in read_log()] == [True, False]
