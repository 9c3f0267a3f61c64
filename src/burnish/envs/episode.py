"""One episode: an instance of the environment, what was said in it, and what it earned."""

import math
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from burnish.config.components import REWARD_NAME
from burnish.data.messages import Message, read_turns
from burnish.data.row import Row
from burnish.envs.environment import Environment, declared
from burnish.envs.openenv import OpenEnv
from burnish.envs.tools import Toolbox, Tools, tools_of
from burnish.envs.worker import OutOfTime, Worker
from burnish.errors import BurnishError, InputError, brief
from burnish.plugins import locate

_ONLY_REWARD = "environment"  # the name of a reward that is given as a bare number


class Episode:
    """Each call to the environment is started by one method and waited for by the next, so that all the
    episodes of a batch run together: `first_messages`; `act` and `observation` for each turn; then `end`
    and `close`.
    """

    def __init__(self, environment: Environment, row: Row, seed: int) -> None:
        self.instance: Any = None
        self.toolbox: Toolbox | None = None
        self.transcript: list[Message] = []  # all that follows the first messages
        self.rewards: dict[str, float] = {}
        self.failure: str | None = None
        self.is_unscored = False  # its environment said that no reward applies
        self.turns, self.is_done, self._max_turns = 0, False, environment.config.max_turns
        self._environment, self._row, self._config = environment, row, environment.config
        self._worker, self._is_closed = Worker(environment.config.timeout), False
        self._worker.submit(lambda: self._reset(seed))

    def outcome(self) -> dict[str, Any]:
        """How it went, as plain values, for other ranks and checkpoints. They never get the environment."""
        toolbox = self.toolbox and {"calls": self.toolbox.calls, "errors": self.toolbox.errors}
        kept = ("transcript", "rewards", "failure", "is_unscored", "turns", "is_done", "_max_turns")
        return {name: getattr(self, name) for name in kept} | {"toolbox": toolbox}

    @staticmethod
    def of_outcome(outcome: dict[str, Any]) -> "Episode":
        episode, toolbox = object.__new__(Episode), outcome["toolbox"]
        vars(episode).update(outcome, toolbox=toolbox and SimpleNamespace(**toolbox), instance=None)
        return episode

    def __reduce__(self) -> tuple[Any, ...]:
        return Episode.of_outcome, (self.outcome(),)

    @property
    def is_out_of_turns(self) -> bool:
        return not self.is_done and self.turns == self._max_turns

    @property
    def is_answered(self) -> bool:
        return self._worker.is_ready

    def first_messages(self) -> list[Message] | None:
        """The row's prompt with what `reset` adds to it, or None if the episode could not start."""
        messages: list[Message] | None = self._wait()
        return messages

    def act(self, message: Message) -> None:
        self.transcript.append(message)
        self.turns += 1
        self._worker.submit(lambda: self._step(message))

    def observation(self) -> list[Message] | None:
        """The answer to the last action, or None if the episode is over."""
        messages, rewards, self.is_done = self._wait() or ([], {}, True)
        self.transcript += messages
        self._add(rewards)
        return None if self.is_done or self.is_out_of_turns else messages

    def end(self) -> None:
        if not self.failure:
            self._worker.submit(self._finish)

    def close(self) -> None:
        if not self.failure:
            self._add(self._wait() or {})
        self.abandon()

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason

    def abandon(self) -> None:
        """Release the instance without waiting. Closing it may be what ends a call that hangs."""
        self._worker.stop()
        if not self._is_closed:
            threading.Thread(target=self._close_instance, daemon=True).start()

    def _wait(self) -> Any:
        try:
            return self._worker.result()
        except OutOfTime:
            self.fail(f"it took over environment.timeout={self._config.timeout:g} seconds")
        except _Misuse as error:
            raise InputError(f"The environment '{self._environment.name}': {error}") from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.fail(str(error).rstrip(".") if isinstance(error, BurnishError) else locate(error))
        self.abandon()
        return None

    def _add(self, rewards: Mapping[str, float]) -> None:
        for name, value in rewards.items():
            self.rewards[name] = self.rewards.get(name, 0.0) + value

    # The rest runs on the worker's thread.

    def _call(self, name: str, /, *arguments: Any, **offered: Any) -> Any:
        method: Callable[..., Any] | None = getattr(self.instance, name, None)
        return method and self._worker.settle(method(*arguments, **declared(method, offered)))

    def _reset(self, seed: int) -> list[Message]:
        row = self._row
        self.instance = made = self._environment.make()
        self._takes_steps = hasattr(made, "step")
        if isinstance(made, Tools):
            self.instance = made.instance(row)
            own = tools_of(self.instance) if made.factory else []
            self.toolbox = Toolbox(made.tools + own, self._worker.settle)
        elif not self._takes_steps:
            self.toolbox = Toolbox(tools_of(self.instance), self._worker.settle)
        own_seed = {} if row.columns.get("seed") is not None else {"seed": seed}
        said = self._call("reset", **{**row.columns, "prompt": row.prompt, **own_seed})
        if isinstance(self.instance, OpenEnv) and self.instance.tools:
            self.toolbox = Toolbox(self.instance.tools, self._worker.settle)
        messages = list(row.messages) if row.prompt else []
        if isinstance(said, str) and messages and messages[-1]["role"] == "user":
            gap = "" if said[:1].isspace() or not said or isinstance(made, Tools) else "\n\n"
            messages[-1] = messages[-1] | {"content": messages[-1]["content"] + gap + said}
        elif said is not None:
            messages += _messages(said, "reset")
        if not messages or messages[-1]["role"] in ("system", "assistant"):
            raise _Misuse(f"neither {row.place} nor reset gives a user's message to answer. Add one.")
        return messages

    def _step(self, message: Message) -> tuple[list[Message], dict[str, float], bool]:
        if self.toolbox and (answers := self.toolbox.answer(message)):
            reward, done = self.instance.outcome() if isinstance(self.instance, OpenEnv) else (None, False)
            return answers, _rewards(reward, "step"), done
        if not self._takes_steps:
            return [], {}, True
        result = self._call("step", message["content"])
        if not isinstance(result, tuple) or len(result) != 3:
            raise _Misuse(f"step returned {brief(result)}. Return (observation, reward, done).")
        observation, reward, done = result
        messages = [] if done and not observation else _messages(observation, "step")
        return messages, _rewards(reward, "step"), bool(done)

    def _finish(self) -> dict[str, float]:
        reward = self._call("get_reward")
        self.is_unscored = reward is None and hasattr(self.instance, "get_reward") and not self.rewards
        rewards = _rewards(reward, "get_reward")
        self._close_instance()
        return rewards

    def _close_instance(self) -> None:
        self._is_closed = True
        with suppress(Exception):  # the episode's result stands
            self._call("close")


class _Misuse(Exception):
    """The environment broke its side of the interface, as it will in every episode."""


def _messages(said: Any, method: str) -> list[Message]:
    with suppress(InputError):
        if isinstance(said, str):
            text = said.encode(errors="replace").decode()  # output that was decoded with surrogateescape
            return [{"role": "user", "content": text}]
        if said and isinstance(said, list) and isinstance(messages := read_turns(said, method, False), list):
            return messages
    raise _Misuse(f"{method} gave the observation {brief(said)}. Make it a string, or a list of messages.")


def _rewards(reward: Any, method: str) -> dict[str, float]:
    named = reward if isinstance(reward, Mapping) else {_ONLY_REWARD: reward}
    given = {name: value for name, value in named.items() if value is not None}
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if all(re.fullmatch(REWARD_NAME, name) and math.isfinite(value) for name, value in given.items()):
            return {name: float(value) for name, value in given.items()}
    raise _Misuse(
        f"{method} gave the reward {brief(reward)}. Make it a finite number, None, or a dict of those "
        "whose names have only letters, digits, '_', '.' and '-'."
    )
