"""Which tokens carry loss: templates, borders between prompt and reply, and truncation."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
from test_shapes import TALK, chat

from burnish import InputError
from burnish.config.schema import DataConfig
from burnish.data.order import encode_held_out
from burnish.data.prompts import encode_prompt
from burnish.data.tally import Tally
from burnish.data.targets import encode_replies
from burnish.data.template import Template, add_plain_template

REAL = Path(find_spec("trl").origin).parent / "chat_templates"
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "lookup", "arguments": {"city": "Oslo"}}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOL_USE = {
    "messages": [
        *chat("u:Weather?"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "sleet", "tool_call_id": CALL["id"], "name": "lookup"},
        *chat("a:Stay in."),
    ],
    "tools": [{"name": "lookup", "description": "Forecasts", "parameters": PARAMETERS}],
}


def encode(records, method="sft", tokenizer=None, max_length=4096, said=None, **data):
    template = Template(tokenizer or tiny.tokenizer(), DataConfig(train=[], **data))
    rows = list(tiny.rows(records, method, **data))
    return encode_held_out(
        rows,
        lambda row, tally: encode_replies(template, max_length, row, tally),
        tiny.Reporter() if said is None else said,
    )


def marked(target, tokenizer=None):
    """The text, with the trained tokens in brackets."""
    decode = (tokenizer or tiny.tokenizer()).decode
    pieces = (f"⟦{decode(i)}⟧" if p in target.trained else decode(i) for p, i in enumerate(target.ids))
    return "".join(pieces).replace("⟧⟦", "")


def shown(record, tokenizer=None, **options):
    (row,) = encode([record], tokenizer=tokenizer, **options)
    return [marked(target, tokenizer) for target in row.replies[0]]


def test_only_assistant_turns_carry_loss_and_each_ends_with_its_stop_token():
    user, reply = "<|start|>user\n{}<|end|>\n<|start|>assistant\n", "⟦{}<|end|>⟧"
    both = f"{user}{reply}\n{user}{reply}".format(*"QARB")
    assert shown({"messages": [*TALK, *chat("u:Bye")]}) == [both]
    muted = [TALK[0], TALK[1] | {"loss_weight": 0}, *TALK[2:]]
    assert shown({"messages": muted}) == [both.replace("⟦A<|end|>⟧", "A<|end|>")]


def test_a_turn_that_is_closed_by_the_next_role_still_ends_in_the_stop_set():
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|end|>", ""))
    assert shown({"messages": TALK}, tokenizer) == [
        "<|start|>user\nQ\n<|start|>assistant\n⟦A\n<|start|>⟧user\nR\n<|start|>assistant\n⟦B\n<|start|>⟧"
    ]


def test_a_template_that_rewrites_history_starts_a_new_sequence():
    forgetful = tiny.CHATML.replace(
        "m['content']", "m.content if loop.last else m.content.split('</think>')[-1]"
    )
    first, second = shown(
        {"messages": chat("u:Q", "a:<think>x</think>A", "u:R", "a:<think>y</think>B")},
        tiny.tokenizer(forgetful),
    )
    assert first.endswith("assistant\n⟦<think>x</think>A<|end|>⟧")
    assert second.endswith(
        "assistant\nA<|end|>\n<|start|>user\nR<|end|>\n<|start|>assistant\n⟦<think>y</think>B<|end|>⟧"
    )


def test_reasoning_is_trained_even_where_the_template_strips_it_from_finished_turns():
    stripping = tiny.CHATML.replace("m['content']", "m['content'].split('</think>')[-1]")
    tokenizer = tiny.tokenizer(stripping.replace("assistant\n", "assistant\n<think>\n"))
    (text,) = shown({"prompt": "Q", "completion": "<think>\nx</think>A"}, tokenizer)
    assert text.endswith("assistant\n<think>\n⟦x</think>A<|end|>⟧")


def test_tools_and_system_prompts_are_written_as_text_where_the_template_has_no_place_for_them():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + tiny.CHATML
    (text,) = shown(
        TOOL_USE, tiny.tokenizer(strict), system_prompt="Be kind.", said=(said := tiny.Reporter())
    )
    assert re.match(
        r"<\|start\|>user\nBe kind\.\n\nYou can call these tools.*Forecasts.*Weather\?", text, re.DOTALL
    )
    call = '<tool_call>\n{"name": "lookup", "arguments": {"city": "Oslo"}}\n</tool_call><|end|>'
    assert re.findall("⟦(.*?)⟧", text, re.DOTALL) == [call, "Stay in.<|end|>"]
    assert ("sleet" in text, len(said)) == (True, 2)


@pytest.mark.parametrize(
    "name",
    [
        "cohere", "deepseek_r1_distill", "deepseekv3", "gemma", "gemma3", "glm4moe", "gptoss", "lfm2",
        "llama3", "llama3_1", "mistral", "mistral_v3", "olmo3_think", "phi3", "phi4", "qwen2_5", "qwen3",
        "qwen3_5_think", "smollm2",
    ],
)  # fmt: skip
def test_published_templates_train_all_of_the_assistant_and_nothing_else(name):
    source = (REAL / f"{name}.jinja").read_text()
    tokenizer = tiny.tokenizer(source, adds_bos=True)
    special = re.findall(r"<[|\uff5c][^<>]+?[|\uff5c]>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]|</?think>", source)
    tokenizer.add_tokens(sorted(set(special)), special_tokens=True)
    stops = Template(tokenizer, DataConfig(train=[])).stops
    talk = {"messages": chat("s:Kindly.", "u:Ready?", "a:Quite.", "u:Sure?", "a:Wholly.")}
    for record, replies, others in (
        (talk, ["Quite.", "Wholly."], ["Kindly.", "Ready?", "Sure?"]),
        (TOOL_USE, ["Oslo", "Stay in."], ["Forecasts", "Weather?", "sleet"]),
    ):
        (row,) = encode([record], tokenizer=tokenizer)
        texts = [marked(target, tokenizer) for target in row.replies[0]]
        first, second = re.findall("⟦(.*?)⟧", "".join(texts), re.DOTALL)
        assert (replies[0] in first, replies[1] in second, replies[0] in second) == (True, True, False)
        assert all(word in texts[-1] and word not in first + second for word in others)
        for target in row.replies[0]:
            assert all(target.ids[p] in stops for p in target.trained if p + 1 not in target.trained)


@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize("template", ["{{ bos_token or '' }}" + tiny.CHATML, "plain", None])
def test_sft_dpo_and_the_sampler_see_the_same_prompt_with_one_bos_or_none(template, adds_bos):
    tokenizer, record = tiny.tokenizer(template, adds_bos), {"prompt": "Q:", "chosen": "7", "rejected": "8"}
    if template == "plain":
        add_plain_template(tokenizer)
    prompt = encode_prompt(
        Template(tokenizer, DataConfig(train=[])), None, tiny.rows([record])[0], Tally()
    ).ids
    targets = [t for method in ("sft", "dpo") for (t,) in encode([record], method, tokenizer)[0].replies]
    assert {(t.ids[: t.trained[0]], t.ids.count(tiny.BOS)) for t in targets} == {(prompt, int(adds_bos))}


def test_plain_text_ends_with_one_eos():
    for completion in (" A", " A</s>"):
        assert shown({"prompt": "Q", "completion": completion}, chat=False) == ["Q⟦ A</s>⟧"]
    assert shown({"text": "xyz"}) == ["x⟦yz</s>⟧"]
    assert shown({"text": "xyz"}, tiny.tokenizer(adds_bos=True)) == ["<s>⟦xyz</s>⟧"]


def test_a_token_that_spans_the_border_goes_to_both_replies():
    record, said = {"prompt": "Q: ", "chosen": "7", "rejected": "the"}, tiny.Reporter()
    (pair,) = encode([record], "dpo", chat=False, said=said)
    assert [marked(target) for (target,) in pair.replies] == ["Q:⟦ 7</s>⟧", "Q:⟦ the</s>⟧"]
    assert "1 of 1 held-out rows have a prompt whose last tokens change" in said[0]


def test_rows_are_checked_after_truncation():
    lengths = [(200, 1), (10, 100), (10, 53)]
    records = [{"prompt": "x" * prompt, "completion": "7" * reply} for prompt, reply in lengths]
    cut, whole = encode(records, max_length=64, chat=False, said=(said := tiny.Reporter()))
    assert [(len(t.ids), t.ids[-1] == tiny.EOS) for row in (cut, whole) for t in row.replies[0]] == [
        (64, False),
        (64, True),
    ]
    assert (
        "1 of 3 held-out rows dropped: the prompt leaves no room for a reply within max_length=64" in said[0]
    )
    assert "1 of 3 held-out rows are cut at max_length=64, and lose their end and its stop token" in said[1]
    with pytest.raises(InputError, match=r"No row is left.*max_length=64"):
        encode(records[:1], max_length=64, chat=False)


def test_awkward_pairs_lose_no_character_and_empty_ones_are_counted():
    sides = [("same", "same"), ("so", "so long"), ("yes ", "no"), ("7" * 80 + "a", "7" * 80 + "b")]
    records = [{"prompt": "Q:", "chosen": a, "rejected": b} for a, b in sides]
    pairs = encode(records, "dpo", max_length=64, chat=False, said=(said := tiny.Reporter()))
    assert [[marked(target) for (target,) in pair.replies] for pair in pairs] == [
        [f"Q:⟦{side}</s>⟧" for side in pair] for pair in sides[1:3]
    ]
    assert "dropped: the two replies are the same within max_length=64 (such as data.train, row 4)" in said[0]


def thinking(prefill, finished="m['content']"):
    """A tokenizer whose sampler's prompt ends with `prefill`."""
    source = tiny.CHATML.replace("m['content']", f"{finished} if m.role == 'assistant' else m.content")
    return tiny.tokenizer(source.replace("assistant\n", f"assistant\n{prefill}"))


