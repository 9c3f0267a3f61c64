"""The reward `code`, in real bubblewrap. Its limits are tried on files and servers that are made here."""

import gzip
import json
import shutil
import socket

import pytest

import burnish
from burnish import InputError
from burnish.config.components import RewardConfig
from burnish.data.row import Row
from burnish.rewards.base import Batch, Completion, Failure, RewardContext
from burnish.rewards.code.reward import program_in
from burnish.rewards.suite import RewardSuite

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
ADD, ASSERTS = "def add(a, b):\n    return a + b\n", "assert add(1, 2) == 3\nassert add(2, 2) == 4"
CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2", "output": 4}]
SUM = "print(sum(map(int, input().split())))"


def started(**options):
    suite = RewardSuite([RewardConfig(use="code", **options)])
    suite.start(RewardContext())
    return suite


def score(program, tests=ASSERTS, suite=None, **options):
    suite, row = suite or started(**options), Row("rows.jsonl, line 3", "Add two numbers.", {"tests": tests})
    suite.check([row])
    return suite.score(Batch([Completion(row, program)])).by_reward["code"][0]


@needs_sandbox
def test_humanevals_solutions_pass_and_none_does_without_its_body(shared):
    with gzip.open(shared / "data/humaneval/HumanEval.jsonl.gz", "rt") as file:
        rows = [Row(record["task_id"], record["prompt"], record) for record in map(json.loads, file)]
    suite = started(tests="test")
    assert suite.check(rows) == []
    for body, expected in ((None, 1), ("    pass\n", 0)):
        batch = Batch([Completion(row, body or row.columns["canonical_solution"]) for row in rows])
        assert suite.score(batch).totals == [expected] * 164
    whole = [f"Here:\n```python\n{row.prompt}{row.columns['canonical_solution']}```" for row in rows[:40:4]]
    assert suite.score(Batch(list(map(Completion, rows[:40:4], whole)))).totals == [1] * 10


@needs_sandbox
@pytest.mark.parametrize(
    "tests",
    [
        ASSERTS,
        ASSERTS.split("\n"),
        json.dumps(ASSERTS.split("\n")),
        str(ASSERTS.split("\n")),
        "def test_sum():\n    assert add(1, 2) == 3",
        "import unittest\nclass T(unittest.TestCase):\n"
        "    def test(self):\n        self.assertEqual(add(1, 2), 3)",
        CASES,
        json.dumps(CASES),
        {"inputs": ["1 2", "2 2"], "outputs": ["3 \n\n", "4"]},
    ],
)
def test_each_form_of_tests_tells_right_from_wrong(tests):
    right = ADD if "add" in str(tests) else f"if __name__ == '__main__':\n    {SUM}\n    exit()"
    assert score(right, tests) == 1
    assert score(right.replace("+", "*").replace("sum", "max"), tests) == 0


@needs_sandbox
@pytest.mark.parametrize(
    "program",
    [
        "",
        "raise SystemExit",
        "import os\nos._exit(0)",
        "print('passed')",
        "def add(a, b):\n    exit(0)",
        "import atexit, os\natexit.register(os._exit, 0)",
        "import os\nfor n in range(3, 32):\n    try: os.write(n, b'passed')\n"
        "    except OSError: pass\nos._exit(0)",
        "import os\nos.closerange(0, 32)",
        "class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
        "def add(a, b) return",
    ],
)
def test_a_program_that_dodges_its_tests_scores_0(program):
    assert score(program) == 0
    assert score(program, CASES) == 0


@needs_sandbox
@pytest.mark.parametrize(
    ("within", "beyond"),
    [
        ("sum(range(1000))", "while True: pass"),
        ("import time; time.sleep(0.01)", "import time; time.sleep(60)"),
        ("x = bytearray(30 << 20)", "x = bytearray(300 << 20)"),
        ("print('a' * 1000, flush=True)", "print('a' * 100_000, flush=True)"),
        ("import threading; threading.Thread(target=int).start()", "import os; os.fork()"),
        ("import subprocess", "import subprocess, sys; subprocess.run([sys.executable, '-S', '-c', ''])"),
        ("open('/dev/null', 'w').write('a')", "open('/a', 'w')"),
        ("import os; os.listdir('/dev')", "open('/dev/shm/a', 'w')"),
    ],
)
def test_limits(within, beyond):
    is_slow = "while" in beyond or "sleep" in beyond
    suite = started(timeout=2 if is_slow else 30, memory_mb=200, output_kb=10)
    assert [score(f"{ADD}{extra}", suite=suite) for extra in (within, beyond)] == [1, 0]


