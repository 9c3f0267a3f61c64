"""On-policy distillation."""

import json

import jobs
import pytest
import tiny
import torch
import transformers
from stand_in import StandIn

import burnish
from burnish import InputError, RunFailed
from burnish.config.schema import LearnerConfig
from burnish.core.sequences import Trajectory
from burnish.losses.distill import forward_kl, reverse_kl
from burnish.methods.teachers import LocalTeacher
from burnish.model.loading.source import open_source
from burnish.recipes import word_problems
from burnish.training.build import build_frozen


@pytest.fixture(scope="module")
def teacher(model_folder, tmp_path_factory):
    """A run, of another architecture, that has learned to write like its prompts."""
    rows = [{"prompt": row["question"], "completion": row["question"]} for row in word_problems.train()[:8]]
    job = jobs.job("sft", model_folder("qwen3"), tmp_path_factory.mktemp("teacher") / "run", eval_every=None)
    return str(
        burnish.train(job | {"data": {"train": rows}}, lora=None, steps=12, optimizer={"lr": 0.03}).output
    )


@pytest.fixture
def job(model_folder, teacher, tmp_path):
    return jobs.job("distill", model_folder(), tmp_path / "run", teacher=teacher)


def test_the_expected_loss_and_gradient_are_those_of_the_reverse_kl():
    torch.manual_seed(0)
    logits, theirs = torch.randn(7, requires_grad=True), torch.randn(7).log_softmax(0)
    own = logits.log_softmax(0)
    exact = own.exp() @ (own - theirs)
    sampled = own.detach().exp() @ reverse_kl(own, own.detach(), theirs, torch.arange(7), 0.2, 0.2)
    torch.testing.assert_close(sampled, exact)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in (sampled, exact)))


def test_the_teacher_scores_sampled_tokens_as_transformers_does(job, teacher):
    source = open_source(f"{teacher}/final")
    local = LocalTeacher(source, source, lambda: build_frozen(LearnerConfig(device="cpu"), source, print)[0])
    drawn = [Trajectory((7, 8, 9), tokens, [0.0] * len(tokens)) for tokens in ([20, 21], [], [20, 30, 31])]
    drawn[2].observations = {1: (50, 51)}
    model = transformers.AutoModelForCausalLM.from_pretrained(source.base)
    for own, marks in zip(drawn, local.score(drawn), strict=True):
        ids = own.sequence.ids
        logprobs = model(torch.tensor([ids])).logits[0].detach().log_softmax(-1)
        for place, mark in zip(own.sequence.trained, marks, strict=True):
            row = logprobs[place - 1]
            assert mark == pytest.approx(
                (row[ids[place]].item(), row.max().item(), row.argmax().item()), abs=1e-4
            )


def test_the_forward_kl_is_that_of_two_outcomes():
    own, theirs = torch.tensor([1e-4, 0.3, 0.9]), torch.tensor([0.95, 0.3, 0.2])
    exact = torch.distributions.kl_divergence(*map(torch.distributions.Bernoulli, (theirs, own)))
    torch.testing.assert_close(forward_kl(own.log(), theirs.log()), exact)
    certain = torch.zeros(1, requires_grad=True)
    assert torch.autograd.grad(forward_kl(certain, torch.tensor([-1.0])), certain)[0].isfinite()


@pytest.mark.parametrize(
    "changes", [{}, {"lora": None, "temperature": 0.7, "top_k": 9, "entropy_bonus": 0.1}]
)
def test_the_forward_kl_has_the_plain_paths_gradient(job, tmp_path, read_log, changes):
    job |= changes | {"forward_weight": 1, "group_size": 2, "steps": 2, "eval_every": None}
    burnish.train(job, engine={"tokens_per_pass": 40})
    burnish.train(job, engine={"fast": False}, output=tmp_path / "plain")
    fast, plain = (
        [r[key] for r in read_log(run=run) for key in ("loss", "grad_norm")] for run in ("run", "plain")
    )
    assert fast == pytest.approx(plain, rel=1e-3) and min(plain[1::2]) > 0


def test_a_copy_of_the_student_teaches_nothing(job, read_log):
    job["forward_weight"] = 0.5
    burnish.train(job, teacher=job["model"], temperature=0.7, top_k=5, group_size=2, steps=1, eval_every=None)
    (record,) = read_log()
    assert abs(record["teacher_kl"]) < 1e-5 and record["grad_norm"] < 1e-4


