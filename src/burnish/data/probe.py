"""What a chat template does under one set of options, found by rendering marked conversations with it."""

import inspect
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jinja2.meta

from burnish.data.messages import REASONING, Message
from burnish.data.replies import REASONING_END, closing_of, quoted_arguments, with_calls
from burnish.errors import InputError

_ASKED, _SAID, _THOUGHT, _ARGUMENT, _RESULT = (f"Burnish{letter}" for letter in "QSTAR")
_USER, _REPLY = {"role": "user", "content": _ASKED}, {"role": "assistant", "content": _SAID}
_REASONING = dict.fromkeys(REASONING, _THOUGHT)
_CALL = with_calls("", [{"name": "a", "arguments": {"a": _ARGUMENT}}])
_ANSWER = {"role": "tool", "name": "a", "tool_call_id": _CALL["tool_calls"][0]["id"], "content": _RESULT}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "a", "description": "BurnishD", "parameters": _SCHEMA}}


@dataclass(frozen=True)
class CallEnd:
    """The token that hands a turn with tool calls over to the tools."""

    token: str
    written: str = ""  # how the template ends such a turn when nothing follows it
    sampled: str = ""  # and what stands there once the results do, up to and including the token


class Probe:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        own = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        if taken := sorted(own & options.keys()):
            raise InputError(
                f"chat_template_kwargs has the key '{taken[0]}', which is an argument of "
                "apply_chat_template and not an option of the template. Remove it."
            )
        self._tokenizer, self.options = tokenizer, options
        templates = tokenizer.chat_template or ""
        self._source = "".join(templates.values()) if isinstance(templates, dict) else templates

    def render(self, messages: list[Message], **options: Any) -> str:
        """The text, or nothing if the template refuses these messages."""
        try:
            given = {**self.options, **options}
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **given))
        except Exception:  # a template is a program, and can raise anything
            return ""

    @cached_property
    def prompt(self) -> str:
        return self.render([_USER], add_generation_prompt=True)

    @cached_property
    def loses_words(self) -> bool:
        return bool(self.prompt) and _ASKED not in self.prompt

    @cached_property
    def unread_options(self) -> list[str]:
        with suppress(jinja2.TemplateError):  # rendering a row reports it
            return sorted(self.options.keys() - _variables(self._source)) if self.options else []
        return []

    @cached_property
    def shows_tools(self) -> bool:
        return "BurnishD" in self.render([_USER], tools=[TOOL], add_generation_prompt=True)

    @cached_property
    def arguments_as(self) -> type | None:
        """How the template takes a tool call's arguments, if it shows tool calls at all."""
        for kind, call in ((dict, _CALL), (str, quoted_arguments(_CALL))):
            if _ARGUMENT in self.render([_USER, call]):
                return kind
        return None

    @cached_property
    def shows_results(self) -> bool:
        return bool(self.arguments_as) and _RESULT in self._answered_call

    @cached_property
    def turn_end(self) -> str | None:
        """The added token that follows an assistant's words. Some templates only open the next turn."""
        for messages in ([_USER, _REPLY], [_USER, _REPLY, _USER]):
            ending = self.render(messages).partition(_SAID)[2].lstrip()
            token = self._leading_token(ending)
            if token and token in self._after_reasoning:  # it closes each part of a turn, and not the turn
                token = self._leading_token(ending.removeprefix(token)) or token
            if token:
                return token
        return None

    @cached_property
    def after_turn(self) -> str:
        """What the template writes behind a last turn's end, such as the header of one more turn."""
        ending = self.render([_USER, _REPLY]).partition(_SAID)[2]
        rest = ending.partition(self.turn_end)[2] if self.turn_end else ""
        return rest if rest.strip() else ""

    def call_end(self, stops: Collection[str]) -> CallEnd | None:
        """None if the template has no token for it, or no place for calls and their results."""
        if not self.shows_results:
            return None
        alone = self.render([_USER, self._call]).partition(_ARGUMENT)[2]
        answered = self._answered_call.partition(_ARGUMENT)[2].partition(_RESULT)[0]
        shared = self._shared(alone, answered)
        tokens = self._tokens.findall(shared)
        if stop := next((token for token in tokens if token in stops), None):
            return CallEnd(stop)
        closes_turns = self.render([_USER, _REPLY]).partition(_SAID)[2].strip()
        if closes_turns and shared == alone and tokens and alone.rstrip().endswith(tokens[-1]):
            return CallEnd(tokens[-1])
        rest = answered.removeprefix(shared)
        if token := self._leading_token(rest):
            return CallEnd(token, alone.removeprefix(shared), rest[: rest.index(token)] + token)
        return None

    @cached_property
    def reasoning_start(self) -> str:
        """The tag that opens a block of reasoning, if the template has one."""
        plain = self.render([_USER, _REPLY])
        before = self._reasoned.partition(_ASKED)[2].rpartition(_THOUGHT)[0]
        if tags := list(self._tags.finditer(before)):
            tag = before[tags[-1].start() :].strip()
            return "" if plain.partition(_SAID)[0].rstrip().endswith(tag) else tag
        # With no field for reasoning, a template may still open a block that finished turns do not have.
        prompt, plain = (text.partition(_ASKED)[2] for text in (self.prompt, plain))
        extra = prompt.removeprefix(self._shared(prompt, plain)).strip() if plain else ""
        return extra if self._tags.fullmatch(extra) and not re.search("(?i)/|end", extra) else ""

    @cached_property
    def own_reasoning(self) -> tuple[str, str] | None:
        """The tags around reasoning, if the template has some whose names do not say so."""
        if re.search(REASONING_END, self._source):
            return None
        if start := self.reasoning_start:
            closes_turns = self.render([_USER, _REPLY]).partition(_SAID)[2]
            following = self._tags.findall(self._reasoned.partition(_THOUGHT)[2])
            if end := next((tag for tag in following if tag not in closes_turns), None):
                return start, end
        # With no field for reasoning, a template may still cut it from earlier turns.
        for end in dict.fromkeys(self._tags.findall(self._source)):
            text = self.render([_USER, _REPLY | {"content": f"{_THOUGHT}{end}{_SAID}"}, _USER])
            if _SAID in text and _THOUGHT not in text:
                return start or (end.replace("/", "", 1) if "/" in end else ""), end
        closing = closing_of(start)
        return (start, closing) if closing and not re.search(REASONING_END, closing) else None

    @cached_property
    def delimiters(self) -> set[str]:
        """The added tokens that the template uses within an assistant's turn, and not only around turns."""
        prompts = [
            self.render([_USER], add_generation_prompt=True, enable_thinking=on) for on in (True, False)
        ]
        around = set.intersection(
            *(set(self._tokens.findall(text)) for text in (*prompts, self.render([_USER, _REPLY, _USER])))
        )
        within = [self.reasoning_start, self._after_reasoning, *(self.own_reasoning or ())]
        if self.arguments_as:
            call = self.render([_USER, self._call])
            within.append(call.partition(_ASKED)[2].removeprefix(self._header(call)))
        known = self._tokens.findall(self._source + "".join(prompts))
        return (set(known) - around) | set(self._tokens.findall("".join(within)))

    @cached_property
    def refuses_delimiters(self) -> bool:
        """Whether an earlier turn's content may not hold reasoning as the model wrote it."""
        written = self._reasoned.partition(_ASKED)[2].removeprefix(self._header(self._reasoned))
        turn = _REPLY | {"content": "".join(written.partition(_SAID)[:2])}
        return bool(self.render([_USER, _REPLY, _USER])) and not self.render([_USER, turn, _USER])

    @cached_property
    def _reasoned(self) -> str:
        """A turn with reasoning. Some templates show it only beside a tool call, or only when asked to."""
        turns = (_REPLY | _REASONING, self._call | _REASONING)
        texts = (self.render([_USER, turn], **on) for on in ({}, {"enable_thinking": True}) for turn in turns)
        return next((text for text in texts if _THOUGHT in text), "")

    @property
    def _after_reasoning(self) -> str:
        return self._reasoned.partition(_THOUGHT)[2].rpartition(_SAID)[0]

    @property
    def _call(self) -> Message:
        return quoted_arguments(_CALL) if self.arguments_as is str else _CALL

    @cached_property
    def _answered_call(self) -> str:
        tools = [TOOL] if self.shows_tools else None
        return self.render([_USER, self._call, _ANSWER], tools=tools, add_generation_prompt=True)

    @cached_property
    def _tokens(self) -> re.Pattern[str]:
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        return re.compile(_any_of(token for token in added if token.strip()))

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        return re.compile(rf"{self._tokens.pattern}|<[^<>\s]+>|\[[^\[\]\s]+\]")

    def _header(self, text: str) -> str:
        """What stands between the user's words and the first thing that the model writes in `text`."""
        return self._shared(text.partition(_ASKED)[2], self.prompt.partition(_ASKED)[2])

    def _leading_token(self, text: str) -> str | None:
        match = self._tokens.match(text.lstrip())
        return match[0] if match else None

    def _shared(self, first: str, second: str) -> str:
        """The start that two texts have in common, never ending inside a tag."""
        end = len(os.path.commonprefix([first, second]))  # noqa: RUF071
        cut = (tag.start() for tag in self._tags.finditer(first) if tag.start() < end < tag.end())
        return first[: next(cut, end)]


@lru_cache(maxsize=8)
def _variables(source: str) -> set[str]:
    """The names that a template takes from outside. It is only parsed, without transformers' own tag."""
    parser = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    plain = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)
    return jinja2.meta.find_undeclared_variables(parser.parse(plain))


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
