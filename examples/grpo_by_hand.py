"""GRPO as a loop of one's own. It teaches a model to be brief, and gives the weights of burnish.train."""

import statistics
import sys

import numpy as np

import burnish

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = ["a violin", "a glacier", "a compass", "an owl", "a bridge", "a lemon", "a comet", "a map"]
PROMPTS = [f"In a few words, what is {thing}?" for thing in THINGS]


def advantages(rewards):
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + 1e-4) for reward in rewards]


def clipped(logprobs, old_logprobs, advantage):
    ratio = (logprobs - old_logprobs).exp()
    return -(ratio * advantage).minimum(ratio.clamp(0.8, 1.2) * advantage)


with burnish.Learner(MODEL, steps=8, lora={"rank": 16}, optimizer={"lr": 1e-3}) as learner:
    for epoch in range(2):
        order = np.random.default_rng([0, epoch]).permutation(len(PROMPTS))  # as burnish.train shuffles
        for rows in order.reshape(-1, 2):
            groups = learner.sample([PROMPTS[row] for row in rows], n=4, max_new_tokens=24)
            rewards = [[-len(trajectory.text) for trajectory in group] for group in groups]
            advantage = [value for group in rewards for value in advantages(group)]
            trajectories = [trajectory for group in groups for trajectory in group]
            learner.forward_backward(trajectories, clipped, advantage=advantage)
            learner.step()
            print(f"step {learner.version}: reward {np.mean(rewards):.1f}")
    print("The adapter is in", learner.save("runs/grpo-by-hand"))
