"""Published chat templates and small ones of our own: tools, options, delimiters, and what they leave out."""

import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny

from burnish import InputError
from burnish.config.schema import DataConfig
from burnish.core.sequences import Trajectory
from burnish.data.calls import read_calls
from burnish.data.prompts import encode_prompt
from burnish.data.replies import json_in, quoted_arguments, with_calls, without_reasoning
from burnish.data.row import Row
from burnish.data.tally import Tally
from burnish.data.targets import encode_replies
from burnish.data.template import Template
from burnish.data.turns import check_calls_are_read, observation_ids, read_turn
from burnish.envs.tools import Tool, Toolbox
from burnish.methods.rollouts import as_completion
from burnish.rewards.base import Batch
from burnish.rewards.formats import JsonSchema
from burnish.rewards.labels import Choice
from burnish.rewards.reasoning import final_answer
from burnish.rewards.text import Exact, Regex

PUBLISHED = Path(find_spec("trl").origin).parent / "chat_templates"
SPECIAL = (
    r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[^<>]+?\uff5c>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]'
    r"|</?(?:think|tool_call|arg_key|arg_value|function_calls|assistant)>"
)
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}


def forecast(city: str, days: list[int], exact: bool = False) -> str:
    """Tells the weather."""
    return f"Sleet in {city} on {days}"


def clock(zone: str) -> str:
    """Tells the time."""
    return f"Noon in {zone}"


TOOLS = [Tool(forecast), Tool(clock)]
CALLS = [
    {"name": "forecast", "arguments": {"city": "Oslo (N), {a: 1}", "days": [1, 2], "exact": True}},
    {"name": "clock", "arguments": {"zone": "12"}},
]


def template_of(source, special=(), **options):
    """As models are published: with special tokens, and no response_template or generation config."""
    tokenizer = tiny.tokenizer(source, adds_bos=True)
    tokenizer.add_tokens(sorted({*re.findall(SPECIAL, source), *special}), special_tokens=True)
    return Template(tokenizer, DataConfig(train=[]), options=options)


def published(name, **options):
    return template_of((PUBLISHED / f"{name}.jinja").read_text(), **options)


def chat(*turns):
    return [{"role": ROLES[turn[0]], "content": turn[2:]} for turn in turns]


def prompt_of(template, messages, **fields):
    """The prompt's text, and what is said about it."""
    prompt = encode_prompt(template, None, Row("row 1", messages, {}, **fields), tally := Tally())
    return template.tokenizer.decode(prompt.ids), " ".join(tally.events())


def sampled(template, row, messages):
    """The ids of the last turn, as a model that follows its template would write them."""
    fitted = template.conversation(replace(row, prompt=messages[:-1]), messages[-1:], Tally())
    prompt, whole = (
        template.render(row, fitted[:-1], add_generation_prompt=True),
        template.render(row, fitted),
    )
    assert whole.startswith(prompt)
    return template.ids(row, whole.removeprefix(prompt).rstrip("\n"), True)


# The template, the token that ends a turn of calls, calls in a turn, and options that keep its history.
FAMILIES = [
    ("qwen2_5", "<|im_end|>", 2, {}),
    ("qwen3_coder", "<|im_end|>", 2, {}),
    ("qwen3_5_nothink", "<|im_end|>", 2, {}),
    ("llama3_1", "<|eot_id|>", 1, {}),
    ("glm4moe", "<|observation|>", 2, {}),
    ("glm4_7", "<|observation|>", 2, {"enable_thinking": False}),
    ("gptoss", "<|call|>", 1, {"reasoning_effort": "low"}),
    ("gemma4", "<|tool_response>", 2, {}),
    ("gemma4_v5", "<|tool_response>", 2, {}),
    ("lfm2_2_5", "<|im_end|>", 2, {}),
    ("olmo3_instruct", "<|im_end|>", 2, {}),
    ("deepseekv3_v5", "<\uff5cend\u2581of\u2581sentence\uff5c>", 2, {}),
    ("deepseekv3_v4", "<\uff5cend\u2581of\u2581sentence\uff5c>", 2, {}),
    ("deepseekv4_1_flash", "<\uff5cend\u2581of\u2581sentence\uff5c>", 2, {"enable_thinking": False}),
    ("mistral_medium_3_5", "</s>", 2, {}),
    ("inkling", "<|content_model_end_sampling|>", 2, {}),
]


