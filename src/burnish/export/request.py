"""What `burnish export` is asked for. Whatever can be refused without torch is refused here."""

import os
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from burnish.errors import InputError, brief, require, suggest

FORMATS = ("merged", "adapter", "gguf")
DTYPES = ("float32", "bfloat16", "float16")
# The kinds of GGUF file that the gguf package writes, and those that llama-quantize makes from f16.
DIRECT_KINDS = ("f32", "f16", "bf16", "q8_0")
SMALLER_KINDS = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)
_CONVERTER = "convert_hf_to_gguf.py"


@dataclass(frozen=True)
class Request:
    folder: Path
    format: str
    dtype: str
    quantize: str  # for GGUF
    converter: Path | None  # llama.cpp's script


def read_request(
    output: str | os.PathLike[str],
    format: str,
    dtype: str,
    quantize: str | None,
    converter: str | os.PathLike[str] | None,
) -> Request:
    format, dtype, kind = str(format).lower(), str(dtype).lower(), str(quantize or "f16").lower()
    require(format in FORMATS, "format", format, "merged, adapter or gguf")
    require(dtype in DTYPES, "dtype", dtype, "float32, bfloat16 or float16")
    if dtype != "float32" and format != "merged":
        instead = "Use --quantize, as in --quantize f16." if format == "gguf" else "Leave it out."
        raise InputError(f"--dtype is for the format 'merged'. {instead}")
    if format == "gguf":
        _check_gguf_tools(kind)
    elif quantize or converter:
        raise InputError(f"--{'quantize' if quantize else 'converter'} is for GGUF. Add --format gguf.")
    folder = Path(output).expanduser().resolve()
    require_unused(folder)
    return Request(folder, format, dtype, kind, _find_converter(converter) if converter else None)


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder == Path.cwd()):
        raise InputError(f"{folder} is in use already. Export to a new folder.")


def make_parent(folder: Path) -> None:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder} ({error.strerror}). Export to another folder.") from None


def _check_gguf_tools(kind: str) -> None:
    if kind not in (kinds := DIRECT_KINDS + SMALLER_KINDS):
        raise InputError(f"'quantize' is {brief(kind)}, which is no kind of GGUF. {suggest(kind, kinds)}")
    if not find_spec("gguf"):
        raise InputError("--format gguf needs the package gguf. Install it with: pip install gguf")
    if kind in SMALLER_KINDS and not shutil.which("llama-quantize"):
        raise InputError(
            f"--quantize {kind} needs llama.cpp's program llama-quantize, which is not on PATH. Install "
            "llama.cpp, or use q8_0, which needs no program."
        )


def _find_converter(given: str | os.PathLike[str]) -> Path:
    path = Path(given).expanduser().resolve()
    script = path / _CONVERTER if path.is_dir() else path
    if not script.is_file():
        raise InputError(f"{script} does not exist. Give --converter the path of llama.cpp's {_CONVERTER}.")
    return script
