import gc
import json
import signal
from functools import cache
from pathlib import Path

import families
import pytest
import tiny

from burnish.recipes import word_problems


@pytest.fixture(scope="session", autouse=True)
def ctrl_c():
    """A shell starts a background job with Ctrl-C ignored, and several tests press it."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Otherwise every full collection of garbage walks through all of torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of a tiny model of an architecture."""
    return cache(lambda kind="llama": tiny.save_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    """Gives the folder of a tiny checkpoint of one of `families.FAMILIES`."""
    return cache(lambda name: families.save(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def chatty_folder(tmp_path_factory):
    """The same, for a model whose turns are short and whose context is long."""

    def save(kind="llama"):
        longer = {"n_positions" if kind == "gpt2" else "max_position_embeddings": 2048}
        return tiny.save_model(tmp_path_factory.mktemp(kind), kind, eos_token_id=tiny.MANY_STOPS, **longer)

    return cache(save)


@pytest.fixture
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference data and logs are not beside this checkout")
    return folder


@pytest.fixture
def settings(model_folder, tmp_path):
    """A small run that has something to learn: the reward is the share of vowels."""

    def vowels(completion):
        return sum(letter in "aeiou" for letter in completion) / max(len(completion), 1)

    return {
        "model": model_folder(),
        "data": {"train": word_problems.train()[:10]},
        "output": tmp_path / "run",
        "device": "cpu",
        "steps": 4,
        "lora": {"rank": 4},
        "optimizer": {"lr": 1e-2},
        "prompts_per_step": 2,
        "group_size": 4,
        "max_new_tokens": 8,
        "rewards": [vowels],
    }


@pytest.fixture
def supervised(model_folder, tmp_path):
    """A small SFT run, on pairs that DPO can take too."""
    return {
        "method": "sft",
        "model": model_folder(),
        "data": {"train": tiny.pairs(word_problems.train()[:12])},
        "output": tmp_path / "run",
        "device": "cpu",
        "steps": 4,
        "lora": {"rank": 4},
        "optimizer": {"lr": 1e-2},
        "batch_size": 4,
        "max_new_tokens": 4,  # of answers to held-out rows, which a random model never ends
    }


@pytest.fixture
def read_log(tmp_path):
    def read(name="metrics.jsonl", run="run"):
        return [json.loads(line) for line in (tmp_path / run / name).read_text().splitlines()]

    return read
