"""Replies and references are built from columns, and the rows of any method can be read as prompts."""

import csv
import datetime
import json
from decimal import Decimal

import pyarrow
import pytest
import tiny
from datasets import ClassLabel, Dataset, Features, Sequence, Value
from pyarrow import parquet

import burnish
from burnish import InputError
from burnish.config.load import load_config, parse_overrides, split_stages
from burnish.data.held_out import load_data
from burnish.data.rows import load_rows
from burnish.results.generation_files import read_prompts
from burnish.training.inputs import row_use

TEMPLATE = '{{"intent": "{intent}", "slots": {slots}}}'
ROWS = [
    {"text": "Play Zoë", "intent": "Play", "slots": {"artist": "Zoë"}},
    {"text": "Hm", "intent": 'Say "a\\b"\nthen {slots}', "slots": {}},
    {"text": "Book", "intent": "Book", "slots": {"size": [1, 2.5], "late": True, "who": "it's 東京"}},
]
LABELS = [json.dumps({"intent": row["intent"], "slots": row["slots"]}, ensure_ascii=False) for row in ROWS]


def replies(source, template=TEMPLATE, reporter=None, **data):
    return [
        row.replies[0] for row in tiny.rows(source, "sft", reporter, completion_template=template, **data)
    ]


def save_csv(path, rows, write=json.dumps):
    with path.open("w", newline="", encoding="utf-8") as file:
        cells = [[write(v) if isinstance(v, dict | list) else v for v in row.values()] for row in rows]
        csv.writer(file).writerows([[name.title() for name in rows[0]], *cells])
    return path


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]


@pytest.mark.parametrize(
    "template",
    [TEMPLATE, '{"intent": "{intent}", "slots": {slots}}', '{"intent": {intent}, "slots": {slots}}'],
)
def test_the_reply_is_valid_json_and_the_reference_is_the_same(template):
    assert replies(ROWS, template) == LABELS
    prompts = tiny.rows(ROWS, completion_template=template)
    assert [(row.prompt, row.columns["answer"]) for row in prompts] == [
        (row["text"], label) for row, label in zip(ROWS, LABELS, strict=True)
    ]
    assert prompts.unread == ()


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_csv_gives_the_same_replies(tmp_path, write):
    file = save_csv(tmp_path / "rows.csv", ROWS, write)
    assert replies(file) == LABELS
    assert replies(file, "{slots}") == replies(ROWS, "{slots}")


def test_cells_of_a_csv_get_their_types_back(tmp_path):
    cells = ["0", "2.0", "TRUE", "", "007", "word", "['a' 'b']"]
    file, said = save_csv(tmp_path / "rows.csv", [{"text": "Q", "v": v} for v in cells]), tiny.Reporter()
    values = [json.loads(reply)["v"] for reply in replies(file, '{"v": {v}}', said)]
    assert json.dumps(values) == '[0, 2, true, null, "007", "word", ["a", "b"]]'
    assert "warning: 1 of 7 training rows have an empty 'v'" in said[-1]


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("{v}", 0, "0"),
        ("{v}", False, "false"),
        ("{v}", ["é", None], '["é", null]'),
        ("[{v}] done", 'a"b', '[a"b] done'),
        (r"\boxed{{{v}}}", 3.0, r"\boxed{3}"),
        (r"\frac{1}{2} {v} {{v}}", "x", r"\frac{1}{2} x {v}"),
        ('{"v": {v}}', None, '{"v": null}'),
        ('{"v": {v}}', "5", '{"v": "5"}'),
        ('{"v": {v}}', '{"a":"\\u00e9"}', '{"v": {"a": "é"}}'),
        ('{"v": {v}}', [Decimal("1.5"), datetime.date(2020, 1, 2)], '{"v": [1.5, "2020-01-02"]}'),
        ('{"v": "{v}"}', ["a"], '{"v": "[\\"a\\"]"}'),
        ('{"a": {"b": "is {v}"}}', '"', '{"a": {"b": "is \\""}}'),
        ('So "{v}": <a>["{v}"]</a>', "\\", 'So "\\": <a>["\\\\"]</a>'),
    ],
)
def test_a_cell_is_written_for_the_place_that_it_has(template, value, expected):
    assert replies([{"text": "Q", "v": value}], template) == [expected]


