"""The user's own rewards: plain or async functions, per completion or per batch as in TRL."""

import asyncio
import dis
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any

from burnish.background import event_loop, replace_if_blocked
from burnish.data.messages import Message
from burnish.data.row import Row, require_column
from burnish.envs.worker import OutOfTime, Worker
from burnish.errors import InputError, brief, suggest
from burnish.plugins import function_name, locate
from burnish.rewards.base import Batch, Completion, Failure, Reward, RewardContext, Score, joined

_PER_COMPLETION: dict[str, Callable[[Completion], Any]] = {
    "completion": lambda completion: completion.text,
    "completion_ids": lambda completion: list(completion.ids),
    "finished": lambda completion: completion.finished,
    "prompt": lambda completion: completion.row.text,
    "messages": lambda completion: completion.row.messages,
    "transcript": lambda completion: _turns(completion, completion.text),
}
_PER_BATCH: dict[str, Callable[[Batch], Any]] = {
    "prompts": lambda batch: [completion.row.prompt for completion in batch.completions],
    "completions": lambda batch: [
        c.generated if isinstance(c.row.prompt, str) and not c.episode else _turns(c, c.generated)
        for c in batch.completions
    ],
    "completion_ids": lambda batch: [list(completion.ids) for completion in batch.completions],
    "trainer_state": lambda batch: batch.state,
    "log_metric": lambda batch: batch.log_metric,
    "log_extra": lambda batch: batch.log_extra,
}
_OUTPUT = {"completion", "completions", "completion_ids", "finished", "transcript", "environments"}
_CONTEXT = ("prompt", "prompts", "messages", "transcript", "environments")


