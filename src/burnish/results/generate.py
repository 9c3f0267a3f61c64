"""`burnish generate`: a completion for each row of a file, from the same sampler as in training."""

from dataclasses import replace
from functools import cache, partial

from burnish.config.prompting import prompting_of, without_defaults
from burnish.core.rollouts import Request, RolloutEngine, Sampling, with_retries
from burnish.core.sequences import Trajectory
from burnish.data.prompts import Prompt, encode_prompt
from burnish.data.row import Row
from burnish.data.spool import Spool
from burnish.data.tally import Tally
from burnish.data.template import Template
from burnish.logs.display import Display
from burnish.logs.progress import Progress
from burnish.methods.rollouts import as_completion
from burnish.model.loading.models import load_trained
from burnish.results.generation_files import Asked, OutputFile
from burnish.results.subjects import Subject
from burnish.results.trained import open_weights
from burnish.training.build import Setup, build_sampler, computing

_WINDOW = 1024  # rows that are tokenised and submitted together


def generate(
    subject: Subject, rows: Spool[Asked], output: OutputFile, temperature: float, display: Display
) -> None:
    config, tally = subject.config, Tally()
    with computing(output.path.parent):
        source = open_weights(subject)
        if not subject.run and prompting_of(
            config.model
        ):  # the settings hold it now, and may have changed it
            source.tokenizer.chat_template = without_defaults(source.tokenizer.chat_template)
        template, context = Setup(config, source, display).template, source.context_length
        sampling = Sampling(config.max_new_tokens, template.stops, temperature, *config.sampling[1:])
        prompting = [
            config.data.model_dump(include={"system_prompt", "prompt_template", "chat", "columns"}),
            config.chat_template_kwargs,
        ]
        writer = [
            source.identity(),
            prompting,
            replace(sampling, stop_ids=frozenset()),
            temperature and config.seed,
        ]
        with output.opened(writer, rows) as done, display.progress(len(rows), "rows") as progress:
            if done:
                display.note(f"{output.path} has {done:,} of the {len(rows):,} rows already.")
            progress.label = "Generating"
            progress.advance(done, is_stored=True)
            load = partial(load_trained, source)
            engine = cache(partial(build_sampler, config, load, display.warn, config.max_new_tokens))
            for start in range(done, len(rows), _WINDOW):
                asked = [rows[index] for index in range(start, min(start + _WINDOW, len(rows)))]
                prompts = [_encoded(template, context, row, tally) for row, _ in asked]
                window = _Window(asked, prompts, template, output, tally, progress)
                requests = {
                    index: Request(
                        prompt.ids,
                        (config.seed, start + index, 0, 5),
                        token_budget=context and context - len(prompt.ids),
                        on_end=partial(window.end, index),
                    )
                    for index, prompt in enumerate(prompts)
                    if prompt
                }
                window.fill(engine(), requests, sampling)
    for sentence in tally.sentences(len(rows) - done, "rows"):
        display.warn(sentence)


def _encoded(template: Template, context: int | None, row: Row, tally: Tally) -> Prompt | None:
    prompt = encode_prompt(template, None, row, tally)
    if context and len(prompt.ids) >= context:
        tally.add(f"fill the model's context of {context:,} tokens, so their completion is null", row.place)
        return None
    return prompt


class _Window:
    """Completions end in any order. Each is written as soon as those before it are."""

    def __init__(
        self,
        asked: list[Asked],
        prompts: list[Prompt | None],
        template: Template,
        output: OutputFile,
        tally: Tally,
        progress: Progress,
    ) -> None:
        self._asked, self._prompts, self._template = asked, prompts, template
        self._output, self._tally, self._progress = output, tally, progress
        self._texts: dict[int, str | None] = {index: None for index, p in enumerate(prompts) if p is None}
        self._written = 0

    def fill(self, engine: RolloutEngine, requests: dict[int, Request], sampling: Sampling) -> None:
        def submit() -> None:
            engine.submit(
                [request for index, request in requests.items() if index not in self._texts], sampling
            )

        self._progress.advance(len(self._texts), is_stored=True)
        with_retries(engine, len(requests), submit)
        self._write()

    def end(self, index: int, trajectory: Trajectory) -> None:
        prompt = self._prompts[index]
        assert prompt is not None
        self._texts[index] = as_completion(prompt, trajectory, self._template).text
        if not trajectory.finished:
            self._tally.add(
                "were cut off at max_new_tokens, or at the end of the model's context", prompt.row.place
            )
        self._progress.advance()
        self._write()

    def _write(self) -> None:
        while self._written in self._texts:
            self._output.write(self._asked[self._written][1], self._texts[self._written])
            self._written += 1
