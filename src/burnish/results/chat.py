"""A conversation with a run's weights, through the template and the stop set that it was trained with."""

from collections.abc import Callable

from burnish.data.messages import Message, checked_text
from burnish.data.prompts import Prompt, encode_prompt
from burnish.data.row import Row
from burnish.data.tally import Dropped, Tally
from burnish.errors import InputError
from burnish.logs.display import Display
from burnish.methods.rollout import as_attempt
from burnish.model.loading import choose_device, choose_dtype, load_trained
from burnish.model.policy import Policy
from burnish.results.saved_run import SavedRun
from burnish.results.trained import open_trained
from burnish.sampling.sampler import Completion, Request, Sampling, sample
from burnish.training import setup


class Chat:
    """`messages` holds the conversation so far; clear it to start again."""

    def __init__(self, run: SavedRun, temperature: float, max_new_tokens: int, display: Display) -> None:
        self.messages: list[Message] = []
        self.finished = True
        """Whether the last reply ended by itself."""
        self._run, self._display, self._replies = run, display, 0
        with setup.computing(run.folder):
            source = open_trained(run)
            device = choose_device(run.config.device)
            dtype = choose_dtype(run.config.dtype, device)
            self._policy = Policy(load_trained(source, dtype), device, dtype, run.config.engine)
            self._policy.fit_memory(max_new_tokens, {})
        self._template = setup.make_template(run.config, source)
        context = source.context_length
        max_new_tokens = min(max_new_tokens, context // 2) if context else max_new_tokens
        self._room = context and context - max_new_tokens
        self._sampling = Sampling(max_new_tokens, self._template.stops, temperature)

    def send(self, text: str, on_text: Callable[[str], None] | None = None) -> str:
        """The model's reply. `on_text` is given it piece by piece, as it is written."""
        asked = {"role": "user", "content": checked_text(text, "The message")}
        prompt, shown = self._prompt(asked), ""

        def decode(completions: list[Completion]) -> str:
            return as_attempt(prompt, completions[0], self._template).text

        def show(reply: str) -> None:
            nonlocal shown
            if on_text and len(reply) > len(shown):
                on_text(reply[len(shown) :])
                shown = reply

        self._replies += 1
        request = Request(prompt.ids, (self._run.config.seed, self._replies, 0, 3))
        with setup.computing(self._run.folder):
            # A character may take several tokens, and decodes as U+FFFD until its last.
            completions = sample(
                self._policy, [request], self._sampling, lambda c: show(decode(c).rstrip("\ufffd"))
            )
        show(reply := decode(completions))
        self.finished = completions[0].finished
        self.messages += [asked, {"role": "assistant", "content": reply.strip()}]
        return reply

    def _prompt(self, asked: Message) -> Prompt:
        """A model that was trained on plain text continues each message by itself."""
        alone = Row("The message", asked["content"], {}, chat=False)
        is_chat = self._run.recorded["chat"]
        for start in range(0, len(self.messages) + 1, 2) if is_chat else [0]:
            row = Row(alone.place, [*self.messages[start:], asked], {}) if is_chat else alone
            try:
                prompt = encode_prompt(self._template, self._room, row, Tally())
            except Dropped:
                continue
            if start:
                self._display.warn(f"The first {start} messages no longer fit in the model's context.")
            return prompt
        raise InputError(f"The message is longer than the {self._room} tokens that fit. Shorten it.")
