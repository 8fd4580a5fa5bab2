"""Tells the monitor of the secret variables that a step sets, as by loading a `.env` file.

The word goes down the pipe of the task's output, so it arrives before any line that has the secret.
"""

import os
import re
from contextlib import suppress
from typing import Any

from stepwell.execute.messages import write_all
from stepwell.model.secrecy import note_secrets, variable_secrets

_START = b"\0stepwell-secret "
ANNOUNCEMENT = re.compile(_START + rb"((?:[0-9a-f]{2})*)\n")


def announce_secret_variables(output: int) -> None:
    put, pipe = os.putenv, os.fstat(output)

    def putenv(name: Any, value: Any, /) -> None:
        put(name, value)
        for secret in variable_secrets(os.fsdecode(name), os.fsdecode(value)):
            note_secrets([secret])  # The task blanks its own metrics.
            with suppress(OSError):
                # A step may have closed the descriptor, and a file of its own may have the number.
                if os.path.samestat(os.fstat(output), pipe):
                    write_all(output, _START + os.fsencode(secret).hex().encode() + b"\n")

    os.putenv = putenv