@pytest.mark.parametrize(
    ("prefill", "finished", "reply", "trained"),
    [
        ("<think>\n", "m.content", {}, "\n</think>\n\nA"),
        ("<think>\n", "'<think>\n' + m.content", {}, "\n</think>\n\nA"),
        ("<think>\n", "'<think></think>' + m.content", {}, "</think>A"),
        ("<think>", "'</think>' + m.content", {}, "</think>A"),
        ("<think>\n", "m.content", {"reasoning_content": "So"}, "So\n</think>\n\nA"),
        ("<think>\n", "m.content", {"content": "<think>So</think>A"}, "So</think>A"),
        ("<think>\n", "m.content", {"content": "So</think>A"}, "So</think>A"),
        ("<think>\n\n</think>\n\n", "m.content", {}, "A"),
        ("", "(m.thinking or '') + m.content", {"reasoning_content": "So"}, "SoA"),
    ],
)
def test_a_reply_follows_the_samplers_whole_prompt_and_closes_its_block(prefill, finished, reply, trained):
    (text,) = shown({"messages": [TALK[0], TALK[1] | reply]}, thinking(prefill, finished))
    assert text.endswith(f"assistant\n{prefill}⟦{trained}<|end|>⟧")


def test_the_line_break_after_an_open_tag_stays_a_token_of_the_prompt():
    tokenizer = thinking("<think>\n")
    tokenizer.add_tokens(["\n\n"])
    (text,) = shown({"messages": TALK[:2]}, tokenizer, said=(said := tiny.Reporter()))
    assert text.endswith("<think>\n⟦\n</think>\n\nA<|end|>⟧")
    assert ["close the prompt's <think> at once" in sentence for sentence in said] == [True]


