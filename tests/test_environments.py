"""The built-in environments: tools, the simulated machine, and OpenEnv against a real server."""

import json
import random
import socket
import subprocess
import sys
import time
from types import SimpleNamespace
from typing import Literal

import pytest
import tiny

import burnish
from burnish import InputError
from burnish.core.rollouts import Sampling
from burnish.data.calls import read_calls
from burnish.data.row import Row
from burnish.data.template import Template
from burnish.envs.environment import Environment
from burnish.envs.episode import Episode
from burnish.envs.openenv import OpenEnv
from burnish.envs.sysadmin import Sysadmin
from burnish.envs.sysadmin_novice import REPAIRS
from burnish.envs.tools import Tool, Toolbox
from burnish.methods.episodes import EpisodeRunner
from burnish.rewards.base import Completion
from burnish.rewards.suite import RewardSuite
from burnish.rollout.builtin import BuiltInEngine


def convert(value: float, unit: Literal["m", "km"] = "m", schema: str = "") -> dict:
    """Converts a length.

    Args:
        value: The length.
    """
    return {"metres": 1 / (1 / value) * (1000 if unit == "km" else 1)}


def test_a_function_is_described_by_its_types_and_docstring():
    described = Tool(convert).schema["function"]
    assert (described["name"], described["description"]) == ("convert", "Converts a length.")
    assert described["parameters"]["required"] == ["value"]
    assert described["parameters"]["properties"]["value"] == {"type": "number", "description": "The length."}
    with pytest.raises(InputError, match="The tool 'odd' cannot be described"):

        def odd(connection: socket.socket): ...

        Tool(odd)


@pytest.mark.parametrize(
    ("text", "results"),
    [
        ('<tool_call>\n{"name": "convert", "arguments": {"value": 2, "unit": "km"}}\n</tool_call>', ["2000"]),
        (
            '<tool_call>{"name": "convert", "arguments": "{\\"value\\": \\"4\\"}"}</tool_call>' * 2,
            ["4.0"] * 2,
        ),
        (
            "<tool_call>\n<function=convert>\n<parameter=value>\n2\n</parameter>\n</function></tool_call>",
            ["2.0"],
        ),
        ("<tool_call>convert\n<arg_key>value</arg_key>\n<arg_value>2</arg_value></tool_call>", ["2.0"]),
        ('{"name": "convert", "parameters": {"value": 2}}', ["2.0"]),
        ('[TOOL_CALLS] [{"name": "convert", "arguments": {"value": 2}}]', ["2.0"]),
        (
            '<tool_call>{"name": "convert", "arguments": {"value": 0}}</tool_call>',
            ["Error: ZeroDivisionError"],
        ),
        ('<tool_call>{"name": "convert", "arguments": {"unit": 3}}</tool_call>', ["value: Field required"]),
        ('<tool_call>{"name": "__class__", "arguments": {}}</tool_call>', ["there is no tool '__class__'"]),
        ("<tool_call>{convert(2)", ["the call cannot be read"]),
        ('<think><tool_call>{"name": "convert", "arguments": {}}</tool_call></think>Two.', []),
        ('{"name": "Ana"}', []),
        ("<|tool_call_start|>[convert(value=__import__('os'))]", ["the call cannot be read"]),
        ("<function_calls>convert(value=2)\nconvert(value=4)</function_calls>", ["2.0", "4.0"]),
        (
            "<tool_call><function=convert><parameter=value>2</parameter><parameter=schema>[1]</parameter>",
            ["2.0"],
        ),
    ],
)
def test_calls_are_read_as_data_and_a_bad_one_is_told_why(text, results):
    toolbox = Toolbox([Tool(convert)], lambda value: value)
    answers = toolbox.answer(read_calls(tiny.tokenizer(), text, toolbox.schemas))
    assert len(answers) == len(results)
    assert all(result in answer["content"] for answer, result in zip(answers, results, strict=True))


def play(seed, *actions):
    environment = Sysadmin()
    environment.reset(seed)
    look, repair = (line.format(environment.machine.culprit) for line in REPAIRS[environment.incident])
    for action in actions:
        if environment.step(action.replace("LOOK", look).replace("REPAIR", repair))[2]:
            break
    return list(environment.get_reward().values())  # execution, format, investigation, mechanics


