"""Rows to text to token ids, in one way for training, sampling, evaluation and chat."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import filterfalse
from typing import Any

from burnish.config.schema import DataConfig
from burnish.data.fitting import fit, joined
from burnish.data.messages import Message
from burnish.data.parts import accept_strings
from burnish.data.probe import Probe
from burnish.data.replies import REASONING_END, REASONING_START, Delimiters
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

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_OPEN_TAG = re.compile(rf"(?:{REASONING_START})\s*\Z")
# A prompt may ask for these where the template knows nothing of them, so rewards always see them.
_MARKUP = re.compile(
    rf"{REASONING_START}|{REASONING_END}|</?(answer|tool_call|arg_key|arg_value)>|\[TOOL_CALLS\]"
)
_TAIL = 200  # characters at the end of a prompt that may hold an open tag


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
        self.tokenizer, self._data, self._vocabulary = tokenizer, data, vocabulary
        accept_strings(tokenizer, options or {})
        self._probe = probe = Probe(tokenizer, dict(options or {}))
        self._probe_with = lru_cache(maxsize=256)(self._new_probe)
        self._adds_bos = _adds_bos(tokenizer)
        added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        id_of = {token: index for index, token in added.items()}
        self._markers = [added[index] for index in special if added[index] in probe.prompt]

        # The one stop set: the tokenizer's EOS, the generation config's, and the template's ends of a turn.
        self.turn_end: int | None = id_of.get(probe.turn_end)
        stops = {tokenizer.eos_token_id, *model_stops, self.turn_end}
        self._call_end = probe.call_end({added[index] for index in stops & added.keys()})
        stops.add(self._call_end and id_of[self._call_end.token])
        self.stops = frozenset(token for token in stops if token is not None)
        self.closes_calls = bool(self._call_end)  # a stop token stands between tool calls and their results

        delimiters = {id_of[token] for token in probe.delimiters} - self.stops
        self._hidden = {index for index in special - delimiters if not _MARKUP.fullmatch(added[index])}
        others = (added[index] for index in sorted(special & delimiters))
        self.delimiters = Delimiters(probe.own_reasoning, tuple(filterfalse(_MARKUP.fullmatch, others)))
        self.control_tokens = [added[index] for index in sorted(special | self.stops) if index in added]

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
        if self._probe_for(row).options:
            tally.add("do not go through the chat template, so chat_template_kwargs do nothing", row.place)
        system = row.system or self._data.system_prompt
        return f"{system}\n\n{row.text}" if system else row.text

    def conversation(self, row: Row, reply: list[Message], tally: Tally) -> list[Message]:
        """The prompt and then `reply`, with whatever the template would leave out moved or counted."""
        probe = self._probe_for(row)
        if probe.loses_words:
            raise InputError(
                "The model's chat template leaves out the text of a message. Give its tokenizer one that "
                "takes a string as a message's content."
            )
        for key in probe.unread_options:
            tally.add(f"have '{key}' in chat_template_kwargs, which the chat template never reads", row.place)
        return fit(probe, row, row.conversation(self._data.system_prompt), reply, tally)

    def render(self, row: Row, messages: list[Message], **options: bool) -> str:
        """`messages` are from `conversation`. A last turn with tool calls ends as it would be sampled."""
        probe = self._probe_for(row)
        tools = row.tools if row.tools and probe.shows_tools else None
        given = {**probe.options, **options}
        try:
            text = str(self.tokenizer.apply_chat_template(joined(messages), tools, tokenize=False, **given))
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f"{row.place}: the model's chat template refuses these messages ({describe(error)}). "
                "Change their roles or order."
            ) from error
        end = self._call_end
        if end and "tool_calls" in messages[-1] and not any(options.values()) and text.endswith(end.written):
            return text.removesuffix(end.written) + end.sampled
        return text

    def as_sampled(self, row: Row, text: str) -> str:
        """A finished conversation without what the template writes after the model has stopped."""
        return text.removesuffix(self._probe_for(row).after_turn)

    def open_tag(self, row: Row, text: str) -> str:
        """The tag that opens a block of reasoning at the end of a prompt, if there is one."""
        tag = self._probe_for(row).reasoning_start
        if tag and text.rstrip().endswith(tag):
            return text[text.rindex(tag) :]
        match = _OPEN_TAG.search(text[-_TAIL:])  # a row may open one that the template does not know
        return match[0] if match else ""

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

    def _probe_for(self, row: Row) -> Probe:
        if not row.template_options:
            return self._probe
        try:
            return self._probe_with(json.dumps(dict(row.template_options), default=str))
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None

    def _new_probe(self, options: str) -> Probe:
        return Probe(self.tokenizer, {**self._probe.options, **json.loads(options)})


def _adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