def test_the_line_breaks_after_an_empty_block_stay_tokens_of_the_prompt():
    tokenizer = thinking("<think></think>\n\n")
    tokenizer.add_tokens(["\nA"])
    (text,) = shown({"messages": TALK[:2]}, tokenizer, said=(said := tiny.Reporter()))
    assert (text.endswith("</think>\n\n⟦A<|end|>⟧"), said) == (True, [])


def test_reasoning_in_a_column_is_trained_or_named_as_lost():
    record = {"question": "Q", "answer": "A", "cot": "So"}
    columns = {"reasoning_content": "cot"}
    tokenizer = thinking("", "(m.reasoning_content or '') + m.content")
    assert shown(record, tokenizer, columns=columns)[0].endswith("⟦SoA<|end|>⟧")
    for chat_setting in (None, False):
        shown(record, columns=columns, chat=chat_setting, said=(said := tiny.Reporter()))
        assert "reasoning" in said[0]


@pytest.mark.parametrize("wrap", [str, lambda text: chat(f"a:{text}")], ids=["text", "messages"])
def test_a_prompt_that_both_replies_repeat_is_there_once(wrap):
    def pair(repeat):
        sides = {"chosen": wrap(f"{repeat}A pear."), "rejected": wrap(f"{repeat}A brick.")}
        return {"prompt": "Name a fruit.", **sides}

    for method in ("sft", "dpo"):
        doubled, clean = encode([pair("Name a fruit. "), pair("")], method)
        assert doubled.replies == clean.replies


def test_a_repeat_keeps_its_space_in_plain_text_and_a_greeting_is_no_repeat():
    record = {"prompt": "The sky is", "chosen": "The sky is blue", "rejected": "The sky is 7"}
    assert shown(record, method="dpo", chat=False) == ["The sky is⟦ blue</s>⟧"]
    (text,) = shown({"prompt": "Hello", "chosen": "Hello there", "rejected": "Hello you"}, method="dpo")
    assert text.endswith("⟦Hello there<|end|>⟧")
