"""The read-and-reply loop of `burnish chat`."""

import io
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from burnish.errors import InputError
from burnish.logs.display import printable

if TYPE_CHECKING:
    from burnish.results.chat import Chat


def talk(chat: "Chat") -> None:
    """One message per line of input. Replies go to standard output, and all else to standard error."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives input() editing and history
        print("/new starts a new conversation, and /exit or Ctrl-D ends this one.", file=sys.stderr)
    elif isinstance(sys.stdin, io.TextIOWrapper):  # Windows would read a pipe in its code page
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")
    while True:
        try:
            line = input("> " if is_typed else "").strip()
        except EOFError:
            return
        except UnicodeError:
            raise InputError("The input is not UTF-8 text. Convert it, or type the messages.") from None
        if line in ("/exit", "/quit"):
            return
        if line == "/new":
            chat.messages.clear()
        elif line:
            _reply(chat, line, is_typed)


def _reply(chat: "Chat", line: str, is_typed: bool) -> None:
    try:
        chat.send(line, _show)
    except (InputError, KeyboardInterrupt) as error:  # at a terminal, these cost only this message
        if not is_typed:
            raise
        print(f"\n{printable(str(error) or 'Stopped.')}", file=sys.stderr)
        return
    print(flush=True)
    if not chat.finished:
        print("(cut off at --max-new-tokens)", file=sys.stderr)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding
    print(
        printable(text.expandtabs(4)).encode(encoding, "backslashreplace").decode(encoding),
        end="",
        flush=True,
    )
