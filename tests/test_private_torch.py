"""What Burnish assumes of torch's private APIs. The package falls back in silence without some of them, so
these skip only where the build of torch lacks the library itself.
"""

import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import burnish
from burnish.model import private_torch
from burnish.model.kernels.matmul import fits_half, has_onednn

# The private names that the package may use anywhere, since they are not torch's.
NOT_TORCH = {
    *("_asdict", "_fields", "_replace"),  # of named tuples
    *("_exit", "_base_executable"),  # of os and sys
    *("_method", "_taken", "_take_older_names"),  # of our own configs for TRL, whose public names are TRL's
    *("_attn_implementation", "_from_config", "_hf_peft_config_loaded"),  # of transformers
    *("_get_dtype_plan", "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),  # of its models
    *("_apply_gate", "_apply_post_expert_norm"),  # what its experts offer to an implementation of theirs
}


@pytest.fixture
def operands():
    """An input with three dimensions, as a layer is given, a weight that fp16 holds, and a bias."""
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in ((2, 5, 24), (40, 24), (40,)))
    return x, weight.half().float(), bias


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_multiplies_by_plain_transposed_and_packed_weights(operands):
    x, weight, bias = operands
    transposed = weight.T.contiguous().T
    for given in (weight, transposed, *map(private_torch.onednn_pack, (weight, transposed))):
        for added in (bias, None):
            torch.testing.assert_close(
                private_torch.onednn_linear(x, given, added), F.linear(x, weight, added)
            )
    assert private_torch.onednn_pack(weight).is_mkldnn and has_onednn()


@pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="this build of torch has no FBGEMM"
)
def test_fbgemm_reads_weights_in_fp16_and_computes_in_fp32(operands):
    x, weight, bias = operands
    packed = private_torch.half_pack(weight)
    for added in (bias, None):  # rounding the input or the sums to fp16 would be a hundred times further off
        torch.testing.assert_close(private_torch.half_linear(x, packed, added), F.linear(x, weight, added))
    assert fits_half(weight)


def test_a_tensor_counts_writes_in_place_and_nothing_else():
    tensor = torch.zeros(4)
    start = private_torch.times_written(tensor)
    tensor.add(1), tensor.view(2, 2)
    assert private_torch.times_written(tensor) == start
    tensor.add_(1)
    written = private_torch.times_written(tensor)
    tensor[:2].zero_()
    assert start < written < private_torch.times_written(tensor)


def test_forward_hooks_are_off_inside_and_come_back_even_after_an_error():
    module, calls = torch.nn.Identity(), []
    handle = module.register_forward_pre_hook(
        lambda *_: calls.append("before"), with_kwargs=True
    )  # as FSDP's
    module.register_forward_hook(lambda *_: calls.append("after"))
    with pytest.raises(ZeroDivisionError), private_torch.without_forward_hooks([module]):
        module(1) / 0
    assert not calls
    module(1)
    handle.remove()
    module(1)
    assert calls == ["before", "after", "after"]


def test_operators_are_intercepted_after_autocast():
    seen, rows, ends = {}, torch.ones(4, 8), torch.tensor([1, 4], dtype=torch.int32)

    def compute(operator, arguments, options):
        seen[operator] = arguments[0]
        return operator(*arguments, **options)

    with private_torch.intercepted(compute):
        F.grouped_mm(rows, rows.new_ones(2, 8, 8), offs=ends)
        with torch.autocast("cpu", torch.bfloat16):
            assert (rows @ rows.T).eq(8).all()
    assert seen[private_torch.grouped_product()] is rows
    assert seen[torch.ops.aten.mm.default].dtype == torch.bfloat16


def test_every_wrapper_is_tested_here():
    def nodes(path):
        return list(ast.walk(ast.parse(Path(path).read_text(encoding="utf-8"))))

    wrappers = {node.name for node in nodes(private_torch.__file__) if isinstance(node, ast.FunctionDef)}
    assert wrappers - {"__torch_dispatch__"} <= {
        node.attr for node in nodes(__file__) if isinstance(node, ast.Attribute)
    }


def private_uses(source):
    """Types are not known, so any private name of another object counts, unless it is in `NOT_TORCH`."""

    def is_private(name):
        return name.startswith("_") and not name.endswith("__") and name not in NOT_TORCH

    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))):
                pass
            case ast.Attribute(value=ast.Name(id="self" | "cls")) | ast.Call(args=[ast.Name(id="self"), *_]):
                pass
            case ast.Attribute(value=ast.Name(id="torch"), attr="ops"):
                yield "torch.ops"
            case ast.Attribute(attr=name) if is_private(name):
                yield name
            case ast.Call(
                func=ast.Name(id="getattr" | "setattr" | "hasattr" | "delattr"),
                args=[_, ast.Constant(value=str(name)), *_],
            ) if is_private(name):
                yield name
            case ast.Import(names=names) | ast.ImportFrom(names=names):
                for alias in names:
                    path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    if path[0] == "torch" and ("ops" in path or any(map(is_private, path))):
                        yield ".".join(path)


@pytest.mark.parametrize(
    "source",
    [
        "torch.ops.aten.mm",
        "torch._C.anything",
        "self._tensor._version",
        "getattr(module, '_forward_hooks', None)",
        "import torch._dynamo",
        "from torch import ops",
        "from torch.utils._pytree import tree_map",
    ],
)
def test_a_private_use_is_recognised(source):
    assert list(private_uses(source))


def test_no_other_module_uses_a_private_torch_api():
    package = Path(burnish.__file__).parent
    found = {
        path.relative_to(package).as_posix(): uses
        for path in package.rglob("*.py")
        if (uses := sorted(set(private_uses(path.read_text(encoding="utf-8")))))
    }
    assert found.pop("model/private_torch.py")
    assert not found, "Move torch's into model/private_torch.py. Add another library's to NOT_TORCH."
