"""A loss of one's own: SimPO (arXiv 2405.14734), which learns from pairs without a reference model."""

import sys

import torch.nn.functional as F

import burnish

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [
    {"prompt": f"What is {a} + {b}?", "chosen": f"It is {a + b}.", "rejected": "That is a good question."}
    for a in range(2, 8)
    for b in range(2, 8)
]


def simpo(chosen, rejected, chosen_length, rejected_length, beta, margin):
    """Each tensor has a value for each pair. It declares no reference, so training computes none."""
    gap = chosen / chosen_length - rejected / rejected_length
    return -F.logsigmoid(beta * gap - margin)


result = burnish.train(
    {"method": "dpo", "model": MODEL, "data": {"train": PAIRS, "eval_split": 4}},
    output="runs/custom-loss",
    loss={"use": simpo, "margin": 1.0},  # `margin` is its own option, and `beta` is the run's setting
    beta=2.0,
    batch_size=4,
    steps=6,
    optimizer={"lr": 3e-4},
)
print(f"Held-out loss: {result.before['loss']:.3f} before, {result.after['loss']:.3f} after")
