"""Whole SFT and DPO runs, and runs that follow one another."""

import csv
import json
import math

import pytest
import tiny
import torch
import transformers

import burnish
from burnish.methods import dpo
from burnish.model.weights import Weights
from burnish.recipes import word_problems


@pytest.mark.parametrize(("kind", "fast"), [("llama", True), ("lfm2", False)])
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_held_out_loss_falls(supervised, model_folder, method, kind, fast):
    supervised["engine"] = {"fast": fast}
    result = burnish.train(
        supervised, method=method, model=model_folder(kind), steps=12, data={"eval_split": 3}
    )
    assert result.after["loss"] < 0.85 * result.before["loss"]


def test_tokens_weigh_alike_and_a_row_scores_the_same_beside_others(supervised, read_log, tmp_path):
    rows = [{"prompt": "Q:", "completion": "</s>"}, {"prompt": "Q: 5", "completion": "77777777"}]

    def loss(name, rows):
        burnish.train(
            supervised,
            data={"train": rows, "chat": False},
            batch_size=len(rows),
            steps=1,
            output=tmp_path / name,
        )
        (record,) = read_log(run=name)
        return record["loss"], record["trained_tokens"]

    (one, short), (nine, long) = loss("a", rows[:1]), loss("b", rows[1:])
    assert (short, long, loss("both", rows)[0]) == (1, 9, pytest.approx((one + 9 * nine) / 10))


def test_every_metric_of_the_reference_dpo_log_is_written(supervised, read_log, shared):
    burnish.train(supervised, method="dpo", steps=1)
    header = (shared / "logs/reference/dpo-trackio.csv").read_text().splitlines()[0].split(",")
    keys = {key.removeprefix("train/") for key in header if key.startswith("train/")} - {"global_step"}
    assert len(keys) > 10
    assert keys <= read_log()[0].keys()


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all-weights"])
def test_each_pair_meets_the_reference_once_and_no_second_model_is_kept(supervised, monkeypatch, lora):
    scored, copies = [], []
    remember, freeze = dpo.Dpo._remember, Weights.freeze_reference
    monkeypatch.setattr(
        dpo.Dpo,
        "_remember",
        lambda self, pairs, reference: scored.extend(pairs) or remember(self, pairs, reference),
    )
    monkeypatch.setattr(
        Weights, "freeze_reference", lambda self: copies.append(self.has_lora) or freeze(self)
    )
    supervised |= {"method": "dpo", "lora": lora}
    burnish.train(supervised, steps=2)
    burnish.train(supervised, steps=9)
    assert len(scored) == len({pair.row.place for pair in scored}) == 12
    assert all(copies)


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all-weights"])
def test_sft_then_dpo_then_grpo_on_a_base_model(supervised, settings, read_log, tmp_path, lora):
    base = tiny.save_model(tmp_path / "base", "llama")
    (tmp_path / "base/chat_template.jinja").unlink()
    problems = word_problems.train()[:12]
    first = burnish.train(
        supervised, model=base, lora=lora, data={"train": problems}, output=tmp_path / "sft"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(first.final)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
    )
    assert prompt == "User: Hi\n\nAssistant:"

    second = burnish.train(supervised, method="dpo", model=first.final, lora=lora, output=tmp_path / "dpo")
    start, *_, end = read_log(run="dpo")
    assert (start["loss"], start["rewards/margins"]) == pytest.approx((math.log(2), 0), abs=1e-6)
    assert end["rewards/margins"] > 0.01
    burnish.train(settings, model=second.final, lora=lora, beta=0.1)
    assert [record["kl"] > 0 for record in read_log()] == [False, True, True, True]
    with pytest.raises(burnish.InputError, match="is a run's folder"):
        burnish.train(settings, model=second.output, output=tmp_path / "other")


def test_the_best_checkpoint_outlives_pruning(supervised, read_log):
    supervised["data"]["eval"] = [{"prompt": "Hi", "completion": "zzz" * 9}]  # training makes it less likely
    result = burnish.train(supervised, steps=9, eval_every=2, log_every=100, save_every=1, keep_checkpoints=1)
    losses = {record["step"]: record["eval_loss"] for record in read_log()}
    best = min(losses, key=losses.get)
    assert (list(losses), best < 8, losses[9]) == ([2, 4, 6, 8, 9], True, result.after["loss"])
    assert {path.name for path in result.output.glob("checkpoint-*")} == {result.best.name, "checkpoint-9"}
    state = transformers.TrainerState.load_from_json(result.output / "trainer_state.json")
    assert (state.best_global_step, state.best_metric, result.best.name) == (
        best,
        losses[best],
        f"checkpoint-{best}",
    )
    table = csv.DictReader((result.output / "step_metrics.csv").read_text().splitlines())
    assert [float(row["eval_loss"]) for row in table] == list(losses.values())
    assert burnish.train(supervised, steps=9, data={"eval": supervised["data"]["train"]}).best == result.best
    held_out = burnish.evaluate(result.output, best=True, data={"eval": supervised["data"]["eval"]})
    assert held_out.measures["loss"].after == pytest.approx(losses[best])


