"""Written replies as token ids, with the tokens that carry loss marked.

Each assistant turn is trained in the context that it would be sampled in, and ends with a token of the
stop set. Templates need no markup for this: a turn is what rendering it adds to its own prompt.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from burnish.core.sequences import Replies, TokenSequence
from burnish.data.messages import REASONING, Message, is_trained
from burnish.data.replies import REASONING_END, closing_of
from burnish.data.row import Row, Turns, as_messages
from burnish.data.tally import Dropped, Tally
from burnish.data.template import Template
from burnish.errors import InputError

_CLOSED_BLOCK = re.compile(rf"(?:{REASONING_END})\s*\Z")
_HALF_TAG = re.compile(r"<[^<>\s]*\Z")
_LAST_TAG = re.compile(r"(<[^<>]+>)\s*\Z")


@dataclass(frozen=True)
class SupervisedExample(Replies):
    row: Row


@dataclass(frozen=True)
class _Turn:
    ids: tuple[int, ...]
    start: int  # of the reply


@dataclass(frozen=True)
class _Texts:
    """An assistant's turn before it is tokenised."""

    prompt: str
    whole: str
    is_chat: bool


@dataclass(frozen=True)
class ReplyEncoder:
    """Turns rows into supervised examples."""

    template: Template
    max_length: int

    def __call__(self, row: Row, tally: Tally) -> SupervisedExample:
        if row.tokens:
            return SupervisedExample(row.tokens.replies, row)
        return encode_replies(self.template, self.max_length, row, tally)

    def many(self, rows: Sequence[Row], tally: Tally) -> list[SupervisedExample | None]:
        """The same for each row, or None where it is dropped, with one call of the tokenizer."""
        if all(row.tokens for row in rows):
            return [self(row, tally) for row in rows]
        return [
            tally.attempt(_example, self.max_length, row, sides, events, tally, place=row.place)
            for row, (sides, events) in zip(rows, _tokenised(self.template, rows), strict=True)
        ]


def encode_replies(template: Template, max_length: int, row: Row, tally: Tally) -> SupervisedExample:
    return _example(max_length, row, *_tokenised(template, [row])[0], tally)


def _tokenised(template: Template, rows: Sequence[Row]) -> list[tuple[list[list[_Turn]], Tally]]:
    """The turns of each row's replies, and its events, so that it counts once however many turns it has."""
    rendered = []
    for row in rows:
        events = Tally()
        rendered.append((row, [list(_texts(template, row, reply, events)) for reply in row.replies], events))
    items = [
        (row, text, turn.is_chat)
        for row, sides, _ in rendered
        for side in sides
        for turn in side
        for text in (turn.prompt, turn.whole)
    ]
    ids = iter(template.ids_of_many(items))
    return [
        ([[_turn(template, row, t, next(ids), next(ids), events) for t in side] for side in sides], events)
        for row, sides, events in rendered
    ]


def _example(
    max_length: int, row: Row, sides: list[list[_Turn]], events: Tally, tally: Tally
) -> SupervisedExample:
    start = min(turns[0].start for turns in sides)  # both replies of a pair follow the same ids
    if start == 0 and row.prompt:
        raise Dropped("the prompt has no token of its own")
    whole = [_join([_Turn(turns[0].ids, max(start, 1)), *turns[1:]]) for turns in sides]
    replies = tuple(_truncated(sequences, max_length) for sequences in whole)
    if not all(replies):
        raise Dropped(f"the prompt leaves no room for a reply within max_length={max_length}")
    if len(replies) == 2 and replies[0] == replies[1]:
        raise Dropped(f"the two replies are the same within max_length={max_length}")
    if any(len(sequence.ids) > max_length for sequences in whole for sequence in sequences):
        events.add(f"are cut at max_length={max_length}, and lose their end and its stop token", row.place)
    for event in events.events():
        tally.add(event, row.place)
    return SupervisedExample(replies, row)


