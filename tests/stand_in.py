"""Answers on loopback as vLLM does, with a real model, and has faults on demand.

tests/test_server_contract.py holds it and the real one to the same tests. As a script it takes vLLM's flags.
"""

import argparse
import json
import os
import threading
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import torch
import transformers

_COMPUTING = threading.Lock()  # for all servers, since loading a model changes torch's global state


class Refusal(Exception):
    pass


class StandIn:
    """`before(path, body)` may sleep, restart the server, change the body or raise Refusal(status, words)."""

    longest = 2048

    def __init__(self, model, port=0, key=None, is_raw=True, lora=True, dev_mode=True, before=None):
        self.model, self.key, self.is_raw, self.before = model, key, is_raw, before
        self.asked, self.routes = [], {"/v1/models": self._cards, "/v1/completions": self._complete}
        self.routes["/tokenize"] = self._tokenize
        if lora:
            self.routes |= {"/v1/load_lora_adapter": self._load, "/v1/unload_lora_adapter": self._unload}
        if dev_mode:
            self.routes |= {"/collective_rpc": self._reload, "/update_weight_version": self._set_label}
            self.routes["/weight_info"] = lambda _: {"weight_version": self.label}
        self.restart()
        self._listen(port)

    def restart(self):
        with _COMPUTING:
            self.models, self.label = {self.model: _read(self.model)}, "default"

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def revive(self):
        self.restart()
        self._listen(self._http.server_port)

    def _listen(self, port):
        server = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                try:
                    status, reply = 200, server._route(self.path, body, self.headers.get("Authorization"))
                except Refusal as refusal:
                    status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
                with suppress(ConnectionError):
                    self.send_response(status)
                    self.send_header("Content-Type", "application/json")
                    self.end_headers()
                    self.wfile.write(json.dumps(reply).encode())

            do_GET = do_POST = answer

            def log_message(self, *_):
                pass

        class Http(ThreadingHTTPServer):
            request_queue_size, block_on_close = 512, False

        self._http = Http(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()

    def _route(self, path, body, authorization):
        if self.key and path.startswith("/v1") and authorization != f"Bearer {self.key}":
            raise Refusal(401, f"{authorization} is not known")
        if path not in self.routes:
            raise Refusal(404, "Not Found")
        if self.before:
            self.before(path, body)
        with _COMPUTING, torch.no_grad():
            return self.routes[path](body)

    def _cards(self, _):
        return {"data": [{"id": name, "max_model_len": self.longest} for name in self.models]}

    def _tokenize(self, body):
        tokenizer = transformers.AutoTokenizer.from_pretrained(body["model"])
        return {"tokens": tokenizer.encode(body["prompt"], add_special_tokens=body["add_special_tokens"])}

    def _load(self, body):
        if body["lora_name"] in self.models:
            raise Refusal(400, "it has already been loaded")
        self.models[body["lora_name"]] = peft.PeftModel.from_pretrained(_read(self.model), body["lora_path"])

    def _unload(self, body):
        if not self.models.pop(body["lora_name"], None):
            raise Refusal(404, "it cannot be found")

    def _reload(self, body):
        assert body["method"] == "reload_weights"
        self.models[self.model] = _read(body["kwargs"]["weights_path"])

    def _set_label(self, body):
        self.label = body["new_version"]

    def _complete(self, body):
        if (model := self.models.get(body["model"])) is None:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        self.asked.append(body)
        predict = cache(lambda ids: model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1))
        seeds = range(first := body.get("seed", 0), first + body.get("n", 1))
        return {"choices": [self._choice(predict, body, seed) for seed in seeds]}

    def _choice(self, predict, body, seed):
        prompt, tokens, stops = body["prompt"], [], body.get("stop_token_ids", [])
        generator, logprobs, tops = torch.Generator().manual_seed(seed), [], []
        while len(tokens) < body["max_tokens"] and not (tokens and tokens[-1] in stops):
            raw = predict((*prompt, *tokens))
            scores = raw[-1] / (body["temperature"] or 1)
            if top_k := body.get("top_k"):
                scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
            drawn = torch.multinomial(scores.softmax(-1), 1, generator=generator)
            tokens.append(int(drawn if body["temperature"] else scores.argmax()))
            reported = raw[-1] if self.is_raw else scores.log_softmax(-1)
            logprobs.append(reported[tokens[-1]].item())
            named = (tokens[-1], *reported.topk(body.get("logprobs") or 0)[1].tolist())
            tops.append({f"token_id:{token}": reported[token].item() for token in named})
        choice = {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs, "top_logprobs": tops}}
        choice["finish_reason"] = "stop" if tokens[-1] in stops else "length"
        if "prompt_logprobs" in body:
            given = [
                {
                    each: {"logprob": row[each].item()}
                    for each in (token, *row.topk(body["prompt_logprobs"])[1].tolist())
                }
                for token, row in zip(prompt[1:], raw, strict=False)
            ]
            choice["prompt_logprobs"] = [None, *given]
        return choice


def _read(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--model", "--host", "--port", "--logprobs-mode"):
        parser.add_argument(flag)
    parser.add_argument("--enable-lora", action="store_true")
    flags = parser.parse_known_args()[0]
    assert flags.host == "127.0.0.1"
    StandIn(
        flags.model,
        int(flags.port),
        os.environ.get("VLLM_API_KEY"),
        flags.logprobs_mode != "processed_logprobs",
        flags.enable_lora and bool(os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")),
        bool(os.environ.get("VLLM_SERVER_DEV_MODE")),
    )
    threading.Event().wait()
