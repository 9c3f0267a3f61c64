"""The built-in rewards for the form of an answer: `think_format` and `json_schema`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, validate_call

from burnish.data.replies import NOT_JSON
from burnish.data.row import Row, require_column
from burnish.errors import InputError, describe
from burnish.rewards.base import Batch, Completion, Failure, Reward, Score
from burnish.rewards.reasoning import final_json

Tag = Annotated[str, Field(pattern=r"^\w+$")]


class ThinkFormat(Reward):
    """1 for one block of reasoning and then an answer, neither of them empty."""

    @validate_call
    def __init__(self, tag: Tag = "think", answer_tag: Tag | None = None) -> None:
        self._tag, self._answer_tag = tag, answer_tag

    def score(self, batch: Batch) -> list[Score]:
        return [float(self._holds(completion.text)) for completion in batch.completions]

    def _holds(self, text: str) -> bool:
        rest = _after_block(text, self._tag)
        if not rest or self._answer_tag is None:
            return bool(rest)
        return text.count(f"<{self._answer_tag}>") == 1 and _after_block(rest, self._answer_tag) == ""


def _after_block(text: str, tag: str) -> str | None:
    """What follows the block that the text opens with, if that is its only one and is not empty."""
    opening, closing, text = f"<{tag}>", f"</{tag}>", text.strip()
    if not text.startswith(opening) or text.count(opening) != 1 or text.count(closing) != 1:
        return None
    inside, _, rest = text.removeprefix(opening).partition(closing)
    return rest.strip() if inside.strip() else None


class JsonSchema(Reward):
    """1 if the answer is JSON that a schema accepts: one for all rows, or each row's own from `column`."""

    def __init__(self, schema: Any = None, column: str | None = None, fenced: bool = False) -> None:
        if schema is not None and column is not None:
            raise InputError("The reward 'json_schema' has both 'schema' and 'column'. Keep one.")
        self._column, self._fenced = column, fenced is True
        self._validators: dict[str, Any] = {}
        self._shared = self._validator(
            {} if schema is None else read_schema(schema), "The reward 'json_schema'"
        )

    def check(self, rows: Iterable[Row]) -> list[str]:
        for row in rows if self._column else ():
            require_column([row], str(self._column), f"the reward '{self.name}'")
            self._of(row)
        return []

    def score(self, batch: Batch) -> list[Score]:
        return [self._score(completion) for completion in batch.completions]

    def _score(self, completion: Completion) -> Score:
        validator, value = (
            self._of(completion.row),
            final_json(completion.text, self._fenced, completion.delimiters),
        )
        try:
            return None if validator is None else float(value is not NOT_JSON and validator.is_valid(value))
        except (RecursionError, OverflowError):  # the answer's doing
            return 0.0
        except Exception as error:  # such as a $ref that leads nowhere
            return Failure(describe(error))

    def _of(self, row: Row) -> Any:
        if self._column is None:
            return self._shared
        schema = row.columns[self._column]
        return None if schema in (None, "") else self._validator(schema, f"{row.place}: '{self._column}'")

    def _validator(self, schema: Any, owner: str) -> Any:
        text = schema if isinstance(schema, str) else json.dumps(schema, default=str)
        if text not in self._validators:
            if len(self._validators) > 1000:
                self._validators.clear()
            self._validators[text] = schema_validator(text, owner)
        return self._validators[text]


def read_schema(schema: Any) -> Any:
    """The option `schema` is a schema, or the name of its file."""
    if not isinstance(schema, str | Path):
        return schema
    try:
        return json.loads(Path(schema).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"The schema {schema} cannot be read ({describe(error)}). Name a JSON file."
        ) from None


def schema_validator(schema: Any, owner: str) -> Any:
    """`schema` may be JSON text."""
    import jsonschema  # slow to import
    import referencing

    try:
        schema = json.loads(schema if isinstance(schema, str) else json.dumps(schema, default=str))
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
    except (ValueError, TypeError, AttributeError, RecursionError, jsonschema.SchemaError) as error:
        problem = getattr(error, "message", error)
        raise InputError(f"{owner} has no valid JSON Schema: {problem}. Fix it.") from None
    return kind(schema, registry=referencing.Registry())  # fetches no $ref
