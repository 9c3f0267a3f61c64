"""Whole runs through `burnish.train`."""

import csv
import json
import math
import statistics
from dataclasses import dataclass

import pytest
import tiny
import torch
import transformers
import yaml
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

import burnish
from burnish.learner.objective import Objective
from burnish.learner.optimizer import Optimizer
from burnish.learner.token_learner import TokenLearner
from burnish.recipes import word_problems


@pytest.fixture
def trained(monkeypatch):
    """The policy that took each step."""
    policies, step = [], TokenLearner.step
    monkeypatch.setattr(TokenLearner, "step", lambda self: policies.append(self.policy) or step(self))
    return policies


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"dtype": "bfloat16"}),
        ("gpt2", {"lora": None, "top_k": 100, "updates_per_rollout": 2, "beta": 0.01}),
        ("lfm2", {"engine": {"fast": False}}),
    ],
    ids=["lora", "bf16", "all-weights", "plain"],
)
def test_reward_rises(settings, model_folder, read_log, kind, changes):
    def low_ids(completion, completion_ids):
        return statistics.fmean(5 <= token < 21 for token in completion_ids)

    settings |= {"model": model_folder(kind), "rewards": [low_ids], "steps": 40, "group_size": 16}
    settings["max_wasted_steps"] = None  # this reward pays for never stopping
    settings["optimizer"] = {"lr": 0.03, "schedule": "constant"}
    burnish.train(settings | changes)
    rewards = [record["reward"] for record in read_log() if "reward" in record]
    assert statistics.fmean(rewards[-5:]) > 2 * statistics.fmean(rewards[:5]) > 0


def test_the_run_folder(settings, read_log):
    result = burnish.train(settings, beta=0.04, save_every=1, data={"eval": word_problems.held_out()[:3]})
    assert {path.name for path in result.output.iterdir()} == {
        "config.yaml", "metrics.jsonl", "samples.jsonl", "trainer_state.json", "step_metrics.csv",
        "eval.json", "report.html", "checkpoint-3", "checkpoint-4", "final",
    }  # fmt: skip
    records, samples = read_log(), read_log("samples.jsonl")
    assert [(record["step"], record["epoch"]) for record in records] == [
        (1, 0.2),
        (2, 0.4),
        (3, 0.6),
        (4, 0.8),
    ]
    assert records[0]["kl"] == 0 < records[-1]["kl"]
    assert all(record["sampling/sampling_logp_difference/max"] < 1e-4 for record in records)
    assert records[0]["gpu_mem_alloc_mb"] is None
    assert records[0]["memory_peak_mb"] > 100
    for record in records:
        own = [sample for sample in samples if sample["step"] == record["step"]]
        assert len(own) == 8
        assert record["reward"] == pytest.approx(statistics.fmean(s["rewards"]["vowels"] for s in own))
        assert sum(sample["advantage"] for sample in own) == pytest.approx(0, abs=1e-9)

    state = transformers.TrainerState.load_from_json(result.output / "trainer_state.json")
    assert (state.global_step, state.num_input_tokens_seen) == (4, records[-1]["num_tokens"])
    assert [row["reward"] for row in state.log_history] == [record["reward"] for record in records]
    table = list(csv.DictReader((result.output / "step_metrics.csv").read_text().splitlines()))
    assert [float(row["rewards/vowels"]) for row in table] == [record["reward"] for record in records]
    run = yaml.safe_load((result.output / "config.yaml").read_text())["run"]
    assert (run["format"], run["path"], run["stop_ids"]) == (1, "fast", [tiny.EOS, tiny.END])
    assert result.before["reward"] != result.after["reward"]


def test_every_column_of_the_reference_logs_is_written(settings, read_log, shared):
    result = burnish.train(settings, beta=0.04, steps=1)
    state = json.loads((result.output / "trainer_state.json").read_text())
    for name in ("grpo-judge", "grpo-env"):
        theirs = json.loads((shared / f"logs/reference/{name}.json").read_text())
        assert state.keys() == theirs.keys()
        keys = {key for row in theirs["log_history"] for key in row}
        renamed = {
            f"rewards/vowels/{key.split('/')[2]}" if key.startswith("rewards/") else key for key in keys
        }
        assert renamed <= state["log_history"][0].keys()
    ours, theirs = (
        [name for name in path.read_text().splitlines()[0].split(",") if not name.startswith("rewards/")]
        for path in (result.output / "step_metrics.csv", shared / "logs/reference/grpo-cosine.csv")
    )
    assert ours == theirs


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "full"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_final_loads_in_plain_peft_and_transformers(settings, model_folder, trained, kind, lora):
    result = burnish.train(settings, model=model_folder(kind), lora=lora)
    ids = transformers.AutoTokenizer.from_pretrained(result.final)("Ana has 3 apples and gets 4")["input_ids"]
    expected = trained[-1].score([burnish.TokenSequence(tuple(ids), range(1, len(ids)))], 1.0).logprobs

    def log_probs(model):
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    loader = AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    for folder in (result.final, result.output / "checkpoint-4"):
        torch.testing.assert_close(log_probs(loader.from_pretrained(folder)), expected)
    start = transformers.AutoModelForCausalLM.from_pretrained(model_folder(kind))
    assert (log_probs(start) - expected).abs().max() > 0.01
    assert transformers.GenerationConfig.from_pretrained(result.final).eos_token_id == [tiny.EOS, tiny.END]


