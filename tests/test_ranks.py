"""Real ranks, over gloo on loopback, against one process."""

import json
import time

import jobs
import pytest
import tiny
import torch
import yaml
from processes import Python, torchrun
from safetensors.torch import load_file

import burnish
from burnish.model.splitting import share_groups, share_sequences
from burnish.model.tree import tree_size

SPARSE = {"beta": 0, "rewards": [f"{jobs.__file__}:one_stands_out"], "group_size": 2, "prompts_per_step": 2}
EPISODES = {
    "environment": {"use": f"{jobs.__file__}:Echo", "max_turns": 2},
    "max_new_tokens": 30,
    "top_k": 50,
}
CASES = {  # method, architecture, and settings. A small budget gives ranks unequal numbers of micro-batches
    "grpo": ("grpo", "llama", {"updates_per_rollout": 2}),
    "grpo-idle": ("grpo", "llama", SPARSE),
    "grpo-episodes": ("grpo", "chatty", EPISODES),
    "dpo": ("dpo", "llama", {}),
    "sft-quantised": ("sft", "llama", {"quantize": "nf4"}),
    "sft-idle": ("sft", "llama", {"batch_size": 1}),
    "grpo-sharded": ("grpo", "llama", {"lora": None, "engine": {"tokens_per_pass": 40}}),
    "grpo-sharded-idle": ("grpo", "phi", SPARSE | {"lora": None}),
    "dpo-sharded": ("dpo", "gpt2", {"lora": None, "engine": {"tokens_per_pass": 1, "checkpointing": True}}),
    "sft-sharded-plain": ("sft", "lfm2", {"lora": None, "batch_size": 4, "engine": {"fast": False}}),
    "grpo-sharded-hybrid": ("grpo", "qwen3_5_text", {"lora": None, "engine": {"tokens_per_pass": 40}}),
}


@pytest.fixture(scope="module")
def spread(tmp_path_factory, model_folder, chatty_folder, family_folder):
    """Each case is trained for 2 steps on three ranks, and resumed for 2 more on two.

    Those two are new interpreters, as a user's are, so that each has its own order for a set.
    """
    folder, configs = tmp_path_factory.mktemp("ranks"), {}
    for name, (method, kind, changes) in CASES.items():
        save = family_folder if name.endswith("hybrid") else model_folder
        configs[name] = jobs.job(
            method, chatty_folder() if kind == "chatty" else save(kind), folder / name, **changes
        )
    configs["bf16"] = jobs.job("grpo", model_folder(), folder / "bf16", lora=None, dtype="bfloat16")
    for name, lora in (("fp16", {"rank": 4}), ("fp16-sharded", None)):  # only the rank with the row overflows
        changes = {"lora": lora, "dtype": "float16", "batch_size": 1, "loss": f"{jobs.__file__}:steep"}
        configs[name] = jobs.job("sft", model_folder(), folder / name, **changes)
    burnish.train(configs["grpo-sharded"], steps=1)  # and this one begins in one process
    for ranks, steps in ((3, 2), (2, 4)):
        (folder / "jobs.json").write_text(
            json.dumps([config | {"steps": steps} for config in configs.values()])
        )
        shown = torchrun(ranks, jobs.__file__, folder / "jobs.json", forked=ranks == 3)
    return folder, configs, shown


def weights(run):
    (path,) = (run / "final").glob("*.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", CASES)
def test_ranks_match_one_process_across_a_change_in_their_number(spread, tmp_path, name):
    folder, configs, _ = spread
    alone = burnish.train(configs[name], output=tmp_path / "alone").output
    theirs, ours = jobs.outcome(folder / name), jobs.outcome(alone)
    assert lines(folder / name / "samples.jsonl") == lines(alone / "samples.jsonl")
    for found, expected in zip(theirs["metrics"], ours["metrics"], strict=True):
        if name == "grpo-sharded" and found["step"] == 1:  # it ended there once, with an evaluation
            found = {key: found[key] for key in expected}
        assert found == pytest.approx(expected, rel=1e-3, abs=2e-5)
    assert any(record["grad_norm"] for record in ours["metrics"])
    assert tiny.relative_error(weights(folder / name), weights(alone)) < 1e-5

    # One process carries on from what the ranks saved, with their optimizer's state.
    results = [burnish.train(configs[name], output=run, steps=6).output for run in (folder / name, alone)]
    assert tiny.relative_error(*map(weights, results)) < 1e-5


