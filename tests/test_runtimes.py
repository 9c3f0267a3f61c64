"""GGUF exports in llama.cpp and Ollama themselves, on loopback. `make test-runtimes` runs these."""

import os
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache

import exports
import httpx2
import peft
import pytest
import tiny
import torch
import transformers
from exports import AWKWARD, FAMILIES, FORM, HARDER_SYSTEM, SYSTEM, chat, in_form

import burnish

pytestmark = pytest.mark.runtimes

# What a caller sends, and what training would have been given for it.
CONVERSATIONS = [
    (chat("Is 7 odd?"), chat(in_form("Is 7 odd?"))),
    (chat(in_form("Is 7 odd?")), chat(in_form("Is 7 odd?"))),
    (chat(in_form("Is 7 odd?").strip()), chat(in_form("Is 7 odd?"))),
    (chat("é", system=" Be brief.\n"), chat(in_form("é"), system=" Be brief.\n")),
    (chat("A", " Yes.\n", AWKWARD[0]), chat(in_form("A"), " Yes.\n", in_form(AWKWARD[0]))),
    (
        chat("A", "Yes.", "B", "No.", AWKWARD[1], system="Be brief."),
        chat(in_form("A"), "Yes.", in_form("B"), "No.", in_form(AWKWARD[1]), system="Be brief."),
    ),
]
ROUNDING = 0.05  # of a log-probability. Both runtimes keep keys and values in 16 bits


@contextmanager
def serving(command, port, log, health, environment=None):
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)

    def post(path, **body):
        response = client.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    try:
        for _ in range(1200):
            assert process.poll() is None, log.read_text(errors="replace")[-3000:]
            with suppress(httpx2.TransportError):
                if client.get(health).is_success:
                    break
            time.sleep(0.1)
        yield post
    finally:
        client.close()
        process.terminate()
        process.wait()


def llama_server(folder):
    port = tiny.free_port()
    command = ["llama-server", "--model", folder / "model.gguf", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--threads", "1", "--ctx-size", "1024", "--parallel", "1", "--no-warmup", "--offline"]
    return serving(command, port, folder.with_suffix(".log"), "/health")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Creates a model from an export, and gives the function that posts to the server about it."""
    home, port = tmp_path_factory.mktemp("ollama"), tiny.free_port()
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
    with serving(["ollama", "serve"], port, home / "log", "/", environment) as post:

        def create(folder):
            name = folder.parent.name.lower()
            command = ["ollama", "create", name, "-f", folder / "Modelfile"]
            result = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            options = {"num_thread": 1, "num_predict": 1}
            return lambda path, **body: post(path, model=name, stream=False, options=options, **body)

        yield create


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(family):
        folder = tmp_path_factory.mktemp(family)
        system = HARDER_SYSTEM if list(FAMILIES).index(family) % 2 else SYSTEM
        options = {"enable_thinking": False} if family == "qwen3" else {}
        model = exports.save_model(folder / "model", family)
        run = exports.train(model, folder / "run", options, system_prompt=system, prompt_template=FORM)
        return run, burnish.export(run, folder / "gguf", format="gguf")

    return export


def load(run, **changes):
    """The trained model in plain peft, and its tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "final")
    base = peft.PeftConfig.from_pretrained(run / "final").base_model_name_or_path
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **options, **changes)
    return peft.PeftModel.from_pretrained(model, run / "final").requires_grad_(False).eval(), tokenizer


def load_as_in_ollama(run, family):
    """Ollama's own code for Gemma 3 lets a sliding layer see one token more than its window."""
    return load(run, **{"sliding_window": exports.WINDOW + 1} if family == "gemma3" else {})


def logprobs(model, ids):
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def check_llama_cpp(post, model, tokenizer, ids, tolerance=ROUNDING):
    """The likeliest tokens are as likely as in transformers."""
    # The server reports nothing for a token that is half a character, so a whole one is forced.
    forced = {"logit_bias": [[tokenizer.convert_tokens_to_ids("a"), 1000]], "n_predict": 1, "n_probs": 5}
    top = post("/completion", prompt=ids, **forced)["completion_probabilities"][0]["top_logprobs"]
    expected = logprobs(model, ids)[-1, [entry["id"] for entry in top]].tolist()
    assert len(top) == 5 and [entry["logprob"] for entry in top] == pytest.approx(expected, abs=tolerance)


def check_greedy(post, model, tokenizer, ids):
    """The file asks for greedy decoding. The server refuses broken characters, so only ASCII is allowed."""
    size = model.config.vocab_size
    banned = [index for index in range(size) if not tokenizer.decode([index]).isascii()]
    options = {"n_predict": 8, "return_tokens": True, "logit_bias": [[index, False] for index in banned]}
    tokens = post("/completion", prompt=ids, **options)["tokens"]
    expected = logprobs(model, ids + tokens)[len(ids) - 1 : -1].index_fill(1, torch.tensor(banned), -1e9)
    assert tokens and (expected.max(-1).values - expected[range(len(tokens)), tokens]).max() < ROUNDING


def server_ids(post, messages):
    text = post("/apply-template", messages=messages)["prompt"]
    return post("/tokenize", content=text, add_special=True)["tokens"]


