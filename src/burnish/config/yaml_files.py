"""Reads the YAML that people write, and writes YAML whose strings read back as they were."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from burnish.errors import InputError, suggest
from burnish.recipes import recipe_files

# The key under which a run's config.yaml keeps facts that are not settings.
RUN_KEY = "run"

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    """YAML that reads `2e-4` as a number and `010` as ten, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # U+0085 is a line break to YAML, and survives only as an escape in double quotes.
        is_quoted = _EXPONENT.match(text) or "\x85" in text
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if is_quoted else None)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def from_yaml(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


def is_stored(settings: Mapping[str, Any]) -> bool:
    """Whether a run wrote these settings."""
    return isinstance(run := settings.get(RUN_KEY), dict) and isinstance(run.get("format"), int)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = from_yaml(text := path.read_bytes())
    except FileNotFoundError:
        hint = suggest(path.name, recipe_files())
        raise InputError(f"{path} is neither a file nor a built-in recipe. {hint}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Name a YAML file.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}. Fix the YAML there.") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}. Put that value in quotes.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings. Write them as 'key: value' lines.")
    if is_stored(settings) and "folder" not in settings[RUN_KEY]:
        # Runs from before that key was recorded left strings such as 26e24 unquoted, as plain YAML allows.
        return dict(yaml.safe_load(text))
    return settings