def test_it_learns_from_unlabelled_rows_and_is_checked_evaluated_and_diagnosed(job, tmp_path, read_log):
    for name, rows in (("train", word_problems.train()[:40]), ("eval", word_problems.held_out()[:16])):
        kept = rows if name == "eval" else [{"question": row["question"]} for row in rows]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, kept)))
    job |= {"data": {name: tmp_path / f"{name}.jsonl" for name in ("train", "eval")}, "eval_every": None}
    job |= {"lora": None, "optimizer": {"lr": 0.02}, "steps": 24, "prompts_per_step": 16}
    assert burnish.check(job).tied_share is None
    result = burnish.train(job, rewards=["exact"])
    assert "reward" not in read_log()[0] and result.after["rewards/exact/mean"] == 0
    assert result.after["loss"] < result.before["loss"] - 1
    assert burnish.evaluate(result.output, rewards=[]).verdict == "better"
    (diagnosis,) = burnish.diagnose(result.output)
    assert (diagnosis.method, diagnosis.verdict) == ("distill", "learned")


def test_the_teachers_term_shows_in_the_clip_ratio(job, read_log):
    burnish.train(job, updates_per_rollout=2, clip_low=0.001, steps=2, eval_every=None)
    first, second = (record["clip_ratio/region_mean"] for record in read_log())
    assert first == 0 < second


def test_tied_rewards_are_no_lack_of_signal_beside_a_teacher(job):
    run = burnish.train(job, rewards=["exact"], reward_weight=1, group_size=2, steps=6, eval_every=None)
    (diagnosis,) = burnish.diagnose(run.output)
    assert "no-signal" not in [finding.code for finding in diagnosis.findings]
    assert diagnosis.no_signal_share == 0


def test_rewards_add_their_weight_times_grpos_gradient(job, tmp_path, read_log):
    job |= {"rewards": [jobs.vowels], "group_size": 4, "steps": 1, "eval_every": None}
    burnish.train(job, teacher=job["model"], reward_weight=0.5)
    burnish.train({k: v for k, v in job.items() if k != "teacher"}, method="grpo", output=tmp_path / "grpo")
    (mixed,), (plain,) = read_log(), read_log(run="grpo")
    assert mixed["reward"] == plain["reward"]
    assert mixed["grad_norm"] == pytest.approx(plain["grad_norm"] / 2, rel=1e-3)


@pytest.mark.parametrize(
    "changes",
    [{}, {"rollouts": {"max_staleness": 1}, "minibatches": 3, "eval_every": 3, "forward_weight": 0.5}],
)
def test_a_resume_is_exact(job, tmp_path, changes):
    job |= changes | {"steps": 6}
    whole = jobs.outcome(burnish.train(job, output=tmp_path / "whole").output)
    burnish.train(job, steps=job["eval_every"])
    assert jobs.outcome(burnish.train(job).output) == whole


def test_a_resume_with_an_altered_teacher_says_so(job, tmp_path, capsys):
    job["teacher"] = tiny.save_model(tmp_path / "teacher", "llama")
    burnish.train(job, steps=2)
    tiny.save_model(tmp_path / "teacher", "qwen3")
    burnish.train(job)
    assert "follows another teacher" in capsys.readouterr().out


def test_another_tokenizer_and_a_failing_server_are_refused(job, tmp_path, monkeypatch):
    other = tiny.save_model(tmp_path / "other", "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["words"])
    tokenizer.save_pretrained(other)
    with pytest.raises(InputError, match=r"another tokenizer.*'words'"):
        burnish.train(job, teacher=other)
    monkeypatch.setenv("VLLM_API_KEY", "a-secret-key")
    server = StandIn(other)
    try:
        with pytest.raises(InputError, match="another tokenizer"):
            burnish.train(job, teacher={"model": other, "base_url": server.url})
        server.key = "another"
        with pytest.raises(RunFailed, match=r"Bearer \*\*\* is not known.*VLLM_API_KEY"):
            burnish.train(job, teacher={"model": job["model"], "base_url": server.url})
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": None}, "teacher"),
        ({"teacher": "./nowhere"}, "teacher: .*does not exist"),
        ({"reward_weight": 1, "rewards": ["exact"]}, "group_size"),
        ({"teacher": {"model": "m", "base_url": "http://127.0.0.1:1"}, "temperature": 0.5}, "temperature"),
    ],
)
def test_bad_settings_are_refused(job, changes, message):
    with pytest.raises(InputError, match=message):
        burnish.train(job | changes)
