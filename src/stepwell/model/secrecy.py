"""Keeping secrets out of the text that is stored."""

import os
import re

from stepwell.model import serial
from stepwell.model.urls import without_credentials

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|CONNECTION_STRING|(^|_)(KEY|PASS|DSN)$")
_SHORTEST_SECRET = 6


def secret_values() -> list[str]:
    """The values of variables whose names say that they are secret, also in quoted form."""
    values = [
        value
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name.upper())
    ]
    spellings = (s for v in values for s in (v, serial.dumps(v).decode()[1:-1], repr(v)[1:-1]))
    return list(dict.fromkeys(spellings))


def redact(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    text = without_credentials(text) if "://" in text else text
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
