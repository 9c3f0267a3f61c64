"""Reward modelling: give each conversation one number, which is higher for the chosen reply of a pair."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from burnish.config.methods import RewardModelConfig
from burnish.core.metrics import Metrics
from burnish.core.sequences import TokenSequence
from burnish.data.order import Encoder
from burnish.data.row import Row, Turns, as_messages
from burnish.data.tally import Dropped, Reporter, Tally
from burnish.data.targets import SupervisedExample
from burnish.data.template import Template
from burnish.learner.objective import Loss, Objective, Outputs
from burnish.losses.reward import bradley_terry
from burnish.methods.base import Evaluation, Measures, Method, Parts, Samples, TrainingBatch
from burnish.methods.intervals import found, mean_of, per_prompt, share_against_chance, wins
from burnish.rewards.base import TrainerState

Pairs = Sequence[SupervisedExample]


class RewardModelling(Method[RewardModelConfig, SupervisedExample]):
    """The two sides of a pair share their prompt in the tree, so it is computed once."""

    def __init__(self, config: RewardModelConfig, parts: Parts) -> None:
        super().__init__(config, parts)
        terms = [self._plugin("loss", {"bradley_terry": bradley_terry})]
        self.loss = Loss(terms, self._loss_settings(), metrics=_metrics)

    @staticmethod
    def encoder(
        config: RewardModelConfig, template: Template, context_length: int | None, reporter: Reporter
    ) -> Encoder[SupervisedExample]:
        return partial(_encode, template, min(config.max_length, context_length or config.max_length))

    def collect(self, rows: Pairs, state: TrainerState) -> TrainingBatch:
        return TrainingBatch(rows, sum(pair.tokens for pair in rows))

    @torch.no_grad()
    def evaluate(self, rows: Pairs, state: TrainerState) -> Evaluation:
        scores = self._learner.score(rows)
        objective, tokens = Objective(self.loss, scores.lengths, {}), list(map(_lengths, rows))
        samples = [
            {"place": pair.row.place, "rewards": rewards, "tokens": own}
            for pair, rewards, own in zip(
                rows, scores.sums(scores.tokens.logprobs).tolist(), tokens, strict=True
            )
        ]
        metrics = {"loss": objective.share(scores).item()} | objective.metrics(scores)
        return Evaluation(metrics | {"length_baseline": float(np.mean(_by_length(tokens)[1]))}, samples)

    @staticmethod
    def compare(config: RewardModelConfig, keys: Sequence[int], *sides: Samples) -> Measures:
        margins = [np.array([row["rewards"][0] - row["rewards"][1] for row in side]) for side in sides]
        pick, baseline = _by_length([row["tokens"] for row in sides[-1]])
        measures = {
            "accuracy": mean_of(keys, *map(wins, margins), is_share=True),
            "accuracy over the length baseline": mean_of(keys, baseline, wins(margins[-1]), is_share=True),
            "margin": mean_of(keys, *(own.tolist() for own in margins)),
        }
        if len(sides) == 1:  # with no column for the baseline, the value is the difference
            leads = np.subtract(wins(margins[0]), baseline).tolist()
            measures["accuracy over the length baseline"] = mean_of(keys, leads)
        elif not margins[0].any():  # a new head ties on every pair
            measures["accuracy"] = share_against_chance(per_prompt(keys, wins(margins[1])))
        return found(measures), [f"The length baseline always picks the {pick} reply. A tie is half right."]


def _encode(template: Template, longest: int, row: Row, tally: Tally) -> SupervisedExample:
    """As `apply_chat_template` gives it to the model in use. All of it is read, and nothing is predicted."""
    events, is_chat = Tally(), template.is_chat(row)

    def text(reply: Turns) -> str:
        if not is_chat:
            return template.raw_prompt(row, events) + str(reply)
        reply = reply.lstrip() if row.was_continued and isinstance(reply, str) else reply
        return template.render(row, template.conversation(row, as_messages(reply, "assistant"), events))

    chosen, rejected = template.ids_of_many([(row, text(reply), is_chat) for reply in row.replies])
    if max(len(chosen), len(rejected)) > longest:
        raise Dropped(f"it is longer than max_length={longest}, and a reward is for the whole reply")
    if chosen == rejected:
        raise Dropped("the model is shown the same text for both replies")
    for event in events.events():
        tally.add(event, row.place)
    return SupervisedExample(tuple((TokenSequence(ids, [len(ids)]),) for ids in (chosen, rejected)), row)


def _lengths(pair: SupervisedExample) -> list[int]:
    return [len(reply[0].ids) for reply in pair.replies]


def _by_length(tokens: Sequence[Sequence[int]]) -> tuple[str, list[float]]:
    """The better of the two rules that look at nothing but length, and its hits."""
    longer = np.array([chosen - rejected for chosen, rejected in tokens])
    return ("longer", wins(longer)) if np.mean(wins(longer)) >= 0.5 else ("shorter", wins(-longer))


def _metrics(outputs: Outputs) -> Metrics:
    """Under TRL's names."""
    chosen, rejected = outputs.arguments["chosen"], outputs.arguments["rejected"]
    rewards, margins = torch.cat([chosen, rejected]), (chosen - rejected).numpy()
    return {"accuracy": float(np.mean(wins(margins))), "margin": float(margins.mean())} | {
        f"{name}_reward": getattr(rewards, name)().item() for name in ("min", "mean", "max")
    }