def seed_of(incident):
    return next(s for s in range(99) if (e := Sysadmin()).reset(s) and e.incident == incident)


def test_every_incident_shows_itself_and_can_be_repaired():
    for seed in range(300):
        assert play(seed, "$ LOOK", "I see it.\n$ sudo REPAIR") == [1, 1, 1, 1]
        assert play(seed, "$ exit") == play(seed) == play(seed, "All is well.") == [0, 0, 0, 0]
    assert Sysadmin().reset(7) == Sysadmin().reset(7)


def test_each_reward_tells_something_of_its_own():
    disk, permission = seed_of("disk"), seed_of("permission")
    assert play(disk, "```sh\nLOOK\n```", "$ REPAIR") == [1, 0.5, 1, 1]
    assert play(disk, "$ ps", "$ LOOK", "$ REPAIR") == [1, 1, 0.5, 1]
    assert play(disk, "$ REPAIR") == [1, 1, 0, 1]
    assert play(disk, "$ LOOK", "$ rm -rf /") == play(disk, "$ LOOK") == [0, 1, 1, 0]
    assert play(permission, "$ LOOK", "$ chmod -R 777 /") == [1, 1, 1, 0.5]


def test_no_command_breaks_the_machine_or_earns_less_than_nothing(tmp_path):
    rng, real = random.Random(0), tmp_path / "real"
    real.touch()
    words = ["ps", "du", "ls", "rm", "kill", "chmod", "systemctl", "sudo", "stop", "restart", "status", "-9"]
    words += ["*", "[", "/", "/etc", "644", "+r", "0", "nginx", "²", "''", "\n", "\x00", ";", str(real)]
    for seed in range(1000):
        actions = ["$ " + " ".join(rng.choices(words, k=rng.randint(0, 4))) for _ in range(6)]
        assert all(0 <= reward <= 1 for reward in play(seed, *actions))
    assert real.exists()


