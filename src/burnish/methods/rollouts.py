"""A batch of sampled and scored completions, and what is logged about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from burnish.core.metrics import Metrics
from burnish.core.sequences import Trajectory
from burnish.data.prompts import Prompt
from burnish.data.template import Template
from burnish.losses.advantages import mean_spread, tied_share
from burnish.rewards.base import Batch, Completion
from burnish.rewards.suite import Scores


class Rollout(NamedTuple):
    """One completion or episode: as tokens to train on, and as text to score."""

    trajectory: Trajectory
    completion: Completion


def as_completion(prompt: Prompt, trajectory: Trajectory, template: Template) -> Completion:
    """A trajectory as rewards see it. The text is for rewards and people; training keeps the ids."""
    words = trajectory.tokens[: len(trajectory.tokens) - trajectory.finished]
    text = template.text(words, prompt.ids if prompt.prefill else ())
    return Completion(
        prompt.row, text, trajectory.tokens, trajectory.finished, prompt.prefill, None, template.delimiters
    )


@dataclass(frozen=True)
class ScoredRollouts:
    """Everything is listed per completion, group after group."""

    trajectories: list[Trajectory]
    batch: Batch
    scores: Scores
    group_size: int
    seconds: Metrics

    @property
    def tokens(self) -> int:
        """As TRL counts them: a prompt counts once for each of its completions."""
        return sum(len(each.prompt_tokens) + len(each.tokens) for each in self.trajectories)

    def length_metrics(self) -> Metrics:
        """An episode that could not start has no length."""
        lengths = [len(each.tokens) for each in self.trajectories if each.tokens]
        finished = [len(each.tokens) for each in self.trajectories if each.finished]
        metrics: Metrics = {"completions/clipped_ratio": 1 - len(finished) / len(lengths) if lengths else 0.0}
        for name, values in (("length", lengths or [0]), ("terminated_length", finished or [0])):
            metrics[f"completions/mean_{name}"] = fmean(values)
            metrics[f"completions/min_{name}"] = min(values)
            metrics[f"completions/max_{name}"] = max(values)
        return metrics | _episode_metrics(self.batch.completions, self.trajectories)

    def training_metrics(self) -> Metrics:
        lengths, tokens = self.length_metrics(), sum(len(each.tokens) for each in self.trajectories)
        return {
            **{name: fmean(values) for name, values in self.batch.metrics.items()},
            **self.batch.counts,
            **self.scores.metrics(),
            **{
                f"rewards/{name}/frac_zero_std": tied_share(
                    [score if isinstance(score, float) else None for score in scores], self.group_size
                )
                for name, scores in self.scores.by_reward.items()
            },
            "reward_std": mean_spread(self.scores.totals, self.group_size),
            "frac_reward_zero_std": tied_share(self.scores.totals, self.group_size),
            **lengths,
            "completion_length": lengths["completions/mean_length"],
            "entropy": sum(each.entropy for each in self.trajectories) / tokens if tokens else None,
            **self.seconds,
        }

    def answers(self, column: str) -> list[dict[str, Any]]:
        """The records of held-out rows, with the reference that is in their `column`."""
        rows = (completion.row for completion in self.batch.completions)
        return [
            {"place": row.place, "reference": row.columns.get(column)} | record
            for row, record in zip(rows, self.records(), strict=True)
        ]

    def records(self) -> list[dict[str, Any]]:
        """Each completion with its scores, as it is stored."""
        batch, scores = self.batch, self.scores
        return [
            {
                "prompt": completion.row.prompt,
                "completion": completion.text,
                "finished": completion.finished,
                "tokens": len(completion.ids),
                "reward": scores.totals[index],
                "rewards": {
                    name: values[index] if isinstance(values[index], float) else None
                    for name, values in scores.by_reward.items()
                },
            }
            | (
                {"transcript": episode.transcript, "failure": episode.failure}
                if (episode := completion.episode)
                else {}
            )
            | (
                {"extra": {name: values[index] for name, values in batch.extras.items()}}
                if batch.extras
                else {}
            )
            for index, completion in enumerate(batch.completions)
        ]


def _episode_metrics(
    completions: Sequence[Completion], trajectories: Sequence[Trajectory]
) -> dict[str, float]:
    episodes = [completion.episode for completion in completions if completion.episode]
    if not episodes:
        return {}
    metrics = {
        "episodes/failures": float(sum(bool(episode.failure) for episode in episodes)),
        "episodes/mean_turns": fmean(episode.turns for episode in episodes),
        "episodes/out_of_turns": fmean(episode.is_out_of_turns for episode in episodes),
        "episodes/observation_tokens": fmean(t.length - len(t.tokens) for t in trajectories),
    }
    if toolboxes := [episode.toolbox for episode in episodes if episode.toolbox]:
        calls = sum(toolbox.calls for toolbox in toolboxes)
        metrics["tools/call_frequency"] = calls / len(episodes)
        metrics["tools/failure_frequency"] = sum(toolbox.errors for toolbox in toolboxes) / max(calls, 1)
    return metrics
