"""Refusing work that would carry a secret through the store."""

import re
from pathlib import Path

from stepwell.model.credentials import is_word
from stepwell.model.errors import UsageError
from stepwell.model.graph import Node
from stepwell.model.secrecy import secret_values
from stepwell.model.values import JSON

_URL_WITH_PASSWORD = re.compile(rb'://[^\s/:@"]{0,200}:[^\s/@"\0-\x1f]{1,200}@')
_HINT = "Give it to the target under `env`, and read the variable inside the step."


class SecretCheck:
    def __init__(self) -> None:
        secrets = secret_values()
        # A password that is a word counts only where it stands alone, not in `training_loss`.
        self._words = [each.encode() for each in secrets if is_word(each)]
        self._others = [e.encode(errors="surrogateescape") for e in secrets if not is_word(e)]

    def check(self, data: bytes, what: str) -> None:
        alone = (rb"%s(?<![\w/.]%s)(?![\w/-]|\.\w)" % (word, word) for word in self._words)
        if any(each in data for each in self._others) or any(re.search(e, data) for e in alone):
            raise UsageError(
                f"{what} holds the value of a secret variable or setting, "
                "and would pass through the store",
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
