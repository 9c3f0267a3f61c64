"""`evaluate`, `export` and `chat`, on runs that were really trained."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers
from markdown_it import MarkdownIt
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file

import burnish
from burnish.methods.intervals import mean_of, paired_share, ratio_of, share_against_chance
from burnish.recipes import word_problems
from burnish.rollout.builtin import BuiltInEngine

HELD_OUT = tiny.pairs(word_problems.held_out()[:12])


def script_answers(monkeypatch, answers):
    """Replaces sampling. `answers(is_trained, requests, sampling)` gives each request's text."""

    def submit(self, requests, sampling):
        is_trained = any(p.any() for name, p in self._policy.model.named_parameters() if "lora_B" in name)
        trajectories = []
        for request, text in zip(requests, answers(is_trained, requests, sampling), strict=True):
            ids = [*tokenizer.encode(text), tiny.EOS][: sampling.max_new_tokens]
            trajectories.append(burnish.Trajectory(request.prompt, ids, finished=ids[-1] == tiny.EOS))
            request.on_end(trajectories[-1])
        return trajectories

    tokenizer = tiny.tokenizer()
    monkeypatch.setattr(BuiltInEngine, "submit", submit)


def test_intervals_match_published_values():
    sleep = mean_of(
        range(10), [0.0] * 10, [1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4]
    )  # Student, 1908
    assert (sleep.low, sleep.high) == pytest.approx((0.7001, 2.4599), abs=1e-4)
    wilson = share_against_chance([1] * 15 + [0] * 133)  # Newcombe, 1998
    assert (wilson.low + 0.5, wilson.high + 0.5) == pytest.approx((0.0624, 0.1605), abs=1e-4)
    assert (
        paired_share([0] * 9, [1] * 9).direction == paired_share([0] * 20, [1] * 2 + [0] * 18).direction == 0
    )


def test_intervals_cover_the_truth_nineteen_times_in_twenty():
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        before = rng.random(60) < 0.5
        after = np.where(rng.random(60) < 0.2, True, before)
        sizes = rng.integers(1, 50, 60)
        changes = sizes * rng.normal(0.1, 0.3, 60)
        per_token = (list(zip(sums, sizes, strict=True)) for sums in (sizes, sizes + changes))
        measures = paired_share(before * 1.0, after * 1.0), ratio_of(range(60), *per_token)
        covered.append([measure.low < 0.1 < measure.high for measure in measures])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.025)


def test_sft_is_better_on_what_it_was_taught_and_worse_on_the_opposite(supervised, capsys):
    result = burnish.train(supervised, steps=12, data={"eval": HELD_OUT})
    comparison = burnish.evaluate(result.output, data={"eval": HELD_OUT})
    loss = comparison.measures["loss"]
    assert (loss.before, loss.after) == pytest.approx((result.before["loss"], result.after["loss"]))
    assert (comparison.verdict, loss.low < loss.change < loss.high < 0) == ("better", True)
    assert comparison.summary in capsys.readouterr().out
    other = [row | {"chosen": "zzz" * 9} for row in HELD_OUT]
    assert burnish.evaluate(result.final, data={"eval": other}).verdict == "worse"
    assert burnish.evaluate(result.output, data={"eval": other[:9]}).summary.startswith("Too few prompts")
    repeated = [HELD_OUT[0] | {"chosen": "z" * n} for n in range(1, 20)]
    assert burnish.evaluate(result.output, data={"eval": repeated}).verdict == "unclear"


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "all-weights"])
def test_dpo_is_measured_against_chance_on_the_rows_that_the_run_held_out(supervised, tmp_path, lora):
    rows = tiny.pairs(word_problems.train()[:30])
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    result = burnish.train(
        supervised, method="dpo", lora=lora, data={"train": tmp_path / "pairs.json", "eval_split": 12}
    )
    comparison = burnish.evaluate(result.output)
    assert (comparison.verdict, comparison.rows, comparison.measures["accuracy"].after) == ("better", 12, 1)
    assert comparison.measures["margin"].after == pytest.approx(result.after["rewards/margins"], rel=1e-4)
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    leaky = burnish.evaluate(result.output, data={"eval": flipped})
    assert (leaky.verdict, leaky.notes[-1][:38]) == ("worse", "18 of 30 held-out prompts also appear ")
    with pytest.raises(burnish.InputError, match="not those of the run"):
        burnish.evaluate(result.output, data={"prompt_template": "Solve: {prompt}"})
    (tmp_path / "pairs.json").write_text(json.dumps(rows[1:]))
    with pytest.raises(burnish.InputError, match="not those of the run"):
        burnish.evaluate(result.output)


