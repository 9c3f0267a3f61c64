"""Training gives the numbers that the release 85f0e3d gave."""

import json

import pinned
import pytest


@pytest.mark.parametrize("name", pinned.RUNS)
def test_losses_gradient_norms_and_sampled_ids_are_the_stored_ones(tmp_path, name):
    found, expected = pinned.measure(name, tmp_path), json.loads(pinned.STORED.read_text())[name]
    assert found["sampled"] == expected["sampled"]
    assert found["steps"] == [pytest.approx(step, rel=2e-4, abs=2e-6) for step in expected["steps"]]
