"""Sampled completions and their scores as JSON, for a checkpoint. Their rows are read from the data again."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from burnish.core.sequences import Trajectory
from burnish.data.prompts import Prompt
from burnish.data.replies import Delimiters
from burnish.envs.episode import Episode
from burnish.methods.collector import Share
from burnish.rewards.base import Batch, Completion, Failure, Graded, Score, TrainerState
from burnish.rewards.judge_api import Declined


def stored_share(share: Share) -> dict[str, Any]:
    batch, scores = share.batch, share.scores
    return {
        "trajectories": list(map(asdict, share.trajectories)),
        "completions": [
            {"generated": c.generated, "prefill": c.prefill}
            | ({"episode": c.episode.outcome(), "prompt": c.row.prompt} if c.episode else {})
            for c in batch.completions
        ],
        "state": asdict(batch.state),
        "reported": {"metrics": batch.metrics, "extras": batch.extras, "counts": batch.counts},
        "seconds": share.seconds,
        "scores": scores and {name: list(map(_stored_score, values)) for name, values in scores.items()},
    }


def read_share(stored: dict[str, Any], prompts: Iterator[Prompt], delimiters: Delimiters) -> Share:
    """It takes as many of the `prompts` as it has completions."""
    trajectories = list(map(_trajectory, stored["trajectories"]))
    completions = [
        Completion(
            replace(prompt.row, prompt=own.get("prompt", prompt.row.prompt)),
            own["generated"],
            trajectory.tokens,
            trajectory.finished,
            own["prefill"],
            Episode.of_outcome(own["episode"]) if "episode" in own else None,
            delimiters,
        )
        for own, trajectory, prompt in zip(stored["completions"], trajectories, prompts, strict=False)
    ]
    scores = stored["scores"] and {name: list(map(_score, own)) for name, own in stored["scores"].items()}
    batch = Batch(completions, TrainerState(**stored["state"]), **stored["reported"])
    return Share(trajectories, batch, stored["seconds"], scores)


def _trajectory(stored: dict[str, Any]) -> Trajectory:
    return replace(
        Trajectory(**stored),
        prompt_tokens=tuple(stored["prompt_tokens"]),
        candidates=[np.array(ids, np.int32) for ids in stored["candidates"]],
        observations={int(count): tuple(ids) for count, ids in stored["observations"].items()},
    )


def _stored_score(score: Score) -> Any:
    if isinstance(score, Failure):
        return {"declined" if isinstance(score, Declined) else "failed": score.reason}
    return {"value": float(score), "parts": dict(score.parts)} if isinstance(score, Graded) else score


def _score(stored: Any) -> Score:
    if not isinstance(stored, dict):
        return None if stored is None else float(stored)
    if "value" in stored:
        return Graded(stored["value"], {name: tuple(ratio) for name, ratio in stored["parts"].items()})
    return Declined(stored["declined"]) if "declined" in stored else Failure(stored["failed"])
