"""This module reads a pipeline's parameters from a file of YAML, JSON or TOML."""

import json
from pathlib import Path

import msgspec

from stepwell.config.document import read_plain
from stepwell.loading.request import TypedText
from stepwell.model.errors import UsageError


def read_params(path: Path) -> dict[str, str]:
    """Give each parameter as a literal. A date becomes text, as after `-p`."""
    if not path.is_file():
        raise UsageError(f"there is no file of parameters {path}", "Check the path.")
    found = read_plain(path)
    if not isinstance(found, dict | None):
        hint = "Write a name and its value on each line, as in `rate: 0.1`."
        raise UsageError("this isn't a mapping of parameters", hint, str(path))
    return {str(name): TypedText(_plain(value)) for name, value in (found or {}).items()}


def _plain(value: object) -> str:
    """Spell a value as JSON, or as a Python literal if it has keys that JSON would turn to text."""
    plain = msgspec.to_builtins(value)
    return json.dumps(plain, ensure_ascii=False) if _has_text_keys(plain) else repr(plain)


def _has_text_keys(value: object) -> bool:
    if isinstance(value, dict):
        return all(type(key) is str and _has_text_keys(each) for key, each in value.items())
    return not isinstance(value, list) or all(map(_has_text_keys, value))
