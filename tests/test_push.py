"""`export --push`, against a stand-in for the hub on loopback."""

import base64
import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import exports
import pytest
from huggingface_hub import constants

import burnish
from burnish.cli.main import main
from burnish.export import write

TOKEN = "hf_aSecretThatMustNotShow"


class Hub(BaseHTTPRequestHandler):
    """The calls of an upload. Weights go through Git LFS, and small files in the commit."""

    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if (given := self.headers.get("Authorization")) != f"Bearer {TOKEN}" or path == hub.broken:
            return 403, {"error": f"Not allowed with {given}"}
        if path == "/api/whoami-v2":
            return 200, {"name": "ana"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in hub.repositories else 200
            hub.repositories.setdefault(name, {"private": asked["visibility"] == "private", "files": {}})
            return status, {"url": f"{hub.url}/{name}"}
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"upload": {"href": f"{hub.url}/blobs/new"}}
            return 200, {"objects": [each | {"actions": upload} for each in json.loads(body)["objects"]]}
        owner, model, *action = path.removeprefix("/api/models/").split("/")
        if (repository := hub.repositories.get(name := f"{owner}/{model}")) is None:
            return 404, {"error": "Repository not found"}
        if not action:
            files = [{"rfilename": file} for file in repository["files"]]
            return 200, {"id": name, "private": repository["private"], "siblings": files}
        if action[0] == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {p: "lfs" if p.endswith((".gguf", ".safetensors")) else "regular" for p in paths}
            return 200, {"files": [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} for p in paths]}
        for file in (json.loads(line)["value"] for line in body.splitlines()[1:]):
            content = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            repository["files"][file["path"]] = content
        return 200, {"commitUrl": f"{hub.url}/{name}/commit/1", "commitOid": "1"}

    def do_GET(self):
        status, value = self.answer()
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", "application/json")
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories, server.blobs, server.broken = {}, {}, None
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-login"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    return exports.train(model_folder(), tmp_path_factory.mktemp("run"))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def command(monkeypatch, capsys, *words):
    """The exit status, and all that was printed."""
    monkeypatch.setattr(sys, "argv", ["burnish", "export", *map(str, words)])
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code, "".join(capsys.readouterr())


def test_an_upload_is_private_and_holds_the_export(hub, run, tmp_path, monkeypatch, capsys):
    options = "--format", "gguf", "--quantize", "q8_0", "--push", "tiny"
    status, said = command(monkeypatch, capsys, run, "-o", tmp_path / "export", *options)
    files = files_in(tmp_path / "export")
    assert (status, hub.repositories) == (0, {"ana/tiny": {"private": True, "files": files}})
    assert "model.gguf" in files and "ana/tiny, which is private" in said
    assert TOKEN not in said and not any(TOKEN.encode() in content for content in files.values())


def test_a_public_repository_needs_the_flag(hub, run, tmp_path, monkeypatch, capsys):
    hub.repositories["lab/tiny"] = {"private": False, "files": {"adapter_config.json": b"{}"}}
    words = run, "-o", tmp_path / "export", "--push", "lab/tiny"
    status, said = command(monkeypatch, capsys, *words)
    assert (status, "is a public repository" in said, list(tmp_path.iterdir())) == (2, True, [])

    status, said = command(monkeypatch, capsys, *words, "--public")
    assert (status, "which is public" in said, "still holds adapter_config.json" in said) == (0, True, True)
    assert b'pipeline("text-generation", "lab/tiny")' in hub.repositories["lab/tiny"]["files"]["README.md"]
    burnish.export(run, tmp_path / "new", push="new", public=True)
    assert hub.repositories["ana/new"]["private"] is False


def test_a_repository_that_became_public_during_the_export_gets_nothing(hub, run, tmp_path, monkeypatch):
    public = {"private": False, "files": {}}
    monkeypatch.setattr(write, "model_card", lambda *_: str(hub.repositories.setdefault("ana/tiny", public)))
    with pytest.raises(burnish.InputError, match="nothing was uploaded"):
        burnish.export(run, tmp_path / "export", push="tiny")
    assert public["files"] == {} and (tmp_path / "export/model.safetensors").is_file()


def test_a_private_repository_stays_private(hub, run, tmp_path, capsys):
    hub.repositories["ana/tiny"] = {"private": True, "files": {}}
    burnish.export(run, tmp_path / "export", push="tiny", public=True)
    assert "was private, and stays so" in capsys.readouterr().out


def test_a_failed_upload_keeps_the_export_and_the_secret(hub, run, tmp_path, monkeypatch, capsys):
    hub.broken = "/api/models/ana/tiny/commit/main"
    status, said = command(monkeypatch, capsys, run, "-o", tmp_path / "export", "--push", "tiny")
    assert (status, TOKEN in said, "Not allowed with Bearer ***" in said) == (1, False, True)
    assert f"hf upload ana/tiny {tmp_path / 'export'} --private" in said
    assert {"model.safetensors", "README.md"} <= files_in(tmp_path / "export").keys()


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("", "tiny", "Set HF_TOKEN"),
        ("hf_wrong", "tiny", "Check HF_TOKEN"),
        (TOKEN, "a/b/c", "'push' is 'a/b/c'"),
    ],
)
def test_an_upload_that_cannot_work_is_refused_before_the_export(
    hub, run, tmp_path, monkeypatch, token, name, message
):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(burnish.InputError, match=message) as refusal:
        burnish.export(run, tmp_path / "export", push=name)
    assert "hf_" not in str(refusal.value) and not hub.repositories and not list(tmp_path.iterdir())
