"""The files of a multimodal model's processor, which Burnish reads and copies but never runs."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoConfig, ProcessorMixin

from burnish.model.loading.adapter_files import find_file
from burnish.model.loading.published import is_multimodal

# Servers need these to load a multimodal class, even for text.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def processor_template(config: Any, name: str | Path, revision: str | None = None) -> Any:
    """A multimodal model is prompted by its processor, whose template may be in a file of its own."""
    if not is_multimodal(config):
        return None
    return ProcessorMixin.get_processor_dict(name, revision=revision)[0].get("chat_template")


def copy_processor(name: str, revision: str | None, folder: Path) -> None:
    """Without its chat template, which would be read in place of the folder's own."""
    for file in _PROCESSOR_FILES:
        if path := find_file(name, file, revision):
            settings = json.loads(path.read_bytes())
            if settings.pop("chat_template", None):
                (folder / file).write_text(json.dumps(settings, indent=2) + "\n")
            else:
                shutil.copyfile(path, folder / file)


def lacks_processor(folder: Path) -> bool:
    has_files = any((folder / file).is_file() for file in _PROCESSOR_FILES)
    return not has_files and is_multimodal(AutoConfig.from_pretrained(folder, trust_remote_code=False))