def test_a_prompt_template_writes_lists_as_json_and_text_as_it_is():
    (row,) = tiny.rows([{"q": 'a"b', "of": ["é"]}], prompt_template='{{"q": "{q}"}} {of}')
    assert row.prompt == '{{"q": "a"b"}} ["é"]'


def test_the_nulls_that_parquet_adds_to_objects_are_left_out(tmp_path):
    rows = [ROWS[0], ROWS[2]]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert [json.loads(reply)["slots"] for reply in replies(tmp_path / "rows.parquet")] == [
        row["slots"] for row in rows
    ]


def test_classes_are_written_by_name(tmp_path):
    names = ClassLabel(names=["bad", "good"])
    features = Features({"text": Value("string"), "label": names, "tags": Sequence(names)})
    table = Dataset.from_dict({"text": ["A", "B"], "label": [0, 1], "tags": [[1, 0], []]}, features)
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    for source in (table, tmp_path / "rows.parquet", tmp_path / "saved"):
        assert replies(source, "{class} {tags}", columns={"class": "label"}) == [
            'bad ["good", "bad"]',
            "good []",
        ]
    row = tiny.rows(table, prompt_template="{text} {label}")[0]
    assert (row.prompt, row.columns["label"]) == ("A 0", 0)
    with pytest.raises(InputError, match="row 1: 'label' is empty"):
        replies(Dataset.from_dict({"text": ["A"], "label": [-1], "tags": [[]]}, features), "{label}")


@pytest.mark.parametrize(
    ("cells", "template", "message"),
    [
        ({"intnet": "A"}, "{intent}", r"rows.jsonl, line 1 has no column 'intent'.*Did you mean 'intnet'"),
        ({"v": None}, "{v}", r"rows.jsonl, line 1: 'v' is empty.*Fill it in or remove the row"),
        ({"v": ""}, '{"v": "{v}"}', "is empty.*without its quotes"),
        ({"v": "{broken"}, '{"v": {v}}', "line 1: 'v' holds '{broken', which is not valid JSON"),
        ({"v": [float("nan")]}, "{v}", "cannot be written as JSON"),
        ({"v": 1}, '{{"v": {v}}', "opens like JSON and is not valid JSON"),
        ({"v": 1}, "v", "names no column"),
        ({"v": {"a": 1}}, "{v.a}", "only insert a whole column"),
        ({"v": 1}, r"\boxed{v}", r"Write \\boxed\{\{\{v\}\}\}"),
        ({"v": 1}, {"v": None}, "Put it in single quotes"),
    ],
)
def test_what_cannot_be_filled_in_says_where_and_why(tmp_path, cells, template, message):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "Q"} | cells))
    for method in ("sft", "grpo"):
        with pytest.raises(InputError, match=message):
            tiny.rows(tmp_path / "rows.jsonl", method, completion_template=template)


def test_a_row_that_has_a_reply_of_its_own():
    rows = [
        {"prompt": "Q", "completion": "old", "v": "new"},
        {"messages": chat("Q", "old"), "v": "new"},
        {"messages": chat("Q"), "v": "new"},
        {"messages": chat("Q", "own"), "v": None},
    ]
    said = tiny.Reporter()
    assert replies(rows, "{v}", said) == ["new", "new", "new", chat("Q", "own")[1:]]
    replaced, also_replaced, kept = said[1:]
    assert "'completion', which data.completion_template replaces" in replaced
    assert "'messages', which data.completion_template replaces" in also_replaced
    assert "have no 'v' for data.completion_template, so they keep the reply in 'messages'" in kept