@pytest.mark.parametrize(("name", "stop", "count", "options"), FAMILIES)
def test_an_episode_with_tools_has_the_ids_that_its_template_renders(name, stop, count, options):
    template = published(name, **options)
    tokenizer, toolbox = template.tokenizer, Toolbox(TOOLS, lambda value: value)
    check_calls_are_read(template)
    row = Row("row 1", chat("s:Be brief.", "u:Weather?"), {}, tools=toolbox.schemas)
    ids = context = encode_prompt(template, None, row, Tally()).ids
    transcript = []
    for calls in (CALLS[:count], CALLS[1:]):
        turn = sampled(template, row, [*row.messages, with_calls("", calls)])
        assert [tokenizer.decode(token) for token in turn if token in template.stops] == [stop]
        message = read_turn(template, row, context, list(turn), "")
        assert [call["function"] for call in message["tool_calls"]] == calls
        results = toolbox.answer(message)
        context, _ = observation_ids(template, results, turn[-1], row, [*transcript, message])
        ids += turn + context
        transcript += [with_calls("", calls), *results]
        if name.startswith("deepseekv3"):  # it writes a second turn of calls differently from a first
            transcript[0] = quoted_arguments(transcript[0])
            break
    whole = tokenizer.apply_chat_template(
        [*template.conversation(row, [], Tally()), *transcript],
        row.tools,
        add_generation_prompt=True,
        **options,
    )
    assert tokenizer.decode(ids) == tokenizer.decode(whole["input_ids"])
    assert (list(ids), toolbox.errors) == (whole["input_ids"], 0)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.clock <|constrain|>json<|message|>{"zone": "12"}<|call|>',
        ),
        (
            "gemma4",
            '<|channel>thought\nHm.<channel|><|tool_call>call:clock{zone:<|"|>12<|"|>}<tool_call|></s>',
        ),
        (
            "mistral_large_4",
            '[THINK]Not [TOOL_CALLS]a[ARGS]{}[/THINK][TOOL_CALLS]clock[ARGS]{"zone": "12"}</s>',
        ),
        ("lfm2_2_5", '<|tool_call_start|>[clock(zone="12")]<|tool_call_end|>One moment.<|im_end|>'),
    ],
)
def test_calls_are_read_as_models_write_them_after_reasoning(name, text):
    template, row = published(name), Row("row 1", "a", {}, tools=[tool.schema for tool in TOOLS])
    message = read_turn(template, row, (), list(template.ids(row, text, True)), "")
    assert [call["function"] for call in message["tool_calls"]] == CALLS[1:]


def test_the_response_template_of_a_tokenizer_reads_a_form_of_its_own():
    calls = "{% for c in m.tool_calls %}CALL {{ c.function | tojson }}{% endfor %}<|end|>"
    template = template_of(tiny.CHATML.replace("<|end|>", calls))
    with pytest.raises(InputError, match="cannot read back"):
        check_calls_are_read(template)
    field = {"open": "CALL", "close": "<|end|>", "content": "json", "repeats": True}
    template.tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": field}}
    check_calls_are_read(template)


def test_a_template_that_takes_one_result_a_turn_gets_them_together():
    template, results = (
        published("llama3_1"),
        Toolbox(TOOLS, lambda value: value).answer(with_calls("", CALLS)),
    )
    text = template.tokenizer.decode(observation_ids(template, results, tiny.EOS)[0])
    assert "Sleet" in text and "Noon" in text


def test_a_result_follows_a_call_that_is_written_as_text_with_nothing_of_the_stand_in():
    template = published("olmo3_think")
    ids, prefill = observation_ids(template, chat("t:Sleet"), tiny.EOS)
    assert template.tokenizer.decode(ids).startswith("<|im_end|>\n<|im_start|>user\n<tool_response>\nSleet")
    assert prefill == "<think>"


def test_a_turn_of_calls_is_trained_up_to_the_token_that_hands_over_to_the_tools():
    template = published("glm4moe")
    reply = [with_calls("", CALLS[1:]), *chat("t:Noon", "a:Noon.")]
    (target,) = encode_replies(template, 9999, Row("row 1", "Time?", {}, (reply,)), Tally()).replies[0]
    stops = [
        template.tokenizer.decode(target.ids[p]) for p in target.trained if target.ids[p] in template.stops
    ]
    assert stops == ["<|observation|>", "<|user|>"]


