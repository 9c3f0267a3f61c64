"""A script's SFT rows and DPO pairs as the tokens that TRL would train on."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from burnish.config.schema import DataConfig
from burnish.core.sequences import Replies, TokenSequence, shared_length
from burnish.data.conversations import split_at_first_reply
from burnish.data.messages import read_tools, read_turns
from burnish.data.row import Row
from burnish.data.tally import Dropped, Tally
from burnish.data.targets import encode_replies
from burnish.data.template import Template
from burnish.errors import InputError, brief, describe
from burnish.plugins import locate
from burnish.trl.configs import Arguments

Record = Mapping[str, Any]
IGNORED = -100  # the label of a token that carries no loss

_MARKED = re.compile(r"\{%-?\s*generation\s*-?%\}")
_TOKEN_COLUMNS = ("input_ids", "attention_mask", "labels")


class _Tokens(ABC):
    def __init__(self, tokenizer: Any, args: Arguments) -> None:
        self._tokenizer, self._args = tokenizer, args
        self._preparing, self._eos = getattr(args, "dataset_kwargs", None) or {}, tokenizer.eos_token or ""

    def __call__(self, place: str, record: Record, tally: Tally) -> Row:
        self._tally = Tally()  # so that a row counts once, however many sequences it has
        row = self._row(place, record)
        for event in self._tally.events():
            tally.add(event, place)
        return row

    @abstractmethod
    def _row(self, place: str, record: Record) -> Row: ...

    def _ids(self, place: str, record: Record, turns: Any, **options: bool) -> tuple[int, ...]:
        if not isinstance(turns, str):
            return tuple(self._rendered(place, record, turns, **options)["input_ids"])
        adds = self._preparing.get("add_special_tokens", True)
        ids = tuple(self._tokenizer(turns, add_special_tokens=adds, verbose=False)["input_ids"])
        if ids[:2] == (self._tokenizer.bos_token_id,) * 2:
            self._tally.add(
                "open with two BOS tokens, as in TRL: the text has one, and the tokenizer adds one", place
            )
        return ids

    def _rendered(self, place: str, record: Record, messages: Any, **options: bool) -> Any:
        given = {
            **(self._args.chat_template_kwargs or {}),
            **(record.get("chat_template_kwargs") or {}),
            **options,
        }
        try:
            tools = (
                json.loads(record["tools"]) if isinstance(record.get("tools"), str) else record.get("tools")
            )
            return self._tokenizer.apply_chat_template(messages, tools or None, return_dict=True, **given)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f"{place}: the chat template cannot render these messages ({describe(error)}). Change them, "
                "or set the tokenizer's chat_template."
            ) from error

    def _whole(self, place: str, prompt: Any, reply: Any) -> Any:
        """Text gets the EOS that it lacks."""
        if isinstance(prompt, list) and isinstance(reply, list):
            return prompt + reply
        if isinstance(prompt, str) and isinstance(reply, str):
            return prompt + reply.removesuffix(self._eos) + self._eos
        raise InputError(
            f"{place} holds {brief(prompt)} and {brief(reply)}. Give text, or else lists of messages."
        )

    def _cut(self, place: str, sequence: TokenSequence) -> TokenSequence:
        limit = self._args.max_length
        if limit and len(sequence.ids) > limit:
            keeps_end = self._args.truncation_mode == "keep_end"
            self._tally.add(
                f"are cut at max_length={limit}, and lose their {'start' if keeps_end else 'end'}", place
            )
            start = len(sequence.ids) - limit if keeps_end else 0
            sequence = piece(sequence, start, start + limit)
        if not any(sequence.trained):
            raise Dropped("no token is left to train on" + f" within max_length={limit}" * bool(limit))
        return piece(sequence, 0, len(sequence.ids))


class PairTokens(_Tokens):
    def _row(self, place: str, record: Record) -> Row:
        for name in {"chosen", "rejected"} - record.keys():
            raise InputError(f"{place} has no '{name}': its columns are {', '.join(record)}. Rename yours.")
        prompt, replies = record.get("prompt"), [record["chosen"], record["rejected"]]
        are_whole = isinstance(prompt, str) and all(
            isinstance(r, list) and r[:1] == replies[0][:1] for r in replies
        )
        if are_whole or (prompt is None and all(isinstance(reply, str | list) for reply in replies)):
            prompt, replies = _split(*replies)
        wholes = [self._ids(place, record, self._whole(place, prompt, reply)) for reply in replies]
        context = self._ids(place, record, prompt, add_generation_prompt=True)
        start, most = min(shared_length(context, ids) for ids in wholes), self._args.max_completion_length
        first = max(start - (self._args.max_prompt_length or start), 0)
        if first:
            self._tally.add(f"are cut at max_prompt_length={start - first}, and lose their start", place)
        if most and max(map(len, wholes)) > start + most:
            self._tally.add(f"are cut at max_completion_length={most}, and lose their end", place)
        sides = [ids[first : start + most if most else None] for ids in wholes]
        tokens = [(self._cut(place, TokenSequence(ids, range(start - first, len(ids)))),) for ids in sides]
        if tokens[0] == tokens[1]:
            self._tally.add("have the same reply twice, and teach nothing", place)
        return with_text(place, prompt, replies, Replies(tuple(tokens)))


def _split(chosen: Sequence[Any], rejected: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The prompt is what both begin with. A space before the first difference goes with the replies."""
    end = min(len(chosen), len(rejected))
    fork = next((place for place in range(end) if chosen[place] != rejected[place]), None)
    fork = max(end - 1, 0) if fork is None else fork - (fork > 0 and chosen[fork - 1] == " ")
    return chosen[:fork], [chosen[fork:], rejected[fork:]]


