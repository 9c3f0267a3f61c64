import json

import pytest
import tiny
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from burnish import InputError
from burnish.config.schema import DataConfig
from burnish.data.order import batch_rows
from burnish.data.prompts import Prompt, drop_overlong, encode_prompts, stop_ids
from burnish.data.rows import fingerprint, load_rows
from burnish.methods.rollout import as_attempts
from burnish.sampling.sampler import Completion

RECORDS = [{"prompt": "Zoë has 3\u2028apples?", "answer": 3}, {"prompt": "two", "answer": "2"}]
TEXT = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
USER = {"role": "user", "content": "Hi"}


@pytest.fixture
def read(tmp_path):
    def read(content, **data):
        (tmp_path / "d.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_rows(DataConfig(train=tmp_path / "d.jsonl", **data), "train")

    return read


def encode(record, tokenizer=None, **settings):
    data = DataConfig(train=[record], **settings)
    (prompt,) = encode_prompts(load_rows(data, "train"), tokenizer or tiny.tokenizer(), data)
    return prompt


def rendered(record, tokenizer=None, **settings):
    return tiny.tokenizer().decode(encode(record, tokenizer, **settings).ids)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.rstrip(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "\n \n\ufeff"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert [row.columns for row in read(content)] == RECORDS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', "is not valid JSON"),
        ('["a"]', "is a list"),
        ('{"text": "a"}', "has no prompt: its columns are text.*data.columns.prompt"),
        ('{"prompt": null}', "has no prompt"),
        ('{"prompt": " "}', "'prompt' is empty"),
        ('{"prompt": 5}', "Make it a string or a list"),
        ('{"prompt": []}', "no message to answer"),
        ('{"prompt": [{"from": "human"}]}', "message 1, has no role"),
        ('{"prompt": [{"role": "User", "content": "a"}]}', "Did you mean 'user'"),
        ('{"prompt": [{"role": "user", "content": 1}]}', "Make it a string"),
        ('{"prompt": "a", "prompt": "b"}', "given twice"),
        ('{"prompt": "\\ud83d"}', "half a character"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ('{"prompt": "Zoë"}'.encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(read, line, message):
    with pytest.raises(InputError, match=f"d.jsonl, line 3.*{message}"):
        read(b'{"prompt": "fine"}\n\n' + (line if isinstance(line, bytes) else line.encode()))


def test_a_missing_or_empty_file(read, tmp_path):
    with pytest.raises(InputError, match="has no rows"):
        read("\n")
    for path, message in ((tmp_path / "no.jsonl", "does not exist"), (tmp_path, "cannot be read")):
        with pytest.raises(InputError, match=message):
            load_rows(DataConfig(train=path), "train")


def test_columns_can_be_renamed(read):
    (row,) = read('{"q": "Hi", "a": 1}', columns={"prompt": "q", "answer": "a"})
    assert (row.prompt, row.columns["answer"]) == ("Hi", 1)


def test_the_fingerprint_follows_content_not_storage(read):
    assert fingerprint(read(TEXT)) == fingerprint(load_rows(DataConfig(train=RECORDS), "train"))
    assert fingerprint(read(TEXT)) != fingerprint(read(TEXT.replace('"2"', '"4"')))


def test_a_table_adds_no_null_keys_to_messages():
    chats = [[USER], [USER | {"name": "Ana"}]]
    rows = load_rows(DataConfig(train=Dataset.from_list([{"prompt": chat} for chat in chats])), "train")
    assert [row.prompt for row in rows] == chats


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Hi"},
        {"question": "Hi", "answer": "#### 1"},
        {"prompt": [USER]},
        {"messages": [USER, {"role": "assistant", "content": "the answer, which must not leak"}]},
        {"prompt": "<|start|>user\nHi<|end|>\n<|start|>assistant\n"},
    ],
)
def test_every_shape_goes_through_the_template_once(record):
    assert rendered(record) == "<|start|>user\nHi<|end|>\n<|start|>assistant\n"


def test_raw_text_and_system_prompts():
    base = tiny.tokenizer(template=None)
    assert rendered({"prompt": "Hi"}, chat=False) == rendered({"prompt": "Hi"}, base) == "Hi"
    assert rendered({"prompt": "Hi"}, base, system_prompt="S") == "S\n\nHi"
    assert rendered({"prompt": "Hi"}, system_prompt="S").startswith(
        "<|start|>system\nS<|end|>\n<|start|>user"
    )
    with pytest.raises(InputError, match="row 1 needs a chat template"):
        encode({"prompt": [USER]}, base)
    with pytest.raises(InputError, match=r"row 1: the model's chat template refuses.*no users"):
        encode({"prompt": [USER]}, tiny.tokenizer("{{ raise_exception('no users') }}"))


@pytest.mark.parametrize(("prompt", "chat"), [([USER], None), ("Hi", False), ("<s>Hi", False)])
def test_exactly_one_bos_or_none(prompt, chat):
    ids = encode(
        {"prompt": prompt}, tiny.tokenizer("{{ bos_token }}" + tiny.CHATML, adds_bos=True), chat=chat
    ).ids
    assert (ids[0], ids.count(tiny.BOS)) == (tiny.BOS, 1)
    assert tiny.BOS not in encode({"prompt": "Hi"}, chat=chat).ids


def test_a_prefilled_turn_is_remembered():
    thinking = tiny.tokenizer(tiny.CHATML.replace("assistant\n", "assistant\n<think>\n"))
    assert encode({"prompt": "Hi"}, thinking).prefill == "<think>\n"
    assert encode({"prompt": "Hi <think>"}, chat=False).prefill == "<think>"
    assert encode({"prompt": "Hi <think>"}).prefill == ""
    record = {"prompt": [USER, {"role": "assistant", "content": "So"}]}
    assert (encode(record).prefill, rendered(record)[-12:]) == ("So", "assistant\nSo")


def test_the_stop_set_joins_tokenizer_generation_config_and_template():
    assert stop_ids(tiny.tokenizer(), [7]) == {tiny.EOS, 7, tiny.END}
    assert stop_ids(tiny.tokenizer(template=None), []) == {tiny.EOS}
    closed_by_next_role = tiny.tokenizer(tiny.CHATML.replace("<|end|>", ""))
    assert stop_ids(closed_by_next_role, []) == {tiny.EOS, tiny.START}


def test_prompts_that_do_not_fit_are_reported_and_never_cut():
    prompts, warnings = [encode({"prompt": text}, chat=False) for text in ("Hi", "x" * 200)], []
    assert drop_overlong(prompts, 64, warnings.append) == prompts[:1]
    assert "1 of 2 prompts" in warnings[0]
    with pytest.raises(InputError, match="200 tokens where 64 fit"):
        drop_overlong(prompts[1:], 64, warnings.append)


def test_each_epoch_is_a_new_shuffle_of_every_row():
    draws = [row for batch in range(5) for row in batch_rows(seed=0, batch=batch, size=4, rows=10)]
    assert sorted(draws[:10]) == sorted(draws[10:]) == list(range(10))
    assert draws[:10] != draws[10:]
    assert draws[:4] != batch_rows(seed=1, batch=0, size=4, rows=10)


def test_the_space_after_a_prefill_survives_decoding():
    core = Tokenizer(models.WordLevel({"▁is": 0, "▁42": 1}, unk_token="▁is"))
    core.decoder = decoders.Metaspace()
    completion, tokenizer = Completion([1]), PreTrainedTokenizerFast(tokenizer_object=core)
    attempts = as_attempts([Prompt(None, (0,), "is"), Prompt(None, (0,), "")], [completion] * 2, tokenizer)
    assert [attempt.text for attempt in attempts] == ["is 42", "42"]
