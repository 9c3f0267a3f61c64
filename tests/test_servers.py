"""Servers that fail, mislead or are several, and ranks that share a model. The servers are stand-ins."""

import itertools
import json
import shutil
import signal
import threading
import time

import jobs
import pytest
import tiny
import torch
import transformers
from processes import torchrun
from safetensors.torch import load_file, save_file
from stand_in import Refusal, StandIn
from test_off_policy import Counting

import burnish
from burnish.config.load import load_config
from burnish.errors import InputError, RunFailed
from burnish.learner.token_learner import TokenLearner
from burnish.methods import look_ahead
from burnish.rollout.vllm.launch import _flag, _visible
from burnish.training import interrupts


@pytest.fixture
def serve(model_folder):
    started = []

    def start(model=None, **options):
        started.append(StandIn(model or model_folder(), **options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def train(model_folder, tmp_path):
    def run(servers, output="run", rollouts=(), model=None, **changes):
        rollouts = {"engine": "vllm", "base_url": [server.url for server in servers], **dict(rollouts)}
        job = jobs.job("grpo", model or model_folder(), tmp_path / output, rollouts=rollouts, **changes)
        return burnish.train(job).output

    return run


def is_training(path, body):
    return path == "/v1/completions" and body["temperature"] and body["max_tokens"] == 8


def at_requests(numbers, act):
    """A fault at some of the training requests."""
    count = itertools.count()
    return lambda path, body: is_training(path, body) and next(count) in numbers and act()


def refuse(status=500):
    raise Refusal(status, "it is out of order")


@pytest.mark.parametrize(("lora", "staleness"), [({"rank": 4}, 0), (None, 2)])
def test_faults_change_nothing_that_is_trained(serve, train, capsys, lora, staleness):
    settings = {"lora": lora, "rollouts": {"max_staleness": staleness, "timeout": 2, "concurrency": 2}}
    clean = jobs.outcome(train([serve()], "clean", **settings))
    flaky = serve(before=at_requests(range(3, 100, 5), refuse))
    forgetful = serve(before=at_requests({2, 9}, lambda: forgetful.restart()))
    slow = serve(before=at_requests(range(4, 100), lambda: time.sleep(3)))
    (dead := serve()).stop()
    assert jobs.outcome(train([flaky, forgetful, slow, dead], **settings)) == clean
    shown = " ".join("".join(capsys.readouterr()).split())
    assert all(f"The server {server.url} failed" in shown for server in (flaky, forgetful, slow, dead))


@pytest.mark.parametrize("staleness", [0, 1])
def test_with_no_server_left_the_run_saves_and_resumes(serve, train, tmp_path, read_log, staleness):
    server = serve()

    class Stop:
        def on_step(self, run, record):
            if run.step == 3:
                server.stop()

    settings = {"rollouts": {"patience": 0.5, "max_staleness": staleness}, "steps": 6, "eval_every": None}
    with pytest.raises(RunFailed, match=f"No vLLM server is left.*{server.url}: Connect"):
        train([server], callbacks=[Stop()], **settings)
    assert (tmp_path / "run" / f"checkpoint-{len(read_log())}").is_dir()
    train([serve()], **settings)
    train([serve()], "clean", **settings)
    ours, clean = (read_log("samples.jsonl", run) for run in ("run", "clean"))
    assert [(s["step"], s["prompt"]) for s in ours] == [(s["step"], s["prompt"]) for s in clean]
    assert all(0 <= sample["step"] - 1 - sample["version"] <= staleness for sample in ours)
    assert staleness or ours == clean


def test_a_server_that_forgets_all_weights_during_a_batch_is_given_them_again(serve, train, read_log):
    """It is the only one, so the run cannot end before that."""
    labels = []
    forgetful = serve(before=at_requests({14}, lambda: labels.append(forgetful.label) or forgetful.restart()))
    train([forgetful], lora=None)
    assert len(labels) == 1 and labels[0] != "default" and forgetful.label != "default"
    assert all(record["sampling/sampling_logp_difference/max"] < 1e-4 for record in read_log())


def test_a_server_that_comes_back_is_waited_for(serve, train, read_log):
    server = serve()

    class Outage:
        def on_step(self, run, record):
            if run.step == 1:
                server.stop()
                threading.Timer(1, server.revive).start()

    train([server], callbacks=[Outage()], lora=None)
    assert all(record["sampling/sampling_logp_difference/max"] < 1e-4 for record in read_log())


def test_two_brief_faults_far_apart_do_not_use_up_the_patience(serve, train, read_log):
    """One request meets both, and others are answered in between."""
    seeds, refusals = [], []

    def before(path, body):
        if is_training(path, body):
            seeds.append(body["seed"])
            if body["seed"] == seeds[0] and len(refusals) < 2:
                refusals.append(refuse)
                refuse()

    rollouts = {"patience": 0.05, "concurrency": 1}  # a server that fails is left out for 0.2 s
    servers = [serve(before=before), serve(before=before)]
    train(servers, rollouts=rollouts, steps=1)
    assert len(refusals) == 2 and len(read_log()) == 1


def test_a_signal_does_not_wait_for_a_server_that_hangs(serve, train, tmp_path, monkeypatch):
    """A reward with a state is waited for after each step."""
    monkeypatch.setattr(interrupts, "_GRACE_SECONDS", 0.1)
    over, waited = threading.Event(), []

    def hang():
        threading.Timer(0, lambda: stepped.wait(60) and signal.raise_signal(signal.SIGINT)).start()
        waited.append(over.wait(60))

    stepped, step = threading.Event(), TokenLearner.step
    monkeypatch.setattr(TokenLearner, "step", lambda *given: stepped.set() or step(*given))
    monkeypatch.setattr(look_ahead, "_SECONDS_TO_SAVE", 0.1)
    server = serve(before=at_requests({23}, hang))  # the last of the second batch
    with pytest.raises(KeyboardInterrupt):
        train([server], rollouts={"max_staleness": 1}, rewards=[Counting()], eval_every=None)
    assert not waited and (tmp_path / "run/checkpoint-1").is_dir()
    over.set()


def test_a_student_learns_from_what_a_server_draws_ahead(serve, model_folder, tmp_path, read_log):
    job = jobs.job("distill", model_folder(), tmp_path / "run", teacher=model_folder("gemma2"))
    burnish.train(job, rollouts={"engine": "vllm", "base_url": serve().url, "max_staleness": 1})
    assert [record["sampling/staleness"] for record in read_log()] == [0, 1, 1, 1]
    assert all(record["grad_norm"] > 0 for record in read_log())


def test_groups_are_spread_and_an_episode_stays(serve, train, chatty_folder):
    servers = [serve(chatty_folder()) for _ in range(3)]
    environment = {"use": f"{jobs.__file__}:Echo", "max_turns": 3, "concurrency": 4}  # a group at a time
    train(servers, model=chatty_folder(), environment=environment, max_new_tokens=40, steps=1)
    for server in servers:
        prompts = [
            body["prompt"] for body in server.asked if body["temperature"] and body.get("stop_token_ids")
        ]
        first = min(prompts, key=len)
        assert prompts.count(first) == 4 < len(prompts)
        assert all(prompt[: len(first)] == first for prompt in prompts)


@pytest.mark.parametrize("lora", [{"rank": 4}, None])
def test_weights_that_a_server_does_not_take_up_end_the_run(serve, train, model_folder, tmp_path, lora):
    first = tmp_path / "first"

    def keep_the_first(path, body):
        for holder, key in ((body, "lora_path"), (body.get("kwargs", {}), "weights_path")):
            if key in holder:
                if not first.exists():
                    shutil.copytree(holder[key], first)
                holder[key] = str(first)

    with pytest.raises(
        RunFailed, match="stale weights: it was given those of step 1, and computes as those of step 0"
    ):
        train([serve(before=keep_the_first)], lora=lora)
    assert (tmp_path / "run/checkpoint-1").is_dir()


def test_a_layer_that_a_server_leaves_out_ends_the_run(serve, train):
    def drop_a_layer(path, body):
        if "lora_path" in body:
            tensors = load_file(file := f"{body['lora_path']}/adapter_model.safetensors")
            save_file({key: value * ("1.mlp.up" not in key) for key, value in tensors.items()}, file)

    with pytest.raises(RunFailed, match="has taken up only some of the weights"):
        train([serve(before=drop_a_layer)])


@pytest.mark.parametrize(
    ("forced", "is_raw", "cause"),
    [
        ({"top_k": 20}, True, "sampling settings of its own: its samples are .* more likely"),
        ({"temperature": 0.5}, True, "sampling settings of its own"),
        ({"temperature": 0.5}, False, "sampling settings of its own: the log-probabilities"),
        ({"max_tokens": 3}, True, "after 3 of 16 tokens, by a limit"),
        ({"stop_token_ids": list(range(100))}, True, "a stop token of its own"),
    ],
)
def test_settings_that_a_server_forces_end_the_run(serve, train, forced, is_raw, cause):
    odd = serve(is_raw=is_raw, before=lambda _, body: "seed" in body and body.update(forced))
    with pytest.raises(burnish.BurnishError, match=f"{odd.url} .*{cause}"):
        train([serve(), odd])


@pytest.mark.parametrize(("lora", "staleness"), [({"rank": 4}, 0), (None, 1)])
@pytest.mark.parametrize("is_late", [False, True], ids=["restarted", "late"])
def test_settings_of_a_server_that_starts_during_the_run_end_it(
    serve, train, read_log, lora, staleness, is_late
):
    odd = serve()
    if is_late:
        odd.stop()

    class Start:
        def on_step(self, run, record):
            if run.step == 1:
                odd.before = lambda _, body: "seed" in body and body.update(top_k=20)
                odd.revive() if is_late else odd.restart()

    with pytest.raises(RunFailed, match=f"{odd.url} applies sampling settings of its own"):
        train(
            [serve(), odd], callbacks=[Start()], lora=lora, rollouts={"max_staleness": staleness}, steps=999
        )
    assert read_log()


@pytest.mark.parametrize("lora", [{"rank": 4}, None])
def test_sampling_is_tried_only_once_on_a_server_that_stays_up(serve, train, lora):
    train([server := serve(before=at_requests({3}, refuse))], lora=lora)
    assert sum(body["n"] for body in server.asked if body["n"] > 1) == 256


@pytest.mark.parametrize(
    ("options", "lora", "advice"),
    [({"lora": False}, {"rank": 4}, "--enable-lora"), ({"dev_mode": False}, None, "VLLM_SERVER_DEV_MODE=1")],
)
def test_a_missing_endpoint_is_explained(serve, train, options, lora, advice):
    with pytest.raises(InputError, match=advice):
        train([serve(**options)], lora=lora)


def test_what_a_server_cannot_take_is_refused_before_the_first_step(
    serve, train, chatty_folder, family_folder
):
    (server := serve(chatty_folder())).longest = 100
    with pytest.raises(InputError, match="at most 100 tokens, and this run needs 2,048"):
        train([server], model=chatty_folder(), environment=f"{jobs.__file__}:Echo")
    with pytest.raises(InputError, match="LoRA on fused experts"):
        train([server], model=family_folder("qwen3_moe"), lora={"targets": ["experts"]})


def test_the_key_comes_from_the_environment_and_reaches_no_file(serve, train, monkeypatch, capsys):
    server, rollouts = serve(key="right-secret"), {"api_key_env": "OUR_KEY"}
    monkeypatch.setenv("OUR_KEY", "wrong-secret")
    with pytest.raises(InputError, match="accepts in OUR_KEY") as refusal:
        train([server], rollouts=rollouts)
    monkeypatch.setenv("OUR_KEY", "right-secret")
    run = train([server], rollouts=rollouts, steps=1)
    assert (
        burnish.evaluate(run, top_p=0.9, data=jobs.job("grpo", "", "")["data"]).step == 1
    )  # built-in engine
    written = [path.read_bytes() for path in run.rglob("*") if path.is_file()]
    said = (str(refusal.value) + "".join(capsys.readouterr())).encode()
    assert not any(b"t-secret" in text or b"g-secret" in text for text in (*written, said))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollouts": {"base_url": "http://127.0.0.1:1"}}, "Set rollouts.engine=vllm"),
        ({"rollouts": {"engine": "vllm", "base_url": "127.0.0.1:8000"}}, "addresses such as"),
        ({"rollouts": {"engine": "vllm", "base_url": "http://me:hunter2@127.0.0.1"}}, "no password"),
        ({"rollouts": {"engine": "vllm", "api_key_env": "sk-hunter2"}}, "name of an environment variable"),
        ({"rollouts": {"engine": "vllm", "options": {"api-key": "hunter2"}}}, "has a secret"),
        ({"rollouts": {"engine": "vllm", "options": {"--hos": "x"}}}, "start vLLM yourself"),
        (
            {"rollouts": {"engine": "vllm", "base_url": "http://127.0.0.1", "devices": 1}},
            "that Burnish starts",
        ),
        ({"rollouts": {"engine": "vllm"}, "top_p": 0.9}, "would be biased"),
        ({"rollouts": {"engine": "vllm"}, "lora": {"tokens": ["a"]}}, "cannot load an adapter"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, changes, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_config(settings | changes, {})
    assert "hunter2" not in str(refusal.value)


def test_a_missing_vllm_is_named(settings):
    with pytest.raises(InputError, match="pip install vllm"):
        burnish.train(settings, rollouts={"engine": "vllm"})
    with pytest.raises(InputError, match=r"No such file.*Check rollouts\.python"):
        burnish.train(settings, rollouts={"engine": "vllm", "python": "/no/such/python"})


def test_devices_and_options_become_vllms(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    assert _visible([1, 2]) == "5,7"
    with pytest.raises(InputError, match="only 3 GPUs"):
        _visible([3])
    options = {"a_b": 0.5, "c": True, "d": False, "e": None, "f": {"g": 1}, "h": ["i", "j"]}
    flags = [word for option in options.items() for word in _flag(*option)]
    assert flags == ["--a-b", "0.5", "--c", "--no-d", "--f", '{"g": 1}', "--h", "i", "j"]


RANKS = {  # the architecture, and settings
    "lora": ("llama", {"rollouts": {"max_staleness": 1}, "engine": {"tokens_per_pass": 40}}),
    "all": ("llama", {"lora": None, "rollouts": {"max_staleness": 1}}),
    "plain": ("gpt2", {"engine": {"fast": False, "checkpointing": True}}),
    "hybrid": ("qwen3_5_text", {}),
    "experts": ("qwen3_moe", {"lora": None}),
}


@pytest.fixture(scope="module")
def spread(tmp_path_factory, model_folder, family_folder):
    """Each case is trained for 2 steps on three ranks, and resumed for 2 more on two."""
    folder, configs, servers = tmp_path_factory.mktemp("spread"), {}, []
    for name, (kind, changes) in RANKS.items():
        servers.append(StandIn(model := (model_folder if kind in tiny.FAST else family_folder)(kind)))
        rollouts = {"engine": "vllm", "base_url": servers[-1].url, **changes.get("rollouts", {})}
        watch = {"callbacks": [f"{jobs.__file__}:HeldShare"], "rollouts": rollouts}
        configs[name] = jobs.job("grpo", model, folder / name, **changes | watch)
    for ranks, steps in ((3, 2), (2, 4)):
        (folder / "jobs.json").write_text(json.dumps([each | {"steps": steps} for each in configs.values()]))
        torchrun(ranks, jobs.__file__, folder / "jobs.json")
    yield folder, configs
    for server in servers:
        server.stop()


def weights(run):
    if (run / "final/adapter_config.json").exists():
        state = load_file(run / "final/adapter_model.safetensors")
    else:
        state = transformers.AutoModelForCausalLM.from_pretrained(run / "final").state_dict()
    return torch.cat([tensor.flatten() for _, tensor in sorted(state.items())])


@pytest.mark.parametrize("name", RANKS)
def test_ranks_that_hold_only_their_rows_match_one_process(spread, tmp_path, read_log, name):
    folder, configs = spread
    alone = burnish.train(configs[name], output=tmp_path / "run").output
    assert read_log("samples.jsonl", folder / name) == read_log("samples.jsonl")
    for found, expected in zip(read_log(run=folder / name), read_log(), strict=True):
        assert found["held"] < 0.6 * expected["held"]
        for key in ("loss", "grad_norm", "kl", "sampling/importance_sampling_ratio/max"):
            assert found[key] == pytest.approx(expected[key], rel=1e-3, abs=2e-5)
    assert tiny.relative_error(weights(folder / name), weights(alone)) < 1e-5
    assert f"path: {'plain' if name == 'plain' else 'fast'}" in (folder / name / "config.yaml").read_text()
