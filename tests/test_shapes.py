"""Each shape of data becomes the same kind of row, with no help."""

import json

import pytest
import tiny
from datasets import Dataset

from burnish import InputError


def chat(*turns):
    """Turns such as "u:Hi"."""
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def parts(messages):
    return [
        m
        | {
            "content": [{"type": "text", "value": m["content"]}],
            "loss_weight": float(m["role"] == "assistant"),
        }
        for m in messages
    ]


def share_gpt(messages):
    return [
        {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in messages
    ]


def read(record, method, **data):
    (row,) = tiny.rows([record], method, **data)
    return row.prompt, *row.replies


TALK = chat("u:Q", "a:A", "u:R", "a:B")
HH = "\n\nHuman: Q\n\nAssistant: A\n\nHuman: R\n\nAssistant:"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q", "completion": " A"}, ("Q", " A")),
        ({"question": "Q", "answer": 7}, ("Q", "7")),
        ({"problem": "Q", "solution": "So A", "answer": "A"}, ("Q", "So A")),
        ({"instruction": "Q", "input": "", "output": "A"}, ("Q", "A")),
        ({"instruction": "Q", "input": "I", "output": "A"}, ("Q\n\nI", "A")),
        ({"instruction": "Q", "context": "I", "response": "A"}, ("Q\n\nI", "A")),
        ({"instruction": "R", "output": "B", "history": [["Q", "A"]]}, (TALK[:3], "B")),
        ({"input": "Q", "output": "A"}, ("Q", "A")),
        ({"prompt": TALK[:3], "completion": TALK[3:]}, (TALK[:3], TALK[3:])),
        ({"messages": TALK}, (TALK[:1], TALK[1:])),
        ({"prompt": "Q", "messages": TALK}, (TALK[:1], TALK[1:])),
        ({"messages": parts(TALK)}, (TALK[:1], TALK[1:])),
        ({"conversations": share_gpt(TALK)}, (TALK[:1], TALK[1:])),
        ({"messages": TALK[:3], "answer": "B"}, (TALK[:3], "B")),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ("Q", "A")),
        ({"text": f"{HH} B"}, (TALK[:1], TALK[1:])),
        ({"prompt": "Q", "chosen": "A", "rejected": "", "tools": float("nan")}, ("Q", "A")),
        ({"instruction": "Q", "input": "", "context": "I", "output": "A"}, ("Q\n\nI", "A")),
        ({"prompt": "Q", "completion": "Human: a primate."}, ("Q", "Human: a primate.")),
        (
            {"prompt": "Q", "completion": '[{"from": "Rome", "value": 3}]'},
            ("Q", '[{"from": "Rome", "value": 3}]'),
        ),
        ({"text": "Once upon"}, ("", "Once upon")),
    ],
)
def test_sft(record, expected):
    assert read(record, "sft") == expected


OTHER = chat("a:C")
PAIR = (TALK[:3], TALK[3:], OTHER)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ("Q", "A", "B")),
        ({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}, ("Q", "A", "B")),
        ({"question": "Q", "chatgpt": "A", "llama2-13b-chat": "B"}, ("Q", "A", "B")),
        ({"prompt": TALK[:3], "chosen": TALK[3:], "rejected": OTHER}, PAIR),
        ({"chosen": TALK, "rejected": TALK[:3] + OTHER}, PAIR),
        ({"prompt": "R", "chosen": TALK, "rejected": TALK[:3] + OTHER, "messages": TALK}, PAIR),
        ({"chosen_messages": parts(TALK), "rejected_messages": parts(TALK[:3] + OTHER)}, PAIR),
        (
            {
                "conversations": share_gpt(TALK[:3]),
                "chosen": share_gpt(TALK)[3],
                "rejected": share_gpt(OTHER)[0],
            },
            PAIR,
        ),
        ({"chosen": f"{HH} B", "rejected": f"{HH} C"}, PAIR),
        ({"prompt": HH, "chosen": " B", "rejected": " C"}, (TALK[:3], "B", "C")),
        ({"chosen": f"{HH} B\n\nAssistant: D", "rejected": f"{HH} C"}, (TALK[:3], chat("a:B\n\nD"), OTHER)),
        ({"chosen": TALK, "rejected": chat("u:Q", "a:C")}, (TALK[:1], TALK[1:], OTHER)),
        ({"messages": TALK, "chosen": "B", "rejected": "C"}, (TALK[:3], "B", "C")),
        ({"prompt": "R", "chosen": TALK, "rejected": "C"}, PAIR),
        ({"prompt": "R", "chosen": TALK[1:], "rejected": TALK[1:3] + OTHER}, (TALK[1:3], TALK[3:], OTHER)),
        ({"prompt": "Q", "chosen": TALK[1:], "rejected": OTHER}, (TALK[:1], TALK[1:], OTHER)),
        ({"chosen": "The sky is blue", "rejected": "The sky is black"}, ("The sky is", " blue", " black")),
        ({"chosen": "It is so", "rejected": "It is so long"}, ("It is", " so", " so long")),
    ],
)
def test_dpo(record, expected):
    assert read(record, "dpo") == expected


