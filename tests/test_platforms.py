"""What Windows and MPS do otherwise, as far as it can be imitated here."""

import io
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch

import burnish
from burnish.cli.talk import talk
from burnish.errors import is_out_of_memory
from burnish.logs import files
from burnish.model import devices
from burnish.training import cluster


@pytest.fixture
def in_use(monkeypatch):
    """The files that were moved, replaced or deleted while open or mapped, which Windows refuses."""
    if sys.platform != "linux":
        pytest.skip("it reads Linux's list of mapped files")
    found = []

    def watch(owner, name):
        own = getattr(owner, name)

        def watched(*paths, **options):
            process = psutil.Process()
            maps = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
            targets = tuple(f"{Path(path).resolve()}/" for path in paths)
            held = {*maps, *(file.path for file in process.open_files())}
            found.extend(path for path in held if f"{path}/".startswith(targets))
            return own(*paths, **options)

        monkeypatch.setattr(owner, name, watched)

    for owner, name in ((os, "rename"), (os, "replace"), (shutil, "rmtree")):
        watch(owner, name)
    return found


class Remembers:
    state = torch.ones(4)

    def on_step(self, run, record): ...

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def test_no_file_is_moved_or_deleted_while_it_is_in_use(supervised, tmp_path, in_use):
    config = supervised | {"method": "dpo", "keep_checkpoints": 1, "callbacks": [Remembers()]}
    burnish.train(config, steps=1)
    final = burnish.train(config, steps=2).final
    burnish.export(final.parent, tmp_path / "adapter", format="adapter")
    with burnish.Learner(final, device="cpu") as learner:
        learner.save(final)
    assert in_use == []


def test_windows_flushes_a_file_in_binary_mode(tmp_path, monkeypatch):
    (path := tmp_path / "weights").write_bytes(b"\x1a")
    binary, asked, own = 1 << 28, [], os.open
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(os, "O_BINARY", binary, raising=False)
        patch.setattr(os, "open", lambda path, flags: asked.append(flags) or own(path, flags & ~binary))
        files.sync(path)
    assert asked == [os.O_RDWR | binary]


def test_piped_messages_are_utf8_whatever_the_code_page(monkeypatch):
    sent = []
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("Grüß 你\r\n".encode("utf-8-sig")), "cp1252")
    )
    talk(SimpleNamespace(send=lambda line, show: sent.append(line), finished=True))
    assert sent == ["Grüß 你"]


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_gpus_without_nccl_use_gloo(monkeypatch, has_nccl, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert cluster.backend() == expected


@pytest.mark.parametrize(
    "words",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 2147483648 bytes.",
        "MPS backend out of memory (MPS allocated: 17.4 GiB)",
        "Invalid buffer size: 12.30 GiB",
    ],
)
def test_each_platforms_words_for_no_memory_are_known(words):
    assert is_out_of_memory(RuntimeError(words))


@pytest.mark.parametrize("fast", [True, False])
def test_attention_as_on_mps_needs_no_fused_kernel(model_folder, monkeypatch, request, capsys, fast):
    def outcome():
        engine = {"fast": fast, "kernels": False}
        with burnish.Learner(model_folder(), lora=None, device="cpu", engine=engine) as learner:
            (group,) = learner.sample(["One?"], n=3, max_new_tokens=4)
            learner.forward_backward(group, lambda logprobs: -logprobs)
            gradient = torch.cat([parameter.grad.flatten() for parameter in learner.model.parameters()])
        return [trajectory.tokens for trajectory in group], gradient

    expected = outcome()
    devices.UNFUSED_ATTENTION.add("cpu")
    request.addfinalizer(lambda: devices.UNFUSED_ATTENTION.remove("cpu"))
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    tokens, gradient = outcome()
    assert tokens == expected[0] and tiny.relative_error(gradient, expected[1]) < 1e-5
    assert "slower path" not in capsys.readouterr().err
