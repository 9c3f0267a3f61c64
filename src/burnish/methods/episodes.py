"""Runs episodes: the sampler writes the assistant's turns, and an environment answers them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from burnish.core.rollouts import Request, RolloutEngine, Sampling
from burnish.core.sequences import Ids, Trajectory
from burnish.data.prompts import Prompt, encode_prompt
from burnish.data.row import Row
from burnish.data.tally import Dropped, Tally
from burnish.data.template import Template
from burnish.data.turns import check_calls_are_read, observation_ids, read_turn
from burnish.envs.environment import Environment
from burnish.envs.episode import Episode
from burnish.methods.rollouts import Rollout
from burnish.rewards.base import Completion

Seeds = tuple[int, tuple[int, ...]]  # the environment's, which a group shares, and the sampler's


class EpisodeRunner:
    def __init__(
        self,
        engine: RolloutEngine,
        template: Template,
        environment: Environment,
        context_length: int | None,
        warn: Callable[[str], None],
    ) -> None:
        self._engine, self._template, self._environment, self._warn = engine, template, environment, warn
        limits = (environment.config.max_tokens, context_length)
        self._max_tokens = min((limit for limit in limits if limit), default=None)
        self._tally, self._reads_calls = Tally(), environment.has_tools
        if environment.has_tools:
            check_calls_are_read(template)

    def run(
        self,
        rows: Sequence[Row],
        seeds: Sequence[Seeds],
        sampling: Sampling,
        on_end: Callable[[Completion], None],
    ) -> Iterator[Rollout]:
        """One episode per row. An episode that could not start is still there, with no tokens.

        `on_end` hears of each as soon as its last turn is over, while others go on.
        """
        size = self._environment.config.concurrency
        for start in range(0, len(rows), size):
            sides: list[_Dialogue] = []
            try:
                for row, own in zip(rows[start : start + size], seeds[start:], strict=False):
                    episode = Episode(self._environment, row, own[0])
                    sides.append(_Dialogue(episode, self._template, row, own, self._tally, on_end))
                rollouts = self._together(sides, sampling)
            except BaseException:
                for side in sides:
                    side.episode.abandon()
                raise
            yield from rollouts

    def _together(self, sides: list["_Dialogue"], sampling: Sampling) -> list[Rollout]:
        said = len(self._tally.events())
        requests = {side: request for side in sides if (request := side.open(self._max_tokens))}
        if not self._reads_calls and any(side.episode.toolbox for side in sides):  # a server listed some
            check_calls_are_read(self._template)
            self._reads_calls = True
        trajectories = dict(
            zip(requests, self._engine.submit(list(requests.values()), sampling), strict=True)
        )
        rollouts = [side.end(trajectories.get(side)) for side in sides]
        for side in sides:
            side.episode.close()
        for event in sorted(self._tally.events()[said:]):  # timing decides which came first
            self._warn(f"Episodes {event}.")
        return rollouts


class _Dialogue:
    """The model's side of an episode, in tokens."""

    def __init__(
        self,
        episode: Episode,
        template: Template,
        row: Row,
        seeds: Seeds,
        tally: Tally,
        on_end: Callable[[Completion], None],
    ) -> None:
        self.episode, self._template, self._seeds, self._tally = episode, template, seeds, tally
        self._prompt = Prompt(row, (), "")
        self._last_turn, self._answered = "", 0  # tokens
        self._on_end = on_end
        self._rollout: Rollout | None = None

    def open(self, max_tokens: int | None) -> Request | None:
        messages, toolbox = self.episode.first_messages(), self.episode.toolbox
        if messages is None:
            return None
        row = self._prompt.row
        row = replace(row, prompt=messages, tools=toolbox.schemas if toolbox else row.tools)
        try:
            self._prompt = encode_prompt(self._template, max_tokens and max_tokens - 1, row, self._tally)
        except Dropped:
            self.episode.fail(f"its prompt fills the {max_tokens:,} tokens that an episode may have")
            return None
        self._context, self._prefill = self._prompt.ids, self._prompt.prefill
        budget = max_tokens and max_tokens - len(self._prompt.ids)
        task, stream = self._seeds
        return Request(self._prompt.ids, stream, self, budget, on_end=self.end, group=task)

    def answer(self, trajectory: Trajectory) -> None:
        ids = trajectory.tokens[self._answered :]
        self._answered, self._stop = len(trajectory.tokens), ids[-1]
        self._last_turn = self._text(ids[:-1])
        message = {"role": "assistant", "content": self._last_turn}
        if self.episode.toolbox:
            message = read_turn(self._template, self._prompt.row, self._context, ids, self._prefill)
        self.episode.act(message)

    def is_answered(self) -> bool:
        return self.episode.is_answered

    def observation(self) -> Ids | None:
        messages = self.episode.observation()
        if messages is None:
            return None
        transcript = self.episode.transcript[: -len(messages)]
        self._context, self._prefill = observation_ids(
            self._template, messages, self._stop, self._prompt.row, transcript, self._tally
        )
        return self._context

    def end(self, sampled: Trajectory | None) -> Rollout:
        """The environment starts on its reward. The engine may have called this already."""
        if self._rollout:
            return self._rollout
        trajectory = sampled or Trajectory(self._prompt.ids)
        if rest := trajectory.tokens[self._answered :]:  # cut off, so the environment never saw it
            self._last_turn = self._text(rest)
            self.episode.transcript.append({"role": "assistant", "content": self._last_turn})
        self.episode.end()
        completion = Completion(
            self._prompt.row,
            self._last_turn,
            trajectory.tokens,
            trajectory.finished,
            "",
            self.episode,
            self._template.delimiters,
        )
        trajectory.text, self._rollout = completion.text, Rollout(trajectory, completion)
        self._on_end(completion)
        return self._rollout

    def _text(self, ids: list[int]) -> str:
        return self._prefill + self._template.text(ids, self._context if self._prefill else ())