def _texts(template: Template, row: Row, reply: Turns, tally: Tally) -> Iterator[_Texts]:
    if not template.is_chat(row):
        assert isinstance(reply, str)
        if _squeezed(row.reasoning) not in _squeezed(reply):
            tally.add("lose the reasoning in their column, for which plain text has no place", row.place)
        prompt = template.raw_prompt(row, tally)
        yield _Texts(prompt, prompt + reply, False)
        return
    reply = as_messages(
        reply.lstrip() if row.was_continued and isinstance(reply, str) else reply, "assistant"
    )
    messages = template.conversation(row, _with_reasoning(row, reply, tally), tally)
    for index in range(len(messages) - len(reply), len(messages)):
        if is_trained(messages[index]):
            yield _Texts(*_render_turn(template, row, messages[:index], messages[index], tally), True)


def _with_reasoning(row: Row, reply: list[Message], tally: Tally) -> list[Message]:
    """The reasoning of a row's column goes to the last turn that is trained."""
    if not row.reasoning:
        return reply
    index = max(index for index, message in enumerate(reply) if is_trained(message))
    last = reply[index]
    if _squeezed(row.reasoning) in _squeezed(_reasoning(last) + last["content"]):
        return reply
    if _reasoning(last) or "</think>" in last["content"]:
        tally.add("lose the reasoning in their column, since the reply has its own", row.place)
        return reply
    return [*reply[:index], last | {"reasoning_content": row.reasoning}, *reply[index + 1 :]]


def _render_turn(
    template: Template, row: Row, history: list[Message], message: Message, tally: Tally
) -> tuple[str, str]:
    """The prompt of an assistant's turn, and the text with that turn finished."""
    prompt = template.render(row, history, add_generation_prompt=True)
    whole = template.render(row, [*history, message])
    content, reasoning = message["content"], _reasoning(message)
    if reasoning and _squeezed(reasoning) not in _squeezed(whole):  # templates differ in the key they read
        with suppress(InputError):
            whole = template.render(row, [*history, message | dict.fromkeys(REASONING, reasoning)])
    shared = prompt if whole.startswith(prompt) else os.path.commonprefix([prompt, whole])  # noqa: RUF071
    # A finished turn may open differently, without a prefilled <think>. Earlier text must not change.
    keeps_history = shared == prompt or shared.startswith(
        os.path.commonprefix([prompt, template.render(row, history)])  # noqa: RUF071
    )
    tag = template.open_tag(row, prompt)
    keeps_words = content in whole or _squeezed(content) in _squeezed(whole)
    if "tool_calls" not in message and not (keeps_history and keeps_words):
        whole = prompt + (content.lstrip() if tag else content)
    elif not keeps_history:
        raise InputError(
            f"{row.place}: the chat template rewrites the prompt once a tool call follows it, so the call "
            "cannot be told from the prompt. Use another template."
        )
    elif tag and shared != prompt:  # the finished turn has no such tag, or spaces it differently
        before = prompt.removesuffix(tag)
        whole = prompt + whole[len(before if whole.startswith(before) else shared) :].lstrip()
    elif prompt[len(shared) :].strip():
        whole = _after_prefill(row, prompt, whole, shared, message, tally)
    if tag:
        whole = prompt + _closed(template, row, tag.strip(), whole[len(prompt) :], reasoning, tally)
    texts = [message.get(key) for key in ("content", *REASONING)]
    if any(isinstance(t, str) and t not in whole and _squeezed(t) not in _squeezed(whole) for t in texts):
        tally.add(
            "lose some of an assistant's text or reasoning, which the chat template leaves out", row.place
        )
    return prompt, template.as_sampled(row, whole)


def _after_prefill(row: Row, prompt: str, whole: str, shared: str, message: Message, tally: Tally) -> str:
    """The turn behind the sampler's whole prompt, whose ending the template leaves out of a finished turn."""
    rest, reasoning = whole[len(_HALF_TAG.sub("", shared)) :], _reasoning(message)
    if (reasoning and _squeezed(reasoning) in _squeezed(rest)) or "</think>" in message["content"]:
        tally.add(
            "have reasoning, though the sampler's prompt closes the think block before it. To sample as "
            "they are trained, switch thinking on in chat_template_kwargs",
            row.place,
        )
        return whole
    if "tool_calls" not in message:
        return prompt + str(message["content"])
    last_tag = _LAST_TAG.search(prompt)
    return prompt + (rest.split(last_tag[1], 1)[-1].lstrip() if last_tag else rest)


