"""Training a reward model, and using it."""

import json

import jobs
import peft
import pytest
import tiny
import torch
import transformers

import burnish
from burnish import InputError
from burnish.data.row import Row
from burnish.methods.reward_model import RewardModel
from burnish.recipes import word_problems
from burnish.rewards.base import Batch, Completion, RewardContext

CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture
def job(model_folder, tmp_path):
    return jobs.job("reward", model_folder(), tmp_path / "run")


def plain_rewards(model, tokenizer, pairs):
    def reward(pair, side):
        turns = [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair[side]}]
        return model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits[0, 0]

    return torch.stack([torch.stack([reward(p, "chosen"), reward(p, "rejected")]) for p in pairs])


def held_out_rewards(run):
    return torch.tensor(
        [row["rewards"] for row in json.loads((run / "eval.json").read_text())["after"]["samples"]]
    )


@pytest.mark.parametrize("engine", [{}, {"tokens_per_pass": 1}, {"fast": False}])
def test_a_step_has_the_loss_and_gradient_of_the_plain_classifier(
    job, model_folder, tmp_path, read_log, engine
):
    """Its template ends with the padding token, and its checkpoint has no head for the next token."""
    model = CLASSIFIER.from_pretrained(model_folder("qwen3"), num_labels=1, pad_token_id=tiny.END)
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|end|>\n", "<|end|>"))
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "start")
    chosen, rejected = plain_rewards(model, tokenizer, job["data"]["train"]).T
    loss = (0.5 * (chosen + rejected) ** 2 - (chosen - rejected).sigmoid().log()).mean()
    loss.backward()
    settings = {"lora": None, "steps": 1, "batch_size": 7, "center_rewards": 0.5, "engine": engine}
    burnish.train(job, model=tmp_path / "start", **settings)
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert [read_log()[0][key] for key in ("loss", "grad_norm")] == pytest.approx(
        [loss.item(), norm.item()], rel=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("gemma2", {"lora": None}),
        ("qwen3", {"lora": None}),
        ("gpt2", {"sft_first": {"steps": 1}}),
    ],
)
def test_it_resumes_exactly_and_scores_alike_wherever_it_is_loaded(
    job, model_folder, tmp_path, kind, changes
):
    job |= {"model": model_folder(kind), "optimizer": {"lr": 0.02, "schedule": "constant"}} | changes
    whole = jobs.outcome(burnish.train(job, output=tmp_path / "whole").output)
    burnish.train(job, steps=2)
    run = burnish.train(job).output
    assert jobs.outcome(run) == whole
    expected, pairs = held_out_rewards(run), job["data"]["eval"]
    assert (expected[:, 0] - expected[:, 1]).abs().min() > 0.01

    export, options = burnish.export(run, tmp_path / "export"), {"attn_implementation": "eager"}
    assert "text-classification" in (export / "README.md").read_text()
    models = [CLASSIFIER.from_pretrained(export, **options)]
    if job["lora"]:
        adapters = run / "final", burnish.export(run, tmp_path / "adapter", format="adapter")
        models += [
            peft.AutoPeftModelForSequenceClassification.from_pretrained(a, num_labels=1) for a in adapters
        ]
    else:
        models.append(CLASSIFIER.from_pretrained(run / "final", **options))
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    for model in models:
        torch.testing.assert_close(plain_rewards(model, tokenizer, pairs), expected, atol=1e-3, rtol=1e-3)
    for folder in (run, export):
        (reward := RewardModel(str(folder))).start(RewardContext(device="cpu"))
        batch = Batch([Completion(Row("", pair["prompt"], {}), pair["chosen"]) for pair in pairs])
        assert reward.score(batch) == pytest.approx(expected[:, 0].tolist(), abs=1e-3, rel=1e-3)


def test_it_is_checked_evaluated_and_diagnosed_and_writes_no_text(job, tmp_path):
    sides = [
        ("It is 7.", "How many?"),
        ("It is 7 in total.", "How many?"),
        ("It is 7.", "How many books in total?"),
    ]
    rows = [
        {"prompt": row["question"], "chosen": sides[n % 3][0], "rejected": sides[n % 3][1]}
        for n, row in enumerate(word_problems.train()[:70])
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job |= {"data": {"train": tmp_path / "rows.jsonl", "eval_split": 36}, "eval_every": None}
    assert "Rejected:" in burnish.check(job).example
    result = burnish.train(job, steps=10, optimizer={"lr": 0.03})
    assert result.before["accuracy"] == 0.5 and result.before["loss"] == pytest.approx(0.6931, abs=1e-4)
    compared = burnish.evaluate(result.output)
    over_length = compared.measures["accuracy over the length baseline"]
    assert compared.verdict == "better" and over_length.direction == 1
    assert over_length.before == pytest.approx(result.after["length_baseline"])
    alone = burnish.evaluate(job | {"model": str(result.final)}, output=tmp_path / "alone")
    assert alone.measures["accuracy over the length baseline"].after == pytest.approx(over_length.change)
    (diagnosis,) = burnish.diagnose(result.output)
    assert (diagnosis.method, diagnosis.verdict) == ("reward", "learned")
    with pytest.raises(InputError, match="is a reward model"):
        burnish.train(jobs.job("sft", str(result.final), tmp_path / "sft"))
    for use in (burnish.chat, lambda run: burnish.generate(run, rows, tmp_path / "out.jsonl")):
        with pytest.raises(InputError, match="scores text and writes none"):
            use(result.output)


def test_what_would_be_scored_wrongly_is_refused(job, model_folder, capsys):
    with pytest.raises(InputError, match="cannot become a reward model"):
        burnish.train(job, model=model_folder("mamba"))
    with pytest.raises(InputError, match="chat template"):
        burnish.train(job, data={"chat": False})
    job["data"]["train"][0]["chosen"] *= 100
    burnish.train(job, steps=1, max_length=200)
    assert "longer than max_length=200" in capsys.readouterr().out


def test_as_a_reward_it_is_prompted_as_it_was_trained(job):
    run = burnish.train(job, data={"system_prompt": "Be brief."}, optimizer={"lr": 0.02}).output
    (reward := RewardModel(str(run))).start(RewardContext(device="cpu", system_prompt="Another."))
    batch = Batch([Completion(Row("", pair["prompt"], {}), pair["chosen"]) for pair in job["data"]["eval"]])
    assert reward.score(batch) == pytest.approx(held_out_rewards(run)[:, 0].tolist(), abs=1e-3)
