"""A conversation with a run's weights, through the template and the stop set that it was trained with."""

from collections.abc import Callable
from functools import partial

from burnish.core.rollouts import Request, Sampling, with_retries
from burnish.core.sequences import Trajectory
from burnish.data.messages import Message, checked_text
from burnish.data.prompts import Prompt, encode_prompt
from burnish.data.row import Row
from burnish.data.tally import Dropped, Tally
from burnish.errors import InputError
from burnish.logs.display import Display
from burnish.methods.rollouts import as_completion
from burnish.model.loading.models import load_trained
from burnish.results.saved_run import SavedRun
from burnish.results.trained import open_trained
from burnish.training.build import Setup, build_sampler, computing


class Chat:
    """`messages` holds the conversation so far; clear it to start again."""

    def __init__(self, run: SavedRun, temperature: float, max_new_tokens: int, display: Display) -> None:
        self.messages: list[Message] = []
        self.finished = True
        """Whether the last reply ended by itself."""
        self._run, self._display, self._replies = run, display, 0
        with computing(run.folder):
            source = open_trained(run)
            self._engine = build_sampler(
                run.config, partial(load_trained, source), display.warn, max_new_tokens
            )
        self._template = Setup(run.config, source, display).template
        context = source.context_length
        max_new_tokens = min(max_new_tokens, context // 2) if context else max_new_tokens
        self._max_prompt = context and context - max_new_tokens
        self._sampling = Sampling(max_new_tokens, self._template.stops, temperature)

    def send(self, text: str, on_text: Callable[[str], None] | None = None) -> str:
        """The model's reply. `on_text` is given it piece by piece, as it is written."""
        asked = {"role": "user", "content": checked_text(text, "The message")}
        prompt, shown = self._prompt(asked), ""

        def decode(trajectory: Trajectory) -> str:
            return as_completion(prompt, trajectory, self._template).text

        def show(reply: str) -> None:
            nonlocal shown
            if on_text and len(reply) > len(shown):
                on_text(reply[len(shown) :])
                shown = reply

        self._replies += 1
        # A character may take several tokens, and decodes as U+FFFD until its last.
        seed = (self._run.config.seed, self._replies, 0, 3)
        request = Request(prompt.ids, seed, on_token=lambda so_far: show(decode(so_far).rstrip("\ufffd")))
        with computing(self._run.folder):
            (trajectory,) = with_retries(
                self._engine, 1, partial(self._engine.submit, [request], self._sampling)
            )
        show(reply := decode(trajectory))
        self.finished = trajectory.finished
        self.messages += [asked, {"role": "assistant", "content": reply.strip()}]
        return reply

    def _prompt(self, asked: Message) -> Prompt:
        """A model that was trained on plain text continues each message by itself."""
        alone = Row("The message", asked["content"], {}, chat=False)
        is_chat = self._run.recorded["chat"]
        for start in range(0, len(self.messages) + 1, 2) if is_chat else [0]:
            row = Row(alone.place, [*self.messages[start:], asked], {}) if is_chat else alone
            try:
                prompt = encode_prompt(self._template, self._max_prompt, row, Tally())
            except Dropped:
                continue
            if start:
                self._display.warn(f"The first {start} messages no longer fit in the model's context.")
            return prompt
        raise InputError(f"The message is longer than the {self._max_prompt} tokens that fit. Shorten it.")