class FunctionReward(Reward):
    """Calls a function with the arguments that it declares, and checks what comes back."""

    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any], timeout: float | None = None
    ) -> None:
        """`timeout` is the seconds that one call may take."""
        self.name = function_name(function)
        self.function, self._options, self._timeout = function, options, timeout
        self._timed_out = Failure(f"it did not return within reward_timeout={timeout or 0:g} seconds")
        self._columns: set[str] = set()
        self._context = RewardContext()
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            raise InputError(f"The reward '{self.name}' has no signature. Wrap it in a function.") from None
        if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
            raise InputError(f"The reward '{self.name}' is called with keywords. Remove the '/' from it.")
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._declared = {parameter.name for parameter in named}
        self._required = {parameter.name for parameter in named if parameter.default is parameter.empty}
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._is_batch = "completions" in self._declared or not self._declared & {
            "completion",
            "finished",
            "transcript",
        }

        if not self._takes_all:
            if not self._declared & _OUTPUT:
                raise InputError(
                    f"The reward '{self.name}' never sees the completion. Name an argument 'completion' to "
                    "score one at a time, or 'completions' to score a batch."
                )
            for option in sorted(options.keys() - self._declared):
                hint = suggest(option, self._declared - self._offers.keys())
                raise InputError(f"The reward '{self.name}' has no option '{option}'. {hint}")

    @property
    def _offers(self) -> Mapping[str, Any]:
        return _PER_BATCH if self._is_batch else _PER_COMPLETION

    @property
    def reads_a_column(self) -> bool:
        """Known once it has checked the rows."""
        return any(map(self.reads, self._columns))

    @property
    def sees_only_the_completion(self) -> bool:
        return not self.reads_a_column and not any(map(self.reads, _CONTEXT))

    def reads(self, column: str) -> bool:
        is_given = column in self._declared or (self._takes_all and _uses_kwargs(self.function))
        return is_given and column not in self._options

    def check(self, rows: Iterable[Row]) -> list[str]:
        for column in sorted(self._required - self._offers.keys() - self._options.keys() - {"environments"}):
            require_column(rows, column, f"the reward '{self.name}'")
        self._columns.update(column for row in rows for column in row.columns if column != "prompt")
        return []

    def start(self, context: RewardContext) -> list[str]:
        self._context = context
        return []

    def score(self, batch: Batch) -> list[Score]:
        completions = batch.completions
        if self._is_batch:
            results = self._score_batch(batch)
        else:
            results = self._call(
                [
                    {**c.row.columns, **{name: get(c) for name, get in _PER_COMPLETION.items()}}
                    for c in completions
                ]
            )
        if self._timeout:
            batch.log_count(f"rewards/{self.name}/timeouts", sum(r is self._timed_out for r in results))
        return [
            self._number(result, completion) for result, completion in zip(results, completions, strict=True)
        ]

    def _score_batch(self, batch: Batch) -> list[Any]:
        """A call that fails is made again for each row, so that one row's fault leaves the others scored."""
        completions = list(batch.completions)
        if self._context.is_chat:  # as if the data had been made into chats for TRL
            system = self._context.system_prompt
            completions = [
                replace(c, row=replace(c.row, prompt=c.row.conversation(system))) for c in completions
            ]
        parts = [Batch(completions, batch.state)]
        results = self._call([self._batch_offer(parts[0])])
        groups = [list(group) for _, group in groupby(completions, lambda completion: completion.row.place)]
        if isinstance(results[0], Failure) and len(groups) > 1:
            parts = [Batch(group, batch.state) for group in groups]
            results = self._call(list(map(self._batch_offer, parts)))
        logged = joined(parts)
        batch.extras.update(logged.extras)
        for name, values in logged.metrics.items():
            batch.metrics.setdefault(name, []).extend(values)
        listed = (
            self._listed(result, len(part.completions)) for result, part in zip(results, parts, strict=True)
        )
        return list(chain.from_iterable(listed))

    def _batch_offer(self, batch: Batch) -> dict[str, Any]:
        offer = {name: [c.row.columns.get(name) for c in batch.completions] for name in self._columns}
        if episodes := [completion.episode for completion in batch.completions if completion.episode]:
            offer["environments"] = [episode.instance for episode in episodes]
        return offer | {name: get(batch) for name, get in _PER_BATCH.items()}

    def _call(self, offers: list[dict[str, Any]]) -> list[Any]:
        """One call per set of offered arguments. Async calls run together."""
        results = []
        for offer in offers:
            arguments = {
                key: value for key, value in offer.items() if self._takes_all or key in self._declared
            }
            results.append(self._run(partial(self.function, **arguments | dict(self._options))))
        return self._settle(results) if any(map(inspect.isawaitable, results)) else results

    def _run(self, call: Callable[[], Any]) -> Any:
        """Only a timeout moves it off the calling thread, where signals work."""
        if self._timeout is None:
            return _caught(call)
        worker = Worker(self._timeout)
        try:
            worker.submit(partial(_caught, call))
            return worker.result()
        except OutOfTime:
            return self._timed_out
        finally:
            worker.stop()

    def _settle(self, results: list[Any]) -> list[Any]:
        futures = [asyncio.run_coroutine_threadsafe(_awaited(r), event_loop("rewards")) for r in results]
        late = wait(futures, self._timeout).not_done
        for future in late:
            future.cancel()
        if late:
            replace_if_blocked("rewards")
        return [self._timed_out if future in late else future.result() for future in futures]

    def _listed(self, result: Any, count: int) -> list[Any]:
        if isinstance(result, Failure):
            return [result] * count
        values = result.tolist() if hasattr(result, "tolist") else result
        if isinstance(values, list | tuple) and len(values) == count:
            return list(values)
        received = (
            f"{len(values)} values" if isinstance(values, list | tuple) else f"1 value ({brief(values)})"
        )
        raise InputError(
            f"The reward '{self.name}' returned {received} for {count} completions. "
            f"Return a list of {count}, with a number or None for each."
        )

    def _number(self, result: Any, completion: Completion) -> Score:
        if result is None or isinstance(result, Failure):
            return result
        if hasattr(result, "__float__") and not isinstance(result, str | bytes):
            with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # an array of several values
                if math.isfinite(number := float(result)):
                    return number
        raise InputError(
            f"The reward '{self.name}' returned {brief(result)} for a completion of {completion.row.place}. "
            "Return one finite number per completion, or None where the reward does not apply."
        )


def _turns(completion: Completion, text: str) -> list[Message]:
    return completion.episode.transcript if completion.episode else [{"role": "assistant", "content": text}]


def _uses_kwargs(function: Callable[..., Any]) -> bool:
    """Rewards written for TRL must accept `**kwargs`, and most never look inside."""
    if not inspect.isfunction(function):
        return True
    name = inspect.getfullargspec(function).varkw
    operands = (instruction.argval for instruction in dis.get_instructions(function))
    return any(name in (operand if isinstance(operand, tuple) else [operand]) for operand in operands)


def _caught(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except (Exception, SystemExit) as error:
        return Failure(locate(error))


async def _awaited(result: Any) -> Any:
    try:
        return await result if isinstance(result, Awaitable) else result
    except (Exception, SystemExit) as error:
        return Failure(locate(error))