SERVER = """
import os
from fastmcp import FastMCP
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server import Action, Environment, Observation, State, create_app

class Say(Action):
    message: str

class Heard(Observation):
    text: str

class Echo(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **options):
        self.turns = 0
        return Heard(text=f"Seed {seed}, level {options.get('level')}.")

    def step(self, action, **options):
        self.turns += 1
        if action.message == "break":
            raise ValueError("broken")
        return Heard(text=f"Turn {self.turns}.", reward=len(action.message), done=self.turns == 2)

    @property
    def state(self):
        return State(step_count=self.turns)

app = create_app(Echo, Say, Heard, max_concurrent_envs=4)

class Adder(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        mcp, self.total = FastMCP("adder"), 0

        @mcp.tool
        def add(amount: int) -> str:
            "Raises the total."
            self.total += amount
            return f"Total {self.total}."

        super().__init__(mcp)

    def reset(self, seed=None, episode_id=None, **options):
        return Observation()

    def _step_impl(self, action, **options):
        return Heard(text=f"Heard {action.message}", reward=self.total, done=True)

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if isinstance(action, CallToolAction):
            observation.reward, observation.done = 0.5, self.total >= 5
        return observation

app.mount("/tools", create_app(Adder, CallToolAction, CallToolObservation, max_concurrent_envs=8))
app.mount("/both", create_app(Adder, Say, Heard, max_concurrent_envs=8))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("openenv"), tiny.free_port()
    (folder / "echo.py").write_text(SERVER)
    command = [sys.executable, "-m", "uvicorn", "echo:app", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                assert process.poll() is None
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def test_the_model_may_write_the_action_as_json(server):
    client = OpenEnv(server, columns=["level"])
    first = client.reset(3, level="hard", answer="hidden")
    assert first.startswith('{"text": "Seed 3, level hard."}') and '"message"' in first
    assert client.step("Hello") == ("Error: the reply is not one JSON object.", 0, False)
    assert "message: Field required" in client.step('{"mesage": "a"}')[0]
    assert client.step('```json\n{"message": "abc"}\n```') == ('{"text": "Turn 1."}', 3, False)
    with pytest.raises(burnish.RunFailed, match=r"EXECUTION_ERROR \(broken\)"):
        client.step('{"message": "break"}')
    client.close()


def turns_on(url, *turns, **options):
    """An episode in which the model says these, and the first messages that it got."""
    config = tiny.config(environment={"use": "openenv", "url": url, **options}).environment
    episode = Episode(Environment(config), Row("a row", "Reach 5.", {}), 0)
    messages = episode.first_messages()
    for text in turns:
        episode.act(read_calls(tiny.tokenizer(), text))
        episode.observation()
    episode.end()
    episode.close()
    assert episode.failure is None
    return episode, messages


def adding(amount):
    return json.dumps({"name": "add", "arguments": {"amount": amount}})


def test_the_tools_of_a_server_are_called_and_rewarded(server):
    episode, messages = turns_on(f"{server}/tools", adding(2), adding("many"), adding(3))
    first, refused, last = (turn["content"] for turn in episode.transcript[1::2])
    assert (messages[0]["content"], first, refused[:6], last) == (
        "Reach 5.",
        "Total 2.",
        "Error:",
        "Total 5.",
    )
    assert (episode.rewards, episode.is_done, episode.toolbox.errors) == ({"environment": 1.5}, True, 1)
    assert turns_on(f"{server}/tools", "I give up.")[0].is_done


def test_a_server_may_have_both_tools_and_actions(server):
    episode, _ = turns_on(f"{server}/both", adding(2), "Done.", action_field="message")
    assert [turn["content"] for turn in episode.transcript[1::2]] == ["Total 2.", '{"text": "Heard Done."}']
    assert episode.rewards == {"environment": 2}


def test_the_tools_of_a_server_reach_the_prompt(server, tmp_path):
    policy = tiny.policy(tiny.save_model(tmp_path, "llama"))
    config = tiny.config(environment={"use": "openenv", "url": f"{server}/tools"})
    template = Template(tiny.tokenizer(), config.data)
    environment, said = Environment(config.environment), []
    runner = EpisodeRunner(BuiltInEngine(policy), template, environment, None, said.append)
    for _ in range(2):
        (rollout,) = runner.run(
            [Row("a row", "Reach 5.", {})], [(0, (0,))], Sampling(2, template.stops), lambda _: None
        )
    text = template.tokenizer.decode(rollout.trajectory.prompt_tokens)
    assert all(part in text for part in ('"name": "add"', "Raises the total.", '"amount"', "Reach 5."))
    assert len(said) == 1 and "tools written as text" in said[0]


def test_training_on_an_openenv_server(server, settings, chatty_folder, read_log, tmp_path, capsys):
    environment = {"use": "openenv", "url": server, "action_field": "message", "observation_field": "text"}
    settings |= {"model": chatty_folder(), "data": {"eval": None}, "rewards": [], "max_new_tokens": 200}
    burnish.train(settings, environment=environment | {"concurrency": 4}, steps=2)
    assert [(r["episodes/failures"], r["episodes/mean_turns"]) for r in read_log()] == [(0, 2)] * 2
    for sample in read_log("samples.jsonl"):
        assert [turn["content"] for turn in sample["transcript"][1::2]] == ["Turn 1.", "Turn 2."]
        assert sample["reward"] == sum(len(turn["content"]) for turn in sample["transcript"][::2])

    burnish.train(settings, environment=environment, steps=1, output=tmp_path / "full")
    assert "failed on 4 of 8" in (said := capsys.readouterr().out) and "Lower environment.concurrency" in said
    for change, message in (
        ({"action_field": "text", "concurrency": 4}, "Check environment.action_field"),
        ({"url": f"http://127.0.0.1:{tiny.free_port()}"}, "no OpenEnv server answers"),
    ):
        with pytest.raises(InputError, match=message):
            burnish.train(settings, environment=environment | change, output=tmp_path / "bad")


def test_an_episode_without_a_reward_is_no_zero_even_before_any_reward_has_been_seen():
    suite = RewardSuite([], tiny.config(environment="sysadmin").environment)
    episodes = [SimpleNamespace(rewards={}, failure=None, is_unscored=flag) for flag in (True, False)]
    completions = [Completion(None, "", episode=episode) for episode in episodes]
    assert suite.combine(completions, {}).totals == [None, 0.0]
