"""What the `math` reward takes as the answer and as the reference, and the process that it grades in."""

import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from burnish.data.row import Row
from burnish.rewards.base import Batch, Completion
from burnish.rewards.formats import JsonSchema
from burnish.rewards.math_reward import Math
from burnish.rewards.text import Exact, Regex


@pytest.fixture(scope="module")
def math():
    with closing(Math(timeout=30)) as reward:
        yield reward


def grade(reward, reference, *texts, prefill=""):
    row = Row("line 1", "?", {"answer": reference})
    return reward.score(Batch([Completion(row, text, prefill=prefill) for text in texts]))


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>", "</think>"),
        ("<reasoning>\n", "\n</reasoning>\n"),
        ("<seed:think>", "</seed:think>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|channel|>analysis<|message|>", "assistant<|channel|>final <|constrain|>json<|message|>"),
    ],
)
def test_only_what_follows_the_reasoning_is_graded(math, opening, closing):
    for reward in (math, Exact(), Regex("12"), JsonSchema({"const": 12})):
        texts = [rf"Perhaps \boxed{{15}}. No.{closing}12", rf"Perhaps \boxed{{12}}. No.{closing}It is 15."]
        texts += [f"Perhaps 12{closing}I cannot tell.", r"Perhaps \boxed{12}, but", "12"]
        texts += [f"Hm.{closing}{opening}12"]
        assert grade(reward, "12", *(opening + text for text in texts)) == [1, 0, 0, 0, 0, 0]
        assert grade(reward, "12", *texts, prefill=opening) == [1, 0, 0, 0, 0, 0]