def check_ollama(post, model, tokenizer, messages, ids, tolerance=ROUNDING):
    """Ollama shows no ids. It shows its prompt and their number, and any other id would move the logits."""
    text = post("/api/chat", messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
    trained = tokenizer.decode(ids).removeprefix(tokenizer.bos_token or "")
    assert text.removeprefix(tokenizer.bos_token or "").lstrip(" ") == trained.lstrip(" ")
    # It too reports nothing for half a character, so the answer is held to be 1.
    answer = post("/api/chat", messages=messages, logprobs=True, top_logprobs=5, format={"const": 1})
    assert answer["prompt_eval_count"] == len(ids)
    found = [entry["logprob"] for entry in answer["logprobs"][0]["top_logprobs"]]
    assert found == pytest.approx(logprobs(model, ids)[-1].topk(5).values.tolist(), abs=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_tokens_and_the_logits_of_training(exported, family):
    run, folder = exported(family)
    model, tokenizer = load(run)
    prompts = exports.trained_ids(run, [trained for _, trained in CONVERSATIONS])
    with llama_server(folder) as post:
        for text in (tokenizer.eos_token + text for text in AWKWARD):
            ids = tokenizer.encode(text, add_special_tokens=False)
            assert post("/tokenize", content=text)["tokens"] == ids
            assert post("/detokenize", tokens=ids[1:])["content"] == text.removeprefix(tokenizer.eos_token)
        for (sent, _), ids in zip(CONVERSATIONS, prompts, strict=True):
            assert server_ids(post, sent) == ids
            check_llama_cpp(post, model, tokenizer, ids)
        check_greedy(post, model, tokenizer, prompts[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_ollama_gives_the_prompt_and_the_logits_of_training(exported, ollama, family):
    run, folder = exported(family)
    model, tokenizer, post = *load_as_in_ollama(run, family), ollama(folder)
    conversations = list(CONVERSATIONS)
    if family == "qwen3":
        reply = "<think>\nHm.\n</think>\n\nYes."
        conversations.append((chat("A", reply, "B"), chat(in_form("A"), reply, in_form("B"))))
    prompts = exports.trained_ids(run, [trained for _, trained in conversations])
    for (sent, _), ids in zip(conversations, prompts, strict=True):
        check_ollama(post, model, tokenizer, sent, ids)


@pytest.mark.parametrize("family", ["llama2", "llama3", "gemma3"])
@pytest.mark.parametrize(
    "data", [{}, {"system_prompt": SYSTEM, "prompt_template": FORM}], ids=["bare", "set"]
)
def test_a_model_that_was_trained_on_raw_text_continues_each_message(tmp_path, ollama, family, data):
    run = exports.train(exports.save_model(tmp_path / "model", family), tmp_path / "run", chat=False, **data)
    folder = burnish.export(run, tmp_path / "gguf", format="gguf")
    (ids,) = exports.trained_ids(run, [in_form("Is 7 odd?") if data else "Is 7 odd?"])
    model, tokenizer, post = *load_as_in_ollama(run, family), ollama(folder)
    with llama_server(folder) as server:
        for sent in (chat("Is 7 odd?"), chat("A", "Yes.", "Is 7 odd?")):
            assert server_ids(server, sent) == ids
            check_ollama(post, model, tokenizer, sent, ids)


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("f32", ROUNDING), ("bf16", 0.1), ("q8_0", 0.2), ("q5_1", 0.8)]
)
def test_each_kind_of_file_runs(exported, tmp_path, kind, tolerance):
    run, whole = exported("llama3")
    folder = burnish.export(run, tmp_path / "gguf", format="gguf", quantize=kind)
    assert sorted(path.name for path in folder.iterdir()) == ["Modelfile", "README.md", "model.gguf"]
    size, whole_size = ((each / "model.gguf").stat().st_size for each in (folder, whole))
    assert (size < whole_size) == kind.startswith("q")
    with llama_server(folder) as post:
        (ids,) = exports.trained_ids(run, [CONVERSATIONS[0][1]])
        assert server_ids(post, CONVERSATIONS[0][0]) == ids
        check_llama_cpp(post, *load(run), ids, tolerance)


def test_a_published_model_answers_as_it_does_in_transformers_and_stops(tmp_path, ollama):
    data = {"system_prompt": "Answer in a few words.", "prompt_template": "Question: {question}"}
    run = exports.train("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "run", lr=1e-4, **data)
    folder = burnish.export(run, tmp_path / "gguf", format="gguf")
    model, tokenizer, post = *load(run), ollama(folder)
    questions = ["What is the capital of France?", "What is 12 + 30?"]
    prompts = exports.trained_ids(run, [f"Question: {question}" for question in questions])
    with llama_server(folder) as server:
        for text in AWKWARD:
            assert server("/tokenize", content=text)["tokens"] == tokenizer.encode(text)
        for question, ids in zip(questions, prompts, strict=True):
            written = model.generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)[0, len(ids) :]
            assert written[-1] == tokenizer.eos_token_id
            assert server_ids(server, chat(question)) == ids
            check_ollama(post, model, tokenizer, chat(question), ids, 3 * ROUNDING)  # over 30 layers
            answers = [
                server("/v1/chat/completions", messages=chat(question), max_tokens=40),
                post("/v1/chat/completions", messages=chat(question), max_tokens=40, temperature=0),
            ]
            for (choice,) in (answer["choices"] for answer in answers):
                assert choice["message"]["content"] == tokenizer.decode(written[:-1])
                assert choice["finish_reason"] == "stop"