def test_a_label_is_never_taken_for_the_prompt_and_a_response_may_be_labelled():
    (row,) = tiny.rows([{"question": "Why?", "text": "So."}], "sft", completion_template="{question}")
    assert (row.prompt, row.replies) == ("So.", ("Why?",))
    judged, said = [{"prompt": "Q", "response": "R", "label": 0}], tiny.Reporter()
    assert replies(judged, "{label}", said, prompt_template="{prompt} {response}") == ["0"]
    assert len(said) == 1
    replies(judged, "{label}", said, prompt_template="{prompt} {label}")
    assert any("show in their prompt every column" in line for line in said)


def test_an_empty_text_is_refused_and_spaces_around_a_label_are_named():
    with pytest.raises(InputError, match="row 1: 'text' is empty"):
        replies([{"text": None, "v": "a"}], "{v}", prompt_template="{text}")
    said = tiny.Reporter()
    assert replies([{"text": "Q", "v": "a "}], "{v}", said) == ["a "]
    assert "have spaces around their 'v'" in said[-1]


def test_a_rows_own_answer_is_the_reference():
    rows = [{"text": "Q", "v": "built", "answer": answer} for answer in (0, None, "")]
    assert [row.columns["answer"] for row in tiny.rows(rows, completion_template="{v}")] == [
        0,
        "built",
        "built",
    ]


def test_an_override_is_taken_as_text():
    assert parse_overrides(["data.completion_template={v}"]) == {"data.completion_template": "{v}"}