def test_updates_far_below_the_spacing_of_bf16_add_up(model_folder):
    weight = tiny.policy(model_folder(), False, torch.bfloat16).weights.parameters["model.norm.weight"]
    optimizer = Optimizer({"weight": weight}, tiny.config().optimizer)
    weight.data.fill_(0.02)
    for _ in range(1000):
        weight.grad = torch.ones_like(weight)
        optimizer.step(1e-6)
    assert 0.02 - weight[0].item() == pytest.approx(1e-3, rel=0.01)


def test_frozen_bf16_weights_are_never_touched(settings, trained):
    burnish.train(settings, dtype="bfloat16", beta=0.1)
    start = load_file(f"{settings['model']}/model.safetensors")
    now = {
        name.replace(".base_layer", ""): p
        for name, p in trained[-1].model.get_base_model().named_parameters()
    }
    assert all(torch.equal(now[name], weights.bfloat16()) for name, weights in start.items())


@pytest.mark.parametrize("lora", [{}, None], ids=["goes-on", "merged"])
def test_a_run_can_start_from_an_adapter_with_that_as_its_reference(settings, read_log, tmp_path, lora):
    held_out = {"eval": word_problems.held_out()[:3]}
    first = burnish.train(settings, data=held_out)
    settings |= {"model": first.final, "output": tmp_path / "second", "lora": lora, "beta": 0.1}
    assert burnish.train(settings, data=held_out).before == first.after
    assert [record["kl"] > 0 for record in read_log(run="second")] == [False, True, True, True]
    with pytest.raises(burnish.InputError, match=r"lora\.rank is 8, but the adapter"):
        burnish.train(settings, lora={"rank": 8}, output=tmp_path / "third")


def test_the_seed_decides_everything_and_the_split_nothing(settings, read_log, tmp_path):
    def run(name, **changes):
        result = burnish.train(settings, output=tmp_path / name, **changes)
        weights = torch.cat(
            [w.flatten() for w in load_file(result.final / "adapter_model.safetensors").values()]
        )
        return [sample["completion"] for sample in read_log("samples.jsonl", name)], weights

    texts, weights = run("a")
    split_texts, split_weights = run("b", engine={"tokens_per_pass": 1, "decode_rows": 3})
    other_texts, other_weights = run("c", seed=1)
    assert split_texts == texts != other_texts
    assert (
        tiny.relative_error(split_weights, weights) < 1e-4 < 0.5 < tiny.relative_error(other_weights, weights)
    )


def test_log_every_averages_but_keeps_running_values(settings, read_log, tmp_path):
    burnish.train(settings)
    burnish.train(settings, log_every=3, output=tmp_path / "sparse")
    steps, (first, last) = read_log(), read_log(run="sparse")
    assert (first["step"], last["step"], first["grad_norm"]) == (3, 4, steps[2]["grad_norm"])
    assert first["reward"] == pytest.approx(statistics.fmean(step["reward"] for step in steps[:3]))


def test_a_reward_can_log_as_it_does_in_trl(settings, read_log):
    def chatty(completions, log_metric, log_extra):
        log_metric("my/count", len(completions))
        log_metric("step", 99)
        log_extra("size", [len(text) for text in completions])
        return [len(text) for text in completions]

    burnish.train(settings, rewards=[chatty], steps=1)
    assert (read_log()[0]["my/count"], read_log()[0]["step"]) == (8, 1)
    assert all(sample["extra"] == {"size": sample["reward"]} for sample in read_log("samples.jsonl"))


def test_a_cap_that_is_too_low_is_named_at_once_and_ends_the_run(settings, read_log, capsys):
    def needs_forty(completion, completion_ids):
        return len(completion_ids) >= 40

    with pytest.raises(burnish.RunFailed, match=r"12 steps in a row.*cut off at max_new_tokens=4"):
        burnish.train(settings, rewards=[needs_forty], max_new_tokens=4, steps=50, max_wasted_steps=12)
    shown = capsys.readouterr().out
    assert shown.index("cut off at 4 tokens") < shown.index("step 2/50")
    assert shown.count("The reward 'needs_forty' is 0 for every completion") == 1
    assert [record["grad_norm"] for record in read_log()] == [0] * 12
    assert (settings["output"] / "checkpoint-12").is_dir()


def test_a_reward_that_keeps_failing_saves_and_stops(settings, read_log):
    def flaky(completions, trainer_state):
        if trainer_state.global_step >= 2:
            raise ConnectionError("gone")
        return [len(text) for text in completions]

    with pytest.raises(
        burnish.RunFailed, match="'flaky' failed on 8 of 8 completions: ConnectionError: gone"
    ):
        burnish.train(settings, rewards=[flaky], steps=20)
    assert [(r["frac_unscored"], r["reward"] is None) for r in read_log()] == [(0, False)] * 2 + [
        (1, True)
    ] * 2
    assert (settings["output"] / "checkpoint-4").is_dir()