def test_grpo_tells_format_and_finishing_from_correctness(settings, monkeypatch):
    run = burnish.train(settings, steps=1).output
    long = "x" * 12
    # Before and after, by prompt. The answer is 7, the reward wants it bare, and 8 tokens fit.
    script = (
        [("8", "7")] * 4
        + [("is 7", "7")] * 3
        + [(f"{long} 7", "7")] * 2
        + [(f"{long} 8", "7"), ("7", "7."), ("7", "7"), ("8", "9")]
        + [("7", f"{long} 7"), ("8", f"{long} 9")]
    )
    tokenizer, looked_again = tiny.tokenizer(), []

    def answers(is_trained, requests, sampling):
        texts = [script[int(tokenizer.decode(request.prompt))][is_trained] for request in requests]
        if is_trained and sampling.max_new_tokens > 8:
            looked_again.extend(texts)
        if sampling.temperature:
            texts = [text if index % 2 else "0" for index, text in enumerate(texts)]
        return texts

    script_answers(monkeypatch, answers)
    rows = [{"prompt": str(index), "answer": "7"} for index in range(len(script))]
    rewards = [{"use": "regex", "pattern": r"^\d$"}, "exact"]
    comparison = burnish.evaluate(run, data={"eval": rows, "chat": False}, rewards=rewards, samples=2)
    changes = {name: round(measure.change * len(script), 6) for name, measure in comparison.measures.items()}
    expected = {
        "greedy accuracy": 8,
        "gain from correctness": 5,
        "gain from format": 2,
        "gain from finishing": 1,
    }
    expected |= {"sampled accuracy": 4, "pass@2": 8, "finished": 1}
    assert ({name: changes[name] for name in expected}, comparison.verdict) == (expected, "better")
    assert looked_again == [f"{long} 7"]  # and not the row that both missed

    script, looked_again = [("7", f"{long} 7")] * 40, []
    rows = [{"prompt": str(index), "answer": "7"} for index in range(40)]
    (run / "answer_cache.jsonl").unlink()
    bounded = burnish.evaluate(run, data={"eval": rows, "chat": False}, rewards=["exact"], samples=0).measures
    lost = [round(-40 * bounded[f"gain from {cause}"].change) for cause in ("finishing", "an unknown cause")]
    assert (len(looked_again), lost) == (16, [16, 24])


def test_the_verdict_rests_on_the_named_reward_or_on_the_sum(settings, monkeypatch, tmp_path, capsys):
    def valid_json(completion):
        return completion.startswith("{")

    def intent(completion, answer):
        return answer in completion

    def slot_f1(completion, answer):
        return 0.5 * (answer in completion)

    def answers(is_trained, requests, sampling):
        return ["{7}" if is_trained else "7"] * len(requests)

    rewards = [{"use": valid_json, "weight": 0.2}, intent, slot_f1]
    data = {"eval": [{"prompt": str(index), "answer": "78"[index % 2]} for index in range(12)]}
    result = burnish.train(settings, steps=1, rewards=[*rewards, *settings["rewards"]], data=data)
    script_answers(monkeypatch, answers)
    summed = burnish.evaluate(result.output, data=data, rewards=rewards, samples=0)
    assert summed.summary.startswith("The trained model is better: held-out weighted sum of rewards went")
    card = (burnish.export(result.output, tmp_path / "export") / "README.md").read_text()
    assert "| reward 'valid_json' | 0.000 | 1.000 |" in card
    assert "accuracy" not in card + capsys.readouterr().out.replace(str(tmp_path), "") + str(result.after)
    for task, after in (("intent", 0.5), ("slot_f1", 0.25)):
        named = burnish.evaluate(result.output, data=data, rewards=rewards, samples=0, task_reward=task)
        assert named.summary.startswith(f"No clear difference: held-out reward '{task}' went from {after}")
        assert ("greedy accuracy" in named.measures) == (task == "intent")
    alone = burnish.evaluate(result.output, data=data, rewards=[valid_json], samples=0)
    assert (alone.measures["greedy accuracy"].after, "held-out reward 'valid_json'" in alone.summary) == (
        1,
        True,
    )


