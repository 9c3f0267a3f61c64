"""A judge in this process. It writes nothing: its grade is the mean of all grades, by their probabilities."""

from collections.abc import Sequence

import torch

from burnish.config.schema import DataConfig, LearnerConfig
from burnish.config.stored import trained_weights
from burnish.core.sequences import Replies, TokenSequence, shared_length
from burnish.data.messages import Message
from burnish.data.replies import closing_of
from burnish.data.row import Row
from burnish.data.tally import Tally
from burnish.data.template import Template
from burnish.errors import InputError
from burnish.model.loading.source import open_source
from burnish.rewards.base import Failure, RewardContext
from burnish.rewards.judge_client import Verdict
from burnish.training.build import build_frozen

_MOST_GRADES = 101


class LocalJudge:
    """All cases share the rubric and the examples, and all grades share their case."""

    def __init__(self, model: str, scale: tuple[float, float], context: RewardContext) -> None:
        low, high = scale
        if low % 1 or high % 1 or high - low >= _MOST_GRADES:
            raise InputError(
                f"A 'local' judge needs a 'scale' of at most {_MOST_GRADES} whole numbers. Fix it."
            )
        self._grades, source = range(int(low), int(high) + 1), open_source(trained_weights(model))
        if not source.tokenizer.chat_template:
            raise InputError(f"The judge {model} has no chat template. Name an instruction-tuned model.")
        self._template, self._longest = (
            Template(source.tokenizer, DataConfig(train=[])),
            source.context_length,
        )
        self.warnings: list[str] = []
        settings = LearnerConfig.model_validate({"device": context.device, "dtype": context.dtype})
        self._model = build_frozen(settings, source, self.warnings.append)[0]

    def grade(self, cases: Sequence[list[Message]]) -> list[Verdict]:
        encoded = list(map(self._continuations, cases))
        sizes = [max(len(sequence.ids) for sequence in own) for own in encoded]
        fitting = [place for place, size in enumerate(sizes) if size <= (self._longest or size)]
        verdicts = [Verdict(Failure("the case is longer than the judge's context"))] * len(cases)
        if fitting:
            scores = self._model.score([Replies(tuple((s,) for s in encoded[place])) for place in fitting])
            for place, logprobs in zip(fitting, scores.sums(scores.tokens.logprobs), strict=True):
                verdicts[place] = Verdict(_mean_grade(encoded[place], logprobs), sizes[place])
        return verdicts

    def _continuations(self, messages: list[Message]) -> list[TokenSequence]:
        """The case, and the verdict for each grade. Reasoning that the template opens is closed."""
        template, row = self._template, Row("A judge's case", messages, {})
        shown = template.conversation(row, [], Tally())
        prompt = template.render(row, shown, add_generation_prompt=True)
        if closing := closing_of(template.open_tag(row, prompt).strip()):
            prompt += f"\n{closing}\n\n"
        ids = template.ids_of_many([(row, f"{prompt}Score: {grade}", True) for grade in self._grades])
        start = min(shared_length(min(ids), max(ids)), min(map(len, ids)) - 1)
        return [TokenSequence(own, range(start, len(own))) for own in ids]


def _mean_grade(grades: Sequence[TokenSequence], logprobs: torch.Tensor) -> list[float] | Failure:
    """From 0 to 1. Where "10" begins with the token "1", its share is taken out of that grade's."""
    odds = (logprobs.double() - logprobs.max()).exp()
    whole = dict(zip((grade.ids for grade in grades), odds.tolist(), strict=True))
    for place, grade in enumerate(grades):
        odds[place] -= sum(share for ids, share in whole.items() if ids[:-1] == grade.ids)
    mean = odds.clamp_(min=0) @ torch.linspace(0, 1, len(odds), dtype=odds.dtype) / odds.sum()
    return [mean.item()] if mean.isfinite() else Failure("the judge's output is not finite")
