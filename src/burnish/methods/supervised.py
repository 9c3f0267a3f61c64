"""What the methods that train on written replies have in common."""

from typing import TypeVar

from torch import Tensor

from burnish.config.methods import SupervisedConfig
from burnish.data.tally import Reporter
from burnish.data.targets import ReplyEncoder, SupervisedExample
from burnish.data.template import Template
from burnish.methods.base import Method

C = TypeVar("C", bound=SupervisedConfig)


class SupervisedMethod(Method[C, SupervisedExample]):
    @staticmethod
    def encoder(
        config: C, template: Template, context_length: int | None, reporter: Reporter
    ) -> ReplyEncoder:
        if context_length and context_length < config.max_length:
            reporter.note(
                f"The model's context holds {context_length:,} tokens, so that is the max_length.", "dim"
            )
        return ReplyEncoder(template, min(config.max_length, context_length or config.max_length))


def token_mean(values: Tensor | None) -> float:
    assert values is not None, "it was not asked for"
    return values.double().mean().item()