def test_a_pattern_that_names_a_delimiter_reads_the_whole_turn():
    assert grade(Regex(r"^\[THINK\].+\[/THINK\]\d"), "", "[THINK]a[/THINK]1", "1") == [1, 0]
    assert grade(Exact(extract="</think>(.*)"), "1", "<think>a</think>1", "1") == [1, 0]
    assert grade(Regex("wait", reasoning=True), "", "<think>wait</think>1") == [1]


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            "4.5e33",
            [r"\boxed{4.5 \times 10^{33}}", "It is 4.5E+33.", "4.5 x 10^33 J"],
            [r"\boxed{148.5e}", "4.5"],
        ),
        ("3:30", [r"\boxed{3:30}", "We leave at 03:30."], [r"\boxed{1:10}", "0.1", "3:30 or 4:30"]),
        ("4:00", [r"\boxed{4:00 \text{ p.m.}}"], [r"\boxed{5:00}"]),
        ("7:12", [r"\boxed{7:12}", r"\boxed{\frac{7}{12}}"], [r"\boxed{12:7}"]),
        ("3e-4", [r"\boxed{0.0003}", r"\boxed{3e-4}", "3 \u00d7 10⁻⁴"], [r"\boxed{3e - 4}", "3"]),
        (
            "1.6e-19",
            [r"\boxed{1.6 \cdot 10^{-19}}"],
            ["0", r"\boxed{1.7e-19}", r"\boxed{1.6 \times 10^{-18}}"],
        ),
        (r"\frac{1}{2^{99}}", [r"\boxed{2^{-99}}"], [r"\boxed{\frac{1}{2^{98}}}"]),
        ("2e - 1", [r"\boxed{2e-1}"], ["0.2"]),
        (r"\frac13", ["0.333333", "1/3"], ["0.33"]),
        ("9 (apples)", [r"\boxed{9}", r"\boxed{9 apples}", "She has 9 apples."], ["8"]),
        ("12 square feet", ["12", r"\boxed{12 \text{ ft}^2}"], ["2"]),
        ("60 km/h", ["60", r"\boxed{60 km/h}"], ["6"]),
        ("2ab", [r"\boxed{2ba}", "It is $2ab$."], [r"\boxed{2}"]),
        (
            "7",
            ["Of 20 answers, 13 are wrong.\n#### 7", "#### Result\nIt is 7."],
            ["The answer is 7?\n#### 8"],
        ),
        ("2 pi", [r"\boxed{2\pi}"], ["2"]),
        ("90°", ["90", r"\boxed{90^\circ}"], ["9"]),
        ("52_8", [r"\boxed{52_{8}}"], [r"\boxed{52_9}"]),
        ("5 N", [r"\boxed{5 \text{ N}}"], [r"\boxed{5 \text{ N or } 6 \text{ N}}"]),
        ("B", ["The answer is B. Option A is wrong.", "I choose B.", "B is correct."], ["B) 1\nC) 2"]),
        ("5 m", ["5"], ["6 m"]),
        ("2 xy", [r"\boxed{2yx}"], ["2"]),
        ("$1,250.50", ["It costs $1250.5.", r"\boxed{\$1{,}250.50}"], ["1250", "250.50"]),
        (
            "1 000 000",
            ["1,000,000", r"\boxed{1\,000\,000}", r"\boxed{1 000 000}", r"\boxed{10^6}"],
            ["1", "0"],
        ),
        ("12.5%", ["12.5", "0.125", r"\boxed{12.5}\%", "1/8"], ["125%", "0.125%"]),
        ("25", ["25%", "<answer>25</answer>", r"\boxed{25}. I put it in \boxed{}."], [r"\boxed{25", "2500"]),
        ("-5", ["It is \u22125.", "He has -$5.", "\\boxed{\u22125}"], ["5"]),
        ("5", ["8 - 3 = 5", "**5**"], ["It is \u22125.", r"It is 5\sqrt{2}.", "5e3", "5 1/2"]),
        (r"2\sqrt{3}", [r"It is 2 \sqrt{3} cm.", r"\sqrt{12}"], ["2"]),
        ("3 1/2", [r"\boxed{3.5}", r"\boxed{3\frac{1}{2}}", "3½"], [r"\boxed{2}", r"\boxed{1.5}"]),
        ("3.5", [r"\boxed{3 1/2}", "It is 3 1/2 cups.", r"It is 3\frac{1}{2} cups."], ["1/2"]),
        ("1", ["It is 1 cup."], ["It is 3 1/2 cups."]),
        ("-2 1/4", ["-2.25", r"\boxed{-2\frac14}"], ["-1.75"]),
        (
            "C",
            ["The answer is C.", "Answer: (C)", "C", r"\boxed{\textbf{(C)}\ 12}"],
            ["The answer is B.", ""],
        ),
        (
            r"\text{(C)}",
            ["**C**", "C) 12", "A is out, so it is C."],
            ["Answer: C or D", "C, D", r"\boxed{C+1}"],
        ),
        ("A", ["A.", "The correct option is A because 2 > 1."], ["A cat. The answer is B.", "A guess: B"]),
        (
            "no",
            ["No, it is odd.", r"\boxed{\text{No}}", "The answer is no."],
            [r"\boxed{on}", "Yes", "no or yes"],
        ),
        (
            "$1$ or $2$",
            [r"\boxed{2, 1}", r"$x = \boxed{1}$ or $x = \boxed{2}$"],
            [r"\boxed{2}", r"\boxed{1,2,3}"],
        ),
        ("1, 2", [r"$\boxed{1}$, and the other root is $\boxed{2}$"], [r"\boxed{3}, \boxed{1}, \boxed{2}"]),
        (r"$2$\pi", [r"\boxed{2\pi}"], ["2"]),
        ("(1, 2)", [r"\boxed{(1,2)}"], [r"\boxed{(2,1)}"]),
        ("2", [r"\boxed{2} or \boxed{2.0}"], [r"\boxed{1} or maybe \boxed{2}", r"\boxed{1} \boxed{2}"]),
        (r"<think>\boxed{1}</think>So $\boxed{2}$.", ["2"], ["1"]),
    ],
)
def test_the_whole_answer_meets_the_whole_reference(math, reference, right, wrong):
    expected = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    assert dict(zip(expected, grade(math, reference, *expected), strict=True)) == expected


