"""Reads what a record may have beside its prompt: a system prompt, tools, template options and reasoning."""

from typing import Any

from burnish.data.columns import SYSTEMS
from burnish.data.messages import (
    REASONING,
    as_flag,
    parsed,
    read_tools,
)
from burnish.data.prompt_cells import PromptCells
from burnish.data.row import Turns, as_messages
from burnish.errors import InputError, brief


def system_of(cells: PromptCells, prompt: Turns) -> str | None:
    column = cells.first(SYSTEMS)
    if column and cells.kind == "prompts" and isinstance(cells.columns[column], dict | list):
        cells.events.append(f"have a '{column}' that is not text, so it stays out of the prompt")
        return None
    system, opening = cells.text(column), as_messages(prompt, "user")[0]
    if system and opening["role"] == "system" and system.strip() not in opening["content"]:
        cells.events.append(f"open with a system message, which is used in place of their '{column}'")
    return system or None


def tools_of(cells: PromptCells) -> list[dict[str, Any]] | None:
    if not (column := cells.find(["tools"] if cells.form == "text" else ["tools", "functions"])):
        return None
    value = cells.columns[column]
    if tools := read_tools(value, f"{cells.place}: '{column}'"):
        cells.used.append(column)
    elif column == "tools" and value and str(value).strip() not in ("", "null", "None", "{}"):
        cells.events.append("have 'tools' that are not JSON schemas, so they stay out of the prompt")
    return tools


def template_options_of(cells: PromptCells) -> dict[str, Any] | None:
    options: dict[str, Any] = {}
    if (column := cells.find(["enable_thinking"])) and (flag := as_flag(cells.columns[column])) is not None:
        cells.used.append(column)
        options["enable_thinking"] = flag
    if column := cells.find(["chat_template_kwargs"]):
        cells.used.append(column)
        place, value = f"{cells.place}: '{column}'", cells.columns[column]
        given = parsed(value, place) if isinstance(value, str) else value
        if not isinstance(given, dict | None):
            raise InputError(
                f'{place} is {brief(value)}. Make it an object, like {{"enable_thinking": false}}.'
            )
        # A table gives each row's object the keys of all the others, as nulls.
        options |= {str(key): item for key, item in (given or {}).items() if item is not None}
    return options or None


def reasoning_of(cells: PromptCells) -> str:
    column = cells.find(cells.mapped(REASONING) or REASONING)
    is_text = column and isinstance(cells.columns[column], str)
    return cells.text(column).strip() if is_text else ""