def test_grpo_takes_the_prompt_and_never_the_answer():
    for record in (
        {"messages": TALK},
        {"conversations": share_gpt(TALK)},
        {"chosen": f"{HH} B", "rejected": f"{HH} C"},
    ):
        assert read(record, "grpo") == (TALK[:3],)
    verl = {"prompt": TALK[:1], "data_source": "x", "reward_model": {"style": "rule", "ground_truth": "7"}}
    assert tiny.rows([verl])[0].columns["answer"] == "7"


def test_tool_calls_come_to_one_form():
    function, schema = {"name": "f", "arguments": {"x": None}}, {"name": "f", "parameters": {}}
    quoted = {"type": "function", "function": function | {"arguments": json.dumps(function["arguments"])}}
    openai = [*chat("u:Q"), {"role": "assistant", "content": None, "tool_calls": [quoted]}, *chat("t:7")]
    turns = [("human", "Q"), ("function_call", json.dumps(function)), ("observation", "7")]
    rows = tiny.rows(
        [
            {"messages": openai, "tools": [{"type": "function", "function": schema}]},
            {
                "conversations": [{"from": who, "value": text} for who, text in turns],
                "tools": json.dumps([schema]),
            },
        ],
        "sft",
    )
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    for row in rows:
        assert (row.replies, row.tools) == (
            ([call, *chat("t:7")],),
            [{"type": "function", "function": schema}],
        )


def test_a_mapping_and_a_template_cover_the_rest():
    record = {"Story": "S", "ask": "Q", "n": 2.0, "gold": "A"}
    template = r"{story} {ask} x{n}: \boxed{} \text{{n}} {1}"
    expected = (r"S Q x2: \boxed{} \text{n} {1}", "A")
    assert read(record, "sft", prompt_template=template, columns={"completion": "gold"}) == expected
    assert read(record | {"prompt": "no"}, "grpo", columns={"prompt": "ask"}) == ("Q",)


@pytest.mark.parametrize(
    ("record", "method", "data", "message"),
    [
        ({"prompt": "Q", "gold": "A"}, "sft", {}, "has no reply.*data.columns.completion"),
        ({"prompt": "Q", "completion": "A"}, "dpo", {}, "has no pair of replies"),
        ({"task": "Q", "chosen": "A", "rejected": "B"}, "dpo", {}, "has no prompt.*data.columns.prompt"),
        ({"messages": [TALK[0], TALK[1] | {"weight": 0.5}]}, "sft", {}, "weight of 0.5"),
        ({"question": "Q"}, "grpo", {"prompt_template": "{qestion}"}, "Did you mean 'question'"),
        ({"question": "Q"}, "grpo", {"prompt_template": "Hi"}, "names no column"),
        (
            {"question": "Q", "answer": 1},
            "grpo",
            {"prompt_template": r"{question} \boxed{answer}"},
            "own prompt",
        ),
        (
            {"problem": "Q", "solution": "S", "answer": 1},
            "sft",
            {"prompt_template": "{answer}"},
            "own prompt",
        ),
        (
            {"q": "Q", "g": 1},
            "grpo",
            {"prompt_template": "{q} {g}", "columns": {"answer": "g"}},
            "own prompt",
        ),
        (
            {"q": "Q", "chosen": TALK, "rejected": OTHER},
            "dpo",
            {"prompt_template": "{q}"},
            "no prompt to build",
        ),
        (
            {"prompt": "Q", "output": "A", "fix": None},
            "sft",
            {"columns": {"answer": "fix"}},
            "reply is empty",
        ),
        ({"prompt": "Q", "completion": " "}, "sft", {}, "no usable rows: 1 of 1.*a reply is empty"),
    ],
)
def test_what_cannot_be_read_says_how_to_name_it(record, method, data, message):
    with pytest.raises(InputError, match=message):
        read(record, method, **data)


def test_it_says_what_it_recognised_and_what_it_dropped():
    sides = [("A", "B"), ("A", "A"), ("A", ""), (None, "B")]
    records = [{"prompt": "Q", "chosen": a, "rejected": b, "score": 1} for a, b in sides]
    records.append({"chosen": TALK, "rejected": chat("u:Q", "a:A", "u:other", "a:B")})
    assert len(tiny.rows(records, "dpo", said := tiny.Reporter())) == 1
    assert said == [
        "data.train: 1 row of prompt / chosen / rejected (text). Not used: score.",
        "warning: 2 of 5 training rows dropped: a reply is empty (such as data.train, row 3).",
        "warning: 1 of 5 training rows dropped: the two replies are the same (such as data.train, row 2).",
        "warning: 1 of 5 training rows dropped: the two conversations do not part at an assistant's turn "
        "(such as data.train, row 5).",
    ]


