"""The built-in environments: tools, the simulated machine, and OpenEnv against a real server."""

import random
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import pytest
import tiny
import trl

import burnish
from burnish import InputError
from burnish.config.schema import DataConfig
from burnish.data.replies import read_calls
from burnish.data.template import Template
from burnish.data.turns import check_calls_are_read, observation_ids
from burnish.envs.openenv import OpenEnv
from burnish.envs.sysadmin import Sysadmin
from burnish.envs.sysadmin_novice import REPAIRS
from burnish.envs.tools import Tool, Toolbox, Tools
from burnish.rewards.base import Attempt
from burnish.rewards.suite import RewardSuite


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
    ],
)
def test_calls_are_read_as_data_and_a_bad_one_is_told_why(text, results):
    answers = Toolbox(Tools([convert]), lambda value: value).answer(read_calls(text))
    assert len(answers) == len(results)
    assert all(result in answer["content"] for answer, result in zip(answers, results, strict=True))


@pytest.mark.parametrize(
    ("name", "stop"), [("qwen2_5", "<|im_end|>"), ("qwen3", "<|im_end|>"), ("llama3_1", "<|eot_id|>")]
)
def test_real_templates_take_tool_results_as_they_would_in_a_whole_conversation(name, stop):
    tokenizer = tiny.tokenizer((Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text())
    tokenizer.add_special_tokens({"extra_special_tokens": [stop]})
    template = Template(tokenizer, DataConfig(train="x"))
    check_calls_are_read(template)
    turn = read_calls('{"name": "convert", "arguments": {"value": 2}}')
    results = Toolbox(Tools([convert]), lambda value: value).answer(turn)
    whole = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Go."}, turn, *results], add_generation_prompt=True, tokenize=False
    )
    between = tokenizer.decode(observation_ids(template, results, tokenizer.convert_tokens_to_ids(stop))[0])
    assert "metres" in between and whole.endswith(stop + between)


def test_a_template_that_takes_one_result_a_turn_gets_them_together():
    tokenizer = tiny.tokenizer((Path(trl.__file__).parent / "chat_templates/gemma3.jinja").read_text())
    turn = read_calls('<tool_call>{"name": "convert", "arguments": {"value": 2}}</tool_call>' * 2)
    results = Toolbox(Tools([convert]), lambda value: value).answer(turn)
    ids, _ = observation_ids(Template(tokenizer, DataConfig(train="x")), results, tiny.EOS)
    assert tokenizer.decode(ids).count("metres") == 2


def test_a_template_whose_calls_cannot_be_read_is_refused():
    odd = tiny.CHATML.replace(
        "<|end|>", "{% for c in m.tool_calls %}CALL {{ c.function }}{% endfor %}<|end|>"
    )
    with pytest.raises(InputError, match="cannot read back"):
        check_calls_are_read(Template(tiny.tokenizer(odd), DataConfig(train="x")))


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
    opening = client.reset(3, level="hard", answer="hidden")
    assert opening.startswith('{"text": "Seed 3, level hard."}') and '"message"' in opening
    assert client.step("Hello") == ("Error: the reply is not one JSON object.", 0, False)
    assert "message: Field required" in client.step('{"mesage": "a"}')[0]
    assert client.step('```json\n{"message": "abc"}\n```') == ('{"text": "Turn 1."}', 3, False)
    with pytest.raises(burnish.RunFailed, match=r"EXECUTION_ERROR \(broken\)"):
        client.step('{"message": "break"}')
    client.close()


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
    attempts = [Attempt(None, "", episode=episode) for episode in episodes]
    assert suite.combine(attempts, {}).totals == [None, 0.0]