def test_a_nan_gradient_changes_nothing_and_repeats_stop_the_run(settings, read_log, monkeypatch):
    calls, forward_backward = [], TokenLearner.forward_backward

    def poisoned(self, *batch, **inputs):
        calls.append(metrics := forward_backward(self, *batch, **inputs))
        if len(calls) > 1:
            next(iter(self.policy.weights.parameters.values())).grad[0, 0] = math.nan
        return metrics

    monkeypatch.setattr(TokenLearner, "forward_backward", poisoned)
    with pytest.raises(burnish.RunFailed, match="not finite for 3 steps"):
        burnish.train(settings, steps=10, save_every=1, keep_checkpoints=None)
    assert [(r["skipped_update"], r["grad_norm"] is None) for r in read_log()] == [(0, False)] + [
        (1, True)
    ] * 3
    for name in ("adapter_model.safetensors", "optimizer.safetensors"):
        first, last = ((settings["output"] / f"checkpoint-{step}" / name).read_bytes() for step in (1, 4))
        assert first == last


def test_gsm8k_trains_as_it_comes(settings, read_log, shared):
    data = {
        "train": shared / "data/gsm8k/test.jsonl",
        "eval": shared / "data/gsm8k/test.jsonl",
        "max_eval_rows": 4,
    }
    result = burnish.train(settings, data=data, rewards=["math"], steps=2)
    assert [record["frac_unscored"] for record in read_log()] == [0, 0]
    assert result.after["accuracy"] is not None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "./nowhere"}, "folder ./nowhere does not exist"),
        ({"lora": {"targets": ["q_proj", "query"]}}, "no layer 'query'"),
        ({"max_new_tokens": 600}, "no room for max_new_tokens"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"rewards": [lambda completion, missing: 1]}, "no column 'missing'"),
        ({"rewards": [lambda completion: "yes"]}, "returned 'yes'"),
        ({"rewards": [lambda completion: completion.nope]}, "failed on 8 of 8.*AttributeError"),
    ],
)
def test_bad_input_leaves_the_folder_free_for_the_corrected_run(settings, changes, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.train(settings, **changes)
    assert burnish.train(settings, steps=1).final.is_dir()


def test_a_broken_model_folder_is_bad_input(settings, tmp_path):
    folder = tmp_path / "model"
    tiny.save_model(folder, "llama")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(burnish.InputError, match="would start at random"):
        burnish.train(settings, model=folder)
    (folder / "model.safetensors").write_bytes(b"half")
    with pytest.raises(burnish.InputError, match="cannot be loaded"):
        burnish.train(settings, model=folder)
    assert not settings["output"].exists()


def test_a_generation_config_that_transformers_would_not_save_is_kept(settings, tmp_path):
    tiny.save_model(tmp_path / "model", "llama")
    (tmp_path / "model/generation_config.json").write_text('{"temperature": 0.9, "top_p": 0.6}')
    result = burnish.train(settings, model=tmp_path / "model", lora=None, steps=1)
    saved = transformers.GenerationConfig.from_pretrained(result.final)
    assert (saved.top_p, saved.eos_token_id) == (0.6, [tiny.EOS, tiny.END])


def test_a_token_that_the_model_lacks_is_bad_input(settings, tmp_path):
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|end|>", "<|new|>"))
    tokenizer.add_tokens(["<|new|>"], special_tokens=True)
    tokenizer.save_pretrained(tiny.save_model(tmp_path / "model", "llama"))
    with pytest.raises(burnish.InputError, match=r"row 1 holds the token '<\|new\|>'"):
        burnish.train(settings, model=tmp_path / "model")


def test_the_fields_of_a_reward_object_are_not_stored(settings):
    @dataclass
    class Judge:
        api_key: str

        def __call__(self, completion):
            return len(completion)

    result = burnish.train(settings, rewards=[Judge("sk-123")], steps=1)
    assert not any(b"sk-123" in path.read_bytes() for path in result.output.rglob("*") if path.is_file())
    assert "<Judge from Python>" in (result.output / "config.yaml").read_text()


def test_a_run_that_has_solved_its_task_is_told_so_and_finishes(settings, capsys):
    def mastered(completions, trainer_state):
        return [trainer_state.global_step > 0 or index % 2 for index in range(len(completions))]

    assert burnish.train(settings, rewards=[mastered], steps=6, max_wasted_steps=2).final.is_dir()
    assert capsys.readouterr().out.count("harder data would teach more") == 1


def test_running_out_of_memory_names_the_settings_to_lower(settings, monkeypatch):
    monkeypatch.setattr(Objective, "backward", lambda *_: torch.empty(2**58))
    with pytest.raises(burnish.RunFailed, match=r"Out of memory.*tokens_per_pass"):
        burnish.train(settings)
