import csv
import json

import pytest

from burnish.config.schema import OptimizerConfig
from burnish.learner.schedule import rate_factor


def factors(total, **settings):
    return [rate_factor(OptimizerConfig(**settings), step, total) for step in range(1, total + 1)]


def test_shapes_with_warm_up_and_a_floor():
    assert factors(4, schedule="linear") == [1, 0.75, 0.5, 0.25]
    assert factors(4, schedule="linear", warmup=2, min_lr_ratio=0.5) == [0, 0.5, 1, 0.75]
    assert factors(4, schedule="cosine", warmup=0.3, min_lr_ratio=0.2) == pytest.approx([0, 0.5, 1, 0.6])
    assert factors(4, schedule="constant", warmup=2) == [0, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("log", "rows", "total", "peak", "settings"),
    [
        ("grpo-env.json", 75, 100, 5e-6, {"schedule": "cosine", "warmup": 10}),
        ("grpo-cosine.csv", 20, 20, 2e-6, {"schedule": "cosine", "warmup": 0.1, "min_lr_ratio": 0.1}),
        ("grpo-judge.json", 70, 70, 5e-5, {"schedule": "linear"}),
    ],
)
def test_the_reference_logs_rates_reproduce_bit_for_bit(shared, log, rows, total, peak, settings):
    text = (shared / "logs/reference" / log).read_text()
    history = (
        json.loads(text)["log_history"] if log.endswith("json") else list(csv.DictReader(text.splitlines()))
    )
    logged = [float(row["learning_rate"]) for row in history[:rows]]
    assert [peak * factor for factor in factors(total, **settings)[:rows]] == logged
