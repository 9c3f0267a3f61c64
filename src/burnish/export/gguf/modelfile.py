"""Ollama's Modelfile. Its template is in Go's language, and is derived from the model's Jinja one.

The chat template is rendered with a mark in place of each message. What stands between the marks is the
layout. It is checked on other conversations, and then written out as Go.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from typing import NamedTuple

from burnish.data.messages import Message
from burnish.errors import InputError, describe
from burnish.export.prompting import ANSWER, QUESTION, Prompting

Render = Callable[[list[Message]], str]

_SYSTEM = "BurnishSystem"
# A tab on each side of a mark shows whether the template strips a message there.
_SYSTEM_MARK, _TURN_MARK = re.compile(rf"(\t?){_SYSTEM}(\t?)"), re.compile(r"(\t?)BurnishTurn(\t?)")
_WHITESPACE = "\t\n\v\f\r "


class _Slot(NamedTuple):
    """A message's place. `before` may hold the system prompt's mark."""

    before: str
    strips_left: bool
    strips_right: bool

    def filled(self, text: str) -> str:
        text = text.lstrip(_WHITESPACE) if self.strips_left else text
        return self.before + (text.rstrip(_WHITESPACE) if self.strips_right else text)


@dataclass(frozen=True)
class _Layout:
    users: Mapping[tuple[bool, bool], _Slot]  # by whether the turn is the first, and the last
    reply: _Slot
    system: _Slot
    end: str

    def render(self, system: str, turns: Sequence[str]) -> str:
        slots = (self.reply if i % 2 else self.users[i == 0, i == len(turns) - 1] for i in range(len(turns)))
        text = "".join(slot.filled(turn) for slot, turn in zip(slots, turns, strict=True)) + self.end
        return text.replace(_SYSTEM, self.system.filled(system))


def modelfile(
    weights: str, render: Render, prompting: Prompting, stops: Sequence[str], parameters: Mapping[str, float]
) -> str:
    """`render` gives the prompt for a conversation, with no default system prompt or prompt template."""
    # The Modelfile's parser has no escapes and drops some characters. A Go string can hold anything.
    fits = '"""' not in prompting.system and re.sub("[\n\t]", "", prompting.system).isprintable()
    template = "\n".join(_template(render, prompting, "" if fits else prompting.system))
    lines = [f"FROM ./{weights}", f'TEMPLATE """{template}"""']
    if prompting.system and fits:
        lines.append(f'SYSTEM """{prompting.system}"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def _conversation(system: str | None, turns: Sequence[str]) -> list[Message]:
    opening = [] if system is None else [("system", system)]
    pairs = (*opening, *zip(cycle(("user", "assistant")), turns))
    return [{"role": role, "content": text} for role, text in pairs]


def _read_layout(render: Render, has_system: bool, prompting: Prompting) -> _Layout:
    def slots(count: int) -> tuple[list[_Slot], _Slot, str]:
        text = render(_conversation(f"\t{_SYSTEM}\t" if has_system else None, ["\tBurnishTurn\t"] * count))
        tabs = next(iter(_SYSTEM_MARK.findall(text)), ("\t", "\t"))
        *pieces, end = _TURN_MARK.split(_SYSTEM_MARK.sub(_SYSTEM, text))
        found = [_Slot(pieces[i], not pieces[i + 1], not pieces[i + 2]) for i in range(0, len(pieces), 3)]
        if len(found) != count:
            raise _refusal("it leaves out or repeats a message")
        return found, _Slot("", not tabs[0], not tabs[1]), end

    try:
        (only,), system, end = slots(1)
        first, reply, middle, _, last = slots(5)[0] if prompting.is_chat else [only] * 5
        users = {(True, True): only, (True, False): first, (False, False): middle, (False, True): last}
        layout = _Layout(users, reply, system, end)
        systems = (prompting.system or "Be exact.", " Be exact.\n") if has_system else (None,)
        for text, count in product(systems, (1, 3, 7) if prompting.is_chat else (1,)):
            turns = [f" \n{(QUESTION, ANSWER)[index % 2]} {index}\n " for index in range(count)]
            if layout.render(text or "", turns) != render(_conversation(text, turns)):
                raise _refusal("what it writes around a message depends on the message or on its number")
    except InputError:
        raise
    except Exception as error:  # a template is a program, and can raise anything
        raise _refusal(f"it refuses a plain conversation ({describe(error)})") from error
    return layout


def _template(render: Render, prompting: Prompting, default_system: str) -> Iterator[str]:
    with_system, without = (_read_layout(render, has_system, prompting) for has_system in (True, False))

    def either(lines: Callable[[_Layout], list[str]]) -> list[str]:
        return _choice("$hasSystem", lines(with_system), lines(without))

    def user(is_first: bool, is_last: bool) -> list[str]:
        return either(lambda layout: _message(layout.users[is_first, is_last]))

    yield '{{- $system := .System }}{{- $hasSystem := false }}{{- $role := "" }}'
    yield '{{- range .Messages }}{{- if eq .Role "system" }}{{- $hasSystem = true }}{{- end }}{{- end }}'
    if default_system:
        default = f"{{{{- $system = {_quoted(default_system)} }}}}"
        yield from _choice("not $hasSystem", [default, "{{- $hasSystem = true }}"])
    yield from _strip("$system", with_system.system)

    asked = _choice(
        "$role", *(_choice("$last", user(first, True), user(first, False)) for first in (False, True))
    )
    # A reply at the end is continued. One at the start gets an empty turn of the user's before it.
    reply = [
        *_choice("not $role", either(lambda layout: _text(layout.users[True, False].before))),
        *_choice(
            "$last",
            [*either(lambda layout: _text(layout.end)), "{{- $text }}"],
            either(lambda layout: _message(layout.reply)),
        ),
    ]
    turn = [
        *_choice('eq .Role "assistant"', reply, [*_fill(prompting.parts), *asked]),
        "{{- $role = .Role }}",
    ]
    yield "{{- range $index, $_ := .Messages }}"
    yield "  {{- $text := .Content }}{{- $last := eq (len (slice $.Messages $index)) 1 }}"
    # Raw text has no turns: each message is continued by itself.
    yield from _indented(_choice('ne .Role "system"' if prompting.is_chat else "$last", turn))
    yield "{{- end }}"
    yield from _choice('ne $role "assistant"', either(lambda layout: _text(layout.end)))


def _fill(parts: tuple[str, ...]) -> list[str]:
    """As the Jinja template does it."""
    if not parts:
        return []
    start, end = parts[0], parts[-1].rstrip()
    whole = f"{{{{- $text = print {' $text '.join(map(_quoted, parts))} }}}}"
    rest = f"{{{{- $text = print $text {_quoted(parts[-1].removeprefix(end))} }}}}"
    lines = _choice(_is_between(start, end), [rest], [whole]) if end != parts[-1] else [whole]
    return _choice(f"not ({_is_between(start, parts[-1])})", lines)


def _is_between(start: str, end: str) -> str:
    """Go's templates cannot subtract, but the length of a slice does that."""
    before, after = len(start.encode()), len(end.encode())
    return (
        f"and (ge (len $text) {max(before, after)}) (eq (slice $text 0 {before}) {_quoted(start)}) "
        f"(eq (slice $text (len (slice $text {after}))) {_quoted(end)})"
    )


def _message(slot: _Slot) -> list[str]:
    return [*_text(slot.before), *_strip("$text", slot), "{{- $text }}"]


def _strip(name: str, slot: _Slot) -> Iterator[str]:
    """Ollama's templates have no function for it."""
    last, blanks = f"(len (slice {name} 1))", " ".join(map(str, _WHITESPACE.encode()))
    for is_wanted, place, rest in ((slot.strips_left, "0", "1"), (slot.strips_right, last, f"0 {last}")):
        if is_wanted:
            yield (
                f"{{{{- range len {name} }}}}{{{{- if eq (index {name} {place}) {blanks} }}}}"
                f"{{{{- {name} = slice {name} {rest} }}}}{{{{- else }}}}{{{{- break }}}}{{{{- end }}}}"
                "{{- end }}"
            )


def _text(text: str) -> list[str]:
    pieces = ("$system" if p == _SYSTEM else _quoted(p) for p in re.split(f"({_SYSTEM})", text) if p)
    return ["".join(f"{{{{- {piece} }}}}" for piece in pieces)] if text else []


def _choice(condition: str, then: list[str], otherwise: list[str] | None = None) -> list[str]:
    if then == (otherwise or []):
        return then
    rest = ["{{- else }}", *_indented(otherwise)] if otherwise else []
    return [f"{{{{- if {condition} }}}}", *_indented(then), *rest, "{{- end }}"]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _quoted(text: str) -> str:
    """A Go string, with nothing in it that the Modelfile's parser would drop or end the template at."""
    known = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}
    return '"' + "".join(known.get(c, c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '"'


def _refusal(reason: str) -> InputError:
    return InputError(
        f"The model's chat template cannot be written for Ollama, because {reason}. Export it without "
        "--format gguf, and convert that folder with llama.cpp."
    )