def test_a_result_from_a_step_gets_the_name_of_the_call_in_the_turn():
    template, turn = published("gptoss"), chat("a: to=functions.clock<|channel|>commentary<|message|>{}")
    ids, _ = observation_ids(template, chat("t:Noon"), tiny.EOS, transcript=turn)
    assert "<|start|>functions.clock to=assistant" in template.tokenizer.decode(ids)


@pytest.mark.parametrize(
    "text",
    [
        '[TOOL_CALLS] [{"name": "clock", "arguments": {"zone": "12"}, "id": "aB3dE6gH9"}]',
        '[TOOL_CALLS]clock[CALL_ID]aB3dE6gH9[ARGS]{"zone": "12"}',
    ],
)
def test_a_result_repeats_the_id_that_the_model_gave_its_call(text):
    (result,) = Toolbox(TOOLS, lambda value: value).answer(read_calls(tiny.tokenizer(), text))
    assert (result["tool_call_id"], result["content"]) == ("aB3dE6gH9", "Noon in 12")


def test_a_sampled_reply_can_be_the_history_of_the_next_prompt():
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    template = published("gptoss")
    text, said = prompt_of(template, chat("u:Hi", f"a:{reply}", "u:More."))
    assert text == prompt_of(template, chat("u:Hi", "a:Yes.", "u:More."))[0] and "reasoning" in said


def test_results_in_a_row_get_the_names_of_their_calls():
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in CALLS]}
    text, _ = prompt_of(published("gemma4"), [*chat("u:Go."), turn, *chat("t:Sleet", "t:Noon")])
    assert re.findall(r"response:(\w+)", text) == ["forecast", "clock"]


SWITCH = tiny.CHATML + "{% if add_generation_prompt and not quick %}<|muse|>\n{% endif %}"


def test_a_row_overrides_the_options_of_the_run_in_prompts_and_observations():
    template, said = template_of(SWITCH, quick=True), chat("u:More.")
    for options, prefill in ((None, ""), ({"quick": False}, "<|muse|>\n")):
        row = Row("row 1", chat("u:Hi"), {}, template_options=options)
        assert encode_prompt(template, None, row, Tally()).prefill == prefill
        ids, found = observation_ids(template, said, tiny.END, row)
        assert (template.tokenizer.decode(ids).rpartition("assistant\n")[2], found) == (prefill, prefill)


def test_what_a_template_shows_is_probed_with_its_options():
    source = "{% if not mode %}{{ raise_exception('no mode') }}{% endif %}" + tiny.CHATML
    template = template_of(source, mode="a")
    assert tiny.END in template.stops
    assert prompt_of(template, chat("s:Kindly.", "u:Hi"))[1] == ""


@pytest.mark.parametrize("key", ["tokenize", "add_generation_prompt", "tools", "chat_template", "messages"])
def test_an_option_that_is_an_argument_of_the_renderer_is_refused(key):
    with pytest.raises(InputError, match=f"chat_template_kwargs has the key '{key}'"):
        template_of(SWITCH, **{key: True})
    with pytest.raises(InputError, match=f"row 1: chat_template_kwargs has the key '{key}'"):
        prompt_of(template_of(SWITCH), "Hi", template_options={key: True})


def test_an_option_that_does_nothing_is_named():
    template = published("qwen3", enable_thinking=False, role=1)
    text, said = prompt_of(template, "Hi", template_options={"enable_thinkng": True})
    assert text.endswith("</think>\n\n")
    assert re.findall(r"'(\w+)' in chat_template_kwargs", said) == ["enable_thinkng", "role"]
    assert "chat_template_kwargs do nothing" in prompt_of(template, "Hi", chat=False)[1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "<think>Hm.</think>Yes."),
        ("mistral_large_4", "[THINK]Hm.[/THINK]Yes."),
        ("gemma4_v5", "<|channel>thought\nHm.<channel|>Yes."),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        ),
        ("lfm2_2_5", "<|tool_call_start|>[a()]<|tool_call_end|></think>Yes."),
    ],
)
def test_rewards_see_delimiters_that_are_special_tokens(name, text):
    template = published(name)
    ids = template.ids(Row("row 1", "", {}), f"<pad>{text}</s>", True)
    assert (template.text(ids), without_reasoning(text)) == (text, "Yes.")
    assert json_in(text.replace("Yes.", "[1]")) == [1]