@pytest.mark.parametrize(
    ("record", "method", "template", "prompt", "answer"),
    [
        ({"prompt": "Q", "completion": "A"}, "sft", None, "Q", "A"),
        ({"problem": "Q", "solution": "So 4", "answer": 4}, "sft", None, "Q", 4),
        ({"instruction": "Q", "input": "I", "output": "A"}, "sft", None, "Q\n\nI", "A"),
        ({"messages": chat("Q", "A", "R", "B")}, "sft", None, chat("Q", "A", "R"), "B"),
        ({"messages": chat("Q", "A", "R")}, "sft", None, chat("Q"), "A"),
        ({"prompt": chat("Q"), "completion": chat("Q", "A")[1:]}, "sft", None, chat("Q"), "A"),
        ({"text": "Human: Q\n\nAssistant: A"}, "sft", None, chat("Q"), "A"),
        ({"text": "Once upon a time there"}, "sft", None, "Once upon a", " time there"),
        ({"text": "Q", "v": 0}, "sft", "{v}", "Q", "0"),
        ({"text": "Q", "v": 0, "answer": "own"}, "sft", "{v}", "Q", "own"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "dpo", None, "Q", "A"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B", "v": "C"}, "dpo", "{v}", "Q", "C"),
        ({"chosen": chat("Q", "A"), "rejected": chat("Q", "B")}, "dpo", None, chat("Q"), "A"),
        ({"chosen": "The sky is blue", "rejected": "The sky is red"}, "dpo", None, "The sky is", " blue"),
    ],
)
def test_every_shape_can_be_read_as_a_prompt_with_a_reference(record, method, template, prompt, answer):
    config = tiny.config(method=method, data={"train": [record | {"id": 7}], "completion_template": template})
    row = load_rows(config.data, row_use(config), "train", tiny.Reporter())[0].question
    assert (row.prompt, row.replies, row.columns["answer"], row.columns["id"]) == (prompt, (), answer, 7)


# Each method would count these prompts otherwise: it drops other rows, and reads further into a conversation.
UNEVEN = [{"messages": chat(f"Q{n}", "A", f"R{n}", "B" * (n % 4))} for n in range(60)]


def places(config):
    train, held_out = load_data(config.data, row_use(config), tiny.Reporter())
    return train.fingerprint, [row.place for row in train], [row.place for row in held_out]


def test_rows_with_questions_are_split_as_those_without():
    config = tiny.config(method="sft", data={"train": UNEVEN, "eval_split": 12, "max_eval_rows": 5})
    assert places(config) == places(config.model_copy(update={"rewards": []}))


@pytest.mark.parametrize(
    "settings",
    [{"completion_template": TEMPLATE}, {}, {"columns": {"prompt": "text", "completion": "label"}}],
)
def test_rows_without_labels_are_bare_prompts(settings):
    data = tiny.config(data={"eval": [{"text": "Q"}, {"text": "R", "intent": None}], **settings}).data
    assert [row.prompt for row, _ in read_prompts(data, tiny.Reporter())] == ["Q", "R"]


def test_a_parquet_map_is_written_as_an_object(tmp_path):
    slots = pyarrow.array([[("artist", "Toyan")], []], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    parquet.write_table(pyarrow.table({"text": ["Q", "R"], "slots": slots}), tmp_path / "rows.parquet")
    rows = tiny.rows(str(tmp_path / "rows.parquet"), "sft", completion_template="{slots}")
    assert [row.replies for row in rows] == [('{"artist": "Toyan"}',), ("{}",)]


@pytest.mark.parametrize("run", [{}, {"environment": "sysadmin"}])
def test_both_stages_hold_out_the_same_rows(run):
    first, main = split_stages(tiny.config(data={"train": UNEVEN, "eval_split": 12}, sft_first={}, **run))
    assert first.seed != main.seed
    (_, trained, measured), (_, _, held_out) = places(first), places(main)
    usable = {row.place for row in tiny.rows(UNEVEN, "sft")}
    assert len(held_out) == 12
    assert (set(measured), set(trained)) == (usable & set(held_out), usable - set(held_out))


def test_the_first_stage_inherits_the_data_unless_it_has_rows_of_its_own():
    data = {"train": {"hub": "a/b"}, "eval": "/test.csv", "system_prompt": "S", "columns": {"prompt": "q"}}
    own = {"completion_template": "{v}", "columns": {"v": "w"}}
    first, main = split_stages(tiny.config(data=data, sft_first={"data": own}))
    assert dict(first.data) == dict(main.data) | own | {"columns": {"prompt": "q", "v": "w"}}
    first, _ = split_stages(tiny.config(data=data, sft_first={"data": {"train": "/own.csv"}}))
    assert (first.data.system_prompt, first.data.eval, first.data.columns, first.rewards) == (
        None,
        None,
        {},
        [],
    )


@pytest.mark.parametrize(
    "own", [{"eval_split": None}, {"prompt_template": "{q}"}, {"columns": {"prompt": "q"}}]
)
def test_a_first_stage_may_not_move_the_split(own):
    with pytest.raises(InputError, match="could train on rows that the run holds out"):
        split_stages(tiny.config(data={"eval_split": 5}, sft_first={"data": own}))


def test_the_first_stage_is_measured_with_the_rewards_of_the_run():
    first, main = split_stages(tiny.config(sft_first={}, max_new_tokens=7, task_reward="math"))
    assert (first.rewards, first.max_new_tokens, first.task_reward) == (main.rewards, 7, "math")
    first, _ = split_stages(tiny.config(sft_first={"rewards": []}, task_reward="math"))
    assert (first.rewards, first.task_reward) == ([], None)


def test_one_file_trains_both_stages_on_a_table(settings, tmp_path):
    seen = set()

    def reward(completion, answer):
        seen.add(answer)
        return len(completion)

    data = {"train": save_csv(tmp_path / "rows.csv", ROWS), "completion_template": TEMPLATE, "eval_split": 1}
    burnish.train(settings | {"data": data, "rewards": [reward], "steps": 1, "sft_first": {"steps": 1}})
    assert seen == set(LABELS)
    first, main = (load_config(tmp_path / name / "config.yaml") for name in ("run-sft", "run"))
    assert places(first)[1:] == places(main)[1:]
