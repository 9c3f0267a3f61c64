"""A tokenizer in llama.cpp's terms, with the ids that llama.cpp will give a text.

A GGUF file holds a vocabulary and the name of one of llama.cpp's own ways to split text. It has no place
for a normaliser, or for the flags of an added token.
"""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import gguf
from gguf import TokenType
from tokenizers import Tokenizer

from burnish.data.template import Template
from burnish.errors import InputError

_SPACE = "\u2581"  # as SentencePiece writes it
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
_SIGNS, _SPACES = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3 = _WORDS + r"\p{N}{1,3}" + _SIGNS + r"[\r\n]*" + _SPACES
# llama.cpp's name for a byte-level tokenizer: by how it splits text, and whether a known word skips merging.
_PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_LLAMA_3,), True): "llama-bpe",
    ((_LLAMA_3,), False): "smaug-bpe",
    ((_WORDS + r"\p{N}" + _SIGNS + r"[\r\n]*" + _SPACES,), False): "qwen2",
    ((_CASED_WORDS + r"\p{N}" + _SIGNS + r"[\r\n/]*" + _SPACES,), True): "tekken",
}
_SENTENCEPIECE_STEPS: tuple[dict[str, Any], ...] = (
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    {"type": "Metaspace", "replacement": _SPACE, "split": False},
    {"type": "Split", "pattern": {"String": " "}},  # Gemma's, which finds no space left
)
_NEVER_MERGED = -1e9