def test_delimiters_of_any_name_are_found_from_the_template():
    block = "{% if m.reasoning_content %}<|a|>{{ m.reasoning_content }}<|b|>{% endif %}{{ m['content'] }}"
    source = tiny.CHATML.replace("{{ m['content'] }}", block) + "{{ '<|a|>' if add_generation_prompt }}"
    template, row = template_of(source, ["<|unused|>"]), Row("row 1", "Hi", {})
    assert encode_prompt(template, None, row, Tally()).prefill == "<|a|>"
    assert template.text(template.ids(row, "Hm.<|b|><|start|><|unused|>Yes.", True)) == "Hm.<|b|>Yes."


@pytest.mark.parametrize(
    ("content", "start", "end"),
    [
        (
            "{% if m.reasoning_content %}<|a|>{{ m.reasoning_content }}<|b|>{% endif %}{{ m.content }}",
            "<|a|>",
            "<|b|>",
        ),
        ("{{ m.content.split('</draft>')[-1] }}", "<draft>", "</draft>"),
    ],
    ids=["a field", "cut from the content"],
)
def test_graders_and_tools_skip_what_only_the_template_delimits(content, start, end):
    calls = "{% for c in m.tool_calls %}<|c|>{{ c.function | tojson }}<|d|>{% endfor %}"
    template = template_of(tiny.CHATML.replace("{{ m['content'] }}", content + calls))

    def grade(reward, reference, *texts):
        prompt = encode_prompt(template, None, Row("row 1", "Hi", {"answer": reference}), Tally())
        sampled = (Trajectory(prompt.ids, list(template.ids(prompt.row, text, True))) for text in texts)
        return reward.score(Batch([as_completion(prompt, each, template) for each in sampled]))

    texts = f"{start}Perhaps 15.{end}12", f"{start}Perhaps 12.{end}15", f"{start}12", "<|c|>12<|d|>"
    for reward in (Exact(), Regex("12"), JsonSchema({"const": 12}), Choice(choices=[12, 15])):
        assert grade(reward, "12", *texts) == [1, 0, 0, 1]
    assert (
        grade(Exact(), f"{start}Hm.{end}<|c|>12<|d|>", *texts)
        == grade(Regex(r"<\|c\|>"), "", *texts)
        == [0, 0, 0, 1]
    )
    assert grade(Regex(re.escape(end)), "", *texts) == [1, 1, 0, 0]

    ids = template.ids(
        row := Row("row 1", "Hi", {}), f"{start}[TOOL_CALLS]clock[ARGS]{{}}{end}No.<|end|>", True
    )
    assert "tool_calls" not in read_turn(template, row, (), list(ids), "")


def test_published_templates_have_no_delimiters_of_reasoning_but_the_known_ones():
    names = {re.sub(r"_v\d+$", "", path.stem): path.stem for path in sorted(PUBLISHED.glob("*.jinja"))}
    own = {name: published(name).delimiters.reasoning for name in names.values() if "training" not in name}
    assert len(own) > 20 and {name: tags for name, tags in own.items() if tags} == {}


@pytest.mark.parametrize("name", ["gemma4_v6", "gemma4_v10", "deepseekv3_v5", "cohere2", "gptoss", "phi4"])
def test_a_closed_block_or_a_header_is_no_open_block(name):
    assert encode_prompt(published(name), None, Row("row 1", "Hi", {}), Tally()).prefill == ""


FEW_ROLES = tiny.CHATML.replace(
    "in messages",
    "in messages if m.role in ('user', 'assistant') or (m == messages[0] and m.role == 'system')",
)