def test_a_note_on_a_failed_reward_says_which_model_it_failed_for(settings, tmp_path):
    def brittle(completion):
        raise ValueError("secret")

    run = burnish.train(settings, steps=1).output
    data = {"eval": [{"prompt": str(index), "answer": "7"} for index in range(3)]}
    burnish.evaluate(run, data=data, rewards=["exact", {"use": brittle, "weight": 0}], samples=0)
    card = (burnish.export(run, tmp_path / "export") / "README.md").read_text()
    assert [line for line in card.splitlines() if "failed on" in line] == [
        f"The reward 'brittle' failed on 3 of 3 held-out completions of the {model} model."
        for model in ("starting", "trained")
    ]


def test_a_card_lists_every_stage_and_holds_nothing_live_or_private(supervised, settings, tmp_path):
    first = burnish.train(supervised, output=tmp_path / "sft", steps=2, lora=None).final
    data = {"system_prompt": "Be brief.\r<script>alert(1)</script>\n\n\x1b[31m<b>Now</b>"}
    options = {"enable_thinking": False}
    run = burnish.train(settings, model=first, steps=1, data=data, chat_template_kwargs=options).output
    measure = {"before": 0.1, "after": 0.92, "low": 0.7, "high": 0.9, "prompts": 50, "change": 0.82}
    odd = f"reward '<img src=x>|![a](b)\x1b[2J\n{tmp_path}/name'"
    stored = {
        "method": "grpo",
        "step": 1,
        "rows": 50,
        "verdict": "better",
        "summary": "The trained model is better: held-out greedy accuracy went from 0.100 to 0.920.",
        "measures": {"greedy accuracy": measure, "sampled accuracy": measure, odd: measure | {"after": 0}},
        "notes": [
            "The reward 'intent' failed on 1 of 50 held-out completions: ValueError: <b>secret</b>. "
            f"\x1b[31m ({tmp_path}/rewards.py, line 2). They are left out of its mean.",
            "An answer is right when the reward 'valid_json' gives it 1.",
        ],
    }
    (run / "comparison.json").write_text(json.dumps(stored))
    card = (burnish.export(run, tmp_path / "<i>model") / "README.md").read_bytes().decode()
    assert "| SFT | 2 | all weights |\n| GRPO | 1 | a LoRA adapter, merged in |" in card
    for text in ('{"enable_thinking": false}', "failed on 1 of 50", "held-out reward 'valid_json' went"):
        assert text in card
    for text in ("accuracy", "secret", "ValueError", "\x1b", "\r", str(tmp_path.parent)):
        assert text not in card
    page = MarkdownIt().render(card)
    assert [tag for tag in ("<script", "<b>", "<img", "<i>", "<a ") if tag in page] == []


def test_grpo_with_a_graded_reward(settings):
    settings["data"]["eval"] = word_problems.held_out()[:10]
    result = burnish.train(settings)
    with pytest.raises(burnish.InputError, match=r"'data\.eval' came from Python"):
        burnish.evaluate(result.output)
    comparison = burnish.evaluate(result.output, data=settings["data"], rewards=settings["rewards"])
    reward = comparison.measures["greedy reward"]
    assert list(comparison.measures) == ["greedy reward", "sampled reward", "finished", "length"]
    penalty = [{"use": lambda finished: not finished, "weight": -1}]
    penalised = burnish.evaluate(result.output, data=settings["data"], rewards=penalty, samples=0)
    assert next(iter(penalised.measures)) == "greedy reward"
    assert (reward.before, reward.after) == pytest.approx((result.before["reward"], result.after["reward"]))


