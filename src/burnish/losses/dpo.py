"""DPO's losses. Each tensor has a value for each pair, and so has each result.

`chosen` and `rejected` are the replies' summed log-probabilities, and `ref_` marks the starting policy's.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def sigmoid(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    beta: float,
    label_smoothing: float,
) -> Tensor:
    return _logistic(beta * ((chosen - ref_chosen) - (rejected - ref_rejected)), label_smoothing)


def sigmoid_norm(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    chosen_length: Tensor,
    rejected_length: Tensor,
    beta: float,
    label_smoothing: float,
) -> Tensor:
    margin = beta * ((chosen - ref_chosen) / chosen_length - (rejected - ref_rejected) / rejected_length)
    return _logistic(margin, label_smoothing)


def robust(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    beta: float,
    label_smoothing: float,
) -> Tensor:
    """Unbiased if that share of the labels is flipped."""
    margin, noise = beta * ((chosen - ref_chosen) - (rejected - ref_rejected)), label_smoothing
    return (noise * F.logsigmoid(-margin) - (1 - noise) * F.logsigmoid(margin)) / (1 - 2 * noise)


def hinge(chosen: Tensor, rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float) -> Tensor:
    return (1 - beta * ((chosen - ref_chosen) - (rejected - ref_rejected))).relu()


def ipo(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    chosen_length: Tensor,
    rejected_length: Tensor,
    beta: float,
) -> Tensor:
    gap = (chosen - ref_chosen) / chosen_length - (rejected - ref_rejected) / rejected_length
    return (gap - 1 / (2 * beta)).square()


def exo_pair(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    beta: float,
    label_smoothing: float,
) -> Tensor:
    """The KL from the policy's preference to the smoothed label."""
    margin = beta * ((chosen - ref_chosen) - (rejected - ref_rejected))
    sides = (margin, 1 - label_smoothing), (-margin, label_smoothing)
    return torch.add(*(z.sigmoid() * (F.logsigmoid(z) - math.log(label)) for z, label in sides))


def udpo(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    beta: float,
    label_smoothing: float,
) -> Tensor:
    margin = beta * ((chosen - ref_chosen) - (rejected - ref_rejected))
    odds = margin.new_tensor(label_smoothing / (1 - label_smoothing))
    likelihood = torch.logaddexp(F.logsigmoid(margin), odds.log() + F.logsigmoid(-margin))
    return -(1 + odds.sqrt()) / (1 - odds.sqrt()) * likelihood


def discopop(
    chosen: Tensor, rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float, tau: float = 0.05
) -> Tensor:
    """It goes over from the logistic loss to the exponential one as the margin passes 0."""
    margin = beta * ((chosen - ref_chosen) - (rejected - ref_rejected))
    return torch.lerp(-F.logsigmoid(margin), (-margin).exp(), (margin / tau).sigmoid())


def nca_pair(
    chosen: Tensor, rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float
) -> Tensor:
    good, bad = beta * (chosen - ref_chosen), beta * (rejected - ref_rejected)
    return F.softplus(-good) + (F.softplus(good) + F.softplus(bad)) / 2


def bco_pair(
    chosen: Tensor, rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float
) -> Tensor:
    return F.softplus(-beta * (chosen - ref_chosen)) + F.softplus(beta * (rejected - ref_rejected))


def sppo_hard(
    chosen: Tensor, rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float
) -> Tensor:
    return (chosen - ref_chosen - 0.5 / beta).square() + (rejected - ref_rejected + 0.5 / beta).square()


def apo_zero(
    chosen: Tensor, rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float
) -> Tensor:
    return (beta * (ref_chosen - chosen)).sigmoid() + (beta * (rejected - ref_rejected)).sigmoid()


def apo_down(
    chosen: Tensor, rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float
) -> Tensor:
    good, bad = beta * (chosen - ref_chosen), beta * (rejected - ref_rejected)
    return good.sigmoid() + (bad - good).sigmoid()


def aot(chosen: Tensor, rejected: Tensor, rival_gap: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """`rival_gap` is the starting policy's gap that has the same rank in the batch as this pair's has now."""
    return _logistic(beta * (chosen - rejected - rival_gap), label_smoothing)


def aot_unpaired(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    rival_chosen: Tensor,
    rival_rejected: Tensor,
    beta: float,
    label_smoothing: float,
) -> Tensor:
    """Each reply's gain is set against the gain of the same rank on the other side, which is its rival.

    The two are in different pairs, so each such loss is computed twice, for the gradient of either reply.
    """
    good = _logistic(beta * (chosen - ref_chosen - rival_rejected), label_smoothing)
    bad = _logistic(beta * (rival_chosen - rejected + ref_rejected), label_smoothing)
    return good + bad - bad.detach()


def rivals(logprobs: Tensor, reference: Tensor) -> dict[str, Tensor]:
    """What the aot losses need to know of the other pairs. Both arguments are [pairs, 2]."""

    def of_same_rank(own: Tensor, others: Tensor) -> Tensor:
        return others.sort().values[own.argsort(stable=True).argsort()]

    good, bad = (logprobs - reference).T
    return {
        "rival_gap": of_same_rank(torch.sub(*logprobs.T), torch.sub(*reference.T)),
        "rival_rejected": of_same_rank(good, bad),
        "rival_chosen": of_same_rank(bad, good),
    }


def sft(chosen: Tensor, mean_chosen_length: Tensor) -> Tensor:
    """Its mean over the pairs is SFT's loss on the chosen replies."""
    return -chosen / mean_chosen_length


def _logistic(margin: Tensor, label_smoothing: float) -> Tensor:
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)
