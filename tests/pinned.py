"""Short runs whose numbers are stored in pinned.json, so that a change of design cannot change a result.

It uses the public API alone. Write the file again only for a change that is meant to alter training:

python tests/pinned.py
"""

import json
import tempfile
from pathlib import Path

import burnish

HERE = Path(__file__).parent
STORED = HERE / "pinned.json"
KEYS = ("loss", "grad_norm", "kl", "entropy", "clip_ratio/region_mean", "rewards/margins", "eval_loss")

_GRPO = {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6}
_REUSED = _GRPO | {"updates_per_rollout": 2, "clip_low": 0.01, "beta": 0.1}
RUNS = {
    "grpo": _GRPO,
    "grpo, reused rollouts": _REUSED | {"loss": "grpo", "temperature": 0.8, "top_k": 50},
    "grpo, all weights": _REUSED | {"loss": "dr_grpo", "ratio": "sequence", "lora": None},
    "cispo": _REUSED | {"loss": "cispo", "clip_high": 1.01, "scale_rewards": "batch"},
    "environment": _GRPO | {"environment": {"use": f"{__file__}:Echo", "max_turns": 3}, "max_new_tokens": 40},
    "dpo": {"method": "dpo", "batch_size": 3, "sft_weight": 0.2, "label_smoothing": 0.1},
    "ipo, all weights": {"method": "dpo", "batch_size": 3, "loss": "ipo", "lora": None},
    "sft": {"method": "sft", "batch_size": 3},
    "sft, all weights": {"method": "sft", "batch_size": 3, "lora": None, "engine": {"tokens_per_pass": 64}},
}


class Echo:
    def reset(self, seed):
        return f"Task {seed % 100}."

    def step(self, action):
        return f"That was {len(action)} long.", len(action) / 10, False


def measure(name, folder):
    """Each step's numbers, and the ids of every completion in the order that they were scored."""
    sampled = []

    def digits(completion_ids):
        sampled.extend(" ".join(map(str, ids)) for ids in completion_ids)
        return [sum(ids) % 7 / 6 for ids in completion_ids]

    settings = {
        "model": _with_many_stops(folder / "model"),
        "data": {"train": HERE / "formats/1/rows.jsonl", "eval_split": 2},
        "output": folder / "run",
        "device": "cpu",
        "display": "none",
        "steps": 4,
        "eval_every": 2,
        "lora": {"rank": 4},
        # With so large an eps, a gradient that is all but 0 cannot turn rounding into a whole step.
        "optimizer": {"lr": 3e-3, "eps": 1e-3},
    } | RUNS[name]
    run = burnish.train(settings | ({} if "method" in settings else {"rewards": [digits]})).output
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {"steps": [{key: r[key] for key in KEYS if key in r} for r in records], "sampled": sampled}


def _with_many_stops(folder):
    """The stored tiny model, made to end a turn every few tokens."""
    folder.mkdir()
    for path in (HERE / "formats/1/model").iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(280, 320)]}))
    return folder


if __name__ == "__main__":
    results = {}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = measure(name, Path(folder))
    STORED.write_text(json.dumps(results, indent=1) + "\n")
