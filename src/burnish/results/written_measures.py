"""What `burnish eval` reports for SFT and DPO, from each side's evaluation of the same rows."""

import numpy as np

from burnish.methods.base import Evaluation
from burnish.results.intervals import Measure, paired_mean, paired_share, share_against_chance


def sft_measures(before: Evaluation, after: Evaluation) -> tuple[dict[str, Measure], list[str]]:
    tokens = [row["tokens"] for row in after.samples]
    losses = [[-row["log_prob"] for row in side.samples] for side in (before, after)]
    hits = [[row["hits"] for row in side.samples] for side in (before, after)]
    return {
        "loss": paired_mean(losses[0], losses[1], tokens),
        "token accuracy": paired_mean(hits[0], hits[1], tokens),
    }, []


def dpo_measures(after: Evaluation, beta: float) -> tuple[dict[str, Measure], list[str]]:
    # [pairs, 2] each: the chosen reply, then the rejected one.
    now, start, tokens = (
        np.array([row[key] for row in after.samples]) for key in ("log_probs", "reference", "tokens")
    )
    margins = beta * np.subtract(*(now - start).T)
    measures = {
        "accuracy": share_against_chance(_wins(margins)),
        "margin": paired_mean([0.0] * len(margins), margins.tolist()),
        "chosen is likelier per token": paired_share(
            *(_wins(np.subtract(*(s / tokens).T)) for s in (start, now))
        ),
    }
    for side, name in enumerate(("chosen", "rejected")):
        columns = (values[:, side].tolist() for values in (start, now, tokens))
        measures[f"{name} log-prob per token"] = paired_mean(*columns)

    shorter = float(np.mean(_wins(tokens[:, 1] - tokens[:, 0])))
    notes = [
        "Accuracy is the share of pairs whose chosen reply gained on the rejected one. "
        f"Always picking the {'shorter' if shorter >= 0.5 else 'longer'} reply would score "
        f"{max(shorter, 1 - shorter):.3f}."
    ]
    if measures["chosen log-prob per token"].direction < 0:
        notes.append("The chosen replies became less likely too. Read some replies with `burnish chat`.")
    return measures, notes


def _wins(margins: np.ndarray) -> list[float]:
    """A tie is half a win, so a model that has not moved scores as chance does."""
    return [0.5 + 0.5 * float(np.sign(margin)) for margin in margins]
