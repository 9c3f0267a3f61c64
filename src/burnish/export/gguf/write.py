"""Writes model.gguf and its Modelfile. The tokenizer and templates are checked before the weights load."""

import shlex
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf

from burnish.data.messages import Message
from burnish.data.template import Template
from burnish.errors import InputError
from burnish.export.gguf import programs
from burnish.export.gguf.architectures import Architecture, add_settings, add_weights, read_architecture
from burnish.export.gguf.modelfile import modelfile
from burnish.export.gguf.vocabulary import Vocabulary, stop_ids
from burnish.export.prompting import ANSWER, QUESTION, Example, Prompting, examples, render, with_defaults
from burnish.export.request import DIRECT_KINDS, Request
from burnish.export.weights import Reference, load_merged, write_tokenizer, write_weights
from burnish.logs.display import Display
from burnish.model.loading.source import Source
from burnish.results.saved_run import SavedRun

WEIGHTS = "model.gguf"

_OLLAMA_CONTEXT = 4096  # tokens, by default. It drops what does not fit
# Ollama runs these on an engine of its own, which takes no other tokenizers. None is SentencePiece.
_OLLAMA_TOKENIZERS = {"qwen3": ("qwen2",), "gemma3": (None, "gpt-2")}
_AWKWARD = {
    "numbers and signs": "It's 3.14159, I'LL pay $1,234,567 (or 50%)... x+=y**2;  #1",
    "runs of whitespace": "if a:\n\n\n        b  =\tc \r\n\t\t \n     d",
    "a space at its start": " one",
    "other scripts and emoji": "Größe café 東京タワー Привет مرحبا 🍐👩\u200d🔬",
    "accents that are typed apart from their letters": "cafe\u0301",
}

Encode = Callable[[str], list[int] | None]  # a rendered prompt to the ids that the runtime gives the model


@dataclass(frozen=True)
class _Job:
    run: SavedRun
    source: Source
    template: Template
    prompting: Prompting
    display: Display

    def chat_template(self, lead: str, **changes: Any) -> str:
        tokenizer, prompting = self.source.tokenizer, replace(self.prompting, **changes)
        own = tokenizer.get_chat_template() if prompting.is_chat else ""
        return str(with_defaults(own, prompting, lead, fixed=True))

    def matches(self, found: list[Example], chat_template: str, encode: Encode) -> bool:
        tokenizer = self.source.tokenizer
        return all(encode(render(tokenizer, messages, chat_template)) == ids for messages, ids in found)


def write_gguf(
    run: SavedRun,
    source: Source,
    template: Template,
    prompting: Prompting,
    request: Request,
    folder: Path,
    display: Display,
) -> None:
    job, is_direct = _Job(run, source, template, prompting, display), request.quantize in DIRECT_KINDS
    kind = request.quantize if is_direct else "f16"
    with TemporaryDirectory(dir=folder) as scratch:
        weights = (folder if is_direct else Path(scratch)) / WEIGHTS
        if request.converter:
            text = _convert(job, request.converter, Path(scratch) / "model", weights, kind)
        else:
            text = _write(job, weights, kind, is_direct)
        if not is_direct:
            programs.quantize(weights, folder / WEIGHTS, request.quantize)
    (folder / "Modelfile").write_text(text, encoding="utf-8", newline="\n")
    display.note(f"For Ollama: ollama create my-model -f {shlex.quote(str(request.folder / 'Modelfile'))}")