LISTED = json.dumps(chat("a:inner"))


@pytest.mark.parametrize("text", [LISTED, json.dumps(TALK), LISTED[:-9] + '"content"', f"{HH} B"])
def test_a_reply_that_only_looks_like_messages_stays_as_written(text):
    assert read({"prompt": "Write it.", "completion": text}, "sft") == ("Write it.", text)
    assert read({"prompt": TALK[:1], "completion": text}, "sft") == (TALK[:1], text)


def test_strings_hold_messages_where_the_row_shows_that_they_do():
    assert read({"prompt": "Write it.", "chosen": LISTED, "rejected": "B"}, "dpo")[1] == LISTED
    assert read({"prompt": json.dumps(TALK[:1]), "completion": LISTED}, "sft") == (TALK[:1], chat("a:inner"))
    sides = {"chosen": json.dumps(TALK), "rejected": json.dumps(TALK[:3] + OTHER)}
    assert read(sides, "dpo") == read(sides | {"prompt": "Q"}, "dpo") == PAIR


def test_a_table_that_datasets_wrote_reads_as_its_rows_do(tmp_path):
    calls = [{"type": "function", "function": {"name": name, "arguments": {name: "x"}}} for name in "fg"]
    awkward = chat('u:It\'s "{a} {b}"\n array(1, dtype=object)', "a:}\n {")
    records = [
        {"messages": awkward},
        {"messages": [*chat("u:Q"), {"role": "assistant", "content": "", "tool_calls": calls}, *TALK[1:]]},
    ]
    Dataset.from_list(records).to_csv(tmp_path / "d.csv")
    found, expected = (tiny.rows(source, "sft") for source in (tmp_path / "d.csv", records))
    assert [(r.prompt, r.replies) for r in found] == [(r.prompt, r.replies) for r in expected]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "reasoning", "text": "So"},
        {"type": "reasoning", "value": "So"},
        {"type": "thinking", "thinking": "So", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "So"}]},
    ],
)
def test_a_part_of_reasoning_is_the_messages_reasoning(part):
    reply = {"role": "assistant", "content": [part, {"type": "text", "text": "A"}]}
    assert read({"messages": [TALK[0], reply]}, "sft")[1] == [TALK[1] | {"reasoning_content": "So"}]


@pytest.mark.parametrize(
    "cells",
    [
        {"chat_template_kwargs": {"enable_thinking": False, "effort": None}},
        {"Chat_Template_Kwargs": '{"enable_thinking": false}'},
        {"chat_template_kwargs": "{'enable_thinking': False}"},
        {"enable_thinking": "False"},
    ],
)
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_a_row_gives_its_template_options(cells, method):
    pair = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    rows = tiny.rows([pair, pair | cells], method)
    assert [row.template_options for row in rows] == [None, {"enable_thinking": False}]
    assert not cells.keys() & rows.unread


@pytest.mark.parametrize("options", ["off", [1]])
def test_template_options_that_are_not_options_are_refused(options):
    with pytest.raises(InputError, match="row 1: 'chat_template_kwargs'"):
        read({"prompt": "Q", "chat_template_kwargs": options}, "grpo")


@pytest.mark.parametrize(
    "cells",
    [
        {"tools": "pen and paper"},
        {"tools": [{"id": 4}]},
        {"tools": [{"name": "saw", "price": 3}]},
        {"system": {"os": "linux"}},
        {"passage": "Two and three."},
    ],
)
def test_a_column_that_is_not_for_the_prompt_is_left_for_rewards(cells):
    rows = tiny.rows([{"prompt": "Q"}, {"prompt": "Q"} | cells])
    assert (rows[1].tools, rows[1].system, rows.unread) == (None, None, tuple(cells))
    assert rows[1].columns == {"prompt": "Q"} | cells


def test_a_system_column_that_gives_way_is_named():
    tiny.rows(
        [{"system": "Be brief.", "messages": chat("s:Be kind.") + TALK}], "sft", said := tiny.Reporter()
    )
    assert "used in place of their 'system'" in said[1]


def test_a_tables_number_is_trained_as_written_and_graded_as_a_number(tmp_path):
    for name, answer in (("point", "3.0"), ("whole", "3")):
        (tmp_path / f"{name}.csv").write_text(f"question,answer\nVersion?,{answer}\n")
    point, whole = (tiny.rows(tmp_path / f"{name}.csv", "sft") for name in ("point", "whole"))
    assert (point[0].replies, tiny.rows(tmp_path / "point.csv")[0].columns["answer"]) == (("3.0",), "3")
    assert point.fingerprint == whole.fingerprint  # as in stored runs
