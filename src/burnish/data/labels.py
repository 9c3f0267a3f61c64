"""Recognises a table of texts and their labels, and writes the templates that would train on it."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from burnish.data.completion_template import COLUMN

# Words in the names of the columns that corpora such as C4, FineWeb, Dolma and The Stack have beside `text`.
_METADATA = re.compile(
    r"(?<![a-z])(ids?|uu?id|guid|idx|index|unnamed|ur[il]s?|link|source|src|origin|dump|path|file|filename|repo"
    r"|timestamp|time|date|datetime|year|created|added|updated|published|title|author|licen[cs]es?|meta"
    r"|metadata|language|lang|score|perplexity|count|tokens|length|size|hash|hexsha|sha|md5|split|subset"
    r"|version|weight|train|skip)(?![a-z])"
)


def label_names(columns: Mapping[str, Any]) -> list[str]:
    """Those that do not look like a corpus's metadata."""
    return list(filter(_may_be_label, columns))


def suggested_templates(columns: Mapping[str, Any]) -> str:
    """Lines of YAML for one row's columns, or "" if it has no text with labels. The prompt is `text`, or
    else the longest text."""
    names = [name for name in label_names(columns) if re.fullmatch(COLUMN, name)]
    texts = [name for name in names if isinstance(columns[name], str) and not _is_structure(columns[name])]
    prompt = "text" if "text" in texts else max(texts, key=lambda name: len(columns[name]), default=None)
    labels = [name for name in names if name != prompt]
    if not prompt or not labels:
        return ""
    fields = [f'"{name}": "{{{name}}}"' if name in texts else f'"{name}": {{{name}}}' for name in labels]
    reply = f"{{{labels[0]}}}" if len(labels) == 1 else "{{" + ", ".join(fields) + "}}"
    return (
        f"To teach the model to give {' and '.join(labels)} for each {prompt}, add this under 'data':\n"
        f"  prompt_template: '{{{prompt}}}'\n  completion_template: '{reply}'"
    )


@lru_cache(maxsize=1024)
def _may_be_label(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return bool(re.search("label|class|target|intent|category|sentiment", words)) or not _METADATA.search(
        words
    )


def _is_structure(text: str) -> bool:
    return bool(re.fullmatch(r"\s*(\{.*\}|\[.*\])\s*", text, re.DOTALL))
