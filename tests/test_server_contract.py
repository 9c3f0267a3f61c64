"""What Burnish relies on in a server. `make test-engines` runs these on vLLM itself."""

import json
import os
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx2
import jobs
import psutil
import pytest
import tiny
import transformers

import burnish
from burnish.errors import InputError, RunFailed
from burnish.local_server import LocalServer
from burnish.rollout.vllm.server import Server

GAP = "sampling/sampling_logp_difference/max"
SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
OPTIONS = {"gpu_memory_utilization": 0.1, "max_model_len": 512}


@pytest.fixture(scope="module", params=["stand-in", pytest.param("vllm", marks=pytest.mark.engines)])
def python(request, tmp_path_factory):
    """One that has a package named vllm."""
    if request.param == "vllm":
        yield os.environ["VLLM_PYTHON"]
        return
    folder = tmp_path_factory.mktemp("packages")
    (package := folder / "vllm/entrypoints/openai").mkdir(parents=True)
    (package / "api_server.py").write_text("import stand_in\nstand_in.main()\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{Path(__file__).parent}")
        yield sys.executable


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """vLLM's attention needs heads of at least 32. Its generation config holds what must not be applied."""
    folder = tiny.save_model(tmp_path_factory.mktemp("model"), "llama", eos_token_id=tiny.MANY_STOPS, **SHAPE)
    defaults = {"temperature": 0.3, "top_k": 5, "top_p": 0.5, "min_p": 0.2, "repetition_penalty": 2.0}
    transformers.GenerationConfig(do_sample=True, eos_token_id=tiny.MANY_STOPS, **defaults).save_pretrained(
        folder
    )
    return folder


@contextmanager
def serving(python, model, *flags):
    """A server as a user would start it."""
    flags = ["--model", model, "--dtype", "float32", "--enforce-eager", *flags]
    flags += [f"--{key.replace('_', '-')}={value}" for key, value in OPTIONS.items()]
    switches = ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_SERVER_DEV_MODE", "VLLM_NO_USAGE_STATS")
    environment = os.environ | dict.fromkeys(switches, "1") | {"VLLM_HOST_IP": "127.0.0.1"}
    with closing(
        LocalServer(["vllm.entrypoints.openai.api_server", *flags], environment, "{}", python)
    ) as server:
        server.start()
        yield server.url


@pytest.fixture(scope="module")
def url(python, model):
    with serving(python, model, "--enable-lora") as url:
        yield url


@pytest.fixture
def job(model, url, tmp_path):
    return jobs.job("grpo", model, tmp_path / "run", rollouts={"engine": "vllm", "base_url": f"{url}/v1/"})


def agrees(records):
    return all(record[GAP] < 1e-3 and record["grad_norm"] > 0 for record in records)


def test_a_served_teacher_scores_as_a_local_one(python, model, tmp_path, read_log):
    job = jobs.job("distill", model, tmp_path / "run", steps=2, eval_every=None, forward_weight=0.5)
    student = burnish.train(jobs.job("sft", model, tmp_path / "sft"), optimizer={"lr": 0.1}).final
    with serving(
        python, model
    ) as url:  # with --enable-lora, the CPU build dies of scoring two prompts at once
        burnish.train(job, model=student, teacher={"model": model, "base_url": f"{url}/v1"})
    burnish.train(job, model=student, teacher=model, output=tmp_path / "local")
    served, local = (
        [r[key] for r in read_log(run=run) for key in ("teacher_kl", "loss")] for run in ("run", "local")
    )
    assert served == pytest.approx(local, abs=1e-3) and abs(local[0]) > 0.01