@pytest.mark.parametrize(
    "form",
    [
        "{} or {}",
        "The answer is {} or {}.",
        "The answer is either **{}** or **{}**.",
        "The answer is {}, or maybe {}.",
        "The answer is {} (or possibly {}).",
        "The answer is {}. Or {}?",
        "The answer is {}, perhaps {}.",
        "The answer is {}, 9 or {}.",
        "The answer is between {} and {}.",
        "She has {} apples or {} apples.",
        "It costs ${} or ${}.",
        "So x = {} or x = {}.",
        "The answer is ${}$ or ${}$.",
        r"The answer is \({}\) or \({}\).",
        r"\boxed{{{} or {}}}",
        r"\boxed{{{} \text{{ or }} {}}}",
        "#### {} or {}",
        "<answer>{} or {}</answer>",
    ],
)
def test_a_hedge_is_wrong_whichever_of_its_values_is_right(math, form):
    for pair in (("3", "4"), ("1/2", "1/3"), ("3:30", "4:30")):
        for reference in pair:
            assert grade(math, reference, form.format(*pair)) == [0], reference


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            "3",
            ["It took 5 or 6 tries. The answer is 3.", "It is 3 or 3.0.", r"x = -1 or $\boxed{3}$."],
            [r"$\boxed{3}$, or maybe 4.", r"\boxed{3} or 4"],
        ),
        ("90", ["The answer is 90 minutes or 1.5 hours.", r"\boxed{90} minutes, or 1.5 hours"], ["80 or 90"]),
        (
            "1/3",
            ["The answer is 1/3 or 0.33.", r"$\boxed{\frac{1}{3}}$, or 33%."],
            [r"The answer is $\frac{1}{2}$ or $\frac{1}{3}$.", r"\boxed{\frac13} or \frac{1}{4}"],
        ),
        ("0.5", ["The answer is $0.50 or 50 cents."], ["The answer is 0.5 or 0.6."]),
        ("1, 2", ["So $x = 1$ or $x = 2$."], ["So $x = 1$ or $x = 3$."]),
    ],
)
def test_working_a_restatement_and_a_list_of_solutions_are_no_hedges(math, reference, right, wrong):
    assert grade(math, reference, *right, *wrong) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    "reference",
    [
        "3 million",
        r"3 \text{ million}",
        r"2 \text{ h } 30 \text{ min}",
        r"\boxed{1}. The other is \boxed{2}.",
        "2 hours 30 minutes",
        "$1$ if $x > 0$",
        "(B) 12",
        "2024-03-01",
        "3-5",
        "3 4",
        "1 + 2 +",
        "4 pm",
    ],
)
def test_a_reference_that_is_understood_only_in_part_is_reported(math, reference):
    rows = [Row("line 1", "?", {"answer": answer}) for answer in (reference, "1")]
    assert "1 of 2 rows" in "".join(math.check(rows))
    assert grade(math, reference, "3") == [None]


UNGUARDED_SCRIPT = r"""
from burnish.rewards.math_worker import Grader
grader = Grader()
print(grader.grade("2", "2", 60), flush=True)
grader.grade("2", r"\boxed{9^{9^{9^{9}}}}", 600)
"""


def test_a_script_needs_no_main_guard_and_leaves_no_process_when_it_is_killed(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    (folder := tmp_path / "work").mkdir()
    (folder / "random.py").write_text("raise SystemExit")
    command, quiet = [sys.executable, tmp_path / "script.py"], subprocess.DEVNULL
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=quiet, text=True) as script:
        assert script.stdout.readline() == "True\n"
        children = psutil.Process(script.pid).children()
        psutil.wait_procs(children, 1)  # the worker gets into the power
        script.kill()
        assert script.communicate(timeout=60)[0] == ""  # the pipe ends once every child has gone
    assert children