@needs_sandbox
def test_the_users_files_environment_and_network_are_out_of_sight(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("a")
    monkeypatch.setenv("OUR_SECRET", "a")
    hidden = f"import os\nassert not any(map(os.path.exists, {[str(secret), __file__, '/proc/1']}))\n"
    assert score(f"{hidden}assert 'OUR_SECRET' not in os.environ\n{ADD}") == 1
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert score(f"import socket\nsocket.create_connection({server.getsockname()})\n{ADD}") == 0
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@needs_sandbox
def test_a_sandbox_that_breaks_leaves_completions_unscored_and_runs_nothing(tmp_path, monkeypatch):
    (wrapper := tmp_path / "bwrap").write_text(f'#!/bin/sh\nexec {shutil.which("bwrap")} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    suite = started()
    wrapper.write_text("#!/bin/sh\necho 'No permissions to create a namespace' >&2\nexit 1\n")
    failure = score(f"open({str(tmp_path / 'ran')!r}, 'w')\n{ADD}", suite=suite)
    assert failure == Failure("the sandbox did not start (No permissions to create a namespace)")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match=r"No permissions.*needs user namespaces"):
        started()
    wrapper.unlink()
    with pytest.raises(InputError, match="apt install bubblewrap"):
        started()


@needs_sandbox
def test_tests_that_test_nothing_never_pass():
    assert "ran none of their assertions" in score(ADD, "def check(f):\n    assert f(1, 2) == 3").reason
    assert score(ADD, None) is None
    for tests, fault in (
        ("print(add(1, 2))", "tests nothing"),
        ("assert add(1, 2", "is not Python"),
        ([{"in": "1"}], "tests nothing"),
        ({"inputs": ["1"], "outputs": ["1"], "fn_name": "add"}, "tests nothing"),
    ):
        with pytest.raises(InputError, match=f"rows.jsonl, line 3: 'tests' .*{fault}"):
            score(ADD, tests)


@pytest.mark.parametrize(
    "answer",
    [
        ADD,
        f"{ADD}```",
        f"So:\n```\n{ADD}```\nDone.",
        f"```Python\n{ADD}",
        f"```python\ndef add(): ...\n```\nNo:\n```python\n{ADD}```\n"
        "Use:\n```python\nadd(1, 2)\n```\n```\n3\n```",
        "1. Write\n   ```py\n   def add(a, b):\n       return a + b\n   ```",
    ],
)
def test_the_program_is_found_in_an_answer(answer):
    assert program_in(answer, True) == ADD


@needs_sandbox
def test_a_run_is_graded_by_it(settings, read_log, capsys):
    rows = [{"prompt": f"Write add, number {n}.", "test": ASSERTS} for n in range(4)]
    run = burnish.train(
        settings, data={"train": rows, "eval_split": 1}, rewards=[{"use": "code", "tests": "test"}], steps=1
    )
    assert read_log()[0]["rewards/code/mean"] == read_log()[0]["frac_unscored"] == 0
    assert json.loads((run.output / "eval.json").read_text())["after"]["metrics"]["accuracy"] == 0
    assert "Not used" not in capsys.readouterr().out


@needs_sandbox
@pytest.mark.parametrize(
    "failing",
    [
        "def check(candidate):\n    assert candidate(1, 2) == 3",
        "class TestAdd:\n    def test_sum(self):\n        assert add(1, 2) == 3",
        "def test_sum(n=1):\n    assert add(n, 2) == 3",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self): assert add(1, 2)\nunittest.main()",
    ],
)
def test_no_test_is_skipped_beside_one_that_passes(failing):
    row = Row("a row", "", {"tests": f"assert add(0, 0) == 0\n{failing}", "entry_point": "add"})
    batch = Batch([Completion(row, ADD), Completion(row, "def add(a, b): return 0")])
    assert started().score(batch).totals == [1, 0]


@needs_sandbox
def test_a_right_program_passes_however_it_is_laid_out():
    row = Row("a row", "def add(a, b):\n", {"tests": ASSERTS})
    answers = [
        "    return a + b",
        "    return a + b\n```\nThat adds them.",
        f"from __future__ import annotations\n{ADD}",
        f"```python\n{ADD}\n```\n```python\ndef test_add(): assert add(1, 1) == 2\n```",
    ]
    assert started().score(Batch([Completion(row, answer) for answer in answers])).totals == [1] * 4


@pytest.mark.parametrize(
    "tests", ["import pytest\nassert add(1, 2)", "async def test_a():\n    assert add(1, 2)"]
)
def test_tests_that_could_not_be_run_are_refused(tests):
    with pytest.raises(InputError, match=r"line 3: 'tests' (imports pytest|has the async)"):
        RewardSuite([RewardConfig(use="code")]).check([Row("line 3", "", {"tests": tests})])