class Vocabulary:
    def __init__(self, template: Template, size: int) -> None:
        """`size` is the number of the model's embeddings, which may differ from the number of tokens."""
        self._template, tokenizer = template, template.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise _refusal("it has no tokenizer.json")
        self._spec = spec = json.loads(tokenizer.backend_tokenizer.to_str())
        model = spec["model"]
        if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            raise _refusal("it is not plain byte-pair encoding")
        normalizers, splitters = list(_steps(spec["normalizer"])), list(_steps(spec["pre_tokenizer"]))
        self.composes = {"type": "NFC"} in normalizers
        """Whether the tokenizer composes accents with their letters, which llama.cpp does not."""
        normalizers = [step for step in normalizers if step["type"] != "NFC"]
        self.pre_tokenizer: str | None = None
        """None for SentencePiece."""
        if model["byte_fallback"]:
            for step in normalizers + splitters:
                if not any(known.items() <= step.items() for known in _SENTENCEPIECE_STEPS):
                    raise _refusal(f"it has a step of the type {step['type']}")
        else:
            self.pre_tokenizer = _PRE_TOKENIZERS.get((tuple(_splits(splitters)), model["ignore_merges"]))
            if normalizers or not self.pre_tokenizer or splitters[-1]["type"] != "ByteLevel":
                raise _refusal("it normalises or splits text in a way of its own")

        self._merges: list[list[str]] = model["merges"]
        self._scores = {a + b: -float(rank) for rank, (a, b) in reversed(list(enumerate(self._merges)))}
        added = {token["id"]: token["content"] for token in spec["added_tokens"]}
        known = {index: token for token, index in model["vocab"].items()} | added
        self.tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
        self.types = [TokenType.NORMAL if index in known else TokenType.UNUSED for index in range(size)]
        self._ids = {token: index for index, token in enumerate(self.tokens)}
        if len(self._ids) < size:
            raise _refusal("two of its tokens have the same text")
        for index in added.keys() & range(size):
            self.types[index] = self._added_type(index)
        for byte in range(256) if model["byte_fallback"] else ():
            if (found := self._ids.get(f"<0x{byte:02X}>")) is not None:
                self.types[found] = TokenType.BYTE

    def _added_type(self, index: int) -> TokenType:
        token = self.tokens[index]
        # Gemma adds runs of whitespace. Merging reaches them too, and only a normal token decodes to spaces.
        is_reached = len(token) == 1 or token in self._scores
        if not self.pre_tokenizer and not token.replace(_SPACE, "").strip() and is_reached:
            return TokenType.NORMAL
        is_hidden = index in self._template.stops or not self._template.text([index])
        return TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED

    def add_to(self, writer: gguf.GGUFWriter, adds_bos: bool, adds_space: bool) -> None:
        tokenizer = self._template.tokenizer
        writer.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.pre_tokenizer:
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        else:
            writer.add_token_scores([self._scores.get(token, _NEVER_MERGED) for token in self.tokens])
        writer.add_add_bos_token(adds_bos)
        writer.add_add_eos_token(False)
        writer.add_add_space_prefix(adds_space)
        if tokenizer.bos_token_id is not None:
            writer.add_bos_token_id(tokenizer.bos_token_id)
        if tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(tokenizer.unk_token_id)
        # llama.cpp has three places for stop tokens. Ollama reads the list, and guesses where one is empty.
        stops = stop_ids(self._template)
        for add, index in zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id),
            stops + stops[-1:] * 2,
            strict=False,
        ):
            add(index)
        writer.add_array("tokenizer.ggml.eos_token_ids", stops)

    def encode(self, text: str, adds_space: bool) -> list[int]:
        """As llama.cpp does it, without BOS. With `adds_space`, a space opens each stretch of plain text."""
        ids = []
        for place, piece in enumerate(self._whole_tokens.split(text)):
            if place % 2:
                ids.append(self._ids[piece])
            elif self.pre_tokenizer:
                ids += self._byte_level.encode(piece, add_special_tokens=False).ids
            elif piece:
                ids += self._sentencepiece((" " * adds_space + piece).replace(" ", _SPACE))
        return ids

    @cached_property
    def _whole_tokens(self) -> re.Pattern[str]:
        kinds = TokenType.CONTROL, TokenType.USER_DEFINED
        whole = [token for token, kind in zip(self.tokens, self.types, strict=True) if kind in kinds]
        return re.compile(f"({'|'.join(map(re.escape, sorted(whole, key=len, reverse=True))) or '(?!)'})")

    @cached_property
    def _byte_level(self) -> Any:
        left_out = dict.fromkeys(("normalizer", "post_processor", "truncation", "padding"))
        return Tokenizer.from_str(json.dumps(self._spec | left_out | {"added_tokens": []}))

    def _sentencepiece(self, text: str) -> Iterator[int]:
        """Joins the neighbours that make the token with the highest score, until none make a token."""
        pieces = list(text)
        while joins := [
            (-self._scores.get(a + b, _NEVER_MERGED), place)
            for place, (a, b) in enumerate(pairwise(pieces))
            if a + b in self._ids
        ]:
            place = min(joins)[1]
            pieces[place : place + 2] = [pieces[place] + pieces[place + 1]]
        for piece in pieces:
            tokens = [piece] if piece in self._ids else [f"<0x{byte:02X}>" for byte in piece.encode()]
            yield from (self._ids.get(token, -1) for token in tokens)


def stop_ids(template: Template) -> list[int]:
    """The tokenizer's EOS first, since a chat template writes it, and then the end of a turn."""
    first = template.tokenizer.eos_token_id, template.turn_end
    return [index for index in dict.fromkeys((*first, *sorted(template.stops))) if index is not None]


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers", []) + step.get("pretokenizers", []):
            yield from _steps(inner)
    elif step:
        yield step


def _splits(steps: list[dict[str, Any]]) -> Iterator[str]:
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            yield from ["words"] * step["use_regex"]
        elif step["type"] == "Digits" and step["individual_digits"]:
            yield "digits"
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) == ("Isolated", False):
            yield step["pattern"].get("Regex", "")
        else:
            yield ""


def _refusal(reason: str) -> InputError:
    return InputError(
        f"Burnish cannot write this model's tokenizer as GGUF, because {reason}. llama.cpp's converter may "
        "know it: give --converter the path of convert_hf_to_gguf.py."
    )
