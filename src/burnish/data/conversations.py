"""Splits a conversation, or a pair of them, into a prompt and replies."""

from burnish.data.messages import (
    Message,
    is_trained,
)
from burnish.data.row import Turns, as_messages
from burnish.data.tally import Dropped

DISTINCTIVE = 10  # characters. A reply may open with a shorter prompt, such as "Hello", by chance

Parts = tuple[Turns, tuple[Turns, ...]]  # a prompt and its replies


def last_words(prompt: Turns) -> str:
    return (prompt if isinstance(prompt, str) else prompt[-1]["content"] if prompt else "").strip()


def first_words(reply: Turns) -> str:
    return (reply if isinstance(reply, str) else reply[0]["content"] if reply else "").lstrip()


def split_at_first_reply(messages: list[Message]) -> Parts:
    """A greeting that comes before the user has spoken is part of the prompt."""
    roles = [message["role"] for message in messages]
    if "user" in roles and "assistant" in roles[roles.index("user") :]:
        first = roles.index("assistant", roles.index("user"))
    else:
        first = roles.index("assistant") if "assistant" in roles else len(roles)
    return messages[:first], (messages[first:],)


def before_last_reply(prompt: Turns, reply: Turns) -> tuple[Turns, str]:
    """Running text has no prompt, so its first half is one."""
    if isinstance(reply, list):
        last = max(index for index, message in enumerate(reply) if is_trained(message))
        return [*as_messages(prompt, "user"), *reply[:last]], reply[last]["content"]
    if prompt:
        return prompt, reply
    half = max(len(reply) // 2, 1)
    words = reply[: half + 1].rpartition(" ")[0].rstrip() or reply[:half]
    return words, reply[len(words) :]


def whole_conversations(chosen: Turns, rejected: Turns) -> tuple[list[Message], list[Message]] | None:
    """Both sides with their prompt, if either holds it. A reply alone opens with the assistant."""
    first, second = (as_messages(side, "assistant") if side else [] for side in (chosen, rejected))
    has_prompt = [bool(side) and side[0]["role"] != "assistant" for side in (first, second)]
    shares_greeting = first[:2] == second[:2] and [message["role"] for message in first[1:2]] == ["user"]
    if all(has_prompt) or shares_greeting:
        return first, second
    if not any(has_prompt):
        return None
    empty = [{"role": "assistant", "content": ""}]
    return (
        (first, first[:-1] + (second or empty)) if has_prompt[0] else (second[:-1] + (first or empty), second)
    )


def split_conversations(chosen: list[Message], rejected: list[Message]) -> Parts:
    """The prompt is the messages that two conversations share."""
    limit = min(len(chosen), len(rejected)) - 1
    fork = next((index for index in range(limit) if chosen[index] != rejected[index]), limit)
    if chosen[fork]["role"] != "assistant" or rejected[fork]["role"] != "assistant":
        raise Dropped("the two conversations do not part at an assistant's turn")
    return chosen[:fork], (chosen[fork:], rejected[fork:])
