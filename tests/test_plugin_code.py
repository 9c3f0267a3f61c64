"""An edit to a plug-in's code is noticed, and nothing else is taken for one."""

import json
import runpy
from functools import partial

import pytest
import tiny

import burnish
from burnish.config.plugin_code import code_fingerprints, edited

FILES = {
    "rewards.py": """
import scales
from marks import BONUS
WEIGHTS = {"length": 1}
WEIGHTS["vowels"] = 2
calls = []

def count(text):
    return text.count("a")

def mark(completion):  # a remark
    calls.append(completion)
    result = count(completion) * WEIGHTS["vowels"] + len(completion)
    return result * scales.SCALE + BONUS

def other(completion):
    return 3

class Game:
    prize = 4

    def step(self, action):
        return "", self.prize, True

result = "steps=5"
""",
    "marks.py": "BONUS = 6\nUNUSED = 7\n",
    "scales.py": "SCALE = 8\n",
}


def write(folder, old="", new=""):
    folder.mkdir(exist_ok=True)
    for name, text in FILES.items():
        (folder / name).write_text(text.replace(old, new))
    return folder / "rewards.py"


@pytest.mark.parametrize("as_objects", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ("return result", "return -result", ["reward 'mark'"]),
        ('"a"', '"e"', ["reward 'mark'"]),
        ("] = 2", "] = 20", ["reward 'mark'"]),
        ("BONUS = 6", "BONUS = 60", ["reward 'mark'"]),
        ("SCALE = 8", "SCALE = 80", ["reward 'mark'"]),
        ("return 3", "return 30", ["reward 'named'"]),
        ("prize = 4", "prize = 40", ["environment 'Game'"]),
        ("# a remark", "# another\n\n", []),
        ("UNUSED = 7", "UNUSED = 70", []),
        ("steps=5", "steps=50", []),
    ],
)
def test_only_the_plug_in_that_an_edit_reaches_is_named(tmp_path, monkeypatch, as_objects, old, new, names):
    def fingerprints(file):
        monkeypatch.syspath_prepend(file.parent)
        uses = runpy.run_path(str(file)) if as_objects else {}
        mark, other, game = (uses.get(name, f"{file}:{name}") for name in ("mark", "other", "Game"))
        config = tiny.config(rewards=[mark, {"use": other, "name": "named"}, "math"], environment=game)
        return code_fingerprints(dict(config))

    before = fingerprints(write(tmp_path / "before"))
    assert edited(before, fingerprints(write(tmp_path / "after", old, new))) == names


class Scaled:
    def __init__(self, scale):
        self.scale, self.calls, self.seen = scale, 0, []

    def __call__(self, completion):
        self.calls += 1
        self.seen.append(completion)
        return self.scale * len(completion)


def closure(scale):
    weights = {"length": scale}
    return lambda completion: weights["length"] * len(completion)


@pytest.mark.parametrize(
    "make", [Scaled, closure, lambda scale: partial(lambda completion, by: by, by=scale)]
)
def test_the_values_that_an_object_was_made_with_count_and_its_state_does_not(make):
    used = make(1)
    before = code_fingerprints({"callbacks": [used]})
    used("some text")
    assert code_fingerprints({"callbacks": [used]}) == code_fingerprints({"callbacks": [make(1)]}) == before
    assert len(edited(before, code_fingerprints({"callbacks": [make(-1)]}))) == 1


def test_an_edited_reward_is_named_on_a_resume_and_marked_for_good(settings, tmp_path, capsys, read_log):
    settings |= {"rewards": [f"{write(tmp_path)}:mark"], "steps": 2, "display": "none"}
    settings["data"]["eval"] = [{"prompt": "Say something."}]
    first = burnish.train(settings)
    burnish.train(settings, steps=3)
    assert "has changed" not in capsys.readouterr().err

    write(tmp_path, "return result * scales.SCALE + BONUS", "return -result * scales.SCALE - BONUS")
    for steps in (3, 5):  # it has finished, and then it trains on
        result = burnish.train(settings, steps=steps)
        said = capsys.readouterr().err
        assert "code of the reward 'mark' has changed" in said and "set a new output" in said
    assert result.before["reward"] == -first.before["reward"] != 0
    burnish.train(settings, steps=6)
    assert "has changed" not in capsys.readouterr().err
    assert [record["step"] for record in read_log() if "code_changed" in record] == [4]
    (finding,) = (f for f in burnish.diagnose(result.output)[0].findings if f.code == "code-changed")
    assert finding.steps == (4, 4) and "reward 'mark'" in finding.evidence
    assert json.dumps(finding.evidence) in (result.output / "report.html").read_text()

    write(tmp_path)
    burnish.evaluate(result.output, samples=0, data=settings["data"])
    assert "code of the reward 'mark' has changed" in capsys.readouterr().out