class ExampleTokens(_Tokens):
    def __init__(
        self, tokenizer: Any, args: Arguments, collator: Callable[..., Any] | None, is_packed: bool
    ) -> None:
        super().__init__(tokenizer, args)
        self._collator, self._is_packed = collator, is_packed
        if is_packed and not self._preparing.get("append_concat_token", True):
            self._eos = ""

    def _row(self, place: str, record: Record) -> Row:
        prompt: Any = ""
        reply: Any = ""
        if self._collator and self._preparing.get("skip_prepare_dataset"):
            sequences = [self._collated(place, dict(record))]
        else:
            prompt, reply, sequences = self._read(place, record)
            if not self._is_packed and not self._preparing.get("skip_prepare_dataset"):
                sequences = [self._cut(place, sequence) for sequence in sequences]
            if self._collator:
                kept = {} if self._args.remove_unused_columns or "input_ids" in record else record
                sequences = [self._collated(place, {**kept, **_features(each)}) for each in sequences]
        if not self._is_packed:
            sequences = [piece(each, 0, len(each.ids)) for each in sequences if any(each.trained)]
        if not sequences:
            raise Dropped("no token is left to train on")
        return with_text(place, prompt, [reply], Replies((tuple(sequences),)))

    def _read(self, place: str, record: Record) -> tuple[Any, Any, list[TokenSequence]]:
        """The prompt, the reply and their tokens."""
        args, field = self._args, self._args.dataset_text_field
        if "input_ids" in record:
            return "", "", [self._labelled(record)]
        has_other = record.keys() >= {"prompt", "completion"} or "messages" in record
        is_text = field in record and (field != "text" or args.names_text or not has_other)
        if field in record and not is_text:
            self._tally.add(
                "have a 'text' that is not read, as in TRL. To train on it, remove the other columns", place
            )
        start = 0
        prompt: Any
        if is_text:
            prompt, reply = [] if isinstance(record[field], list) else "", record[field]
        elif record.keys() >= {"prompt", "completion"}:
            prompt, reply = _as_chat(place, record["prompt"]), _as_chat(place, record["completion"])
        elif column := next((name for name in ("messages", "conversations") if name in record), None):
            prompt, reply = [], _as_chat(place, record[column])
        else:
            raise InputError(
                f"{place} has no '{field}', 'messages', or 'prompt' and 'completion': its columns are "
                f"{', '.join(record)}. Set dataset_text_field, or give a formatting_func."
            )
        whole = self._whole(place, prompt, reply)
        ids = self._ids(place, record, whole)
        if prompt and args.completion_only_loss is not False:
            start = shared_length(self._ids(place, record, prompt, add_generation_prompt=True), ids)
        elif args.completion_only_loss:
            self._tally.add(
                "have no 'prompt' for completion_only_loss to leave out, so it has no effect, as in TRL",
                place,
            )
        if isinstance(whole, list) and not prompt:
            prompt, (reply,) = split_at_first_reply(whole)
        if not args.assistant_only_loss:
            return prompt, reply, [TokenSequence(ids, range(start, len(ids)))]
        if isinstance(whole, str):
            raise InputError(f"{place} is plain text, and assistant_only_loss needs messages. Turn it off.")
        if (own := self._assistants(place, record, whole, ids)) is not None:
            return prompt, reply, [TokenSequence(ids, [position for position in own if position >= start])]
        row = replace(
            with_text(place, prompt, [reply], None),
            template_options=record.get("chat_template_kwargs"),
            tools=read_tools(record.get("tools"), place),
        )
        return prompt, reply, list(encode_replies(self._template, 2**31, row, self._tally).replies[0])

    def _assistants(
        self, place: str, record: Record, messages: list[Any], ids: tuple[int, ...]
    ) -> list[int] | None:
        """The positions of the assistant's tokens. None if the template rewrites earlier turns."""
        if _MARKED.search(str(self._tokenizer.chat_template)):
            mask = self._rendered(place, record, messages, return_assistant_tokens_mask=True)[
                "assistant_masks"
            ]
            return [position for position, is_own in enumerate(mask) if is_own]
        positions: list[int] = []
        for index in (
            index for index, message in enumerate(messages) if index and message["role"] == "assistant"
        ):
            before = self._ids(place, record, messages[:index], add_generation_prompt=True)
            after = self._ids(place, record, messages[: index + 1])
            if ids[: len(after)] != after or after[: len(before) - 1] != before[:-1]:
                return None
            positions += range(shared_length(before, after), len(after))
        return positions

    @cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer, DataConfig(train=[]), options=self._args.chat_template_kwargs)

    def _labelled(self, record: Record) -> TokenSequence:
        ids = tuple(map(int, record["input_ids"]))
        if "labels" in record:
            masks = [[label != IGNORED for label in record["labels"]]]
        else:
            names = ["assistant_masks", *["completion_mask"] * bool(self._args.completion_only_loss)]
            masks = [record[name] for name in names if name in record]
        shown = [p for p, is_real in enumerate(record.get("attention_mask", [1] * len(ids))) if is_real]
        trained = [new for new, old in enumerate(shown) if all(mask[old] for mask in masks)]
        return TokenSequence(tuple(ids[position] for position in shown), trained)

    def _collated(self, place: str, features: dict[str, Any]) -> TokenSequence:
        assert self._collator
        try:
            batch = self._collator([features])
        except Exception as error:
            raise InputError(f"The data_collator failed on {place}: {locate(error)}.") from error
        if not {"input_ids", "labels"} <= batch.keys() <= {*_TOKEN_COLUMNS, "position_ids"}:
            raise InputError(
                f"The data_collator gives {', '.join(batch)}. Burnish trains on text: give 'input_ids' and "
                "'labels'."
            )
        return self._labelled(
            {name: list(map(int, batch[name][0])) for name in _TOKEN_COLUMNS if name in batch}
        )


