"""A table of texts and labels never trains as running text in silence."""

import pytest
import tiny
import yaml

from burnish import InputError


def warnings(record, **data):
    said = tiny.Reporter()
    assert tiny.rows([record], "sft", said, **data)[0].replies == (record["text"],)
    return [line for line in said if line.startswith("warning")]


def pasted(record, message):
    (row,) = tiny.rows([record], "sft", **yaml.safe_load(message.partition("under 'data':\n")[2]))
    return row.prompt, *row.replies


@pytest.mark.parametrize(
    ("labels", "reply"),
    [
        ({"intent": "Play", "slots": {"a": "b"}}, '{"intent": "Play", "slots": {"a": "b"}}'),
        ({"intent": "Play", "slots": '{"a": "b"}'}, '{"intent": "Play", "slots": {"a": "b"}}'),
        ({"label": 2}, "2"),
        ({"category_id": 0}, "0"),
        ({"summary": "Longer than the text"}, "Longer than the text"),
    ],
)
def test_the_warning_has_templates_that_work_when_pasted(labels, reply):
    record = {"id": 1, "text": "Q", **labels}
    (warning,) = warnings(record)
    assert f"will NOT learn {', '.join(labels)}." in warning
    assert pasted(record, warning) == ("Q", reply)
    assert warnings(record, columns={"text": "text"}) == []


def test_a_corpus_with_metadata_is_left_alone():
    names = "id url source timestamp dump date file_path language language_score token_count title meta docId"
    assert warnings({"text": "Once upon a time"} | dict.fromkeys(names.split(), "x")) == []


@pytest.mark.parametrize(("column", "method"), [("text", "sft"), ("text", "grpo"), ("review", "sft")])
def test_a_table_that_is_refused_is_given_templates_too(column, method):
    record = {column: "It was dull.", "label": 0}
    with pytest.raises(InputError) as caught:
        tiny.rows([record], method)
    assert pasted(record, str(caught.value)) == ("It was dull.", "0")
