"""What `burnish eval` reports for SFT and DPO, from each side's evaluation of the same rows."""

from collections.abc import Sequence

import numpy as np

from burnish.methods.base import Evaluation
from burnish.results.intervals import Measure, paired_mean, paired_share, per_prompt, share_against_chance


def sft_measures(
    before: Evaluation, after: Evaluation, keys: Sequence[int]
) -> tuple[dict[str, Measure], list[str]]:
    def measure(name: str, sign: int) -> Measure:
        was, now = ([sign * row[name] for row in side.samples] for side in (before, after))
        return _per_token(keys, was, now, [row["tokens"] for row in after.samples])

    return {"loss": measure("log_prob", -1), "token accuracy": measure("hits", 1)}, []


def dpo_measures(after: Evaluation, beta: float, keys: Sequence[int]) -> tuple[dict[str, Measure], list[str]]:
    # [pairs, 2] each: the chosen reply, then the rejected one.
    now, start, tokens = (
        np.array([row[key] for row in after.samples]) for key in ("log_probs", "reference", "tokens")
    )
    margins = beta * np.subtract(*(now - start).T)
    likelier = (per_prompt(keys, _wins(np.subtract(*(side / tokens).T))) for side in (start, now))
    measures = {
        "accuracy": share_against_chance(per_prompt(keys, _wins(margins))),
        "margin": paired_mean([0.0] * len(set(keys)), per_prompt(keys, margins.tolist())),
        "chosen is likelier per token": paired_share(*likelier),
    }
    for side, name in enumerate(("chosen", "rejected")):
        columns = (values[:, side].tolist() for values in (start, now, tokens))
        measures[f"{name} log-prob per token"] = _per_token(keys, *columns)

    shorter = float(np.mean(_wins(tokens[:, 1] - tokens[:, 0])))
    notes = [
        "Accuracy is the share of pairs whose chosen reply gained on the rejected one. "
        f"Always picking the {'shorter' if shorter >= 0.5 else 'longer'} reply would score "
        f"{max(shorter, 1 - shorter):.3f}."
    ]
    if measures["chosen log-prob per token"].direction < 0:
        notes.append("The chosen replies became less likely too. Read some replies with `burnish chat`.")
    return measures, notes


def _per_token(keys: Sequence[int], before: list[float], after: list[float], tokens: list[float]) -> Measure:
    return paired_mean(*(per_prompt(keys, column, total=True) for column in (before, after, tokens)))


def _wins(margins: np.ndarray) -> list[float]:
    """A tie is half a win, so a model that has not moved scores as chance does."""
    return [0.5 + 0.5 * float(np.sign(margin)) for margin in margins]