def test_an_adapter_is_sampled_at_each_version_and_leaves_nothing_behind(job, url, tmp_path, read_log):
    run = burnish.train(job, optimizer={"lr": 3e-2}).output
    assert agrees(records := read_log())
    assert records[-1]["kl"] > 1e-3  # so the first weights would not have agreed
    assert all(sample["version"] == sample["step"] - 1 for sample in read_log("samples.jsonl"))
    assert records[0]["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)
    assert len(httpx2.get(f"{url}/v1/models", trust_env=False).json()["data"]) == 1
    assert not list(run.glob(".partial*"))

    alone = burnish.train(
        job, rollouts={"engine": "builtin", "base_url": []}, output=tmp_path / "alone", steps=1
    )
    before = [
        json.loads((each / "eval.json").read_text())["before"]["samples"] for each in (run, alone.output)
    ]
    assert before[0] == before[1]


def test_a_temperature_that_the_server_puts_in_place_of_ours_is_found(job, monkeypatch):
    """As a proxy might. This server's log-probabilities do not show it."""
    complete = Server._complete
    monkeypatch.setattr(
        Server,
        "_complete",
        lambda self, weights, asked: complete(self, weights, asked | {"temperature": 0.5}),
    )
    with pytest.raises(RunFailed, match=r"sampling settings of its own: its samples are .* more likely"):
        burnish.train(job)


def test_a_student_learns_from_what_a_server_draws(job, model, tmp_path, read_log):
    teacher = burnish.train(jobs.job("sft", model, tmp_path / "sft"), optimizer={"lr": 0.1}).final
    burnish.train(jobs.job("distill", model, tmp_path / "run", teacher=teacher, rollouts=job["rollouts"]))
    assert agrees(records := read_log())
    assert all(abs(record["teacher_kl"]) > 0.01 for record in records)


def test_episodes_keep_their_token_ids(job, read_log):
    environment = {"use": f"{jobs.__file__}:Echo", "max_turns": 3, "max_tokens": 150}
    burnish.train(job, environment=environment, max_new_tokens=30, steps=2)
    assert agrees(records := read_log())
    assert all(record["episodes/mean_turns"] > 1.5 for record in records)
    assert all(record["completions/max_length"] <= 30 for record in records)


def test_stale_batches_are_weighted(job, read_log):
    burnish.train(job, rollouts=job["rollouts"] | {"max_staleness": 2}, optimizer={"lr": 3e-2}, steps=5)
    records = read_log()
    assert [record["sampling/staleness"] for record in records] == [0, 1, 2, 2, 2]
    assert {(s["step"], s["version"]) for s in read_log("samples.jsonl")} == {
        (1, 0),
        (2, 0),
        (3, 0),
        (4, 1),
        (5, 2),
    }
    assert records[-1]["sampling/raw_importance_sampling_ratio/max"] > 1.05


def test_check_samples_on_the_server(job, tmp_path):
    assert burnish.check(job).batches >= 2
    assert not list(tmp_path.iterdir())


def test_the_wrong_model_is_found(job, tmp_path):
    other = transformers.AutoModelForCausalLM.from_pretrained(job["model"])
    tiny.jolt(other.parameters(), 0.1, seed=1)
    other.save_pretrained(tmp_path / "other")
    tiny.tokenizer().save_pretrained(tmp_path / "other")
    with pytest.raises(RunFailed, match="has another model than the trainer"):
        burnish.train(job, model=tmp_path / "other")


def test_log_probabilities_without_the_temperature_are_refused(job):
    with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
        burnish.train(job, temperature=0.7)


def servers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] * ("--generation-config" in child.cmdline())
    return found


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_burnish_starts_a_server_for_all_weights_and_again_when_it_dies_or_hangs(
    python, model, tmp_path, read_log, fault
):
    workers = []

    class Fault:
        def on_step(self, run, record):
            (server,) = servers()
            family = [server, *server.children(recursive=True)]
            listening = [c for each in family for c in each.net_connections() if c.status == "LISTEN"]
            assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
            workers.extend(family)
            if run.step == 2:
                getattr(server, fault)()

    rollouts = {"engine": "vllm", "python": python, "options": OPTIONS}
    if fault == "suspend":
        rollouts["timeout"] = 5 if python == sys.executable else 30
    job = jobs.job("grpo", model, tmp_path / "run", lora=None, temperature=0.8, rollouts=rollouts)
    burnish.train(job, callbacks=[Fault()])
    assert agrees(records := read_log())
    assert len(records) == 4
    assert records[-1]["kl"] > 1e-3
    alive = psutil.wait_procs(workers, 5)[1]
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
