"""`burnish generate`, against `generate` in transformers."""

import json

import pytest
import tiny
import torch
import transformers
from peft import AutoPeftModelForCausalLM

import burnish
from burnish.model.memory.budget import Budget, widened
from burnish.recipes import word_problems
from burnish.results import generate
from burnish.rollout.builtin import BuiltInEngine

ROWS = [
    {"id": n, "text": row["question"][: 5 + 3 * n], "tags": ["é", n]}
    for n, row in enumerate(word_problems.train()[:9])
]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def run(chatty_folder, tmp_path_factory):
    rows = [row | {"completion": "Yes"} for row in ROWS]
    (path := tmp_path_factory.mktemp("rows") / "rows.json").write_text(json.dumps(rows))
    data = {"train": [{"path": path, "prompt_template": "Q: {text}"}], "system_prompt": "Be brief."}
    settings = {"method": "sft", "model": chatty_folder(), "data": data, "steps": 1, "max_new_tokens": 9}
    return burnish.train(settings, output=tmp_path_factory.mktemp("generate") / "run", device="cpu")


def test_rows_come_back_in_order_with_the_greedy_text_of_transformers(run, tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "_WINDOW", 4)
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(run.final), tiny.tokenizer()
    stops, expected = transformers.GenerationConfig.from_pretrained(run.final).eos_token_id, []
    for row in ROWS:
        messages = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"Q: {row['text']}"},
        ]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        ids = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=9, eos_token_id=stops)[
            0, len(prompt) :
        ]
        words = [token for token in ids.tolist() if token not in stops]
        expected.append(row | {"completion": tokenizer.decode(words, skip_special_tokens=True)})
    assert len({len(row["completion"]) for row in expected}) > 1  # so they end out of order
    assert lines(burnish.generate(run.output, ROWS, tmp_path / "new/out.jsonl")) == expected
    exported = burnish.export(run.output, tmp_path / "export")
    assert lines(burnish.generate(exported, ROWS, tmp_path / "two.jsonl", max_new_tokens=9)) == expected


def test_a_file_that_was_cut_short_is_carried_on_and_no_other_is_touched(run, tmp_path, monkeypatch):
    path, asked = tmp_path / "out.jsonl", []
    whole = burnish.generate(run.output, ROWS, path, temperature=1).read_bytes()
    path.write_bytes(b"".join(whole.splitlines(keepends=True)[:6])[:-9])
    submit = BuiltInEngine.submit
    monkeypatch.setattr(BuiltInEngine, "submit", lambda e, r, s: asked.append(len(r)) or submit(e, r, s))
    for _ in range(2):
        assert (burnish.generate(run.output, ROWS, path, temperature=1).read_bytes(), asked) == (whole, [4])
    (tmp_path / "theirs.jsonl").write_text("{}\n")
    for rows, output, options, message in (
        (ROWS, path, {}, "another model, or with other settings"),
        (ROWS[1:], path, {"temperature": 1}, "line 1, is not row 1"),
        (ROWS, tmp_path / "theirs.jsonl", {}, "did not write it"),
        (ROWS, tmp_path / "out.csv", {}, r"named \*\.jsonl"),
        ([*ROWS, {"id": 9}], tmp_path / "other.jsonl", {}, "row 10 has no column 'text'"),
    ):
        with pytest.raises(burnish.InputError, match=message):
            burnish.generate(run.output, rows, output, **options)
    assert (path.read_bytes(), (tmp_path / "other.jsonl").exists()) == (whole, False)


def test_no_row_and_no_column_is_lost(model_folder, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text(f"Prompt;completion\n{'ß' * 300};a\nHi;007\n")
    path = burnish.generate(model_folder(), tmp_path / "rows.csv", tmp_path / "out.jsonl", max_new_tokens=2)
    long, short = lines(path)
    assert (long["completion"], short["prompt"], short["original_completion"]) == (None, "Hi", "007")
    said = capsys.readouterr().out
    assert all(words in said for words in ("completion is null", "1 of 2 rows were cut off", "kept as"))


def test_the_decode_batch_grows_only_as_far_as_memory_allows():
    budgets = [widened(Budget(1024, 64), free, 1000) for free in (0, 200_000, 300_000, 1e12)]
    assert [(b.tokens_per_pass, b.decode_rows) for b in budgets] == [
        (1024, 64),
        (1024, 64),
        (2048, 128),
        (4096, 256),
    ]