def _closed(template: Template, row: Row, tag: str, reply: str, reasoning: str, tally: Tally) -> str:
    """A reply to a prompt that ends in `tag`. It opens no second block, and closes that one to answer."""
    if reply.lstrip().startswith(tag):
        return reply.lstrip().removeprefix(tag).lstrip()
    start, end = template.delimiters.reasoning or (None, None)
    closing = end if tag == start else closing_of(tag)
    if (closing and closing in reply) or (reasoning and reasoning.strip() in reply and not closing):
        return reply
    if not closing:
        raise InputError(
            f"{row.place}: the chat template opens reasoning with {tag}, and this reply does not close it. "
            "Give the reply a reasoning_content, or switch thinking off in chat_template_kwargs."
        )
    if not reasoning:
        tally.add(
            f"have no reasoning, so they train the model to close the prompt's {tag} at once", row.place
        )
    return f"{reasoning.strip()}\n{closing}\n\n{reply.lstrip()}"


def _reasoning(message: Message) -> str:
    return next((text for key in REASONING if isinstance(text := message.get(key), str) and text.strip()), "")


def _turn(
    template: Template, row: Row, texts: _Texts, context: tuple[int, ...], ids: tuple[int, ...], tally: Tally
) -> _Turn:
    """Both texts were tokenised whole, so no character is lost where a token spans their border."""
    may_part = texts.is_chat and ids[: len(context)] != context and texts.whole.startswith(texts.prompt)
    if may_part and (template.open_tag(row, texts.prompt) or _CLOSED_BLOCK.search(texts.prompt)):
        # The sampler always draws after the tag's own line breaks, which tokenise otherwise before a reply.
        apart = context + template.ids(row, texts.whole[len(texts.prompt) :], True)
        ids = apart if template.tokenizer.decode(apart) == template.tokenizer.decode(ids) else ids
    is_kept = ids[: len(context)] == context
    start = len(context if is_kept else os.path.commonprefix([context, ids]))  # noqa: RUF071
    if start < len(context):
        tally.add(
            "have a prompt whose last tokens change once the reply follows, and count as part of the reply",
            row.place,
        )
    # Nothing after the stop token is ever sampled, so the template's closing white space is left out.
    end, stop = len(ids), None
    while end > start and (
        ids[end - 1] in template.stops or template.tokenizer.decode(ids[end - 1]).isspace()
    ):
        end -= 1
        stop = end if ids[end] in template.stops else stop
    if stop is not None:
        return _Turn(ids[: stop + 1], start)
    closer = (
        template.turn_end
        if texts.is_chat and template.turn_end is not None
        else template.tokenizer.eos_token_id
    )
    if not template.stops:
        raise InputError(
            "The model has no stop token, so it could not learn to stop. Give its tokenizer an EOS."
        )
    return _Turn((*ids, min(template.stops) if closer is None else closer), start)


def _join(turns: list[_Turn]) -> list[TokenSequence]:
    """A turn whose context begins with the turn before it carries on the same sequence."""
    sequences: list[TokenSequence] = []
    for turn in turns:
        trained = tuple(range(turn.start, len(turn.ids)))
        if sequences and turn.ids[: turn.start][: len(sequences[-1].ids)] == sequences[-1].ids:
            trained = (*sequences.pop().trained, *trained)
        sequences.append(TokenSequence(turn.ids, trained))
    return sequences


def _truncated(sequences: list[TokenSequence], max_length: int) -> tuple[TokenSequence, ...]:
    kept = [(sequence.ids, tuple(p for p in sequence.trained if p < max_length)) for sequence in sequences]
    return tuple(TokenSequence(ids[: trained[-1] + 1], trained) for ids, trained in kept if trained)


def _squeezed(text: str) -> str:
    return "".join(text.split())
