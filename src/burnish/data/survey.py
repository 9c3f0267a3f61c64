"""Remembers, in a run's folder, what tokenising its rows found, so that a resume need not do it again."""

import hashlib
import json
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from burnish.data.template import Template
from burnish.version import __version__

SURVEY = "tokenised_rows.json"


@dataclass(frozen=True)
class Survey:
    seen: int  # rows that were tokenised
    dropped: list[int]  # their indices
    warnings: list[str]


@dataclass(frozen=True)
class SurveyFile:
    """The file holds a checksum of the survey and of all that it depends on. A stale one counts as none."""

    path: Path
    template: Template
    settings: Any  # all else that decides which rows are dropped, as plain values

    def read(self, rows: Any) -> Survey | None:
        """`rows` says which rows were surveyed."""
        try:
            stored = json.loads(self.path.read_bytes())
            survey = Survey(**stored["survey"])
            return survey if stored["checksum"] == self._checksum(rows, survey) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, rows: Any, survey: Survey) -> None:
        self.path.write_text(json.dumps({"checksum": self._checksum(rows, survey), "survey": asdict(survey)}))

    def _checksum(self, rows: Any, survey: Survey) -> str:
        tokenizer = self.template.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        facts = [
            [rows, asdict(survey), __version__, version("transformers")],
            [rules, tokenizer.chat_template, tokenizer.special_tokens_map, sorted(self.template.stops)],
            self.settings,
        ]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
