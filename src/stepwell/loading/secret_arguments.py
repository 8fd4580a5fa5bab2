"""Keeping the arguments that hold secrets out of the store's objects."""

from collections.abc import Mapping
from pathlib import Path

from stepwell.model.credentials import is_telling, secrets_in_text
from stepwell.model.secrecy import declare_named, note_secrets, secret_values
from stepwell.model.values import JSON, Value

# A larger part is searched only if a secret is known to be in the call.
_LARGEST = 4 << 20
_LARGEST_WITH_SECRET = 256 << 20
_LONGEST_TEXT = 1 << 16


def note_arguments(arguments: Mapping[str, Value]) -> None:
    """Note the secrets in arguments that another process has made, such as a step upstream."""
    for name, value in arguments.items():
        for part in value.parts or [value]:
            text = (part.text or part.shown)[:_LONGEST_TEXT]
            note_secrets(secrets_in_text(f"{name}={text}" if text[:1] == '"' else text))


def shield(arguments: Mapping[str, object], frozen: Mapping[str, Value], folder: Path) -> None:
    """Declare the secrets in a call's arguments, and take the parts that hold them into memory.

    A large argument waits in the folder, and would go to its task through the store.
    """
    found = declare_named(arguments)
    # Linked arguments have a part in common.
    parts = {id(part): part for value in frozen.values() for part in value.walk()}.values()
    limit = _LARGEST_WITH_SECRET if any(map(is_telling, found)) else _LARGEST
    large = [part for part in parts if part.object and part.size <= limit]
    known = [*found, *secret_values()] if large else []
    secrets = [each.encode(errors="surrogatepass") for each in known]
    for part in large if secrets else ():
        if (folder / part.object).exists():
            data = (folder / part.object).read_bytes()
            if any(secret in data for secret in secrets):
                part.text, part.blob = (data.decode(), b"") if part.codec == JSON else ("", data)
                part.object = ""