@pytest.mark.parametrize("name", ["fp16", "fp16-sharded"])
def test_ranks_lower_the_loss_scale_together(spread, tmp_path, name):
    folder, configs, _ = spread
    alone = burnish.train(configs[name], output=tmp_path / "alone", dtype="float32").output
    found, expected = (lines(run / "metrics.jsonl") for run in (folder / name, alone))
    assert [r["grad_norm"] for r in found] == pytest.approx([r["grad_norm"] for r in expected], rel=0.02)
    assert found[0]["overflow_retries"] > found[2]["overflow_retries"]  # the resumed ranks had the scale


def test_shards_are_not_gathered_for_answers_that_are_only_shown(spread):
    before = {
        name: json.loads((spread[0] / name / "eval.json").read_text())["before"]
        for name in ("dpo", "dpo-sharded")
    }
    assert "answers" in before["dpo"] and "answers" not in before["dpo-sharded"]


def test_only_the_first_rank_speaks_and_shards_are_what_is_saved(spread):
    folder, configs, shown = spread
    assert shown.count("step 4/4") == len(configs) and "sharded over 2 ranks" in shown
    names = {path.name for path in (folder / "bf16/checkpoint-4").glob("*.safetensors")}
    assert names == {"model.safetensors", *(f"optimizer-0000{rank}-of-00002.safetensors" for rank in (0, 1))}
    records = lines(folder / "bf16/metrics.jsonl")
    assert records[0]["kl"] == 0 < records[-1]["kl"] and weights(folder / "bf16").dtype == torch.float32
    assert all(record["sampling/sampling_logp_difference/mean"] < 0.03 for record in records)


@pytest.mark.parametrize(
    ("kind", "lora", "statuses", "message", "saved"),
    [
        ("nonsense", None, [2, 2], "On rank 1: The reward 'trouble' returned 1 value", 2),
        ("SIGTERM", {}, [130, 143], "", 2),
        ("SIGKILL", {}, [1, -9], "error: Rank 1 has been silent", None),
    ],
)
def test_one_ranks_failure_ends_the_others_promptly(
    model_folder, tmp_path, kind, lora, statuses, message, saved
):
    """They are started as on two hosts, where no launcher ends one when the other fails."""
    rewards = [{"use": f"{jobs.__file__}:trouble", "kind": kind}]
    config = jobs.job("grpo", model_folder(), tmp_path / "run", rewards=rewards, lora=lora, eval_every=None)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config | {"engine": {"matmul": "torch"}}))
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(tiny.free_port()),
        "OMP_NUM_THREADS": "1",
    }
    program = (
        "from burnish.cli.main import main; from burnish.training import cluster; cluster._SILENCE = 8; "
        "main()"
    )
    started = time.monotonic()
    ranks = [Python("-c", program, "train", tmp_path / "job.yaml", env=shared | {"RANK": n}) for n in "01"]
    results = [rank.result(timeout=180) for rank in ranks]
    errors = [result.stderr for result in results]
    assert [result.returncode for result in results] == statuses and time.monotonic() - started < 190, errors
    assert message in errors[0] and "Traceback" not in errors[0]
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == [f"checkpoint-{saved}"] * bool(
        saved
    )


def test_work_is_shared_by_tokens():
    lengths = [400, 10, 10, 10, 200, 200, 30, 140]
    sequences = [
        burnish.TokenSequence((index,) * (length + 1), (length,)) for index, length in enumerate(lengths)
    ]
    for shares in (share_sequences(sequences, 2), share_groups([[sequence] for sequence in sequences], 2)):
        assert sorted(index for share in shares for index in share) == list(range(8))
        assert all(abs(tree_size([sequences[index] for index in share]) - 500) <= 70 for share in shares)
