"""Writes how a run prompted its model into a chat template, so that a caller need only send the input."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from burnish.config.prompting import DEFAULTS_BEGIN, DEFAULTS_END
from burnish.config.schema import DataConfig
from burnish.data.cells import Cells, named_columns
from burnish.data.fitting import joined
from burnish.data.messages import Message
from burnish.data.prompts import encode_prompt
from burnish.data.row import Row
from burnish.data.tally import Tally
from burnish.data.template import Template
from burnish.errors import InputError
from burnish.results.saved_run import SavedRun

QUESTION = "A shop sells 12 pencils on Monday and 9 on Tuesday. How many is that in all?"
ANSWER = "It sells 12 + 9 = 21 pencils in all. I hope that helps, and I am happy to explain any step."

_PLACE, _INPUT = "The export's check", "BurnishInput"
# llama.cpp's Jinja knows few escapes, so every other character stands as it is.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
# llama.cpp's server passes values of its own for these, whatever the template would choose.
_SET_BY_LLAMA_CPP = "enable_thinking", "date_string", "datetime"


@dataclass(frozen=True)
class Prompting:
    is_chat: bool
    system: str
    options: Mapping[str, Any]  # chat_template_kwargs
    parts: tuple[str, ...]  # the prompt template's text around its one column. Empty if it is not applied
    needs_filling: bool  # the caller has to apply the prompt template
    folds_system: bool  # the chat template has no system turn, so that text opens the first user's turn
    bos: str  # what opens a raw prompt

    def filled(self, text: str) -> str:
        return text.join(self.parts) if self.parts else text


class Example(NamedTuple):
    """What a caller sends, and the prompt that training would have made of it."""

    messages: list[Message]
    ids: list[int]


def read_prompting(run: SavedRun, template: Template) -> Prompting:
    data, tokenizer = run.config.data, template.tokenizer
    # A prompt template may spell out the chat template's tokens, and is then the whole prompt.
    row = Row(_PLACE, data.prompt_template or QUESTION, {})
    is_chat = run.recorded["chat"] and (bool(run.config.environment) or not template.is_preformatted(row))
    folds_system, bos = False, ""
    if is_chat:
        with suppress(InputError):
            messages = template.conversation(Row(_PLACE, QUESTION, {}, system=ANSWER), [], Tally())
            folds_system = len(joined(messages)) == 1
    else:
        text = template.raw_prompt(row, Tally())
        adds_bos = len(template.ids(row, text, False)) > len(template.ids(row, text, True))
        bos = tokenizer.bos_token if adds_bos else ""
    # An environment's observations come as the user's turns too, and were never put in the prompt template.
    parts = () if run.config.environment else _parts(data.prompt_template)
    needs_filling = bool(data.prompt_template) and not parts
    options = run.config.chat_template_kwargs if is_chat else {}
    return Prompting(
        is_chat,
        data.system_prompt or "",
        options,
        parts if any(parts) else (),
        needs_filling,
        folds_system,
        bos,
    )


def _parts(prompt_template: str | None) -> tuple[str, ...]:
    data = DataConfig(train=[], prompt_template=prompt_template)
    columns = named_columns(data)
    if not prompt_template or len(columns) != 1:
        return ()
    text = Cells(_PLACE, dict.fromkeys(columns, _INPUT), data, ()).fill(prompt_template, ())
    return tuple(text.split(_INPUT))


def examples(prompting: Prompting, template: Template, text: str = QUESTION) -> list[Example]:
    """A bare input first, and then the other ways to ask. Those that training would refuse are left out."""
    bare, filled = ({"role": "user", "content": words} for words in (text, prompting.filled(text)))
    system, reply = {"role": "system", "content": "Be exact."}, {"role": "assistant", "content": ANSWER}
    cases = [([bare], [filled]), ([filled], [filled]), ([system, bare], [system, filled])]
    if prompting.is_chat:
        cases.append(([bare, reply, bare], [filled, reply, filled]))
    found = []
    for sent, trained in cases:
        own_system = system["content"] if system in trained else None
        raw = Row(_PLACE, filled["content"], {}, system=own_system, chat=False)
        with suppress(InputError):
            row = Row(_PLACE, trained, {}) if prompting.is_chat else raw
            found.append(Example(sent, list(encode_prompt(template, None, row, Tally()).ids)))
    return found


def render(tokenizer: Any, messages: list[Message], chat_template: str | None = None) -> str:
    """The prompt for the next reply, as a server makes it."""
    options = {"chat_template": chat_template, "add_generation_prompt": True, "tokenize": False}
    return str(tokenizer.apply_chat_template(messages, **options))


def with_defaults(template: Any, prompting: Prompting, lead: str = "", fixed: bool = False) -> Any:
    """The chat template, or each of several, behind the lines that prompt the model as it was trained.

    `lead` opens every prompt. For llama.cpp the options are `fixed`, so that nobody can give other values.
    """
    if isinstance(template, dict):
        return {name: with_defaults(text, prompting, lead, fixed) for name, text in template.items()}
    lines = [*_options(prompting.options, fixed), *_fill(prompting.parts), *_system(prompting)]
    if fixed and prompting.is_chat:
        unset = [key for key in _SET_BY_LLAMA_CPP if key in template and key not in prompting.options]
        lines += [f"{{%- set {key} = burnish_undefined %}}" for key in unset]
    if opening := prompting.bos + lead:
        lines.append(f"{{{{- {_literal(opening)} }}}}")
    if prompting.is_chat:
        return _block(lines) + template if lines else template
    lines += [
        "{%- if messages[0]['role'] == 'system' %}{{- messages[0]['content'] + \"\\n\\n\" }}{%- endif %}",
        "{{- messages[-1]['content'] }}",
    ]
    # The model's own template is kept, switched off, for a run that trains on from here.
    return _block([*lines, "{%- if false %}"]) + (template or "") + _block(["{%- endif %}"])


def _block(lines: list[str]) -> str:
    return "\n".join([DEFAULTS_BEGIN, *lines, DEFAULTS_END, ""])


def _options(options: Mapping[str, Any], fixed: bool) -> Iterator[str]:
    for key, value in options.items():
        if key.isidentifier():  # or no template can read it
            line = f"{{%- set {key} = {_literal(value)} %}}"
            # transformers always passes `documents`, as none if the caller gave none.
            unset = "none" if key == "documents" else "undefined"
            yield line if fixed else f"{{%- if {key} is {unset} %}}{line}{{%- endif %}}"


def _fill(parts: tuple[str, ...]) -> list[str]:
    """Puts each of the user's messages in the prompt template, unless it is in that form already."""
    if not parts:
        return []
    end = parts[-1].rstrip()  # a pasted prompt has often lost the line break at its end
    start, whole_end, bare_end, space = map(_literal, (parts[0], parts[-1], end, parts[-1].removeprefix(end)))
    return [
        "{%- set burnish = namespace(messages=[]) %}",
        "{%- for message in messages %}",
        "  {%- set text = message['content'] if message['role'] == 'user' else none %}",
        "  {%- if text and text is not string and text | length == 1 %}",
        "    {%- set text = text[0]['text'] %}",
        "  {%- endif %}",
        "  {%- if text is string %}",
        f"    {{%- if not (text.startswith({start}) and text.endswith({whole_end})) %}}",
        f"      {{%- if text.startswith({start}) and text.endswith({bare_end}) %}}",
        f"        {{%- set text = text + {space} %}}",
        "      {%- else %}",
        f"        {{%- set text = {' + text + '.join(map(_literal, parts))} %}}",
        "      {%- endif %}",
        "    {%- endif %}",
        "    {%- set burnish.messages = burnish.messages + [{'role': 'user', 'content': text}] %}",
        "  {%- else %}",
        "    {%- set burnish.messages = burnish.messages + [message] %}",
        "  {%- endif %}",
        "{%- endfor %}",
        "{%- set messages = burnish.messages %}",
    ]


def _system(prompting: Prompting) -> Iterator[str]:
    if prompting.system:
        message = _literal({"role": "system", "content": prompting.system})
        yield "{%- if not messages or messages[0]['role'] != 'system' %}"
        yield f"  {{%- set messages = [{message}] + messages %}}"
        yield "{%- endif %}"
    if prompting.folds_system:
        yield "{%- if messages[1:] and messages[0]['role'] == 'system' and messages[1]['role'] == 'user' %}"
        yield "  {%- set burnish_text = messages[0]['content'] + \"\\n\\n\" %}"
        yield "  {%- if messages[1]['content'] is not string %}"  # parts, such as a picture and words
        yield "    {%- set burnish_text = [{'type': 'text', 'text': burnish_text}] %}"
        yield "  {%- endif %}"
        yield "  {%- set burnish_text = burnish_text + messages[1]['content'] %}"
        yield "  {%- set messages = [{'role': 'user', 'content': burnish_text}] + messages[2:] %}"
        yield "{%- endif %}"


def _literal(value: Any) -> str:
    """As Jinja, on one line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, int | float | None):
        return repr(value).lower()
    return f'"{str(value).translate(_ESCAPES)}"'
