"""Plays episodes: the sampler writes the assistant's turns, and an environment answers them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from burnish.data.prompts import Prompt, encode_prompt
from burnish.data.row import Row
from burnish.data.tally import Dropped, Tally
from burnish.data.template import Template
from burnish.data.turns import check_calls_are_read, observation_ids, read_turn
from burnish.envs.environment import Environment
from burnish.envs.episode import Episode
from burnish.model.policy import Policy
from burnish.model.tree import Ids
from burnish.rewards.base import Attempt
from burnish.sampling.sampler import Completion, Request, Sampling, sample

Seeds = tuple[int, tuple[int, ...]]  # the environment's, which a group shares, and the sampler's
Played = tuple[Prompt, Completion, Attempt]


class Player:
    def __init__(self, policy: Policy, template: Template, environment: Environment) -> None:
        self._policy, self._template, self._environment = policy, template, environment
        limits = (environment.config.max_tokens, policy.context_length)
        self._max_tokens = min((limit for limit in limits if limit), default=None)
        self._tally, self._reads_calls = Tally(), environment.has_tools
        if environment.has_tools:
            check_calls_are_read(template)

    def play(self, rows: Sequence[Row], seeds: Sequence[Seeds], settings: Sampling) -> Iterator[Played]:
        """One episode per row. An episode that could not start is still there, with no tokens."""
        size = self._environment.config.concurrency
        for start in range(0, len(rows), size):
            sides: list[_Side] = []
            try:
                for row, (seed, stream) in zip(rows[start : start + size], seeds[start:], strict=False):
                    episode = Episode(self._environment, row, seed)
                    sides.append(_Side(episode, self._template, row, stream, self._tally))
                played = self._together(sides, settings)
            except BaseException:
                for side in sides:
                    side.episode.abandon()
                raise
            yield from played

    def _together(self, sides: list["_Side"], settings: Sampling) -> list[Played]:
        said = len(self._tally.events())
        requests = {side: request for side in sides if (request := side.open(self._max_tokens))}
        if not self._reads_calls and any(side.episode.toolbox for side in sides):  # a server listed some
            check_calls_are_read(self._template)
            self._reads_calls = True
        completions = dict(
            zip(requests, sample(self._policy, list(requests.values()), settings), strict=True)
        )
        for side in sides:
            side.episode.end()
        for event in self._tally.events()[said:]:
            self._policy.note(f"Episodes {event}.")
        return [side.close(completions.get(side) or Completion()) for side in sides]


class _Side:
    """The model's side of an episode, in tokens. It is the sampler's `Dialogue`."""

    def __init__(
        self, episode: Episode, template: Template, row: Row, stream: tuple[int, ...], tally: Tally
    ) -> None:
        self.episode, self._template, self._stream, self._tally = episode, template, stream, tally
        self._prompt = Prompt(row, (), "")
        self._last_turn, self._answered = "", 0  # tokens

    def open(self, max_tokens: int | None) -> Request | None:
        messages, toolbox = self.episode.opening(), self.episode.toolbox
        if messages is None:
            return None
        row = self._prompt.row
        row = replace(row, prompt=messages, tools=toolbox.schemas if toolbox else row.tools)
        try:
            self._prompt = encode_prompt(self._template, max_tokens and max_tokens - 1, row, self._tally)
        except Dropped:
            self.episode.fail(f"its opening fills the {max_tokens:,} tokens that an episode may have")
            return None
        self._context, self._prefill = self._prompt.ids, self._prompt.prefill
        room = max_tokens and max_tokens - len(self._prompt.ids)
        return Request(self._prompt.ids, self._stream, dialogue=self, room=room)

    def answer(self, completion: Completion) -> None:
        ids, self._answered, self._stop = (
            completion.ids[self._answered :],
            len(completion.ids),
            completion.ids[-1],
        )
        self._last_turn = self._text(ids[:-1])
        message = {"role": "assistant", "content": self._last_turn}
        if self.episode.toolbox:
            message = read_turn(self._template, self._prompt.row, self._context, ids, self._prefill)
        self.episode.act(message)

    def observation(self) -> Ids | None:
        messages = self.episode.observation()
        if messages is None:
            return None
        transcript = self.episode.transcript[: -len(messages)]
        self._context, self._prefill = observation_ids(
            self._template, messages, self._stop, self._prompt.row, transcript, self._tally
        )
        return self._context

    def close(self, completion: Completion) -> Played:
        if rest := completion.ids[self._answered :]:  # cut off, so the environment never saw it
            self._last_turn = self._text(rest)
            self.episode.transcript.append({"role": "assistant", "content": self._last_turn})
        self.episode.close()
        attempt = Attempt(
            self._prompt.row, self._last_turn, completion.ids, completion.finished, "", self.episode
        )
        return self._prompt, completion, attempt

    def _text(self, ids: list[int]) -> str:
        return self._prefill + self._template.text(ids, self._context if self._prefill else ())


def episode_metrics(attempts: Sequence[Attempt], completions: Sequence[Completion]) -> dict[str, float]:
    episodes = [attempt.episode for attempt in attempts if attempt.episode]
    if not episodes:
        return {}
    metrics = {
        "episodes/failures": float(sum(bool(episode.failure) for episode in episodes)),
        "episodes/mean_turns": fmean(episode.turns for episode in episodes),
        "episodes/out_of_turns": fmean(episode.is_out_of_turns for episode in episodes),
        "episodes/observation_tokens": fmean(c.length - len(c.ids) for c in completions),
    }
    if toolboxes := [episode.toolbox for episode in episodes if episode.toolbox]:
        calls = sum(toolbox.calls for toolbox in toolboxes)
        metrics["tools/call_frequency"] = calls / len(episodes)
        metrics["tools/failure_frequency"] = sum(toolbox.errors for toolbox in toolboxes) / max(calls, 1)
    return metrics
