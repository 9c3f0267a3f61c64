"""Lets a chat template that wants a message's content as a list of parts, as many vision models' do, take a
string too. The change is made in the template, so it goes wherever the tokenizer is saved.
"""

from collections.abc import Mapping
from typing import Any

from burnish.data.probe import Probe

_WORDS = "BurnishP"
# A conversation that ends in each role, or for the system opens with it. None stands for that message.
_CONVERSATIONS: dict[str, list[str | None]] = {
    "user": [None],
    "assistant": ["user", None],
    "system": [None, "user"],
    "tool": ["user", "assistant", None],
}
_AS_PARTS = """\
{#- Added by Burnish, so that a message's content may be a string. #}
{%- set burnish_parts = namespace(messages=[]) %}
{%- for message in messages %}
  {%- if message['role'] in ROLES and message['content'] is string %}
    {%- set message = dict(message, content=[{'type': 'text', 'text': message['content']}]) %}
  {%- endif %}
  {%- set burnish_parts.messages = burnish_parts.messages + [message] %}
{%- endfor %}
{%- set messages = burnish_parts.messages %}
"""


def accept_strings(tokenizer: Any, options: Mapping[str, Any]) -> None:
    """`options` are the run's chat_template_kwargs."""
    own, probe = tokenizer.chat_template, Probe(tokenizer, options)
    if isinstance(own, dict):
        tokenizer.chat_template = {name: _amended(text, probe) for name, text in own.items()}
    elif own:
        tokenizer.chat_template = _amended(own, probe)


def _amended(template: str, probe: Probe) -> str:
    """Only the roles whose words show as parts, and not as a string, are converted."""
    roles: list[str] = []

    def shows(role: str, content: Any) -> bool:
        messages = [
            {"role": other, "content": _parts("a") if other in roles else "a"}
            if other
            else {"role": role, "content": content}
            for other in _CONVERSATIONS[role]
        ]
        return _WORDS in probe.render(messages, chat_template=template)

    for role in _CONVERSATIONS:
        if not shows(role, _WORDS) and shows(role, _parts(_WORDS)):
            roles.append(role)
    return _AS_PARTS.replace("ROLES", repr(roles)) + template if roles else template


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]
