"""The interface between training and whatever samples for it: the built-in engine, or a server."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from burnish.core.sequences import Ids, Trajectory

R = TypeVar("R")


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    version: int | None = field(default=None, repr=False)  # of the weights, if perhaps not the latest

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


class Dialogue(Protocol):
    """The other side of an episode."""

    def answer(self, trajectory: Trajectory) -> None:
        """A turn has ended. This must not wait."""

    def is_answered(self) -> bool:
        """Whether `observation` would return at once."""

    def observation(self) -> Ids | None:
        """Wait for what follows that turn. None ends the episode."""


@dataclass(frozen=True)
class Request:
    prompt: Ids
    seed: tuple[int, ...] = (0,)  # of its own random stream, so that no other request changes its tokens
    dialogue: Dialogue | None = None
    token_budget: int | None = None  # for the sampled tokens and the observations together
    on_token: Callable[[Trajectory], None] | None = None
    on_end: Callable[[Trajectory], object] | None = None  # if the engine can, as soon as it has ended
    group: int | None = None  # neighbours with the same one belong together. By default, the prompt tells

    def tokens_left(self, trajectory: Trajectory, sampling: Sampling, observed: int = 0) -> int:
        """How many more it may draw, after an observation of so many tokens."""
        left = sampling.max_new_tokens - len(trajectory.tokens)
        return min(left, self.token_budget - trajectory.length - observed) if self.token_budget else left


class WeightSource(Protocol):
    """What an engine may ask of a learner."""

    @property
    def version(self) -> int:
        """The optimizer steps taken so far."""


class RolloutEngine(Protocol):
    """Token ids in, trajectories out. It knows nothing of text, rewards or losses."""

    is_remote: bool
    """Whether it has weights of its own. Then only the first rank submits. It may do so from another thread
    while the learner trains, with the `Sampling.version` of an earlier `serving`. Versions never go back.
    """

    def prepare(self) -> None:
        """Get ready ahead of the first step, if that takes time. `submit` must work without it."""

    def serving(self) -> AbstractContextManager[None]:
        """All ranks enter this together. Inside it, each may submit at its own pace."""

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> list[Trajectory]:
        """One trajectory per request, with the sampler's log-probabilities and the weights' version.

        Put requests with the same prompt next to each other.
        """

    def recover(self, error: Exception, requests: int) -> bool:
        """`submit` raised this. Returns whether the engine has adapted, so that another try may succeed."""

    def update_weights(self, source: WeightSource) -> None:
        """Sample from these weights from now on."""

    def close(self) -> None: ...


def with_retries(engine: RolloutEngine, requests: int, work: Callable[[], R]) -> R:
    """Each request has its own random stream, so another try gives the same tokens.

    `work` makes the requests too, since an episode must begin again with a new environment.
    """
    while True:
        try:
            return work()
        except Exception as error:
            if not engine.recover(error, requests):
                raise
