"""Written replies as token ids, with the tokens that carry loss marked.

Each assistant turn is trained in the context that it would be sampled in, and ends with a token of the
stop set. Templates need no markup for this: a turn is what rendering it adds to its own prompt.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from burnish.data.messages import Message, is_trained
from burnish.data.prompts import open_tag
from burnish.data.row import Row, Turns, as_messages
from burnish.data.tally import Dropped, Tally
from burnish.data.template import Template
from burnish.errors import InputError


@dataclass(frozen=True)
class Target:
    ids: tuple[int, ...]
    scored: tuple[int, ...]  # rising positions in `ids`, from 1. The last token is among them


@dataclass(frozen=True)
class Written:
    """A row's replies. Each is one sequence, or several where the template rewrites earlier turns."""

    row: Row
    replies: tuple[tuple[Target, ...], ...]

    @property
    def tokens(self) -> int:
        return sum(len(target.ids) for reply in self.replies for target in reply)

    def length(self, reply: int) -> int:
        return sum(len(target.scored) for target in self.replies[reply])


@dataclass(frozen=True)
class _Turn:
    ids: tuple[int, ...]
    start: int  # of the reply


def encode_replies(template: Template, max_length: int, row: Row, tally: Tally) -> Written:
    events = Tally()  # so that a row counts once, however many turns it has
    sides = [list(_turns(template, row, reply, events)) for reply in row.replies]
    start = min(turns[0].start for turns in sides)  # both replies of a pair follow the same ids
    if start == 0 and row.prompt:
        raise Dropped("the prompt has no token of its own")
    whole = [_join([_Turn(turns[0].ids, max(start, 1)), *turns[1:]]) for turns in sides]
    replies = tuple(_cut(targets, max_length) for targets in whole)
    if not all(replies):
        raise Dropped(f"the prompt leaves no room for a reply within max_length={max_length}")
    if len(replies) == 2 and replies[0] == replies[1]:
        raise Dropped(f"the two replies are the same within max_length={max_length}")
    if any(len(target.ids) > max_length for targets in whole for target in targets):
        events.add(f"are cut at max_length={max_length}, and lose their end and its stop token", row.place)
    for event in events.events():
        tally.add(event, row.place)
    return Written(row, replies)


def _turns(template: Template, row: Row, reply: Turns, tally: Tally) -> Iterator[_Turn]:
    if not template.is_chat(row):
        assert isinstance(reply, str)
        prompt = template.raw_prompt(row, tally)
        yield _turn(template, row, prompt, prompt + reply, False, tally)
        return
    reply = as_messages(reply, "assistant")
    messages = template.conversation(row, reply, tally)
    for index in range(len(messages) - len(reply), len(messages)):
        if is_trained(messages[index]):
            prompt, whole = _render_turn(template, row, messages[:index], messages[index], tally)
            yield _turn(template, row, prompt, whole, True, tally)


def _render_turn(
    template: Template, row: Row, history: list[Message], message: Message, tally: Tally
) -> tuple[str, str]:
    """The prompt of an assistant's turn, and the text with that turn finished."""
    prompt = template.render(row, history, add_generation_prompt=True)
    whole = template.render(row, [*history, message])
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
    # A finished turn may open differently, without a prefilled <think>. Earlier text must not change.
    keeps_history = shared == prompt or shared.startswith(
        os.path.commonprefix([prompt, template.render(row, history)])  # noqa: RUF071
    )
    keeps_words = _squeezed(message["content"]) in _squeezed(whole)
    if "tool_calls" not in message and not (keeps_history and keeps_words):
        tag = open_tag(prompt).strip()
        content = message["content"]
        whole = prompt + (content.lstrip().removeprefix(tag).lstrip() if tag else content)
    elif not keeps_history:
        raise InputError(
            f"{row.place}: the chat template rewrites the prompt once a tool call follows it, so the call "
            "cannot be told from the prompt. Use another template."
        )
    texts = [message.get(key) for key in ("content", "reasoning_content", "reasoning", "thinking")]
    if any(isinstance(text, str) and _squeezed(text) not in _squeezed(whole) for text in texts):
        tally.add(
            "lose some of an assistant's text or reasoning, which the chat template leaves out", row.place
        )
    return prompt, whole


def _turn(template: Template, row: Row, prompt: str, whole: str, is_chat: bool, tally: Tally) -> _Turn:
    """Both texts are tokenised whole, so no character is lost where a token spans their border."""
    context, ids = (template.ids(row, text, is_chat) for text in (prompt, whole))
    start = len(os.path.commonprefix([context, ids]))  # noqa: RUF071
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
        template.turn_end if is_chat and template.turn_end is not None else template.tokenizer.eos_token_id
    )
    if not template.stops:
        raise InputError(
            "The model has no stop token, so it could not learn to stop. Give its tokenizer an EOS."
        )
    return _Turn((*ids, min(template.stops) if closer is None else closer), start)


def _join(turns: list[_Turn]) -> list[Target]:
    """A turn whose context begins with the turn before it carries on the same sequence."""
    targets: list[Target] = []
    for turn in turns:
        scored = tuple(range(turn.start, len(turn.ids)))
        if targets and turn.ids[: turn.start][: len(targets[-1].ids)] == targets[-1].ids:
            scored = targets.pop().scored + scored
        targets.append(Target(turn.ids, scored))
    return targets


def _cut(targets: list[Target], max_length: int) -> tuple[Target, ...]:
    kept = [(target.ids, tuple(p for p in target.scored if p < max_length)) for target in targets]
    return tuple(Target(ids[: scored[-1] + 1], scored) for ids, scored in kept if scored)


def _squeezed(text: str) -> str:
    return "".join(text.split())
