"""Plots held-out accuracy against steps and against wall time, from a file that `run.py --save` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from measure import held_out_accuracy
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    start = 0, 0.0, held_out_accuracy(None, WORKLOADS["quickstart"].max_new_tokens)
    curves: dict[str, list[list[tuple[int, float, float]]]] = {}
    for record in json.loads(options.results.read_text()):
        if "curve" in record:
            curves.setdefault(record["trainer"], []).append([start, *record["curve"]])

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for (trainer, runs), colour in zip(curves.items(), ("#c2571a", "#3a6ea5"), strict=False):
        points = np.array(runs)  # [seeds, marks, 3]
        for column, panel in enumerate(axes):
            panel.plot(points[..., column].T, points[..., 2].T, color=colour, alpha=0.35, linewidth=1)
            panel.plot(
                *points.mean(0).T[[column, 2]], "o-", color=colour, label=f"{trainer}, mean of {len(runs)}"
            )
        for mark in points.transpose(1, 0, 2):
            print(f"{trainer}, step {mark[0, 0]:.0f}, {mark[:, 1].mean():.0f} s: {mark[:, 2].tolist()}")
    for panel, label in zip(axes, ("Steps", "Wall time (s)"), strict=True):
        panel.set(xlabel=label, ylim=(0, 1))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("Held-out greedy accuracy")
    axes[1].legend(loc="lower right", frameon=False)
    figure.savefig(options.image, dpi=130)


if __name__ == "__main__":
    main()