@pytest.mark.parametrize("name", [None, "gemma3", "gptoss", "mistral", "qwen3_5_think", "phi3", "llama3_1"])
@pytest.mark.parametrize(
    "turns",
    [
        ("d:French.", "u:Fruit?"),
        ("s:Kindly.", "d:French.", "u:Fruit?"),
        ("s:Kindly.", "u:Hello.", "a:Hi.", "s:French.", "u:Fruit?"),
        ("u:Fruit?", "s:French."),
    ],
)
def test_instructions_reach_the_model_in_a_role_that_the_template_shows(name, turns):
    template = published(name) if name else template_of(FEW_ROLES)
    text, said = prompt_of(template, chat(*turns))
    assert [text.count(turn[2:]) for turn in turns] == [1] * len(turns)
    if name is None:
        assert "'developer'" in said or "'system'" in said


def test_moving_an_instruction_keeps_the_number_of_messages_in_a_reply():
    reply = chat("a:Hi.", "s:French.", "u:Fruit?", "a:Poire.")
    messages = template_of(FEW_ROLES).conversation(Row("row 1", "Hello.", {}), reply, Tally())
    assert [message["role"] for message in messages[-4:]] == ["assistant", "user", "user", "assistant"]


@pytest.mark.parametrize("name", [None, "deepseekv3", "gemma3"])
def test_an_instruction_in_an_observation_follows_the_turn(name):
    template, tally = published(name) if name else template_of(FEW_ROLES), Tally()
    ids, _ = observation_ids(template, chat("s:French.", "u:More."), tiny.EOS, tally=tally)
    assert "French.\n\nMore." in template.tokenizer.decode(ids) and "'system'" in tally.events()[0]


def test_results_are_written_as_text_where_a_template_shows_only_the_calls():
    calls = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|end|>"
    messages = [*chat("u:Go."), with_calls("", CALLS), *chat("t:Sleet", "t:Noon")]
    for template in (template_of(FEW_ROLES.replace("<|end|>", calls)), published("gemma3")):
        text, said = prompt_of(template, messages)
        assert ("Oslo" in text, "Sleet" in text, "Noon" in text, "written as text" in said) == (True,) * 4


def test_names_reasoning_and_calls_that_are_left_out_are_counted():
    ask, answer, again = chat("u:Hi", "a:Yes.", "u:More.")
    messages = [ask | {"name": "Ana"}, answer | {"reasoning_content": "Hm."}, again]
    said = prompt_of(template_of(tiny.CHATML), messages)[1]
    assert "a speaker's 'name'" in said and "the reasoning of an earlier" in said
    showing = tiny.CHATML.replace("<|end|>", "{{ m.name }}{{ m.reasoning_content }}<|end|>")
    assert prompt_of(template_of(showing), messages)[1] == ""
    two_calls = [ask, with_calls("", CALLS), *chat("t:Sleet", "t:Noon")]
    assert "lose a tool call" in prompt_of(published("gptoss"), two_calls)[1]


def test_a_turn_that_no_role_would_show_is_refused():
    forgetful = template_of(tiny.CHATML.replace("in messages", "in messages[-1:]"))
    with pytest.raises(InputError, match="row 1: the model's chat template leaves out a 'user' message"):
        prompt_of(forgetful, chat("u:Hi", "a:Yes.", "u:More."))


def trained_text(template, reply):
    row = Row("row 1", chat("u:Name a fruit."), {}, replies=([reply],))
    ((target,),) = encode_replies(template, 4096, row, Tally()).replies
    return template.tokenizer.decode([target.ids[position] for position in target.trained])


@pytest.mark.parametrize("reply", [chat("a:A pear.")[0], with_calls("", CALLS[1:])])
def test_a_header_that_is_written_after_the_stop_token_is_not_trained(reply):
    text = trained_text(published("llama3_1_v2"), reply)
    assert text.endswith("<|eot_id|>") and text.count("<|") == 1


@pytest.mark.parametrize(
    ("start", "end"), [("<start_working_out>", "<end_working_out>"), ("◁think▷", "◁/think▷")]
)
def test_training_tools_and_graders_know_the_same_blocks_of_reasoning(start, end):
    template = template_of(tiny.CHATML.replace("assistant\n{% endif", "assistant\n" + start + "{% endif"))
    reply = f"Perhaps a brick.{end}A pear."
    assert trained_text(template, chat(f"a:{reply}")[0]) == f"{reply}<|end|>"
    assert without_reasoning(start + reply) == final_answer(start + reply) == "A pear."
