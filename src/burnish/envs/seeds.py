"""The rows of a run whose environment makes up its own tasks."""


def train() -> list[dict[str, int]]:
    return [{"seed": seed} for seed in range(1_000, 11_000)]


def held_out() -> list[dict[str, int]]:
    return [{"seed": seed} for seed in range(1_000)]
