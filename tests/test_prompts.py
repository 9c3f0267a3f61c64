"""Rows to prompts, and the order that they are trained in."""

import pytest
import tiny
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from burnish import InputError, Trajectory
from burnish.config.schema import DataConfig
from burnish.data import order
from burnish.data.held_out import load_data
from burnish.data.order import Batches
from burnish.data.prompts import Prompt, encode_prompt
from burnish.data.tally import Dropped, Tally
from burnish.data.template import Template
from burnish.methods.rollouts import as_completion
from burnish.training.inputs import row_use

USER = {"role": "user", "content": "Hi"}


def encode(record, tokenizer=None, max_tokens=None, **settings):
    (row,) = tiny.rows([record], **settings)
    return encode_prompt(
        Template(tokenizer or tiny.tokenizer(), DataConfig(train=[], **settings)), max_tokens, row, Tally()
    )


def rendered(record, tokenizer=None, **settings):
    return tiny.tokenizer().decode(encode(record, tokenizer, **settings).ids)


def stop_ids(tokenizer, model_stops):
    return Template(tokenizer, DataConfig(train=[]), model_stops).stops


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


def test_a_prompt_that_mentions_a_special_token_keeps_its_template():
    assert rendered({"prompt": "Is <s> a tag?"}).startswith("<|start|>user\nIs <s> a tag?")


def test_conversations_that_open_alike_stay_together_and_documents_do_not():
    def turns(*texts):
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]

    rows = [{"messages": turns("Q", "A")}, {"messages": turns("Q", "A", "R", "B")}]
    rows += [{"system": letter * 300, "prompt": "Q", "completion": "A"} for letter in "xy"]
    keys = tiny.rows(rows, "sft").keys
    assert (keys[0] == keys[1], len(set(keys))) == (True, 3)


def test_a_template_that_leaves_the_words_out_is_refused():
    with pytest.raises(InputError, match="leaves out the text"):
        encode({"prompt": "Hi"}, tiny.tokenizer(tiny.CHATML.replace("m['content']", "m.content.text")))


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


def test_a_prompt_that_does_not_fit_is_dropped_and_never_cut():
    assert len(encode({"prompt": "x" * 64}, max_tokens=64, chat=False).ids) == 64
    with pytest.raises(Dropped, match="where 64 tokens fit"):
        encode({"prompt": "x" * 65}, max_tokens=64, chat=False)


def numbers(count, seed=0, draws=None, reporter=None):
    def encode(row, tally):
        if row.columns["n"] % 6 == 5:
            raise Dropped("it is unlucky")
        return row.columns["n"]

    rows = tiny.rows([{"prompt": "a", "n": n} for n in range(count)])
    return Batches(rows, encode, seed, draws, tiny.Reporter() if reporter is None else reporter)


def test_each_epoch_is_a_new_shuffle_of_every_row_that_is_kept():
    batches = numbers(12, reporter=(said := tiny.Reporter()))
    draws = [row for batch in range(5) for row in batches.take(batch, 4)]
    assert sorted(draws[:10]) == sorted(draws[10:]) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]
    assert draws[:10] != draws[10:]
    assert draws[:4] != numbers(12, seed=1).take(0, 4)
    assert said == ["warning: 2 of 12 training rows dropped: it is unlucky (such as data.train, row 6)."]


def test_a_short_run_tokenises_only_what_it_reaches_and_trains_on_the_same_rows(monkeypatch):
    monkeypatch.setattr(order, "_ALWAYS_ENCODED", 1)
    short, whole = numbers(600, draws=100, reporter=(said := tiny.Reporter())), numbers(600)
    assert short.take(0, 100) == whole.take(0, 100)
    assert "rows that were tokenised" in said[0]
    assert short.size == pytest.approx(whole.size, rel=0.1)


def load(reporter, **settings):
    config = tiny.config(**settings)
    return load_data(config.data, row_use(config), reporter)


def test_a_split_keeps_a_prompt_on_one_side_whatever_the_seed():
    rows = [{"prompt": f"{'Q' if n < 50 else 'q '} {n % 50}", "n": n} for n in range(100)]

    def split(seed):
        train, held_out = load(tiny.Reporter(), seed=seed, data={"train": rows, "eval_split": 0.2})
        return [{row.columns["n"] for row in side} for side in (train, held_out)]

    train, held_out = split(0)
    assert (len(train), len(held_out), [train, held_out]) == (80, 20, split(1))
    assert not {n % 50 for n in train} & {n % 50 for n in held_out}
    with pytest.raises(InputError, match="leave none to train on"):
        load(tiny.Reporter(), data={"train": rows, "eval_split": 50})


def test_held_out_prompts_that_are_trained_on_get_a_warning():
    data = {"train": [{"prompt": "hi"}, {"prompt": "b"}], "eval": [{"prompt": "c"}, {"prompt": [USER]}]}
    load(said := tiny.Reporter(), data=data)
    assert "1 of 2 held-out prompts also appear in training (such as data.eval, row 2)" in said[-1]


def test_the_space_after_a_prefill_survives_decoding():
    core = Tokenizer(models.WordLevel({"▁is": 0, "▁42": 1}, unk_token="▁is"))
    core.decoder = decoders.Metaspace()
    trajectory, tokenizer = Trajectory((0,), [1]), PreTrainedTokenizerFast(tokenizer_object=core)
    template = Template(tokenizer, DataConfig(train="unused"))
    completions = [as_completion(Prompt(None, (0,), prefill), trajectory, template) for prefill in ("is", "")]
    assert [completion.text for completion in completions] == ["is 42", "42"]