def piece(sequence: TokenSequence, start: int, end: int) -> TokenSequence:
    """Nothing comes before its first token, so that is not trained."""
    return TokenSequence(
        sequence.ids[start:end], tuple(p - start for p in sequence.trained if start < p < end)
    )


def _features(sequence: TokenSequence) -> dict[str, Any]:
    trained = set(sequence.trained)
    labels = [token if position in trained else IGNORED for position, token in enumerate(sequence.ids)]
    return {"input_ids": list(sequence.ids), "attention_mask": [1] * len(labels), "labels": labels}


def _as_chat(place: str, turns: Any) -> Any:
    """ShareGPT's turns get the usual keys and roles."""
    is_sharegpt = isinstance(turns, list) and any(
        isinstance(turn, Mapping) and "from" in turn for turn in turns
    )
    return read_turns(turns, place, False) if is_sharegpt else turns


def with_text(place: str, prompt: Any, replies: list[Any], tokens: Replies | None) -> Row:
    """Its text is for showing a few answers, and for finding held-out rows among the others."""
    if prompt and all(replies):
        with suppress(*[InputError] * bool(tokens)):
            asked, *said = (
                t if isinstance(t, str) else read_turns(t, place, False) for t in (prompt, *replies)
            )
            return Row(place, asked, {}, tuple(said), chat=isinstance(asked, list), tokens=tokens)
    return Row(place, "", {}, (str(tokens),), chat=False, tokens=tokens)
