"""Refusing work that would carry a secret through the store."""

import re
from pathlib import Path

from stepwell.model import serial
from stepwell.model.errors import UsageError
from stepwell.model.graph import Node
from stepwell.model.secrecy import secret_values
from stepwell.model.values import JSON

_URL_WITH_PASSWORD = re.compile(rb'://[^\s/:@"]{0,200}:[^\s/@"\0-\x1f]{1,200}@')
_HINT = "Give it to the target under `env`, and read the variable inside the step."


class Screen:
    def __init__(self) -> None:
        secrets = secret_values()
        # As they stand in a pickle, and in JSON.
        self._secrets = {each.encode(errors="surrogateescape") for each in secrets}
        self._secrets.update(serial.dumps(each)[1:-1] for each in secrets)

    def check(self, data: bytes, what: str) -> None:
        if any(secret in data for secret in self._secrets):
            raise UsageError(
                f"{what} holds the value of a secret variable, and would pass through the store",
                _HINT,
            )

    def check_literals(self, node: Node, folder: Path) -> None:
        """What the pipeline itself passes. The larger of those wait in the folder."""
        for name, value in node.arguments.items():
            for part in value.walk():
                is_waiting = part.object and (folder / part.object).exists()
                data = (folder / part.object).read_bytes() if is_waiting else part.blob
                self.check(data, f"the argument '{name}'")
                text = data if part.codec == JSON else b""
                if _URL_WITH_PASSWORD.search(part.text.encode() or text):
                    raise UsageError(
                        f"the argument '{name}' holds a URL with a password, "
                        "and would pass through the store",
                        _HINT,
                    )