@pytest.mark.parametrize(
    ("kind", "lora", "dtype"),
    [
        ("llama", {}, "float32"),
        ("gpt2", {}, "bfloat16"),
        ("gemma2", {}, "float32"),
        ("llama", None, "float32"),
    ],
)
def test_an_export_is_the_trained_model_in_plain_transformers(
    supervised, model_folder, tmp_path, kind, lora, dtype
):
    result = burnish.train(
        supervised, model=model_folder(kind), lora=lora, data={"system_prompt": "Be brief."}
    )
    summary = burnish.evaluate(result.output, data={"eval": HELD_OUT}).summary
    folder = burnish.export(result.output, tmp_path / "new/export", dtype=dtype)
    loader = AutoPeftModelForCausalLM if lora == {} else transformers.AutoModelForCausalLM
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.arange(5, 40)[None]
    gap = tiny.relative_error(exported(ids).logits, loader.from_pretrained(result.final)(ids).logits)
    assert gap < (1e-5 if dtype == "float32" else 0.02)
    assert {str(w.dtype) for w in load_file(folder / "model.safetensors").values()} == {f"torch.{dtype}"}
    assert exported.generation_config.eos_token_id == [tiny.EOS, tiny.END]
    template = transformers.AutoTokenizer.from_pretrained(folder).chat_template
    assert template.endswith(tiny.CHATML) and '"Be brief."' in template
    card = (folder / "README.md").read_text()
    assert "\n    Be brief.\n" in card
    assert (summary in card, str(tmp_path.parent) in card, (folder / "adapter_config.json").exists()) == (
        True,
        False,
        False,
    )
    with pytest.raises(burnish.InputError, match="in use already"):
        burnish.export(result.output, folder)


def test_an_export_that_lost_its_training_is_not_delivered(supervised, tmp_path, monkeypatch):
    run = burnish.train(supervised).output
    monkeypatch.setattr(PeftModel, "merge_and_unload", lambda self: self.unload(), raising=False)
    with pytest.raises(burnish.RunFailed, match="Nothing was exported"):
        burnish.export(run, tmp_path / "export")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_chat_gives_what_transformers_would_and_remembers(supervised):
    result = burnish.train(supervised, steps=30, lora=None, data={"system_prompt": "Be brief."})
    model = transformers.AutoModelForCausalLM.from_pretrained(result.final)
    tokenizer, chat = tiny.tokenizer(), burnish.chat(result.output, max_new_tokens=30)
    messages = [{"role": "system", "content": "Be brief."}]
    for text in ("How many?", "And now?"):
        messages.append({"role": "user", "content": text})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=30)[0, len(prompt) :]
        expected, pieces = tokenizer.decode(ids, skip_special_tokens=True), []
        assert chat.send(text, pieces.append) == "".join(pieces) == expected
        messages.append({"role": "assistant", "content": expected.strip()})
    assert (chat.finished, len(pieces) > 1) == (True, True)
    chat.send("x" * 440)  # the oldest turns make way
    with pytest.raises(burnish.InputError, match="longer than"):
        chat.send("x" * 600)


def test_chat_continues_a_line_if_the_run_trained_on_raw_text(supervised):
    rows = [{"text": "How many apples in total?"}]
    run = burnish.train(supervised, data={"train": rows}, steps=40, batch_size=1, lora=None).output
    assert burnish.chat(run, max_new_tokens=30).send("How many") == " apples in total?"


def test_what_is_not_a_sound_run_is_explained(supervised, tmp_path, capsys):
    run = burnish.train(supervised).output
    for call, message in (
        (lambda: burnish.chat(tmp_path), "not a Burnish run"),
        (lambda: burnish.chat(run / "nothing"), "not a Burnish run"),
        (lambda: burnish.chat(run, temperature=-1), "'temperature' is -1"),
        (lambda: burnish.evaluate(run, data="test.jsonl"), "should be a section"),
        (lambda: burnish.evaluate(run), "no held-out rows"),
        (lambda: burnish.evaluate(run, model="other"), "'model' was fixed"),
        (lambda: burnish.export(run, run / "config.yaml/e"), "Cannot write"),
        (lambda: burnish.export(run, tmp_path / "e", best=True), "no best checkpoint"),
        (lambda: burnish.export(run, tmp_path / "e", dtype="int4"), "'dtype' is 'int4'"),
    ):
        with pytest.raises(burnish.InputError, match=message):
            call()
    shutil.rmtree(run / "final")
    (tmp_path / ".partial-e").mkdir()
    burnish.export(run, tmp_path / "e")
    assert "Using the checkpoint at step 4" in capsys.readouterr().out
    (run / "checkpoint-4/adapter_model.safetensors").write_bytes(b"half")
    with pytest.raises(burnish.InputError, match="no sound weights"):
        burnish.chat(run / "checkpoint-4")
