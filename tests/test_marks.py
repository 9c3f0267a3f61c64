"""Whatever a row says about what to train on is honoured or refused."""

import pytest
import tiny
from test_shapes import TALK

from burnish import InputError
from burnish.data.held_out import split
from burnish.data.messages import is_trained
from burnish.data.rows import load_rows
from burnish.training.inputs import row_use

GOOD, BAD = ({"prompt": "Name a fruit.", "completion": reply} for reply in ("A pear.", "A brick."))


@pytest.mark.parametrize(
    ("column", "wanted", "unwanted"),
    [
        ("label", True, False),
        ("Label", "TRUE", "False"),
        ("label", "good", "bad"),
        ("kto_tag", 1, 0),
        ("train", None, False),
        ("learn", "yes", "no"),
        ("loss", True, False),
        ("skip", False, True),
        ("weight", 1.0, 0.0),
        ("sample_weight", "1", "0"),
        ("split", "train", "test"),
    ],
)
def test_a_row_that_is_marked_as_unwanted_is_dropped_and_counted(column, wanted, unwanted):
    rows = tiny.rows([GOOD | {column: wanted}, BAD | {column: unwanted}], "sft", said := tiny.Reporter())
    assert ([row.replies for row in rows], rows.unread) == ([("A pear.",)], ())
    assert said[1].startswith("warning: 1 of 2 training rows dropped")
    assert f"'{column}'" in said[1]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("label", [0, 1, 2]),
        ("label", ["good", "bad", "neutral"]),
        ("loss", [0.0, 1.0, 2.31]),
        ("weight", ["2 kg"] * 3),
        ("labels", [[0, 3]] * 3),
        ("split", ["test"] * 3),
        ("images", [None, [], ""]),
    ],
)
def test_a_column_that_only_shares_a_marks_name_is_named_as_not_used(column, values):
    rows = tiny.rows([GOOD | {column: value} for value in values], "sft")
    assert (len(rows), rows.unread) == (3, (column,))


def test_a_label_is_no_mark_where_it_is_the_reply_or_is_for_a_reward():
    record = {"prompt": "Is it?", "label": False}
    assert tiny.rows([record], "sft", columns={"completion": "label"})[0].replies == ("false",)
    assert tiny.rows([record], "grpo")[0].columns["label"] is False


@pytest.mark.parametrize("names", [("score_chosen", "score_rejected"), ("chosen-rating", "rejected-rating")])
def test_a_pair_whose_scores_say_the_opposite_is_dropped(names):
    scores = [(9, 2), (5, 5), ("9", "10")]
    records = [
        {"prompt": str(pair), "chosen": "A", "rejected": "B", **dict(zip(names, pair, strict=True))}
        for pair in scores
    ]
    rows = tiny.rows(records, "dpo", said := tiny.Reporter())
    assert [row.prompt for row in rows] == ["(9, 2)", "(5, 5)"]
    assert f"'{names[0]}' is below" in said[1]


@pytest.mark.parametrize(
    "mark",
    [{"learn": False}, {"loss": "false"}, {"training": False}, {"step_loss_mask": 0}, {"masked": True}],
)
def test_a_message_can_be_kept_from_the_loss(mark):
    (row,) = tiny.rows([{"messages": [TALK[0] | mark, TALK[1] | mark, *TALK[2:]]}], "sft")
    assert [message["content"] for message in row.replies[0] if is_trained(message)] == ["B"]


PARTS = [{"type": "text", "text": "A", "train": False}, {"type": "text", "text": "B"}]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (GOOD | {"label": 0}, "'label' is 0, which may mark a bad reply or name a class"),
        (GOOD | {"weight": 0.5}, "'weight' is 0.5"),
        (GOOD | {"mask": True}, "'mask' may mean"),
        (GOOD | {"completion_mask": [0, 1]}, "'completion_mask' holds tokens or a mask"),
        (GOOD | {"labels": "[-100    7]"}, "'labels' holds tokens"),
        (GOOD | {"images": ["a.png"]}, "'images' holds media"),
        (GOOD | {"train_on_inputs": True}, "'train_on_inputs' asks for loss"),
        ({"messages": [TALK[0] | {"train": True}, TALK[1]]}, "message 1, asks with 'train' for loss"),
        ({"messages": [TALK[0] | {"images": ["a.png"]}, TALK[1]]}, "message 1, has 'images'"),
        ({"messages": [TALK[0], TALK[1] | {"mask": 1}]}, "message 2, has a 'mask'"),
        ({"messages": [TALK[0], TALK[1] | {"train_detail": [{"train": False}]}]}, "'train_detail'"),
        ({"messages": [TALK[0], TALK[1] | {"content": PARTS}]}, "masks a part"),
    ],
)
def test_what_cannot_be_honoured_is_refused_unless_a_run_has_trained_on_it(record, message, tmp_path):
    config = tiny.config(method="sft", data={"train": [record]}, output=tmp_path)
    with pytest.raises(InputError, match=f"row 1.*{message}"):
        load_rows(config.data, row_use(config), "train", tiny.Reporter())
    (tmp_path / "checkpoint-1").mkdir()
    assert len(load_rows(config.data, row_use(config), "train", said := tiny.Reporter())) == 1
    assert message in said[0]


def test_rows_of_tokens_are_refused_as_such():
    with pytest.raises(InputError, match="'input_ids' holds tokens"):
        tiny.rows([{"input_ids": [1, 2], "attention_mask": [1, 1]}], "sft")


def test_marks_leave_the_fingerprint_of_a_split_as_stored_runs_have_it():
    records = [{"prompt": f"Q{n}", "completion": "A", "label": n % 3 > 0} for n in range(12)]
    train, held_out = split(tiny.rows(records, "sft"), 4)
    assert (train.fingerprint, len(train) + len(held_out)) == ("1281e457cc131321", 8)