def test_evaluating_changes_nothing_about_a_grpo_run(settings, read_log, tmp_path):
    settings["data"]["eval"] = word_problems.held_out()[:3]
    plain, watched = burnish.train(settings, output=tmp_path / "plain"), burnish.train(settings, eval_every=2)
    rewards = {record["step"]: record["eval_reward"] for record in read_log() if "eval_reward" in record}
    assert watched.best.name == f"checkpoint-{max(rewards, key=rewards.get)}"
    assert (list(rewards), watched.after, read_log("samples.jsonl")) == (
        [2, 4],
        plain.after,
        read_log("samples.jsonl", "plain"),
    )


def test_a_fall_of_the_chosen_replies_is_reported_and_an_sft_term_stops_it(
    supervised, read_log, tmp_path, capsys
):
    rows = [{"prompt": "How many?", "chosen": "There are 7", "rejected": "There are 7 7"}]
    supervised |= {"method": "dpo", "data": {"train": rows}, "batch_size": 1, "steps": 30, "lora": None}
    burnish.train(supervised)
    assert capsys.readouterr().out.count("chosen-falling") == 1
    burnish.train(supervised, sft_weight=1, output=tmp_path / "anchored")
    assert "less likely" not in capsys.readouterr().out
    falls = [read_log(run=run)[-1]["logratio_per_token/chosen"] for run in ("run", "anchored")]
    assert falls[0] < -0.25 < 0 < falls[1]


@pytest.mark.parametrize("kind", ["llama", "qwen3"], ids=["tied", "untied"])
def test_a_fresh_end_token_is_noticed_and_can_be_learned(supervised, model_folder, tmp_path, capsys, kind):
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|end|>", "<|new|>"))
    tokenizer.add_tokens(["<|new|>"], special_tokens=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder(kind))
    model.resize_token_embeddings(len(tokenizer))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "fresh")
    rows = [{"prompt": f"Is {n} a number?", "completion": "7"} for n in range(8)]
    supervised |= {
        "model": tmp_path / "fresh",
        "data": {"train": rows},
        "lora": {"targets": ["q_proj", "v_proj"]},
    }
    burnish.train(supervised, steps=1, output=tmp_path / "warned")
    assert 'lora.tokens=["<|new|>"]' in capsys.readouterr().out

    result = burnish.train(supervised, lora={"tokens": ["<|new|>"]}, steps=60, optimizer={"lr": 0.03})
    exported = transformers.AutoModelForCausalLM.from_pretrained(
        burnish.export(result.output, tmp_path / "export")
    )
    chat = [{"role": "user", "content": rows[0]["prompt"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reply = exported.generate(torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :]
    assert tokenizer.decode(reply) == "7<|new|>"


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("long_context"), "llama", max_position_embeddings=8192)


@pytest.mark.parametrize(
    ("name", "methods", "rows"),
    [
        ("gsm8k/test.jsonl", "sft", 1319),
        ("math/math500.jsonl", "sft grpo", 500),
        ("preferences/hh-harmless.jsonl", "dpo", 1835),
        ("shapes/messages-content-parts.jsonl", "sft grpo", None),
        ("shapes/orca-chosen-messages.jsonl", "dpo sft grpo", None),
        ("shapes/sharegpt-preference.json", "dpo sft grpo", None),
        ("shapes/sharegpt-tools.json", "sft grpo", None),
    ],
)
def test_real_files_train_as_they_are(long_context, shared, tmp_path, read_log, capsys, name, methods, rows):
    path = shared / "data" / name
    rows = rows or len(
        json.loads(path.read_text()) if path.suffix == ".json" else path.read_text().splitlines()
    )
    run = {"model": long_context, "data": {"train": path}, "device": "cpu", "steps": 1}
    sampling = {"rewards": [lambda completion: len(completion)], "max_new_tokens": 4, "prompts_per_step": 2}
    for method in methods.split():
        burnish.train(
            run,
            method=method,
            output=tmp_path / method,
            **(sampling if method == "grpo" else {"max_length": 8192, "batch_size": 2}),
        )
        assert read_log(run=method)[0]["grad_norm"] > 0
        assert f"\n{rows:,} rows." in capsys.readouterr().out


def test_a_resume_does_not_tokenise_the_rows_again(supervised, read_log, tmp_path, capsys):
    rows = [{"prompt": "x" * 60 if n % 3 == 0 else f"Q{n}", "completion": "7"} for n in range(1000)]
    supervised |= {"data": {"train": rows}, "max_length": 48, "optimizer": {"schedule": "constant"}}
    burnish.train(supervised, steps=2)
    assert "Tokenising 1,000 training rows" in capsys.readouterr().out
    burnish.train(supervised, steps=4)
    assert "Tokenising" not in capsys.readouterr().out
    burnish.train(supervised, steps=4, output=tmp_path / "whole")
    assert [record["loss"] for record in read_log()] == [record["loss"] for record in read_log(run="whole")]