def _write(job: _Job, path: Path, kind: str, is_final: bool) -> str:
    """With the gguf package. Returns the Modelfile."""
    source, tokenizer = job.source, job.source.tokenizer
    architecture = read_architecture(source.config)
    vocabulary = Vocabulary(job.template, source.vocabulary)
    if vocabulary.composes:
        system, *parts = (
            unicodedata.normalize("NFC", t) for t in (job.prompting.system, *job.prompting.parts)
        )
        job = replace(job, prompting=replace(job.prompting, system=system, parts=tuple(parts)))
    if tokenizer.bos_token is None and "bos_token" in str(tokenizer.chat_template):
        options = {**job.prompting.options, "bos_token": ""}  # or llama.cpp would take some token for it
        job = replace(job, prompting=replace(job.prompting, options=options))
    found = examples(job.prompting, job.template)
    # The tokenizer's BOS is wanted only where training had one.
    opens_with_bos = all(ids[0] == tokenizer.bos_token_id for _, ids in found)
    adds_bos = opens_with_bos and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    # SentencePiece may put a space before every stretch of text, before none, or only before the first.
    for adds_space, lead in ((False, ""), (True, ""), (False, " ")):
        chat_template = job.chat_template(lead)
        if job.matches(found, chat_template, lambda text: vocabulary.encode(text, adds_space)):  # noqa: B023
            break
    else:
        raise _other_tokens()
    if vocabulary.pre_tokenizer not in _OLLAMA_TOKENIZERS.get(
        architecture.name, [vocabulary.pre_tokenizer]
    ) or (adds_space and architecture.name in _OLLAMA_TOKENIZERS):
        raise InputError(
            f"Ollama would split text for this model as it does for every {architecture.name} model, and "
            "this one has another tokenizer. Export it without --format gguf."
        )
    text = _modelfile(job, lead, adds_bos, architecture)
    _warn_of_awkward_text(job, chat_template, lambda text: vocabulary.encode(text, adds_space))
    _warn_of_limits(job, architecture)

    reference, model = Reference(source), load_merged(source)
    reference.require_match(model)
    writer = gguf.GGUFWriter(path, architecture.name)
    add_settings(writer, architecture)
    vocabulary.add_to(writer, adds_bos, adds_space)
    writer.add_chat_template(chat_template)
    sampling = _sampling(job.run)
    writer.add_sampling_temp(sampling["temperature"])
    writer.add_sampling_top_k(int(sampling["top_k"]))
    writer.add_sampling_top_p(sampling["top_p"])
    writer.add_sampling_min_p(sampling["min_p"])
    add_weights(writer, architecture, model, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    if is_final:
        job.display.note(f"In {kind}, its log-probabilities match to {reference.gap(model):.1g} a token.")
    return text


def _convert(job: _Job, script: Path, model: Path, path: Path, kind: str) -> str:
    """With llama.cpp's converter, from a merged model in the folder `model`. Returns the Modelfile."""
    tokenizer, found = job.source.tokenizer, examples(job.prompting, job.template)
    _modelfile(job, "", False, None)  # it may refuse the template
    model.mkdir()
    write_tokenizer(tokenizer, job.prompting, found, model, fixed=True)
    write_weights(job.run, job.source, model, "float32")
    programs.convert(script, model, path, kind)

    # The runtime decides on BOS where the file does not say, so it is asked first.
    if (empty := programs.tokenize(path, "")) is None:
        job.display.warn(
            "llama-tokenize is not on PATH, so it is unchecked whether llama.cpp gives this model the tokens "
            "that it was trained on. Install llama.cpp and export again to have that checked."
        )
        field = gguf.GGUFReader(path).get_field(gguf.Keys.Tokenizer.ADD_BOS)
        adds_bos = field.contents() if field else tokenizer.encode("a")[0] == tokenizer.bos_token_id
        return _modelfile(job, "", adds_bos, None)

    def encode(text: str) -> list[int] | None:
        return programs.tokenize(path, text.removeprefix(tokenizer.bos_token or "") if empty else text)

    if not job.matches(found, job.chat_template(""), encode):
        raise _other_tokens()
    _warn_of_awkward_text(job, job.chat_template(""), encode)
    _warn_of_limits(job, None)
    return _modelfile(job, "", bool(empty), None)


def _modelfile(job: _Job, lead: str, adds_bos: bool, architecture: Architecture | None) -> str:
    tokenizer, config = job.source.tokenizer, job.run.config
    plain = job.chat_template(lead, system="", parts=())

    def prompt(messages: list[Message]) -> str:
        """Ollama adds BOS whether or not the prompt has one."""
        return render(tokenizer, messages, plain).removeprefix(tokenizer.bos_token or "" if adds_bos else "")

    # A stop is matched as text, which is only safe for a token that no other text holds.
    added = tokenizer.added_tokens_decoder
    stops = [added[index].content for index in stop_ids(job.template) if index in added]
    parameters = _sampling(job.run) | {"repeat_penalty": 1}
    longest = getattr(config, "max_length", 0) or 2 * config.max_new_tokens
    limit = architecture.context_length if architecture else job.source.context_length
    if (context := min(longest, limit or longest)) > _OLLAMA_CONTEXT:
        parameters["num_ctx"] = context
    return modelfile(WEIGHTS, prompt, job.prompting, stops, parameters)


def _sampling(run: SavedRun) -> dict[str, float]:
    """Greedy, as in evaluation. A caller who raises the temperature samples as the run did."""
    top_k, top_p = getattr(run.config, "top_k", 0), getattr(run.config, "top_p", 1)
    return {"temperature": 0, "top_k": top_k, "top_p": top_p, "min_p": 0}


def _warn_of_awkward_text(job: _Job, chat_template: str, encode: Encode) -> None:
    tokens = {"the tokenizer's own tokens": " a ".join(["b", *job.template.control_tokens[:20], "c"])}
    if differing := [
        kind
        for kind, text in (_AWKWARD | tokens).items()
        if not job.matches(examples(job.prompting, job.template, text)[:1], chat_template, encode)
    ]:
        kinds = ", or ".join(differing)
        job.display.warn(f"llama.cpp and Ollama give other tokens than training did for text with {kinds}.")


def _warn_of_limits(job: _Job, architecture: Architecture | None) -> None:
    warn, name = job.display.warn, architecture and architecture.name
    if job.run.config.environment:
        warn("The Modelfile's template has no place for tools. To give the model tools, use llama-server.")
    if "strftime_now" in job.chat_template("") and "date_string" not in job.prompting.options:
        warn("The chat template writes the date. In the Modelfile, that stays today's.")
    if job.prompting.is_chat and name != "qwen3":  # for which Ollama removes it
        asked = {"role": "user", "content": QUESTION}
        reply = {"role": "assistant", "content": f"<think>\nBurnishThought\n</think>\n\n{ANSWER}"}
        if "BurnishThought" not in render(job.source.tokenizer, [asked, reply, asked], job.chat_template("")):
            warn("Training left out the reasoning of earlier replies. With Ollama, leave it out yourself.")
    if not architecture:
        return
    if len(stops := stop_ids(job.template)) > 3:
        warn(f"llama.cpp is told of only 3 of the model's {len(stops)} stop tokens, so it may write on.")
    if architecture.context_length < architecture.config.max_position_embeddings:
        warn(
            f"llama.cpp has no sliding window for this model, so its context is cut to the window's "
            f"{architecture.context_length:,} tokens."
        )
    if name == "qwen3" and architecture.rope["rope_type"] == "yarn":
        warn("Ollama leaves out YaRN's scaling of attention for Qwen3, so its answers differ. Use llama.cpp.")
    if job.source.config.sub_configs:
        warn("The file holds only the language model, so it takes no pictures.")


def _other_tokens() -> InputError:
    return InputError(
        "llama.cpp would split this model's prompts into other tokens than it was trained on, so nothing "
        "was exported. Export it without --format gguf."
    )
