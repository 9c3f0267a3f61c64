"""Rows to text to token ids, in one way for training, sampling, evaluation and chat."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from burnish.config.schema import DataConfig
from burnish.data.messages import Message
from burnish.data.row import Row
from burnish.data.tally import Tally
from burnish.errors import InputError, describe

# For a base model. It needs no new tokens, and a turn ends with the EOS that the model already knows.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message['role'] | capitalize }}:"
    "{% if message['role'] == 'assistant' %} {{ message['content'] + eos_token }}"
    "{% else %} {{ message['content'] }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)

_MARK = "Burnish"
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
# Some tokenizers count these as special. Rewards and tool calls need to see them.
_MARKUP = re.compile(
    r"</?(think|thinking|thought|reasoning|answer|tool_call|arg_key|arg_value)>|\[TOOL_CALLS\]"
)
_USER, _REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}


def add_plain_template(tokenizer: Any) -> None:
    if tokenizer.eos_token is None:
        raise InputError("The model has no chat template and no EOS token. Give its tokenizer one of them.")
    tokenizer.chat_template = (
        PLAIN_TEMPLATE if _adds_bos(tokenizer) else PLAIN_TEMPLATE.removeprefix("{{ bos_token or '' }}")
    )


class Template:
    def __init__(
        self,
        tokenizer: Any,
        data: DataConfig,
        model_stops: Iterable[int] = (),
        vocabulary: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`options` are the run's chat_template_kwargs."""
        self._options = dict(options or {})
        self.tokenizer, self._data, self._vocabulary = tokenizer, data, vocabulary
        opening = self._try([_USER | {"content": _MARK}], add_generation_prompt=True)
        self._loses_words = bool(opening) and _MARK not in opening
        special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._markers = [marker for marker in special.values() if marker in opening]
        self._hidden = {index for index, token in special.items() if not _MARKUP.fullmatch(token)}
        self._adds_bos = _adds_bos(tokenizer)
        self.turn_end = self._find_turn_end()
        # The one stop set: the tokenizer's EOS, the generation config's, and the template's end of turn.
        stops = (tokenizer.eos_token_id, *model_stops, self.turn_end)
        self.stops = frozenset(token for token in stops if token is not None)
        added = tokenizer.added_tokens_decoder
        self.control_tokens = [added[i].content for i in sorted(special.keys() | self.stops) if i in added]

    def is_preformatted(self, row: Row) -> bool:
        """Text that holds the tokens that the template writes has been through it already."""
        is_undecided = isinstance(row.prompt, str) and row.chat is not False and self._data.chat is None
        return is_undecided and any(marker in row.prompt for marker in self._markers)

    def is_chat(self, row: Row) -> bool:
        if isinstance(row.prompt, str) and (row.chat is False or not self._data.chat):
            is_raw = row.chat is False or self._data.chat is False or self.is_preformatted(row)
            return bool(self.tokenizer.chat_template) and not is_raw
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{row.place} needs a chat template, and the model was trained without one. Give it as "
                "plain text, like the training rows."
            )
        return True

    def raw_prompt(self, row: Row, tally: Tally) -> str:
        if self.is_preformatted(row):
            tally.add("hold the chat template's own tokens, so they are taken as they are", row.place)
        system = row.system or self._data.system_prompt
        return f"{system}\n\n{row.text}" if system else row.text

    def conversation(self, row: Row, reply: list[Message], tally: Tally) -> list[Message]:
        """The prompt and then `reply`, with whatever the template would leave out written as text."""
        if self._loses_words:  # as those of vision models do, which expect a list of parts
            raise InputError(
                "The model's chat template leaves out the text of a message. Give its tokenizer one that "
                "takes a string as a message's content."
            )
        messages = [*row.conversation(self._data.system_prompt), *reply]
        if row.tools and not self._shows_tools:
            listed = "\n".join(_json(tool) for tool in row.tools)
            opening = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            text = "\n\n".join([*opening, f"You can call these tools:\n<tools>\n{listed}\n</tools>"])
            messages.insert(0, {"role": "system", "content": text})
        uses_tools = any("tool_calls" in message or message["role"] == "tool" for message in messages)
        if uses_tools:
            messages = [self._fit_tool_use(message) for message in messages]
        if (uses_tools and not self._arguments_as) or (row.tools and not self._shows_tools):
            tally.add(
                "have their tools written as text, since the chat template has no place for them", row.place
            )
        roles = [message["role"] for message in messages[:2]]
        if roles == ["system", "user"] and not self._shows_system:
            tally.add(
                "have their system prompt in the user's turn, since the chat template has none", row.place
            )
            messages[:2] = [messages[1] | {"content": "\n\n".join(m["content"] for m in messages[:2])}]
        return messages

    def render(self, row: Row, messages: list[Message], **options: bool) -> str:
        tools = row.tools if row.tools and self._shows_tools else None
        given = {**self._options, **(row.template_options or {}), **options}
        try:
            return str(self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **given))
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f"{row.place}: the model's chat template refuses these messages ({describe(error)}). "
                "Change their roles or order."
            ) from error

    def ids(self, row: Row, text: str, is_chat: bool) -> tuple[int, ...]:
        return self.ids_of_many([(row, text, is_chat)])[0]

    def ids_of_many(self, items: Sequence[tuple[Row, str, bool]]) -> list[tuple[int, ...]]:
        """`ids` of each (row, text, is_chat), in one call of the tokenizer."""
        for row, text, _ in items:
            if _HALF_CHARACTER.search(text):
                raise InputError(f"{row.place} holds half a character. Remove it.")
        if not items:
            return []
        texts = [text for _, text, _ in items]
        found = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [
            self._checked(row, ids, is_chat)
            for (row, _, is_chat), ids in zip(items, found["input_ids"], strict=True)
        ]

    def _checked(self, row: Row, ids: list[int], is_chat: bool) -> tuple[int, ...]:
        if ids and self._vocabulary and (unknown := max(ids)) >= self._vocabulary:
            raise InputError(
                f"{row.place} holds the token {self.tokenizer.decode([unknown])!r}, which the tokenizer has "
                "and the model lacks. Resize the model's embeddings, or use its own tokenizer."
            )
        bos = self.tokenizer.bos_token_id
        needs_bos = self._adds_bos and not is_chat and ids[:1] != [bos]  # a template writes its own
        return (bos, *ids) if needs_bos else tuple(ids)

    def text(self, ids: Sequence[int], context: Sequence[int] = ()) -> str:
        """Sampled ids as text. Some tokenizers drop an opening space, unless the `context` is given."""
        before, whole = (
            self.tokenizer.decode([token for token in part if token not in self._hidden])
            for part in (context[-8:], (*context[-8:], *ids))
        )
        return str(whole.removeprefix(before))

    def _fit_tool_use(self, message: Message) -> Message:
        if self._arguments_as is dict:
            return message
        if self._arguments_as is str:
            calls = [_with_quoted_arguments(call) for call in message.get("tool_calls", ())]
            return message | {"tool_calls": calls} if calls else message
        if message["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        written = [
            f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())
        ]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [message["content"], *written]))}

    @cached_property
    def _shows_system(self) -> bool:
        return _MARK in self._try([{"role": "system", "content": _MARK}, _USER], add_generation_prompt=True)

    @cached_property
    def _shows_tools(self) -> bool:
        properties = {"a": {"type": "string", "description": "a"}}
        schema = {"type": "object", "properties": properties, "required": ["a"]}
        tool = {"type": "function", "function": {"name": _MARK, "description": "a", "parameters": schema}}
        return _MARK in self._try([_USER], tools=[tool], add_generation_prompt=True)

    @cached_property
    def _arguments_as(self) -> type | None:
        """How the template takes a tool call's arguments, if it shows tool calls at all."""
        call = {"id": "call12345", "type": "function", "function": {"name": "a", "arguments": {"a": _MARK}}}
        for kind, form in ((dict, call), (str, _with_quoted_arguments(call))):
            if _MARK in self._try([_USER, {"role": "assistant", "content": "", "tool_calls": [form]}]):
                return kind
        return None

    def _try(self, messages: list[Message], **options: Any) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception:  # it refuses this, or insists on something that real rows may have
            return ""

    def _find_turn_end(self) -> int | None:
        """The added token that the template puts after an assistant's words."""
        added = {token.content: index for index, token in self.tokenizer.added_tokens_decoder.items()}
        # Some templates close a turn only by opening the next one.
        for messages in ([_USER, _REPLY], [_USER, _REPLY, _USER]):
            after = self._try(messages).partition(_MARK)[2].lstrip()
            if closers := [token for token in added if token.strip() and after.startswith(token)]:
                return int(added[max(closers, key=len)])
        return None


def _adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)  # a table may hold dates


def _with_quoted_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = _json(call["function"]["arguments"])
    return call | {"function": call["function"] | {"arguments": arguments}}
