"""A batch of sampled and scored completions, and what is logged about it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from burnish.data.prompts import Prompt
from burnish.data.template import Template
from burnish.methods.advantages import Advantages, compute_advantages
from burnish.methods.episodes import episode_metrics
from burnish.rewards.base import Attempt, Batch
from burnish.rewards.suite import Scores
from burnish.sampling.sampler import Completion


def as_attempt(prompt: Prompt, completion: Completion, template: Template) -> Attempt:
    """A completion as rewards see it. The text is for rewards and people; training keeps the ids."""
    words = completion.ids[: len(completion.ids) - completion.finished]
    text = template.text(words, prompt.ids if prompt.prefill else ())
    return Attempt(prompt.row, text, completion.ids, completion.finished, prompt.prefill)


def length_metrics(completions: Sequence[Completion]) -> dict[str, float]:
    """An episode that could not start has no length."""
    lengths = [len(completion.ids) for completion in completions if completion.ids]
    finished = [len(completion.ids) for completion in completions if completion.finished]
    metrics = {"completions/clipped_ratio": 1 - len(finished) / len(lengths) if lengths else 0.0}
    for name, values in (("length", lengths or [0]), ("terminated_length", finished or [0])):
        metrics[f"completions/mean_{name}"] = statistics.fmean(values)
        metrics[f"completions/min_{name}"] = min(values)
        metrics[f"completions/max_{name}"] = max(values)
    return metrics


def sample_records(batch: Batch, scores: Scores) -> list[dict[str, Any]]:
    """Each completion with its scores, as it is stored."""
    return [
        {
            "prompt": attempt.row.prompt,
            "completion": attempt.text,
            "finished": attempt.finished,
            "tokens": len(attempt.ids),
            "reward": scores.totals[index],
            "rewards": {
                name: values[index] if isinstance(values[index], float) else None
                for name, values in scores.by_reward.items()
            },
        }
        | (
            {"transcript": played.transcript, "failure": played.failure}
            if (played := attempt.episode)
            else {}
        )
        | ({"extra": {name: values[index] for name, values in batch.extras.items()}} if batch.extras else {})
        for index, attempt in enumerate(batch.attempts)
    ]


@dataclass(frozen=True)
class Rollout:
    """Everything is listed per completion, group after group."""

    prompts: list[Prompt]
    completions: list[Completion]
    batch: Batch
    scores: Scores
    advantages: Advantages
    group_size: int

    @property
    def tokens(self) -> int:
        """As TRL counts them: a prompt counts once for each of its completions."""
        return sum(len(p.ids) + len(c.ids) for p, c in zip(self.prompts, self.completions, strict=True))

    def metrics(self) -> dict[str, float | None]:
        lengths = length_metrics(self.completions)
        tokens = sum(len(completion.ids) for completion in self.completions)
        return {
            **{name: statistics.fmean(values) for name, values in self.batch.metrics.items()},
            **self.batch.counts,
            **self.scores.metrics(),
            **{
                f"rewards/{name}/frac_zero_std": compute_advantages(
                    [score if isinstance(score, float) else None for score in scores], self.group_size, "none"
                ).tied_share
                for name, scores in self.scores.by_reward.items()
            },
            "reward_std": self.advantages.reward_std,
            "frac_reward_zero_std": self.advantages.tied_share,
            **lengths,
            **episode_metrics(self.batch.attempts, self.completions),
            "completion_length": lengths["completions/mean_length"],
            "entropy": sum(completion.entropy for completion in self.completions) / tokens
            if tokens
            else None,
        }

    def samples(self) -> list[dict[str, Any]]:
        records = zip(sample_records(self.batch, self.scores), self.advantages.values, strict=True)
        return [
            {"group": index // self.group_size, **record, "advantage": advantage}
            for index, (record, advantage) in enumerate(records)
        ]
